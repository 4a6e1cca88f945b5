"""A run's counters and its tracked objects. training/entries.py chooses what of it is saved."""

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar

import pydantic
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.errors import ConfigError
from tpuloop.values import tensors_in

T = TypeVar("T")
Finish = Literal["length", "request", "patience"]

ENDLESS = 2**53  # the length of a run that only its stream's last epoch will end
# A run keeps the rules that it began with, so that it goes on bit for bit. From 2 on, frozen parts
# keep their eval mode, large layers in a list are sharded one by one, and a Sequential is compiled.
RULES = 2
ATTRIBUTES = "engine.attributes"  # the name under which what hooks have changed is saved
STREAM = "data.train"  # the name under which a stream's position is tracked
SKIP_NORMS = "train.skip"  # and that of the recent gradient norms
STEP_HOOKS = "update", "loss", "before_optimizer_step"  # those of an engine that a step calls
# All that training calls. Only these are searched for changes to data that workers have copied.
HOOKS = *STEP_HOOKS, "prepare", "after_step", "metrics", "summarize"
_RESERVED = ("step", "model", "optimizer", "scheduler", ATTRIBUTES)


@dataclasses.dataclass
class Cursor:
    """A place in the training data. It counts the samples trained on, never those fetched."""

    samples: int = 0
    stream_epoch: int = 0  # a stream has no length from which to work it out
    stream: Any = None  # a stream's own position, which is saved as a tracked entry

    def state_dict(self) -> Any:
        return self.stream

    def load_state_dict(self, stream: Any) -> None:
        self.stream = stream


class Best(pydantic.BaseModel):
    metric: str
    mode: Literal["min", "max"]
    value: float
    step: int


class Progress(pydantic.BaseModel):
    """What the loop has decided so far."""

    finished: Finish | None = None
    eval_pending: bool = False  # a periodic eval was due at this step, and has not ended
    evaluated_step: int | None = None
    metrics: dict[str, float] = {}
    texts: dict[str, str] = {}  # the last eval's values that are not numbers
    lists: dict[str, list[Any]] = {}
    best: Best | None = None
    periodic_best: Best | None = None  # patience ignores closing evals
    evals_since_best: int = 0
    eval_set: list[float] = []  # a fingerprint of the data that these scores are of
    eval_sets: dict[str, list[float]] = {}  # in its place, if the sets have names
    # The latest step's row: None until it is read from the device, and empty once it is logged.
    unlogged: dict[str, pydantic.StrictInt | float] | None = {}
    skipped: int = 0  # steps, up to the latest that was read
    recent_skips: list[int] = []
    unscored: int = 0  # how many of the run's first steps had no label to score
    schedule_start: int = 0  # the step at which resume_reset began a new schedule


