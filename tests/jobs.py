"""Tiny jobs for the tests, with faults that the environment can switch on."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tpuloop

TRACES = []  # for a step to note that its Python has run. A count on the engine would end replay


class Points(torch.utils.data.Dataset):
    """Three classes of points. The first feature tells each sample's index."""

    def __init__(self, length=40, noise=0.1, bad=None, trace=None):
        self.length, self.noise, self.bad, self.trace = length, noise, bad, trace

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.bad:
            raise IndexError("this sample is unreadable")
        if self.trace:
            with open(self.trace, "a") as file:
                print(index, file=file)
        x = torch.sin(torch.arange(1, 7) * (index % 3 + 1 + index % 11 / 20))
        if self.noise:
            x += self.noise * (torch.randn(6) + float(np.random.randn()) + random.random())
        x[0] = index % 1024 / 1024
        return x, index % 3


class Net(nn.Module):
    """Its 9 and 3 rows do not divide over 2, 4 or 8 devices."""

    def __init__(self, width=9, dropout=0.2, norm=False):
        super().__init__()
        block = [nn.Linear(6, width, bias=not norm), *[nn.BatchNorm1d(width)] * norm, nn.Tanh()]
        self.blocks = nn.Sequential(nn.Sequential(*block), nn.Dropout(dropout))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.blocks(x))


class Tokens(torch.utils.data.Dataset):
    """Sequences with from 0 to 5 scored labels."""

    def __init__(self, length=40):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        ids = (torch.arange(5) * (index % 4 + 1) + index) % 11
        return {
            "ids": ids,
            "labels": torch.where(torch.arange(5) < index % 6, (ids + 1) % 11, -100),
        }


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.Tanh())])
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        logits = self.head(self.layers[0](self.embed(ids)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


TOKENS = {
    "model": {"_target_": "jobs.TiedModel"},
    "data__train": {"_target_": "jobs.Tokens"},
    "data__eval": {"_target_": "jobs.Tokens", "length": 11},
}


class Box:
    """Holds any state."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Job(tpuloop.Engine):
    """FAULT="action hook step [rank]" makes something happen in a hook."""

    def after_step(self):
        self.fault("step")

    def metrics(self, batch):
        self.fault("eval")
        return super().metrics(batch)

    def fault(self, hook):
        action, *where = os.environ.get("FAULT", "none").split()
        here = [hook, str(self.state.step), str(self.rank)]
        if where and where == here[: len(where)]:
            os.environ["FAULT"] = "none"
            finish_saving()  # so that tests know which checkpoint is the last
            ACTIONS[action](self)


def finish_saving():
    for thread in threading.enumerate():
        if thread.name == "tpuloop-writer":
            thread.join()


def is_sharded(tensor):
    """By torch's and torch_xla's own account."""
    if tensor.device.type == "xla":
        import torch_xla

        return "devices=" in torch_xla._XLAC._get_xla_sharding_spec(tensor)
    return hasattr(tensor, "placements") and tensor.placements[0].is_shard()


def _pause(_engine):
    Path("paused").write_text(str(os.getpid()))
    deadline = time.monotonic() + 200
    while Path("paused").exists() and time.monotonic() < deadline:
        time.sleep(0.02)


def _raise(_engine):
    raise ZeroDivisionError("the hook broke")


ACTIONS = {
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda _: os.kill(os.getpid(), signal.SIGTERM),
    "freeze": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
    "pause": _pause,
    "raise": _raise,
    "save": lambda engine: engine.request_save(),
    "stop": lambda engine: engine.request_stop(),
    "finish": lambda engine: engine.request_stop(finished=True),
}


class Witness(Job):
    """Writes down every sample that it trains on, and the state that it started from."""

    def setup(self):
        self.state.ignore("began")

    def update(self, batches):
        if not getattr(self, "began", False):
            self.began = True
            state = {"model": self.state.model.state_dict(), **self.state.optimizer.state_dict()}
            whole = torch.utils._pytree.tree_map_only(torch.Tensor, _whole, state)
            sharded = {
                name: [is_sharded(t) for t in (p, *self.moments(p))]
                for name, p in self.state.model.named_parameters()
            }
            if self.rank == 0:
                torch.save({**whole, "sharded": sharded}, f"start-{self.state.step}.pt")
        seen = []
        for inputs, labels in batches:
            seen.append(inputs.cpu())
            self.backward(self.loss((inputs, labels)))
        self.optimizer_step(self.state.optimizer)
        torch.save(seen, f"seen-{self.state.step}-{self.rank}.pt")

    def moments(self, parameter):
        return [t for t in self.state.optimizer.state.get(parameter, {}).values() if t.dim()]


def _whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu().clone()


def seen(step):
    """A step's samples in order: by micro-batch, then by rank."""
    ranks = [torch.load(path) for path in sorted(Path().glob(f"seen-{step}-*.pt"))]
    return torch.cat([part for micro_batch in zip(*ranks, strict=True) for part in micro_batch])
