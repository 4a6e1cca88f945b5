# Two convolutions with pooling on Fashion-MNIST. fashion_mnist.py, beside this file, has the code.
# The files are where Debian's dataset-fashion-mnist package puts them.
run_dir: runs/fashion-mnist
model: {_target_: fashion_mnist.two_convolutions}
data:
  train: &files {_target_: fashion_mnist.FashionMnist, root: /usr/share/datasets/fashion-mnist, split: train}
  eval: {<<: *files, split: t10k}
  batch_size: 128
optimizer: {_target_: torch.optim.AdamW, lr: 2e-3, weight_decay: 0.05}
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 100}
train: {epochs: 5, compile: auto}
eval: {every_epochs: 1, batch_size: 500}
checkpoint: {every_steps: 100}
log: {every_steps: 100}
