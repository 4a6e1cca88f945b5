"""Take a copy of state in host memory, so that training can go on while it is written."""

import collections
import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.checkpoint.encoding import decode, encode
from tpuloop.checkpoint.manifest import Entry, File, StoredTensor
from tpuloop.checkpoint.read import Ref
from tpuloop.checkpoint.slices import HostSlice, raw
from tpuloop.errors import CheckpointError
from tpuloop.state import ATTRIBUTES

_Live = dict[str, tuple[Tensor, "Item"]]
_WORTH_SHARING = 2**16  # bytes


class Item(NamedTuple):
    """One object's state, to be saved under a name."""

    state: Any
    on_host: Callable[[Tensor], bool]
    per_rank: bool = False
    about: Any = None
    is_equal: Callable[[Tensor], bool] = lambda _: False  # whether all ranks have these values
    is_shared: Callable[[Tensor], bool] = lambda _: False  # stored once, though it is `per_rank`


@dataclasses.dataclass
class Snapshot:
    """This rank's part of a checkpoint."""

    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    tensors: dict[str, StoredTensor] = dataclasses.field(default_factory=dict)
    slices: dict[str, list[HostSlice]] = dataclasses.field(default_factory=dict)
    parameters: set[str] = dataclasses.field(default_factory=set)  # keys that must be finite
    next_batch: dict[str, str] = dataclasses.field(default_factory=dict)
    files: dict[str, File] = dataclasses.field(default_factory=dict)  # those written so far
    nan: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Layout(Protocol):
    def is_sharded(self, tensor: Tensor) -> bool: ...

    def sharding_of(self, tensor: Tensor) -> str: ...

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]: ...


def state_of(obj: Any) -> Any:
    if isinstance(obj, nn.Module) and _takes_keep_vars(obj.state_dict):
        return obj.state_dict(keep_vars=True)  # the tensors themselves, so that ties show
    if isinstance(obj, LRScheduler):
        return _without_functions(obj.state_dict())
    return obj.state_dict()


def arguments_of(obj: Any) -> Any:
    """The settings of an optimizer, or of a scheduler that has not run yet. Else None."""
    if isinstance(obj, Optimizer):
        groups = []
        for group in obj.param_groups:
            groups.append({k: v for k, v in group.items() if k not in ("params", "param_names")})
        return copy.deepcopy(groups)
    return copy.deepcopy(state_of(obj)) if isinstance(obj, LRScheduler) else None


def take(items: Mapping[str, Item], layout: Layout, rank: int, ranks: int = 1) -> Snapshot:
    """Copy what this rank writes: its shards, its per-rank state, its share of what all `ranks`
    have, and on rank 0 all the rest.
    """
    snapshot, live = outline(items, rank)
    written, loads = {}, [0] * ranks
    for key, (tensor, item) in live.items():
        snapshot.tensors[key].sharded = layout.is_sharded(tensor)
        snapshot.tensors[key].sharding = layout.sharding_of(tensor)
        is_whole = not (item.per_rank or snapshot.tensors[key].sharded)
        writer = 0 if is_whole else rank
        if ranks > 1 and is_whole and item.is_equal(tensor) and tensor.nbytes >= _WORTH_SHARING:
            writer = loads.index(min(loads))
            loads[writer] += tensor.nbytes
        if writer == rank:
            written[key] = tensor
    snapshot.slices = dict(zip(written, layout.snapshot(list(written.values())), strict=True))
    return snapshot


