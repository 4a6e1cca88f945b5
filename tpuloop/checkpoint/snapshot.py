"""Take a copy of state in host memory, so that training can go on while it is written."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from tpuloop.checkpoint.encoding import encode
from tpuloop.checkpoint.manifest import Entry, StoredTensor
from tpuloop.checkpoint.slices import HostSlice


class Item(NamedTuple):
    """One object's state, to be saved under a name."""

    state: Any
    on_host: Callable[[Tensor], bool]
    per_rank: bool = False
    about: Any = None


class Device(Protocol):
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


def take(items: Mapping[str, Item], device: Device, rank: int) -> Snapshot:
    """Copy what this rank writes: its shards, its per-rank state, and on rank 0 all the rest."""
    snapshot, live = outline(items, rank)
    for key, (tensor, _) in live.items():
        snapshot.tensors[key].sharded = device.is_sharded(tensor)
    keys = [key for key, (_, own) in live.items() if own or snapshot.tensors[key].sharded]
    copies = device.snapshot([live[key][0] for key in keys])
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
