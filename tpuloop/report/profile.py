"""`log.profile`: a profiler trace of some steps."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tpuloop.backends import Backend
from tpuloop.checkpoint.storage import Storage
from tpuloop.report.console import Console
from tpuloop.trees import Packed


class Profiler:
    def __init__(self, steps: list[int], backend: Backend, storage: Storage, console: Console):
        self._first, self._last = steps
        self._backend, self._storage, self._console = backend, storage, console
        self._running: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def step(self, number: int, _batches: list[Packed]) -> Iterator[None]:
        if self._first <= number <= self._last and self._running is None:
            target = f"profile/steps-{number}-{self._last}/rank-{self._backend.group.rank}"
            self._running = contextlib.ExitStack()
            folder = Path(self._running.enter_context(tempfile.TemporaryDirectory()))
            self._running.callback(self._keep, folder, target)
            self._running.enter_context(self._backend.device.profiling(folder))
        yield
        if number == self._last:
            self.close()

    def close(self) -> None:
        if self._running is not None:
            running, self._running = self._running, None
            running.close()

    def _keep(self, folder: Path, target: str) -> None:
        for file in (path for path in folder.rglob("*") if path.is_file()):
            self._storage.write(f"{target}/{file.relative_to(folder)}", [file.read_bytes()])
        self._console.say(f"The profile is in {self._storage.url(target)}")
