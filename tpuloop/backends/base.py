"""What the loop needs from a machine: a device, which computes, and a layout over devices."""

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.checkpoint.slices import Box, HostCopier, HostSlice
from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.distributed.group import Group
from tpuloop.errors import ConfigError
from tpuloop.process import NO_CONTEXT, say, say_once
from tpuloop.state import State
from tpuloop.values import FlatTree

Batches = Iterator[list[Tensor]]
# Goes around each step, given its number and its micro-batches.
Monitor = Callable[[int, list[FlatTree]], contextlib.AbstractContextManager[None]]


SCRATCH = "tpuloop-compiled-"  # how the names of the folders for `keep_compiled_in` begin
_INDUCTORS_CACHE = "TORCHINDUCTOR_CACHE_DIR"
PRECISIONS = {"cuda": ["fp32", "bf16", "fp16"]}  # other devices lack the last
_FLAGS = {
    "cuda": ["NVIDIA_TF32_OVERRIDE"],
    "xla": ["XLA_FLAGS", "LIBTPU_INIT_ARGS", "XLA_USE_BF16", "XLA_DOWNCAST_BF16"],
    "tpu": ["XLA_FLAGS", "LIBTPU_INIT_ARGS"],
}
Values = Iterable[tuple[str, Tensor]]  # of parameters, by name, whole and on the host


class Device:
    """An eager device: the CPU, or a GPU. Each TPU runtime has a subclass."""

    traces = False  # whether first steps are slow because they are traced and compiled
    may_fork = True  # whether that is safe once the device is open

    def __init__(self, torch_device: torch.device, name: str) -> None:
        self.torch_device, self.name = torch_device, name
        self.type, self.chip = torch_device.type, name
        self.copier = HostCopier()

    def feed(self, batches: Batches, sharding: Any, ahead: bool) -> Generator[list[Tensor]]:
        for tensors in batches:
            if self.type != "cpu":
                tensors = [tensor.to(self.torch_device, non_blocking=True) for tensor in tensors]
            yield tensors

    def seed(self, seed: int) -> None:
        if self.type == "cuda":
            torch.cuda.manual_seed(seed)

    def fp32_is_bf16(self) -> bool:
        """Whether products of fp32 matrices round their inputs to bf16, as a TPU's do."""
        return False

    def memory_bytes(self) -> int | None:
        """What the device can hold, if it says. The host has a limit only under `ulimit -v`."""
        if self.type == "cuda":
            return torch.cuda.get_device_properties(self.torch_device).total_memory
        import resource  # not at the top: Windows lacks it

        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        return None if limit == resource.RLIM_INFINITY else limit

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

    def compile(self, stepper: Any, state: State) -> Any:
        """Carry out `train.compile`. Returns what takes the place of `Stepper.run`."""
        compile_in_place(state.model, state, dynamic=False)  # or a resume's kernels would differ
        say("torch.compile will compile the model in the first steps.")
        return stepper

    def announce_compile(self, what: str) -> None:
        if self.traces:
            say_once(f"XLA is compiling {what}, which can take minutes for a large model.")

    def caches_by_default(self, compiles: bool) -> bool:
        """Whether `train.compile_cache: auto` is on. A folder that the user gave Inductor wins."""
        if not compiles:
            return False
        from torch._inductor.runtime.cache_dir_utils import default_cache_dir

        folder = os.environ.get(_INDUCTORS_CACHE, "")  # which torch sets too, as does a launch
        return folder in ("", default_cache_dir()) or SCRATCH in folder

    def keep_compiled_in(self, folder: Path, ranks: int) -> str | None:
        """Have the compiler keep its results there. Returns why it cannot, if it cannot."""
        os.environ[_INDUCTORS_CACHE] = str(folder / "inductor")
        return None

    def compile_seconds(self) -> float:
        """The time that this process has spent compiling."""
        dynamo = sys.modules.get("torch._dynamo.utils")
        return dynamo.calculate_time_spent().get("total_wall_time", 0.0) if dynamo else 0.0

    def monitor(self, few_shapes: bool) -> Monitor:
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


