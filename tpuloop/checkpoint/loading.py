"""`tpuloop.load`: a checkpoint as plain CPU state, on any machine."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from tpuloop.checkpoint.folder import Name, RunFolder
from tpuloop.checkpoint.manifest import MANIFEST, Damaged
from tpuloop.checkpoint.reading import Checkpoint
from tpuloop.errors import CheckpointError, did_you_mean
from tpuloop.process import warn


def load(path: str | os.PathLike[str], step: int | str = "latest") -> Mapping[str, Any]:
    """Open a run or a checkpoint folder, local or remote. `step` is "latest", "best" or a number.

    The result maps "step", "model", "optimizer", "scheduler" and each tracked name to CPU state
    that is ready for `load_state_dict`. Each is read and verified when it is first used.
    Per-rank state is a list with an item for each rank.
    """
    return _Loaded(find(path, step))


def find(path: str | os.PathLike[str], step: int | str = "latest") -> Checkpoint:
    if step not in ("latest", "best") and type(step) is not int:
        raise ValueError(f'step should be "latest", "best" or a number, not {step!r}')
    folder = RunFolder(path)
    if MANIFEST in folder.storage.list(""):
        return _open_single(folder, step)

    survey = folder.survey()
    if not survey.has_saved:
        raise CheckpointError(f"there is no checkpoint in {folder.url}")
    names = survey.committed
    if step == "best":
        step = _best_step(_newest(folder, names))
    if step != "latest":
        names = [name for name in names if name.step == step]
        if not names:
            steps = sorted({name.step for name in survey.committed})
            raise CheckpointError(f"{folder.url} has no checkpoint at step {step}. It has: {steps}")
    return _newest(folder, names)


def _open_single(folder: RunFolder, step: int | str) -> Checkpoint:
    try:
        checkpoint = Checkpoint(folder.storage, "")
    except Damaged as error:
        raise Damaged(f"{folder.url} is damaged: {error}") from None
    wanted = _best_step(checkpoint) if step == "best" else step
    if wanted not in ("latest", checkpoint.manifest.step):
        raise CheckpointError(
            f"{folder.url} is the checkpoint at step {checkpoint.manifest.step}, not {wanted}. "
            "Give the run's folder to choose among its checkpoints."
        )
    return checkpoint


def _newest(folder: RunFolder, names: list[Name]) -> Checkpoint:
    damaged: dict[Name, str] = {}
    checkpoint = next(folder.openable(names, damaged), None)
    if checkpoint is None:
        raise folder.none_usable(damaged)
    for name, why in damaged.items():
        warn(f"{folder.storage.url(name.folder)} is damaged ({why}); using {checkpoint.url}")
    return checkpoint


def _best_step(checkpoint: Checkpoint) -> int:
    best = checkpoint.manifest.progress.best
    if best is None:
        raise CheckpointError(f"{checkpoint.url} records no best step: set eval.best when training")
    return best.step


class _Loaded(Mapping[str, Any]):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._names = ["step", *checkpoint.manifest.entries]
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
