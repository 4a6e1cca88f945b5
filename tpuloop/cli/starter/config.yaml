# Train:   python -m tpuloop.train config.yaml      (kill it, and run it again)
# Check:   tpuloop verify config.yaml
run_dir: runs/first  # or gs://bucket/run, on a machine that can vanish
device: auto         # a TPU, else CUDA, else the CPU

# `_target_` names a class or function, and the other keys are its arguments.
model: {_target_: my_job.Net, width: 64}
data:
  train: {_target_: my_job.Spirals, size: 3000}
  eval: {_target_: my_job.Spirals, size: 500}
  batch_size: 64
optimizer: {_target_: torch.optim.AdamW, lr: 1e-2}
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 20}

train: {steps: 1000, compile: auto}  # on a TPU, compile the step
parallel: {processes: auto}          # use all of the host's chips
eval: {every_steps: 250}
checkpoint: {every_steps: 100}
log: {every_steps: 100}
