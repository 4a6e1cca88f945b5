"""A flat list of values, to tell quickly whether any has changed, and to put them back."""

import copy
import ctypes
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tpuloop import values
from tpuloop.search import Found, Search

MOST_ITEMS = 2**12  # of a container whose items are always compared
_MOST_BYTES = 2**19  # of all the arrays that are always compared


class Flat(NamedTuple):
    """Columns that are compared in bulk, since a model has thousands of dicts."""

    empty: list[Any]  # containers, as most of those are
    views: list[Any]  # of the others
    sizes: list[int]
    items: list[Any]
    getters: list[Callable[[], Any]]  # of slots
    gotten: list[Any]
    marks: list[tuple[Found, Callable[[Any], Any], Any]]  # of contents, each with how to take it

    @classmethod
    def joined(cls, parts: Iterable["Flat"]) -> "Flat":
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
        self.flat = Flat(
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
