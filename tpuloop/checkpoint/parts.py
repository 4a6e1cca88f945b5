"""Cut a rank's slices into files that a bucket can take side by side, each in one request."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from tpuloop.checkpoint.manifest import StoredTensor
from tpuloop.checkpoint.slices import HostSlice

Slices = dict[str, list[HostSlice]]

SLICE_BYTES = 8 * 2**20
_MOST_SLICES, _FILES = 4, 64  # a file grows to that many slices, so that there are about so many


def in_parts(slices: Slices, tensors: Mapping[str, StoredTensor]) -> list[Slices]:
    total = sum(each.data.nbytes for held in slices.values() for each in held)
    limit = min(max(SLICE_BYTES, total // _FILES), _MOST_SLICES * SLICE_BYTES)
    parts: list[Slices] = [{}]
    used = 0
    for key, held in slices.items():
        for piece in (piece for each in held for piece in _cut(each, tensors[key].shape)):
            if used and used + piece.data.nbytes > limit:
                parts.append({})
                used = 0
            parts[-1].setdefault(key, []).append(piece)
            used += piece.data.nbytes
    return parts


def _cut(held: HostSlice, shape: Sequence[int]) -> Iterator[HostSlice]:
    """Into contiguous views, sized by the whole `shape`, so that all ranks make one grid."""
    room = max(1, SLICE_BYTES // held.data.element_size())
    if math.prod(shape) <= room:
        yield held
        return
    steps = [max(1, room // math.prod(shape[dim + 1 :])) for dim in range(len(shape))]
    corners = [range(0, size, step) for size, step in zip(held.data.shape, steps, strict=True)]
    for corner in itertools.product(*corners):
        spans = tuple(slice(at, at + step) for at, step in zip(corner, steps, strict=True))
        start = tuple(map(sum, zip(held.start, corner, strict=True)))
        yield HostSlice(start, held.data[spans])
