"""Values on the engine that change and may steer training, but are not in State."""

import collections
import dataclasses
import inspect
import itertools
import pickle
import random
import time
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config.schema import settings
from tpuloop.state import State
from tpuloop.training.edits.usage import names_read

_ADVICE = (
    "Work the value out from state.step where it is used, or keep it in an object that setup() "
    "gives to state.track()."
)
_MOST = 1024  # items of a container that are looked at
_UNSET = object()


class Untracked:
    def __init__(self, engine: Any, state: State) -> None:
        self._engine, self._state = engine, state
        self._started = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}
        names = [name for name in names_read(engine) if not name.startswith("_Engine__")]
        saved = self._saved()
        self._built = {name: self._signature(name, saved) for name in sorted(names)}
        self._params = repr(settings(engine.config.params))

    def changes(self) -> dict[str, str]:
        """Each problem, with advice."""
        problems, saved = {}, self._saved()
        for name, built in self._built.items():
            value = inspect.getattr_static(self._engine, name, _UNSET)
            is_first_time_flag = built is None and value is True
            if self._signature(name, saved) != built and not (
                is_first_time_flag or self._is_time(value)
            ):
                problems[f"self.{name} changes and is not tracked"] = _ADVICE
        if repr(settings(self._engine.config.params)) != self._params:
            problems["config.params changes, and a resume reads it afresh"] = _ADVICE
        for name, obj in self._state.tracked.items():
            held = None if isinstance(obj, nn.Module) else state_of(obj)
            if isinstance(held, dict) and not held:
                problem = f"the tracked {name} has an empty state_dict()"
                problems[problem] = "Make it return all that changes."
        return problems

    def _is_time(self, value: Any) -> bool:
        spans = ((start, clock()) for clock, start in self._started.items())
        return type(value) is float and any(start <= value <= now for start, now in spans)

    def _signature(self, name: str, saved: set[object]) -> str | None:
        """What changes when the attribute does. None if it is not set."""
        value = inspect.getattr_static(self._engine, name, _UNSET)
        if value is _UNSET:
            return None
        return repr(self._summary(value, saved))

    def _saved(self) -> set[object]:
        """Marks of all that a checkpoint holds."""
        saved: set[object] = set()
        for obj in self._state.entries().values():
            saved.add(id(obj))
            if isinstance(obj, nn.Module):
                saved.update(map(id, obj.modules()))
        placed_only = [m for m in self._state.placed if id(m) not in saved]
        unsaved = {id(t) for m in placed_only for t in (*m.parameters(), *m.buffers())}
        return saved.union(*(_marks(t) for t in self._state.tensors() if id(t) not in unsaved))

    def _summary(self, value: Any, saved: set[object], depth: int = 0) -> Any:
        """Plain values as they are, and tensors by identity and version."""
        if id(value) in saved or isinstance(value, State) or depth > 4:
            return None
        if isinstance(value, Tensor):
            is_derived = value.grad_fn is not None or value.is_inference()
            return None if is_derived or _marks(value) & saved else (id(value), value._version)
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            return pickle.dumps(value)
        if isinstance(value, np.ndarray):
            return value.flat[:_MOST].tolist()
        if isinstance(value, Optimizer):
            return len(value.state)
        if isinstance(value, nn.Module):
            inner = [m for m in value.modules() if id(m) not in saved]
            tables = [
                {**vars(m), **m._parameters, **m._buffers, "_modules": type(m)} for m in inner
            ]
            return self._summary(tables, saved, depth + 1)
        if isinstance(value, list | tuple | collections.deque | dict):
            every = value.values() if isinstance(value, dict) else value
            items = list(itertools.islice(every, _MOST))
            if hasattr(value, "_metadata"):  # a state_dict(), whose scalars `_marks` cannot place
                items = [item for item in items if not _is_scalar_tensor(item)]
            return len(value), [self._summary(item, saved, depth + 1) for item in items]
        if _holds_state(value):
            return self._summary(getattr(value, "__dict__", None), saved, depth + 1)
        is_plain = isinstance(value, int | float | str | np.number | types.FunctionType | type)
        return value if is_plain else None


def _marks(tensor: Tensor) -> set[object]:
    """A tensor shares one of these with its views, such as those in a kept `state_dict()`."""
    if _shows_memory(tensor):
        return {id(tensor), ("memory", tensor.untyped_storage().data_ptr())}
    # On XLA a view cannot be told from a copy, so an equal shape has to do.
    return {id(tensor), tensor.shape} if tensor.dim() else {id(tensor)}


def _is_scalar_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.dim()


def _shows_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.device.type in ("cpu", "cuda")


def _holds_state(value: Any) -> bool:
    """A record, or something that could be tracked. The feed watches datasets itself."""
    if isinstance(value, type) or hasattr(value, "__getitem__") or hasattr(value, "__iter__"):
        return False
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    return is_record or hasattr(value, "state_dict")
