"""Write a checkpoint in the background: every rank's tensors first, and then one manifest."""

import contextlib
import datetime
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from tpuloop.checkpoint.container import Container
from tpuloop.checkpoint.lease import Lease
from tpuloop.checkpoint.manifest import MANIFEST, File, Header, Manifest, check, checksum
from tpuloop.checkpoint.read import check_sizes
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import Name
from tpuloop.checkpoint.snapshot import Snapshot
from tpuloop.distributed.group import Group
from tpuloop.errors import CheckpointError, Error


class Save(NamedTuple):
    """One checkpoint in host memory."""

    header: Header
    snapshot: Snapshot  # this rank's part
    files: Mapping[str, bytes]  # those that hold no tensors; rank 0's are written
    on_commit: Callable[[], None] = lambda: None


class Writer:
    """Keeps one save in flight. It needs a `group` of its own, as it talks while training does."""

    def __init__(self, lease: Lease, group: Group, retention: Retention) -> None:
        self._lease, self._group, self._retention = lease, group, retention
        self._storage = lease.folder.storage
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self.last: Name | None = None

    def start(self, save: Save) -> None:
        """Begin a save. `wait` before taking the snapshot, which reuses the last one's memory."""
        step = save.header.step
        repeat = self.last.repeat + 1 if self.last and self.last.step == step else 0
        self.last = Name(step, self._lease.number, repeat)
        # A daemon, so that a second Ctrl-C does not wait for it.
        self._thread = threading.Thread(
            target=self._run, args=(self.last, save), name="tpuloop-writer", daemon=True
        )
        self._thread.start()

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def _run(self, name: Name, save: Save) -> None:
        try:
            self._write(name, save)
            self._group.all_or_none(lambda: self._prune(save))
        except BaseException as error:
            self._error = error

    def _write(self, name: Name, save: Save) -> None:
        try:
            self._group.all_or_none(lambda: self._write_files(name, save))
            snapshots = self._group.all_gather(save.snapshot)
            self._group.all_or_none(lambda: self._commit(name, snapshots, save.header))
        except Error as error:
            # Give a full disk its space back. What stays is swept after the next commit.
            if self._group.rank == 0 and self._storage.local:
                with contextlib.suppress(Error):
                    self._lease.delete(name, save.files)
            raise CheckpointError(
                f"the checkpoint at step {name.step} was not saved: {error}. "
                "Earlier checkpoints are untouched."
            ) from error

    def _write_files(self, name: Name, save: Save) -> None:
        """Write this rank's files. Its snapshot then holds their records in place of the data."""
        snapshot = save.snapshot
        container = Container(f"rank-{self._group.rank:05}.safetensors", snapshot.slices)
        if any(snapshot.slices.values()):
            with ThreadPoolExecutor(1) as pool:  # checks use the CPU while the disk is busy
                finite = pool.submit(_check_finite, snapshot)
                record = pool.submit(container.index, snapshot.tensors)
                self._storage.write(f"{name.folder}/{container.name}", container.chunks())
            finite.result()
            snapshot.files[container.name] = record.result()
        snapshot.slices = {}

        if self._group.rank == 0:
            for file, data in save.files.items():
                self._storage.write(f"{name.folder}/{file}", [data])
                snapshot.files[file] = File(size=len(data), head=len(data), checksum=checksum(data))

    def _commit(self, name: Name, snapshots: list[Snapshot], header: Header) -> None:
        if self._group.rank == 0:
            manifest = _merge(snapshots, header)
            check_sizes(self._storage, name.folder, manifest.files)
            self._lease.check_is_latest()
            self._storage.replace(f"{name.folder}/{MANIFEST}", manifest.to_bytes())

    def _prune(self, save: Save) -> None:
        if self._group.rank == 0:
            self._lease.check_is_latest()
            best = save.header.progress.best
            self._lease.prune(self._retention, best.step if best else None, save.files)
            save.on_commit()


def _merge(snapshots: list[Snapshot], header: Header) -> Manifest:
    first, *others = snapshots
    for rank, snapshot in enumerate(others, 1):
        if snapshot.entries.keys() != first.entries.keys():
            raise CheckpointError(f"rank {rank} tracks other names than rank 0")
        for name, entry in snapshot.entries.items():
            if entry.per_rank:
                first.entries[name].trees += entry.trees
        for key, tensor in snapshot.tensors.items():
            if key in first.tensors:
                first.tensors[key].slices += tensor.slices
            elif tensor.slices:
                first.tensors[key] = tensor
        first.files.update(snapshot.files)
    manifest = Manifest(
        **dict(header),
        time=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        entries=first.entries,
        tensors=first.tensors,
        files=first.files,
    )
    try:
        check(manifest)  # never commit what could not be read back
    except ValueError as error:
        raise CheckpointError(str(error)) from error
    return manifest


def _check_finite(snapshot: Snapshot) -> None:
    for key, parts in snapshot.slices.items():
        if key in snapshot.parameters and not all(_is_finite(part.data) for part in parts):
            raise CheckpointError(f"training has diverged, and {key} holds NaN or infinity")


def _is_finite(data: torch.Tensor) -> bool:
    values = torch.view_as_real(data) if data.is_complex() else data
    if not values.is_floating_point() or not values.numel():
        return True
    extremes = torch.aminmax(values if values.element_size() > 1 else values.float())
    return all(map(math.isfinite, extremes))  # unlike isfinite(), this needs no copy
