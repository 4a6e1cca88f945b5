"""Train a teacher, and then a small student on the teacher's outputs. Each resumes on its own."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import tpuloop

CONFIG = {
    "run_dir": "runs/distill",
    "data": {"batch_size": 64},
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-2},
    "train": {"steps": 300},
    "log": {"every_steps": 100},
    "params": {"temperature": 3.0},
}


def network(width):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))


class Digits(tpuloop.Engine):
    def build_dataset(self, split):
        images, labels = load_digits(return_X_y=True)
        pairs = list(zip(torch.tensor(images).float() / 16, labels.tolist(), strict=True))
        return pairs[:1500] if split == "train" else pairs[1500:]


class Teacher(Digits):
    def __init__(self, config, *overrides):
        run_dir = tpuloop.Engine(config, *overrides).config.run_dir
        super().__init__(config, *overrides, f"run_dir={run_dir}-teacher")

    def build_model(self):
        return network(256)


class Student(Digits):
    def build_model(self):
        return network(24)

    def setup(self):
        teacher = network(256).requires_grad_(False).eval()
        teacher.load_state_dict(tpuloop.load(f"{self.config.run_dir}-teacher")["model"])
        self.teacher = self.place(teacher)
        self.state.ignore("teacher")  # each launch loads the same, so no checkpoint needs it

    def loss(self, batch):
        images, heat = batch[0], self.config.params["temperature"]
        targets = (self.teacher(images) / heat).softmax(1)
        return F.cross_entropy(self.state.model(images) / heat, targets) * heat**2

    def metrics(self, batch):
        images, labels = batch
        guesses = self.state.model(images).argmax(1)
        return {
            "accuracy": guesses == labels,
            "agreement": guesses == self.teacher(images).argmax(1),
        }


if __name__ == "__main__":
    tpuloop.main(Teacher, CONFIG)  # it returns only if the run has finished
    tpuloop.main(Student, CONFIG)
