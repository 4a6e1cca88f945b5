"""Trace a function of some tensors once, and then run its graph on its own results."""

from collections.abc import Callable

import torch
import torch_xla
from torch import Tensor

from tpuloop.backends.xla import private
from tpuloop.process import warn_once


class Repeated:
    """`step` returns the next values of computed tensors. All else that it uses must stay."""

    def __init__(self, step: Callable[[list[Tensor]], list[Tensor]]) -> None:
        self._step = step
        self._name: bytes | None = None  # of the graph, once it can be run again
        self._arguments: list[Tensor] = []
        self._slots: dict[int, int] = {}  # the place in the state of the arguments that are in it
        self._seeds: list[int] = []

    def __call__(self, state: list[Tensor]) -> list[Tensor]:
        if self._name is None:
            return self._trace(state)
        for number, slot in self._slots.items():
            self._arguments[number] = state[slot]
        return self._run(self._name)

    def _trace(self, state: list[Tensor]) -> list[Tensor]:
        places = {buffer: slot for slot, buffer in enumerate(private.buffers(state))}
        shardings, before = list(map(private.sharding_of, state)), private.read_counts()
        results = self._step(state)
        after = private.read_counts()
        if missing := private.lacking(private.FOR_REPLAY):
            warn_once(f"this torch_xla lacks {missing}, so each token is traced")
        if missing or after.reads > before.reads or after.fallbacks_since(before):
            torch_xla.sync()  # a value that Python has seen would stay in the graph
            return results

        # A graph puts out only what it computes.
        results = [each if private.is_pending(each) else each.maximum(each) for each in results]
        inputs = private.graph_inputs(results)
        self._arguments = [value for _, value in inputs]
        self._slots = {
            n: places[buffer] for n, (buffer, _) in enumerate(inputs) if buffer in places
        }
        self._seeds = [number for number, (buffer, _) in enumerate(inputs) if buffer is None]
        large = [self._arguments[n] for n in self._slots if self._arguments[n].dim() > 2]
        name = private.graph_hash(results, donated=large, compile_it=True)
        computed = self._run(name)
        private.overwrite(results, computed)  # or the next sync would compute them again
        # XLA shards results as it sees fit, and a graph takes only inputs that are sharded alike.
        if len(places) == len(state) and list(map(private.sharding_of, computed)) == shardings:
            self._name = name
        return computed

    def _run(self, name: bytes) -> list[Tensor]:
        for number in self._seeds:  # from the host's generator, which the loop seeds as well
            seed, device = torch.randint(2**62, (), device="cpu"), self._arguments[number].device
            (self._arguments[number],) = private.on_device([seed], device)
        return private.run_graph(name, self._arguments)