class State:
    """docs/engine.md lists the names that are public. The others are the loop's."""

    model: nn.Module  # the user's own module, never a wrapper
    optimizer: Optimizer

    def __init__(self) -> None:
        self.step = 0  # steps completed, skipped ones too
        self.total_steps = 0  # 0 until the data is built
        self.cursor = Cursor()
        self.epoch_before = 0  # before the latest step
        self.dataset_length: int | None = 0  # None for a stream, and 0 until it is built
        self.progress = Progress()
        self.metrics: dict[str, Any] = {}  # of the last eval, as in metrics.jsonl
        self.history = bytearray()  # the rows of metrics.jsonl, on rank 0
        self.seconds = collections.defaultdict[str, float](float)  # by account, over all launches
        self.differences: list[str] = []  # what resumes have changed or found, over all launches
        self.rules = RULES  # those that the run began with
        self.extras: dict[str, bytes] = {}  # the files of save_extras, on rank 0

        self.scheduler: Any = None
        self.tracked: dict[str, Any] = {}
        self.per_rank: set[str] = set()
        self.placed: list[nn.Module] = []  # on the device, whether or not they are tracked
        self.ignored: set[str] = set()  # the engine's attributes that are not saved
        self.always_saved: set[str] = set()  # weights that an export needs, frozen or not
        self.unsaved_frozen: list[str] = []  # the frozen weights that are still as they were built

        # How the job was built, for a resume to compare itself with:
        self.arguments: dict[str, Any] = {}  # of optimizers and schedulers
        self.groups: dict[str, list[list[Any]]] = {}  # optimizers' parameters, by name
        self.first_values: dict[str, dict[str, str]] = {}  # checksums of buffers and the like
        self.checksums: dict[str, str] = {}  # of the model's weights, if some may be left out
        self.setup_needs_weights = False  # those of init_from, which a resume then loads again
        self.awaits_weights = False  # built on meta, so a restore has nothing to spoil
        self.weights_are_overwritten = False  # a restore has begun to write over them
        self._building = False

        # Kept at hand by `refresh`, since each step needs them:
        self.optimizers: dict[str, Optimizer] = {}
        self.submodules: list[nn.Module] = []
        self.parameters: list[Tensor] = []  # those whose gradients the loop clears

    @property
    def samples(self) -> int:
        """Samples trained on, which is the position in the data."""
        return self.cursor.samples

    @property
    def epoch(self) -> int:
        """Whole epochs trained."""
        length = self.dataset_length
        return self.cursor.samples // length if length else self.cursor.stream_epoch

    @property
    def finished(self) -> bool:
        """Whether the run has reached its end, as opposed to a stop on the way."""
        return self.progress.finished is not None

    @property
    def known_steps(self) -> int | None:
        """The run's length, unless only the end of a stream will tell."""
        return None if self.total_steps == ENDLESS else self.total_steps

    @property
    def scheduled_steps(self) -> int:
        """The steps taken under the present schedule."""
        return self.step - self.progress.schedule_start

    def advance(self, cursor: Cursor) -> None:
        """Count one step, and move the data position past its samples."""
        self.step += 1
        self.progress.unlogged = None
        self.epoch_before = self.epoch
        vars(self.cursor).update(vars(cursor))  # in place, since the cursor may be tracked

    def track(self, name: str, obj: T, per_rank: bool = False) -> T:
        """Save and restore `obj`, through its `state_dict` and `load_state_dict`. Returns `obj`.

        Its state must be equal on all ranks, unless it is tracked `per_rank`.
        """
        if not self._building:
            raise ConfigError(f"track({name!r}) belongs in setup(), so that a resume restores it")
        if name in _RESERVED or name in self.tracked:
            raise ConfigError(f"cannot track {name!r}: that name is taken")
        for method in ("state_dict", "load_state_dict"):
            if not callable(getattr(obj, method, None)):
                raise ConfigError(f"cannot track {name!r}: {type(obj).__name__} has no {method}()")
        self.tracked[name] = obj
        if per_rank:
            self.per_rank.add(name)
        return obj

    def ignore(self, *names: str) -> None:
        """Leave these attributes of the engine out of checkpoints: each launch has its own."""
        if not self._building:
            raise ConfigError("ignore() belongs in setup(), so that it holds in every launch")
        for name in names:
            if not (isinstance(name, str) and name.isidentifier()):
                raise ConfigError(
                    f'ignore() takes names of the engine\'s attributes, such as "cache" for '
                    f"self.cache, and not {name!r:.60}"
                )
        self.ignored.update(names)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """The build hooks run in here. `track` and `ignore` work only then."""
        self._building = True
        yield
        self._building = False
        self.refresh()

    def refresh(self) -> None:
        """Find the optimizers, modules and parameters again: user code may have changed them."""
        # What is as it was stays the same object, by which replay sees that at a glance.
        optimizers = {k: v for k, v in self.entries().items() if isinstance(v, Optimizer)}
        self.optimizers = self.optimizers if optimizers == self.optimizers else optimizers
        self.submodules = _same_or(self.submodules, _walk(self.modules()))
        shared = _walk(self.shared_modules()) if self.per_rank else self.submodules
        tables = [module._parameters for module in shared]
        found: list[Tensor] = [p for table in tables for p in table.values() if p is not None]
        for optimizer in self.optimizers.values():
            found += parameters_of(optimizer)
        self.parameters = _same_or(self.parameters, list({id(p): p for p in found}.values()))

    def entries(self) -> dict[str, Any]:
        """Everything with a state_dict, by its name in a checkpoint."""
        main = {name: getattr(self, name, None) for name in ("model", "optimizer", "scheduler")}
        return {name: obj for name, obj in main.items() if obj is not None} | self.tracked

    def name_of(self, optimizer: Optimizer) -> str:
        return next(name for name, each in self.optimizers.items() if each is optimizer)

    def modules(self) -> list[nn.Module]:
        """The model, and the other modules that were tracked or placed."""
        tracked = [obj for obj in self.entries().values() if isinstance(obj, nn.Module)]
        return list(dict.fromkeys([*tracked, *self.placed]))

    def shared_modules(self) -> list[nn.Module]:
        """The modules that are equal on all ranks."""
        own = {id(self.tracked[name]) for name in self.per_rank}
        return [module for module in self.modules() if id(module) not in own]

    def tensors(self) -> list[Tensor]:
        """The tensors of modules and tracked objects, as they are now: hooks may replace them."""
        tensors = [
            tensor
            for module in self.submodules
            for table in (module._parameters, module._buffers)
            for tensor in table.values()
            if tensor is not None
        ]
        for obj in self.tracked.values():
            if not isinstance(obj, nn.Module | Optimizer | LRScheduler | Cursor):
                tensors += tensors_in(obj.state_dict())
        return tensors

    def __repr__(self) -> str:
        return f"State(step={self.step}, epoch={self.epoch}, metrics={self.metrics})"


def is_overridden(engine: Any, *hooks: str) -> bool:
    """Whether a subclass, or the engine object itself, has replaced any of these hooks."""
    for hook in hooks:
        function = getattr(getattr(engine, hook), "__func__", None)
        if getattr(function, "__globals__", {}).get("__name__") != "tpuloop.engine":
            return True
    return False


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def saved_buffers(modules: Iterable[nn.Module]) -> list[tuple[dict[str, Any], str]]:
    """The table and the name of each buffer that a checkpoint holds. The others are caches."""
    return [
        (module._buffers, name)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]


def _same_or(old: list[T], new: list[T]) -> list[T]:
    return old if len(old) == len(new) and all(map(operator.is_, old, new)) else new


def _walk(roots: list[nn.Module]) -> list[nn.Module]:
    """Each module in `roots` once, in torch's order. It is much quicker than `Module.modules`."""
    found: dict[int, nn.Module] = {}
    pending: list[nn.Module | None] = [*reversed(roots)]
    while pending:
        module = pending.pop()
        if module is not None and id(module) not in found:
            found[id(module)] = module
            if children := module._modules:
                pending += reversed(children.values())
    return list(found.values())
