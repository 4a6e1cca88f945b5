"""The data and checkpoint parts alone, for a loop of your own in one process."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tpuloop.checkpoint import snapshot
from tpuloop.checkpoint.folder import Name, RunFolder
from tpuloop.checkpoint.launch import Launch, Lock
from tpuloop.checkpoint.manifest import About, Damaged
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.slices import HostCopier, HostSlice
from tpuloop.checkpoint.writing import Writer
from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.data.sources import TrainSource
from tpuloop.errors import CheckpointError, some
from tpuloop.process import warn


class Batches:
    """An Engine's batches, by step: `batches[step]` costs the same at any step.

    Taking one also seeds torch (its CPU and CUDA generators), NumPy and `random` for that step.
    On XLA, follow it with `xm.set_rng_state(torch.initial_seed())`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if len(dataset) == 0 or batch_size < 1:
            raise ValueError("Batches needs a dataset with samples, and a positive batch_size")
        self._source = TrainSource(dataset, batch_size, seed, collate, shuffle=shuffle)

    def __getitem__(self, step: int) -> Any:
        if step < 0:
            raise IndexError("batches have no end to count from")
        batch = self._source[step * self._source.size].unpack()
        device_seed = seed_host(self._source.seed, Purpose.MICRO_BATCH, step, 0, 0)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(device_seed)
        return batch

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, itertools.count())


class Checkpoints:
    """Saves named objects, each with a state_dict, into a run folder. Use it in a `with`.

    Entering restores the newest whole checkpoint into the objects, and sets `step`. Leaving waits
    for the last commit.
    """

    def __init__(
        self, run_dir: str | os.PathLike[str], keep_last: int | None = 3, **objects: Any
    ) -> None:
        if "step" in objects:
            raise ValueError('"step" is a reserved name')
        self.step = 0
        self._folder, self._objects = RunFolder(run_dir), objects
        self._retention, self._lock = Retention(keep_last), Lock(self._folder)
        self._host = _Host()

    def __enter__(self) -> "Checkpoints":
        self._lock.acquire(create=True)
        try:
            launch = Launch.take(self._folder)
            launch.set_aside(self._restore())
        except BaseException:
            self._lock.close()
            raise
        self._writer = Writer(launch, self._host, self._retention, {}, lambda *_: None)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._writer.wait()
        finally:
            self._lock.close()

    def save(self, step: int) -> None:
        """Copy the state after `step` steps to host memory, and write it in the background."""
        self._writer.wait()
        items = {
            name: snapshot.Item(snapshot.state_of(obj), lambda tensor: tensor.is_cpu)
            for name, obj in self._objects.items()
        }
        self._writer.start(snapshot.take(items, self._host, rank=0), About(step=step), b"")
        self.step = step

    def _restore(self) -> dict[Name, str]:
        """Returns the checkpoints that were found damaged on the way."""
        survey, damaged = self._folder.survey(), dict[Name, str]()
        for name in survey.committed:
            try:
                checkpoint = self._folder.open(name)
                entries = checkpoint.manifest.entries
                if missing := self._objects.keys() - entries.keys():
                    raise CheckpointError(f"{checkpoint.url} has no {some(sorted(missing))}")
                states = {key: checkpoint.value(entries[key].trees[0]) for key in self._objects}
                checkpoint.verify()
            except Damaged as error:
                damaged[name] = str(error)
                warn(f"{self._folder.storage.url(name.folder)} is damaged: {error}")
                continue
            for key, obj in self._objects.items():
                obj.load_state_dict(states[key])
            self.step = checkpoint.manifest.step
            return damaged
        if survey.has_saved:
            raise self._folder.none_usable(damaged)
        return damaged


class _Host:
    """One process whose tensors are whole, on any device."""

    rank = 0

    def __init__(self) -> None:
        self._copier = HostCopier()

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def is_sharded(self, tensor: Tensor) -> bool:
        return False

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]:
        return [[HostSlice.whole(copy)] for copy in self._copier.copy(tensors)]
