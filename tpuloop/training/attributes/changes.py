"""Describe how a graph of objects differs from the one that was built, in plain values.

There is a record for each object that has changed or is new. Its key is the object's path, such as
`self.weights`, after `new ` if it was not built. These keys of a record are part of the format:

- `fields`: for each, a name, a value, and a checksum of the scalar that was built there. A value
  is a scalar, or a list of one path, which names an object. `gone` and `order` have names.
- `value`, `items`, `state` or `generator`: the object's contents.
- `type` or `empty`: what a new object is made from, with its `maxlen`, `member` or `attributes`.
- `view of` and `place`, for a part of another array; `method` and `of`, for a bound method.
- `copy`: it has replaced the built object, which others may still hold.
"""

import collections
import enum
import functools
import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from tpuloop import redact, values
from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.errors import CheckpointError
from tpuloop.training.attributes.graph import Graph, Node, has_attributes_too, path_to
from tpuloop.values import ABSENT

Record = dict[str, Any]
_DEEPEST = 100  # of new objects inside each other
_PLAIN = dict, list, tuple, set, frozenset, collections.OrderedDict, collections.Counter


class _CannotStore(Exception):
    """Its argument is the object."""


class Changes:
    """`is_as_built` says that a built object's contents need not be saved."""

    def __init__(self, built: Graph, now: Graph, is_as_built: Callable[[Node], bool]) -> None:
        self._built, self._now, self._is_as_built = built, now, is_as_built
        self.records: dict[str, Record] = {}
        self.owners: dict[str, str] = {}  # of each record
        self.lost: dict[str, Any] = {}  # the changes that cannot be stored, by path
        self._incomplete: set[str] = set()  # the owners of those
        self._new: dict[int, str] = {}
        self._origins = self._find_origins()
        for key, origin in self._origins.items():
            self._describe_built(now.nodes[key], origin)
        for path in [path for path, owner in self.owners.items() if owner in self._incomplete]:
            self._drop_private_fields(path)

    def _find_origins(self) -> dict[int, Node]:
        """For each object, the built one to restore it from: itself, or one that it replaced."""
        built, now = self._built.nodes, self._now.nodes
        origins = {k: built[k] for k in now if k in built and _is_alike(built[k], now[k])}
        taken = set(origins)
        for key, node in now.items():
            for name, item in node.fields.items() if key in origins else ():
                old = built.get(id(origins[key].fields.get(name)))
                if old is None or id(old.value) in taken or id(item) in origins:
                    continue
                new = now.get(id(item))
                if new and _is_alike(old, new) and _can_stand_for(old, item):
                    origins[id(item)] = old
                    taken.add(id(old.value))
        return origins

    def _describe_built(self, node: Node, origin: Node) -> None:
        record: Record = {}
        is_same = node.value is origin.value
        if not is_same and not _is_loaded_in_place(node):
            record["copy"] = True  # others may hold the built one
        try:
            has_contents = "contents" in (node.kind, origin.kind)
            if has_contents and not (is_same and self._is_as_built(origin)):
                record |= self._contents(node, 0)
            if not (has_contents and isinstance(node.value, values.CONTAINERS)):
                record |= self._changed_fields(node, origin)
        except _CannotStore as error:
            self._lose(node.path, node, error)
            return
        if record:
            self.records[origin.path], self.owners[origin.path] = record, node.owner

    def _changed_fields(self, node: Node, origin: Node) -> Record:
        changed, was = {}, {}
        for number, (name, item) in enumerate(node.fields.items()):
            old = origin.fields.get(name, ABSENT)
            if self._is_unchanged(item, old):
                continue
            try:
                changed[name] = self._field(name, item, node, 0)
            except _CannotStore as error:
                if isinstance(node.value, list | collections.deque):  # the other items would move
                    raise
                self._lose(path_to(node.path, node.value, name, number), node, error)
                continue
            old = default_of(node.value, name) if old is ABSENT else old
            was[name] = [values.digest(old)] if values.is_scalar(old) else []
        gone = [name for name in origin.fields if name not in node.fields]
        record: Record = {"gone": [self._refer(name, node, 0) for name in gone]} if gone else {}
        if changed:
            record["fields"] = [[*changed[name], *was[name]] for name in changed]
        kept = [name for name in origin.fields if name in node.fields]
        if isinstance(node.value, dict) and list(node.fields)[: len(kept)] != kept:
            record["order"] = [self._refer(name, node, 0) for name in node.fields]
        return record

    def _is_unchanged(self, item: Any, old: Any) -> bool:
        if values.is_scalar(item):
            return item is old or (values.is_scalar(old) and repr(item) == repr(old))
        return id(item) in self._origins and self._origins[id(item)].value is old

    def _field(self, name: Any, item: Any, holder: Node, depth: int) -> list[Any]:
        is_named = name != "token" and redact.is_secret((str(name),), item)  # that may be a word
        if isinstance(item, str) and (is_named or redact.scrub(item) != item):
            raise _CannotStore(item)
        return [self._refer(name, holder, depth), self._refer(item, holder, depth)]

    def _refer(self, value: Any, holder: Node, depth: int) -> Any:
        if values.is_scalar(value):
            return value
        if id(value) in self._origins:
            return [self._origins[id(value)].path]
        built = self._built.nodes.get(id(value))
        if built and built.kind in ("fixed", "foreign"):
            return [built.path]
        if id(value) not in self._new:
            self._now.add(f"{holder.path}[...]", holder.owner, value)  # a key, or a row of data
            node = self._now.nodes[id(value)]
            path = self._new[id(value)] = f"new {node.path}"
            try:
                self.records[path], self.owners[path] = self._describe_new(node, depth), node.owner
            except _CannotStore:
                del self._new[id(value)]
                raise
        return [self._new[id(value)]]

    def _describe_new(self, node: Node, depth: int) -> Record:
        value, kind = node.value, type(node.value)
        if isinstance(value, enum.Enum):
            return {"type": _name(kind), "member": value.name}
        if kind is types.MethodType and hasattr(type(value.__self__), value.__name__):
            return {"method": value.__name__, "of": self._refer(value.__self__, node, depth + 1)}
        is_view = node.kind == "loaded" and isinstance(value, Tensor | np.ndarray)
        weight = self._now.weights.get(values.memory_of(value))
        if kind is Tensor and id(weight) in self._origins and value.is_set_to(weight):
            return {"view of": self._refer(weight, node, depth)}
        if view := self._as_view(node, depth):
            return view
        if depth > _DEEPEST or not (is_view or node.kind in ("fields", "contents")):
            raise _CannotStore(value)
        record = {} if node.kind == "fields" else self._contents(node, depth)
        if isinstance(value, values.CONTAINERS) and (empty := _empty(value)) is not None:
            record["empty"] = empty
        elif isinstance(value, nn.Parameter):
            record["type"] = _name(nn.Parameter)
        elif kind not in (Tensor, np.ndarray) and not hasattr(kind, "placements"):
            if not can_be_made(kind) or "state" in record:
                raise _CannotStore(value)
            record["type"] = _name(kind)
        if isinstance(value, np.random.Generator):
            record["type"] = _name(type(value.bit_generator))
        if has_attributes_too(value):
            record["attributes"] = self._all_fields(vars(value), node, depth)
        if isinstance(value, collections.deque):
            record["maxlen"] = value.maxlen
        return {"fields": self._all_fields(node.fields, node, depth)} | record

    def _as_view(self, node: Node, depth: int) -> Record | None:
        """A part of an array or a tensor that is saved too must stay a part of it."""
        value = node.value
        if node.kind != "contents" or type(value) not in (Tensor, np.ndarray) or 0 in value.shape:
            return None
        whole = self._wholes.get((values.memory_of(value), value.dtype))
        if whole is None or whole is value:
            return None
        (start, end), (first, last) = _span(whole), _span(value)
        if not start <= first < last <= end:
            return None
        if isinstance(value, Tensor):
            place = [value.stride(), first - start]
        else:
            place = [value.strides, value.ctypes.data - start]
        base = self._refer(whole, node, depth + 1)
        return {"view of": base, "place": [tuple(value.shape), *place]}

    @functools.cached_property
    def _wholes(self) -> dict[tuple[int, Any], Any]:
        """The largest contiguous array or tensor in each piece of memory."""
        held = (each.value for each in self._now.nodes.values() if each.kind == "contents")
        whole = [
            each
            for each in held
            if (type(each) is Tensor and each.is_contiguous())
            or (type(each) is np.ndarray and each.flags.c_contiguous)
        ]
        whole.sort(key=lambda each: math.prod(each.shape))
        return {(values.memory_of(each), each.dtype): each for each in whole}

    def _all_fields(self, fields: Mapping[Any, Any], node: Node, depth: int) -> list[Any]:
        return [self._field(name, item, node, depth + 1) for name, item in fields.items()]

    def _contents(self, node: Node, depth: int) -> Record:
        value = node.value
        if isinstance(value, Tensor):
            return {"value": value if value.is_leaf else value.detach()}
        if values.is_generator(value):
            return {"generator": values.generator_state(value)}
        if isinstance(value, values.CONTAINERS):
            items = values.items_of(value)
            plain = items if isinstance(value, dict) else list(items.values())
            if _can_be_stored(plain):
                return {"items": plain}
            return {"items": [], "fields": self._all_fields(items, node, depth)}
        record = {"value": value} if isinstance(value, np.ndarray) else {"state": state_of(value)}
        if not _can_be_stored(record):
            raise _CannotStore(value)
        return record

    def _lose(self, path: str, node: Node, error: _CannotStore) -> None:
        self.lost[path] = error.args[0]
        self._incomplete.add(node.owner)

    def _drop_private_fields(self, path: str) -> None:
        """A library's flag may say that it has added a hook or a cache, and must not come alone."""
        record, origin = self.records[path], self._built.by_path.get(path)
        if origin and isinstance(origin.value, nn.Module):
            record["fields"] = [each for each in record.get("fields", []) if each[0][:1] != "_"]


