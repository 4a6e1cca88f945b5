"""CPU and CUDA, one device a process, each with a whole copy of the model."""

import os

import torch
from torch import Tensor

from tpuloop.backends.base import Backend, Group
from tpuloop.errors import ConfigError


class Eager(Backend):
    def __init__(self, kind: str, index: int | None, group: Group) -> None:
        super().__init__(group)
        self.device, self.layout = torch.device("cpu"), "CPU"
        self.default_workers = 0
        if kind == "cuda":
            self._use_cuda(int(os.environ.get("LOCAL_RANK", 0)) if group else index or 0)
        if group:
            self.layout += f", {self.replicas} processes"

    def _use_cuda(self, index: int) -> None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if index >= count:
            raise ConfigError(f"device: there is no cuda:{index}; torch sees {count} GPUs here")
        torch.cuda.set_device(index)
        self.device = torch.device("cuda", index)
        self.layout = f"CUDA ({torch.cuda.get_device_name(index)})"
        self.precisions = ("fp32", "bf16", "fp16")
        self.default_workers, self.pin_memory = 2, True

    def send(self, tensors: list[Tensor], rows: int) -> list[Tensor]:
        return tensors if self.device.type == "cpu" else super().send(tensors, rows)

    def seed(self, seed: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
