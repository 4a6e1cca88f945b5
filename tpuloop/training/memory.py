"""What a run keeps on each chip, whether that fits, and what to change if it does not."""

import contextlib
import functools
import inspect
import math
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.backends import choice, this_host
from tpuloop.backends.base import Backend
from tpuloop.checkpoint.run_folder import RunFolder
from tpuloop.checkpoint.storage import Disk
from tpuloop.config.schema import Config
from tpuloop.distributed.watchdog import Phase
from tpuloop.errors import ConfigError, Error, causes
from tpuloop.process import in_bytes, warn_once
from tpuloop.state import State

Shard = Callable[[Tensor], Sequence[int]]  # the shape of the largest part that a chip holds

_SIGNS = re.compile(
    r"RESOURCE_EXHAUSTED.*(alloc|memory|hbm)|out of memory|can't allocate memory", re.IGNORECASE
)
_KERNEL_CHOICES = "foreach", "fused", "capturable"
_WHERE = {
    Phase.BUILDING: "while the job was built",
    Phase.RESTORING: "while a checkpoint was read",
    Phase.EVAL: "in an eval",
}
_LAST_RESORT = "take more chips or larger ones, train fewer parameters, or make the job smaller."


class OutOfMemory(Error, torch.OutOfMemoryError):
    """The same for every device."""


class Footprint(NamedTuple):
    """Bytes on each chip. Activations come on top."""

    weights: int
    gradients: int
    optimizer: int
    uncounted: list[str]  # the optimizers whose state only a step would show

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def __str__(self) -> str:
        text = (
            f"{in_bytes(self.total)} ({self.weights:,} bytes of weights, {self.gradients:,} of "
            f"gradients and {self.optimizer:,} of optimizer state)"
        )
        return text + "".join(f", and the state of {name}" for name in self.uncounted)


def footprint(state: State, shard: Shard) -> Footprint:
    """From shapes alone, so it is known before any of it is allocated."""

    def size(tensor: Tensor) -> int:
        return math.prod(shard(tensor)) * tensor.element_size()

    weights = {t for module in state.modules() for t in (*module.parameters(), *module.buffers())}
    trained, moments, uncounted = set[Tensor](), 0, []
    for optimizer in state.optimizers.values():
        sizes = []
        for group in optimizer.param_groups:
            probe = functools.cache(functools.partial(_probe, optimizer, group))
            trained |= {each for each in group["params"] if each.requires_grad}
            for parameter in group["params"]:
                if parameter.requires_grad or optimizer.state.get(parameter):  # as Adagrad has
                    sizes.append(_scaled(probe(parameter.dim(), parameter.dtype), shard(parameter)))
        moments += sum(filter(None, sizes))
        uncounted += [type(optimizer).__name__] * (None in sizes)
    trained |= {each for each in state.model.parameters() if each.requires_grad}
    return Footprint(sum(map(size, weights | trained)), sum(map(size, trained)), moments, uncounted)


def _probe(
    optimizer: Optimizer, group: dict[str, Any], dims: int, dtype: torch.dtype
) -> list[Tensor] | None:
    """The state that a step gives a tiny parameter, whose dimension n has the length n + 2.

    None for an optimizer of the user's, whose code must not run more often than the run has steps.
    """
    kind = type(optimizer)
    if kind.__module__.startswith(("torch.optim", "transformers.")):
        with contextlib.suppress(Exception), torch.no_grad():  # it may need sparse gradients, say
            parameter = nn.Parameter(torch.ones([*range(2, dims + 2)], dtype=dtype, device="cpu"))
            parameter.grad = torch.ones_like(parameter)
            settings = group | {key: False for key in _KERNEL_CHOICES if key in group}
            settings |= {"params": [parameter], "lr": group["lr"] and 1e-3}
            tiny = kind([parameter])  # type: ignore[call-arg]
            tiny.param_groups[0].update(settings)
            inspect.unwrap(kind.step)(tiny)  # without the hooks
            values = tiny.state[parameter].items()  # of which the counters stay on the host
            return [
                t
                for key, t in values
                if isinstance(t, Tensor) and (t.dim() or not dims) and key != "step"
            ]
    return None


def _scaled(probed: list[Tensor] | None, shape: Sequence[int]) -> int | None:
    if probed is None:
        return None
    lengths = {1: 1, **dict(enumerate(shape, 2))}
    return sum(math.prod(lengths[n] for n in each.shape) * each.element_size() for each in probed)


