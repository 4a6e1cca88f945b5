"""Which checkpoints to keep. Histories are one run's checkpoints, oldest first."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tpuloop.checkpoint.manifest import Manifest
from tpuloop.state import Best


class Retention(NamedTuple):
    last: int | None = None  # None keeps them all
    every_steps: int | None = None

    def keep(self, steps: Iterable[int], best: int | None) -> set[int]:
        ordered = sorted(set(steps))
        newest = ordered[-self.last :] if self.last else ordered
        milestones = [step for step in ordered if self.every_steps and step % self.every_steps == 0]
        return {*newest, *milestones, *(step for step in ordered if step == best)}


class Summary(NamedTuple):
    """The little of a manifest that decides what is kept."""

    step: int
    every_steps: int | None  # keep_every_steps, when it was written
    best: Best | None
    eval_data: Any  # data.eval
    eval_set: list[float]  # its fingerprint, which older releases did not take
    nan: dict[str, int] | None

    @classmethod
    def of(cls, manifest: Manifest) -> "Summary":
        every_steps = manifest.config.get("checkpoint", {}).get("keep_every_steps")
        eval_data = manifest.config.get("data", {}).get("eval")
        best, sets = manifest.progress.best, manifest.progress.eval_sets
        watched = sets.get(best.metric.split("/")[1]) if best else None
        eval_set = watched or manifest.progress.eval_set
        return cls(manifest.step, every_steps, best, eval_data, eval_set, manifest.nan)


def promised(history: Sequence[Summary]) -> set[int]:
    """The steps that stay for good: milestones of any launch, and bests that were never beaten."""
    steps, intervals = set(), set()
    for summary in reversed(history):  # a launch's milestones include those that it found
        if summary.every_steps:
            intervals.add(summary.every_steps)
        if any(summary.step % interval == 0 for interval in intervals):
            steps.add(summary.step)
    for earlier, later in itertools.pairwise(history):
        if earlier.best and not _same_contest(earlier, later):
            steps.add(earlier.best.step)
    return steps


def before_nan(history: Sequence[Summary]) -> dict[str, Summary]:
    """For each value that has gained NaN, its last checkpoint with the fewest.

    A placeholder that was NaN from the start has gained none, and so keeps nothing.
    """
    found = {}
    for name in history[-1].nan or {}:
        counts = [(summary.nan or {}).get(name, 0) for summary in reversed(history)]
        if age := counts.index(min(counts)):
            found[name] = history[-1 - age]
    return found


def with_their_bests(steps: Iterable[int], history: Sequence[Summary]) -> set[int]:
    """A run can go back to any checkpoint that is kept, and then has that one's best."""
    kept = set(steps)
    for summary in reversed(history):
        if summary.step in kept and summary.best:
            kept.add(summary.best.step)
    return kept


def _same_contest(earlier: Summary, later: Summary) -> bool:
    """Whether the later best is the earlier one, or has beaten it by the same measure."""
    old, new = earlier.best, later.best
    if old is None or new is None or old == new:
        return old == new
    if (old.metric, old.mode, earlier.eval_data) != (new.metric, new.mode, later.eval_data):
        return False
    if earlier.eval_set and earlier.eval_set != later.eval_set:
        return False
    return new.value < old.value if new.mode == "min" else new.value > old.value
