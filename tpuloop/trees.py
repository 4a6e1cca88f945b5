"""Nests of tuples, lists, mappings and dataclasses: take their tensors out, and put others back."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

_LEAVES = frozenset([type(None), bool, int, float, str])  # the checks for other types are slow


@dataclasses.dataclass(frozen=True)
class _Gap:
    number: int


@dataclasses.dataclass
class Outline:
    """A tree with numbered gaps where its tensors were."""

    tree: Any

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        return map_leaves(self.tree, _Gap, lambda gap: tensors[gap.number])

    def names(self) -> list[str]:
        """How a user would reach each tensor of a batch, such as batch['input_ids']."""
        names: dict[int, str] = {}

        def visit(value: Any, path: str) -> None:
            if isinstance(value, _Gap):
                names.setdefault(value.number, path)
                return
            for key, item in (fields_of(value) or {}).items():
                access = f".{key}" if dataclasses.is_dataclass(value) else f"[{key!r}]"
                visit(item, path + access)

        visit(self.tree, "batch")
        return list(names.values())


class Packed(NamedTuple):
    tensors: list[Tensor]
    outline: Outline
    position: Any = None  # for a stream's batch: the stream's position after it
    notes: tuple[Any, ...] = ()  # what was noticed while the batch was made
    making_s: float = 0.0
    on_host: Sequence[Tensor] = ()  # the tensors as they were made, once they have been sent

    def unpack(self) -> Any:
        return self.outline.fill(self.tensors)


def pack(tree: Any) -> Packed:
    """Split a tree into plain tensors and the rest.

    XLA's transfer skips tensor subclasses and turns tuples into lists, so it is given neither.
    """
    tensors: list[Tensor] = []
    gaps: dict[int, _Gap] = {}

    def take(tensor: Tensor) -> _Gap:
        if id(tensor) not in gaps:
            gaps[id(tensor)] = _Gap(len(tensors))
            tensors.append(tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor))
        return gaps[id(tensor)]

    return Packed(tensors, Outline(map_leaves(tree, Tensor, take)))


def tensors_in(tree: Any) -> list[Tensor]:
    """A tree's own tensors, subclasses as they are."""
    if isinstance(tree, Tensor):
        return [tree]
    return [tensor for item in (fields_of(tree) or {}).values() for tensor in tensors_in(item)]


def map_leaves(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of a tree, with each `kind` in it changed."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (tuple, list):  # the usual case, made quick
        return type(tree)([map_leaves(item, kind, change) for item in tree])
    fields = fields_of(tree)
    if fields is None:
        return tree
    return rebuild(tree, {name: map_leaves(item, kind, change) for name, item in fields.items()})


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """A container's items by index or name, or None for a leaf."""
    if type(value) in _LEAVES:
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    """A container of the same type as `like`, that holds `fields`."""
    if isinstance(like, tuple | list):
        make = getattr(like, "_make", type(like))  # a named tuple takes its items one by one
        return make(fields.values())
    if type(like) is dict or (isinstance(like, Mapping) and not isinstance(like, MutableMapping)):
        return fields
    result = copy.copy(like)
    for name, item in fields.items():
        if isinstance(result, MutableMapping):
            result[name] = item
        else:
            object.__setattr__(result, name, item)  # the dataclass may be frozen
    return result
