"""What is in a run folder. Looking changes nothing, so a read-only or live run is safe to open."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tpuloop.checkpoint.manifest import MANIFEST, SET_ASIDE, Damaged
from tpuloop.checkpoint.reading import Checkpoint
from tpuloop.checkpoint.storage import Storage, open_storage
from tpuloop.errors import CheckpointError

CHECKPOINTS = "checkpoints"
PRIVATE = "_tpuloop"
LAUNCHES = f"{PRIVATE}/launches"
COMMITTED = f"{PRIVATE}/committed.json"
RESTARTS = f"{PRIVATE}/restarts.json"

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
        return f"{CHECKPOINTS}/{self}"

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        match = _NAME.fullmatch(text)
        name = match and cls(*(int(number or 0) for number in match.groups()))
        return name if name and str(name) == text else None


@dataclasses.dataclass
class Survey:
    """A run's checkpoints, newest first."""

    committed: list[Name] = dataclasses.field(default_factory=list)  # whole or not
    set_aside: list[Name] = dataclasses.field(default_factory=list)
    partial: list[Name] = dataclasses.field(default_factory=list)  # never committed, or half pruned
    has_saved: bool = False


class RunFolder:
    def __init__(self, location: str | os.PathLike[str], patience_s: float = 300) -> None:
        self.storage: Storage = open_storage(location, patience_s)
        self.url = self.storage.root

    def survey(self) -> Survey:
        """The record of commits tells a manifest that was lost from one that was never written."""
        recorded = self.recorded()
        found = [
            Name.parse(n) for n, size in self.storage.list(CHECKPOINTS).items() if size is None
        ]
        present = {name for name in found if name}
        newest_record = set(sorted(recorded or [])[-1:])  # older ones may be deleted by hand
        survey = Survey()
        for name in sorted(present | newest_record, reverse=True):
            files = self.storage.list(name.folder)
            if SET_ASIDE in files:
                survey.set_aside.append(name)
            elif MANIFEST in files or name in (recorded or []):
                survey.committed.append(name)
            else:
                survey.partial.append(name)
        survey.has_saved = recorded is not None or bool(survey.committed or survey.set_aside)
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
        return Checkpoint(self.storage, name.folder)

    def openable(self, names: list[Name], damaged: dict[Name, str]) -> Iterator[Checkpoint]:
        """Those of `names` that open. The others are added to `damaged`, with the reason."""
        for name in names:
            try:
                yield self.open(name)
            except Damaged as error:
                damaged[name] = str(error)

    def none_usable(self, damaged: Mapping[Any, str]) -> CheckpointError:
        reasons = "".join(f"\n  {name or self.url}: {why}" for name, why in damaged.items())
        return CheckpointError(
            f"{self.url} has saved checkpoints before, but none is usable now.{reasons}\n"
            "Put a good copy of one back, or use another run_dir to start from zero."
        )
