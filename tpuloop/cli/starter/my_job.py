"""The data and the model that config.yaml names. Put your own in their place."""

import torch
from torch import nn


class Spirals(torch.utils.data.Dataset):
    """Points on three spirals. Draw from the global generators: tpuloop seeds them."""

    def __init__(self, size: int) -> None:
        self.labels = torch.randint(3, (size,))
        radius = 0.2 + torch.rand(size)
        angle = 4 * radius + self.labels * 2 * torch.pi / 3
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.points[index] + 0.02 * torch.randn(2), self.labels[index]


class Net(nn.Sequential):
    def __init__(self, width: int) -> None:
        hidden = nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        super().__init__(*hidden, nn.Linear(width, 3))
