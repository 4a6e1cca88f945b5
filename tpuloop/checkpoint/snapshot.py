"""Take a copy of state in host memory, so that training can go on while it is written."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.manifest import Entry, StoredTensor
from tpuloop.checkpoint.slices import HostSlice


class Item(NamedTuple):
    """One object's state, to be saved under a name."""

    state: Any
    on_host: Callable[[Tensor], bool]
    per_rank: bool = False
    about: Any = None


class Layout(Protocol):
    """What saving needs from a back end."""

    def is_sharded(self, tensor: Tensor) -> bool: ...

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]: ...


@dataclasses.dataclass
class Snapshot:
    """This rank's part of a checkpoint."""

    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    tensors: dict[str, StoredTensor] = dataclasses.field(default_factory=dict)
    slices: dict[str, list[HostSlice]] = dataclasses.field(default_factory=dict)
    parameters: set[str] = dataclasses.field(default_factory=set)  # keys that must be finite


def state_of(obj: Any) -> Any:
    if isinstance(obj, nn.Module) and _takes_keep_vars(obj.state_dict):
        return obj.state_dict(keep_vars=True)  # the tensors themselves, so that ties show
    if isinstance(obj, LRScheduler):
        return _without_functions(obj.state_dict())
    return obj.state_dict()


def arguments_of(obj: Any) -> Any:
    """The settings of an optimizer, or of a scheduler that has not run yet. Else None."""
    if isinstance(obj, Optimizer):
        skipped = ("params", "param_names")
        groups = [{k: v for k, v in g.items() if k not in skipped} for g in obj.param_groups]
        return copy.deepcopy(groups)
    return copy.deepcopy(state_of(obj)) if isinstance(obj, LRScheduler) else None


def take(items: Mapping[str, Item], layout: Layout, rank: int) -> Snapshot:
    """Copy what this rank writes: its shards, its per-rank state, and on rank 0 all the rest."""
    snapshot, live = outline(items, rank)
    for key, (tensor, _) in live.items():
        snapshot.tensors[key].sharded = layout.is_sharded(tensor)
    keys = [key for key, (_, own) in live.items() if own or snapshot.tensors[key].sharded]
    copies = layout.snapshot([live[key][0] for key in keys])
    snapshot.slices = dict(zip(keys, copies, strict=True))
    return snapshot


def outline(
    items: Mapping[str, Item], rank: int
) -> tuple[Snapshot, dict[str, tuple[Tensor, bool]]]:
    """Encode the state, or refuse it, without reading a tensor.

    Also returns each key's tensor, and whether this rank writes it when it is not sharded.
    """
    snapshot = Snapshot()
    live: dict[str, tuple[Tensor, bool]] = {}
    keys: dict[tuple[int, bool], str] = {}  # a tied tensor is stored once, under its first name

    def add(name: str, item: Item) -> Entry:
        def store(path: str, tensor: Tensor) -> str:
            if (id(tensor), item.per_rank) not in keys:
                key = path.encode("utf-8", "backslashreplace").decode()
                while key in live:
                    key += "'"
                keys[id(tensor), item.per_rank] = key
                live[key] = tensor, item.per_rank or rank == 0
                snapshot.tensors[key] = StoredTensor(
                    dtype=str(tensor.dtype).removeprefix("torch."),
                    shape=list(tensor.shape),
                    host=item.on_host(tensor),
                    slices=[],
                )
                if isinstance(tensor, nn.Parameter):
                    snapshot.parameters.add(key)
            return keys[id(tensor), item.per_rank]

        root = f"{name}@{rank}" if item.per_rank else name
        tree, about = encode(item.state, root, store), encode(item.about, f"{root}#about", store)
        return Entry(trees=[tree], per_rank=item.per_rank, about=about)

    snapshot.entries = {name: add(name, item) for name, item in items.items()}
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
