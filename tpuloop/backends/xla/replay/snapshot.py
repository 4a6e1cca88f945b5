"""The Python values that a step has read: note them, compare them later, and put them back."""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpuloop.backends.xla.private import sharding_of
from tpuloop.backends.xla.replay.private import tensor_id
from tpuloop.checkpoint.slices import raw

ABSENT = object()
PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, range}


class Place(NamedTuple):
    """Where a value was found: in a dict, a class or an object's slot, and then by further keys."""

    name: str  # for messages
    holder: Any
    keys: tuple[Any, ...]
    deep: bool = True  # whether what is inside a list's items matters too


class Snapshot:
    """What is in some places now.

    Containers, arrays and host tensors count by their contents. Other objects count by identity,
    since what was read from them has places of its own. A tensor on the device is an input of the
    graph, so its values do not count, but only which input it is.
    """

    def __init__(self, places: list[Place], state: Iterable[Tensor] = ()) -> None:
        self.places = places
        self.tensors: list[Tensor] = []  # on the device
        self.outside: list[Tensor] = []  # those of them that are not in `state`
        self.objects: list[Any] = []
        self._items: list[tuple[Any, Any, Any]] = []  # holder, key, value
        self._contents: dict[int, tuple[Any, Any]] = {}  # a container or array, and its copy
        self._state = list(state)
        self._slots = {id(tensor): slot for slot, tensor in enumerate(self._state)}
        self._facts: list[object] = []  # about `tensors`
        self._met: set[int] = set()
        self.values = [self._follow(place) for place in places]

    def is_untouched(self, state: list[Tensor]) -> bool:
        """Whether the very same objects are still everywhere. It is quicker than a new snapshot."""
        for get, (holders, keys, values) in self._lookups.items():
            now = map(get, holders, keys, itertools.repeat(ABSENT))
            if not all(map(operator.is_, now, values)):
                return False
        empty, filled = self._containers
        return (
            _same_objects(state, self._state)
            and not any(map(len, empty))
            and all(itertools.starmap(_holds, filled))
            and list(map(_facts_of, self.tensors)) == self._facts
        )

    @functools.cached_property
    def _lookups(self) -> dict[Any, list[Any]]:
        """The items in columns, by how they are read: a step has hundreds, and `map` is quick."""
        rows = collections.defaultdict(list)
        for holder, key, value in self._items:
            get, table = _lookup(holder)
            rows[get].append((table, key, value))
        return {get: list(zip(*each, strict=True)) for get, each in rows.items()}

    @functools.cached_property
    def _containers(self) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """Those that were empty, as most tables of hooks are, and the others with their copies."""
        empty, filled = [], []
        for container, copy in self._contents.values():
            if type(copy) is list and not copy:
                empty.append(container)
            else:
                filled.append((container, copy))
        return empty, filled

    def change_since(self, earlier: "Snapshot") -> str | None:
        """The name of a place that has changed."""
        if self.values == earlier.values:
            same = self._facts == earlier._facts
            return None if same else "a tensor's shape, type, sharding, hooks or requires_grad"
        pairs = zip(self.places, self.values, earlier.values, strict=True)
        return next(place.name for place, new, old in pairs if new is not old and new != old)

    def reaches(self, containers: Iterable[Any]) -> bool:
        """Whether any value came out of one of these, other than a group's parameters."""
        found = {id(holder) for holder, key, _ in self._items if key != "params"}
        return not found.union(self._contents).isdisjoint(map(id, containers))

    @contextlib.contextmanager
    def brought_back(self) -> Iterator[None]:
        """Undo, for a while, what has changed since."""
        for tensor in self.tensors:
            for hooks in _hooks_of(tensor):  # its first hook makes the dict
                self._contents.setdefault(id(hooks), (hooks, []))
        items = [(holder, key, _get(holder, key)) for holder, key, _ in self._items]
        contents = [(each, _copy(each)) for each, _ in self._contents.values()]
        self.put_back()
        try:
            yield
        finally:
            _put_all(items, contents)

    def put_back(self) -> None:
        _put_all(self._items, self._contents.values())

    def _follow(self, place: Place) -> object:
        holder = place.holder
        for key in place.keys:
            value = _get(holder, key)
            self._items.append((holder, key, value))
            holder = vars(value) if type(value) is SimpleNamespace else value
            if not isinstance(holder, dict):
                break
        if not place.deep:
            self._contents.setdefault(id(value), (value, list(value)))
            return [id(item) for item in value]
        return self._describe(value, ())

    def _describe(self, value: Any, within: tuple[int, ...]) -> object:
        """Something that is equal to a later description unless the value has changed."""
        kind = type(value)
        if kind in PLAIN or isinstance(value, np.generic):
            return kind, value
        if isinstance(value, dict | list | tuple | set | collections.deque):
            return self._describe_container(value, within)
        if isinstance(value, Tensor) and not value.is_cpu:
            return self._describe_input(value)
        if isinstance(value, Tensor | np.ndarray):
            return self._describe_array(value)
        if kind is SimpleNamespace:
            return self._describe(vars(value), within)
        if kind is MethodType:  # made anew at each read
            return id(value.__func__), self._describe(value.__self__, within)
        if kind is functools.partial:
            return self._describe((value.func, value.args, value.keywords), within)
        self.objects.append(value)
        return id(value)

    def _describe_container(self, value: Any, within: tuple[int, ...]) -> object:
        if id(value) in within:
            return None
        copy = list(value.items() if isinstance(value, dict) else value)
        if not isinstance(value, tuple):
            self._contents[id(value)] = value, copy
        if not copy:
            return type(value)
        if hasattr(value, "__dict__"):  # a subclass may have attributes too
            self.objects.append(value)
        items = [*value, *value.values()] if isinstance(value, dict) else copy
        if not PLAIN.issuperset(map(type, items)):
            items = [self._describe(item, (*within, id(value))) for item in items]
        return type(value), items

    def _describe_array(self, value: Any) -> object:
        if isinstance(value, Tensor) and value.layout != torch.strided:
            return id(value)
        self._contents[id(value)] = value, _copy(value)
        return _array_contents(value)

    @functools.cached_property
    def _aliased_slots(self) -> dict[int, int]:
        """`weight.detach()` is another Python object, but the same tensor to XLA."""
        return {tensor_id(tensor): slot for slot, tensor in enumerate(self._state)}

    def _describe_input(self, tensor: Tensor) -> object:
        if id(tensor) not in self._slots and not tensor._is_view():
            slot = self._aliased_slots.get(tensor_id(tensor))
            if slot is None:
                self.outside.append(tensor)
            self._slots[id(tensor)] = -len(self.outside) if slot is None else slot
        if id(tensor) not in self._met:
            self._met.add(id(tensor))
            self.tensors.append(tensor)
            self._facts.append(_facts_of(tensor))
            self._describe(tuple(_hooks_of(tensor)), ())  # so that they can be put back
            self._items.append((tensor, "requires_grad", tensor.requires_grad))
        return self._slots.get(id(tensor), id(tensor))


