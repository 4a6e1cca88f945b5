"""Write a checkpoint in the background: every rank's tensors first, and then one manifest."""

import collections
import contextlib
import datetime
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tpuloop.checkpoint import finite
from tpuloop.checkpoint.container import Container
from tpuloop.checkpoint.lease import FolderGone, Lease
from tpuloop.checkpoint.manifest import MANIFEST, File, Header, Manifest, check, checksum
from tpuloop.checkpoint.prune import Pruner
from tpuloop.checkpoint.read import check_sizes
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import Name
from tpuloop.checkpoint.snapshot import Snapshot
from tpuloop.checkpoint.storage import StorageError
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
        self._lease, self._group, self._pruner = lease, group, Pruner(lease, retention)
        self._storage = lease.folder.storage
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._saves = collections.Counter[int]()  # by step, so that no name is used twice
        self.last: Name | None = None

    def start(self, save: Save) -> None:
        """Begin a save. `wait` before taking the snapshot, which reuses the last one's memory."""
        step = save.header.step
        self.last = Name(step, self._lease.number, self._saves[step])
        self._saves[step] += 1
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
            manifest = self._write(name, save)
            self._group.all_or_none(lambda: self._after_commit(name, manifest, save))
        except BaseException as error:
            self._error = error

    def _write(self, name: Name, save: Save) -> Manifest | None:
        """Returns the manifest, on rank 0."""
        try:
            # If the folder was deleted, a new run may be using the same names in its place.
            self._group.all_or_none(self._check_folder)
            self._group.all_or_none(lambda: self._write_files(name, save))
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
        container = Container(f"rank-{self._group.rank:05}.safetensors", snapshot.slices)
        if any(snapshot.slices.values()):
            with ThreadPoolExecutor(1) as pool:  # checks use the CPU while the disk is busy
                nan = pool.submit(finite.examine, snapshot, self._group.rank)
                record = pool.submit(container.index, snapshot.tensors)
                self._storage.write(f"{name.folder}/{container.name}", container.chunks())
            snapshot.nan = nan.result()
            snapshot.files[container.name] = record.result()
        else:
            snapshot.nan = finite.examine(snapshot, self._group.rank)
        snapshot.slices = {}

        if self._group.rank == 0:
            for file, data in save.files.items():
                self._storage.write(f"{name.folder}/{file}", [data])
                snapshot.files[file] = File(size=len(data), head=len(data), checksum=checksum(data))

    def _commit(self, name: Name, snapshots: list[Snapshot], header: Header) -> Manifest | None:
        if self._group.rank != 0:
            return None
        manifest = _merge(snapshots, header, self._lease.token)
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
