"""Send rows of metrics to metrics.jsonl, to TensorBoard and to the user's trackers. Rank 0 only."""

import contextlib
import importlib.util
import json
from collections.abc import Mapping
from typing import Any

from tpuloop import targets
from tpuloop.checkpoint.folder import RESTARTS
from tpuloop.checkpoint.launch import Launch
from tpuloop.checkpoint.manifest import METRICS
from tpuloop.checkpoint.storage import Disk, Storage
from tpuloop.config import Log
from tpuloop.errors import ConfigError
from tpuloop.report.metrics import decode_rows, encode_row, last_step

_LIMIT = 2**34


class _Growing:
    """A file that only grows. A bucket cannot append, so there it is sent whole at `flush`."""

    def __init__(self, storage: Storage, path: str, data: bytes) -> None:
        self._storage, self._path, self.data = storage, path, bytearray(data)
        storage.replace(path, data)

    def append(self, data: bytes) -> None:
        self.data += data
        if isinstance(self._storage, Disk):
            self._storage.append(self._path, data)

    def flush(self) -> None:
        if not self._storage.local:
            self._storage.replace(self._path, bytes(self.data))


class Recorder:
    def __init__(self, config: Log) -> None:
        """Builds the trackers, and writes nothing yet."""
        self._wants_tensorboard = "tensorboard" in config.to
        if self._wants_tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise ConfigError("log.to: tensorboard is not installed: pip install tensorboard")
        self._trackers = []
        for number, node in enumerate(config.to):
            if node != "tensorboard":
                self._trackers.append(targets.build(node, f"log.to.{number}"))
                if not callable(getattr(self._trackers[-1], "log", None)):
                    raise ConfigError(f"log.to.{number} has no log(step, values) method")
        self._events: _Growing | None = None

    def start(self, launch: Launch, step: int, history: bytes) -> None:
        """Make every record end at the checkpoint that this launch goes on from."""
        storage = launch.folder.storage
        self.restarts = _note_restart(storage, step) if launch.number > 1 else []
        self._metrics = _Growing(storage, METRICS, history)
        if self._wants_tensorboard:
            self._events = _open_events(storage, launch.number, step, history)
        self._call("start", step)

    @property
    def history(self) -> bytes:
        return bytes(self._metrics.data)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        self._metrics.append(encode_row(step, values))
        if self._events:
            from tpuloop.report import tensorboard

            self._events.append(tensorboard.row(step, values))
        self._call("log", step, dict(values))

    def flush(self) -> None:
        for file in filter(None, [self._metrics, self._events]):
            file.flush()

    def close(self) -> None:
        self._call("close")

    def _call(self, method: str, *arguments: Any) -> None:
        for tracker in self._trackers:
            if hasattr(tracker, method):
                getattr(tracker, method)(*arguments)


def read_restarts(storage: Storage) -> list[dict[str, int]]:
    """For each launch after the first: the step it began at, and how many it had to do again."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        rows = json.loads(storage.read(RESTARTS, _LIMIT))
        return [{key: int(row[key]) for key in ("step", "redone")} for row in rows]
    return []


def _note_restart(storage: Storage, step: int) -> list[dict[str, int]]:
    try:
        reached = last_step(storage.read(METRICS, _LIMIT))
    except FileNotFoundError:
        reached = 0
    restarts = [*read_restarts(storage), {"step": step, "redone": max(0, reached - step)}]
    storage.replace(RESTARTS, json.dumps(restarts).encode())
    return restarts


def _open_events(storage: Storage, launch: int, step: int, history: bytes) -> _Growing:
    from tpuloop.report import tensorboard

    since = step if storage.list(tensorboard.FOLDER) else 0
    if since:  # a step has at most a train row and an eval row
        history = b"".join(history.splitlines(keepends=True)[-2:])
    rows = [
        tensorboard.row(row.pop("step"), row)
        for row in decode_rows(history)
        if row["step"] >= since
    ]
    return _Growing(
        storage, tensorboard.file_name(launch), tensorboard.opening(since) + b"".join(rows)
    )
