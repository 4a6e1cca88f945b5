"""What each resume has found. After a kill, the steps that it does again are compared with the rows
that the last launch logged for them.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import pydantic

from tpuloop.checkpoint.manifest import METRICS
from tpuloop.checkpoint.run_folder import RESTARTS, Lease
from tpuloop.checkpoint.storage import Storage, StorageError
from tpuloop.errors import some
from tpuloop.process import say, warn
from tpuloop.report.metrics import MAX_BYTES, encode_row, split_at, whole_rows
from tpuloop.state import State

NOT_COMPARED = "not compared"
_CAUSES = (
    "Likely causes: state in a global, a closure, a dataset or a file; randomness that no seed "
    "reaches, such as another thread's; code that was edited; or kernels that are not "
    "deterministic. The run goes on."
)


class Restart(pydantic.BaseModel):
    """A launch that did not begin the run."""

    step: int  # that it went on from
    redone: int  # steps that the last launch had logged since
    changed: list[str] = []  # since the checkpoint, of the facts that bear on results
    next_batch: str = NOT_COMPARED
    redone_steps: str = NOT_COMPARED
    differences: list[str] = []  # what the comparisons have found


class Resume(NamedTuple):
    changed: list[str]
    same_evals: bool


def read_restarts(storage: Storage) -> list[Restart]:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return pydantic.TypeAdapter(list[Restart]).validate_json(storage.read(RESTARTS, MAX_BYTES))
    return []


class ResumeCheck:
    """For rank 0. Make it before metrics.jsonl is cut back to the checkpoint's rows."""

    def __init__(self, state: State, lease: Lease, resume: Resume | None) -> None:
        self._state, self._lease = state, lease
        self.restarts: list[Restart] = []
        self._logged: dict[tuple[int, str], Any] = {}  # by step and name, until they are compared
        self._compared = 0  # the latest step that was
        self._varying: dict[str, None] = {}
        self._can_record = True
        self._own = Restart(step=state.step, redone=0, changed=resume.changed if resume else [])
        if lease.number == 1 and resume is None:
            return
        rows = []
        with contextlib.suppress(FileNotFoundError, StorageError):  # the write below will warn
            self.restarts = read_restarts(lease.folder.storage)
            data = lease.folder.storage.read(METRICS, MAX_BYTES)
            rows = list(whole_rows(split_at(data, state.step)[1]))
        # The last launch wrote those rows, so it counts if that one had changed something, too.
        last = [each for each in self.restarts[-1:] if each.step >= state.step]
        if resume and not resume.changed and not any(each.changed for each in last):
            for row in rows:
                kept = (
                    k for k in row if k.startswith("train/") or (resume.same_evals and k != "step")
                )
                self._logged |= {(row["step"], name): row[name] for name in kept}
        self._own.redone = rows[-1]["step"] - state.step if rows else 0
        self._last_step = state.step + self._own.redone
        for found in (text for each in last for text in each.differences):
            self._remember(found)
        for change in self._own.changed:
            state.differences.append(f"at step {state.step}, {change}")
        self.restarts.append(self._own)
        self._record()

    def first_batch(self, is_same: bool) -> None:
        self._own.next_batch = "the same" if is_same else "differs"
        if not is_same:
            step = self._state.step + 1
            self._remember(f"the data differed at step {step}")
            warn(
                f"the data differs from the last launch's: step {step} gets another batch than it "
                "did there. Its files, its code or its libraries have changed, or it keeps state "
                "that is not tracked, such as a counter or samples that are changed in place. The "
                "run goes on with the data as it is now."
            )
        self._record()

    def row(self, step: int, values: Mapping[str, Any]) -> None:
        """A row that is being logged."""
        if not self._logged:
            return
        for name, now in json.loads(encode_row(step, values)).items():
            if (step, name) not in self._logged:
                continue
            then = self._logged.pop((step, name))
            if then != now and _follows_from_training(name):
                return self._differs(step, f"{name} is {now}, and was {then}")
            if then != now:
                self._varying[name] = None
            self._compared = step
        if not self._logged or step > self._last_step:
            self.close()

    def close(self) -> None:
        self._logged = {}
        if self._compared:
            first, last, self._compared = self._own.step + 1, self._compared, 0
            steps = f"Steps {first} to {last} repeat" if last > first else f"Step {last} repeats"
            but = (
                f", but for {some(self._varying)}, which may follow the clock"
                if self._varying
                else ""
            )
            say(f"{steps} the last launch's logged values bit for bit{but}.")
            self._own.redone_steps = f"bit for bit, up to step {last}"
            self._record()

    def _differs(self, step: int, how: str) -> None:
        self._logged, self._compared = {}, 0
        self._own.redone_steps = f"differ at step {step}"
        self._remember(f"step {step} differed when it was done again")
        warn(f"step {step} does not repeat the last launch's: {how}. {_CAUSES}")
        self._record()

    def _remember(self, difference: str) -> None:
        self._own.differences.append(difference)
        if difference not in self._state.differences:
            self._state.differences.append(difference)

    def _record(self) -> None:
        try:
            if self._can_record and self._lease.is_visible():  # or the run folder was deleted
                data = json.dumps([each.model_dump() for each in self.restarts])
                self._lease.folder.storage.replace(RESTARTS, data.encode())
        except StorageError as error:
            self._can_record = False
            warn(f"this restart is not recorded, but the run goes on: {error}")


def _follows_from_training(name: str) -> bool:
    """Any value that the user's code reports may be a time, but a loss is not."""
    last = name.rpartition("/")[2]
    return last in ("loss", "default_loss", "lr") or last.startswith("grad_norm")
