"""Tensors whose values are read or worked out only when they are needed, and are never kept."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tpuloop.checkpoint.encoding import DTYPES
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.slices import Box


def deferred(shape: Sequence[int], dtype: torch.dtype, load: Callable[[], Tensor]) -> Tensor:
    """A tensor on the meta device, which `loaded` turns into what `load` returns."""
    tensor: Any = torch.empty(shape, dtype=dtype, device="meta")
    tensor.load = load
    return tensor


def loaded(tensor: Any) -> Tensor:
    return tensor.load() if tensor.is_meta and hasattr(tensor, "load") else tensor


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return deferred(tensor.shape, dtype, lambda: loaded(tensor).to(dtype))


def deferred_value(checkpoint: Checkpoint, tree: Any) -> Any:
    """Like `checkpoint.value`, with no tensor read yet. Tied tensors are one object."""

    def read(key: str) -> Tensor:
        return checkpoint.read({key: [Box.whole(checkpoint.manifest.tensors[key].shape)]})[key][0]

    @functools.cache
    def defer(key: str) -> Tensor:
        stored = checkpoint.manifest.tensors[key]
        return deferred(stored.shape, DTYPES[stored.dtype], functools.partial(read, key))

    return checkpoint.decode(tree, defer, read)
