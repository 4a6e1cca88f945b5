"""Python values: the tensors in a nest of them, what kind each is, and their checksums."""

import argparse
import collections
import contextlib
import copy
import ctypes
import dataclasses
import itertools
import pathlib
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import Dataset

_LEAVES = frozenset([type(None), bool, int, float, str])  # the checks for other types are slow
ABSENT: Any = object()
CONTAINERS = dict, list, tuple, set, frozenset, collections.deque
LONG = 256  # a container with more items holds data, and not settings or parts

_SCALARS = {type(None), bool, int, float, complex, str, bytes, range}
_SCALARS |= {torch.dtype, torch.device, torch.Size}
GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_GLOBAL_GENERATORS = torch.default_generator, np.random.mtrand._rand, random._inst
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclasses.dataclass(frozen=True)
class _Gap:
    number: int


@dataclasses.dataclass
class Outline:
    """A tree with numbered gaps where its tensors were."""

    tree: Any

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        return map_leaves(self.tree, _Gap, lambda gap: tensors[gap.number])

    def key(self) -> Hashable:
        """Equal for trees with equal values."""
        if type(self.tree) is tuple and all(type(each) is _Gap for each in self.tree):
            return tuple([gap.number for gap in self.tree])  # the usual case, made quick
        return pickle.dumps(self.tree)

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


class FlatTree(NamedTuple):
    """A nest of values, such as a batch, as a list of its tensors and an outline of the rest."""

    tensors: list[Tensor]
    outline: Outline
    position: Any = None  # for a stream's batch: the stream's position after it
    notes: tuple[Any, ...] = ()  # what was noticed while the batch was made
    making_s: float = 0.0
    on_host: Sequence[Tensor] = ()  # the tensors as they were made, once they have been sent

    def unflatten(self) -> Any:
        return self.outline.fill(self.tensors)


def flatten(tree: Any) -> FlatTree:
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

    return FlatTree(tensors, Outline(map_leaves(tree, Tensor, take)))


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


def blank(tensor: Tensor) -> Tensor:
    """One of its shape on the meta device. Floats become fp32, since no autocast runs there."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta", requires_grad=tensor.requires_grad)


def is_scalar(value: Any) -> bool:
    """A number, a text or the like, or a tuple of those. None can change in place."""
    if type(value) is tuple:
        return all(map(is_scalar, value))
    return type(value) in _SCALARS or isinstance(value, np.number | np.bool_ | pathlib.Path)


def is_rows(value: Any) -> bool:
    """Whether it is a long container of data, which is too slow to go through item by item."""
    if not isinstance(value, CONTAINERS) or len(value) <= LONG:
        return False
    first = next(iter(items_of(value, 1).values()))
    if isinstance(first, Tensor):
        return first.is_cpu and not isinstance(first, nn.Parameter)
    return not isinstance(first, (nn.Module, Dataset, *GENERATORS))


def is_users(module_name: str | None) -> bool:
    """Whether a module is the user's own, and not Python's, tpuloop's or an installed one."""
    package = str(module_name).partition(".")[0]
    if package == "tpuloop" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return not file.startswith(_INSTALLED)


def is_record(kind: type) -> bool:
    """Whether an object of this class is no more than its fields, unlike a file or a client."""
    if issubclass(kind, types.SimpleNamespace | argparse.Namespace | nn.Module):
        return True
    is_config = kind.__name__.endswith("Config")  # as on a Transformers model
    return is_config or dataclasses.is_dataclass(kind) or is_users(kind.__module__)


def builtin_of(container: Any) -> Any:
    """Its methods reach a container's items without running a subclass's own code."""
    return next(
        kind for kind in (collections.OrderedDict, *CONTAINERS) if isinstance(container, kind)
    )


def items_of(container: Any, most: int | None = None) -> dict[Any, Any]:
    kind = builtin_of(container)
    pairs = kind.items(container) if issubclass(kind, dict) else enumerate(kind.__iter__(container))
    return dict(itertools.islice(pairs, most))


