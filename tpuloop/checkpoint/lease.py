"""One launch at a time may change a run folder: commit, set checkpoints aside, and prune them."""

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Iterable
from typing import ClassVar

from tpuloop.checkpoint.manifest import MANIFEST, METRICS, SET_ASIDE
from tpuloop.checkpoint.run_folder import CONFIG, LAUNCHES, PRIVATE, Name, RunFolder
from tpuloop.checkpoint.storage import TEMPORARY, Disk, StorageError
from tpuloop.distributed.group import Group
from tpuloop.errors import CheckpointError, ConfigError
from tpuloop.process import warn

_OUR_FILES = re.compile(rf"rank-\d+(-\d+)?\.safetensors|{METRICS}|{MANIFEST}({TEMPORARY})?")


class FolderGone(CheckpointError):
    """The run folder was deleted or moved under a live launch."""


class Lease:
    """A launch's number. Only the launch with the highest may commit, in a bucket too."""

    _held: ClassVar[set[str]] = set()  # POSIX locks do not exclude their own process

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._storage = folder, folder.storage
        self.number, self.token = 0, ""  # until it is acquired
        self._descriptor: int | None = None

    def lock(self, create: bool = False) -> None:
        """Keep a second launch off a local folder. The kernel frees it, however its owner dies.

        It is a POSIX lock, which forked data workers do not inherit.
        """
        import fcntl  # not at the top: Windows lacks it, and reading a run needs no lock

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
        self.number, self.token = group.broadcast(self._take() if group.rank == 0 else None)

    def _take(self) -> tuple[int, str]:
        self.lock(create=True)
        survey = self.folder.survey()
        names = survey.committed + survey.set_aside + survey.partial
        number = max([self._latest(), *(name.launch for name in names)])
        token = uuid.uuid4().hex
        while True:
            number += 1
            with contextlib.suppress(FileExistsError):
                self._storage.create(f"{LAUNCHES}/{number:04}", token.encode())
                return number, token

    def _latest(self) -> int:
        numbers = [int(name) for name in self._storage.list(LAUNCHES) if name.isdecimal()]
        return max(numbers, default=0)

    def token_of(self, number: int) -> str | None:
        """What tells this run's launch from the launch with that number in any other run."""
        try:
            return self._storage.read(f"{LAUNCHES}/{number:04}", 1024).decode()
        except (FileNotFoundError, ValueError):
            return None

    def is_visible(self) -> bool:
        """Whether this host sees the launch's file: it does not, if hosts do not share run_dir."""
        return self.token_of(self.number) == self.token

    def check_is_there(self) -> None:
        if not self.is_visible():
            raise FolderGone(
                f"{self.folder.url} was deleted or moved while the run was going, so this launch "
                "stops without saving. Put the folder back to go on from its last checkpoint. "
                "Without it, the same command starts from zero."
            )

    def check_is_latest(self) -> None:
        self.check_is_there()
        if self._latest() > self.number:
            raise CheckpointError(
                f"a later launch has taken over {self.folder.url}, so this one stops without saving"
            )

    def set_aside(self, reasons: dict[Name, str]) -> None:
        """Mark checkpoints so that they count for nothing. Their files stay."""
        for name in sorted(reasons, reverse=True):
            self._storage.replace(f"{name.folder}/{SET_ASIDE}", f"{reasons[name]}\n".encode())

    def delete(self, name: Name, files: Iterable[str]) -> None:
        """Delete `files` and tpuloop's own. The manifest goes first, as it makes a checkpoint."""
        ours = [file for file in self._storage.list(name.folder) if _OUR_FILES.fullmatch(file)]

        def remove(file: str) -> None:
            parts = file.split("/")
            folders = ("/".join([name.folder, *parts[:depth]]) for depth in range(len(parts)))
            if any(map(self._storage.is_link, folders)):
                return  # it is outside the run folder
            self._storage.remove(f"{name.folder}/{file}")
            if isinstance(self._storage, Disk):  # a bucket has no folders
                self._storage.remove_empty_folders(f"{name.folder}/{file}", top=name.folder)

        remove(MANIFEST)
        self._storage.map(remove, dict.fromkeys([*files, *ours]))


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
