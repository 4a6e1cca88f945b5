"""One launch at a time may change a run folder: commit, set checkpoints aside, and prune them."""

import contextlib
import errno
import fcntl
import json
import os
import re
import uuid
from collections.abc import Iterable
from typing import ClassVar

from tpuloop.checkpoint.manifest import MANIFEST, METRICS, SET_ASIDE, Damaged
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import COMMITTED, CONFIG, LAUNCHES, PRIVATE, Name, RunFolder
from tpuloop.checkpoint.storage import TEMPORARY, Disk, StorageError
from tpuloop.distributed.group import Group
from tpuloop.errors import CheckpointError, ConfigError
from tpuloop.process import warn

_OUR_FILES = re.compile(rf"rank-\d+\.safetensors|{METRICS}|{MANIFEST}({TEMPORARY})?")


class Lease:
    """A launch's number. Only the launch with the highest may commit, in a bucket too."""

    _held: ClassVar[set[str]] = set()  # POSIX locks do not exclude their own process

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._storage = folder, folder.storage
        self.number, self._token = 0, b""  # until it is acquired
        self._descriptor: int | None = None

    def lock(self, create: bool = False) -> None:
        """Keep a second launch off a local folder. The kernel frees it, however its owner dies.

        It is a POSIX lock, which forked data workers do not inherit.
        """
        storage = self._storage
        if self._descriptor is not None or not isinstance(storage, Disk):
            return
        self._path = os.path.realpath(storage.path / PRIVATE / "lock")
        if not create and not os.path.exists(self._path):
            return
        busy = CheckpointError(
            f"another launch is using {storage.root}. Stop it first, or use another run_dir."
        )
        if self._path in self._held:
            raise busy
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise StorageError(f"cannot write in {storage.root}: {error.strerror}") from None
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self.close()
                raise busy from None
            warn(f"{storage.root} cannot be locked ({error.strerror}): the later launch wins.")
        self._held.add(self._path)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._held.discard(self._path)
            self._descriptor = None

    def acquire(self, group: Group | None = None) -> None:
        """Take the next number. No two launches get the same one, so none share a checkpoint."""
        group = group or Group()
        self.number, self._token = group.broadcast(self._take() if group.rank == 0 else None)

    def _take(self) -> tuple[int, bytes]:
        self.lock(create=True)
        survey = self.folder.survey()
        names = survey.committed + survey.set_aside + survey.partial
        number = max([self._latest(), *(name.launch for name in names)])
        token = uuid.uuid4().hex.encode()
        while True:
            number += 1
            with contextlib.suppress(FileExistsError):
                self._storage.create(f"{LAUNCHES}/{number:04}", token)
                return number, token

    def _latest(self) -> int:
        numbers = [int(name) for name in self._storage.list(LAUNCHES) if name.isdecimal()]
        return max(numbers, default=0)

    def is_visible(self) -> bool:
        """Whether this host sees the launch's file: it does not, if hosts do not share run_dir."""
        try:
            return self._storage.read(f"{LAUNCHES}/{self.number:04}", 1024) == self._token
        except (FileNotFoundError, ValueError):
            return False

    def check_is_latest(self) -> None:
        if self._latest() > self.number or not self.is_visible():
            raise CheckpointError(
                f"a later launch has taken over {self.folder.url}, or the folder was removed, "
                "so this one stops without saving"
            )

    def set_aside(self, reasons: dict[Name, str]) -> None:
        """Mark checkpoints so that they count for nothing. Their files stay."""
        for name in sorted(reasons, reverse=True):
            self._storage.replace(f"{name.folder}/{SET_ASIDE}", f"{reasons[name]}\n".encode())

    def prune(self, retention: Retention, best: int | None, extras: Iterable[str]) -> None:
        """Record the commits, then delete what is not kept and what dead saves left behind."""
        survey = self.folder.survey()
        newest = {name.step: name for name in reversed(survey.committed)}
        kept = [newest[step] for step in sorted(retention.keep(newest, best))]
        self._storage.replace(COMMITTED, json.dumps([str(name) for name in kept]).encode())
        for name in survey.committed:
            if name not in kept:
                try:
                    self.delete(name, self.folder.open(name).manifest.files)
                except Damaged as error:
                    warn(f"{self.folder.url_of(name)} is damaged, and set aside: {error}")
                    self.set_aside({name: str(error)})
        for name in survey.partial:
            if name.launch <= self.number:
                self.delete(name, extras)

    def delete(self, name: Name, files: Iterable[str]) -> None:
        """Delete `files` and tpuloop's own. The manifest goes first, as it makes a checkpoint."""
        ours = [file for file in self._storage.list(name.folder) if _OUR_FILES.fullmatch(file)]
        for file in dict.fromkeys([MANIFEST, *files, *ours]):
            self._storage.remove(f"{name.folder}/{file}")
            if isinstance(self._storage, Disk):  # a bucket has no folders
                self._storage.remove_empty_folders(f"{name.folder}/{file}", top=name.folder)


def check_is_ours(folder: RunFolder) -> None:
    """A launch replaces the top-level files, so they must not be someone else's."""
    found = folder.storage.list("")
    taken = [name for name in (CONFIG, METRICS) if name in found]
    if taken and PRIVATE not in found and not folder.survey().has_saved:
        raise ConfigError(
            f"run_dir: {folder.url} is not a tpuloop run, and its {taken[0]} would be "
            "overwritten. Use a folder of the run's own."
        )


def is_our_file(name: str) -> bool:
    return name == SET_ASIDE or _OUR_FILES.fullmatch(name) is not None
