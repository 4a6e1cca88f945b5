"""Find what a traced step reads from the engine, from State, and from all that they lead to."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, MutableMapping
from types import FrameType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.backends.xla.replay.bytecode import Use, names_used, use_at
from tpuloop.backends.xla.replay.snapshot import ABSENT, PLAIN, Place, Snapshot
from tpuloop.state import State

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_GLOBAL_HOOKS = [name for name in vars(nn.modules.module) if name.startswith("_global_")]
_MODULE_LOOKUPS = (nn.Module.__getattr__.__code__, nn.Module.__setattr__.__code__)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_ADVANCING = ("step", "samples", "epoch", "metrics")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # in a class's __flags__


class Reads:
    """For the time of a trace, the classes of those objects report each attribute that is used."""

    def __init__(self, engine: Any, state: State, objections: list[str]) -> None:
        self._engine, self._state, self._objections = engine, state, objections
        self._thread = threading.local()  # autograd has a thread of its own
        self._objects: dict[int, Any] = {}
        self._patched: dict[type, dict[str, Any]] = {}  # what each class had before
        self._first: dict[object, Snapshot] = {}  # each place, as the step found it
        self._tallies: dict[object, Snapshot] = {}  # those that it only added to
        self._constants: list[Place] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        state = self._state
        self._first, self._tallies, self._constants = {}, {}, []
        lists: list[Any] = [optimizer.param_groups for optimizer in state.optimizers.values()]
        try:
            with self.paused():
                for obj in (self._engine, state, *state.entries().values(), *state.submodules):
                    self._watch(obj)
                for name in _GLOBAL_HOOKS:
                    self._note(Place("a hook on all modules", vars(nn.modules.module), (name,)))
                for groups in lists:
                    groups[:] = [_Group(group, self._note_setting) for group in groups]
            yield
        finally:
            for groups in lists:
                groups[:] = [each.group if isinstance(each, _Group) else each for each in groups]
            for kind, methods in self._patched.items():
                for name, method in methods.items():
                    delattr(kind, name) if method is ABSENT else setattr(kind, name, method)
            self._objects, self._patched = {}, {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What is read in here is not the step's."""
        before, self._thread.paused = self._is_paused(), True
        try:
            yield
        finally:
            self._thread.paused = before

    def places(self) -> list[Place]:
        """All that the latest trace has read or set."""
        groups = [
            Place("param_groups", vars(optimizer), ("param_groups",), deep=False)
            for optimizer in self._state.optimizers.values()
        ]
        return [first.places[0] for first in self._first.values()] + self._constants + groups

    def changed_by_step(self) -> str | None:
        """The name of something that the trace has changed, and that a replay would not."""
        for key, first in (self._tallies | self._first).items():
            now = Snapshot(first.places)
            if list(map(id, now.tensors)) != list(map(id, first.tensors)):
                return first.places[0].name
            if key in self._first and now.values != first.values:
                return first.places[0].name
        return None

    def undo(self) -> None:
        """Take back what the latest trace has changed."""
        for first in reversed([*self._tallies.values(), *self._first.values()]):
            first.put_back()

    def _is_paused(self) -> bool:
        return getattr(self._thread, "paused", False)

    def _watch(self, obj: Any) -> None:
        kind = type(obj)
        if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:  # written in C
            return
        if isinstance(obj, type | ModuleType | Tensor | _Group):
            return
        self._objects[id(obj)] = obj
        if kind not in self._patched:
            self._patch(kind)

    def _patch(self, kind: type) -> None:
        def original(name: str) -> Any:
            owns = (self._patched.get(each, vars(each)).get(name, ABSENT) for each in kind.__mro__)
            return next(method for method in owns if method is not ABSENT)

        get, set_ = original("__getattribute__"), original("__setattr__")

        def report(obj: Any, name: str, reader: FrameType | None) -> None:
            if type(obj) is kind and id(obj) in self._objects and not self._is_paused():
                with self.paused():
                    self._note_attribute(obj, name, reader)

        def __getattribute__(obj: Any, name: str) -> Any:
            report(obj, name, sys._getframe(1))
            return get(obj, name)

        def __setattr__(obj: Any, name: str, value: Any) -> None:
            report(obj, name, None)
            set_(obj, name, value)

        methods = {"__getattribute__": __getattribute__, "__setattr__": __setattr__}
        self._patched[kind] = {name: vars(kind).get(name, ABSENT) for name in methods}
        for name, method in methods.items():
            setattr(kind, name, method)

    def _note_attribute(self, obj: Any, name: str, reader: FrameType | None) -> None:
        """There is no `reader` if the attribute is about to be set."""
        if name.startswith("_Engine__") or (isinstance(obj, Optimizer) and name == "param_groups"):
            return
        if obj is self._state and name in _ADVANCING:
            self._objections.append(f"it reads state.{name}")
            return
        if reader and reader.f_code in _MODULE_LOOKUPS and name in ("__dict__", *_MODULE_TABLES):
            return
        if name == "__dict__":
            for each in list(vars(obj)):
                self._note_attribute(obj, each, None)
            return

        use = use_at(reader, name) if reader else Use(name)
        label = f"{type(obj).__name__}.{name}"
        for holder in _holders(obj, name):
            place = Place(label, holder, (name, *_keys_within(holder, use)))
            key = id(holder), name
            if reader is None and key in self._tallies:
                continue
            if use.adds and not (first := Snapshot([place])).tensors and self._is_idle(obj, name):
                self._tallies.setdefault(key, first)
            elif self._note(place) and isinstance(holder, type):
                self._note_constants(type(obj), vars(holder).get(name))
        self._note(Place(f"the class of a {type(obj).__name__}", obj, ("__class__",)))

    def _note_setting(self, group: dict[str, Any], key: str) -> None:
        if not self._is_paused():
            with self.paused():
                self._note(Place(f"the optimizer's {key}", group, (key,)))

    def _note_constants(self, kind: type, method: Any) -> None:
        """A method can read `type(self).name` or `Job.name` without a word to the instance."""
        self._constants += [
            Place(f"{each.__name__}.{name}", each, (name,))
            for name in names_used(method)
            if any(type(vars(each).get(name, ABSENT)) in PLAIN for each in kind.__mro__)
            for each in kind.__mro__[:-1]
        ]

    def _note(self, place: Place) -> bool:
        """Returns whether the place is new."""
        key = id(place.holder), place.keys
        if key in self._first:
            return False
        self._first[key] = Snapshot([place])
        for obj in self._first[key].objects:
            self._watch(obj)
        return True

    def _is_idle(self, obj: Any, name: str) -> bool:
        """Whether no hook or method looks at what the step adds up there. Replays add nothing."""
        kinds = {*type(obj).__mro__, *type(self._engine).__mro__}
        own = [kind for kind in kinds if kind.__module__.split(".")[0] not in ("torch", "tpuloop")]
        return not any(name in names_used(each) for kind in own for each in vars(kind).values())


