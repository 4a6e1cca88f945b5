"""Cross-validation with one fold on each chip: weighted sampling, AUC, and predictions on disk.

python kfold.py device=xla params.folds=8     # fold k trains on xla:k
"""

import csv
import signal
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from torch import nn

import tpuloop

CONFIG = {
    "run_dir": "runs/kfold",
    "data": {"batch_size": 32, "workers": 0},
    "optimizer": {"_target_": "torch.optim.AdamW", "lr": 3e-3},
    "train": {"steps": 200},
    "eval": {"every_steps": 20, "best": "eval/auc", "mode": "max"},
    "log": {"every_steps": 100},
    "params": {"folds": 4, "fold": None},
}


class Balanced(torch.utils.data.Dataset):
    """Draws each class equally often. The draw is seeded by position, so it resumes exactly."""

    def __init__(self, rows):
        labels = torch.tensor([label for _, label, _ in rows]).long()
        self.rows, self.weights = rows, 1 / labels.bincount()[labels]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, _index):
        return self.rows[torch.multinomial(self.weights, 1).item()]


class Fold(tpuloop.Engine):
    def build_dataset(self, split):
        features, labels = (torch.tensor(a).float() for a in load_breast_cancer(return_X_y=True))
        ids = torch.arange(len(labels))
        held_out = ids % self.config.params["folds"] == self.config.params["fold"]
        features = (features - features[~held_out].mean(0)) / features[~held_out].std(0)
        chosen = held_out if split == "eval" else ~held_out
        rows = list(zip(features[chosen], labels[chosen], ids[chosen], strict=True))
        return rows if split == "eval" else Balanced(rows)

    def build_model(self):
        return nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))

    def loss(self, batch):
        return F.binary_cross_entropy_with_logits(self.state.model(batch[0]), batch[1])

    def metrics(self, batch):
        return {"id": batch[2], "label": batch[1], "score": self.state.model(batch[0]).sigmoid()}

    def summarize(self, values):
        return {"auc": roc_auc_score(values["label"], values["score"])}


def train_fold(engine):
    tpuloop.main(Fold, CONFIG)  # it returns only if the run has finished
    values = engine.predict(engine.build_dataset("eval"), step="best")
    with Path(engine.config.run_dir, "predictions.csv").open("w", newline="") as file:
        rows = zip(*(column.tolist() for column in values.values()), strict=True)
        csv.writer(file).writerows([list(values), *rows])


def start_folds(config):
    """A process owns its chip, so each fold is this script again."""
    folds = []
    for fold in range(config.params["folds"]):
        device = f"{config.device}:{fold}" if config.device in ("xla", "cuda") else config.device
        own = f"params.fold={fold}", f"device={device}", f"run_dir={config.run_dir}/fold-{fold}"
        folds.append(subprocess.Popen([sys.executable, *sys.argv, *own]))
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # so that each fold saves
        signal.signal(number, lambda number, _: [fold.send_signal(number) for fold in folds])
    statuses = [128 - code if code < 0 else code for code in (fold.wait() for fold in folds)]
    return min(filter(None, statuses), default=0)  # a fold's own error counts before a kill


if __name__ == "__main__":
    try:
        engine = Fold(CONFIG, *sys.argv[1:])
    except tpuloop.ConfigError:
        tpuloop.main(Fold, CONFIG)  # which says why, and exits with 2
    sys.exit(
        start_folds(engine.config) if engine.config.params["fold"] is None else train_fold(engine)
    )
