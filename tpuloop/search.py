"""Find all that some values lead to, and tell quickly whether any of it has changed.

A search follows attributes, items, and what functions name. It calls none of the user's code, and
does not go through rows of data.
"""

import collections
import copy
import ctypes
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from tpuloop import values
from tpuloop.values import ABSENT, CONTAINERS, is_users

# Python's other objects are files, locks, loggers and pools, which lead everywhere.
_HOLDERS = "types", "argparse", "collections", "queue", "multiprocessing.sharedctypes"
_CALLED_UNNAMED = "__call__", "forward", "__setitem__"
MOST_ITEMS = 2**12  # of a container whose items are always compared
_MOST_BYTES = 2**19  # of all the arrays that are always compared


class Found(NamedTuple):
    path: str  # such as data.train.augment.rng
    value: Any
    is_global: bool  # whether it is reached only through a class, a global or a closure


class Slot(NamedTuple):
    """One name in a module, a class, a closure or an object."""

    path: str
    holder: Any
    name: str

    def get(self) -> Any:
        return self.getter()()

    def getter(self) -> Callable[[], Any]:
        if isinstance(self.holder, dict | type):
            table = self.holder if isinstance(self.holder, dict) else vars(self.holder)
            return functools.partial(table.get, self.name, ABSENT)
        return self._attribute

    def _attribute(self) -> Any:
        try:
            return getattr(self.holder, self.name)
        except (AttributeError, ValueError):  # an empty cell raises the second
            return ABSENT

    def set(self, value: Any) -> None:
        if not isinstance(self.holder, dict):
            delattr(self.holder, self.name) if value is ABSENT else setattr(*self[1:], value)
        elif value is ABSENT:
            del self.holder[self.name]
        else:
            self.holder[self.name] = value