class Layout:
    """How the model and the batch are spread over devices. This, the base, has a single device."""

    description = ""  # appended to the device's name
    shards = False
    large_layer: float = 2**16  # values, from which a layer in a list is sharded on its own
    replicas, replica = 1, 0  # replicas are processes that each compute gradients of their own
    chips = 1  # the devices that a batch is split over

    def __init__(self, device: Device, group: Group) -> None:
        self.device, self.group = device, group
        self.precisions = PRECISIONS.get(device.type, ["fp32", "bf16"])

    # Placing the model and the batch

    def place(self, module: nn.Module) -> None:
        """Move a module to the device, equal on all ranks and with its ties intact."""
        move(module, self.device.torch_device)

    def place_and_fill(
        self, module: nn.Module, values: Values, place: Callable[..., object]
    ) -> None:
        """Call `place`, and give each parameter on the meta device its value, one at a time."""

        def filled(name: str, whole: Tensor) -> tuple[Tensor, Tensor]:
            blank = module.get_parameter(name)
            parameter = nn.Parameter(self.on_device(whole, blank), blank.requires_grad)
            vars(parameter).update(vars(blank))
            return blank, parameter

        replace_tensors(module, itertools.starmap(filled, values))
        place(module)

    def on_device(self, whole: Tensor, blank: Tensor) -> Tensor:
        """A copy of a parameter's values, where `place` would put it."""
        return torch.empty_like(blank, device="cpu").copy_(whole).to(self.device.torch_device)

    def input_sharding(self, rows: int) -> Any:
        """How the device should split a batch of which this process has `rows` samples."""
        return None

    def check_batch(self, batch: FlatTree) -> None:
        """Refuse a batch that the ranks cannot run together. All ranks call this."""

    def own_rows(self, rows: Tensor) -> Tensor:
        """Of a result with a row for each sample, the rows that this process fed."""
        return rows

    def quick_reads(self) -> contextlib.AbstractContextManager[object]:
        """Goes around user code that may read a batch's rows."""
        return contextlib.nullcontext()

    # A step

    def begin_micro_batch(self) -> None:
        """Get the weights ready for a forward pass."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def leaves(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tensors to which a backward pass gives these parameters' gradients."""
        return parameters

    def end_passes(self) -> None:
        """All ranks call this after their passes, even failed ones, and before any other talk."""

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Leave each gradient as its mean over the replicas."""

    def all_mean(self, tensor: Tensor) -> Tensor:
        """A tensor's mean over the replicas. It may overwrite `tensor`."""
        return tensor

    def all_gather(self, tensor: Tensor, rows: int) -> Tensor:
        """The first `rows` of each replica's tensor, one after another, with gradients."""
        return tensor

    def grad_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        if not (grads := gradients(parameters)):
            return torch.zeros((), device=self.device.torch_device)
        return nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in grads])

    def clip(self, parameters: Sequence[Tensor], max_norm: float, norm: Tensor) -> None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)

    def share_buffers(self, modules: Sequence[nn.Module]) -> None:
        """Give every replica rank 0's buffers, so that one saved copy restores them all."""

    def release(self) -> None:
        """Free the weights that were gathered for a pass."""

    # Saving and restoring slices

    def on_one_rank(self, hook: str) -> contextlib.AbstractContextManager[object]:
        """Goes around a hook that other ranks do not run. Refuses what would wait for them."""
        return contextlib.nullcontext()

    def is_sharded(self, tensor: Tensor) -> bool:
        return False

    def sharding_of(self, tensor: Tensor) -> str:
        """A note for a checkpoint, by which the same layout can shard a tensor as it was."""
        return ""

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]:
        """Host copies of what this process holds of each tensor, good until the next snapshot."""
        return [[HostSlice.whole(copy)] for copy in self.device.snapshot(tensors)]

    def boxes(self, shape: Sequence[int], like: Any) -> list[Box]:
        """The parts of a stored tensor that this process needs, to be `like` a tensor or a note."""
        return [Box.whole(shape)]

    def zeros_like(self, tensor: Tensor) -> Tensor:
        """Sent from the host, as a resume's tensors are, so that no graph computes them."""
        like = tensor if self.is_sharded(tensor) else None
        boxes = self.boxes(tensor.shape, like)
        parts = [torch.zeros(box.shape, dtype=tensor.dtype, device="cpu") for box in boxes]
        return self.assemble(parts, tensor.shape, like)

    def shard_shape(self, tensor: Tensor) -> Sequence[int]:
        """The shape of the largest part of a tensor that one of this process's chips holds."""
        boxes = self.boxes(tensor.shape, tensor if self.is_sharded(tensor) else None)
        return max((box.shape for box in boxes), key=math.prod)

    def assemble(self, parts: list[Tensor], shape: Sequence[int], like: Any) -> Tensor:
        """The device tensor that those parts belong to."""
        return parts[0].to(self.device.torch_device)


