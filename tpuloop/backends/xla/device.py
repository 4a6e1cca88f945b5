"""An XLA device. It traces operations, and runs them as one compiled graph at each sync."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from tpuloop.backends import tpu
from tpuloop.backends.compiler import Stepper, Update
from tpuloop.backends.device import Batches, Device, Monitor, Say
from tpuloop.backends.xla import counters, pod, private
from tpuloop.backends.xla.autocast import mend_attention
from tpuloop.distributed.group import Group
from tpuloop.process import warn
from tpuloop.state import State


class XlaDevice(Device):
    def __init__(self, index: int | None = None, hosts: Group | None = None) -> None:
        """`hosts` are those of a pod, which all run one program."""
        super().__init__(torch_xla.device(index), f"XLA ({xr.device_type()})")
        self._hosts = hosts or Group()
        self._graph_inputs: list[Tensor] = []  # what replay passes to graphs from outside State
        self._name = str(self.torch_device)
        self._idle_at: int | None = None  # XLA's activity when nothing was left to run
        if xr.device_type() == "TPU":
            self.chip = f"TPU {''.join(tpu.generations()[:1])}"
        mend_attention()

    def fp32_is_bf16(self) -> bool:
        return xr.device_type() == "TPU" and torch_xla.backends.get_mat_mul_precision() == "default"

    def settings(self) -> dict[str, str]:
        precision = torch_xla.backends.get_mat_mul_precision()
        return super().settings() | {"XLA's precision of products": str(precision)}

    def feed(self, batches: Batches, sharding: Any, ahead: bool) -> Generator[list[Tensor]]:
        if not ahead:
            for tensors in batches:
                if sharding is None and all(tensor.is_cpu for tensor in tensors):
                    yield private.send(tensors, self._name)  # the public call takes twice as long
                else:
                    yield list(xm.send_cpu_data_to_device(tensors, self.torch_device, sharding))
            return
        loader = MpDeviceLoader(
            batches,
            self.torch_device,
            input_sharding=sharding,
            batches_per_execution=2**62,  # the loop calls sync() itself
            loader_prefetch_size=4,
            device_prefetch_size=2,  # it waits for this many batches before it sends the first
        )
        try:
            yield from loader
        finally:
            private.close_loader(loader)

    def seed(self, seed: int) -> None:
        xm.set_rng_state(seed)

    def generator_state(self) -> object:
        return xm.get_rng_state()

    def note_idle(self) -> None:
        self._idle_at = counters.activity() if self._hosts.size == 1 else None

    def is_idle(self) -> bool:
        return self._idle_at == counters.activity() and not private.has_step_closures()

    def sync(self, exposed: Callable[[], list[Tensor]] | None = None) -> None:
        # `a.copy_(b)` leaves both in one buffer, and the next change to either would free it.
        tensors = [*exposed(), *self._graph_inputs] if exposed else []
        copies = private.plain_copies([tensor for tensor in tensors if not tensor.is_cpu])
        clones = [tensor.detach().clone() for tensor in copies]
        torch_xla.sync()
        private.overwrite(copies, clones)
        self.note_idle()

    def read(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        fetched = iter(private.fetch([tensor for tensor in tensors if not tensor.is_cpu]))
        return [t.detach().clone() if t.is_cpu else next(fetched) for t in tensors]

    def read_flag(self, flag: Tensor) -> bool:
        torch_xla.sync()
        with counters.our_own_reads():
            return bool(self.read([flag])[0])

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A few at a time, since XLA holds what it fetches twice, and in fresh memory."""
        return self.copier.copy(tensors, self.read)

    def compile(self, stepper: Stepper, state: State, say: Say, warn: Say) -> Update:
        from tpuloop.backends.xla.replay.step import replayed

        return replayed(stepper, state, self, self._hosts, warn, self._graph_inputs)

    def keep_compiled_in(self, folder: Path, rank: int) -> None:
        folder /= f"rank-{rank}"
        if xr.device_type() == "CPU":
            warn("train.compile_cache has no effect: XLA's CPU device cannot load what it stores")
        elif not private.has_compile_cache():
            xr.initialize_cache(str(folder))
        elif os.environ.get("XLA_PERSISTENT_CACHE_PATH") != str(folder):
            warn("train.compile_cache has no effect: this process has already compiled for XLA")

    def compile_seconds(self) -> float:
        return counters.read().compile_s

    def monitor(self, warn: Say, few_shapes: bool) -> Monitor:
        from tpuloop.backends.xla.diagnostics import Diagnostics

        step = Diagnostics(warn, few_shapes).step
        return functools.partial(pod.checked, self._hosts, step) if self._hosts.size > 1 else step

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        xp.start_trace(str(folder))
        try:
            yield
            xm.wait_device_ops()
        finally:
            xp.stop_trace()
