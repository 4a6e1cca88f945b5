"""Keep an exponential moving average of the weights, and evaluate that.

python ema.py
tpuloop export runs/ema averaged --weights ema
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import tpuloop

CONFIG = {
    "run_dir": "runs/ema",
    "data": {"batch_size": 64},
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-2},
    "train": {"steps": 300},
    "log": {"every_steps": 50},
    "params": {"decay": 0.99},
}


class Averaging(tpuloop.Engine):
    def build_dataset(self, split):
        images, labels = load_digits(return_X_y=True)
        pairs = list(zip(torch.tensor(images).float() / 16, labels.tolist(), strict=True))
        return pairs[:1500] if split == "train" else pairs[1500:]

    def build_model(self):
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))

    def setup(self):
        # Built and placed like the model, so that it is sharded wherever the model is.
        self.ema = self.state.track("ema", self.place(self.build_model().requires_grad_(False)))
        self.ema.load_state_dict(self.state.model.state_dict())

    @torch.no_grad()
    def after_step(self):
        share = max(1 - self.config.params["decay"], 9 / (self.state.step + 10))  # a short warm-up
        for average, weight in zip(
            self.ema.parameters(), self.state.model.parameters(), strict=True
        ):
            average.lerp_(weight, share)

    def metrics(self, batch):
        images, labels = batch
        return {**super().metrics(batch), "ema_accuracy": self.ema(images).argmax(1) == labels}


if __name__ == "__main__":
    tpuloop.main(Averaging, CONFIG)
