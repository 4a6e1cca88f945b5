"""Find the newest whole checkpoint, together with the other ranks, and go on from it."""

import dataclasses

from tpuloop import schedule
from tpuloop.checkpoint.folder import Name, RunFolder
from tpuloop.checkpoint.manifest import MANIFEST, About, Damaged
from tpuloop.checkpoint.reading import Checkpoint
from tpuloop.errors import ConfigError
from tpuloop.loop import changes, plan
from tpuloop.loop.restoring import Restore
from tpuloop.loop.run import Run
from tpuloop.runtime import phases


@dataclasses.dataclass
class Origin:
    """The checkpoints that a launch may start from, newest first."""

    folder: RunFolder
    names: list[Name | None]  # None is the folder itself, when that is one checkpoint
    own: bool  # in run_dir, and not in resume_from
    damaged: dict[Name | None, str] = dataclasses.field(default_factory=dict)
    _opened: dict[Name | None, Checkpoint] = dataclasses.field(default_factory=dict)

    def newest(self, run: Run) -> Checkpoint:
        """The newest that is not known to be damaged."""
        for name in self.names:
            if name not in self._opened and name not in self.damaged:
                problem = None
                try:
                    self._opened[name] = Checkpoint(
                        self.folder.storage, name.folder if name else ""
                    )
                except Damaged as error:
                    problem = str(error)
                if problems := [each for each in run.ranks.gather(problem) if each]:
                    self.damaged[name] = problems[0]
            if name not in self.damaged:
                return self._opened[name]
        raise self.folder.none_usable(self.damaged)

    def reject_newest(self, why: str) -> None:
        self.damaged[next(name for name in self.names if name not in self.damaged)] = why


def find_origin(run: Run, folder: RunFolder) -> Origin | None:
    """Rank 0 looks, so that all ranks work from one listing."""
    survey = run.ranks.first(folder.survey() if run.ranks.rank == 0 else None)
    if survey.has_saved:
        return Origin(folder, survey.committed, own=True)
    if run.config.resume_from is None:
        return None
    source = RunFolder(run.config.resume_from, run.patience_s)
    if MANIFEST in source.storage.list(""):
        return Origin(source, [None], own=False)
    survey = run.ranks.first(source.survey() if run.ranks.rank == 0 else None)
    if not survey.has_saved:
        raise ConfigError(f"resume_from: there is no checkpoint in {source.url}")
    return Origin(source, survey.committed, own=False)


def restore(run: Run, origin: Origin, training: bool) -> tuple[Checkpoint, list[str]]:
    """Load the newest checkpoint that is whole. Also returns what to tell the user about it."""
    run.watchdog.phase(phases.RESTORING, bounded=False)
    while True:
        checkpoint = origin.newest(run)
        set_length(run, checkpoint.manifest)
        try:
            news = changes.review(run, checkpoint)
            restoring = Restore(run, checkpoint, training)
            restoring.fetch()
        except Damaged as error:
            origin.reject_newest(str(error))
        else:
            break
    for name, why in origin.damaged.items():
        fate = "set aside" if origin.own and training else "skipped"
        where = origin.folder.storage.url(name.folder if name else "")
        run.console.warn(f"{where} is damaged, and is {fate}: {why}")
    restoring.apply()
    _take_position(run, checkpoint.manifest, origin.own)

    saved, objects = checkpoint.manifest.entries, run.state._objects()
    for added in objects.keys() - saved.keys():
        run.console.warn(f"the checkpoint has no {added!r}, so it starts afresh")
    for gone in saved.keys() - objects.keys():
        run.console.warn(f"the checkpoint has {gone!r}, which is no longer tracked, and is dropped")
    return checkpoint, news[:-1] if saved.keys() != objects.keys() else news


def set_length(run: Run, position: About) -> None:
    run.total_steps = plan.total_steps(run.config, run.length, position.step, position.samples)
    for obj in run.state._objects().values():
        schedule.follow_length(obj, run.known_steps)


def _take_position(run: Run, saved: About, own: bool) -> None:
    state = run.state
    state.step, state.samples, state._epoch = saved.step, saved.samples, saved.epoch
    run.epoch_before, run.earlier_seconds = state.epoch, saved.seconds
    run.progress = plan.carry_over(
        saved.progress,
        run.config.eval,
        unfinished=saved.step < run.total_steps,
        lengthened=run.total_steps > max(saved.step, saved.total_steps or 0),
    )
    run.progress.eval_pending &= run.eval_data is not None
    if not own:
        run.progress.best = None  # that checkpoint is in the other run's folder
    state.metrics = {
        name: int(value) if name == "eval/examples" else value
        for name, value in saved.progress.metrics.items()
    }
