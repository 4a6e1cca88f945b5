"""A run folder: what is in it, and the lease that lets one launch at a time change it.

Looking changes nothing, so a read-only or live run is safe to open.
"""

import contextlib
import dataclasses
import errno
import functools
import json
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

from tpuloop.checkpoint.manifest import MANIFEST, METRICS, SET_ASIDE, Damaged, Pruned
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.storage import TEMPORARY, Disk, Storage, StorageError
from tpuloop.distributed.group import Group
from tpuloop.errors import CheckpointError, ConfigError
from tpuloop.process import warn

T = TypeVar("T")

CHECKPOINTS = "checkpoints"
CONFIG = "config.yaml"
SPEED = "speed.jsonl"
PRIVATE = "_tpuloop"
LAUNCHES = f"{PRIVATE}/launches"
COMMITTED = f"{PRIVATE}/committed.json"
HISTORY = f"{PRIVATE}/history"
KEPT = f"{PRIVATE}/kept"
RESTARTS = f"{PRIVATE}/restarts.json"
STALLS = f"{PRIVATE}/stalls"
WANDB_ID = f"{PRIVATE}/wandb-id"
BROUGHT = "BROUGHT_ALONG"  # in a best checkpoint that was copied from resume_from
ATTEMPTS = 3  # to read from a live run, which may prune faster than we read

_NAME = re.compile(r"step-([0-9]{8,})-([0-9]{4,})(?:\.([0-9]+))?")
_OUR_FILES = re.compile(
    rf"rank-\d+(-\d+)?\.safetensors|{METRICS}|{BROUGHT}|{MANIFEST}({TEMPORARY})?"
)
_MOUNTS = {
    "gcsfuse": "which uploads a whole file at each flush and each row of metrics. Name the bucket "
    "itself, as gs://bucket/run",
    "drive": "which uploads in the background, so the newest checkpoints may go with the machine. "
    "Pruned ones count against its quota until its trash is emptied. A bucket has neither fault",
}


class Name(NamedTuple):
    """A checkpoint's name. Names sort by number, oldest first."""

    step: int
    launch: int
    repeat: int = 0  # a launch can save one step twice, if it then learns that the run is over

    def __str__(self) -> str:
        return f"step-{self.step:08}-{self.launch:04}" + (f".{self.repeat}" if self.repeat else "")

    @property
    def folder(self) -> str:
        return "" if self == ITSELF else f"{CHECKPOINTS}/{self}"

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        match = _NAME.fullmatch(text)
        if match is None:
            return None
        name = cls(*(int(number or 0) for number in match.groups()))
        return name if str(name) == text else None


ITSELF = Name(-1, -1)  # stands for a folder that is one checkpoint, and not a run


@dataclasses.dataclass
class Listing:
    """A run's checkpoints, newest first."""

    committed: list[Name] = dataclasses.field(default_factory=list)  # whole or not
    set_aside: list[Name] = dataclasses.field(default_factory=list)
    partial: list[Name] = dataclasses.field(default_factory=list)  # never committed, or half pruned
    has_saved: bool = False


def open_storage(location: str | os.PathLike[str], retry_s: float = 300) -> Storage:
    """`retry_s` is how long a bucket that does not answer is retried."""
    location = os.fspath(location).removeprefix("file://")
    if "://" in location:
        from tpuloop.checkpoint.bucket import Bucket

        return Bucket(location, retry_s)
    scheme, colon, _ = location.partition(":/")
    if colon and scheme in ("gs", "gcs", "s3"):  # pathlib folds the two slashes into one
        return open_storage(location.replace(":/", "://", 1), retry_s)
    return Disk(location)


class RunFolder:
    def __init__(self, location: str | os.PathLike[str], retry_s: float = 300) -> None:
        self.storage: Storage = open_storage(location, retry_s)
        self.url = self.storage.root

    def is_checkpoint(self) -> bool:
        return MANIFEST in self.storage.list("")

    def check_is_ours(self) -> None:
        found = self.storage.list("")
        taken = [name for name in (CONFIG, METRICS) if name in found]
        if taken and PRIVATE not in found and not self.listing().has_saved:
            raise ConfigError(
                f"run_dir: {self.url} is not a tpuloop run, and its {taken[0]} would be "
                "overwritten. Use a folder of the run's own."
            )

    def contents(self) -> Listing:
        """For a folder that a user has named, which may be a run or one checkpoint."""
        if self.is_checkpoint():
            return Listing(committed=[ITSELF], has_saved=True)
        return self.listing()

    def listing(self) -> Listing:
        """A checkpoint with no manifest is damaged if its commit is on record, and else partial."""
        recorded = self.recorded()
        folders = [text for text, size in self.storage.list(CHECKPOINTS).items() if size is None]
        present = {name for text in folders if (name := Name.parse(text))}
        newest_record = set(sorted(recorded or [])[-1:])  # older ones may be deleted by hand
        listing = self.listing_of(present | newest_record, set(recorded or []))
        listing.has_saved |= recorded is not None
        return listing

    def listing_of(self, names: Collection[Name], recorded: Collection[Name] = ()) -> Listing:
        listing, names = Listing(), sorted(names, reverse=True)
        listings = self.storage.map(self.storage.list, [name.folder for name in names])
        for name, files in zip(names, listings, strict=True):
            # Such a copy counts once a later checkpoint is here. Alone, it would set the run back.
            is_early = BROUGHT in files and not (listing.committed or listing.set_aside)
            if SET_ASIDE in files:
                listing.set_aside.append(name)
            elif (MANIFEST in files and not is_early) or name in recorded:
                listing.committed.append(name)
            else:
                listing.partial.append(name)
        listing.has_saved = bool(listing.committed or listing.set_aside)
        return listing

    def recorded(self) -> list[Name] | None:
        """The checkpoints kept at the last commit, or None if there has been no commit."""
        try:
            texts = json.loads(self.storage.read(COMMITTED, 2**24))
            return [name for text in texts if (name := Name.parse(text))]
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, RecursionError):
            return []  # damaged, but it still says that the run has saved

    def open(self, name: Name) -> Checkpoint:
        try:
            return Checkpoint(self.storage, name.folder)
        except Damaged:
            listing = self.contents()
            if name not in listing.committed + listing.set_aside:
                raise Pruned.at(self.url_of(name)) from None
            raise

    def url_of(self, name: Name) -> str:
        return self.storage.url(name.folder)