def check_fit(config: Config, state: State, backend: Backend) -> str:
    """Refuse a run that no chip could hold. Returns the line that says what each one holds."""
    held, limit = footprint(state, backend.layout.shard_shape), backend.device.memory_bytes()

    def check() -> None:
        if limit and held.total > limit:
            problem = f"each chip would need {held} before any activations"
            raise ConfigError(
                _advise(f"{problem}, and has {in_bytes(limit)}.", _spread(config, backend))
            )

    backend.group.all_or_none(check)
    of_limit = f", of {in_bytes(limit)}" if limit else ""
    return f"Memory on each chip{of_limit}: {held}, plus activations"


def check_disk(config: Config, state: State, folder: RunFolder) -> None:
    """A disk that fills would stop the run at the same save in every launch."""
    keep = config.checkpoint.keep_last
    if not (keep and config.checkpoint.frozen and isinstance(folder.storage, Disk)):
        return
    whole = footprint(state, lambda tensor: tensor.shape)
    held = whole.weights + whole.optimizer
    place = next(
        path for path in (folder.storage.path, *folder.storage.path.parents) if path.exists()
    )
    room = shutil.disk_usage(place).free + held * len(folder.listing().committed)
    if 0 < room < held * (count := keep + 1 + bool(config.eval.best)):
        warn_once(
            f"run_dir may have to hold {count} checkpoints of {in_bytes(held)} at once, and has "
            f"room for {room // held}. Lower checkpoint.keep_last, or use a bucket."
        )


def explain(error: Exception, config: Config, state: State, backend: Backend, phase: Phase) -> None:
    """If an error means that memory has run out, raise one that says what to try."""
    kinds = RuntimeError, ValueError  # torch_xla raises both
    texts = [str(each) for each in causes(error) if isinstance(each, kinds)]
    said = next(filter(_SIGNS.search, "\n".join(texts).splitlines()), None)
    if said is None or isinstance(error, OutOfMemory):
        return
    cures = list(_spread(config, backend))
    if phase is Phase.EVAL:
        cures[:0] = _smaller_evals(config, backend.layout.chips)
    elif phase.account != "starting":
        cures += _smaller_steps(config, state, backend.layout.chips)
    problem = f"{backend.description} ran out of memory {_WHERE.get(phase, 'in training')}"
    raise OutOfMemory(_advise(f"{problem}: {said.strip():.300}", cures)) from error


def _advise(problem: str, cures: Iterable[str]) -> str:
    lines = [f"  {number}. {cure}" for number, cure in enumerate(cures, 1)]
    if not lines:
        return f"{problem}\nNo setting would help, so {_LAST_RESORT}"
    heading = "Add these overrides, in this order, until it fits. None changes the batch of a step."
    return "\n".join([problem, heading, *lines, f"If that is not enough, {_LAST_RESORT}"])


def _spread(config: Config, backend: Backend) -> Iterator[str]:
    layout, kind = backend.layout, backend.device.type
    idle = layout.chips == 1 and choice.chips_of(kind, this_host(kind)) > 1
    if layout.shards or kind == "cpu" or not (idle or layout.chips > 1):
        return
    overrides = ["parallel.shard=true"]
    if idle:
        overrides.append(
            "device=xla" if kind == "xla" else f"device={kind} parallel.processes=auto"
        )
    elif kind == "xla" and layout.replicas > 1:  # only SPMD shards
        overrides.append("parallel.processes=1")
    if config.train.precision == "fp16":
        overrides.append("train.precision=bf16")
    yield f"{' '.join(overrides)} spreads weights, gradients and optimizer state over the chips."


def _smaller_evals(config: Config, chips: int) -> Iterator[str]:
    size = config.eval.batch_size or config.data.batch_size // config.train.accumulate
    if (rows := math.ceil(size / chips)) > 1:
        yield f"eval.batch_size={rows // 2 * chips} scores fewer rows at once, down to {chips}."


def _smaller_steps(config: Config, state: State, chips: int) -> Iterator[str]:
    from tpuloop.backends.recompute import find_blocks

    train, rows = config.train, config.data.batch_size // chips
    if counts := [n for n in range(train.accumulate + 1, rows + 1) if rows % n == 0]:
        first = next((n for n in counts if n >= 2 * train.accumulate), rows)
        more = f" It can go up to {rows}." if first < rows else ""
        yield (
            f"train.accumulate={first} has each chip take {rows // first} of its {rows} rows at a "
            f"time, which BatchNorm and a contrastive loss notice.{more}"
        )
    with contextlib.suppress(ConfigError):  # the model has no list of layers
        if not train.recompute and find_blocks(state.model, True):
            yield "train.recompute=true computes activations again in place of keeping them."
    if train.precision == "fp32":
        yield "train.precision=bf16 halves the activations, and changes the rounding."
