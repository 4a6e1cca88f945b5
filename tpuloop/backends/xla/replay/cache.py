"""Decide, call by call, whether to trace work on XLA or to replay its graph.

A traced call runs through the same executable as a replayed one. So which calls were traced makes
no difference to a single bit, and a resume stays exact.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch_xla
from torch import Tensor

from tpuloop.backends.xla import counters
from tpuloop.backends.xla.replay.graph import Graph, NotReplayable, Trace, Work
from tpuloop.errors import Error

WARM_UP = 3  # steps whose traces must agree before a graph is trusted
FIRST_GAP, LONGEST_GAP = 32, 4096  # steps between later traces; each gap is four times the last
MOST_GRAPHS = 32


@dataclasses.dataclass
class _Known:
    graph: Graph
    checked_step: int
    checks: int = 1

    def covers(self, step: int) -> bool:
        if self.checks < WARM_UP:
            return False
        gap = min(FIRST_GAP * 4 ** (self.checks - WARM_UP), LONGEST_GAP)
        return step < self.checked_step + gap


class GraphCache:
    def __init__(self, device: torch.device, on_refusal: Callable[[str], None]) -> None:
        self._device, self._on_refusal = device, on_refusal
        self._known: dict[Hashable, _Known] = {}
        self._refused = False
        # For the work to fill in while it is traced:
        self.objections: list[str] = []  # what a replay would get wrong
        self.one_off = False  # this graph will not be needed again

    def run(self, work: Work, step: int, check: bool) -> tuple[list[Tensor], Any]:
        """Do the work. `check` asks for a fresh trace, whether or not one is due."""
        known = self._known.get(work.key)
        if known and known.covers(step) and not check:
            return known.graph.replay(work, self._device), known.graph.notes

        self.objections.clear()
        self.one_off = False
        before = counters.read()
        trace = Trace(work, self._device)
        if not self._refused and not self.one_off:
            try:
                self._check_behaviour(before)
                with counters.our_own_reads():
                    self._compare(trace.capture(), work.key, step)
                return trace.run(), trace.notes
            except NotReplayable as why:
                if known and known.checks >= WARM_UP:
                    raise Error(
                        f"train.compile: the step is no longer the one that was being replayed: "
                        f"{why}. Steps {known.checked_step + 1} to {step - 1} are in doubt. Go "
                        f"back to a checkpoint at or before step {known.checked_step} with "
                        "`tpuloop rewind`, and set train.compile=false or mend the step."
                    ) from None
                self._refused = True
                self._known.clear()
                self._on_refusal(str(why))
        torch_xla.sync()
        return trace.results, trace.notes

    def _check_behaviour(self, before: counters.Counts) -> None:
        now = counters.read()
        if fallbacks := now.fallbacks_since(before):
            raise NotReplayable(f"it runs {fallbacks[0]} on the host")
        if now.reads > before.reads:
            raise NotReplayable("it reads a value back from the device")
        if now.syncs > before.syncs:
            raise NotReplayable("it cuts the graph")
        if self.objections:
            raise NotReplayable(self.objections[0])

    def _compare(self, graph: Graph, key: Hashable, step: int) -> None:
        known = self._known.get(key)
        if known is None and len(self._known) == MOST_GRAPHS:
            raise NotReplayable(
                f"it has met more than {MOST_GRAPHS} kinds of batch (shapes, or values that are "
                "not tensors)"
            )
        if known is None:
            self._known[key] = _Known(graph, step)
        elif graph != known.graph:
            raise NotReplayable("its Python numbers or its operations change from step to step")
        elif step > known.checked_step:
            known.checked_step, known.checks = step, known.checks + 1
