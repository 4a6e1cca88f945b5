"""Write a checkpoint in the background: every rank's tensors first, and then one manifest."""

import collections
import contextlib
import datetime
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import Tensor

from tpuloop.checkpoint.manifest import (
    MANIFEST,
    File,
    Header,
    Manifest,
    Slice,
    StoredTensor,
    check,
    checksum,
)
from tpuloop.checkpoint.prune import Pruner
from tpuloop.checkpoint.read import check_sizes
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import FolderGone, Lease, Name
from tpuloop.checkpoint.slices import HostSlice, loaded, raw
from tpuloop.checkpoint.snapshot import Snapshot, count_nan
from tpuloop.checkpoint.storage import Bytes, Outage, StorageError
from tpuloop.distributed.group import Group
from tpuloop.errors import CheckpointError, Error

# By torch's names, since older versions lack some of the types.
_DTYPE_NAMES = {
    "complex64": "C64",
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "bool": "BOOL",
}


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
        self,
        lease: Lease,
        group: Group,
        retention: Retention,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._lease, self._group, self._pruner = lease, group, Pruner(lease, retention)
        self._storage, self._on_progress = lease.folder.storage, on_progress
        self._thread = threading.Thread()
        self.error: BaseException | None = None  # of a save that has failed, until `wait` raises it
        self._saves = collections.Counter[int]()  # by step, so that no name is used twice
        self.write_s: float | None = None  # how long the latest save's files took
        self.size = 0  # this rank's bytes in the latest save

    def start(self, save: Save) -> Name:
        """Begin a save. `wait` before taking the snapshot, which reuses the last one's memory."""
        step = save.header.step
        name = Name(step, self._lease.number, self._saves[step])
        self._saves[step] += 1
        self.size = sum(part.data.nbytes for held in save.snapshot.slices.values() for part in held)
        # A daemon, so that a second Ctrl-C does not wait for it.
        self._thread = threading.Thread(
            target=self._run, args=(name, save), name="tpuloop-writer", daemon=True
        )
        self._thread.start()
        return name

    def is_busy(self) -> bool:
        return self._thread.is_alive()

    def wait(self, unless: Callable[[], object] = lambda: False) -> None:
        while self.is_busy() and not unless():
            self._thread.join(0.1)
        if self.error is not None:
            error, self.error = self.error, None
            raise error

    def _run(self, name: Name, save: Save) -> None:
        try:
            with self._storage.watched(self._on_progress):
                manifest = self._write(name, save)
                self._group.all_or_none(lambda: self._after_commit(name, manifest, save))
        except BaseException as error:
            self.error = error

    def _write(self, name: Name, save: Save) -> Manifest | None:
        """Returns the manifest, on rank 0."""
        began = time.monotonic()
        try:
            # If the folder was deleted, a new run may be using the same names in its place.
            self._group.all_or_none(self._check_folder)
            self._group.all_or_none(lambda: self._write_files(name, save))
            self.write_s = time.monotonic() - began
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
            raise (Outage if isinstance(error, Outage) else CheckpointError)(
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
            nan = pool.submit(count_nan, snapshot, rank)
            records = {each.name: pool.submit(each.index, snapshot.tensors) for each in containers}
            self._storage.map(lambda f: self._storage.write(f"{name.folder}/{f}", files[f]), files)
        snapshot.nan, snapshot.slices = nan.result(), {}
        snapshot.files |= {file: record.result() for file, record in records.items()}
        for file, data in plain.items():
            snapshot.files[file] = File(size=len(data), head=len(data), checksum=checksum(data))
        for path, data in save.shared.items():
            self._storage.replace(path, data)

    def _containers(self, snapshot: Snapshot) -> list["Container"]:
        if not any(snapshot.slices.values()):
            return []
        slices, stem = snapshot.slices, f"rank-{self._group.rank:05}"
        parts = self._storage.in_parts(slices, snapshot.tensors)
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


def safetensors_type(data: Tensor) -> dict[str, object] | None:
    """A tensor's type and shape as safetensors writes them, or None if it lacks the type."""
    name, shape = _DTYPE_NAMES.get(str(data.dtype).removeprefix("torch.")), list(data.shape)
    if name == "F4":  # torch counts the pairs, and safetensors the values
        return {"dtype": name, "shape": [*shape[:-1], 2 * shape[-1]]} if shape else None
    return {"dtype": name, "shape": shape} if name else None


class Container:
    """Lays host slices out as a safetensors file, without the copy that the library would make."""

    def __init__(self, name: str, slices: Mapping[str, list[HostSlice]]) -> None:
        self.name = name
        self._parts = [(key, part) for key, parts in slices.items() for part in parts]
        self._parts.sort(key=lambda pair: -pair[1].data.element_size())  # keeps each aligned

        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for key, (start, data) in self._parts:
            label = key + (str(list(start)) if any(start) else "")
            while label in header:
                label += "'"
            # Other types go as bytes: the manifest has the dtype.
            kind = safetensors_type(data) or {"dtype": "U8", "shape": [data.nbytes]}
            header[label] = {**kind, "data_offsets": [end, end + data.nbytes]}
            end += data.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._head = len(text).to_bytes(8, "little") + text

    def chunks(self) -> Sequence[bytes | memoryview]:
        return Chunks(self._head, [part.data for _, part in self._parts])

    def index(self, tensors: Mapping[str, StoredTensor]) -> File:
        """Add each slice's place and checksum to `tensors`. Returns the record of this file."""
        offset = len(self._head)
        for key, (start, data) in self._parts:
            place = Slice(
                start=list(start),
                shape=list(data.shape),
                file=self.name,
                offset=offset,
                checksum=checksum(raw(data)),
            )
            tensors[key].slices.append(place)
            offset += data.nbytes
        return File(size=offset, head=len(self._head), checksum=checksum(self._head))


class Chunks(Sequence[bytes | memoryview]):
    """A deferred tensor is loaded when its turn comes, and again if an upload is retried."""

    def __init__(self, head: bytes, tensors: list[Tensor]) -> None:
        self._items = [head, *tensors]
        self.nbytes = len(head) + sum(tensor.nbytes for tensor in tensors)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[bytes | memoryview]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: Any) -> Any:
        item = self._items[number]
        return raw(loaded(item).contiguous()) if isinstance(item, Tensor) else item
