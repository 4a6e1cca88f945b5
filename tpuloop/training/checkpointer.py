"""Restore a run from its newest whole checkpoint, and save it. Every rank joins in both."""

import contextlib
import functools
import math
import os
import queue
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from tpuloop import redact
from tpuloop.backends import Backend
from tpuloop.checkpoint import snapshot
from tpuloop.checkpoint.history import History
from tpuloop.checkpoint.lease import Lease, check_is_ours
from tpuloop.checkpoint.load import find
from tpuloop.checkpoint.manifest import METRICS
from tpuloop.checkpoint.mounts import trap_of
from tpuloop.checkpoint.progress import Watcher, in_bytes
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.run_folder import CONFIG, ITSELF, Candidates, RunFolder, Survey
from tpuloop.checkpoint.write import Save, Writer
from tpuloop.config import yaml_file
from tpuloop.config.schema import Config, settings
from tpuloop.distributed.group import join
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import ConfigError, Error, some
from tpuloop.report.console import Console
from tpuloop.report.restarts import Resume
from tpuloop.state import ATTRIBUTES, Progress, State
from tpuloop.training import branch, entries
from tpuloop.training.attributes import Attributes
from tpuloop.training.build import set_length
from tpuloop.training.compatibility import Verdict, review
from tpuloop.training.frozen import FrozenWeights
from tpuloop.training.restore import Restore, restore_counters
from tpuloop.training.structure import Structure

_SHARED_DISK_LAG_S = 5
_NEXT_BATCH_S = 5  # the longest that a commit waits for that batch's checksum
_USUAL_BYTES_PER_S = 200e6  # until a save has been timed


