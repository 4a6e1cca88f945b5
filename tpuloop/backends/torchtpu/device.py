"""One TPU chip through TorchTPU. It compiles each operation once, and runs them eagerly."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from tpuloop.backends.compiler import Stepper, Update
from tpuloop.backends.device import Device, Monitor, Say
from tpuloop.backends.torchtpu import private
from tpuloop.backends.torchtpu.diagnostics import Diagnostics
from tpuloop.backends.torchtpu.step import CompiledUpdate
from tpuloop.process import warn
from tpuloop.state import State

_CACHE = "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"


class TorchTpuDevice(Device):
    def __init__(self) -> None:
        super().__init__(torch.device("tpu", 0), f"TorchTPU ({private.tpu.get_device_name()})")
        self._generator = private.tpu.default_generators[0]

    def seed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def generator_state(self) -> object:
        return self._generator.get_state().tolist()

    def fp32_is_bf16(self) -> bool:
        return torch.get_float32_matmul_precision() == "medium"  # which is TorchTPU's default

    def compile(self, stepper: Stepper, state: State, say: Say, warn: Say) -> Update:
        return CompiledUpdate(stepper, state, self.torch_device, say)

    def monitor(self, warn: Say, few_shapes: bool) -> Monitor:
        return Diagnostics(warn, few_shapes).step

    def keep_compiled_in(self, folder: Path, rank: int) -> None:
        """All ranks share it: a program's key says all that it depends on."""
        super().keep_compiled_in(folder / "dynamo", rank)
        if not private.compiles():
            os.environ[_CACHE] = str(folder)
        elif os.environ.get(_CACHE) != str(folder):
            warn("train.compile_cache has no effect: this process has already compiled for the TPU")

    def compile_seconds(self) -> float:
        return max(private.compile_seconds(), super().compile_seconds())  # the two overlap

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        """The chip's own trace, for XProf, lands beside torch's."""
        activities = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
        config = private.tpu.profiler.TpuProfilerConfig(run_dir=folder)
        with torch.profiler.profile(activities=activities, experimental_config=config) as profiler:
            yield
            torch.accelerator.synchronize()
        profiler.export_chrome_trace(str(folder / "trace.json"))
