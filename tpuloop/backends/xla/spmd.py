"""XLA SPMD: one program over all chips, run by one process on each host.

XLA takes on trust that a pod's hosts run the same program, so the second half checks that.
"""

import contextlib
import dataclasses
import math
import numbers
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
import xxhash
from torch import Tensor, nn

from tpuloop.backends.base import Device, Layout, Monitor, split_dim
from tpuloop.backends.replicated import equalize
from tpuloop.backends.xla import private
from tpuloop.backends.xla.patches import OnRead, before_each_fetch
from tpuloop.checkpoint.slices import Box, HostSlice, raw
from tpuloop.distributed.group import Group
from tpuloop.errors import ConfigError
from tpuloop.values import FlatTree, fields_of, flatten

_AXIS = "chips"
# The tiles along each dimension, and then their chips: listed, or as a transposed range.
_SHARDING = re.compile(r"{devices=\[([\d,]+)\](?:([\d,]+)|<=\[([\d,]+)\](?:T\(([\d,]+)\))?)")
_ABSENT = "missing", ""


class Spmd(Layout):
    """Hosts share one program, and so one seed: together they are a single replica."""

    def __init__(self, device: Device, group: Group, shard: bool) -> None:
        super().__init__(device, group)
        self.chips, self.shards = xr.global_runtime_device_count(), shard
        self.description = f", SPMD over {self.chips} devices"
        if group.size > 1:
            self.description += f" on {group.size} hosts"
        if shard:
            self.description += ", sharded"
        self._mesh = xs.Mesh(list(range(self.chips)), (self.chips,), (_AXIS,))
        self._own_chips = private.local_ordinals()

    def place(self, module: nn.Module) -> None:
        if self.group.size > 1:
            equalize(module, self.group)
        # Under SPMD nothing leaves the host before its first use, and then only as shards.
        super().place(module)
        for parameter in module.parameters():
            self._mark(parameter, split_dim(parameter.shape, self.chips) if self.shards else None)
        for buffer in module.buffers():
            self._mark(buffer, None)

    def on_device(self, whole: Tensor, blank: Tensor) -> Tensor:
        split, like = split_dim(blank.shape, self.chips) if self.shards else None, None
        if split is not None:
            counts = ",".join(str(self.chips if n == split else 1) for n in range(blank.dim()))
            like = f"{{devices=[{counts}]<=[{self.chips}]}}"
        everything = Box.whole(blank.shape)
        parts = [whole[box.within(everything)] for box in self.boxes(blank.shape, like)]
        copies = [torch.empty(part.shape, dtype=blank.dtype).copy_(part) for part in parts]
        return self.assemble(copies, blank.shape, like)

    def _mark(self, tensor: Tensor, split: int | None) -> None:
        private.mark_sharding(tensor, self._mesh.get_op_sharding(_partition(tensor.dim(), split)))

    def input_sharding(self, rows: int) -> Any:
        return _SplitRows(self._mesh, rows, several_hosts=self.group.size > 1)

    def own_rows(self, rows: Tensor) -> Tensor:
        if self.group.size == 1:
            return rows
        tiles = _tiles(rows.shape, rows) if rows.device.type == "xla" else None
        as_fed = np.arange(self.chips).reshape(-1, *[1] * (rows.dim() - 1))
        if tiles is not None and np.array_equal(tiles, as_fed):
            on_host = private.join_local_shards(rows)
        else:
            (on_host,) = self.device.read([rows])
        chunks = on_host.chunk(self.chips)
        return torch.cat([chunks[chip] for chip in self._own_chips])

    def quick_reads(self) -> contextlib.AbstractContextManager[object]:
        return OnRead(_read_shards) if self.group.size == 1 else contextlib.nullcontext()

    def check_batch(self, batch: FlatTree) -> None:
        if self.group.size > 1:
            _check_pods_batch(self.group, batch)

    def on_one_rank(self, hook: str) -> contextlib.AbstractContextManager[object]:
        return on_one_host(hook) if self.group.size > 1 else contextlib.nullcontext()

    def is_sharded(self, tensor: Tensor) -> bool:
        if tensor.device.type != "xla":
            return False
        if private.is_pending(tensor):  # as a state_dict() may be. XLA decides when it computes it
            self.device.sync()
        return private.is_sharded(tensor)

    def snapshot(self, tensors: Sequence[Tensor]) -> list[list[HostSlice]]:
        """Reading a sharded tensor whole is a collective, and compiles. Its shards are local."""
        self.device.sync()
        whole = iter(super().snapshot([each for each in tensors if not self.is_sharded(each)]))
        return [private.local_shards(t) if self.is_sharded(t) else next(whole) for t in tensors]

    def sharding_of(self, tensor: Tensor) -> str:
        """XLA shards what it computes as it sees fit, and the last bits of a step depend on it."""
        return private.sharding_of(tensor) if self.is_sharded(tensor) else ""

    def boxes(self, shape: Sequence[int], like: Any) -> list[Box]:
        tiles = _tiles(shape, like)
        if tiles is None:
            return [Box.whole(shape)]
        return [
            _tile(shape, tiles.shape, np.argwhere(tiles == chip)[0]) for chip in self._own_chips
        ]

    def assemble(self, parts: list[Tensor], shape: Sequence[int], like: Any) -> Tensor:
        tiles = _tiles(shape, like)
        if tiles is None:
            tensor = parts[0].to(self.device.torch_device)
            self._mark(tensor, None)
            return tensor
        full = _tile(shape, tiles.shape, [0] * len(shape)).shape
        sharding = xs.Mesh(tiles.flatten(), tiles.shape).get_op_sharding(tuple(range(len(shape))))
        return private.from_shards([_padded(part, full) for part in parts], sharding, shape)


