"""Write a checkpoint in the background: every rank's tensors first, and then one manifest."""

import collections
import contextlib
import datetime
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tpuloop.checkpoint import finite
from tpuloop.checkpoint.container import Container
from tpuloop.checkpoint.lease import FolderGone, Lease
from tpuloop.checkpoint.manifest import MANIFEST, File, Header, Manifest, check, checksum
from tpuloop.checkpoint.parts import in_parts
from tpuloop.checkpoint.progress import Watcher
from tpuloop.checkpoint.prune import Pruner
from tpuloop.checkpoint.read import check_sizes
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import Name
from tpuloop.checkpoint.snapshot import Snapshot
from tpuloop.checkpoint.storage import Bytes, StorageError
from tpuloop.distributed.group import Group
from tpuloop.errors import CheckpointError, Error


class Save(NamedTuple):
    """One checkpoint in host memory."""

    header: Header
    snapshot: Snapshot  # this rank's part
    files: Mapping[str, bytes]  # those that hold no tensors; rank 0's are written
    on_commit: Callable[[], None] = lambda: None
    shared: Mapping[str, bytes] = {}  # files of the run that it needs, by their whole paths
    next_batch: Callable[[], dict[str, str]] = dict  # its checksums, which may come late


class Writer:
    """Keeps one save in flight. It needs a `group` of its own, as it talks while training does."""

    def __init__(
        self, lease: Lease, group: Group, retention: Retention, watcher: Watcher | None = None
    ) -> None:
        self._watcher = watcher or Watcher()
        self._lease, self._group, self._pruner = lease, group, Pruner(lease, retention)
        self._storage = lease.folder.storage
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._saves = collections.Counter[int]()  # by step, so that no name is used twice
        self.last: Name | None = None
        self.write_s: float | None = None  # how long the latest save's files took
        self.size = 0  # this rank's bytes in the latest save
        self._began: float | None = None  # while one is in flight
        self._wire_before = 0

    def start(self, save: Save) -> None:
        """Begin a save. `wait` before taking the snapshot, which reuses the last one's memory."""
        step = save.header.step
        self.last = Name(step, self._lease.number, self._saves[step])
        self._saves[step] += 1
        self.size = sum(part.data.nbytes for held in save.snapshot.slices.values() for part in held)
        self._began, self._wire_before = time.monotonic(), self._storage.on_the_wire()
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

    def in_flight_s(self) -> float | None:
        began = self._began
        return None if began is None else time.monotonic() - began

    def bytes_per_s(self) -> float:
        """Of the save in flight, so far. 0 if there is none, or if it has only just begun."""
        seconds = self.in_flight_s() or 0
        return (self._storage.on_the_wire() - self._wire_before) / seconds if seconds > 1 else 0

    def wait(self, unless: Callable[[], object] = lambda: False) -> None:
        while self._thread is not None and self._thread.is_alive() and not unless():
            self._thread.join(0.1)
        self.check()

    def _run(self, name: Name, save: Save) -> None:
        try:
            with self._watcher.watching(self._storage, f"Saving step {name.step}", self.size):
                manifest = self._write(name, save)
                self._group.all_or_none(lambda: self._after_commit(name, manifest, save))
        except BaseException as error:
            self._error = error
        self._began = None

    def _write(self, name: Name, save: Save) -> Manifest | None:
        """Returns the manifest, on rank 0."""
        try:
            # If the folder was deleted, a new run may be using the same names in its place.
            self._group.all_or_none(self._check_folder)
            self._group.all_or_none(lambda: self._write_files(name, save))
            self.write_s = self.in_flight_s()
            save.snapshot.next_batch = save.next_batch()
            snapshots = self._group.all_gather(save.snapshot)
            return self._group.all_or_none(lambda: self._commit(name, snapshots, save.header))
        except FolderGone:
            raise
        except Error as error:
            if self._group.rank == 0 and self._storage.local:
                # Give a full disk its space back. What stays is swept after the next commit.
                with contextlib.suppress(StorageError):
                    self._lease.check_is_there()  # that may be the true cause
                    self._lease.delete(name, save.files)
            raise CheckpointError(
                f"the checkpoint at step {name.step} was not saved: {error}. "
                "Earlier checkpoints are untouched."
            ) from error

    def _check_folder(self) -> None:
        if self._group.rank == 0:
            self._lease.check_is_there()

    def _write_files(self, name: Name, save: Save) -> None:
        """Write this rank's files. Its snapshot then holds their records in place of the data."""
        snapshot = save.snapshot
        containers, rank = self._containers(snapshot), self._group.rank
        files: dict[str, Sequence[Bytes]] = {each.name: each.chunks() for each in containers}
        plain = save.files if rank == 0 else {}
        files |= {file: [data] for file, data in plain.items()}
        with ThreadPoolExecutor(1) as pool:  # checks use the CPU while the disk is busy
            nan = pool.submit(finite.examine, snapshot, rank)
            records = {each.name: pool.submit(each.index, snapshot.tensors) for each in containers}
            self._storage.map(lambda f: self._storage.write(f"{name.folder}/{f}", files[f]), files)
        snapshot.nan, snapshot.slices = nan.result(), {}
        snapshot.files |= {file: record.result() for file, record in records.items()}
        for file, data in plain.items():
            snapshot.files[file] = File(size=len(data), head=len(data), checksum=checksum(data))
        for path, data in save.shared.items():
            self._storage.replace(path, data)

    def _containers(self, snapshot: Snapshot) -> list[Container]:
        if not any(snapshot.slices.values()):
            return []
        slices, stem = snapshot.slices, f"rank-{self._group.rank:05}"
        parts = [slices] if self._storage.streams == 1 else in_parts(slices, snapshot.tensors)
        stems = [f"{stem}-{n:05}" for n in range(len(parts))] if len(parts) > 1 else [stem]
        return [Container(f"{k}.safetensors", v) for k, v in zip(stems, parts, strict=True)]

    def _commit(self, name: Name, snapshots: list[Snapshot], header: Header) -> Manifest | None:
        if self._group.rank != 0:
            return None
        manifest = _merge(snapshots, header, self._lease.token)
        manifest.write_s = self.write_s
        check_sizes(self._storage, name.folder, manifest.files)
        self._lease.check_is_latest()
        self._storage.replace(f"{name.folder}/{MANIFEST}", manifest.to_bytes())
        return manifest

    def _after_commit(self, name: Name, manifest: Manifest | None, save: Save) -> None:
        if manifest is not None:
            self._pruner.prune(name, manifest)
            save.on_commit()


def _merge(snapshots: list[Snapshot], header: Header, token: str) -> Manifest:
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
        first.nan.update(snapshot.nan)
    if all(snapshot.next_batch for snapshot in snapshots):
        header.next_batch = [snapshot.next_batch for snapshot in snapshots]
    manifest = Manifest(
        **dict(header),
        time=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        launch=token,
        nan=dict(first.nan),
        entries=first.entries,
        tensors=first.tensors,
        files=first.files,
    )
    try:
        check(manifest)  # never commit what could not be read back
    except ValueError as error:
        raise CheckpointError(str(error)) from error
    return manifest