class Candidates:
    """Checkpoints to choose from, newest first. All ranks of `group` choose the same one."""

    def __init__(self, folder: RunFolder, names: list[Name], group: Group | None = None) -> None:
        self.folder, self.names = folder, names
        self.damaged: dict[Name, str] = {}  # those that were passed over, with the reason
        self._group = group or Group()
        folder.storage.has_other_readers = self._group.size > 1
        self._open = functools.cache(folder.open)

    def newest(self) -> Checkpoint:
        """The newest that opens. Its tensors are verified only when they are read."""
        return self.read_newest(lambda _: None)[0]

    def read_newest(self, read: Callable[[Checkpoint], T]) -> tuple[Checkpoint, T]:
        """The newest in which `read` finds no damage, and what `read` returned."""
        for _ in range(ATTEMPTS - 1):
            try:
                return self.read_among_these(read)
            except Pruned:  # the run is live, so it has newer ones
                leads = self._group.rank == 0
                names = self._group.broadcast(self.folder.contents().committed if leads else None)
                if not names:
                    raise
                self.names = names
        return self.read_among_these(read)

    def read_among_these(self, read: Callable[[Checkpoint], T]) -> tuple[Checkpoint, T]:
        """Like `read_newest`, but it never looks for newer ones."""
        for name in self.names:
            if name in self.damaged:
                continue
            try:
                checkpoint = self._group.all_or_none(functools.partial(self._open, name))
                return checkpoint, read(checkpoint)
            except Damaged as error:
                self.damaged[name] = str(error)

        if self.names == [ITSELF]:
            raise Damaged(f"{self.folder.url} is damaged: {self.damaged[ITSELF]}")
        reasons = "".join(f"\n  {name}: {why}" for name, why in self.damaged.items())
        raise CheckpointError(
            f"{self.folder.url} has saved checkpoints before, but none is usable now.{reasons}\n"
            "Put a good copy of one back, or use another run_dir to start from zero. If it is "
            "from resume_from, name an earlier one there, or take this one away."
        )


class FolderGone(CheckpointError):
    """The run folder was deleted or moved under a live launch."""


class Lease:
    """A launch's number. Only the launch with the highest may commit, in a bucket too."""

    _held: ClassVar[set[str]] = set()  # POSIX locks do not exclude their own process

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._storage = folder, folder.storage
        self.number, self.token = 0, ""  # until it is acquired
        self._descriptor: int | None = None

    def check_folder(self) -> None:
        """Refuse a folder that is in use, or whose top-level files are someone else's."""
        self.folder.check_is_ours()
        self.lock()
        if self._storage.local and (warning := mount_warning(Path(self.folder.url))):
            warn(warning)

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
        listing = self.folder.listing()
        names = listing.committed + listing.set_aside + listing.partial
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

    def count_stall(self) -> int:
        """Record a stall. Returns how many there have been since the last commit, or 0."""
        with contextlib.suppress(CheckpointError):
            self.check_is_there()
            folder = f"{STALLS}/{max(self.folder.recorded() or [Name(0, 0)])}"
            self._storage.write(f"{folder}/{self.number:04}", [])
            return len(self._storage.list(folder))
        return 0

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


def is_our_file(name: str) -> bool:
    return name == SET_ASIDE or _OUR_FILES.fullmatch(name) is not None


def mount_warning(folder: Path, table: Path = Path("/proc/mounts")) -> str | None:
    """What a user should know about the file system that holds `folder`."""
    lines = table.read_text(errors="replace").splitlines() if table.exists() else []
    mounts = {place.replace("\\040", " "): kind for _, place, kind, *_ in map(str.split, lines)}
    real = Path(os.path.realpath(folder))
    kind = next((mounts[str(each)] for each in (real, *real.parents) if str(each) in mounts), "")
    name = kind.removeprefix("fuse.")
    return f"run_dir is on a {name} mount, {_MOUNTS[name]}." if name in _MOUNTS else None
