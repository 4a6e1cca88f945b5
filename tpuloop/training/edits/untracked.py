"""Values on the engine that change and steer training, but are not in State."""

import collections
import dis
import inspect
import itertools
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
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_USES_OF_SELF = (*_LOADS, "STORE_ATTR", "LOAD_SUPER_ATTR", "COPY", "DUP_TOP")  # `+=` copies it


class Untracked:
    def __init__(self, engine: Any, state: State) -> None:
        self._engine, self._state = engine, state
        self._built = {name: self._signature(name) for name in _names_read(engine)}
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
        if value is None or any(value is obj for obj in state.entries().values()):
            return None
        if isinstance(value, Tensor) and any(_is_view(value, each) for each in state.tensors()):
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
        if _is_number(value) or isinstance(value, Tensor) or is_settings:
            return repr(map_leaves(value, Tensor, lambda tensor: (id(tensor), tensor._version)))
        return None


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0
    return isinstance(value, int | float | np.number)


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    """Only on the host and on CUDA do plain tensors show where their memory is."""
    is_plain = all(type(each) in (Tensor, nn.Parameter) for each in (tensor, of))
    if is_plain and tensor.device == of.device and tensor.device.type in ("cpu", "cuda"):
        return tensor.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()
    return tensor is of


def _names_read(engine: Any) -> set[str]:
    """The attributes that may steer training: all that the subclass uses, except to count in."""
    read, counted, handed_on = set(), set(), False
    for function in _methods(type(engine)):
        steps = list(_instructions(function.__code__))
        loads = collections.Counter(step.argval for step in steps if step.opname in _LOADS)
        stores = collections.Counter(step.argval for step in steps if step.opname == "STORE_ATTR")
        read |= set(loads - stores)
        counted |= set(loads & stores)
        for step, following in itertools.pairwise(steps):
            is_self = step.opname.startswith("LOAD_FAST") and step.argval == "self"
            handed_on |= is_self and following.opname not in _USES_OF_SELF
    # A function that is given the engine may read anything.
    return read | (set(vars(engine)) - counted if handed_on else set())


def _methods(engine_class: type) -> Iterator[types.FunctionType]:
    for kind in engine_class.__mro__:
        for member in vars(kind).values() if kind.__module__ != "tpuloop.engine" else ():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, types.FunctionType):
                yield inspect.unwrap(function)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a lambda or a comprehension
            yield from _instructions(constant)
