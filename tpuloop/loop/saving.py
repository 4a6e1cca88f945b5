"""When to save, and what goes into a checkpoint."""

import math
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from tpuloop.checkpoint import snapshot
from tpuloop.checkpoint.folder import Name
from tpuloop.checkpoint.launch import Launch, is_our_file
from tpuloop.checkpoint.manifest import About, Progress
from tpuloop.checkpoint.retention import Retention
from tpuloop.checkpoint.writing import Writer
from tpuloop.config import settings
from tpuloop.errors import ConfigError
from tpuloop.loop import capture
from tpuloop.loop.run import Run
from tpuloop.runtime import phases
from tpuloop.runtime.ranks import Ranks


class Saver:
    def __init__(self, run: Run, launch: Launch, extras: Mapping[str, bytes]) -> None:
        self._run, self._storage = run, launch.folder.storage
        config = run.config.checkpoint
        self._interval_s = 60 * (config.every_minutes or math.inf)
        self._next_time = time.monotonic() + self._interval_s
        self._writer = Writer(
            launch,
            Ranks.join(run.config.parallel.timeout_s, purpose="writer"),
            Retention(config.keep_last, config.keep_every_steps),
            extras,
            self._committed,
        )
        self._saved: tuple[int, Progress] | None = None
        self.latest: str | None = None  # the newest checkpoint's path

    def note_resumed(self, url: str, step: int, progress: Progress) -> None:
        self.latest, self._saved = url, (step, progress)

    def is_overdue(self, now: float) -> bool:
        return now > self._next_time

    def is_due(self) -> bool:
        run = self._run
        is_best = run.progress.best is not None and run.progress.best.step == run.state.step
        milestone = run.config.checkpoint.keep_every_steps
        is_milestone = milestone is not None and run.state.step % milestone == 0
        return is_best or is_milestone or run.is_due(run.config.checkpoint)

    def is_current(self) -> bool:
        return self._saved == (self._run.state.step, self._run.progress)

    def save(self) -> None:
        """Copy the state to host memory, and leave the rest to the writer."""
        run, state = self._run, self._run.state
        self.wait()
        run.watchdog.phase(phases.COPYING)
        run.step_values()  # refuses a step whose loss is not finite, logged or not
        run.backend.cut()
        self._saved = state.step, run.progress.model_copy(deep=True)
        about = About(
            step=state.step,
            samples=state.samples,
            epoch=state.epoch,
            total_steps=run.total_steps,
            dataset_length=run.length,
            layout=run.backend.layout,
            environment=environment(),
            seconds=run.seconds(),
            config=settings(run.config),
            progress=self._saved[1],
        )
        taken = snapshot.take(capture.items(run), run.backend, run.ranks.rank)
        self._writer.start(taken, about, run.recorder.history if run.recorder else b"")
        self._next_time = time.monotonic() + self._interval_s

    def check(self) -> None:
        self._writer.check()

    def wait(self) -> None:
        self._run.watchdog.phase(phases.WRITING)
        self._writer.wait()

    def _committed(self, name: Name) -> None:
        self.latest = self._storage.url(name.folder)
        if self._run.recorder:
            self._run.recorder.flush()


def check_can_save(run: Run) -> None:
    """Find state that no checkpoint can hold now, and not hours from now."""
    snapshot.outline(capture.items(run), run.ranks.rank)


def collect_extras(write: Callable[[Path], None]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        extras = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    for name in extras:
        if is_our_file(name):
            raise ConfigError(f"save_extras wrote {name}, a name that checkpoints use themselves")
    return extras


def environment() -> dict[str, str]:
    """What else decides the last bits of a result."""
    versions = {"torch": str(torch.__version__), "threads": str(torch.get_num_threads())}
    for name in ("tpuloop", "numpy", "torch_xla"):
        if module := sys.modules.get(name):
            versions[name] = module.__version__
    return versions
