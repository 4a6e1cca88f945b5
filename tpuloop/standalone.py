"""The data and checkpoint parts alone, for a loop of your own in one process."""

import contextlib
import itertools
import numbers
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tpuloop.backends.base import Layout, open_device
from tpuloop.checkpoint import snapshot
from tpuloop.checkpoint.manifest import METRICS, Header
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import Candidates, Lease, RunFolder
from tpuloop.checkpoint.write import Save, Writer
from tpuloop.data.batches import TrainSource
from tpuloop.data.seeding import OwnGenerators, Purpose, seed_host
from tpuloop.distributed.group import Group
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
        own = OwnGenerators(dataset), OwnGenerators(collate)
        self._source = TrainSource(dataset, batch_size, seed, collate, *own, shuffle=shuffle)

    def __getitem__(self, step: int) -> Any:
        if step < 0:
            raise IndexError("batches have no end to count from")
        batch = self._source[step * self._source.size].unflatten()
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
        if keep_last and not (isinstance(keep_last, numbers.Integral) and keep_last > 0):
            raise ValueError(
                f"keep_last should be a positive whole number, or None for all, not {keep_last!r}"
            )
        self.step = 0
        self._highest = 0  # the step that a resume would take
        self._folder, self._objects = RunFolder(run_dir), objects
        self._lease = Lease(self._folder)
        self._writer = Writer(self._lease, Group(), Retention(keep_last))
        self._layout = Layout(open_device("cpu", 0), Group())  # it copies from any device

    def __enter__(self) -> "Checkpoints":
        try:
            self._lease.acquire()
            self._restore()
        except BaseException:
            self._lease.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.closing(self._lease):
            self._writer.wait()

    def save(self, step: int) -> None:
        """Copy the state after `step` steps to host memory, and write it in the background."""
        self._writer.wait()
        if step < self._highest <= self.step:  # once, when the steps turn back
            warn(
                f"step {step} is saved, but {self._folder.url} has step {self._highest}. A resume "
                "takes the highest step, and the next save may prune this one. Count on from "
                "`checkpoints.step`, or go back with `tpuloop rewind`."
            )
        items = {
            name: snapshot.Item(snapshot.state_of(obj), lambda tensor: tensor.is_cpu)
            for name, obj in self._objects.items()
        }
        copy = snapshot.take(items, self._layout, rank=0)
        self._writer.start(Save(Header(step=step), copy, {METRICS: b""}))
        self.step, self._highest = step, max(step, self._highest)

    def _restore(self) -> None:
        listing = self._folder.listing()
        if not listing.has_saved:
            return
        candidates = Candidates(self._folder, listing.committed)
        checkpoint, states = candidates.read_newest(self._read)
        for name, why in candidates.damaged.items():
            warn(f"{self._folder.url_of(name)} is damaged: {why}")
        for key, obj in self._objects.items():
            obj.load_state_dict(states[key])
        self.step = self._highest = checkpoint.manifest.step
        self._lease.set_aside(candidates.damaged)

    def _read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        entries = checkpoint.manifest.entries
        if missing := self._objects.keys() - entries.keys():
            raise CheckpointError(f"{checkpoint.url} has no {some(sorted(missing))}")
        trees = {key: entries[key].trees[0] for key in self._objects}
        states = {key: checkpoint.value(tree, as_it_lay=True) for key, tree in trees.items()}
        checkpoint.verify()
        return states