class Checkpointer:
    """It can restore at any time, and save once it has claimed the run folder."""

    def __init__(
        self, config: Config, backend: Backend, watchdog: Watchdog, console: Console
    ) -> None:
        self._config, self._backend, self._group = config, backend, backend.group
        self._watchdog, self._console = watchdog, console
        self._retry_s = min(300.0, config.parallel.timeout_s / 2)  # for a bucket that is down
        self._folder = RunFolder(config.run_dir, self._retry_s)
        self.lease = Lease(self._folder)
        retention = Retention(config.checkpoint.keep_last, config.checkpoint.keep_every_steps)
        writers = join(config.parallel.timeout_s, purpose="writer")
        self._watcher, self._history = Watcher(watchdog.excuse, console.say), History()
        self._writer = Writer(self.lease, writers, retention, self._watcher)
        self._restored: tuple[Checkpoint, Verdict] | None = None
        self._saved: tuple[int, Progress] | None = None  # what the newest checkpoint holds
        self._settings = settings(config)
        self._first_step: int | None = None
        self._only_scores = False

    def check_folder(self) -> None:
        """Refuse a folder that is someone else's, or in use, before the slow work of building."""
        if self._group.rank == 0:
            check_is_ours(self._folder)
            self.lease.lock()
            if self._folder.storage.local and (trap := trap_of(Path(self._folder.url))):
                self._console.warn(trap)

    def note_how_built(self, state: State, attributes: Attributes) -> None:
        """Once the build hooks have run, and before the restore."""
        self._attributes, self._frozen = attributes, FrozenWeights(state, self._backend)
        self.structure = Structure(state, self._console.warn_once)

    # Saving

    def save(
        self,
        state: State,
        next_batch: Callable[[], dict[str, str]],
        on_commit: Callable[[], None],
        signal: Callable[[], int] = lambda: 0,
    ) -> None:
        """Copy the state to host memory. A thread writes it while training goes on."""
        self._watchdog.phase(Phase.WRITING)
        self._writer.wait(unless=signal)
        if (running_s := self._writer.in_flight_s()) is not None:
            self._say_how_long(self._writer.size, running_s)
        self.wait()  # for the last save, whose memory this one reuses
        self._watchdog.phase(Phase.COPYING)
        self._backend.sync()
        state.refresh()
        self.structure.check(thorough=True)
        self._frozen.keep_changed()
        header = entries.header(self._settings, state, self._backend)
        items = entries.items(state, self._backend.device.type, self._config.checkpoint.frozen)
        if attributes := self._attributes.item():
            items[ATTRIBUTES] = attributes
        if running_s is None and signal():
            tensors = snapshot.outline(items, 0)[1].values()
            self._say_how_long(sum(t.numel() * t.element_size() for t, _ in tensors))
        copy = snapshot.take(items, self._backend.layout, self._group.rank, self._group.size)
        segments, header.earlier_metrics, rows = self._history.split(state.history)
        files = {METRICS: rows, **state.extras}
        checksums = queue.SimpleQueue[dict[str, str]]()
        late = functools.partial(_within_time, checksums)
        self._writer.start(Save(header, copy, files, on_commit, segments, late))
        self._saved = header.step, header.progress
        checksums.put(next_batch())  # only now, since making a batch may change what is tracked

    def _say_how_long(self, size: int, running_s: float | None = None) -> None:
        """After a signal, saving has to fit in the machine's notice."""
        timed = self._writer.write_s or (self._restored and self._restored[0].manifest.write_s)
        seconds = timed or size / (self._writer.bytes_per_s() or _USUAL_BYTES_PER_S)
        what = f"The save of {in_bytes(size)}"
        if running_s is not None:
            what = "The save in flight and one more"
            seconds = 2 * max(seconds, running_s) - running_s
        basis = "by the last save" if timed else "at a guess"
        self._console.say(f"{what} should take about {math.ceil(seconds):,} s, {basis}.")

    def is_saved(self, state: State) -> bool:
        return self._saved == (state.step, state.progress)

    @property
    def saved_step(self) -> int | None:
        return self._saved and self._saved[0]

    def check(self, state: State) -> None:
        """Raise the error of a save that has failed, or that is bound to."""
        self._writer.check()
        if state.step == self._first_step:  # hooks have now had a chance to change the state
            self._first_step = None
            self.check_can_save(state)

    def check_can_save(self, state: State) -> None:
        """Find state that no checkpoint can hold now, and not hours from now."""
        items = entries.items(state, self._backend.device.type, self._config.checkpoint.frozen)
        snapshot.outline(items, self._group.rank)

    def wait(self) -> None:
        self._watchdog.phase(Phase.WRITING)
        self._writer.wait()
        self._watchdog.phase(Phase.AGREEING)

    @contextlib.contextmanager
    def finishing_saves(self) -> Iterator[None]:
        """However the loop ends, let the save in flight commit."""
        try:
            yield
        except (Exception, SystemExit):
            try:
                self.wait()
            except Error as second:
                self._console.warn(str(second))
            raise
        except GeneratorExit:  # the caller left steps() early
            self.wait()
            raise
        self.wait()

    @property
    def latest(self) -> str | None:
        """Where the run's newest checkpoint is."""
        if self._writer.last is not None:
            return self._folder.url_of(self._writer.last)
        return self._restored[0].url if self._restored else None

    # Resuming

    def newest(self) -> Checkpoint | None:
        """The checkpoint that `restore` will load, unless its tensors prove damaged."""
        if (own := self._own_candidates()) is not None:
            self._check_all_see(lambda: self._folder.survey().committed == own.names)
        if self._candidates is None:
            return None
        checkpoint = self._candidates.newest()
        branch.forget(checkpoint.manifest, self._resets())
        return checkpoint

    def choose(self, step: int | str) -> None:
        """Restore that step, to score it, and none of the optimizers. "init" restores nothing."""
        self._only_scores, found = True, self._candidates
        if step == "init":
            self._candidates = None
        elif found is None and not (step == "latest" and self._config.init_from):
            raise ConfigError(
                f"there is no checkpoint in {self._folder.url}. Check run_dir, or ask for the step "
                "`init` to score the model as it is built."
            )
        elif found is not None and step != "latest":
            url = self._group.all_or_none(lambda: find(found.folder.url, step).url)
            self._candidates = Candidates(RunFolder(url, self._retry_s), [ITSELF], self._group)

    def restore(self, state: State, training: bool = True) -> None:
        """Load the newest whole checkpoint, if there is one."""
        if self._candidates is None:
            return
        self._watchdog.phase(Phase.RESTORING, bounded=False)
        config, backend, own = self._config, self._backend, self._own_candidates() is not None
        resets = branch.ALL if self._only_scores else self._resets()
        fresh = branch.fresh_entries(state, resets)
        if self._only_scores:
            fresh |= {name for name, obj in state.entries().items() if isinstance(obj, Optimizer)}

        def read(checkpoint: Checkpoint) -> tuple[Verdict, Restore]:
            saved = checkpoint.manifest
            branch.forget(saved, self._resets())
            if redact.withhold(data := saved.config.get("data")) != data:
                # Before 0.3 the fingerprint of a stream to score covered its secrets.
                saved.progress.eval_set = []
                saved.progress.eval_sets = {name: [] for name in saved.progress.eval_sets}
            saved.entries = {k: v for k, v in saved.entries.items() if k not in fresh}
            set_length(config, state, saved)
            if training and resets and state.total_steps <= saved.step:
                raise ConfigError(
                    f"train.steps is {state.total_steps}, but the branch begins at step "
                    f"{saved.step}, and the count goes on from there. Raise train.steps."
                )
            verdict = review(checkpoint, config, state, backend, training, fresh)
            replanned = state.total_steps != checkpoint.manifest.total_steps or any(
                change.key.startswith(("scheduler.", "params.")) for change in verdict.changes
            )
            size = sum(file.size for file in saved.files.values())
            size //= self._group.size if backend.layout.shards else 1
            with self._watcher.watching(checkpoint.storage, f"Reading step {saved.step}", size):
                return verdict, Restore(
                    checkpoint, state, self._attributes, backend, training, replanned
                )

        checkpoint, (verdict, restore) = self._candidates.read_newest(read)
        for name, why in self._candidates.damaged.items():
            where = self._candidates.folder.url_of(name)
            fate = "set aside" if own and training else "skipped"
            self._console.warn(f"{where} is damaged, and is {fate}: {why}")
        with branch.keeping_rates(state) if "scheduler" in resets else contextlib.nullcontext():
            restore.apply()
        restore_counters(state, checkpoint.manifest, config.eval, own)
        for warning in verdict.warnings:
            self._console.warn(warning)
        self._restored = checkpoint, verdict

    def say_what_is_scored(self, state: State) -> None:
        run_dir = self._folder.url
        if self.latest:
            self._console.say(f"Scoring the checkpoint at step {state.step}: {self.latest}")
        elif self._config.init_from:
            why = self._config.init_from if self._only_scores else f"{run_dir} has no checkpoint"
            self._console.say(f"Scoring the weights of init_from: {why}")
        elif self._only_scores:
            self._console.say("Scoring the model as it is built, before any training")
        else:
            self._console.warn(
                f"there is no checkpoint in {run_dir}, so predict() scores the model as it was "
                "built, untrained. Call fit() first, or check run_dir."
            )

    def claim(self, state: State) -> list[str]:
        """Take the run folder over from earlier launches. Returns what to say about the resume."""
        self._settings = settings(self._config)  # as they are now: a hook may change params
        self.lease.acquire(self._group)
        self._check_all_see(self.lease.is_visible)

        # Until now an earlier launch was free to save, so look once more.
        before, survey = self._own_candidates(), self._survey(self._folder.survey)
        if survey.has_saved and (before is None or before.names != survey.committed):
            self._candidates = Candidates(self._folder, survey.committed, self._group)
            self.restore(state)
        own = self._own_candidates()
        if self._group.rank == 0:
            self.lease.set_aside(own.damaged if own else {})
            self._folder.storage.replace(CONFIG, yaml_file.dump(self._settings).encode())
        self._first_step = state.step + 1
        lines = []
        if withheld := redact.withheld_keys(self._settings):
            lines.append(f"Withheld from all that the run writes: {some(withheld, 20)}")
        if self._restored is None:
            return lines

        checkpoint, verdict = self._restored
        for account, seconds in checkpoint.manifest.seconds.items():
            state.seconds[account] += seconds
        if self._group.rank == 0:
            with self._watcher.watching(checkpoint.storage, "Reading the metrics", 0):
                state.history[:] = self._history.restore(checkpoint, own is not None)
        if own:
            self._saved = state.step, checkpoint.manifest.progress
        lines += [f"Resumed at step {state.step} from {checkpoint.url}"]
        lines += [f"  Changed: {change}" for change in verdict.changes]
        lines += [f"  Earlier: {each}" for each in state.differences[-5:]]
        saved = checkpoint.manifest.entries.get(ATTRIBUTES)
        if saved and len(saved.trees) != self._group.size:
            lines.append(
                f"  The number of ranks was {len(saved.trees)}, so all take rank 0's "
                f"{some(self._restored_names())}."
            )
        return lines + [f"  {branch.in_words(self._resets())}"] * bool(self._resets())

    def resume(self) -> Resume | None:
        """What is new in this launch, if it has resumed."""
        if self._restored is None:
            return None
        verdict = self._restored[1]
        changed = [*map(str, verdict.bearing), *(f"the {k} was reset" for k in self._resets())]
        return Resume(changed, same_evals=not any("eval" in each.key for each in verdict.changes))

    def next_batch(self) -> dict[str, str]:
        """The checksums that this rank's first batch should have."""
        ranks = self._restored[0].manifest.next_batch if self._restored else []
        return ranks[self._group.rank % len(ranks)] if ranks else {}

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Goes around the loop. A restored flag may stand for a file that is not open, say."""
        try:
            yield
        except Exception as error:
            if self._first_step is not None and (names := self._restored_names()):
                note = (
                    f"This was the first step after a resume, which restored {some(names, 20)}. If "
                    "one of those belongs to a single launch, name it in state.ignore() in setup()."
                )
                error.__notes__ = [*getattr(error, "__notes__", []), note]
            raise

    def _restored_names(self) -> list[str]:
        checkpoint = self._restored and self._restored[0]
        has_any = checkpoint and ATTRIBUTES in checkpoint.manifest.entries
        return (
            checkpoint.outline(checkpoint.manifest.entries[ATTRIBUTES].about)["names"]
            if checkpoint and has_any
            else []
        )

    def _resets(self) -> list[Any]:
        """They hold only for the launch that begins the branch."""
        return [] if self._own_candidates() else self._config.resume_reset

    @functools.cached_property
    def _candidates(self) -> Candidates | None:
        """run_dir's checkpoints, or while it has none, those of resume_from."""
        folder, survey = self._folder, self._survey(self._folder.survey)
        source = self._config.resume_from
        if survey.has_saved and source and _is_inside(source, self._config.run_dir):
            self._console.warn(
                "resume_from is not used, since run_dir has checkpoints of its own. To go back to "
                "one of those, use `tpuloop rewind`."
            )
        if not survey.has_saved and source is not None:
            folder = RunFolder(source, self._retry_s)
            survey = self._survey(folder.contents)
            if not survey.has_saved:
                raise ConfigError(f"resume_from: there is no checkpoint in {folder.url}")
        return Candidates(folder, survey.committed, self._group) if survey.has_saved else None

    def _survey(self, look: Callable[[], Survey]) -> Survey:
        """Rank 0 looks, so that all ranks work from one listing."""
        return self._group.broadcast(look() if self._group.rank == 0 else None)

    def _own_candidates(self) -> Candidates | None:
        found = self._candidates
        return found if found is not None and found.folder is self._folder else None

    def _check_all_see(self, sees: Callable[[], bool]) -> None:
        """A host with a disk of its own would take the missing checkpoints for damaged ones."""

        def wait_to_see() -> None:
            deadline = time.monotonic() + _SHARED_DISK_LAG_S
            while self._group.rank != 0 and not sees():
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"run_dir: rank {self._group.rank} does not see the files that rank 0 sees "
                        f"in {self._folder.url}. All hosts must share it: use a bucket or a shared "
                        "file system."
                    )
                self._watchdog.beat()
                time.sleep(0.2)

        self._group.all_or_none(wait_to_see)


def _within_time(checksums: "queue.SimpleQueue[dict[str, str]]") -> dict[str, str]:
    try:
        return checksums.get(timeout=_NEXT_BATCH_S)
    except queue.Empty:  # slow data must not hold a save up
        return {}


def _is_inside(path: str, folder: str) -> bool:
    return os.path.abspath(path).startswith(os.path.abspath(folder) + os.sep)
