"""The back-end interface. Its defaults are those of one plain torch device."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Optional

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tpuloop.backends import collectives
from tpuloop.backends.placing import move
from tpuloop.checkpoint.slices import Box, HostCopier, HostSlice

Group = Optional["dist.ProcessGroup"]


class Backend:
    device: torch.device
    layout: str  # in words; equal layouts compute bit-identical results
    precisions: tuple[str, ...] = ("fp32", "bf16")
    default_workers = 2
    pin_memory = False
    compiles = False  # whether a first step is slow because it is compiled
    shards = False
    counters: Any = None  # XLA's, for diagnostics

    def __init__(self, group: Group) -> None:
        self.group = group
        # Replicas are processes that each compute gradients of their own.
        self.replicas = group.size() if group else 1
        self.replica = group.rank() if group else 0
        self.chips = self.replicas  # the devices that a batch is split over
        self._copier = HostCopier()

    def keep_compiled_in(self, folder: Path) -> None:
        """Share what is compiled with later launches."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)

    def compile_seconds(self) -> float:
        """The time that this process has spent compiling."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        return dynamo.calculate_time_spent().get("total_wall_time", 0.0) if dynamo else 0.0

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        profiler.export_chrome_trace(str(folder / "trace.json"))

    # Place and feed

    def place(self, module: nn.Module) -> None:
        """Move a module to the device, equal on all ranks and with its ties intact."""
        if self.group:
            collectives.equalize(module, self.group)
        move(module, self.device)

    def send(self, tensors: list[Tensor], rows: int) -> list[Tensor]:
        """Move a batch's tensors. Those of length `rows` hold one row for each sample."""
        return [tensor.to(self.device, non_blocking=True) for tensor in tensors]

    def feed(self, batches: Iterator[list[Tensor]], rows: int) -> Generator[list[Tensor]]:
        """`send` each batch, ahead of time if the device allows."""
        for tensors in batches:
            yield self.send(tensors, rows)

    # Step

    def seed(self, seed: int) -> None:
        """Seed the device's own generator, if it has one."""

    def cut(self) -> None:
        """End a stretch of work. XLA runs what it has traced; eager devices have nothing left."""

    def cut_after_user_code(self, state: Callable[[], list[Tensor]]) -> None:
        """`cut`, after code that may have done anything to the `state`'s tensors."""
        self.cut()

    def begin_micro_batch(self) -> None:
        """Get the weights ready for a forward pass."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Leave each gradient as its mean over the replicas."""
        if self.replicas > 1:
            collectives.average_gradients(parameters, self.average)

    def average(self, tensor: Tensor) -> Tensor:
        """A tensor's mean over the replicas. It may overwrite `tensor`."""
        if self.replicas > 1:
            dist.all_reduce(tensor, group=self._group_for(tensor))
            tensor /= self.replicas
        return tensor

    def clip(self, parameters: Sequence[Tensor], max_norm: float) -> None:
        nn.utils.clip_grad_norm_(parameters, max_norm)

    def share_buffers(self, buffers: Iterable[Tensor]) -> None:
        """Give every replica rank 0's buffers, so that one saved copy restores them all."""
        collectives.broadcast(buffers, self._first_replicas)

    def _first_replicas(self, tensor: Tensor) -> Tensor:
        dist.broadcast(tensor, 0, group=self._group_for(tensor))
        return tensor

    def _group_for(self, tensor: Tensor) -> Group:
        return None if tensor.is_cuda else self.group  # the default group has NCCL

    # Read, snapshot and restore

    def read(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Private host copies of small results."""
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def own_rows(self, rows: Tensor) -> Tensor:
        """Of a result with a row for each sample, the rows that this process fed."""
        return rows

    def is_sharded(self, tensor: Tensor) -> bool:
        return False

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]:
        """Host copies of what this process holds of each tensor, good until the next snapshot."""
        return [[HostSlice.whole(copy)] for copy in self._copier.copy(tensors)]

    def boxes(self, shape: Sequence[int], like: Tensor | None) -> list[Box]:
        """The parts of a stored tensor that this process needs. `like` is a sharded tensor."""
        return [Box.whole(shape)]

    def assemble(self, parts: list[Tensor], shape: Sequence[int], like: Tensor | None) -> Tensor:
        """The device tensor that those parts belong to."""
        return parts[0].to(self.device)
