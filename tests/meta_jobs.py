"""Models for test_meta.py, and an engine that measures its start."""

import ctypes
import threading
from pathlib import Path

import psutil
import torch
from jobs import Points
from torch import nn

import tpuloop

FEATURES = len(Points(1)[0][0])
ENDINGS = []


class Net(nn.Module):
    """With a tie, a scalar, a size that shards unevenly, and a buffer that no file holds."""

    def __init__(self, frozen=False):
        super().__init__()
        self.first, self.head = nn.Linear(FEATURES, 8), nn.Linear(8, 3)
        self.mix, self.again = nn.Linear(8, 8), nn.Linear(8, 8)
        self.again.weight = self.mix.weight
        self.mix.requires_grad_(not frozen)
        self.scale, self.blocks = nn.Parameter(torch.tensor(2.0)), ()
        self.waves = nn.Buffer(torch.arange(8).cos(), persistent=False)

    def reset_parameters(self):
        nn.init.constant_(self.scale, 2.0)

    def forward(self, x):
        x = self.again(self.mix(self.first(x) * self.waves).tanh())
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.scale


def wide():
    middle = [nn.Linear(1024, 1024) for _ in range(40)]
    return nn.Sequential(nn.Linear(FEATURES, 1024), *middle, nn.Linear(1024, 3))


class Measured(tpuloop.Engine):
    """Writes by how much the process grows from build_model to the end of any restore."""

    def build_model(self):
        def own_memory():
            memory = psutil.Process().memory_info()
            return memory.rss - memory.shared  # mapped files aside

        def watch():
            before = most = own_memory()
            while not done.wait(0.002):
                most = max(most, own_memory())
            Path(f"growth-{self.rank}").write_text(str(max(most, own_memory()) - before))

        if self.device.type == "xla":
            # Its CPU device keeps shards in the heap, where they pin the holes between them.
            ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD
        done = threading.Event()
        thread = threading.Thread(target=watch)
        thread.start()
        ENDINGS.append(lambda: (done.set(), thread.join()))
        return super().build_model()


def first_batch(samples):
    """It is made after the restore, and before the step gathers any weights."""
    while ENDINGS:
        ENDINGS.pop()()
    return torch.utils.data.default_collate(samples)