def _read_shards(tensor: Tensor) -> Tensor:
    """XLA gathers a sharded tensor for the host with a program that it compiles at every read."""
    if private.is_pending(tensor):
        torch_xla.sync(reset_scope=False)
    return private.fetch([tensor])[0]


def _tiles(shape: Sequence[int], like: Tensor | str | None) -> np.ndarray | None:
    """The chip that holds each tile. An extra last dimension lists the copies of one tile."""
    if isinstance(like, Tensor):
        like = private.sharding_of(like) if like.shape == tuple(shape) else None
    match = _SHARDING.match(like or "")
    if match is None:
        return None
    counts, listed, iota, order = (_numbers(text) for text in match.groups())
    chips = np.array(listed) if listed else np.arange(math.prod(iota)).reshape(iota)
    return chips.transpose(order or range(chips.ndim)).reshape(counts)


def _numbers(text: str | None) -> list[int]:
    return [int(number) for number in text.split(",")] if text else []


def _tile(shape: Sequence[int], counts: Sequence[int], place: Sequence[int]) -> Box:
    spans = [
        Box.chunk([size], 0, int(n), count)
        for size, count, n in zip(shape, counts, place, strict=False)
    ]
    return Box(tuple(span.start[0] for span in spans), tuple(span.shape[0] for span in spans))


class _SplitRows:
    """A ShardingSpec for tensors of any rank: torch_xla's own skips those of other ranks."""

    def __init__(self, mesh: Any, rows: int, several_hosts: bool) -> None:
        self.minibatch = several_hosts  # each host then gives only its own rows
        self._mesh, self._rows = mesh, rows
        self._specs: dict[int, Any] = {}

    def xla_spec(self, tensor: Tensor) -> Any:
        rank = tensor.dim()
        if rank == 0 or len(tensor) != self._rows:
            return None
        if rank not in self._specs:
            self._specs[rank] = xs.ShardingSpec(self._mesh, _partition(rank, 0), self.minibatch)
        return self._specs[rank].xla_spec(tensor)


def _partition(rank: int, split: int | None) -> tuple[str | None, ...]:
    return tuple(_AXIS if dim == split else None for dim in range(rank))


