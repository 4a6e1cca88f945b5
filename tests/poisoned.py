"""examples/pretrain.py, with a few rows that make the loss NaN and a few that make it spike."""

import runpy

import torch
from harness import ROOT

Pretrain = runpy.run_path(str(ROOT / "examples/pretrain.py"))["Pretrain"]


class Rows(torch.utils.data.Subset):
    def __init__(self, dataset, every):
        super().__init__(dataset, range(len(dataset)))
        self.every = every

    def __getitem__(self, index):
        gain = {0: torch.nan, self.every // 2: 1e4}.get(index % self.every, 1.0)
        return {**self.dataset[index], "gain": torch.tensor(gain)}

    __getitems__ = None


class Poisoned(Pretrain):
    def build_dataset(self, split):
        dataset = super().build_dataset(split)
        return Rows(dataset, self.config.params["poison_every"]) if split == "train" else dataset

    def loss(self, batch):
        result = super().loss({name: value for name, value in batch.items() if name != "gain"})
        return {**result, "loss": result["loss"] * batch["gain"].mean()}

    def metrics(self, batch):
        return super().metrics(batch)