def set_items(container: Any, items: dict[Any, Any]) -> None:
    kind = builtin_of(container)
    kind.clear(container)
    if issubclass(kind, dict):
        for key, item in items.items():
            kind.__setitem__(container, key, item)
    else:
        (kind.update if kind is set else kind.extend)(container, items.values())


def dict_of(obj: Any) -> dict[str, Any]:
    """An object's own `__dict__`, without asking its `__getattr__` if it has none."""
    return vars(obj) if type(obj).__dictoffset__ and not isinstance(obj, type) else {}


def slots_of(obj: Any) -> list[str]:
    classes = [vars(kind) for kind in type(obj).__mro__ if "__slots__" in vars(kind)]
    members = itertools.chain.from_iterable(each.items() for each in classes)
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def attributes_of(obj: Any) -> dict[str, Any]:
    return dict_of(obj) | {name: getattr(obj, name) for name in slots_of(obj) if hasattr(obj, name)}


def is_generator(value: Any) -> bool:
    """A random generator that has a state, other than the global ones, which the loop seeds."""
    if not isinstance(value, GENERATORS) or isinstance(value, random.SystemRandom):
        return False
    return value not in _GLOBAL_GENERATORS


def generator_state(generator: Any) -> Any:
    """As plain values, which a checkpoint can hold."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def is_dense(value: Any) -> bool:
    """Whether it is a tensor that has its values, each in a place of its own."""
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout is torch.strided and not (value.is_meta or value.is_quantized)


def memory_of(value: Any) -> int:
    """A number that an array or a tensor shares with its views, where its memory can be seen."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | Tensor):
        value = value.base
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    if is_dense(value) and value.device.type in ("cpu", "cuda"):
        with contextlib.suppress(RuntimeError):  # a wrapper, such as a DTensor, has none
            return value.untyped_storage().data_ptr() or id(value)
    return id(value)


def digest(value: Any, read: Callable[[Tensor], Tensor | None] = lambda _: None) -> str:
    """A checksum of all that a value holds, which is the same in any process.

    A tensor on a device counts by its shape, unless `read` gives a copy of it on the host.
    """
    total = xxhash.xxh3_64()
    pickler = _Digester(types.SimpleNamespace(write=total.update), protocol=5)
    # Without `fast`, equal values would differ by which of their parts are one object.
    pickler.fast, pickler.read, pickler.met = True, read, set()
    pickler.dump(value)
    return total.hexdigest()


class _Digester(pickle.Pickler):
    """Pickle goes through plain values quickly. All others come here, and none runs its code."""

    read: Callable[[Tensor], Tensor | None]
    met: set[int]

    def reducer_override(self, obj: Any) -> Any:
        return NotImplemented if obj is tuple else (tuple, (self._parts(obj),))

    def _parts(self, obj: Any) -> Any:
        if is_dense(obj):
            host = obj if obj.is_cpu and not hasattr(obj, "placements") else self.read(obj)
            return str(obj.dtype), *obj.shape, None if host is None else _tensor_checksum(host)
        if isinstance(obj, np.ndarray | np.generic):
            values = obj.tolist() if obj.dtype.hasobject else _array_checksum(obj)
            return obj.dtype.str, *obj.shape, values
        if is_scalar(obj) or isinstance(obj, ctypes._SimpleCData):
            return (repr(obj),)
        if is_generator(obj):
            return (generator_state(obj),)
        if isinstance(obj, CONTAINERS):
            return (items_of(obj),)
        has_fields = is_record(type(obj)) or isinstance(obj, collections.UserDict)
        if has_fields and id(obj) not in self.met:
            self.met.add(id(obj))
            return (attributes_of(obj),)
        return (type(obj).__name__,)


def _tensor_checksum(tensor: Tensor) -> int:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    as_bytes = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
    return xxhash.xxh3_64_intdigest(as_bytes.numpy().data)


def _array_checksum(array: Any) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
