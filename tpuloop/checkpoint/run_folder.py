"""What is in a run folder. Looking changes nothing, so a read-only or live run is safe to open."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from tpuloop.checkpoint.manifest import MANIFEST, SET_ASIDE, Damaged, Pruned
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.storage import Disk, Storage
from tpuloop.distributed.group import Group
from tpuloop.errors import CheckpointError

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
ATTEMPTS = 3  # to read from a live run, which may prune faster than we read

_NAME = re.compile(r"step-([0-9]{8,})-([0-9]{4,})(?:\.([0-9]+))?")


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
class Survey:
    """A run's checkpoints, newest first."""

    committed: list[Name] = dataclasses.field(default_factory=list)  # whole or not
    set_aside: list[Name] = dataclasses.field(default_factory=list)
    partial: list[Name] = dataclasses.field(default_factory=list)  # never committed, or half pruned
    has_saved: bool = False


def open_storage(location: str | os.PathLike[str], patience_s: float = 300) -> Storage:
    """`patience_s` is how long a bucket that does not answer is retried."""
    location = os.fspath(location).removeprefix("file://")
    if "://" in location:
        from tpuloop.checkpoint.bucket import Bucket

        return Bucket(location, patience_s)
    scheme, colon, _ = location.partition(":/")
    if colon and scheme in ("gs", "gcs", "s3"):  # pathlib folds the two slashes into one
        return open_storage(location.replace(":/", "://", 1), patience_s)
    return Disk(location)


class RunFolder:
    def __init__(self, location: str | os.PathLike[str], patience_s: float = 300) -> None:
        self.storage: Storage = open_storage(location, patience_s)
        self.url = self.storage.root

    def is_checkpoint(self) -> bool:
        return MANIFEST in self.storage.list("")

    def contents(self) -> Survey:
        """For a folder that a user has named, which may be a run or one checkpoint."""
        if self.is_checkpoint():
            return Survey(committed=[ITSELF], has_saved=True)
        return self.survey()

    def survey(self) -> Survey:
        """A checkpoint with no manifest is damaged if its commit is on record, and else partial."""
        recorded = self.recorded()
        folders = [text for text, size in self.storage.list(CHECKPOINTS).items() if size is None]
        present = {name for text in folders if (name := Name.parse(text))}
        newest_record = set(sorted(recorded or [])[-1:])  # older ones may be deleted by hand
        survey = self.survey_of(present | newest_record, set(recorded or []))
        survey.has_saved |= recorded is not None
        return survey

    def survey_of(self, names: Collection[Name], recorded: Collection[Name] = ()) -> Survey:
        survey, names = Survey(), sorted(names, reverse=True)
        listings = self.storage.map(self.storage.list, [name.folder for name in names])
        for name, files in zip(names, listings, strict=True):
            if SET_ASIDE in files:
                survey.set_aside.append(name)
            elif MANIFEST in files or name in recorded:
                survey.committed.append(name)
            else:
                survey.partial.append(name)
        survey.has_saved = bool(survey.committed or survey.set_aside)
        return survey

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
            survey = self.contents()
            if name not in survey.committed + survey.set_aside:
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
            "Put a good copy of one back, or use another run_dir to start from zero."
        )
