"""Look at every step's loss, a few steps late, so that no step waits for the device.

All steps are looked at before a save. So where a run stops does not depend on any interval.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tpuloop.errors import Error
from tpuloop.state import State
from tpuloop.training.scalars import Scalars

_MOST_SKIPS, _OF_STEPS = 90, 100
_MOST_UNSCORED = 50  # steps at the start of a run
_NAMED_SKIPS = 10  # in a launch; later ones are only counted


class Vitals(NamedTuple):
    """Of one step on one rank. Its tensors become numbers when they are read."""

    step: int
    position: int  # of its first sample
    losses: list[tuple[Any, Any]]  # each with its weight, if it has one
    facts: dict[str, Any]

    @classmethod
    def of(cls, step: int, position: int, scalars: Scalars) -> "Vitals":
        losses = [(each.values["loss"], each.counts) for each in scalars.losses]
        return cls(step, position, losses or [(scalars.logged.get("loss", 0), None)], scalars.facts)

    def tensors(self) -> list[Tensor]:
        values = itertools.chain(*self.losses, self.facts.values())
        return [value for value in values if isinstance(value, Tensor)]

    def filled(self, numbers: Iterator[float]) -> "Vitals":
        """With the next of `numbers` in place of each of its `tensors`."""

        def number(value: Any) -> Any:
            return next(numbers) if isinstance(value, Tensor) else value

        losses = [(number(loss), number(weight)) for loss, weight in self.losses]
        return Vitals(*self[:2], losses, {k: number(v) for k, v in self.facts.items()})


class Health:
    """`samples` names those of the step that begins at a position, up to a limit."""

    def __init__(
        self,
        state: State,
        is_scaled: bool,
        samples: Callable[[int, int], str],
        warn: Callable[[str], None],
    ) -> None:
        self._state, self._is_scaled, self._samples, self._warn = state, is_scaled, samples, warn
        self._named = 0
        self._previous: Vitals | None = None

    def check(self, ranks: Sequence[Vitals]) -> None:
        """Count a skipped step, and refuse a bad one that was not skipped."""
        vitals, bad_loss, bad_norm = ranks[0], _bad_loss(ranks), _bad_norm(ranks[0])
        if vitals.facts.get("skipped"):
            self._count_skip(vitals, bad_loss or bad_norm or "the gradient norm is a spike")
        elif why := bad_loss or (not self._is_scaled and bad_norm):  # fp16's scaler skips those
            raise Error(self._diverged(vitals, why))
        self._previous = vitals
        if all(weight == 0 for each in ranks for _, weight in each.losses):
            self._count_unscored(vitals.step)

    def _count_unscored(self, step: int) -> None:
        if self._state.progress.unscored == step - 1:
            self._state.progress.unscored = step
            if step >= min(_MOST_UNSCORED, self._state.total_steps):
                raise Error(
                    f"the run trains on nothing: up to step {step}, every label is -100, or every "
                    "loss has the weight 0. Look at the labels of one sample. A response marker "
                    "that never matches, or a length that cuts all answers off, has this effect."
                )

    def _diverged(self, vitals: Vitals, why: str) -> str:
        text = f"training has diverged: {why} at step {vitals.step}, "
        text += f"on {self._samples(vitals.position, 256)}."
        if self._previous and not vitals.facts:
            earlier = self._samples(self._previous.position, 256)
            text += (
                f" Gradients are not measured, so the cause may be the step before, on {earlier}."
            )
        return (
            f"{text} Earlier checkpoints are untouched. To go on past bad steps, launch again with "
            "train.skip=nonfinite. Or try a lower learning rate, or train.clip_norm."
        )

    def _count_skip(self, vitals: Vitals, why: str) -> None:
        progress, step = self._state.progress, vitals.step
        recent = [each for each in progress.recent_skips if each > step - _OF_STEPS] + [step]
        progress.skipped, progress.recent_skips = progress.skipped + 1, recent
        if len(recent) >= _MOST_SKIPS:
            raise Error(
                f"train.skip has skipped {len(recent)} of the steps from {recent[0]} to {step}, so "
                f"the run stops: in the last, {why}. Earlier checkpoints are untouched. Mend the "
                "data, or go back with `tpuloop rewind` and a lower learning rate."
            )
        self._named += 1
        if self._named <= _NAMED_SKIPS:
            last = " From here on, train/skipped counts them." * (self._named == _NAMED_SKIPS)
            samples = self._samples(vitals.position, 16)
            self._warn(f"step {step} is skipped: {why}, on {samples}.{last}")


def _bad_loss(ranks: Sequence[Vitals]) -> str | None:
    for loss, weight in (pair for vitals in ranks for pair in vitals.losses):
        if weight != 0 and not math.isfinite(loss * (weight or 1)):
            return f"the loss is {loss * (weight or 1)}"
    return None


def _bad_norm(vitals: Vitals) -> str | None:
    odd = [value for value in vitals.facts.values() if not math.isfinite(value)]
    return f"the gradient norm is {odd[0]}" if odd else None
