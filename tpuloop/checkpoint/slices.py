"""Tensors in host memory, and boxes of them: what back ends and checkpoints hand each other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash
from torch import Tensor

T = TypeVar("T")

_FETCH_BYTES = 2**20


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def chunk(cls, shape: Sequence[int], dim: int, number: int, count: int) -> "Box":
        """One of `count` chunks along `dim`. As in FSDP and XLA, the last may be short or empty."""
        step = -(-shape[dim] // count)
        first = min(number * step, shape[dim])
        start, size = [0] * len(shape), list(shape)
        start[dim], size[dim] = first, min(step, shape[dim] - first)
        return cls(tuple(start), tuple(size))

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        ends = map(min, self._ends(), other._ends())
        shape = tuple(end - first for first, end in zip(start, ends, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        spans = zip(self.start, self._ends(), outer.start, strict=True)
        return tuple(slice(first - origin, end - origin) for first, end, origin in spans)

    def _ends(self) -> list[int]:
        return [first + size for first, size in zip(self.start, self.shape, strict=True)]


class HostSlice(NamedTuple):
    start: tuple[int, ...]
    data: Tensor

    @classmethod
    def whole(cls, data: Tensor) -> "HostSlice":
        return cls((0,) * data.dim(), data)


class HostCopier:
    """Copies tensors to the host. Buffers serve save after save: fresh memory is far slower."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def copy(
        self, tensors: Sequence[Tensor], fetch: Callable[[list[Tensor]], list[Tensor]] = list
    ) -> list[Tensor]:
        """`fetch` brings a few tensors to where they can be copied from."""
        del self._buffers[len(tensors) :]
        for number, tensor in enumerate(tensors):  # all first, or fetches would leave holes between
            if number == len(self._buffers):
                self._buffers.append(torch.empty(0))
            buffer = self._buffers[number]
            if buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
                self._buffers[number] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        groups = few_at_a_time(tensors, lambda t: t.numel() * t.element_size(), _FETCH_BYTES)
        fetched = (each for few in groups for each in fetch(few))
        for buffer, tensor in zip(self._buffers, fetched, strict=True):
            buffer.copy_(tensor.detach())
        return list(self._buffers)


def few_at_a_time(items: Iterable[T], size: Callable[[T], int], enough: int) -> Iterator[list[T]]:
    """Each group ends once its sizes add up to `enough`. The last may be empty."""
    few, total = list[T](), 0
    for item in items:
        few.append(item)
        total += size(item)
        if total >= enough:
            yield few
            few, total = [], 0
    yield few


def raw(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, without a copy."""
    if tensor.numel() == 0:
        return memoryview(bytearray())
    return memoryview(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)


def deferred(shape: Sequence[int], dtype: torch.dtype, load: Callable[[], Tensor]) -> Tensor:
    """A tensor on the meta device, which `loaded` turns into what `load` returns.

    So an export or a large model holds one tensor at a time.
    """
    tensor: Any = torch.empty(shape, dtype=dtype, device="meta")
    tensor.load = load
    return tensor


def loaded(tensor: Any) -> Tensor:
    return tensor.load() if tensor.is_meta and hasattr(tensor, "load") else tensor


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return deferred(tensor.shape, dtype, lambda: loaded(tensor).to(dtype))


def tensor_checksum(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(raw(tensor.detach().cpu().resolve_conj().contiguous()))
