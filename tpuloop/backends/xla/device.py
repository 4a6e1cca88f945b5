"""An XLA device. It traces operations, and runs them as one compiled graph at each sync."""

import contextlib
import functools
import os
import re
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from tpuloop.backends import tpu
from tpuloop.backends.base import Batches, Device, Monitor
from tpuloop.backends.diagnostics import Recompiles, advice_on_read, users_line
from tpuloop.backends.xla import private
from tpuloop.backends.xla.patches import OnRead, patch_attention, patch_parametrize
from tpuloop.backends.xla.spmd import checked_monitor
from tpuloop.distributed.group import Group
from tpuloop.errors import Error
from tpuloop.process import NO_CONTEXT, warn_once
from tpuloop.state import State
from tpuloop.values import FlatTree

_FIRST_LOOKS, _LOOK_EVERY = 64, 17  # a prime, so that it meets hooks that act every n steps
_LONGEST_SEARCH = 200  # steps


class XlaDevice(Device):
    traces = True

    def __init__(self, index: int | None = None, hosts: Group | None = None) -> None:
        """`hosts` are those of a pod, which all run one program."""
        super().__init__(torch_xla.device(index), f"XLA ({xr.device_type()})")
        self._hosts = hosts or Group()
        self._graph_inputs: list[Tensor] = []  # what replay passes to graphs from outside State
        self._name = str(self.torch_device)
        self._idle_at: int | None = None  # XLA's activity when nothing was left to run
        if xr.device_type() == "TPU":
            self.chip = f"TPU {''.join(tpu.generations()[:1])}"
        patch_attention()
        patch_parametrize()

    def fp32_is_bf16(self) -> bool:
        return xr.device_type() == "TPU" and torch_xla.backends.get_mat_mul_precision() == "default"

    def memory_bytes(self) -> int | None:
        if xr.device_type() == "CPU":
            return super().memory_bytes()
        try:
            return int(xm.get_memory_info(self.torch_device)["bytes_limit"])
        except RuntimeError:  # it does not say under SPMD
            return tpu.MEMORY_GIB.get(self.chip, 0) * 2**30 or None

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

    def note_idle(self) -> None:
        self._idle_at = private.activity() if self._hosts.size == 1 else None

    def is_idle(self) -> bool:
        return self._idle_at == private.activity() and not private.has_step_closures()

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
        with private.our_own_reads():
            return bool(self.read([flag])[0])

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A few at a time, since XLA holds what it fetches twice, and in fresh memory."""
        return self.copier.copy(tensors, self.read)

    def compile(self, stepper: Any, state: State) -> Any:
        from tpuloop.backends.xla.replay import replayed

        if missing := private.lacking(private.FOR_REPLAY):
            warn_once(f"this torch_xla lacks {missing}, so the step will be traced every time")
            return stepper
        return replayed(stepper, state, self, self._hosts, self._graph_inputs)

    def caches_by_default(self, compiles: bool) -> bool:
        return False  # since no test can load from its cache

    def keep_compiled_in(self, folder: Path, ranks: int) -> str | None:
        folder /= "xla"
        if xr.device_type() == "CPU":
            return "XLA's CPU device cannot load what it stores"
        if not private.has_compile_cache():
            xr.initialize_cache(str(folder))
        is_ours = os.environ.get("XLA_PERSISTENT_CACHE_PATH") == str(folder)
        return None if is_ours else "this process has already compiled for XLA"

    def compile_seconds(self) -> float:
        return private.read_counts().compile_s

    def monitor(self, few_shapes: bool) -> Monitor:
        step = Diagnostics(few_shapes).step
        return (
            functools.partial(checked_monitor, self._hosts, step) if self._hosts.size > 1 else step
        )

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        xp.start_trace(str(folder))
        try:
            yield
            xm.wait_device_ops()
        finally:
            xp.stop_trace()


class Diagnostics:
    """Says once, with the cause, what makes steps slow on XLA, or makes them fail."""

    def __init__(self, few_shapes: bool) -> None:
        self._recompiles = Recompiles("XLA", few_shapes)
        self._steps = self._searched = 0
        self._read_at: str | None = None
        self._told_of_read = self._told_of_fallback = False

    @contextlib.contextmanager
    def step(self, number: int, batches: Sequence[FlatTree]) -> Iterator[None]:
        self._steps += 1
        searching = self._searched > 0 and not self._told_of_read
        looks = searching or self._steps < _FIRST_LOOKS or number % _LOOK_EVERY == 0
        compiles = private.compiles()
        before = private.read_counts() if looks else None  # too slow for every step
        try:
            with OnRead(self._note_read) if searching else NO_CONTEXT:
                yield
        except (RuntimeError, ValueError) as error:
            _blame_float64(error, batches[0])
            raise
        self._searched += searching
        if searching and (self._read_at or self._searched > _LONGEST_SEARCH):
            self._told_of_read, at = True, f" at {self._read_at}" if self._read_at else ""
            warn_once(
                f"a step reads a value back from the device{at}, which stalls XLA and runs part "
                f"of the step twice. {advice_on_read(self._read_at or '')}"
            )
        self._recompiles.after_step(number, batches, private.compiles() > compiles)
        if before is not None:
            self._check_counters(before, private.read_counts())

    def _check_counters(self, before: private.Counts, now: private.Counts) -> None:
        fallbacks = now.fallbacks_since(before)
        if fallbacks and not self._told_of_fallback:
            self._told_of_fallback = True
            warn_once(
                f"XLA lacks {', '.join(fallbacks)}, so each such step stops to run it on the CPU. "
                "Write it with other operations."
            )
        elif not fallbacks and now.reads > before.reads and not self._searched:
            self._searched = 1  # the next steps look for the line

    def _note_read(self, tensor: Tensor) -> Tensor:
        self._read_at = self._read_at or users_line(traceback.extract_stack()[:-2])
        return tensor


def _blame_float64(error: Exception, batch: FlatTree) -> None:
    """XLA's compiler names only its own operations when it meets float64 beside float32."""
    fields = zip(batch.outline.names(), batch.tensors, strict=False)
    names = [name for name, tensor in fields if tensor.dtype == torch.float64]
    if names and re.search(r"f64\b|\bF64\b", str(error)):
        raise Error(
            f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} float64, which XLA could "
            "not compile together with the rest of the step. NumPy's arrays are float64 unless "
            "told otherwise: convert to float32 in the dataset or in the collate function. In a "
            "notebook, restart the kernel too: XLA cannot go on after a failed compile."
        ) from error
