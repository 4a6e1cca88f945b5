"""Choose the checkpoint to go on from, and restore it. All ranks choose the same one."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop import redact
from tpuloop.backends.base import Backend
from tpuloop.checkpoint.load import find
from tpuloop.checkpoint.manifest import Manifest
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import ITSELF, Candidates, Lease, RunFolder
from tpuloop.checkpoint.storage import StorageError
from tpuloop.config.schema import Config, is_pattern
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import ConfigError, Error, some
from tpuloop.process import NO_CONTEXT, say, warn_once
from tpuloop.report.restarts import Resume
from tpuloop.state import ATTRIBUTES, STREAM, State
from tpuloop.training.attributes import Attributes
from tpuloop.training.build import set_length
from tpuloop.training.compatibility import Review, review
from tpuloop.training.restore import Restore, restore_counters

T = TypeVar("T")

_SHARED_DISK_LAG_S = 5
_ALL_RESETS = "data", "scheduler"
_SCHEDULED = ["lr", "initial_lr", "max_lr", "min_lr"]
_SCHEDULED += ["betas", "momentum", "base_momentum", "max_momentum"]  # which some schedules cycle


class Resumer:
    """It writes nothing to run_dir until `claim`."""

    def __init__(self, config: Config, state: State, backend: Backend, watchdog: Watchdog) -> None:
        self._config, self._state, self._backend = config, state, backend
        self._group, self._watchdog = backend.group, watchdog
        self._retry_s = min(300.0, config.parallel.timeout_s / 2)  # for a bucket that is down
        self.folder = RunFolder(config.run_dir, self._retry_s)
        self.checkpoint: Checkpoint | None = None  # once it is restored
        self._review = Review([], [], [])
        self._only_scores = False

    @functools.cached_property
    def _candidates(self) -> Candidates | None:
        """run_dir's checkpoints, or while it has none, those of resume_from."""
        folder, listing, source = (
            self.folder,
            self._on_rank_0(self.folder.listing),
            self._config.resume_from,
        )
        inside = os.path.abspath(self._config.run_dir) + os.sep
        if listing.has_saved and source and os.path.abspath(source).startswith(inside):
            warn_once(
                "resume_from is not used, since run_dir has checkpoints of its own. To go back to "
                "one of those, use `tpuloop rewind`."
            )
        if not listing.has_saved and source and is_pattern(source):
            from tpuloop.checkpoint.moving import newest_match

            source = self._on_rank_0(functools.partial(newest_match, source, folder, self._retry_s))
        if not listing.has_saved and source is not None:
            folder = RunFolder(source, self._retry_s)
            listing = self._on_rank_0(folder.contents)
            if not listing.has_saved:
                raise ConfigError(f"resume_from: there is no checkpoint in {folder.url}")
        return Candidates(folder, listing.committed, self._group) if listing.has_saved else None

    @property
    def is_from_run_dir(self) -> bool:
        """Whether the checkpoints are run_dir's."""
        return self._candidates is not None and self._candidates.folder is self.folder

    @property
    def _resets(self) -> Collection[str]:
        """`resume_reset` applies only when the checkpoint is from `resume_from`."""
        config = self._config
        if self._candidates is None or self.is_from_run_dir:
            return []
        if config.resume_reset and is_pattern(config.resume_from):
            saved = self._candidates.newest().manifest.config
            if all(
                saved.get(key) == getattr(config, key) for key in ("resume_from", "resume_reset")
            ):
                return []  # an earlier launch of this very branch wrote it
        return config.resume_reset

    @property
    def changes_folder(self) -> bool:
        """Whether a run from `resume_from` goes on in run_dir as it was."""
        return self.checkpoint is not None and not self.is_from_run_dir and not self._resets

    def newest(self) -> Checkpoint | None:
        """The checkpoint that `restore` will load, unless its tensors prove damaged."""
        if (candidates := self._candidates) is None:
            return None
        if self.is_from_run_dir:
            self._check_all_see(lambda: self.folder.listing().committed == candidates.names)
        checkpoint = candidates.newest()
        _apply_resets(checkpoint.manifest, self._resets)
        return checkpoint

    def choose(self, step: int | str) -> None:
        """Restore that step, to score it, and none of the optimizers. "init" restores nothing."""
        self._only_scores, found = True, self._candidates
        if step == "init":
            self._candidates = None
        elif found is None and not (step == "latest" and self._config.init_from):
            raise ConfigError(
                f"there is no checkpoint in {self.folder.url}. Check run_dir, or ask for the step "
                "`init` to score the model as it is built."
            )
        elif found is not None and step != "latest":
            url = self._group.all_or_none(lambda: find(found.folder.url, step).url)
            self._candidates = Candidates(RunFolder(url, self._retry_s), [ITSELF], self._group)

    def restore(self, attributes: Attributes, training: bool = True) -> None:
        """Load the newest whole checkpoint, if there is one."""
        if self._candidates is None:
            return
        self._watchdog.phase(Phase.RESTORING, bounded=False)
        config, state, backend = self._config, self._state, self._backend
        resets = _ALL_RESETS if self._only_scores else self._resets
        fresh = {STREAM} if "data" in resets else set()  # the entries that stay as they were built
        if "scheduler" in resets:
            kinds = (LRScheduler, Optimizer) if self._only_scores else LRScheduler
            fresh |= {
                "scheduler",
                *(k for k, obj in state.entries().items() if isinstance(obj, kinds)),
            }

        def read(checkpoint: Checkpoint) -> Restore:
            saved = checkpoint.manifest
            _apply_resets(saved, self._resets)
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
            self._review = review(checkpoint, config, state, backend, training, fresh)
            replanned = state.total_steps != saved.total_steps or any(
                change.key.startswith(("scheduler.", "params.")) for change in self._review.changes
            )
            with checkpoint.storage.watched(self._watchdog.beat_all):
                restore = Restore(checkpoint, state, attributes, backend, training, replanned)
                restore.read_and_verify()
            return restore

        self.checkpoint, restore = self._candidates.read_newest(read)
        for name, why in self._candidates.damaged.items():
            fate = "set aside" if self.is_from_run_dir and training else "skipped"
            warn_once(f"{self._candidates.folder.url_of(name)} is damaged, and is {fate}: {why}")
        with _keeping_rates(state) if "scheduler" in resets else NO_CONTEXT:
            restore.apply()
        restore_counters(state, self.checkpoint.manifest, config.eval)
        if self._resets:
            state.progress.best = None  # a branch has a contest of its own
        for warning in self._review.warnings:
            warn_once(warning)

    def claim(self, lease: Lease, attributes: Attributes) -> None:
        """Take the run folder over. It restores again if another launch has saved meanwhile."""
        lease.acquire(self._group)
        self._check_all_see(lease.is_visible)
        before = self._candidates.names if self._candidates and self.is_from_run_dir else None
        listing = self._on_rank_0(self.folder.listing)
        if listing.has_saved and before != listing.committed:
            self._candidates = Candidates(self.folder, listing.committed, self._group)
            self.restore(attributes)
        if self._group.rank == 0 and self._candidates and self.is_from_run_dir:
            lease.set_aside(self._candidates.damaged)

    def copy_from_source(self, lease: Lease) -> None:
        """For a run that `changes_folder`: copy its best checkpoint and its records to run_dir."""
        from tpuloop.checkpoint import moving

        source, progress = self.checkpoint, self._state.progress
        assert source is not None

        def copy() -> bool:
            if is_pattern(self._config.resume_from) and source.folder:
                moving.copy_records(source, lease)
            if not progress.best or progress.best.step == self._state.step:
                return True
            try:
                with lease.folder.storage.watched(self._watchdog.beat_all):
                    moving.copy_best(source, progress.best, lease)
            except StorageError:
                raise
            except Error as error:
                warn_once(
                    f"the best checkpoint, at step {progress.best.step}, cannot come along, so the "
                    f"best is now that of later evals: {error}"
                )
                return False
            return True

        if not self._on_rank_0(copy):
            progress.best = None

    def _on_rank_0(self, work: Callable[[], T]) -> T:
        """So that all ranks go by one listing of a folder, say."""
        leads = self._group.rank == 0
        return self._group.broadcast(self._group.all_or_none(lambda: work() if leads else None))

    def _check_all_see(self, sees: Callable[[], bool]) -> None:
        """A host with a disk of its own would take the missing checkpoints for damaged ones."""

        def wait_to_see() -> None:
            deadline = time.monotonic() + _SHARED_DISK_LAG_S
            while self._group.rank != 0 and not sees():
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"run_dir: rank {self._group.rank} does not see the files that rank 0 sees "
                        f"in {self.folder.url}. All hosts must share it: use a bucket or a shared "
                        "file system."
                    )
                self._watchdog.beat()
                time.sleep(0.2)

        self._group.all_or_none(wait_to_see)

    # What the rest of the launch asks about the resume

    def describe(self) -> list[str]:
        if self.checkpoint is None:
            return []
        lines = [f"Resumed at step {self._state.step} from {self.checkpoint.url}"]
        lines += [f"  Changed: {change}" for change in self._review.changes]
        lines += [f"  Earlier: {each}" for each in self._state.differences[-5:]]
        saved = self.checkpoint.manifest.entries.get(ATTRIBUTES)
        if saved and len(saved.trees) != self._group.size:
            names = some(self._restored_attributes())
            lines.append(
                f"  The number of ranks was {len(saved.trees)}, so all take rank 0's {names}."
            )
        if resets := [name for name in _ALL_RESETS if name in self._resets]:
            what = f"The {' and the '.join(resets)} start{'s' * (len(resets) == 1)}"
            lines.append(f"  {what} afresh here, and all other state is restored.")
        return lines

    def findings(self) -> Resume | None:
        changed = [*map(str, self._review.affecting), *(f"the {k} was reset" for k in self._resets)]
        same_evals = not any("eval" in each.key for each in self._review.changes)
        return Resume(changed, same_evals) if self.checkpoint else None

    def expected_checksums(self) -> dict[str, str]:
        """The checksums that this rank's first batch should have."""
        ranks = self.checkpoint.manifest.next_batch if self.checkpoint else []
        return ranks[self._group.rank % len(ranks)] if ranks else {}

    def explain(self, error: Exception) -> None:
        """Add a note to an error in the first step, which a restored attribute may have caused."""
        if names := self._restored_attributes():
            note = (
                f"This was the first step after a resume, which restored {some(names, 20)}. If "
                "one of those belongs to a single launch, name it in state.ignore() in setup()."
            )
            error.__notes__ = [*getattr(error, "__notes__", []), note]

    def _restored_attributes(self) -> list[str]:
        entry = self.checkpoint.manifest.entries.get(ATTRIBUTES) if self.checkpoint else None
        return Checkpoint.outline(entry.about)["names"] if entry else []

    def say_what_is_scored(self) -> None:
        run_dir, init_from = self.folder.url, self._config.init_from
        if self.checkpoint:
            say(f"Scoring the checkpoint at step {self._state.step}: {self.checkpoint.url}")
        elif init_from:
            why = init_from if self._only_scores else f"{run_dir} has no checkpoint"
            say(f"Scoring the weights of init_from: {why}")
        elif self._only_scores:
            say("Scoring the model as it is built, before any training")
        else:
            warn_once(
                f"there is no checkpoint in {run_dir}, so predict() scores the model as it was "
                "built, untrained. Call fit() first, or check run_dir."
            )


def _apply_resets(saved: Manifest, resets: Collection[str]) -> None:
    """Make a manifest in memory stand at the start of what `resume_reset` names."""
    progress = saved.progress
    if resets:
        progress.finished, progress.periodic_best, progress.evals_since_best = None, None, 0
        progress.recent_skips = []
    if "data" in resets:
        saved.samples, saved.epoch, saved.next_batch = 0, 0, []
        saved.entries.pop(STREAM, None)
    if "scheduler" in resets:
        progress.schedule_start = saved.step


@contextlib.contextmanager
def _keeping_rates(state: State) -> Iterator[None]:
    """Goes around a restore, which brings back what the old schedule had set in the optimizers."""
    built = [(each, list(map(dict, each.param_groups))) for each in state.optimizers.values()]
    yield
    for optimizer, groups in built:
        for group, fresh in zip(optimizer.param_groups, groups, strict=False):
            for key in _SCHEDULED:
                if key in fresh:
                    group[key] = fresh[key]
                else:
                    group.pop(key, None)
