"""The digits job as an Engine subclass. Run it, kill it, and run it again.

python digits.py [dotted.key=value ...]
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import tpuloop

CONFIG = {
    "run_dir": "runs/digits-engine",
    "data": {"batch_size": 64},
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 5e-3, "weight_decay": 0.1},
    "scheduler": {"_target_": "tpuloop.WarmupDecay", "warmup_steps": 20},
    "train": {"steps": 1000},
    "eval": {"every_steps": 250},
    "checkpoint": {"every_steps": 100},
    "log": {"every_steps": 100},
    "params": {"width": 128, "noise": 0.15},
}


class DigitsEngine(tpuloop.Engine):
    def build_dataset(self, split):
        images, labels = load_digits(return_X_y=True)
        chosen = (torch.arange(len(labels)) % 5 == 4) == (split == "eval")
        return TensorDataset(
            torch.tensor(images).float()[chosen] / 16, torch.tensor(labels)[chosen]
        )

    def build_model(self):
        width = self.config.params["width"]
        return nn.Sequential(
            nn.Linear(64, width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 10),
        )

    def loss(self, batch):
        images, labels = batch
        noisy = images + self.config.params["noise"] * torch.randn_like(images)
        return F.cross_entropy(self.state.model(noisy), labels, label_smoothing=0.1)

    def metrics(self, batch):
        images, labels = batch
        return {"accuracy": self.state.model(images).argmax(1) == labels}


if __name__ == "__main__":
    tpuloop.main(DigitsEngine, CONFIG)
