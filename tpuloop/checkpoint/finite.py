"""Look for NaN and infinity in a snapshot."""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpuloop.checkpoint.encoding import decode
from tpuloop.checkpoint.read import Ref
from tpuloop.checkpoint.slices import raw
from tpuloop.checkpoint.snapshot import Snapshot
from tpuloop.errors import CheckpointError
from tpuloop.state import ATTRIBUTES


def examine(snapshot: Snapshot, rank: int) -> collections.Counter[str]:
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
                counts[path] += _count_nan(value)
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


def _count_nan(value: Any) -> int:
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
