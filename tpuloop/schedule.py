"""The built-in learning-rate schedule, and what the loop needs to know about torch's."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau, SequentialLR

from tpuloop.errors import ConfigError


class WarmupDecay(LRScheduler):
    """A linear warm-up, then a cosine or linear decay to `final_factor` times the base rate.

    The rate follows from the step alone, so a resumed run follows a new length or a new base rate.
    `total_steps` defaults to the length of the run.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int = 0,
        decay: str = "cosine",
        final_factor: float = 0.0,
        total_steps: int | None = None,
    ) -> None:
        if decay not in ("cosine", "linear"):
            raise ValueError(f"decay should be cosine or linear, not {decay!r}")
        if warmup_steps < 0 or not 0 <= final_factor <= 1 or (total_steps or 1) < 1:
            raise ValueError("steps cannot be negative, and final_factor should be from 0 to 1")
        self.warmup_steps, self.decay, self.final_factor = warmup_steps, decay, final_factor
        self.total_steps = total_steps
        self._run_steps: int | None = None
        self._nested = False  # in a torch scheduler, which then owns the rate
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = self._factor(self.last_epoch)
        return [base * factor for base in self.base_lrs]

    def _factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if step == self.warmup_steps:
            return 1.0
        total = self.total_steps or self._run_steps
        if total is None:
            raise ValueError("outside an Engine, WarmupDecay needs total_steps")
        done = min(1.0, (step - self.warmup_steps) / max(1, total - self.warmup_steps))
        left = (1 + math.cos(math.pi * done)) / 2 if self.decay == "cosine" else 1 - done
        return self.final_factor + (1 - self.final_factor) * left

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "run_steps": self._run_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._run_steps = self._run_steps or state_dict["run_steps"]  # outside an Engine
        if self.last_epoch >= 0 and not self._nested:
            self._last_lr = self.get_lr()
            for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
                group["lr"] = rate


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


class Horizon(NamedTuple):
    argument: str
    step: int


def horizon(scheduler: Any) -> Horizon | None:
    """The argument that ends a torch schedule, and the step at which it does."""
    if isinstance(scheduler, SequentialLR):  # only its last part runs on for ever
        end = horizon(scheduler._schedulers[-1])
        start = scheduler._milestones[-1] if scheduler._milestones else 0
        return None if end is None else Horizon(end.argument, start + end.step)
    ends = [end for part in getattr(scheduler, "_schedulers", []) if (end := horizon(part))]
    if not isinstance(scheduler, WarmupDecay):
        names = [name for name in ("T_max", "total_steps") if getattr(scheduler, name, None)]
        ends += [Horizon(name, getattr(scheduler, name)) for name in names]
    return min(ends, key=lambda end: end.step, default=None)


def ends_with_an_error(scheduler: Any) -> bool:
    return any(isinstance(part, OneCycleLR) for _, part in _parts(scheduler))


def watches_metric(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)


def step_scheduler(scheduler: Any) -> None:
    """A scheduler that watches a metric is stepped by evals instead."""
    if scheduler is not None and not watches_metric(scheduler):
        scheduler.step()


def _parts(scheduler: Any, start: int = 0) -> Iterator[tuple[int, Any]]:
    """A scheduler and those inside it, each with the step at which it starts."""
    yield start, scheduler
    for number, part in enumerate(getattr(scheduler, "_schedulers", [])):
        offset = [0, *scheduler._milestones][number] if isinstance(scheduler, SequentialLR) else 0
        yield from _parts(part, start + offset)
