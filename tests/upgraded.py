"""Jobs of 0.2.0 that use what later releases have changed. Any release can run them."""

import torch
import torch.nn.functional as F
from torch import nn

import tpuloop


class Plain(tpuloop.Engine):
    def build_dataset(self, split):
        inputs = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
        return list(zip(inputs, inputs[:, :3].argmax(1), strict=True)) if split == "train" else None

    def build_model(self):
        frozen = nn.Sequential(nn.Linear(6, 256), nn.BatchNorm1d(256)).requires_grad_(False).eval()
        return nn.Sequential(frozen, nn.Linear(256, 256), nn.Dropout(0.1), nn.Linear(256, 3))

    def after_step(self):
        if self.state.step == self.config.params["stop"]:
            self.request_stop()


class Edits(Plain):
    def after_step(self):
        if self.state.step == 2:
            self.state.model[2].p = 0.4
            self.state.model[0].requires_grad_(True)
            self.state.model[0][1].eval()
        super().after_step()


class TwoPassesAndTwoOptimizers(Plain):
    def build_optimizer(self, model):
        return torch.optim.AdamW(model[1].parameters())

    def setup(self):
        self.head = self.state.track("head", torch.optim.SGD(self.state.model[3].parameters(), 0.1))

    def update(self, batches):
        for inputs, labels in batches:
            for weight in (3, 7 + self.rank):
                loss = F.cross_entropy(self.state.model(inputs), labels)
                self.backward({"loss": loss, "weight": weight})
        self.optimizer_step(self.state.optimizer)
        self.optimizer_step(self.head)


JOBS = {
    "edits": (Edits, []),
    "passes": (TwoPassesAndTwoOptimizers, ["train.accumulate=2"]),
    "sharded": (Plain, ["parallel.shard=true"]),
}


def launch(stop):
    for name, (engine, overrides) in JOBS.items():
        values = {"run_dir": name, "device": "cpu", "data": {"batch_size": 12}}
        values |= {"optimizer": {"_target_": "torch.optim.AdamW"}, "train": {"steps": 6}}
        engine(values | {"params": {"stop": stop, "hf_token": "hunter2"}}, *overrides).fit()
