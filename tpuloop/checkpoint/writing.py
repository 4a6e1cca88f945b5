"""Write a checkpoint in the background: every rank's payload first, and then one manifest."""

import contextlib
import datetime
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import torch

from tpuloop.checkpoint import manifest as manifests
from tpuloop.checkpoint.container import Container
from tpuloop.checkpoint.folder import Name
from tpuloop.checkpoint.launch import Launch
from tpuloop.checkpoint.manifest import MANIFEST, METRICS, About, File, Manifest, checksum
from tpuloop.checkpoint.reading import check_sizes
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.snapshot import Snapshot
from tpuloop.errors import CheckpointError, Error


class Peers(Protocol):
    """The processes that save together."""

    rank: int

    def gather(self, value: Any) -> list[Any]: ...


class _Payload(NamedTuple):
    """What one rank wrote."""

    snapshot: Snapshot  # without its data
    files: dict[str, File]


class Writer:
    """Keeps one save in flight. `peers` is its own, since it talks while training does."""

    def __init__(
        self,
        launch: Launch,
        peers: Peers,
        retention: Retention,
        extras: Mapping[str, bytes],
        on_commit: Callable[[Name], None],
    ) -> None:
        self._launch, self._peers, self._retention = launch, peers, retention
        self._storage = launch.folder.storage
        self._extras, self._on_commit = extras, on_commit
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self.last: Name | None = None

    def start(self, snapshot: Snapshot, about: About, metrics: bytes) -> None:
        """Begin a save. `wait` before taking the snapshot, which reuses the last one's memory."""
        repeat = self.last.repeat + 1 if self.last and self.last.step == about.step else 0
        self.last = Name(about.step, self._launch.number, repeat)
        self._thread = threading.Thread(
            target=self._run,
            args=(self.last, snapshot, about, metrics),
            name="tpuloop-writer",
            daemon=True,  # a second Ctrl-C does not wait for it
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

    def _run(self, name: Name, snapshot: Snapshot, about: About, metrics: bytes) -> None:
        try:
            try:
                payloads = self._together(lambda: self._write_payload(name, snapshot, metrics))
                self._together(lambda: self._commit(name, payloads, about))
            except Error as error:
                self._abandon(name)
                raise CheckpointError(
                    f"the checkpoint at step {name.step} was not saved: {error}. "
                    "Earlier checkpoints are untouched."
                ) from error
            self._together(lambda: self._tidy(name, about))
        except BaseException as error:
            self._error = error

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result, or on every rank the first error."""
        try:
            result = work()
        except Error as error:
            result = CheckpointError(str(error))
        results = self._peers.gather(result)
        for each in results:
            if isinstance(each, CheckpointError):
                raise each
        return results

    def _write_payload(self, name: Name, snapshot: Snapshot, metrics: bytes) -> _Payload:
        container = Container(f"rank-{self._peers.rank:05}.safetensors", snapshot.slices)
        files = {}
        with ThreadPoolExecutor(1) as pool:  # checks use the CPU while the disk is busy
            finite, index = pool.submit(_check_finite, snapshot), pool.submit(container.index)
            if any(snapshot.slices.values()):
                self._storage.write(f"{name.folder}/{container.name}", container.chunks())
        finite.result()
        record, slices = index.result()
        if slices:
            files[container.name] = record
        for key, place in slices:
            snapshot.tensors[key].slices.append(place)
        snapshot.slices = {}

        if self._peers.rank == 0:
            for file, data in {METRICS: metrics, **self._extras}.items():
                self._storage.write(f"{name.folder}/{file}", [data])
                files[file] = File(size=len(data), head=len(data), checksum=checksum(data))
        return _Payload(snapshot, files)

    def _commit(self, name: Name, payloads: list[_Payload], about: About) -> None:
        if self._peers.rank == 0:
            manifest = _merge(payloads, about)
            sizes = {file: record.size for file, record in manifest.files.items()}
            check_sizes(self._storage, name.folder, sizes)
            self._launch.check_is_latest()
            self._storage.replace(f"{name.folder}/{MANIFEST}", manifest.to_bytes())

    def _tidy(self, name: Name, about: About) -> None:
        if self._peers.rank == 0:
            self._launch.check_is_latest()
            best = about.progress.best
            self._launch.prune(self._retention, best.step if best else None, self._extras)
            self._on_commit(name)

    def _abandon(self, name: Name) -> None:
        """Give a full disk its space back. What stays is swept after the next commit."""
        if self._peers.rank == 0 and self._storage.local:
            with contextlib.suppress(Error):
                self._launch.delete(name, self._extras)


def _merge(payloads: list[_Payload], about: About) -> Manifest:
    first, *others = (payload.snapshot for payload in payloads)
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
    manifest = Manifest(
        **dict(about),
        time=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        entries=first.entries,
        tensors=first.tensors,
        files={name: file for payload in payloads for name, file in payload.files.items()},
    )
    try:
        manifests.check(manifest)  # never commit what could not be read back
    except ValueError as error:
        raise CheckpointError(str(error)) from error
    return manifest


def _check_finite(snapshot: Snapshot) -> None:
    for key, parts in snapshot.slices.items():
        for _, data in parts if key in snapshot.parameters else []:
            values = torch.view_as_real(data) if data.is_complex() else data
            if values.is_floating_point() and values.numel():
                extremes = torch.aminmax(values if values.element_size() > 1 else values.float())
                if not all(map(math.isfinite, extremes)):
                    raise CheckpointError(f"training has diverged, and {key} holds NaN or infinity")
