"""Watch the steps: warn about what slows them, and profile some."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tpuloop.checkpoint.storage import Storage
from tpuloop.data.batches import Packed
from tpuloop.data.padding import PadCollate
from tpuloop.loop.run import Run
from tpuloop.report.diagnostics import XlaDiagnostics, data_warning

_SETTLING_STEPS = 8  # the first steps wait for workers to start, and say little about later ones


class Observer:
    def __init__(self, run: Run, storage: Storage) -> None:
        self._run, self._storage = run, storage
        self._xla = None
        if counters := run.backend.counters:
            padded = isinstance(run.collate, PadCollate)
            self._xla = XlaDiagnostics(counters, run.console.warn, padded)
        self._profile: contextlib.ExitStack | None = None
        self._steps, self._settled = 0, dict[str, float]()
        self._warned = False

    @contextlib.contextmanager
    def step(self, batches: list[Packed]) -> Iterator[None]:
        number = self._run.state.step + 1
        first, last = self._run.config.log.profile or (0, 0)
        if first <= number <= last and self._profile is None:
            self._start_profile(f"profile/steps-{number}-{last}/rank-{self._run.ranks.rank}")
        if self._xla is None:
            yield
        else:
            tensors = [batch.tensors for batch in batches]
            with self._xla.step(number, tensors, lambda n: batches[n].outline.names()):
                yield
        if number == last:
            self.close()
        self._steps += 1
        if self._steps % _SETTLING_STEPS == 0 and not self._warned:
            self._check_data()

    def close(self) -> None:
        if self._profile is not None:
            profile, self._profile = self._profile, None
            profile.close()

    def _check_data(self) -> None:
        run = self._run
        seconds = {k: v - self._settled.get(k, 0) for k, v in run.watchdog.seconds.items()}
        if self._steps == _SETTLING_STEPS:
            self._settled = seconds
        elif text := data_warning(seconds, self._steps, run.workers):
            self._warned = True
            run.console.warn(text)

    def _start_profile(self, target: str) -> None:
        self._profile = contextlib.ExitStack()
        folder = Path(self._profile.enter_context(tempfile.TemporaryDirectory()))
        self._profile.callback(self._keep_profile, folder, target)
        self._profile.enter_context(self._run.backend.profiling(folder))

    def _keep_profile(self, folder: Path, target: str) -> None:
        for file in (path for path in folder.rglob("*") if path.is_file()):
            self._storage.write(f"{target}/{file.relative_to(folder)}", [file.read_bytes()])
        self._run.console.say(f"The profile is in {self._storage.url(target)}")
