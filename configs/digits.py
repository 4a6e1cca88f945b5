"""The data and the model that digits.yaml names."""

import torch
from sklearn.datasets import load_digits
from torch import nn


class Digits(torch.utils.data.Dataset):
    """UCI's 1,797 handwritten digits (Alpaydin and Kaynak), as scikit-learn bundles them.

    Every fifth image is held out. Training images get noise from torch's global generator.
    """

    def __init__(self, split: str, noise: float = 0.0) -> None:
        if split not in ("train", "test"):
            raise ValueError(f"split should be train or test, not {split!r}")
        images, labels = load_digits(return_X_y=True)
        chosen = (torch.arange(len(labels)) % 5 == 4) == (split == "test")
        self.images = torch.tensor(images, dtype=torch.float32)[chosen] / 16
        self.labels = torch.tensor(labels)[chosen]
        self.noise = noise

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = self.images[index]
        return image + self.noise * torch.randn_like(image), self.labels[index]


def network(width: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, 10),
    )
