"""An eager device: the CPU, or a GPU. Each TPU runtime has a subclass."""

import contextlib
import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpuloop.backends.compiler import Stepper, Update
from tpuloop.checkpoint.slices import HostCopier
from tpuloop.errors import ConfigError
from tpuloop.process import NO_CONTEXT
from tpuloop.state import State
from tpuloop.trees import Packed

Say = Callable[[str], None]
Batches = Iterator[list[Tensor]]
# Goes around each step, given its number and its micro-batches.
Monitor = Callable[[int, list[Packed]], contextlib.AbstractContextManager[None]]


class Traits(NamedTuple):
    precisions: tuple[str, ...]
    default_workers: int
    pin_memory: bool
    traces: bool  # whether first steps are slow because they are traced and compiled
    may_fork: bool = True  # whether that is safe once the device is open


TRAITS = {
    "cpu": Traits(("fp32", "bf16"), default_workers=0, pin_memory=False, traces=False),
    "cuda": Traits(("fp32", "bf16", "fp16"), default_workers=2, pin_memory=True, traces=False),
    "xla": Traits(("fp32", "bf16"), default_workers=2, pin_memory=False, traces=True),
    "tpu": Traits(("fp32", "bf16"), 2, pin_memory=False, traces=True, may_fork=False),
}
_FLAGS = {
    "cuda": ["NVIDIA_TF32_OVERRIDE"],
    "xla": ["XLA_FLAGS", "LIBTPU_INIT_ARGS", "XLA_USE_BF16", "XLA_DOWNCAST_BF16"],
    "tpu": ["XLA_FLAGS", "LIBTPU_INIT_ARGS"],
}


class Device:
    def __init__(self, torch_device: torch.device, name: str) -> None:
        self.torch_device, self.name = torch_device, name
        self.type, self.chip = torch_device.type, name
        self.traits = TRAITS[self.type]
        self.copier = HostCopier()

    def feed(self, batches: Batches, sharding: Any, ahead: bool) -> Generator[list[Tensor]]:
        for tensors in batches:
            if self.type != "cpu":
                tensors = [tensor.to(self.torch_device, non_blocking=True) for tensor in tensors]
            yield tensors

    def seed(self, seed: int) -> None:
        if self.type == "cuda":
            torch.cuda.manual_seed(seed)

    def generator_state(self) -> object:
        """Changes whenever the device's own generator draws a number."""
        return torch.cuda.get_rng_state().tolist() if self.type == "cuda" else None

    def fp32_is_bf16(self) -> bool:
        """Whether products of fp32 matrices round their inputs to bf16, as a TPU's do."""
        return False

    def settings(self) -> dict[str, str]:
        """The chip, and the settings outside the config that decide how it rounds."""
        found = {"the precision of fp32 products": _matmul_precision()}
        if self.type == "cpu":
            return found | {"the CPU's instruction set": torch.backends.cpu.get_cpu_capability()}
        flags = _FLAGS[self.type]
        return found | {"the chip": self.chip} | {k: os.environ.get(k) or "unset" for k in flags}

    def sync(self, exposed: Callable[[], list[Tensor]] | None = None) -> None:
        """Run what has been traced. An eager device has run it all already."""

    def note_idle(self) -> None:
        """A compiled step has left nothing for a sync to run."""

    def is_idle(self) -> bool:
        """Whether it is known that no operation has come since then, or since the last sync."""
        return False

    def read(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Private host copies of small results."""
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def read_numbers(self, scalars: Sequence[Tensor]) -> list[float]:
        return [
            float(each.item()) for each in (scalars if self.type == "cpu" else self.read(scalars))
        ]

    def read_flag(self, flag: Tensor) -> bool:
        """In the middle of a step."""
        return bool(flag)

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Contiguous host copies, which are good until the next snapshot."""
        return self.copier.copy(tensors)

    # Compiling and watching

    def compile(self, stepper: Stepper, state: State, say: Say, warn: Say) -> Update:
        """Carry out `train.compile`. Returns the object that runs the update from now on."""
        # In place, so it stays the user's module. Static shapes keep kernels equal after a resume.
        state.model.compile(dynamic=False)
        say("torch.compile will compile the model in the first steps.")
        return stepper

    def keep_compiled_in(self, folder: Path, rank: int) -> None:
        """Share what is compiled with later launches."""
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)

    def compile_seconds(self) -> float:
        """The time that this process has spent compiling."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        return dynamo.calculate_time_spent().get("total_wall_time", 0.0) if dynamo else 0.0

    def monitor(self, warn: Say, few_shapes: bool) -> Monitor:
        """It warns about steps that are slow on this device."""
        return lambda _step, _batches: NO_CONTEXT

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        profiler.export_chrome_trace(str(folder / "trace.json"))


def _matmul_precision() -> str:
    """From 2.9 on, torch has one for each back end, and warns or raises at the older call."""
    if torch.__version__ < "2.9":
        return torch.get_float32_matmul_precision()
    backends: Any = torch.backends
    cuda, cpu = (each.matmul.fp32_precision for each in (backends.cuda, backends.mkldnn))
    names = {("none", "none"): "highest", ("tf32", "tf32"): "high", ("tf32", "bf16"): "medium"}
    key = cuda.replace("ieee", "none"), cpu.replace("ieee", "none")
    return names.get(key, f"{cuda} on CUDA and {cpu} on the CPU")


def open_device(kind: str, index: int) -> Device:
    if kind == "cpu":
        return Device(torch.device("cpu"), "CPU")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        raise ConfigError(f"device: there is no cuda:{index}; torch sees {count} GPUs here")
    torch.cuda.set_device(index)
    return Device(torch.device("cuda", index), f"CUDA ({torch.cuda.get_device_name(index)})")
