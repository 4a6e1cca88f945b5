"""Record rows of metrics: in metrics.jsonl, speed.jsonl, TensorBoard and the trackers.

Each checkpoint carries the rows so far, and the run's own file is a view. So a failed write
costs only a warning.
"""

import contextlib
import copy
import importlib.util
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tpuloop.checkpoint.manifest import METRICS, jsonable
from tpuloop.checkpoint.run_folder import SPEED, Lease
from tpuloop.checkpoint.storage import Disk, Storage, StorageError
from tpuloop.config import targets
from tpuloop.config.schema import TRACKERS, Config, Log, settings
from tpuloop.errors import ConfigError, brief
from tpuloop.process import warn
from tpuloop.state import State

MAX_BYTES = 2**34
_SMALL, _GROWTH = 2**18, 1.1  # a larger file goes to a bucket only once it has grown so much
_MISTAKES = type(None), TypeError, ValueError, NameError, AttributeError, ImportError, SyntaxError
Encode = Callable[[int, Mapping[str, Any]], bytes]


def build_trackers(config: Log) -> list[Any]:
    """Those of `log.to`. A bad one is refused here, before anything in run_dir changes."""
    for name in TRACKERS:
        if name in config.to and importlib.util.find_spec(name) is None:
            raise ConfigError(f"log.to: {name} is not installed: pip install {name}")
    trackers = []
    for number, node in enumerate(config.to):
        if node in TRACKERS:
            continue
        try:
            tracker = targets.build(node, f"log.to.{number}")
        except ConfigError as error:
            if isinstance(error.__cause__, _MISTAKES):
                raise
            warn(f"{error}. This launch goes on without that tracker.")  # its server may be down
            continue
        if not callable(getattr(tracker, "log", None)):
            raise ConfigError(f"log.to.{number} has no log(step, values) method")
        trackers.append(tracker)
    return trackers


class Recorder:
    """Makes every record end at the step that this launch goes on from, and adds to them."""

    def __init__(self, config: Config, state: State, lease: Lease, trackers: list[Any]) -> None:
        storage = lease.folder.storage
        self._metrics = _Growing(storage, METRICS, state.history, encode_row)
        speed = read_speed(storage, state.step)
        self._speed = _Growing(storage, SPEED, bytearray(speed), encode_row)
        self._events: _Growing | None = None
        self._trackers, self._wandb = trackers, list[Any]()
        self._failed: set[tuple[int, str]] = set()  # trackers' methods
        if "tensorboard" in config.log.to:
            from tpuloop.report import tensorboard

            since, history = 0, bytes(state.history)
            with contextlib.suppress(StorageError):  # the write below will warn
                if state.step and storage.list(tensorboard.FOLDER):  # it has the earlier rows
                    since = state.step
                    history = b"".join(history.splitlines(keepends=True)[-2:])  # train, and eval
            rows = sorted([*decode_rows(history), *whole_rows(speed)], key=lambda row: row["step"])
            start = bytearray(tensorboard.opening(since, rows))
            name = tensorboard.file_name(lease.number)
            self._events = _Growing(storage, name, start, tensorboard.row)
        if "wandb" in config.log.to:
            from tpuloop.report.wandb import Wandb

            rows = [*decode_rows(bytes(state.history)), *whole_rows(speed)]
            rows.sort(key=lambda row: row["step"])
            self._wandb = [Wandb(storage, jsonable(settings(config)), rows, state)]
            self._trackers += self._wandb

    def record(self, step: int, values: Mapping[str, Any], speed: Mapping[str, float]) -> None:
        self._metrics.append(step, values)
        if speed:
            self._speed.append(step, speed)
        if self._events:
            self._events.append(step, {**values, **speed})
        self.tell_trackers("log", step, {**values, **speed})

    def tell_trackers(self, method: str, *arguments: Any) -> None:
        """On the loop's own thread, since many keep their run, or a connection, for each thread."""
        for tracker in self._trackers:
            try:
                if hasattr(tracker, method):
                    getattr(tracker, method)(*map(copy.copy, arguments))  # which it may change
            except Exception as error:
                if (id(tracker), method) not in self._failed:
                    self._failed.add((id(tracker), method))
                    warn(
                        f"the tracker's {type(tracker).__name__}.{method}() raised "
                        f"{brief(error)}. The run goes on, and metrics.jsonl has every row. Later "
                        "failures of this call are not shown."
                    )

    def close(self, outcome: str) -> None:
        """`outcome` is "ended", "preempted" or "failed"."""
        for tracker in self._wandb:
            tracker.outcome = outcome
        self.tell_trackers("close")

    def flush(self, last: bool = False) -> None:
        for file in filter(None, (self._metrics, self._speed, self._events)):
            file.flush(last)