class _Group(MutableMapping[str, Any]):
    """Stands in for a parameter group, to tell whether a step reads the rate."""

    def __init__(self, group: dict[str, Any], note: Callable[[dict[str, Any], str], None]) -> None:
        self.group, self._note = group, note

    def __getitem__(self, key: str) -> Any:
        self._note(self.group, key)
        return self.group[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.group[key] = value

    def __delitem__(self, key: str) -> None:
        del self.group[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.group)

    def __len__(self) -> int:
        return len(self.group)


def _holders(obj: Any, name: str) -> Iterator[Any]:
    """Where Python looks for an attribute, as far as the one that has it."""
    if name == "__class__":
        return
    if isinstance(getattr(type(obj), name, None), MemberDescriptorType):
        yield obj
        return
    attributes = getattr(obj, "__dict__", {})
    tables = [attributes[each] for each in _MODULE_TABLES] if isinstance(obj, nn.Module) else []
    if found := [table for table in (attributes, *tables) if name in table]:
        yield found[0]
        return
    yield attributes
    for kind in type(obj).__mro__[:-1]:
        yield kind
        if name in vars(kind):
            return
    yield from tables


def _keys_within(holder: Any, use: Use) -> Iterator[Any]:
    """The keys by which the reader goes on into plain dicts and namespaces."""
    value: Any = holder.get(use.name) if isinstance(holder, dict) else None
    for access, key in use.keys:
        if access == "." and type(value) is SimpleNamespace and not key.startswith("__"):
            value = vars(value).get(key)
        elif access == "[]" and type(value) in _DICTS:
            value = value.get(key)
        else:
            return
        yield key
