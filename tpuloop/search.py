"""Find all that some values lead to: their attributes and items, and what their functions name.

Searching calls none of the user's code. It does not go through rows of data.
"""

import collections
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from tpuloop import values
from tpuloop.values import ABSENT, CONTAINERS, is_users

# Python's other objects are files, locks, loggers and pools, which lead everywhere.
_HOLDERS = "types", "argparse", "collections", "queue", "multiprocessing.sharedctypes"
_CALLED_UNNAMED = "__call__", "forward", "__setitem__"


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