def default_of(obj: Any, name: Any) -> Any:
    """What an attribute reads as before it is first set."""
    is_object = isinstance(name, str) and not isinstance(obj, values.CONTAINERS)
    return getattr(type(obj), name, ABSENT) if is_object else ABSENT


def can_be_made(kind: type) -> bool:
    """Whether a resume may make one from a checkpoint, which it does without running its code."""
    if issubclass(kind, (*values.GENERATORS, np.random.BitGenerator)):
        return not values.is_users(kind.__module__)
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or issubclass(kind, enum.Enum) or values.is_record(kind)


def _span(value: Any) -> tuple[int, int]:
    """Where its values lie: in a tensor's storage, or for an array in bytes."""
    is_tensor = isinstance(value, Tensor)
    first, unit = (value.storage_offset(), 1) if is_tensor else (value.ctypes.data, value.itemsize)
    strides = value.stride() if is_tensor else value.strides
    reach = [(size - 1) * stride for size, stride in zip(value.shape, strides, strict=True)]
    return first + sum(min(n, 0) for n in reach), first + sum(max(n, 0) for n in reach) + unit


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _is_alike(built: Node, now: Node) -> bool:
    """A view that has come apart from its weight must not be restored into that weight."""
    return (built.kind == "loaded") == (now.kind == "loaded")


def _can_stand_for(old: Node, new: Any) -> bool:
    if (
        type(old.value) is not type(new)
        or isinstance(new, tuple | frozenset)
        or has_attributes_too(new)
    ):
        return False
    if isinstance(new, Tensor | np.ndarray):
        return old.kind == "loaded" or (
            isinstance(new, nn.Parameter) and new.shape == old.value.shape
        )
    return old.kind in ("fields", "contents", "loaded") and not values.is_generator(new)


def _is_loaded_in_place(node: Node) -> bool:
    """Optimizers and State hold the built one, so that must be the one that is restored."""
    return (
        node.kind == "loaded"
        or isinstance(node.value, nn.Module | Tensor)
        or hasattr(type(node.value), "load_state_dict")
    )


def _empty(container: Any) -> Any:
    """An empty one of its type, if a checkpoint can hold that."""
    kind = type(container)
    if kind is collections.deque:
        return kind(maxlen=container.maxlen)
    if kind is collections.defaultdict:
        empty: Any = kind(container.default_factory)
        return empty if _can_be_stored(empty) else None
    return kind() if kind in _PLAIN else None


def _can_be_stored(value: Any) -> bool:
    try:
        encode(value, "", lambda *_: "")
    except CheckpointError:
        return False
    return True
