"""XLA SPMD: one program over all chips, run by one process on each host."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tpuloop.backends.device import Device
from tpuloop.backends.layout import Layout
from tpuloop.backends.replicated import equalize
from tpuloop.backends.xla import pod, private
from tpuloop.checkpoint.slices import Box, HostSlice
from tpuloop.distributed.group import Group
from tpuloop.trees import Packed

_AXIS = "chips"
_READS = Tensor.tolist, Tensor.cpu, Tensor.numpy, Tensor.item, Tensor.__int__, Tensor.__float__
# The tiles along each dimension, and then their chips: listed, or as a transposed range.
_SHARDING = re.compile(r"{devices=\[([\d,]+)\](?:([\d,]+)|<=\[([\d,]+)\](?:T\(([\d,]+)\))?)")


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
            self._mark(parameter, self._split_dim(parameter.shape) if self.shards else None)
        for buffer in module.buffers():
            self._mark(buffer, None)

    def on_device(self, whole: Tensor, blank: Tensor) -> Tensor:
        split, like = self._split_dim(blank.shape) if self.shards else None, None
        if split is not None:
            counts = ",".join(str(self.chips if n == split else 1) for n in range(blank.dim()))
            like = f"{{devices=[{counts}]<=[{self.chips}]}}"
        everything = Box.whole(blank.shape)
        parts = [whole[box.within(everything)] for box in self.boxes(blank.shape, like)]
        copies = [torch.empty(part.shape, dtype=blank.dtype).copy_(part) for part in parts]
        return self.assemble(copies, blank.shape, like)

    def _mark(self, tensor: Tensor, split: int | None) -> None:
        private.mark_sharding(tensor, self._mesh.get_op_sharding(_partition(tensor.dim(), split)))

    def _split_dim(self, shape: Sequence[int]) -> int | None:
        """The first dimension that divides evenly, or else the longest, unless it is too short."""
        if not shape or 0 in shape or max(shape) < self.chips:
            return None
        even = [dim for dim, size in enumerate(shape) if size % self.chips == 0]
        return even[0] if even else list(shape).index(max(shape))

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
        return _ReadingShards() if self.group.size == 1 else contextlib.nullcontext()

    def check_batch(self, batch: Packed) -> None:
        if self.group.size > 1:
            pod.check_batch(self.group, batch)

    def on_one_rank(self, hook: str) -> contextlib.AbstractContextManager[object]:
        return pod.on_one_host(hook) if self.group.size > 1 else contextlib.nullcontext()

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


class _ReadingShards(TorchFunctionMode):
    """XLA gathers a sharded tensor for the host with a program that it compiles at every read."""

    def __torch_function__(self, call: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        to_host = call is Tensor.to and any(map(_is_host, (*args, *kwargs.values())))
        if (to_host or call in _READS) and args[0].device.type == "xla":
            if private.is_pending(args[0]):
                torch_xla.sync(reset_scope=False)
            args = *private.fetch([args[0]]), *args[1:]
        return call(*args, **kwargs)


def _is_host(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value) == "cpu"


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
