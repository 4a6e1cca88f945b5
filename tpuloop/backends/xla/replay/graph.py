"""Capture what XLA has traced as a graph that can run again on other inputs."""

import dataclasses
import gc
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch_xla
from torch import Tensor

from tpuloop.backends.xla import private
from tpuloop.backends.xla.private import are_pending, fetch, is_sharded, overwrite, plain_copies
from tpuloop.checkpoint.slices import raw

_SMALL = 2**16  # a constant with up to this many values is copied, and compared by value
_SEED_TIMES, _SEED_PLUS = 214013, 2531011  # how XLA moves its seed on after each use
_MOST_SEEDS, _MOST_DRAWS = 8, 10_000


class Work(NamedTuple):
    """Something to trace. It may change `state` in place, and `inputs` differ from call to call."""

    key: Hashable  # equal keys promise equal graphs
    # From the inputs, and whether this is only a dry_run, to results and notes:
    trace: Callable[[list[Tensor], bool], tuple[list[Tensor], Any]]
    state: list[Tensor]
    inputs: list[Tensor]  # those on the host are sent
    seed: Callable[[int], int]  # the nth seed that `trace` gives the device


class NotReplayable(Exception):
    """What the work does that a graph cannot repeat."""


class _Seed(NamedTuple):
    """A graph input that follows from one of the work's seeds."""

    number: int
    times: int
    plus: int

    def value(self, work: Work) -> int:
        return (self.times * work.seed(self.number) + self.plus + 2**63) % 2**64 - 2**63


@dataclasses.dataclass
class Graph:
    """Two graphs are equal if replaying either would do the same."""

    name: bytes
    slots: list[int]  # where each input is in: state, inputs, seeds, constants
    seeds: list[_Seed]
    changed: list[int]  # the state that the first outputs replace
    notes: Any
    constant_values: list[object]
    constants: list[Tensor] = dataclasses.field(compare=False)

    def replay(self, work: Work, device: torch.device) -> list[Tensor]:
        seeds = [torch.from_numpy(np.array(seed.value(work))) for seed in self.seeds]
        given = work.state + private.on_device(work.inputs + seeds, device) + self.constants
        outputs = private.run_graph(self.name, [given[slot] for slot in self.slots])
        overwrite([work.state[number] for number in self.changed], outputs)
        return outputs[len(self.changed) :]


def trace_plainly(work: Work, device: torch.device) -> tuple[list[Tensor], Any]:
    """Trace the work and run it, as XLA does by itself. Nothing waits for the device."""
    results, notes = work.trace(private.on_device(work.inputs, device), False)
    results = [result + 0 for result in results]  # as in a captured graph
    torch_xla.sync()
    return results, notes


class Trace:
    """One run of the work's Python. Nothing is computed until `run`, or until XLA's next sync.

    A `dry_run` is never computed, and ends with `undo`.
    """

    def __init__(
        self,
        work: Work,
        device: torch.device,
        watching: AbstractContextManager[None],
        dry_run: bool = False,
    ) -> None:
        self._work, self._device = work, device
        inputs = private.on_device(work.inputs, device)
        _forget_origins(work.state)
        _separate_scalars(work.state, device)
        buffers = private.buffers(work.state + inputs)
        self._ids = [private.tensor_id(tensor) for tensor in work.state]
        self._slots: dict[int | None, int] = {}
        for slot, buffer in enumerate(buffers):
            self._slots.setdefault(buffer, slot)  # a tied tensor is there twice
        self._before = [private.twin(tensor) for tensor in work.state] if dry_run else []
        self._aliases: list[Tensor] = []
        with watching:
            results, self.notes = work.trace(inputs, dry_run)
        self.results = [result + 0 for result in results]  # each needs an output of its own

    def capture(self) -> Graph:
        work, changed = self._work, self._changed()
        self._outputs = [work.state[number] for number in changed] + self.results
        self._aliases = _aliases_of(self._outputs)
        inputs = private.graph_inputs(self._outputs)
        self._arguments = [value for _, value in inputs]

        # Each input of the graph is one of the work's tensors, a seed, or a constant.
        slots = [self._slots.get(buffer) for buffer, _ in inputs]
        seeds = [n for n, (buffer, _) in enumerate(inputs) if buffer is None]
        constants = [n for n, slot in enumerate(slots) if slot is None and n not in seeds]
        replaced = {number for number in changed if not _may_be_shared(work.state[number])}
        self._donated = [inputs[n][1] for n, slot in enumerate(slots) if slot in replaced]
        for slot, number in enumerate(seeds + constants, len(work.state) + len(work.inputs)):
            slots[number] = slot

        name = private.graph_hash(self._outputs, self._donated, compile_it=False)
        seed_values = fetch([inputs[number][1] for number in seeds])
        values, tensors = _copy_constants([inputs[number] for number in constants], self._device)
        return Graph(
            name=name,
            slots=[slot for slot in slots if slot is not None],
            seeds=[_seed_of(int(value), work) for value in seed_values],
            changed=changed,
            notes=self.notes,
            constant_values=values,
            constants=tensors,
        )

    def run(self) -> None:
        """Compute the captured graph, with the executable that its replays will use."""
        name = private.graph_hash(self._outputs, self._donated, compile_it=True)
        self._overwrite(self._outputs, private.run_graph(name, self._arguments))

    def undo(self) -> None:
        """Give the state its values from before the trace."""
        changed = self._changed()
        state = self._work.state
        self._overwrite([state[n] for n in changed], [self._before[n] for n in changed])

    def _overwrite(self, tensors: list[Tensor], values: list[Tensor]) -> None:
        overwrite(tensors, values)
        for alias in self._aliases:  # or it would go on showing the old values
            torch._functionalize_sync(alias)

    def _changed(self) -> list[int]:
        state = self._work.state
        with torch.no_grad():
            for tensor in plain_copies(state):  # give each an operation, so that it is an output
                tensor.copy_(torch.maximum(tensor, tensor))
        pending = are_pending(state)
        return [n for n, id_ in enumerate(self._ids) if pending[n] and self._ids.index(id_) == n]