def compile_in_place(module: Any, state: State, **options: Any) -> None:
    """So that it stays the user's module."""
    if state.rules > 1 and type(module).forward.__module__.startswith("torch.nn."):
        # Dynamo never starts in torch's own code, such as a Sequential's.
        module._compiled_call_impl = torch.compile(
            lambda *args, **kwargs: module._call_impl(*args, **kwargs), **options
        )
    else:
        module.compile(**options)


def split_dim(shape: Sequence[int], chips: int) -> int | None:
    """Under SPMD: the first dimension that divides evenly, or else the longest, if long enough."""
    if not shape or 0 in shape or max(shape) < chips:
        return None
    even = [dim for dim, size in enumerate(shape) if size % chips == 0]
    return even[0] if even else list(shape).index(max(shape))


def gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def tensors_on_meta(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers that have no values. A tied one has its first name."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    return {name: t for name, t in tensors if t.is_meta and not nn.parameter.is_lazy(t)}


def local_values(tensor: Tensor) -> Tensor:
    """Of a DTensor, the shard that this rank holds. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def move(module: nn.Module, device: torch.device) -> None:
    """`Module.to` gives each use of a shared tensor a copy of its own, so tie them again."""
    _check_movable(module, device)
    uses = _tensor_uses(module)
    module.to(device)
    moved: dict[int, Tensor] = {}
    for table, name, old in uses:
        table[name] = moved.setdefault(id(old), table[name])


def _tensor_uses(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    tables: list[Any] = [t for each in module.modules() for t in (each._parameters, each._buffers)]
    return [(t, name, old) for t in tables for name, old in t.items() if old is not None]


def replace_tensors(module: nn.Module, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Put each new parameter or buffer in all the places of its old one."""
    places: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for table, name, old in _tensor_uses(module):
        places.setdefault(id(old), []).append((table, name))
    for old, new in pairs:
        for slots, name in places[id(old)]:
            slots[name] = new


def _check_movable(module: nn.Module, device: torch.device) -> None:
    owners: dict[int, str] = {}
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigError(
                f"the parameter {name} has no values yet. Initialize it when the model is built "
                "(for a lazy module, by one forward pass)."
            )
        if device.type != "cpu" and parameter.device.type == "cpu" and parameter.numel():
            first = owners.setdefault(parameter.data_ptr(), name)
            if first != name:
                raise ConfigError(
                    f"{name} and {first} are two Parameters on the same memory, and would come "
                    f"apart on {device.type}. Tie them as one Parameter: b.weight = a.weight."
                )


class Backend:
    """The `device` computes. The `layout` spreads the model and the batch over devices."""

    def __init__(self, layout: Layout, group: Group, seed: int, precision: str = "fp32") -> None:
        self.device: Device = layout.device
        self.layout, self.group, self.run_seed = layout, group, seed
        self._dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
        self.is_pod = layout.replicas < group.size  # several hosts run one program
        # Checkpoints record this. Equal descriptions compute bit-identical results.
        self.description = self.device.name + layout.description
        self._compile_seconds = self.device.compile_seconds()

    def to_device(self, batches: Batches, rows: int, ahead: bool) -> Generator[list[Tensor]]:
        """Move batches of `rows` samples. On XLA, MpDeviceLoader moves them `ahead` of the step."""
        return self.device.feed(batches, self.layout.input_sharding(rows), ahead)

    def seed(self, purpose: Purpose, *counters: int) -> None:
        """Seed the host's generators and the device's."""
        self.device.seed(seed_host(self.run_seed, purpose, *counters))

    def sync(self, exposed: Callable[[], list[Tensor]] | None = None) -> None:
        """XLA runs what it has traced. After user code, give it the tensors that were exposed."""
        self.layout.release()
        self.device.sync(exposed)

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return NO_CONTEXT
        # Cached casts would outlive an optimizer step in the middle of an update.
        return torch.autocast(self.device.type, self._dtype, enabled, cache_enabled=False)

    def new_compile_seconds(self) -> float:
        """The time spent compiling since the last call."""
        before, self._compile_seconds = self._compile_seconds, self.device.compile_seconds()
        return self._compile_seconds - before
