"""Find the values that a dataset or a collate function holds, to see when one changes.

Looking calls none of the user's code, so it reads no sample and disturbs nothing.
"""

import collections
import ctypes
import functools
import inspect
import itertools
import pickle
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from multiprocessing.sharedctypes import Synchronized
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpuloop.data.usage import Usage, is_users, usage_of
from tpuloop.state import State

MAKING = frozenset({"__getitem__", "__iter__", "__next__", "__call__", "forward", "next"})
_SAVING = frozenset({"state_dict", "load_state_dict", "get_state"})
_MOST_VALUES, _MOST_ITEMS = 1000, 32  # so that a look is cheap, however large the data is
_PLAIN = int, float, str, bytes, range, np.number, type(None)
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_SEEDED = torch.default_generator, np.random.mtrand._rand, random._inst
_PASSIVE = {"object", "Generic", "ABC", "Dataset", "IterableDataset", "Module", "Engine", "State"}
_PASSIVE |= {"Namespace", "SimpleNamespace"}  # none of these reads its subclass's attributes
_INNER = {"_modules", "_parameters", "_buffers", "_ex_iterable", "_format_kwargs"}  # of libraries

Kind = Literal["value", "generator", "contents", "shared"]


class Slot(NamedTuple):
    """One thing that can change."""

    path: str  # such as data.train.augment.rng
    name: str  # what code calls it
    kind: Kind
    key: tuple[int, str]  # the same by whichever path it is reached
    read: Callable[[], Any]  # gives something that == can compare


