"""Watch a traced step for Python that a replay of its graph would leave out."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends.xla import counters
from tpuloop.backends.xla.replay.reads import Reads
from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.snapshot import arguments_of, state_of
from tpuloop.data.seeding import host_states
from tpuloop.schedule import schedulers_in
from tpuloop.state import State


class SideEffects:
    """`seed` seeds a micro-batch."""

    def __init__(self, engine: Any, state: State, seed: Callable[[int], None]) -> None:
        self._state, self._seed = state, seed
        self._generators: bytes | None = None  # as they were last seeded, while watching
        self.objections: list[str] = []  # what a replay of the latest trace would get wrong
        self.reads = Reads(engine, state, self.objections)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        objections = self.objections
        objections.clear()
        before, self._generators = self._host_state(), host_states()
        counts = counters.read()
        with self.reads.watching():
            yield
        self._check_counters(counts)
        self._check_generators()
        self._generators = None
        for name, values in self._host_state().items():
            if values != before[name]:
                objections.append(f"it changes Python values in {name}")

    def seed(self, taken: int) -> None:
        if self._generators is None:
            self._seed(taken)
            return
        self._check_generators()
        self._seed(taken)
        self._generators = host_states()

    def changed_by_loop(self) -> list[Any]:
        """The dicts and lists that change between steps even if no user code runs."""
        state = self._state
        found: list[Any] = [vars(state.cursor), vars(state.progress)]
        for scheduler in schedulers_in(state.scheduler):
            attributes = getattr(scheduler, "__dict__", {})
            found += [attributes, *(each for each in attributes.values() if type(each) is list)]
        for optimizer in state.optimizers.values():
            found += [*optimizer.param_groups, optimizer.state, *optimizer.state.values()]
        return found

    def _check_counters(self, before: counters.Counts) -> None:
        now = counters.read()
        if fallbacks := now.fallbacks_since(before):
            self.objections.insert(0, f"it runs {fallbacks[0]} on the host")
        elif now.reads > before.reads:
            self.objections.insert(0, "it reads a value back from the device")
        elif now.syncs > before.syncs:
            self.objections.insert(0, "it cuts the graph")

    def _check_generators(self) -> None:
        if host_states() != self._generators:
            self.objections.append("it draws random numbers on the host")

    def _host_state(self) -> dict[str, Any]:
        """All of the saved state that is not on the device, but for the optimizers' counters."""

        def content(_path: str, tensor: Tensor) -> str:
            return repr(tensor.tolist()) if tensor.is_cpu else ""

        return {
            name: encode(
                arguments_of(obj) if isinstance(obj, Optimizer) else state_of(obj),
                name,
                content,
            )
            for name, obj in self._state.entries().items()
        }
