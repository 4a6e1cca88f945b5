"""After a commit, delete what this run wrote and no longer keeps. No failure here ends a run."""

import json
import os
from collections.abc import Collection, Iterable

from tpuloop.checkpoint.manifest import Damaged, Manifest
from tpuloop.checkpoint.retention import Retention, Summary, before_nan, promised, with_their_bests
from tpuloop.checkpoint.run_folder import CHECKPOINTS, COMMITTED, KEPT, Lease, Name
from tpuloop.checkpoint.storage import StorageError
from tpuloop.errors import CheckpointError, some
from tpuloop.process import warn

History = dict[Name, Summary]  # oldest first

_FEW = 32  # so many checkpoints are all looked at again after each save


class Pruner:
    """A save's cost does not grow with the run: no manifest is opened twice, and where there are
    many checkpoints, those that stay for good are settled, and not looked at again.
    """

    def __init__(self, lease: Lease, policy: Retention) -> None:
        self._lease, self._policy = lease, policy
        self._folder, self._storage = lease.folder, lease.folder.storage
        self._summaries: dict[Name, Summary | None] = {}  # None for one that this run did not write
        self._spared: set[Name] = set()  # not to be deleted in this launch
        self._nan_told: set[str] = set()
        self._has_failed = False
        self._settled: list[str] = []
        self._unsettled: set[Name] = set()
        self._marks: set[str] | None = None

    def prune(self, name: Name, manifest: Manifest) -> None:
        """`name` has just been committed. Raises only if the launch has lost its lease."""
        self._summaries[name] = Summary.of(manifest)
        try:
            self._lease.check_is_latest()
        except StorageError as error:
            self._warn_once(error)
            return
        try:
            self._prune(name, manifest)
        except Exception as error:  # whatever it is, the training is worth more than the space
            self._warn_once(error)

    def _prune(self, latest: Name, manifest: Manifest) -> None:
        if len(self._summaries) == 1:
            self._storage.abort_uploads(f"{CHECKPOINTS}/")  # earlier releases made such uploads
        self._unsettled.add(latest)
        listing = (
            self._folder.listing_of(self._unsettled) if self._settled else self._folder.listing()
        )
        history = self._history(sorted({latest, *listing.committed}))
        for_good, keep_nan = self._for_good(history), self._before_nan(history)
        wanted = for_good | keep_nan | {latest.step}
        for name in history.keys() - self._kept(history, wanted):
            if self._is_source(name, manifest) or self._storage.is_link(name.folder):
                self._spared.add(name)
            elif self._storage.is_protected(name.folder):
                self._spare(name, f"{self._folder.url_of(name)} is write-protected")

        # The record goes first: a checkpoint that is on it and has no manifest is damaged.
        kept = self._kept(history, wanted)
        self._storage.replace(
            COMMITTED, json.dumps([*self._settled, *map(str, sorted(kept))]).encode()
        )
        self._settle({name: history[name] for name in sorted(kept)}, for_good, keep_nan)
        for name in sorted(history.keys() - kept):
            self._delete(name)
        for name in listing.partial:  # what dead saves left behind
            if name.launch <= self._lease.number and name not in self._spared:
                if not any(size is not None for size in self._storage.list(name.folder).values()):
                    self._storage.remove_bare_folder(name.folder)
                self._delete(name, manifest.files)

    def _settle(self, kept: History, for_good: set[int], keep_nan: set[int]) -> None:
        self._unsettled = set(kept)
        if len(kept) + len(self._settled) > _FEW:
            steps = [name.step for name in kept]
            lasting = for_good if self._policy.last else steps
            settled = with_their_bests(lasting, list(kept.values()))
            settled -= {*keep_nan, *sorted(set(steps))[-(self._policy.last or 1) :]}
            self._settled += [str(name) for name in kept if name.step in settled]
            self._unsettled = {name for name in kept if name.step not in settled}

    def _kept(self, history: History, wanted: Collection[int]) -> set[Name]:
        spared = self._spared & history.keys()
        newest = {name.step: name for name in history}  # of those at one step
        steps = {*self._policy.keep(newest, None), *wanted, *(name.step for name in spared)}
        steps = with_their_bests(steps, list(history.values()))
        return spared | {name for step, name in newest.items() if step in steps}

    def _for_good(self, history: History) -> set[int]:
        """A promise is marked, since the manifests that show it may themselves be pruned."""
        if self._marks is None or not self._settled:
            self._marks = set(self._storage.list(KEPT))
        marks = self._marks
        steps = {name.step for name in history if str(name) in marks}
        steps |= promised(list(history.values()))
        for name in history:
            if name.step in steps and str(name) not in marks:
                self._storage.write(f"{KEPT}/{name}", [])
                marks.add(str(name))
        return steps

    def _before_nan(self, history: History) -> set[int]:
        found = before_nan(list(history.values()))
        known = {value: summary.step for value, summary in found.items() if summary.nan is not None}
        if news := sorted(known.keys() - self._nan_told):
            self._nan_told.update(news)
            step = min(known[value] for value in news)
            warn(
                f"NaN has appeared in {some(news)} since step {step}, so that checkpoint is kept. "
                f"If it is not meant, go back with: tpuloop rewind {self._folder.url} {step}"
            )
        return {summary.step for summary in found.values()}

    def _history(self, names: list[Name]) -> History:
        """Those that this run wrote. The others are never deleted, and count for nothing."""
        if unread := [name for name in names if name not in self._summaries]:
            recorded = set(self._folder.recorded() or [])
            read = self._storage.map(lambda name: self._read(name, name in recorded), unread)
            self._summaries.update(zip(unread, read, strict=True))
        return {name: summary for name in names if (summary := self._summaries[name])}

    def _read(self, name: Name, on_record: bool) -> Summary | None:
        try:
            manifest = self._folder.open(name).manifest
        except CheckpointError as error:
            if on_record and self._storage.list(name.folder):  # or it was deleted by hand
                self._give_up(name, error)
            return None
        if manifest.launch is None:  # older releases did not sign their checkpoints
            ours = on_record
        else:
            ours = manifest.launch == self._lease.token_of(name.launch)
        return Summary.of(manifest) if ours and manifest.step == name.step else None

    def _is_source(self, name: Name, manifest: Manifest) -> bool:
        """Whether the config names this checkpoint, or a file in it."""
        sources = [str(manifest.config.get(key) or "") for key in ("init_from", "resume_from")]
        if self._storage.local:
            sources = [os.path.realpath(os.path.expanduser(each)) for each in sources if each]
        return any(str(name) in source.split("/") for source in sources)

    def _delete(self, name: Name, files: Iterable[str] | None = None) -> None:
        try:
            self._lease.delete(name, files or self._folder.open(name).manifest.files)
        except CheckpointError as error:
            self._give_up(name, error)

    def _give_up(self, name: Name, error: CheckpointError) -> None:
        if isinstance(error, Damaged) and not self._storage.is_link(name.folder):
            try:
                self._lease.set_aside({name: str(error)})
                warn(f"{self._folder.url_of(name)} is damaged, and set aside: {error}")
                return
            except StorageError as second:
                error = second
        self._spare(name, error)

    def _spare(self, name: Name, why: object) -> None:
        self._spared.add(name)
        self._warn_once(why)

    def _warn_once(self, why: object) -> None:
        if not self._has_failed:
            warn(
                f"an old checkpoint was not pruned: {why}. Training goes on. "
                "Delete by hand what you do not need."
            )
        self._has_failed = True