def _may_be_shared(tensor: Tensor) -> bool:
    """XLA keeps one buffer for all single numbers of equal value, Python's own among them."""
    return tensor.numel() == 1


def _forget_origins(state: list[Tensor]) -> None:
    """Make each like a replay's output, which has no note of its type.

    Reductions hash that note, so a graph's name would depend on where its inputs came from.
    """
    for tensor in state:
        if tensor.numel() > 1 and not tensor._is_view():
            twin = private.twin(tensor)
            if twin.dtype == tensor.dtype:  # a TPU stores some types as others
                overwrite([tensor], [twin])


def _separate_scalars(state: list[Tensor], device: torch.device) -> None:
    """Give each a buffer of its own, by which to tell it among the graph's inputs."""
    scalars = [t for t in state if _may_be_shared(t) and not t._is_view() and not is_sharded(t)]
    with private.our_own_reads():
        overwrite(scalars, private.on_device(fetch(scalars), device))


def _live_tensors() -> list[Tensor]:
    return [o for o in gc.get_objects() if issubclass(type(o), Tensor) and o.is_xla]


def _aliases_of(outputs: list[Tensor]) -> list[Tensor]:
    """Other names for the outputs, such as a kept state_dict(). Other pending work is refused."""
    ids = set(map(private.tensor_id, outputs))

    def pending() -> list[Tensor]:
        live = _live_tensors()
        return [t for t, waits in zip(live, are_pending(live), strict=True) if waits]

    found = pending()
    if any(private.tensor_id(tensor) not in ids for tensor in found):
        del found
        gc.collect()
        found = pending()
    for tensor in found:
        if private.tensor_id(tensor) not in ids:
            raise NotReplayable(
                f"it keeps or changes a tensor of the shape {list(tensor.shape)} other than by "
                "updating State in place"
            )
    return found


def _copy_constants(
    inputs: list[tuple[int | None, Tensor]], device: torch.device
) -> tuple[list[object], list[Tensor]]:
    """Constants are Python numbers, and tensors from outside State.

    Returns values by which to compare them with another trace's, and the tensors to replay with.
    """
    values: list[object] = [buffer for buffer, _ in inputs]
    tensors = [tensor for _, tensor in inputs]
    small = [n for n, t in enumerate(tensors) if t.numel() <= _SMALL and not is_sharded(t)]
    for number, copy in zip(small, fetch([tensors[n] for n in small]), strict=True):
        values[number], tensors[number] = bytes(raw(copy.contiguous())), copy
    if large := [number for number in range(len(tensors)) if number not in small]:
        # A change in place frees a buffer, so replay with the user's tensor, which moves on.
        shapes, ours = {tensors[number].shape for number in large}, set(map(id, tensors))
        live = [t for t in _live_tensors() if t.shape in shapes and id(t) not in ours]
        live = [t for t, waits in zip(live, are_pending(live), strict=True) if not waits]
        owners = dict(zip(private.buffers(live), live, strict=True))
        for number in large:
            if (owner := owners.get(inputs[number][0] or 0)) is not None:
                values[number], tensors[number] = id(owner), owner
    return values, private.on_device(tensors, device)


def _seed_of(value: int, work: Work) -> _Seed:
    """Recomputing activations goes back to a seed from the middle of the step."""
    times, plus = 1, 0
    for _ in range(_MOST_DRAWS):
        for number in range(_MOST_SEEDS):
            if (seed := _Seed(number, times, plus)).value(work) == value:
                return seed
        times, plus = times * _SEED_TIMES % 2**64, (plus * _SEED_TIMES + _SEED_PLUS) % 2**64
    raise NotReplayable("it sets XLA's seed itself")