class Watch:
    """The slots that the methods `entries` of `roots` can reach.

    `saved` has the keys of those that a checkpoint holds. `opaque` has the ids of the loop's own
    modules, which count only if the data calls them.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        entries: Collection[str] = MAKING,
        saved: Collection[tuple[int, str]] = (),
        opaque: Collection[int] = (),
    ) -> None:
        self.usage, self.saved = Usage(named=set(entries)), saved
        self.slots: list[Slot] = []
        self._opaque, self._saving = opaque, entries is _SAVING
        known = 0
        while known < len(self.usage.named):  # code names attributes, which lead to more code
            known = len(self.usage.named)
            self._walk(roots)
        self.mark()

    def mark(self) -> None:
        self._marks = [slot.read() for slot in self.slots]

    def changes(self) -> list[tuple[Slot, Any, Any]]:
        """Each slot that has changed since the last look, with what it was and what it is."""
        before = self._marks
        self.mark()
        if before == self._marks:
            return []
        rows = zip(self.slots, before, self._marks, strict=True)
        return [(slot, old, new) for slot, old, new in rows if old is not new and old != new]

    def keep(self, wanted: Callable[[Slot], bool]) -> None:
        self.slots = list(filter(wanted, self.slots))
        self.mark()

    def carries_over(self, slot: Slot) -> bool:
        """Whether later samples depend on how this changes. Not so for a cache, or a mere count."""
        if slot.kind == "generator":
            return slot.name not in self.usage.seeded
        return slot.name in self.usage.updated and slot.name in self.usage.read

    def _walk(self, roots: Mapping[str, Any]) -> None:
        self.slots = []
        self._seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used again
        queue = collections.deque((path, "", root) for path, root in roots.items())
        while queue and len(self._seen) < _MOST_VALUES:
            path, name, value = queue.popleft()
            if isinstance(value, _PLAIN) or id(value) in self._seen:
                continue
            if id(value) not in self._opaque or name in self.usage.whole:
                self._seen[id(value)] = value
                queue.extend(self._visit(path, name, value))

    def _visit(self, path: str, name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
        """Add the slots of `value`, and give what it holds: each with its path and its name."""
        key = id(value), ""
        most = sys.maxsize if key in self.saved else _MOST_ITEMS

        def add(kind: Kind, read: Callable[[], Any]) -> None:
            self.slots.append(Slot(path, name, kind, key, read))

        if isinstance(value, _GENERATORS):
            if value not in _SEEDED and not isinstance(value, random.SystemRandom):
                add("generator", lambda: _generator_state(value))
        elif isinstance(value, Tensor):
            if not value.is_inference():
                add("contents", lambda: value._version)
        elif isinstance(value, np.ndarray):
            if value.flags.owndata:  # and not a file, or memory that workers fill
                add("contents", lambda: value.flat[:: value.size // most + 1].tobytes())
        elif isinstance(value, Synchronized | ctypes._SimpleCData):
            raw = value.get_obj() if isinstance(value, Synchronized) else value
            add("shared", lambda: raw.value)
        elif isinstance(value, list | tuple | dict):
            if not isinstance(value, tuple):
                add("contents", lambda: [len(value), *map(_token, _some(value, most).values())])
            few = _some(value, _MOST_ITEMS if len(value) <= _MOST_ITEMS else 2)
            yield from ((f"{path}[{k!r:.30}]", name, item) for k, item in few.items())
        elif isinstance(value, functools.partial):
            yield from ((path, name, part) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, types.FunctionType):
            if not (self._saving and name in ("function", "transform", "map_fn")):
                yield from self._visit_function(path, value)
        elif inspect.isroutine(value):
            yield path, name, getattr(value, "__func__", None)
            yield path, name, getattr(value, "__self__", None)
        else:
            yield from self._visit_object(path, value)

    def _visit_function(self, path: str, function: Any) -> Iterator[tuple[str, str, Any]]:
        yield path, "", getattr(function, "__wrapped__", None)
        if not is_users(function.__module__):
            return
        usage = usage_of(function.__code__)
        self.usage.add(usage)
        for name in sorted(usage.named & function.__globals__.keys()):
            yield self._attribute(name, name, function.__globals__, function.__globals__.get)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            yield self._attribute(f"{path}.{name}", name, cell, functools.partial(_in_cell, cell))
        yield path, "", function.__defaults__

    def _visit_object(self, path: str, value: Any) -> Iterator[tuple[str, str, Any]]:
        named, classes = self.usage.named, type(value).__mro__
        if isinstance(value, type | types.ModuleType):
            if not is_users(getattr(value, "__module__", value.__name__)):
                return
            classes = ()
        foreign = [kind for kind in classes if _may_read_anything(kind)]
        package = type(value).__module__.partition(".")[0]
        if foreign and package in sys.stdlib_module_names:
            return  # files, locks, loggers, pools
        if any(kind.__name__ == "AbstractFileSystem" for kind in foreign):
            return  # fsspec's, whose caches and sessions no sample depends on
        own = vars(value) if inspect.getattr_static(value, "__dict__", None) else {}
        for name, item in list(own.items()):
            public = not name.startswith("_") or isinstance(item, _GENERATORS)
            everything = foreign or named & {"__dict__", "vars"}
            if name in named or name in _INNER or (everything and public):
                yield self._attribute(f"{path}.{name}", name, value, own.get)
        for kind in (kind for kind in classes if is_users(kind.__module__)):
            for name in sorted(named & vars(kind).keys() - own.keys()):
                item = vars(kind)[name]
                if isinstance(item, types.MemberDescriptorType) or not hasattr(item, "__get__"):
                    read = functools.partial(_get, value)
                    yield self._attribute(f"{path}.{name}", name, value, read)
                else:
                    yield path, name, item.fget if isinstance(item, property) else item
        if isinstance(value, State):
            for name in sorted(named & {"epoch", "samples"}):
                yield self._attribute(f"{path}.{name}", name, value, value.__getattribute__)

    def _attribute(
        self, path: str, name: str, owner: Any, get: Callable[[str], Any]
    ) -> tuple[str, str, Any]:
        if not inspect.isroutine(get(name)) or "." in path:  # global functions stay as they are
            self.slots.append(
                Slot(path, name, "value", (id(owner), name), lambda: _token(get(name)))
            )
        return path, name, get(name)


def saved_by(obj: Any) -> set[tuple[int, str]]:
    """The keys of the slots that an object's `state_dict` and `load_state_dict` reach."""
    return {slot.key for slot in Watch({"": obj}, _SAVING).slots}


def _may_read_anything(kind: type) -> bool:
    """A library's code is not searched for names, so all of its attributes count."""
    passive = kind.__name__ in _PASSIVE or kind.__module__ == "collections.abc"
    return not passive and not is_users(kind.__module__)


def _token(value: Any) -> Any:
    """Plain values are compared, and others by identity."""
    if isinstance(value, _PLAIN):
        return value
    if type(value) is tuple and len(value) <= _MOST_ITEMS:
        return tuple(map(_token, value))
    return object, id(getattr(value, "__func__", value) if callable(value) else value)


def _some(items: Any, most: int) -> dict[Any, Any]:
    """At most `most` of a container's items, by their index or key."""
    if isinstance(items, dict):
        return dict(list(itertools.islice(dict.items(items), most)))
    stride = len(items) // most + (len(items) % most > 0) or 1
    kind: Any = list if isinstance(items, list) else tuple
    return dict(zip(itertools.count(0, stride), kind.__getitem__(items, slice(0, None, stride))))


def _get(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def _in_cell(cell: types.CellType, _name: str) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return pickle.dumps(generator)
