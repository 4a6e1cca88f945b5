"""Watch a traced step for Python that a replay of its graph would leave out."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.snapshot import arguments_of, state_of
from tpuloop.state import State

_CHANGING = ("step", "samples", "epoch", "metrics")


class SideEffects:
    """Adds to `objections` whatever it finds. `seed` seeds a micro-batch."""

    def __init__(self, state: State, seed: Callable[[int], None], objections: list[str]) -> None:
        self._state, self._seed, self._objections = state, seed, objections
        self._generators = b""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        state, objections = self._state, self._objections

        class Watched(State):
            def __getattribute__(self, name: str) -> Any:
                if name in _CHANGING:
                    objections.append(f"it reads state.{name}")
                return super().__getattribute__(name)

        before, self._generators = self._host_state(), _generators()
        state.__class__ = Watched
        try:
            yield
        finally:
            state.__class__ = State
        self._check_generators()
        for name, values in self._host_state().items():
            if values != before[name]:
                objections.append(f"it changes Python values in {name}")

    def seed(self, taken: int) -> None:
        self._check_generators()
        self._seed(taken)
        self._generators = _generators()

    def _check_generators(self) -> None:
        if _generators() != self._generators:
            self._objections.append("it draws random numbers on the host")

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


def _generators() -> bytes:
    states = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
    return pickle.dumps(states)
