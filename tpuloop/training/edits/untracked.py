"""Values on the engine that change and steer training, but are not in State."""

import collections
import dis
import inspect
import pickle
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.checkpoint.snapshot import state_of
from tpuloop.state import State
from tpuloop.trees import map_leaves

_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


class Untracked:
    def __init__(self, engine: Any, state: State) -> None:
        self._engine, self._state = engine, state
        self._built = {name: self._signature(name) for name in _names_read(type(engine))}
        self._empty = [
            name
            for name, obj in state.tracked.items()
            if not isinstance(obj, nn.Module) and isinstance(state_of(obj), dict)
            if not state_of(obj)
        ]

    def changes(self) -> dict[str, str]:
        """Each problem, with advice."""
        problems = {}
        for name, built in self._built.items():
            if self._signature(name) not in (built, None):
                problems[f"self.{name} changes and is not tracked"] = (
                    "Work it out from state.step where it is used, or keep it in an object "
                    "that setup() gives to state.track()."
                )
        for name in self._empty:
            if not state_of(self._state.tracked[name]):
                problem = f"the tracked {name} has an empty state_dict()"
                problems[problem] = "Make it return all that changes."
        return problems

    def _signature(self, name: str) -> str | None:
        """What changes when the attribute does. None if it is saved, or is no kind of state."""
        value = inspect.getattr_static(self._engine, name, None)
        state = self._state
        if any(value is obj for obj in [*state.entries().values(), *state.tensors()]):
            return None
        if isinstance(value, _GENERATORS):
            is_torchs = isinstance(value, torch.Generator)
            return repr(value.get_state().tolist() if is_torchs else pickle.dumps(value))  # type: ignore[union-attr]
        if isinstance(value, nn.Module):
            saved = set(map(id, state.tensors()))
            tensors = [*value.parameters(), *value.buffers()]
            return repr([tensor._version for tensor in tensors if id(tensor) not in saved])
        if isinstance(value, Optimizer):
            return repr(len(value.state))
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return repr(value.last_epoch)
        is_settings = isinstance(value, dict) and all(map(_is_number, value.values()))
        if _is_number(value) or is_settings:
            return repr(map_leaves(value, Tensor, lambda tensor: (id(tensor), tensor._version)))
        return None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | Tensor)


def _names_read(engine_class: type) -> set[str]:
    """The attributes that a subclass's code uses, other than only to count in them."""
    names = set()
    for kind in engine_class.__mro__:
        if kind.__module__ in ("tpuloop.engine", "builtins"):
            continue
        for member in vars(kind).values():
            function = inspect.unwrap(getattr(member, "fget", member)) if _is_code(member) else None
            if isinstance(function, types.FunctionType):
                uses = collections.Counter[str]()
                for step in _instructions(function.__code__):
                    if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                        uses[step.argval] += -1 if step.opname == "STORE_ATTR" else 1
                names |= {name for name, balance in uses.items() if balance > 0}
    return names


def _is_code(member: Any) -> bool:
    return isinstance(member, types.FunctionType | property)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a lambda or a comprehension
            yield from _instructions(constant)