def _facts_of(tensor: Tensor) -> object:
    sharding = sharding_of(tensor)
    hooks = [list(each) for each in _hooks_of(tensor)]  # each has a number of its own
    split = "devices=" in sharding and sharding
    version = tensor._is_view() and tensor._version  # a view is worked out from its base
    return tensor.shape, tensor.dtype, tensor.requires_grad, split, hooks, version


def _hooks_of(tensor: Tensor) -> list[Any]:
    return [each for each in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if each]


def _lookup(holder: Any) -> tuple[Any, Any]:
    """A function like `getattr`, and what to call it on."""
    if isinstance(holder, dict | type):
        table = holder if isinstance(holder, dict) else vars(holder)
        return type(table).get, table
    return getattr, holder


def _get(holder: Any, key: Any) -> Any:
    get, table = _lookup(holder)
    return get(table, key, ABSENT)


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    return list(value.items() if isinstance(value, dict) else value)


def _put_all(items: Iterable[tuple[Any, Any, Any]], contents: Iterable[tuple[Any, Any]]) -> None:
    """Only what differs is written, since much that a step reads cannot be changed at all."""
    for holder, key, value in items:
        if _get(holder, key) is value:
            continue
        if isinstance(holder, dict):
            holder.pop(key) if value is ABSENT else holder.update({key: value})
        else:
            delattr(holder, key) if value is ABSENT else setattr(holder, key, value)
    for container, copy in contents:
        if _holds(container, copy):
            continue
        if not isinstance(container, Tensor | np.ndarray):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(copy)
        elif container.shape == copy.shape:
            (container.data if isinstance(container, Tensor) else container)[...] = copy


def _holds(container: Any, copy: Any) -> bool:
    """Whether a container still has the contents that `_copy` took."""
    if type(copy) is not list:
        return _array_contents(container) == _array_contents(copy)
    if not copy or len(copy) != len(container):
        return len(copy) == len(container)
    if isinstance(container, dict):
        keys, values = zip(*copy, strict=True)
        return _same_objects(container, keys) and _same_objects(container.values(), values)
    return _same_objects(container, copy)


def _same_objects(first: Collection[Any], second: Collection[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _array_contents(array: Tensor | np.ndarray) -> object:
    data = raw(array.detach().contiguous()) if isinstance(array, Tensor) else array.tobytes()
    return array.shape, array.dtype, bytes(data)