class _Growing:
    """A file that only grows. A bucket cannot append, so there it is sent whole at `flush`.

    So is a file that has missed a row. A flush follows a commit, so it cannot bring back a run
    folder that was deleted.
    """

    def __init__(self, storage: Storage, path: str, data: bytearray, encode: Encode) -> None:
        self._storage, self._path, self._data, self._encode = storage, path, data, encode
        self._behind = self._warned = False
        self._sent = 0  # bytes
        self._lock = threading.Lock()  # the checkpoint's writer flushes while the loop appends
        self._write_whole()

    def append(self, step: int, values: Mapping[str, Any]) -> None:
        data = self._encode(step, values)
        if not isinstance(self._storage, Disk):
            self._data += data
            return
        with self._lock:
            self._data += data
            if not self._behind:
                try:
                    self._storage.append(self._path, data)
                except StorageError as error:
                    self._fall_behind(error)

    def flush(self, last: bool) -> None:
        with self._lock:
            size = len(self._data)
            is_due = last or size < _SMALL or size > _GROWTH * self._sent
            has_news = size > self._sent and not self._storage.local
            if (self._behind and not last) or (has_news and is_due):
                self._write_whole()

    def _write_whole(self) -> None:
        try:
            data = bytes(self._data)
            self._storage.replace(self._path, data)
            self._behind, self._sent = False, len(data)
        except StorageError as error:
            self._fall_behind(error)

    def _fall_behind(self, error: StorageError) -> None:
        self._behind = True
        if not self._warned:
            self._warned = True
            warn(f"the run goes on, and tries {self._path} again at each checkpoint: {error}")


def encode_row(step: int, values: Mapping[str, Any]) -> bytes:
    """Strict JSON has no NaN or infinity, so those are null."""
    finite = {
        k: v if isinstance(v, str | list) or math.isfinite(v) else None for k, v in values.items()
    }
    return json.dumps({"step": step, **finite}).encode() + b"\n"


def decode_rows(data: bytes) -> Iterator[dict[str, Any]]:
    """Every whole line: a live run may be half way through its last."""
    return (json.loads(line) for line in data.split(b"\n")[:-1])


def read_speed(storage: Storage, last_step: float = math.inf) -> bytes:
    """speed.jsonl up to a step."""
    with contextlib.suppress(FileNotFoundError, StorageError):
        return split_at(storage.read(SPEED, MAX_BYTES), last_step)[0]
    return b""


def split_at(data: bytes, step: float) -> tuple[bytes, bytes]:
    """The rows up to a step, and the rest. Only those are decoded, so a long run starts quickly."""
    end = data.rfind(b"\n") + 1
    while end:
        start = data.rfind(b"\n", 0, end - 1) + 1
        if any(row["step"] <= step for row in whole_rows(data[start:end])):
            break
        end = start
    return data[:end], data[end:]


def whole_rows(data: bytes) -> Iterator[dict[str, Any]]:
    """Those that are whole. No checkpoint could mend the others, and no run needs them."""
    for line in data.splitlines():
        with contextlib.suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                yield row
