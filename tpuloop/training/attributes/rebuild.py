"""Apply the records of changes.py to the objects that a launch has built."""

import collections
import copy
import enum
import functools
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tpuloop import values
from tpuloop.state import State
from tpuloop.training.attributes.changes import Record, can_be_made, default_of
from tpuloop.training.attributes.graph import Graph, Node, path_to, set_fields
from tpuloop.values import ABSENT, is_scalar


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
        return next(filter(can_be_made, kinds), None)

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
            now = built.get(name, default_of(obj, name))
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
            is_plain = is_scalar(built) or isinstance(built, list | dict)
            is_new = edit["was"] is None and name not in vars(obj)
            if is_new or not is_plain or repr(built) == repr(edit["was"]):
                setattr(obj, name, value)
