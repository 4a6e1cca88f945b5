"""The data and the model that fashion_mnist.yaml names."""

import gzip
from pathlib import Path

import torch
from torch import nn


class FashionMnist(torch.utils.data.Dataset):
    """Zalando Research's Fashion-MNIST, from the four .gz files that it is published as."""

    def __init__(self, root: str, split: str) -> None:
        def read(name: str, header: int) -> torch.Tensor:
            data = gzip.decompress(Path(root, f"{split}-{name}-ubyte.gz").expanduser().read_bytes())
            return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header)

        self.images = read("images-idx3", 16).view(-1, 1, 28, 28)
        self.labels = read("labels-idx1", 8).long()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index] / 255, self.labels[index]


def two_convolutions() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = [
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Linear(128, 10),
    ]
    return nn.Sequential(*stage(1, 32), *stage(32, 64), *head)
