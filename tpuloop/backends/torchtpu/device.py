"""One TPU chip through TorchTPU. It compiles each operation once, and runs them eagerly."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from tpuloop.backends.base import Device, Monitor
from tpuloop.backends.diagnostics import Recompiles, advice_on_read, users_line
from tpuloop.backends.torchtpu.patches import before_each_read
from tpuloop.backends.torchtpu.step import CompiledUpdate
from tpuloop.process import warn, warn_once
from tpuloop.state import State
from tpuloop.values import Packed

_CACHE = "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"
_FIRST_LOOKS, _LOOK_EVERY = 8, 101  # a prime, so that it meets hooks that act every n steps
_COLLECTIVES = os.path.dirname(torch.distributed.__file__)
tpu: Any = torch.get_device_module("tpu")  # torch.tpu
compiles = tpu._get_cache_misses  # looking it up takes longer than calling it


class TorchTpuDevice(Device):
    traces, may_fork = True, False

    def __init__(self) -> None:
        super().__init__(torch.device("tpu", 0), f"TorchTPU ({tpu.get_device_name()})")
        self._generator = tpu.default_generators[0]

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def fp32_is_bf16(self) -> bool:
        return torch.get_float32_matmul_precision() == "medium"  # which is TorchTPU's default

    def compile(self, stepper: Any, state: State) -> Any:
        return CompiledUpdate(stepper, state, self.torch_device)

    def monitor(self, few_shapes: bool) -> Monitor:
        return Diagnostics(few_shapes).step

    def keep_compiled_in(self, folder: Path, rank: int) -> None:
        """All ranks share it: a program's key says all that it depends on."""
        super().keep_compiled_in(folder / "dynamo", rank)
        if not compiles():
            os.environ[_CACHE] = str(folder)
        elif os.environ.get(_CACHE) != str(folder):
            warn("train.compile_cache has no effect: this process has already compiled for the TPU")

    def compile_seconds(self) -> float:
        programs = tpu._get_cache_stats().per_entry_stats
        own = sum(program.compilation_duration.total_seconds() for program in programs)
        return max(own, super().compile_seconds())  # the two overlap

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        """The chip's own trace, for XProf, lands beside torch's."""
        activities = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
        config = tpu.profiler.TpuProfilerConfig(run_dir=folder)
        with torch.profiler.profile(activities=activities, experimental_config=config) as profiler:
            yield
            torch.accelerator.synchronize()
        profiler.export_chrome_trace(str(folder / "trace.json"))


class Diagnostics:
    """Says once, with the cause, what makes steps slow."""

    def __init__(self, few_shapes: bool) -> None:
        self._recompiles = Recompiles("TorchTPU", few_shapes)
        self._steps = 0
        self._read_at: str | None = None

    @contextlib.contextmanager
    def step(self, number: int, batches: Sequence[Packed]) -> Iterator[None]:
        self._steps += 1
        is_due = 1 < self._steps <= _FIRST_LOOKS or number % _LOOK_EVERY == 0
        looks = is_due and self._read_at is None
        compiled, traces = compiles(), _dynamo_graphs()
        with before_each_read(self._note_read) if looks else contextlib.nullcontext():
            yield
        why = why_traced_again() if _dynamo_graphs() > traces else None
        self._recompiles.after_step(number, batches, compiles() > compiled, why)
        if looks and self._read_at:
            warn_once(
                f"a step reads a value back from the device at {self._read_at}, so the TPU waits "
                f"for the host. {advice_on_read(self._read_at)}"
            )

    def _note_read(self) -> None:
        frames = traceback.extract_stack()[:-2]
        if not any(frame.filename.startswith(_COLLECTIVES) for frame in frames):
            self._read_at = self._read_at or users_line(frames)


def _dynamo_graphs() -> int:
    """How many graphs Dynamo has made in this process."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def why_traced_again() -> str | None:
    """The latest guard that failed, in Dynamo's words."""
    failures = [each for code in torch._dynamo.utils.guard_failures.values() for each in code[-1:]]
    if not failures:
        return None
    guard = re.sub(r"^\d+/\d+: ", "", str(getattr(failures[-1], "reason", failures[-1])))
    return (
        f"The graph was made for `{guard.partition('  #')[0].strip():.150}`. A value that must "
        "change needs no new graph if it is a tensor on the device."
    )
