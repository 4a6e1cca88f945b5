"""A GAN that learns a ring of points: two models, two optimizers, one `update`."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import tpuloop

CONFIG = {
    "run_dir": "runs/gan",
    "data": {"batch_size": 128},
    "optimizer": {"_target_": "torch.optim.Adam", "lr": 2e-3, "betas": [0.5, 0.99]},
    "train": {"steps": 600},
    "log": {"every_steps": 100},
}
NOISE = 8


def network(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Gan(tpuloop.Engine):
    def build_dataset(self, split):
        angles = 2 * math.pi * torch.rand(4096 if split == "train" else 512)
        return torch.stack([angles.cos(), angles.sin()], dim=1)

    def build_model(self):
        return network(NOISE, 2)

    def setup(self):
        self.critic = self.state.track("critic", self.place(network(2, 1)))
        self.critic_optimizer = self.state.track(
            "critic_optimizer", self.build_optimizer(self.critic)
        )

    def generate(self, count):
        return self.state.model(torch.randn(count, NOISE, device=self.device))

    def update(self, batches):
        for real in batches:
            fake = self.generate(len(real)).detach()
            loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake)).mean()
            self.backward({"loss": loss, "critic": loss})
        self.optimizer_step(self.critic_optimizer)

        for real in batches:
            loss = F.softplus(-self.critic(self.generate(len(real)))).mean()
            self.backward({"loss": loss, "generator": loss})
        self.optimizer_step(self.state.optimizer)

    def metrics(self, batch):
        return {"distance_from_ring": (self.generate(len(batch)).norm(dim=1) - 1).abs()}


if __name__ == "__main__":
    tpuloop.main(Gan, CONFIG)
