"""`resume_reset`: go on from another run's checkpoint with new data, a new schedule, or both."""

import contextlib
from collections.abc import Collection, Iterator

from torch.optim.lr_scheduler import LRScheduler

from tpuloop.checkpoint.manifest import Manifest
from tpuloop.state import STREAM, State

ALL = "data", "scheduler"
_SCHEDULED = ["lr", "initial_lr", "max_lr", "min_lr"]
_SCHEDULED += ["betas", "momentum", "base_momentum", "max_momentum"]  # which some schedules cycle


def forget(saved: Manifest, resets: Collection[str]) -> None:
    """Make a manifest in memory stand at the start of what is reset."""
    progress = saved.progress
    if resets:
        progress.finished, progress.periodic_best, progress.evals_since_best = None, None, 0
        progress.recent_skips = []
    if "data" in resets:
        saved.samples, saved.epoch, saved.next_batch = 0, 0, []
        saved.entries.pop(STREAM, None)
    if "scheduler" in resets:
        progress.schedule_start = saved.step


def fresh_entries(state: State, resets: Collection[str]) -> set[str]:
    """The names of those that stay as they were built."""
    names = {STREAM} if "data" in resets else set()
    if "scheduler" in resets:
        tracked = [name for name, obj in state.tracked.items() if isinstance(obj, LRScheduler)]
        names.update(["scheduler", *tracked])
    return names


@contextlib.contextmanager
def keeping_rates(state: State) -> Iterator[None]:
    """Goes around a restore, which brings back what the old schedule had set in the optimizers."""
    built = [(each, list(map(dict, each.param_groups))) for each in state.optimizers.values()]
    yield
    for optimizer, groups in built:
        for group, fresh in zip(optimizer.param_groups, groups, strict=False):
            for key in _SCHEDULED:
                if key in fresh:
                    group[key] = fresh[key]
                else:
                    group.pop(key, None)


def in_words(resets: Collection[str]) -> str:
    names = [name for name in ALL if name in resets]
    verb = "starts" if len(names) == 1 else "start"
    return f"The {' and the '.join(names)} {verb} afresh here, and all other state is restored."
