"""metrics.jsonl. Each checkpoint carries the rows so far, and the run's own file is a view."""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tpuloop.checkpoint.manifest import METRICS
from tpuloop.checkpoint.run_folder import RESTARTS
from tpuloop.checkpoint.storage import Disk, Storage
from tpuloop.state import State

MAX_BYTES = 2**34


class MetricsFile:
    """Makes the run's records end at the step that this launch goes on from, and adds to them."""

    def __init__(self, storage: Storage, state: State, launch: int, tensorboard: bool) -> None:
        self.restarts = _note_restart(storage, state.step) if launch > 1 else []
        self._rows = _Growing(storage, METRICS, state.history)
        self._events = None
        if tensorboard:
            from tpuloop.report import tensorboard as events

            self._event = events.row
            since, history = 0, bytes(state.history)
            if storage.list(events.FOLDER) and state.step:  # earlier files hold the earlier rows
                since = state.step
                history = b"".join(history.splitlines(keepends=True)[-2:])  # train, and eval
            start = events.opening(since, decode_rows(history))
            self._events = _Growing(storage, events.file_name(launch), bytearray(start))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._rows.append(encode_row(step, values))
        if self._events:
            self._events.append(self._event(step, values))

    def flush(self) -> None:
        for file in filter(None, [self._rows, self._events]):
            file.flush()


class _Growing:
    """A file that only grows. A bucket cannot append, so there it is sent whole at `flush`."""

    def __init__(self, storage: Storage, path: str, data: bytearray) -> None:
        self._storage, self._path, self._data = storage, path, data
        storage.replace(path, bytes(data))

    def append(self, data: bytes) -> None:
        self._data += data
        if isinstance(self._storage, Disk):
            self._storage.append(self._path, data)

    def flush(self) -> None:
        if not self._storage.local:
            self._storage.replace(self._path, bytes(self._data))


def encode_row(step: int, values: Mapping[str, float]) -> bytes:
    """Strict JSON has no NaN or infinity, so those are null."""
    finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
    return json.dumps({"step": step, **finite}).encode() + b"\n"


def decode_rows(data: bytes) -> Iterator[dict[str, Any]]:
    """Every whole line: a live run may be half way through its last."""
    return (json.loads(line) for line in data.split(b"\n")[:-1])


def read_restarts(storage: Storage) -> list[dict[str, int]]:
    """For each launch after the first: the step it began at, and how many it had to do again."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        rows = json.loads(storage.read(RESTARTS, MAX_BYTES))
        return [{key: int(row[key]) for key in ("step", "redone")} for row in rows]
    return []


def _note_restart(storage: Storage, step: int) -> list[dict[str, int]]:
    try:
        reached = _last_step(storage.read(METRICS, MAX_BYTES))
    except FileNotFoundError:
        reached = 0
    restarts = [*read_restarts(storage), {"step": step, "redone": max(0, reached - step)}]
    storage.replace(RESTARTS, json.dumps(restarts).encode())
    return restarts


def _last_step(data: bytes) -> int:
    """The step of the last whole line, or 0 if that cannot be read."""
    whole_lines = data.rpartition(b"\n")[0]
    match = re.match(rb'{"step": (\d+)', whole_lines.rpartition(b"\n")[2])
    return int(match[1]) if match else 0
