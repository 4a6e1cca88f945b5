"""Record rows of metrics: in metrics.jsonl, in TensorBoard and in the user's trackers.

Each checkpoint carries the rows so far, and the run's own file is a view.
"""

import contextlib
import importlib.util
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tpuloop.checkpoint.lease import Lease
from tpuloop.checkpoint.manifest import METRICS
from tpuloop.checkpoint.run_folder import RESTARTS
from tpuloop.checkpoint.storage import Disk, Storage
from tpuloop.config import targets
from tpuloop.config.schema import Log
from tpuloop.errors import ConfigError
from tpuloop.state import State

MAX_BYTES = 2**34
Encode = Callable[[int, Mapping[str, float]], bytes]


def build_trackers(config: Log) -> list[Any]:
    """Those of `log.to`. A bad one is refused here, before anything in run_dir changes."""
    if "tensorboard" in config.to and importlib.util.find_spec("tensorboard") is None:
        raise ConfigError("log.to: tensorboard is not installed: pip install tensorboard")
    trackers = []
    for number, node in enumerate(config.to):
        if node != "tensorboard":
            trackers.append(targets.build(node, f"log.to.{number}"))
            if not callable(getattr(trackers[-1], "log", None)):
                raise ConfigError(f"log.to.{number} has no log(step, values) method")
    return trackers


class Recorder:
    """Makes every record end at the step that this launch goes on from, and adds to them."""

    def __init__(self, config: Log, state: State, lease: Lease, trackers: list[Any]) -> None:
        storage, self._trackers = lease.folder.storage, trackers
        self.restarts = _note_restart(storage, state.step) if lease.number > 1 else []
        self._files = [_Growing(storage, METRICS, state.history, encode_row)]
        if "tensorboard" in config.to:
            from tpuloop.report import tensorboard

            since, history = 0, bytes(state.history)
            if storage.list(tensorboard.FOLDER) and state.step:  # it has the earlier steps' rows
                since = state.step
                history = b"".join(history.splitlines(keepends=True)[-2:])  # train, and eval
            start = bytearray(tensorboard.opening(since, decode_rows(history)))
            name = tensorboard.file_name(lease.number)
            self._files.append(_Growing(storage, name, start, tensorboard.row))
        self.tell_trackers("start", state.step)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        for file in self._files:
            file.append(step, values)
        self.tell_trackers("log", step, dict(values))

    def flush(self) -> None:
        for file in self._files:
            file.flush()

    def tell_trackers(self, method: str, *arguments: Any) -> None:
        for tracker in self._trackers:
            if hasattr(tracker, method):
                getattr(tracker, method)(*arguments)


class _Growing:
    """A file that only grows. A bucket cannot append, so there it is sent whole at `flush`."""

    def __init__(self, storage: Storage, path: str, data: bytearray, encode: Encode) -> None:
        self._storage, self._path, self._data, self._encode = storage, path, data, encode
        storage.replace(path, bytes(data))

    def append(self, step: int, values: Mapping[str, float]) -> None:
        data = self._encode(step, values)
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
    reached = 0
    with contextlib.suppress(FileNotFoundError):
        whole_lines = storage.read(METRICS, MAX_BYTES).rpartition(b"\n")[0]
        if match := re.match(rb'{"step": (\d+)', whole_lines.rpartition(b"\n")[2]):
            reached = int(match[1])
    restarts = [*read_restarts(storage), {"step": step, "redone": max(0, reached - step)}]
    storage.replace(RESTARTS, json.dumps(restarts).encode())
    return restarts
