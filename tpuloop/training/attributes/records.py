"""How a graph of objects differs from the one that was built, in plain values.

`Changes` makes these records for a save, and `Rebuild` applies them at a resume.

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
import copy
import enum
import functools
import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tpuloop import redact, values
from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.errors import CheckpointError
from tpuloop.state import State
from tpuloop.training.attributes.graph import Graph, Node, has_attributes_too, path_to, set_fields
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
            old = _default_of(node.value, name) if old is ABSENT else old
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
            if not _can_be_made(kind) or "state" in record:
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


def _default_of(obj: Any, name: Any) -> Any:
    """What an attribute reads as before it is first set."""
    is_object = isinstance(name, str) and not isinstance(obj, values.CONTAINERS)
    return getattr(type(obj), name, ABSENT) if is_object else ABSENT


def _can_be_made(kind: type) -> bool:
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


class Rebuild:
    """What the job no longer has is left out. A scalar that is now built differently stays."""

    @torch.no_grad()
    def __init__(self, built: Graph, records: dict[str, Record]) -> None:
        self._built, self._records = built, records
        self._class = functools.cache(self._find_class)
        self._made: dict[str, Any] = {}
        self.kept: list[str] = []  # the paths of those scalars
        self.missing: list[str] = []  # and of the objects that could not be made
        for path in records.keys() & built.by_path.keys():
            self._object(path)
        for node in built.nodes.values():  # a copy takes the place of the built one
            if node.path not in records and any(map(self._is_copied, node.fields.values())):
                self._fill(node.value, node, {})

    def _is_copied(self, value: Any) -> bool:
        node = self._built.nodes.get(id(value))
        return node is not None and "copy" in self._records.get(node.path, {})

    def _resolve(self, field: Any) -> Any:
        return self._object(field[0]) if isinstance(field, list) else field

    def _object(self, path: str) -> Any:
        if path in self._made:
            return self._made[path]
        node, record = self._built.by_path.get(path), self._records.get(path)
        if record is None or (node is None and not path.startswith("new ")):
            return node.value if node else ABSENT
        if node is None:
            obj = self._new(path, record)
        else:
            obj = copy.copy(node.value) if "copy" in record else node.value
        self._made[path] = obj
        if obj is not ABSENT and not isinstance(obj, tuple | frozenset | enum.Enum):
            obj = self._made[path] = self._load(obj, node, record)
            self._fill(obj, node, record)
            for name, field in record.get("attributes", []):
                if (value := self._resolve(field)) is not ABSENT:
                    vars(obj)[name] = value
        return obj

    def _new(self, path: str, record: Record) -> Any:
        if "view of" in record:
            return _view(self._resolve(record["view of"]), record.get("place"))
        if "method" in record:
            owner = self._resolve(record["of"])
            is_method = isinstance(getattr(type(owner), record["method"], None), types.FunctionType)
            return getattr(owner, record["method"]) if is_method else ABSENT
        if "value" in record:
            return nn.Parameter(record["value"], False) if "type" in record else record["value"]
        kind: Any = type(record["empty"]) if "empty" in record else self._class(record["type"])
        if kind is None:
            self.missing.append(path.removeprefix("new "))
            return ABSENT
        if issubclass(kind, tuple | frozenset):
            items = record.get("items") or [self._resolve(item) for _, item in record["fields"]]
            builtin: Any = tuple if issubclass(kind, tuple) else frozenset
            return ABSENT if any(each is ABSENT for each in items) else builtin.__new__(kind, items)
        if issubclass(kind, enum.Enum):
            return kind.__members__.get(record["member"], ABSENT)
        if "generator" in record:
            is_bits = issubclass(kind, np.random.BitGenerator)
            return np.random.Generator(kind(0)) if is_bits else kind()
        if "empty" in record:
            return record["empty"]
        base = next((each for each in values.CONTAINERS if issubclass(kind, each)), object)
        obj = (kind if issubclass(kind, types.SimpleNamespace) else base).__new__(kind)
        if isinstance(obj, nn.Module):
            nn.Module.__init__(obj)
        if isinstance(obj, collections.deque):
            collections.deque.__init__(obj, (), record.get("maxlen"))
        return obj

    def _find_class(self, name: str) -> Any:
        """Only a class that the job has imported. Its script may now run under another name."""
        module, _, name = name.partition(":")
        # A notebook may still have older classes of that name, so those in use come first.
        at_hand = [type(node.value) for node in self._built.nodes.values()]
        kinds = [kind for kind in [*at_hand, *_all_classes()[::-1]] if kind.__qualname__ == name]
        exact = [kind for kind in kinds if kind.__module__ == module]
        kinds = exact or [kind for kind in kinds if values.is_users(kind.__module__)]
        return next(filter(_can_be_made, kinds), None)

    def _load(self, obj: Any, node: Node | None, record: Record) -> Any:
        if "generator" in record and values.is_generator(obj):
            values.set_generator_state(obj, record["generator"])
        elif "state" in record and hasattr(obj, "load_state_dict"):
            obj.load_state_dict(record["state"])
        elif "items" in record and isinstance(obj, values.CONTAINERS):
            values.set_items(obj, values.items_of(record["items"]))
        elif "value" in record and node and node.kind == "contents":
            return _overwritten(obj, record["value"])
        return obj

    def _fill(self, obj: Any, node: Node | None, record: Record) -> None:
        built = node.fields if node and "items" not in record else {}
        if "items" in record and not record.get("fields"):
            return
        fields = {name: self._successor(item) for name, item in built.items()}
        for name in record.get("gone", []):
            fields.pop(self._resolve(name), None)
        for number, (name, field, *was) in enumerate(record.get("fields", [])):
            name, value = self._resolve(name), self._resolve(field)
            now = built.get(name, _default_of(obj, name))
            if (
                node
                and was
                and now is not ABSENT
                and (not values.is_scalar(now) or [values.digest(now)] != was)
            ):
                self.kept.append(path_to(node.path, obj, name, number))
            elif name is not ABSENT and value is not ABSENT:
                fields[name] = value
        order = [self._resolve(name) for name in record.get("order", [])]
        fields = {name: fields[name] for name in order if name in fields} | fields
        if (fields or built) and not isinstance(obj, tuple):
            set_fields(obj, built, fields)

    def _successor(self, value: Any) -> Any:
        node = self._built.nodes.get(id(value))
        return self._object(node.path) if node and self._is_copied(value) else value


def _view(base: Any, place: list[Any] | None) -> Any:
    """`place` has the shape, the strides and the offset, unless it is a view of the whole."""
    if place is None or not isinstance(base, Tensor | np.ndarray):
        return base.detach() if isinstance(base, Tensor) else ABSENT
    shape, strides, offset = place
    if isinstance(base, Tensor):
        return base.as_strided(shape, strides, base.storage_offset() + offset)
    return np.ndarray(shape, base.dtype, base, offset, strides)


def _overwritten(built: Any, saved: Any) -> Any:
    """In place, since an optimizer or a dataset may hold it too."""
    if isinstance(built, np.ndarray):
        if (built.shape, built.dtype) != (saved.shape, saved.dtype):
            return built
        built[...] = saved
    elif (built.shape, built.dtype) != (saved.shape, saved.dtype) or 0 in built.stride():
        built.data = saved.to(built.device)
    else:
        with torch.inference_mode(built.is_inference()), torch.no_grad():
            built.copy_(saved)
    return built


def _all_classes() -> list[type]:
    found: dict[type, None] = {}
    pending: list[type] = [object]
    while pending:
        direct: list[type] = type.__subclasses__(pending.pop())
        new = [kind for kind in direct if kind not in found]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)


@torch.no_grad()
def apply_edits(state: State, edits: dict[Any, Any]) -> None:
    """Checkpoints of 0.2 have what hooks changed on modules as the model's "edits"."""
    objects = state.entries() | {f"placed module {n}": m for n, m in enumerate(state.placed)}
    for owner, obj in list(objects.items()):
        objects |= obj.named_modules(prefix=owner) if isinstance(obj, nn.Module) else ()
    for (_, path, name), edit in edits.items():
        obj, value = objects.get(path), edit["value"]
        if name.endswith(".requires_grad"):
            obj, name = getattr(obj, name.partition(".")[0], None), "requires_grad"
        built = getattr(obj, name, None)
        if isinstance(value, Tensor):
            if isinstance(built, Tensor) and built.shape == value.shape:
                setattr(
                    obj, name, built.copy_(value) if edit["in place"] else value.to(built.device)
                )
        elif obj is not None:
            is_plain = values.is_scalar(built) or isinstance(built, list | dict)
            is_new = edit["was"] is None and name not in vars(obj)
            if is_new or not is_plain or repr(built) == repr(edit["was"]):
                setattr(obj, name, value)
