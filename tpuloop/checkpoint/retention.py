"""Which checkpoints to keep."""

from collections.abc import Iterable
from typing import NamedTuple


class Retention(NamedTuple):
    last: int | None = None  # None keeps them all
    every_steps: int | None = None

    def keep(self, steps: Iterable[int], best: int | None) -> set[int]:
        ordered = sorted(set(steps))
        newest = ordered[-self.last :] if self.last else ordered
        milestones = [step for step in ordered if self.every_steps and step % self.every_steps == 0]
        return {*newest, *milestones, *(step for step in ordered if step == best)}
