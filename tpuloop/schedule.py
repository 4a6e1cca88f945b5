"""The built-in learning-rate schedule, and what the loop needs to know about torch's."""

import functools
import inspect
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    LambdaLR,
    LRScheduler,
    ReduceLROnPlateau,
    SequentialLR,
)

from tpuloop.errors import ConfigError

_ENDS = ("T_max", "total_steps", "num_training_steps")


class WarmupDecay(LRScheduler):
    """A linear warm-up, then a cosine or linear decay to `final_factor` times the base rate.

    The rate follows from the step alone, so a resumed run follows a new length or a new base rate.
    `total_steps` defaults to the length of the run. With `decay_steps`, the rate holds at its peak
    until only so many are left. Below 1, that and `warmup_steps` are shares of `total_steps`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: float = 0,
        decay: str = "cosine",
        final_factor: float = 0.0,
        total_steps: int | None = None,
        decay_steps: float | None = None,
    ) -> None:
        if decay not in ("cosine", "linear"):
            raise ValueError(f"decay should be cosine or linear, not {decay!r}")
        if isinstance(warmup_steps, str) or isinstance(decay_steps, str):
            raise ValueError(
                "warmup_steps and decay_steps are numbers: steps, or a share such as 0.1"
            )
        if warmup_steps < 0 or not 0 <= final_factor <= 1 or (total_steps or 1) < 1:
            raise ValueError("steps cannot be negative, and final_factor should be from 0 to 1")
        if decay_steps is not None and not (
            decay_steps >= 0 and (decay_steps < 1 or decay_steps % 1 == 0)
        ):
            raise ValueError(
                f"decay_steps should be a whole number from 0 on, or a share, not {decay_steps}"
            )
        self.warmup_steps, self.decay, self.final_factor = warmup_steps, decay, final_factor
        self.total_steps, self.decay_steps = total_steps, decay_steps
        self._run_steps: int | None = None
        self._nested = False  # in a torch scheduler, which then owns the rate
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor, groups = self._factor(self.last_epoch), self.optimizer.param_groups
        scheduled = [base * factor for base in self.base_lrs[: len(groups)]]
        # As with torch's schedulers, a group that is added later keeps its own rate.
        return scheduled + [group["lr"] for group in groups[len(scheduled) :]]

    def _factor(self, step: int) -> float:
        total = self.total_steps or self._run_steps
        warmup = _in_steps(self.warmup_steps, total or 0)  # an Engine tells the total in a moment
        if step <= warmup:
            return min(1.0, (step + 1) / warmup) if warmup else 1.0
        if total is None:
            raise ValueError("outside an Engine, WarmupDecay needs total_steps")
        decaying = total if self.decay_steps is None else _in_steps(self.decay_steps, total)
        start = max(warmup, total - decaying)
        if step <= start:
            return 1.0
        done = min(1.0, (step - start) / max(1, total - start))
        left = (1 + math.cos(math.pi * done)) / 2 if self.decay == "cosine" else 1 - done
        return self.final_factor + (1 - self.final_factor) * left

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "run_steps": self._run_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._run_steps = self._run_steps or state_dict["run_steps"]  # outside an Engine
        if self.last_epoch >= 0 and not self._nested:
            self._set_rates()

    def _set_rates(self) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate


def _in_steps(length: float, total: int) -> float:
    return math.ceil(Fraction(str(length)) * total) if 0 < length < 1 else length


def follow_length(scheduler: Any, total_steps: int | None) -> None:
    """Tell every WarmupDecay in `scheduler` how many steps it has."""
    for start, part in _parts(scheduler):
        if isinstance(part, WarmupDecay):
            if total_steps is None and part.total_steps is None:
                raise ConfigError(
                    "WarmupDecay needs the run's length, which train.epochs does not give for a "
                    "stream. Set train.steps, or scheduler.total_steps."
                )
            part._run_steps = None if total_steps is None else total_steps - start
            part._nested = part is not scheduler
            if part.last_epoch == 0 == start and 0 < part.warmup_steps < 1:
                part._set_rates()  # the first depends on the length


class Horizon(NamedTuple):
    argument: str
    step: int


def horizon(scheduler: Any, start: int = 0) -> Horizon | None:
    """The argument that ends a torch schedule, and the step at which it does."""
    if isinstance(scheduler, SequentialLR):  # only its last part runs on for ever
        return horizon(scheduler._schedulers[-1], start + [0, *scheduler._milestones][-1])
    ends = [end for part in getattr(scheduler, "_schedulers", []) if (end := horizon(part, start))]
    if not isinstance(scheduler, WarmupDecay):
        arguments = dict(getattr(scheduler, "__dict__", {}))
        for function in arguments.get("lr_lambdas", []):  # Transformers' are partial functions
            arguments |= getattr(function, "keywords", {})
        ends += [Horizon(name, start + arguments[name]) for name in _ENDS if arguments.get(name)]
    return min(ends, key=lambda end: end.step, default=None)


def watches_metric(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)


def step_scheduler(scheduler: Any, steps: int) -> None:
    """After `steps` optimizer steps. A scheduler that watches a metric is stepped by evals."""
    if scheduler is None or watches_metric(scheduler):
        return
    if not required_arguments(scheduler):
        scheduler.step()
        return
    scheduler.step(steps)
    if hasattr(scheduler, "step_update"):  # timm's act on one of the two, by `t_in_epochs`
        scheduler.step_update(steps)


def required_arguments(scheduler: Any) -> list[str]:
    """Those of a scheduler's `step` method."""
    return _required(getattr(type(scheduler), "step", None))


@functools.cache
def _required(method: Any) -> list[str]:
    parameters = list(inspect.signature(method).parameters.values())[1:] if method else []
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return [each.name for each in named if each.default is each.empty]


def forget_best(scheduler: Any) -> None:
    if watches_metric(scheduler):
        scheduler.best, scheduler.num_bad_epochs = scheduler.mode_worse, 0


def follow_new_plan(scheduler: Any) -> None:
    """A LambdaLR's functions are built afresh, but its next rate was saved from the old ones."""
    if isinstance(scheduler, LambdaLR):
        groups = scheduler.optimizer.param_groups
        for number, function in enumerate(scheduler.lr_lambdas):
            rate = scheduler.base_lrs[number] * function(scheduler.last_epoch)
            if rate != scheduler.get_last_lr()[number]:
                groups[number]["lr"] = rate


def schedulers_in(scheduler: Any) -> list[Any]:
    """A scheduler, if there is one, and those that it is made of."""
    return [part for _, part in _parts(scheduler) if part is not None]


def _parts(scheduler: Any, start: int = 0) -> Iterator[tuple[int, Any]]:
    """A scheduler and those inside it, each with the step at which it starts."""
    yield start, scheduler
    for number, part in enumerate(getattr(scheduler, "_schedulers", [])):
        offset = [0, *scheduler._milestones][number] if isinstance(scheduler, SequentialLR) else 0
        yield from _parts(part, start + offset)
