"""Put samples together, and take a batch apart so that only plain tensors travel to the device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate


def collate(samples: Sequence[Any]) -> Any:
    """Like torch's default, but tuples stay tuples, and what cannot be stacked becomes a list."""
    first = samples[0]
    if any(sample is None for sample in samples):
        return list(samples)
    if isinstance(first, Tensor | int | float) or _is_numpy_number(first):
        return default_collate(list(samples))
    fields = _fields(first)
    if fields is None or (isinstance(first, list) and all(isinstance(x, str) for x in first)):
        return list(samples)
    rows = [_fields(sample) for sample in samples]
    if any(row is None or row.keys() != fields.keys() for row in rows):
        raise ValueError(
            "the samples of a batch differ in their fields or their lengths: "
            "make them alike, or set data.collate"
        )
    return _rebuild(first, {name: collate([row[name] for row in rows if row]) for name in fields})


@dataclasses.dataclass
class Outline:
    """A batch with numbered gaps where its tensors were."""

    batch: Any

    def names(self) -> list[str]:
        """How a user would reach each tensor, such as batch['input_ids']."""
        names: dict[int, str] = {}

        def visit(value: Any, path: str) -> None:
            if isinstance(value, _Gap):
                names.setdefault(value.number, path)
                return
            for key, item in (_fields(value) or {}).items():
                visit(
                    item, f"{path}.{key}" if dataclasses.is_dataclass(value) else f"{path}[{key!r}]"
                )

        visit(self.batch, "batch")
        return list(names.values())

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        return map_leaves(self.batch, _Gap, lambda gap: tensors[gap.number])


@dataclasses.dataclass(frozen=True)
class _Gap:
    number: int


class Packed(NamedTuple):
    tensors: list[Tensor]
    outline: Outline
    position: Any = None  # in a stream, after this batch

    def unpack(self) -> Any:
        return self.outline.fill(self.tensors)


def pack(batch: Any) -> Packed:
    """XLA's transfer skips tensor subclasses and turns tuples into lists, so it sees neither."""
    tensors: list[Tensor] = []
    gaps: dict[int, _Gap] = {}

    def take(tensor: Tensor) -> _Gap:
        if id(tensor) not in gaps:
            gaps[id(tensor)] = _Gap(len(tensors))
            tensors.append(tensor if type(tensor) is Tensor else tensor.as_subclass(torch.Tensor))
        return gaps[id(tensor)]

    return Packed(tensors, Outline(map_leaves(batch, Tensor, take)))


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of any nesting of containers, with each `kind` in it changed."""
    if isinstance(value, kind):
        return change(value)
    fields = _fields(value)
    if fields is None:
        return value
    return _rebuild(value, {name: map_leaves(item, kind, change) for name, item in fields.items()})


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _rebuild(like: Any, fields: dict[Any, Any]) -> Any:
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


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
