"""Decide, call by call, whether to trace work on XLA or to replay its graph.

A graph is replayed only while all that its trace read is unchanged. What no guard can see, such as
a file, is left to later traces, which must confirm the replays since the last one.

A traced call runs the same operations as a replayed one. So which calls were traced makes no
difference to a single bit, and a resume stays exact.

Work that is not captured runs as another executable, so a pod's hosts make each choice together.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch_xla
from torch import Tensor

from tpuloop.backends.xla import private
from tpuloop.backends.xla.replay.graph import Graph, NotReplayable, Trace, Work, trace_plainly
from tpuloop.backends.xla.replay.reads import Inputs, SideEffects
from tpuloop.distributed.group import Group
from tpuloop.errors import Error

WARM_UP = 3  # steps whose traces must agree before a graph is trusted
FIRST_GAP, LONGEST_GAP = 32, 4096  # steps between later traces; each gap is four times the last
MOST_GRAPHS = 32
# After so many changes, each within STABLE_STEPS steps, capturing does not pay.
STABLE_STEPS, MOST_CHANGES = (
    8,
    3,
)
_CHANGING = "its Python numbers or its operations change from step to step"


@dataclasses.dataclass
class _Entry:
    """One kind of work."""

    read: Inputs  # what its Python has read
    graph: Graph | None = None
    may_be_stale: bool = False  # Python has run since `read` was last compared
    follows_loop: bool = False  # `read` has something that the loop changes, such as the rate
    checked_step: int = 0
    checks: int = 0
    check_next: bool = False
    step: int = 0  # the latest that did this work
    unconfirmed: tuple[Work, int] | None = None  # the latest replay since a check, and its step
    stable_steps: int = STABLE_STEPS  # since the last change
    changes: int = 0  # in quick succession

    def covers(self, step: int) -> bool:
        if self.checks < WARM_UP or self.check_next:
            return False
        gap = min(FIRST_GAP * 4 ** (self.checks - WARM_UP), LONGEST_GAP)
        return step < self.checked_step + gap

    @property
    def changes_every_step(self) -> bool:
        return self.changes >= MOST_CHANGES and self.stable_steps < STABLE_STEPS


class GraphCache:
    def __init__(
        self,
        device: torch.device,
        hosts: Group,
        effects: SideEffects,
        say_traced: Callable[[str], None],
    ) -> None:
        self._device, self._effects, self._say_traced = device, effects, say_traced
        self._hosts = hosts
        self._known: dict[Hashable, _Entry] = {}
        self.refused = False  # for the rest of the launch
        self.one_off = False  # for the work to set while it is traced: its graph will not recur

    def run(self, work: Work, step: int, check: bool) -> tuple[list[Tensor], Any]:
        """Do the work. `check` asks for a fresh trace, whether or not one is due."""
        if self.refused:
            return trace_plainly(work, self._device)
        known = self._known.get(work.key) or _Entry(Inputs([], [], self._effects.reads.new_guard))
        known.stable_steps += step > known.step
        known.step = step
        if known.may_be_stale or known.follows_loop:
            now = known.read.now(work.state)
            if changed := now.change_since(known.read):
                self._drop_graph(known, changed)
            known.read = now
        known.may_be_stale = False

        whole = work._replace(state=work.state + known.read.outside)
        check = check or not (known.graph and known.covers(step))
        must_trace, changes_every_step = self._hosts.all_max(
            [check, check and known.changes_every_step]
        )
        if known.graph and not must_trace:
            known.unconfirmed = whole, step
            return known.graph.replay(whole, self._device), known.graph.notes
        self.mark_stale()
        if changes_every_step:
            if not known.changes_every_step:
                self._say_traced(f"on another rank {_CHANGING}")
            return trace_plainly(whole, self._device)
        return self._trace(known, work, whole)

    def outside(self) -> list[Tensor]:
        """The graphs' inputs that are not in State."""
        return [tensor for known in self._known.values() for tensor in known.read.outside]

    def mark_stale(self) -> None:
        for known in self._known.values():
            known.may_be_stale = True

    def check_all_next(self) -> None:
        for known in self._known.values():
            known.check_next = True

    def confirm(self) -> None:
        """Raise unless every replay so far did what a fresh trace does."""
        for known in self._known.values():
            self._confirm(known)

    def _trace(self, known: _Entry, work: Work, whole: Work) -> tuple[list[Tensor], Any]:
        """`whole` is `work` with the tensors outside State that it is known to use."""
        self.one_off = False
        trace = Trace(whole, self._device, self._effects.watching())
        changed = self._effects.reads.changed_by_step()
        read = self._effects.reads.inputs(work.state)
        found = read.outside
        # Tensors that are met for the first time are constants in this graph, and inputs next time.
        met_more = not changed and list(map(id, found)) != list(map(id, known.read.outside))
        graph = why = None
        can_run = False  # as the executable that later steps will use, which saves a compile
        if met_more and not self.one_off:
            with contextlib.suppress(NotReplayable):  # it may change them, which an input allows
                can_run = bool(self._capture(trace))
        try:
            graph = None if self.one_off or met_more else self._capture(trace)
            if work.key not in self._known and len(self._known) == MOST_GRAPHS:
                raise NotReplayable(
                    f"it has met more than {MOST_GRAPHS} kinds of batch (shapes, or values that "
                    "are not tensors)"
                )
            if graph and known.graph and graph != known.graph:
                raise NotReplayable(_CHANGING)
        except NotReplayable as error:
            graph, why = None, str(error)
            if known.unconfirmed:
                raise _mismatch(known, why) from None
        if why := self._hosts.first_reason(why):
            torch_xla.sync()
            self._give_up(why)
            return trace.results, trace.notes

        has_no_graph, cannot_run = self._hosts.all_max([graph is None, not can_run])
        if has_no_graph:
            torch_xla.sync() if cannot_run else trace.run()
            self._confirm(known)
            known.graph, known.checks = None, 0
        else:
            trace.run()
            known.graph, known.checks = graph, known.checks + (known.step > known.checked_step)
            known.checked_step, known.unconfirmed, known.check_next = known.step, None, False
        if changed:
            self._drop_graph(known, changed)
        known.read = read.settled()
        known.follows_loop = known.read.reaches(self._effects.changed_by_loop())
        self._known[work.key] = known
        return trace.results, trace.notes

    def _capture(self, trace: Trace) -> Graph:
        if self._effects.obstacles:
            raise NotReplayable(self._effects.obstacles[0])
        with private.our_own_reads():
            return trace.capture()

    def _drop_graph(self, known: _Entry, changed: str) -> None:
        self._confirm(known)
        known.changes = known.changes + 1 if known.stable_steps < STABLE_STEPS else 0
        known.graph, known.checks, known.checked_step, known.stable_steps = None, 0, 0, 0
        if known.changes_every_step:
            self._say_traced(
                f"{_CHANGING}, with {changed}. Replay goes on once that settles. A value that "
                "must change is replayed if it is a tensor on the device"
            )

    def _give_up(self, why: str) -> None:
        self.confirm()
        self.refused = True
        self._known.clear()
        self._say_traced(why)

    def _confirm(self, known: _Entry) -> None:
        """Trace the latest replay's work again, on the Python values of that time, and undo it."""
        if known.unconfirmed is None:
            return
        work, step = known.unconfirmed
        torch_xla.sync()  # or what a failed eval has left would look like the step's doing
        with known.read.restored():
            given = work.state[: len(work.state) - len(known.read.outside)]
            # A change that cannot be taken back, such as a tensor's new shape, is no fault.
            if not known.read.now(given).change_since(known.read):
                trace = Trace(work, self._device, self._effects.watching(), dry_run=True)
                try:
                    if self._capture(trace) != known.graph:
                        raise NotReplayable(_CHANGING)
                except NotReplayable as why:
                    raise _mismatch(known, str(why)) from None
                finally:
                    trace.undo()
                    self._effects.reads.undo()
        known.checked_step, known.unconfirmed = step, None


def _mismatch(known: _Entry, why: str) -> Error:
    assert known.unconfirmed is not None
    return Error(
        f"train.compile: the step is no longer the one that was being replayed: {why}. Steps "
        f"{known.checked_step + 1} to {known.unconfirmed[1]} are in doubt, and no checkpoint holds "
        "them. The step depends on something that replay cannot compare, such as a file, a "
        "DataFrame, or a global container that the step itself changes. Keep that on the engine "
        "as numbers, arrays or tensors, or set train.compile=false, and launch again."
    )
