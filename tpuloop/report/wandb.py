"""Weights & Biases as a tracker: one run for each run folder, with each step's points once."""

import os
import sys
import uuid
from collections.abc import Mapping
from typing import Any

import wandb

from tpuloop import redact
from tpuloop.checkpoint.run_folder import WANDB_ID
from tpuloop.checkpoint.storage import Disk, Storage
from tpuloop.state import State


class Wandb:
    """`history` has the rows so far, from which points that a kill has lost are sent again."""

    def __init__(
        self, storage: Storage, config: dict[str, Any], history: list[dict[str, Any]], state: State
    ) -> None:
        self._storage, self._config, self._history = storage, config, history
        self._run: Any = None
        self._state, self.outcome = state, "ended"
        self._next_step = 0  # the first that W&B does not have
        self._step, self._held = 0, dict[str, Any]()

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
            run_id = storage.read(WANDB_ID, 1024).decode()
        except FileNotFoundError:
            run_id = environment.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
            storage.replace(WANDB_ID, run_id.encode())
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
        """W&B takes each step once. So one is held back until its eval can no longer follow."""
        if step != self._step:
            self._send()
        self._step = step
        self._held.update(values)

    def _send(self) -> None:
        held, self._held = self._held, {}
        if self._run is not None and held and self._step >= self._next_step:
            self._run.log(held, step=self._step, commit=True)

    def close(self) -> None:
        if self._run is None:
            return
        if self._state.finished and self._step < self._next_step:  # scored by a later launch
            self._run.summary.update(self._held)
        if not self._state.progress.eval_pending:  # or the next launch sends it, with its eval
            self._send()
        if self.outcome == "preempted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(self.outcome != "ended"))
