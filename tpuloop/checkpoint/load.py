"""`tpuloop.load`: a checkpoint as plain CPU state, on any machine."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from tpuloop.checkpoint.manifest import Damaged, Pruned
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import ATTEMPTS, ITSELF, Candidates, Name, RunFolder
from tpuloop.errors import CheckpointError, did_you_mean
from tpuloop.process import warn
from tpuloop.state import ATTRIBUTES

T = TypeVar("T")


def load(path: str | os.PathLike[str], step: int | str = "latest") -> Mapping[str, Any]:
    """Open a run or a checkpoint folder, local or remote. `step` is "latest", "best" or a number.

    The result maps "step", "model", "optimizer", "scheduler" and each tracked name to CPU state
    that is ready for `load_state_dict`. Each is read and verified when it is first used.
    Per-rank state is a list with an item for each rank.
    """
    return _Loaded(find(path, step))


def find(path: str | os.PathLike[str], step: int | str = "latest") -> Checkpoint:
    return read_from(path, step, lambda checkpoint: checkpoint)


def read_from(path: str | os.PathLike[str], step: int | str, read: Callable[[Checkpoint], T]) -> T:
    """`read(checkpoint)`. If a live run prunes that one meanwhile, it is chosen afresh."""
    for _ in range(ATTEMPTS - 1):
        with contextlib.suppress(Pruned):
            return read(_choose(path, step))
    return read(_choose(path, step))


def _choose(path: str | os.PathLike[str], step: int | str) -> Checkpoint:
    if step not in ("latest", "best") and type(step) is not int:
        raise ValueError(f'step should be "latest", "best" or a number, not {step!r}')
    folder = RunFolder(path)
    listing = folder.contents()
    if not listing.has_saved:
        raise CheckpointError(f"there is no checkpoint in {folder.url}")
    names = listing.committed
    if step == "latest":
        return _newest(folder, names)
    if step == "best":
        newest = _newest(folder, names)
        if newest.manifest.progress.best is None:
            raise CheckpointError(f"{newest.url} records no best step: set eval.best when training")
        step = newest.manifest.progress.best.step
        if names != [ITSELF] and all(name.step != step for name in names):
            raise CheckpointError(
                f"the best step of {folder.url} was {step}, but that checkpoint has been deleted "
                f"or set aside. Choose one of: {sorted({name.step for name in names})}"
            )

    if names == [ITSELF]:
        checkpoint = _newest(folder, names)
        if checkpoint.manifest.step != step:
            raise CheckpointError(
                f"{folder.url} is the checkpoint at step {checkpoint.manifest.step}, not {step}. "
                "Give the run's folder to choose among its checkpoints."
            )
        return checkpoint
    steps = sorted({name.step for name in names})
    if step not in steps:
        raise CheckpointError(f"{folder.url} has no checkpoint at step {step}. It has: {steps}")
    return _newest(folder, [name for name in names if name.step == step])


def _newest(folder: RunFolder, names: list[Name]) -> Checkpoint:
    candidates = Candidates(folder, names)
    checkpoint, _ = candidates.read_among_these(lambda _: None)
    for name, why in candidates.damaged.items():
        warn(f"{folder.url_of(name)} is damaged ({why}); using {checkpoint.url}")
    return checkpoint


class _Loaded(Mapping[str, Any]):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._names = ["step", *(n for n in checkpoint.manifest.entries if n != ATTRIBUTES)]
        self._read: dict[str, Any] = {"step": checkpoint.manifest.step}

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(f"{name} is not in {self!r}.{did_you_mean(name, self._names)}")
        if name not in self._read:
            entry = self._checkpoint.manifest.entries[name]
            try:
                values = [self._checkpoint.value(tree) for tree in entry.trees]
            except Damaged as error:
                raise Damaged(f"{self._checkpoint.url} is damaged: {error}") from None
            self._read[name] = values if entry.per_rank else values[0]
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<checkpoint {self._checkpoint.url} with {', '.join(self._names)}>"