def outline(items: Mapping[str, Item], rank: int) -> tuple[Snapshot, _Live]:
    """Encode the state, or refuse it, without reading a tensor."""
    snapshot = Snapshot()
    live: _Live = {}
    keys: dict[tuple[int, bool], str] = {}  # a tied tensor is stored once, under its first name

    def store(item: Item, path: str, tensor: Tensor) -> str:
        if item.is_shared(tensor):
            item, path = item._replace(per_rank=False), path.replace(f"@{rank}", "", 1)
        identity = id(tensor), item.per_rank
        if identity not in keys:
            key = path.encode("utf-8", "backslashreplace").decode()
            while key in live:
                key += "'"
            keys[identity] = key
            live[key] = tensor, item
            dtype = str(tensor.dtype).removeprefix("torch.")
            snapshot.tensors[key] = StoredTensor(
                dtype=dtype, shape=list(tensor.shape), host=item.on_host(tensor), slices=[]
            )
            if not tensor.is_contiguous():
                dims = range(tensor.dim())
                snapshot.tensors[key].order = sorted(dims, key=tensor.stride, reverse=True)
            if isinstance(tensor, nn.Parameter):
                snapshot.parameters.add(key)
        return keys[identity]

    for name, item in items.items():
        root = f"{name}@{rank}" if item.per_rank else name
        tree = encode(item.state, root, functools.partial(store, item))
        about = encode(item.about, f"{root}#about", functools.partial(store, item))
        snapshot.entries[name] = Entry(trees=[tree], per_rank=item.per_rank, about=about)
    return snapshot, live


def _takes_keep_vars(method: Callable[..., Any]) -> bool:
    parameters = inspect.signature(method).parameters
    return "keep_vars" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's constructor sets its functions again."""
    kept = {key: value for key, value in state.items() if not callable(value)}
    if "_schedulers" in kept:
        kept["_schedulers"] = [_without_functions(inner) for inner in kept["_schedulers"]]
    return kept


def count_nan(snapshot: Snapshot, rank: int) -> collections.Counter[str]:
    """Refuse parameters that are not finite, and count the NaN in the rest of this rank's part.

    The rest may hold either on purpose, as masks and placeholders do.
    """

    def array(key: str, dtype: np.dtype[Any], shape: list[int]) -> list[Any]:
        parts = snapshot.slices.get(key, [])
        return [np.ndarray(shape, dtype, buffer=raw(part.data)) for part in parts]

    counts = collections.Counter[str]()
    for name, entry in snapshot.entries.items():
        for path, value in _leaves(decode(entry.trees[0], Ref, array), name):
            if isinstance(value, Ref):
                counts[path] += _examine_tensor(snapshot, value.key)
            elif rank == 0 or entry.per_rank:  # all ranks hold the plain values of shared state
                counts[path] += _nan_in(value)
    # A hook may keep NaN on the engine, as a best score that is not known yet.
    counts = collections.Counter({k: n for k, n in counts.items() if not k.startswith(ATTRIBUTES)})
    return +counts  # without the zeros


def _examine_tensor(snapshot: Snapshot, key: str) -> int:
    suspects = [part.data for part in snapshot.slices.get(key, []) if not _is_finite(part.data)]
    if suspects and key in snapshot.parameters:
        raise CheckpointError(
            f"training has diverged, and {key} holds NaN or infinity (to go on past steps with bad "
            "gradients, launch again with train.skip=nonfinite)"
        )
    return sum(int(data.isnan().sum()) for data in suspects)


def _leaves(state: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Numbered items share a path, so that a list that grows is still one value."""
    if isinstance(state, Mapping):
        for key, item in state.items():
            yield from _leaves(item, f"{path}/{key}" if isinstance(key, str) else path)
    elif isinstance(state, list | tuple | set | frozenset | collections.deque):
        for item in state:
            yield from _leaves(item, path)
    else:
        yield path, state


def _nan_in(value: Any) -> int:
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
        return int(np.isnan(value).sum())
    return 0


def _is_finite(data: Tensor) -> bool:
    values = torch.view_as_real(data) if data.is_complex() else data
    if not values.is_floating_point() or not values.numel() or "float4" in str(values.dtype):
        return True  # float4 has neither NaN nor infinity
    extremes = torch.aminmax(values if values.element_size() > 1 else values.float())
    return all(map(math.isfinite, extremes))  # unlike isfinite(), this needs no copy
