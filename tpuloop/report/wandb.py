"""Weights & Biases as a tracker: one run for each run folder, with each step's points once."""

import json
import os
import struct
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tpuloop import redact
from tpuloop.checkpoint.run_folder import PRIVATE
from tpuloop.checkpoint.storage import Disk, Storage

_ID = f"{PRIVATE}/wandb-id"
_BLOCK, _HEAD = 2**15, 7  # bytes, in the LevelDB log that an offline run is
_ENDS_RECORD = 1, 4  # the kinds of chunk that are a whole record, and its last part


class Wandb:
    """`history` has the rows so far, from which points that a kill has lost are sent again."""

    def __init__(
        self, storage: Storage, config: dict[str, Any], history: list[dict[str, Any]]
    ) -> None:
        self._storage, self._config, self._history = storage, config, history
        self._run: Any = None
        self._next_step = 0

    def start(self, _step: int) -> None:
        arguments = sys.argv  # W&B records them, and has no setting for that
        sys.argv = [*arguments[:1], *redact.command_line(arguments[1:])]
        try:
            self._start()
        finally:
            sys.argv = arguments

    def _start(self) -> None:
        storage, environment = self._storage, os.environ
        try:
            run_id = storage.read(_ID, 1024).decode()
        except FileNotFoundError:
            run_id = environment.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
            storage.replace(_ID, run_id.encode())
        is_offline = wandb.setup().settings.mode in ("offline", "dryrun")
        self._run = run = wandb.init(
            id=run_id,
            resume=None if is_offline else "allow",  # offline, `wandb sync` joins the parts by id
            name=environment.get("WANDB_NAME") or storage.root.rstrip("/").rpartition("/")[2],
            dir=environment.get("WANDB_DIR")
            or (storage.path if isinstance(storage, Disk) else None),
            settings=wandb.Settings(console="off"),  # it would replace the output streams
        )
        run.config.update(self._config, allow_val_change=True)
        self._next_step = run.step
        if run.offline:
            parts = Path(run.dir).parents[1].glob(f"offline-run-*/run-{run_id}.wandb")
            steps = (step for part in parts for step in logged_steps(part))
            self._next_step = 1 + max(steps, default=0)
        for row in self._history:
            self.log(row.pop("step"), row)
        self._history = []

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """W&B cannot take points back, so steps that are done again are left as it has them."""
        if self._run is not None and step >= self._next_step:
            self._run.log(dict(values), step=step)

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()


def logged_steps(file: Path) -> Iterator[int]:
    """Those in an offline run's file. The client has no reader, and a kill loses its last few."""
    for record in records(file):
        if record.HasField("history"):
            items = {"".join(i.nested_key) or i.key: i.value_json for i in record.history.item}
            yield json.loads(items["_step"]) if "_step" in items else record.history.step.num


def records(file: Path) -> Iterator[Any]:
    data, place, parts = file.read_bytes(), _HEAD, b""
    while place + _HEAD <= len(data):
        size, kind = struct.unpack_from("<HB", data, place + 4)
        end = place + _HEAD + size
        if end > len(data):
            return
        parts += data[place + _HEAD : end]
        if kind in _ENDS_RECORD:
            yield Record.FromString(parts)
            parts = b""
        padding = -end % _BLOCK
        place = end + padding * (padding < _HEAD)
