"""Modules' own attributes, modes and `requires_grad` flags, and those of a WarmupDecay."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tpuloop.backends import Backend
from tpuloop.checkpoint.manifest import checksum
from tpuloop.checkpoint.slices import raw
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.errors import some
from tpuloop.schedule import WarmupDecay
from tpuloop.state import State

_TORCHS_OWN = {*vars(nn.Module()), "_compiled_call_impl"} - {"training"}
_SCHEDULES_OWN = ("base_lrs", "warmup_steps", "decay", "final_factor", "total_steps")
_GRAD = ".requires_grad"
_LONGEST = 256  # a longer container is data, and not a setting
_UNSET = object()
_ADVICE = "Make it hold them: for torchmetrics, call persistent(True)."


class _Mark(NamedTuple):
    """A value as it was built."""

    value: Any
    version: Any = None  # what changes when it is changed in place


class ModuleAttributes:
    def __init__(self, state: State, backend: Backend) -> None:
        self._state, self._backend = state, backend
        self._built = {
            path: {name: _mark(value) for name, value in _attributes(obj).items()}
            for _, path, obj in _objects(state)
        }

    def changes(self) -> tuple[dict[str, Any], dict[str, str], list[str]]:
        """The edits to save, the known losses with advice, and changes that may be mere caches."""
        edits, unsaved = self._changed()
        own = {key: self._fingerprint(edit) for key, edit in edits.items()}
        for others in self._backend.group.all_gather(own):  # rank 0's would not do for all
            for key in [key for key in {*own, *others} if own.get(key) != others.get(key)]:
                edits.pop(key, None)
                unsaved.setdefault(key[0], []).append(key)

        lost, doubtful = {}, []
        for owner, keys in unsaved.items():
            names = some(dict.fromkeys(".".join(key[1:]) for key in keys))
            problem = f"no checkpoint holds the changes to {names}"
            tracked = self._state.tracked.get(owner)
            if tracked is not None and not state_of(tracked):
                lost[problem] = f"The state_dict() of {owner} is empty. {_ADVICE}"
            else:
                doubtful.append(problem)
        return edits, lost, doubtful

    def _fingerprint(self, edit: dict[str, Any]) -> object:
        if not isinstance(edit["value"], Tensor):
            return repr(edit)
        if self._backend.layout.replicas == 1:
            return "one copy"
        (values,) = self._backend.device.read([edit["value"]])
        return checksum(raw(values.contiguous()))

    def _changed(self) -> tuple[dict[Any, Any], dict[str, list[Any]]]:
        """Edits by (owner, path, name), and by owner the keys of those that cannot be saved."""
        edits, unsaved = {}, dict[str, list[Any]]()
        modules = {k: v for k, v in self._state.entries().items() if isinstance(v, nn.Module)}
        saved = {f"{owner}.{key}" for owner, module in modules.items() for key in state_of(module)}
        for owner, path, obj in _objects(self._state):
            for name, value in _attributes(obj).items() if path in self._built else ():
                built = self._built[path].get(name, _Mark(_UNSET))
                if f"{path}.{name}" in saved or _is_unchanged(value, built) or _is_derived(value):
                    continue
                if _is_plain(value):
                    was = built.value if _is_plain(built.value) else None
                    edits[owner, path, name] = {"value": copy.deepcopy(value), "was": was}
                elif _is_like(value, built.value):
                    edits[owner, path, name] = {"value": value, "in place": value is built.value}
                else:
                    unsaved.setdefault(owner, []).append((owner, path, name))

        # A flag or a length may describe a cache that is not saved, and must not come without it.
        for (owner, path, name), edit in list(edits.items()):
            is_setting = name == "training" or name.endswith(_GRAD) or type(edit["value"]) is float
            is_private = name.startswith("_")
            near = [key for key in unsaved.get(owner, []) if is_private or key[1] == path]
            if not is_setting and (near or (is_private and self._state.hooks_were_added)):
                unsaved.setdefault(owner, []).append((owner, path, name))
                del edits[owner, path, name]
        return edits, unsaved


@torch.no_grad()
def apply_edits(state: State, edits: dict[Any, Any]) -> None:
    """A value that is now built differently is the user's new choice, and stays."""
    objects = {path: obj for _, path, obj in _objects(state)}
    for (_, path, name), edit in edits.items():
        if path not in objects:
            continue
        obj, value = objects[path], edit["value"]
        built = _attributes(obj).get(name)
        if isinstance(value, Tensor):
            if isinstance(built, Tensor) and built.shape == value.shape:
                moved = built.copy_(value) if edit["in place"] else value.to(built.device)
                setattr(obj, name, moved)
        elif _is_plain(built) and repr(built) != repr(edit["was"]):
            continue
        elif name.endswith(_GRAD):
            obj.get_parameter(name.removesuffix(_GRAD)).requires_grad_(value)
        else:
            setattr(obj, name, value)


def _objects(state: State) -> Iterator[tuple[str, str, Any]]:
    """Each module and WarmupDecay once, with the name of its entry and its own dotted path."""
    owners = state.entries() | {f"placed module {n}": m for n, m in enumerate(state.placed)}
    seen: set[nn.Module] = set()
    for owner, obj in owners.items():
        if isinstance(obj, nn.Module):
            yield from ((owner, path, inner) for path, inner in obj.named_modules(seen, owner))
        elif isinstance(obj, WarmupDecay):
            yield owner, owner, obj


def _attributes(obj: Any) -> dict[str, Any]:
    if isinstance(obj, WarmupDecay):
        return {name: getattr(obj, name) for name in _SCHEDULES_OWN}
    found = {name: value for name, value in vars(obj).items() if name not in _TORCHS_OWN}
    for name in obj._parameters:  # spectral_norm, weight_norm and prune compute `weight` from these
        found.pop(name.removesuffix("_orig").removesuffix("_v"), None)
    found |= {name: obj._buffers.get(name) for name in obj._non_persistent_buffers_set}
    for name, parameter in obj.named_parameters(recurse=False, remove_duplicate=False):
        found[name + _GRAD] = parameter.requires_grad
    return found


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is a number, a flag or text, or a small container of those."""
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        small = len(value) <= _LONGEST and depth < 3
        return small and all(_is_plain(item, depth + 1) for item in items)
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)


def _mark(value: Any) -> _Mark:
    if _is_plain(value):
        return _Mark(copy.deepcopy(value))
    if isinstance(value, Tensor):
        return _Mark(value, None if value.is_inference() else value._version)
    if isinstance(value, list | dict | set):
        return _Mark(value, len(value))
    fields = {} if callable(value) else getattr(value, "__dict__", {})  # a config object, say
    numbers = [item for item in fields.items() if isinstance(item[1], int | float)]
    return _Mark(value, repr([item for item in numbers if not str(item[0]).startswith("_")]))


def _is_unchanged(value: Any, built: _Mark) -> bool:
    if _is_plain(value):
        return _is_plain(built.value) and repr(value) == repr(built.value)  # NaN equals NaN
    return value is built.value and _mark(value).version == built.version


def _is_derived(value: Any) -> bool:
    """What needs a gradient is a parameter, or is computed again by the next forward pass."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Tensor) and first.requires_grad


def _is_like(value: Any, built: Any) -> bool:
    if type(value) is not Tensor or type(built) is not Tensor or value.is_sparse:
        return False
    return (value.shape, value.dtype, value.device) == (built.shape, built.dtype, built.device)
