# A ResNet on folders of images, data/train/CLASS/*.jpg and data/val/CLASS/*.jpg, from config alone.
# For CIFAR-10, set model.num_classes to 10, crop to 32, and use this as each dataset:
#   {_target_: torchvision.datasets.CIFAR10, root: data, train: true, download: true, transform: ...}
run_dir: runs/resnet
model: {_target_: torchvision.models.resnet18, num_classes: 1000}
data:
  train:
    _target_: torchvision.datasets.ImageFolder
    root: data/train
    transform:
      _target_: torchvision.transforms.Compose
      transforms:
        - {_target_: torchvision.transforms.RandomResizedCrop, size: 224}
        - {_target_: torchvision.transforms.RandomHorizontalFlip}
        - {_target_: torchvision.transforms.ToTensor}
        - &normalize
          _target_: torchvision.transforms.Normalize
          mean: [0.485, 0.456, 0.406]
          std: [0.229, 0.224, 0.225]
  eval:
    _target_: torchvision.datasets.ImageFolder
    root: data/val
    transform:
      _target_: torchvision.transforms.Compose
      transforms:
        - {_target_: torchvision.transforms.Resize, size: 256}
        - {_target_: torchvision.transforms.CenterCrop, size: 224}
        - {_target_: torchvision.transforms.ToTensor}
        - *normalize
  batch_size: 256
  workers: 8
optimizer: {_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9, weight_decay: 1e-4}
scheduler: {_target_: tpuloop.WarmupDecay, warmup_steps: 500}
train: {epochs: 90, precision: bf16, compile: auto}
eval: {every_epochs: 1, best: eval/accuracy, mode: max}
log: {every_steps: 100}
