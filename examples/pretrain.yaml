# python pretrain.py     (this file goes beside pretrain.py)
run_dir: runs/pretrain
engine: pretrain.Pretrain
data: {batch_size: 16}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-2, weight_decay: 0.0}  # all but the blocks' matrices
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 20, decay: linear, decay_steps: 200}
train: {steps: 1000, clip_norm: 1.0, skip: spikes, compile: auto}
eval: {every_steps: 250, best: eval/prose/loss}
log: {every_steps: 50}
params:
  shares: {prose: 1, code: 2}  # of the rows, and so of the tokens
  gpt: {length: 128, width: 96, layers: 2, heads: 4}
  matrices: {_target_: torch.optim.AdamW, lr: 5e-3}  # the second optimizer
