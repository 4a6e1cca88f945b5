"""Activation checkpointing on any device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.checkpoint

from tpuloop.trees import pack

T = TypeVar("T")


def recompute(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function`, keep none of its activations, and call it again in the backward pass.

    Dropout repeats itself, and parameters get their gradients even if no argument needs one.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if any(tensor.device.type == "xla" for tensor in pack((args, kwargs)).tensors):
        from tpuloop.backends.xla.recompute import recompute_on_xla

        return recompute_on_xla(function, args, kwargs)
    return torch.utils.checkpoint.checkpoint(
        lambda *positional: function(*positional, **kwargs), *args, use_reentrant=False
    )