def _padded(part: Tensor, shape: tuple[int, ...]) -> Tensor:
    if part.shape == shape:
        return part
    padded = part.new_zeros(shape)
    padded[tuple(map(slice, part.shape))] = part
    return padded


# Batches


def _check_pods_batch(hosts: Group, batch: FlatTree) -> None:
    """Hosts may differ in their rows. All else goes into the program as if it were equal."""
    own = _describe(batch)
    digest = xxhash.xxh32_intdigest(repr(sorted(own.items())).encode()) // 2
    highest, minus_lowest = hosts.all_max([digest, -digest])
    if highest == -minus_lowest:
        return
    first, *others = hosts.all_gather(own)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            (form, value), (their_form, their_value) = (
                each.get(name, _ABSENT) for each in (first, other)
            )
            if form != their_form:
                raise ConfigError(
                    f"{name} is {form} on rank 0, but {their_form} on rank {rank}. A pod's hosts "
                    "run one program, so their batches need the same fields and shapes: pad to "
                    "one length, as tpuloop.PadCollate does."
                )
            if value != their_value:
                raise ConfigError(
                    f"{name} differs between rank 0 and rank {rank}, but it has no row for each "
                    "sample, so XLA would take it to be equal on all of a pod's hosts. Make it a "
                    "tensor with a row for each sample, or work it out from the batch in loss()."
                )


def checked_monitor(hosts: Group, monitor: Monitor, step: int, batches: list[FlatTree]) -> Any:
    """A monitor that checks the step's batches first."""
    for batch in batches:
        _check_pods_batch(hosts, batch)
    return monitor(step, batches)


def _describe(batch: FlatTree) -> dict[str, tuple[str, str]]:
    """Each field's form, and its value unless that is split over the hosts."""
    split = [tensor for tensor in batch.tensors if private.is_sharded(tensor)]
    whole = [tensor for tensor in batch.tensors if not private.is_sharded(tensor)]
    with private.our_own_reads():
        copies = dict(zip(whole, private.fetch(whole), strict=True))
    share = xr.addressable_runtime_device_count() / xr.global_runtime_device_count()
    rows = round(len(split[0]) * share) if split else None

    described = {}
    for name, value in _fields(batch.unflatten(), "batch", rows):
        if isinstance(value, Tensor):
            data = raw(copies[value].contiguous()) if value in copies else b""
            form = f"a {value.dtype} tensor of the shape {list(value.shape)}"
            described[name] = form, xxhash.xxh64_hexdigest(data)
        elif isinstance(value, np.ndarray | np.generic):
            described[name] = "a plain value", repr(value.tolist())
        elif isinstance(value, numbers.Number | str | None):
            described[name] = "a plain value", repr(value)
    return described


def _fields(value: Any, name: str, rows: int | None) -> Iterator[tuple[str, Any]]:
    """The leaves of a batch, but for what stays on the host with an item for each of its rows."""
    is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    if is_sequence and len(value) == rows and not flatten(value).tensors:
        return
    inner = fields_of(value)
    if inner is None:
        yield name, value
        return
    for key, item in inner.items():
        access = f".{key}" if dataclasses.is_dataclass(value) else f"[{key!r}]"
        yield from _fields(item, name + access, rows)


# Hooks that run on one host


@contextlib.contextmanager
def on_one_host(hook: str) -> Iterator[None]:
    """Reading a tensor that is sharded, or not computed yet, runs a program on every host."""

    def check(tensors: list[Tensor]) -> None:
        on_device = [tensor for tensor in tensors if tensor.device.type == "xla"]
        if any(map(private.is_sharded, on_device)) or any(private.are_pending(on_device)):
            raise ConfigError(
                f"{hook} reads a tensor that is sharded or has yet to be computed. That takes all "
                "of a pod's hosts, and this hook runs on rank 0 alone. Write only such files as a "
                "config or a tokenizer there, and get the weights with `tpuloop export`."
            )

    def check_one(tensor: Tensor) -> Tensor:
        check([tensor])
        return tensor

    with OnRead(check_one), before_each_fetch(check):
        yield
