"""Watch a traced step for Python that a replay of its graph would leave out."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.loop import capture
from tpuloop.loop.run import Run
from tpuloop.state import State

_CHANGING = ("step", "samples", "epoch", "metrics")


class Lookout:
    def __init__(self, run: Run, objections: list[str]) -> None:
        self._run, self._objections = run, objections
        self._generators = b""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        state, objections = self._run.state, self._objections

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
        self._run.seed_micro_batch(taken)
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
                capture.arguments(obj) if isinstance(obj, Optimizer) else state_of(obj),
                name,
                content,
            )
            for name, obj in self._run.state._objects().items()
        }


def _generators() -> bytes:
    states = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
    return pickle.dumps(states)
