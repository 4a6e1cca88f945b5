"""The models and the data that every contender trains."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

BATCH, LR, SAMPLES = 32, 1e-3, 4096


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).chunk(3, -1)
        weights = (query @ key.transpose(1, 2) / x.shape[-1] ** 0.5).softmax(-1)
        x = x + self.out(weights @ value)
        return x + self.mlp(self.norm2(x))


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def transformer(width=16, length=8):
    blocks = [Block(width) for _ in range(12)]
    return nn.Sequential(
        nn.Embedding(100, width), *blocks, nn.Flatten(), nn.Linear(length * width, 10)
    )


def wide():
    """So much arithmetic that tracing does not matter."""
    return nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.Linear(2048, 10))


def build(name):
    """The model, the dataset and the batch size."""
    torch.manual_seed(0)
    inputs = torch.randint(100, (SAMPLES, 8)) if name == "transformer" else torch.randn(SAMPLES, 64)
    data = TensorDataset(inputs, torch.randint(10, (SAMPLES,)))
    batch = {"mlp": BATCH, "transformer": 4, "wide": 512}[name]
    return globals()[name](), data, batch


def part(engine, kind):
    """One of a running engine's parts, to time it alone."""
    return next(value for value in vars(engine).values() if isinstance(value, kind))
