"""One TPU chip through TorchTPU. It compiles each operation once, and runs them eagerly.

A release of TorchTPU is used if it has the names that are looked up here, whatever its number.
"""

import atexit
import contextlib
import functools
import importlib.metadata
import os
import pkgutil
import re
import shutil
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from tpuloop.backends.base import SCRATCH, Device, Monitor
from tpuloop.backends.diagnostics import Recompiles, advice_on_read, users_line
from tpuloop.backends.torchtpu.patches import before_each_read
from tpuloop.backends.torchtpu.step import CompiledUpdate
from tpuloop.errors import ConfigError
from tpuloop.process import warn_once
from tpuloop.state import State
from tpuloop.values import FlatTree

_CACHE = "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"
_HOSTS_CACHE, _IN_MEMORY = "TORCH_TPU_TIER2_COMPILATION_CACHE", Path("/dev/shm/torch_tpu_cache")
# Unless this is 0, TorchTPU compiles a program that it finds in the cache too, as a race.
_RACE = "TORCH_TPU_INTERNAL_TIER3_COMPILATION_CACHE_LOCAL_BACKUP_TASK"
_FIRST_LOOKS, _LOOK_EVERY = 8, 101  # a prime, so that it meets hooks that act every n steps
_COLLECTIVES = os.path.dirname(torch.distributed.__file__)

# TorchTPU calls its interface experimental or deprecated. Its users cannot act on our use of it.
warnings.filterwarnings("ignore", "<TorchTpu/ApiStage/", module=r"tpuloop\.")

tpu: Any = torch.get_device_module("tpu")  # torch.tpu


def find(name: str) -> Any:
    """A dotted name in `torch.tpu`, or None."""
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), tpu)


def hardware(name: str) -> Any:
    """A function that looks at the host's chips without opening them, or None."""
    try:
        return pkgutil.resolve_name(f"torch_tpu._internal.utils.hardware:{name}")
    except (ImportError, AttributeError):
        return None


def needed(name: str) -> Any:
    if (found := find(name)) is None:
        raise ConfigError(f'{_lacks(name)}, which tpuloop needs: pip install "torch-tpu==0.2.*"')
    return found


def optional(name: str, loss: str) -> Any:
    """None if it is not there, with one line about the `loss`."""
    if (found := find(name)) is None:
        warn_once(f"{_lacks(name)}, so {loss}")
    return found


def _lacks(name: str) -> str:
    return f"TorchTPU {importlib.metadata.version('torch-tpu')} lacks torch.tpu.{name}"


compiles = find("_get_cache_misses") or int  # looking it up takes longer than calling it


class TorchTpuDevice(Device):
    traces, may_fork = True, False

    def __init__(self) -> None:
        properties = optional("get_device_properties", "MFU and the check of memory are left out")
        self._chip: Any = None
        with contextlib.suppress(RuntimeError):  # a chip that it does not know
            self._chip = properties and properties()
        super().__init__(torch.device("tpu", 0), f"TorchTPU ({getattr(self._chip, 'name', 'TPU')})")
        self._generator = needed("default_generators")[0]
        optional("_get_cache_misses", "new compiles go unnoticed")
        self._statistics = optional("_get_cache_stats", "compiling counts as training time")

    def memory_bytes(self) -> int | None:
        names = "hbm_bytes_per_device", "total_memory"  # since 0.3, and before
        return next((int(getattr(self._chip, n)) for n in names if hasattr(self._chip, n)), None)

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def fp32_is_bf16(self) -> bool:
        return torch.get_float32_matmul_precision() == "medium"  # which is TorchTPU's default

    def compile(self, stepper: Any, state: State) -> Any:
        return CompiledUpdate(stepper, state, self.torch_device)

    def monitor(self, few_shapes: bool) -> Monitor:
        return Diagnostics(few_shapes).step

    def caches_by_default(self, compiles: bool) -> bool:
        folders = [os.environ.get(name, SCRATCH) for name in (_CACHE, _HOSTS_CACHE)]
        return all(SCRATCH in each for each in folders) and super().caches_by_default(True)

    def keep_compiled_in(self, folder: Path, ranks: int) -> str | None:
        super().keep_compiled_in(folder, ranks)
        if compiles():
            is_ours = os.environ.get(_CACHE) == str(folder / "tpu")
            return None if is_ours else "this process has already compiled for the TPU"
        os.environ[_CACHE] = str(folder / "tpu")
        os.environ.setdefault(_RACE, "0")
        # That folder brings a second cache, in memory, which only several ranks have a use for.
        if ranks == 1 and os.environ.setdefault(_HOSTS_CACHE, folder.name) == folder.name:
            for old in _IN_MEMORY.glob(f"{SCRATCH}*"):
                if not folder.with_name(old.name).exists():
                    shutil.rmtree(old, ignore_errors=True)
            atexit.register(shutil.rmtree, _IN_MEMORY / folder.name, ignore_errors=True)
        return None

    def compile_seconds(self) -> float:
        programs = self._statistics().per_entry_stats if self._statistics else []
        own = sum(program.compilation_duration.total_seconds() for program in programs)
        return max(own, super().compile_seconds())  # the two overlap

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        """The chip's own trace, for XProf, lands beside torch's."""
        activities = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
        config = needed("profiler.TpuProfilerConfig")(run_dir=folder)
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
    def step(self, number: int, batches: Sequence[FlatTree]) -> Iterator[None]:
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