class Search:
    """Where `by_name` holds, it follows only what the code found so far names, beginning with
    `names`. It stops at a value for which `skip` holds.
    """

    def __init__(
        self,
        roots: list[Slot],
        names: Iterable[str] = (),
        by_name: Callable[[Found], bool] = lambda _: False,
        skip: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self.roots = roots
        self.found: dict[int, Found] = {}  # by id, the nearest first
        self.whole: list[Found] = []  # the containers, and the dicts of objects followed in full
        self.slots: list[Slot] = []  # the names followed in all other objects
        self.names = {*names, *_CALLED_UNNAMED}
        self._by_name, self._skip = by_name, skip
        self._queues = collections.deque[Found](), collections.deque[Found]()
        self._named: list[tuple[Found, Any, set[str]]] = []  # holders, and the names not followed
        for slot in roots:
            is_method = isinstance(slot.holder, type) and hasattr(type(slot.get()), "__get__")
            self._follow(slot, is_global=is_method)
        while any(self._queues):
            while queue := self._queues[0] or self._queues[1]:
                self._visit(queue.popleft())
            for owner, holder, waiting in self._named:  # code names more, which leads to more code
                for name in sorted(waiting & self.names):
                    waiting.remove(name)
                    self._follow(Slot(f"{owner.path}.{name}", holder, name), owner.is_global)

    def _follow(self, slot: Slot, is_global: bool) -> None:
        self.slots.append(slot)
        self._add(slot.path, slot.get(), is_global)

    def _add(self, path: str, value: Any, is_global: bool) -> None:
        if id(value) not in self.found and value is not ABSENT and not values.is_scalar(value):
            self._queues[is_global].append(Found(path, value, is_global))

    def _visit(self, found: Found) -> None:
        path, value, is_global = found
        if id(value) in self.found or self._skip(value):
            return
        self.found[id(value)] = found
        if isinstance(value, nn.Parameter):
            self.whole.append(Found(path, vars(value), is_global))
        if isinstance(value, Tensor | np.ndarray) or values.is_generator(value):
            return
        if isinstance(value, types.FunctionType):
            self._visit_function(found)
        elif isinstance(value, functools.partial):
            self._add(path, (value.func, value.args, value.keywords), is_global)
        elif isinstance(value, property) or inspect.isroutine(value):
            for name in ("fget", "func", "__func__", "__self__", "__wrapped__"):
                self._add(path, getattr(value, name, None), is_global)
        elif isinstance(value, types.ModuleType):
            if is_users(value.__name__):
                self._named.append((found._replace(is_global=True), vars(value), set(vars(value))))
        elif isinstance(value, type):
            self._visit_class(value, in_full=False)
        else:
            self._visit_object(found)

    def _visit_function(self, found: Found) -> None:
        path, function, is_global = found
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._follow(Slot(name, cell, "cell_contents"), is_global=True)
        self._add(path, function.__defaults__, is_global)
        self._add(path, tuple((function.__kwdefaults__ or {}).values()), is_global)
        if is_users(function.__globals__.get("__name__")):
            names = _names_in(code)
            self.names |= names
            for name in sorted(names & function.__globals__.keys()):
                self._follow(Slot(name, function.__globals__, name), is_global=True)

    def _visit_class(self, kind: type, in_full: bool) -> None:
        names = _members_of(kind)
        for each in kind.__mro__ if names else ():
            if is_users(each.__module__) and not any(old is each for _, old, _ in self._named):
                self._named.append((Found(each.__name__, each, True), each, set(names)))
        if in_full:  # a library may call any of its methods
            self.names |= names

    def _visit_object(self, found: Found) -> None:
        path, value, is_global = found
        kind: Any = type(value)
        by_name = self._by_name(found)
        if type(value) is dict and by_name:
            self._named.append((found, value, set(value)))
        elif isinstance(value, CONTAINERS):
            self.whole.append(found)
            if value and not values.is_rows(value):
                for number, (key, item) in enumerate(values.items_of(value).items()):
                    self._add(
                        f"{path}[{key if isinstance(key, str) else number!r}]", item, is_global
                    )
        if not _leads_on(kind):
            return
        own = values.dict_of(value)
        self._visit_class(kind, in_full=not by_name)
        if self._skip(own):
            return
        if by_name:
            self._named.append((found, own, {*own, *_members_of(kind)}))
            self._named.append((found, value, set(values.slots_of(value))))
            return
        self.whole.append(Found(path, own, is_global))
        for name, item in list(own.items()):
            self._add(f"{path}.{name}", item, is_global)
        for name in values.slots_of(value):
            self._follow(Slot(f"{path}.{name}", value, name), is_global)


def roots(named: dict[str, Any]) -> list[Slot]:
    return [Slot(path, named, path) for path in named]


def _members_of(kind: type) -> set[str]:
    """The names in the user's own classes, among it and its bases."""
    members = (
        pair for each in kind.__mro__ if is_users(each.__module__) for pair in vars(each).items()
    )
    return {k for k, v in members if k[:2] != "__" or callable(v)} - {"__init__", "_abc_impl"}


@functools.lru_cache(maxsize=1024)
def _leads_on(kind: type) -> bool:
    if kind in (collections.OrderedDict, collections.defaultdict, collections.deque):
        return False
    if any(each.__name__ == "AbstractFileSystem" for each in kind.__mro__):
        return False  # fsspec's, whose caches and sessions no result depends on
    module = str(kind.__module__)
    return module in _HOLDERS or module.partition(".")[0] not in sys.stdlib_module_names


def _names_in(code: types.CodeType) -> set[str]:
    """Its attributes and globals, and its texts too, since getattr takes those."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return names.union(*inner)


class FlatGuard(NamedTuple):
    """Columns that are compared in bulk, since a model has thousands of dicts."""

    empty: list[Any]  # containers, as most of those are
    views: list[Any]  # of the others
    sizes: list[int]
    items: list[Any]
    getters: list[Callable[[], Any]]  # of slots
    gotten: list[Any]
    marks: list[tuple[Found, Callable[[Any], Any], Any]]  # of contents, each with how to take it

    @classmethod
    def joined(cls, parts: Iterable["FlatGuard"]) -> "FlatGuard":
        columns = zip(cls([], [], [], [], [], [], []), *parts, strict=True)
        return cls(*(list(itertools.chain(*each)) for each in columns))

    def holds(self) -> bool:
        """Whether the very same objects are still everywhere, with the same contents."""
        return (
            not any(map(len, self.empty))
            and list(map(len, self.views)) == self.sizes
            and all(map(operator.is_, itertools.chain.from_iterable(self.views), self.items))
            and all(map(operator.is_, [get() for get in self.getters], self.gotten))
            and not [1 for found, mark, old in self.marks if mark(found.value) != old]
        )


class Guard:
    """Holds what a search has found. It compares names and items by identity, and arrays by value.

    Rows of data and large arrays are slow to compare, so it looks inside only those for which
    `in_full` holds. Without `contents`, it looks inside none, and at no array or generator.
    """

    def __init__(
        self,
        search: Search,
        in_full: Callable[[Found], bool] = lambda _: False,
        contents: bool = True,
        most_items: float = MOST_ITEMS,
    ) -> None:
        self.search, self._options = search, (in_full, contents, most_items)
        self._slots = [(slot, slot.get()) for slot in search.slots]
        most = most_items if contents else 0
        whole = [
            each
            for each in search.whole
            if not values.is_rows(each.value) or len(each.value) <= most
        ]
        self._copies = [(each, values.items_of(each.value)) for each in whole]
        self._marks: list[tuple[Found, Callable[[Any], Any], Any]] = []
        self._contents: list[tuple[Any, Any]] = []
        room = _MOST_BYTES
        for found in search.found.values() if contents else ():
            value = found.value
            mark: Callable[[Any], Any] | None = None
            if _is_private_array(value) and max(value.nbytes, 2**12) <= room:
                room, mark = room - max(value.nbytes, 2**12), values.digest
                self._contents.append((value, _contents(value)))
            elif values.is_generator(value):
                mark = values.digest
                self._contents.append((value, _contents(value)))
            elif _is_private_array(value) or values.is_rows(value):
                mark = values.digest if in_full(found) else _version_of
            elif isinstance(value, ctypes._SimpleCData):  # workers may count in a shared Value
                mark = values.digest if in_full(found) else None
            elif isinstance(value, Tensor) and value.is_cpu:
                mark = _version_of
            if mark:
                self._marks.append((found, mark, mark(value)))

        mutable = [each.value for each in whole if not isinstance(each.value, tuple)]
        views = [view for each in mutable if len(each) for view in _views(each)]
        self.flat = FlatGuard(
            empty=[each for each in mutable if not len(each)],
            views=views,
            sizes=list(map(len, views)),
            items=list(itertools.chain.from_iterable(views)),
            getters=[slot.getter() for slot in search.slots],
            gotten=[value for _, value in self._slots],
            marks=self._marks,
        )
        self.holds = self.flat.holds

    def again(self) -> "Guard":
        """A guard of the same places, as they are now."""
        return Guard(self.search, *self._options)

    def changes(self) -> Iterator[tuple[str, Found | None]]:
        """The path of each value that differs, with the container that it is in, if any."""
        for slot, value in self._slots:
            if not _is_same(slot.get(), value):
                yield slot.path, None
        for found, old in self._copies:
            new = values.items_of(found.value)
            for key in (*old, *new):
                if not _is_same(new.get(key, values.ABSENT), old.get(key, values.ABSENT)):
                    yield self._path(found, key), found
                    break
        for found, mark, old in self._marks:
            if mark(found.value) != old:
                yield found.path, None

    def describe(self, describe_tensor: Callable[[Tensor], object]) -> list[tuple[str, object]]:
        """A list that is equal for two guards if their values are, even in other objects."""
        numbers = {key: number for number, key in enumerate(self.search.found)}
        whole = {id(each.value) for each in self.search.whole}

        def describe(value: Any) -> object:
            if values.is_scalar(value):
                return repr(value)
            if isinstance(value, Tensor) and not value.is_cpu:
                return describe_tensor(value)
            is_seen_through = id(value) in whole or id(value) in marked
            return (type(value), numbers[id(value)]) if is_seen_through else id(value)

        marked = {id(found.value) for found, mark, _ in self._marks if mark is values.digest}
        pairs: list[tuple[str, object]] = [(s.path, describe(value)) for s, value in self._slots]
        for found, items in self._copies:
            pairs += [
                (self._path(found, key), (describe(key), describe(item)))
                for key, item in items.items()
            ]
        return pairs + [(found.path, old) for found, _, old in self._marks]

    def put_back(self) -> None:
        """All but what is inside rows of data and large arrays. Only what differs is written."""
        for slot, value in self._slots:
            if slot.get() is not value:
                slot.set(value)
        for found, old in self._copies:
            new = values.items_of(found.value)
            if list(new) != list(old) or not all(map(operator.is_, new.values(), old.values())):
                values.set_items(found.value, old)
        for value, contents in self._contents:
            if values.is_generator(value):
                values.set_generator_state(value, contents)
            elif value.shape == contents.shape and values.digest(value) != values.digest(contents):
                (value.data if isinstance(value, Tensor) else value)[...] = contents

    def _path(self, found: Found, key: Any) -> str:
        is_container = id(found.value) in self.search.found
        return f"{found.path}[{key!r:.40}]" if is_container else f"{found.path}.{key}"


def _views(container: Any) -> list[Any]:
    """What goes on showing a container's keys and items as it changes."""
    if isinstance(container, dict):
        return [dict.keys(container), dict.values(container)]
    return [container]


def _is_private_array(value: Any) -> bool:
    """Whether it has values on the host that no file or other process shares."""
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    if isinstance(value, Tensor):
        is_local = values.is_dense(value) and not hasattr(value, "placements")
        return is_local and value.is_cpu and not value.is_shared()
    return isinstance(value, np.ndarray)


def _contents(value: Any) -> Any:
    if values.is_generator(value):
        return values.generator_state(value)
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _version_of(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return None if value.is_inference() else value._version
    return len(value) if isinstance(value, values.CONTAINERS) else None


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (
        values.is_scalar(new) and values.is_scalar(old) and repr(new) == repr(old)
    )
