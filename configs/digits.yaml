# A small network on scikit-learn's bundled digits. digits.py, beside this file, has the code.
run_dir: runs/digits
seed: 0
device: auto

model: {_target_: digits.network, width: 256, dropout: 0.1}
data:
  train: {_target_: digits.Digits, split: train, noise: 0.15}
  eval: {_target_: digits.Digits, split: test}
  batch_size: 64
optimizer: {_target_: torch.optim.AdamW, lr: 5e-3, weight_decay: 0.1}
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 20}

train: {steps: 1000, compile: auto}
eval: {every_steps: 250, best: eval/accuracy, mode: max}
checkpoint: {every_steps: 100}
log: {every_steps: 100}
