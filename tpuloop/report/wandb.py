"""Weights & Biases as a tracker: one run for each run folder, with each step's points once."""

import os
import sys
import uuid
from collections.abc import Mapping
from typing import Any

import wandb

from tpuloop import redact
from tpuloop.checkpoint.run_folder import PRIVATE
from tpuloop.checkpoint.storage import Disk, Storage

_ID = f"{PRIVATE}/wandb-id"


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
            resume=None if is_offline else "allow",
            name=environment.get("WANDB_NAME") or storage.root.rstrip("/").rpartition("/")[2],
            dir=environment.get("WANDB_DIR")
            or (storage.path if isinstance(storage, Disk) else None),
            settings=wandb.Settings(console="off"),  # it would replace the output streams
        )
        run.config.update(self._config, allow_val_change=True)
        self._next_step = run.step  # 0 offline, so that the newest folder has the whole run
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
