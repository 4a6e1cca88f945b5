"""XLA with one chip a process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.runtime as xr
from torch import Tensor, nn
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from tpuloop.backends import xla_counters, xla_private
from tpuloop.backends.base import Backend, Group
from tpuloop.checkpoint.slices import HostSlice
from tpuloop.process import warn


class Xla(Backend):
    compiles = True
    counters = xla_counters

    def __init__(self, device: torch.device, group: Group) -> None:
        super().__init__(group)
        self.device = device
        self.layout = f"XLA ({xr.device_type()})" + (
            f", {self.replicas} processes" if group else ""
        )

    def keep_compiled_in(self, folder: Path) -> None:
        folder /= f"rank-{self.group.rank() if self.group else 0}"
        if xr.device_type() == "CPU":
            warn("train.compile_cache has no effect: XLA's CPU device cannot load what it stores")
        elif not xla_private.has_compile_cache():
            xr.initialize_cache(str(folder))
        elif os.environ.get("XLA_PERSISTENT_CACHE_PATH") != str(folder):
            warn("train.compile_cache has no effect: this process has already compiled for XLA")

    def compile_seconds(self) -> float:
        return xla_counters.read().compile_s

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        xp.start_trace(str(folder))
        try:
            yield
            xm.wait_device_ops()
        finally:
            xp.stop_trace()

    def place(self, module: nn.Module) -> None:
        for inner in module.modules():
            if getattr(inner, "use_kernels", False) is True:  # its train() would raise on XLA
                warn("Transformers' hub kernels do not run on XLA, so use_kernels is turned off")
                inner.use_kernels = False  # type: ignore[assignment]
        super().place(module)

    def send(self, tensors: list[Tensor], rows: int) -> list[Tensor]:
        return list(xm.send_cpu_data_to_device(tensors, self.device, self._input_sharding(rows)))

    def feed(self, batches: Iterator[list[Tensor]], rows: int) -> Generator[list[Tensor]]:
        loader = MpDeviceLoader(
            batches,
            self.device,
            input_sharding=self._input_sharding(rows),
            batches_per_execution=2**62,  # the loop cuts the graph itself
            loader_prefetch_size=4,
            device_prefetch_size=2,  # it waits for this many batches before it sends the first
        )
        try:
            yield from loader
        finally:
            xla_private.close_loader(loader)

    def _input_sharding(self, rows: int) -> Any:
        return None

    def seed(self, seed: int) -> None:
        xm.set_rng_state(seed)

    def cut(self) -> None:
        torch_xla.sync()

    def cut_after_user_code(self, state: Callable[[], list[Tensor]]) -> None:
        # `a.copy_(b)` leaves both in one buffer, and the next change to either would free it.
        copies = xla_private.plain_copies([tensor for tensor in state() if not tensor.is_cpu])
        clones = [tensor.detach().clone() for tensor in copies]
        self.cut()
        xla_private.overwrite(copies, clones)

    def read(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        fetched = iter(xla_private.fetch([t for t in tensors if t.device.type == "xla"]))
        return [
            next(fetched) if t.device.type == "xla" else t.detach().to("cpu", copy=True)
            for t in tensors
        ]

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]:
        return [[HostSlice.whole(copy.contiguous())] for copy in self.read(tensors)]


class XlaReplicas(Xla):
    """Processes that XLA knows as its replicas, so that they meet inside the graph."""

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if grads:
            xm.all_reduce(xm.REDUCE_SUM, grads, scale=1 / self.replicas)

    def average(self, tensor: Tensor) -> Tensor:
        return xm.all_reduce(xm.REDUCE_SUM, tensor, scale=1 / self.replicas)

    def _first_replicas(self, tensor: Tensor) -> Tensor:
        # Every replica must run the same graph, so which one is first is data, not a branch.
        (first,) = self.send([torch.tensor(self.replica == 0)], rows=0)
        mine = torch.where(first, tensor, torch.zeros_like(tensor))
        summable = mine.int() if mine.dtype is torch.bool else mine
        return xm.all_reduce(xm.REDUCE_SUM, summable).to(tensor.dtype)


class XlaOverHost(Xla):
    """Processes that XLA sees as unrelated, as on its CPU device. They meet over the host group."""

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        self.cut()
        with xla_counters.our_own_reads():
            super().reduce_gradients(parameters)

    def average(self, tensor: Tensor) -> Tensor:
        return super().average(self._on_host(tensor)).to(tensor.device)

    def _first_replicas(self, tensor: Tensor) -> Tensor:
        return super()._first_replicas(self._on_host(tensor)).to(tensor.device)

    def _on_host(self, tensor: Tensor) -> Tensor:
        self.cut()
        with xla_counters.our_own_reads():
            return tensor.cpu()
