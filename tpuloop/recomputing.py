"""Activation checkpointing on any device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.checkpoint

from tpuloop.data.batches import pack

T = TypeVar("T")


def recompute(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function`, keep none of its activations, and call it again in the backward pass.

    Dropout repeats itself, and parameters get their gradients even if no argument needs one.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if any(tensor.device.type == "xla" for tensor in pack((args, kwargs)).tensors):
        from tpuloop.backends.xla_recompute import recompute_on_xla

        arguments, outlines = pack((args, kwargs)), []

        def flat(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            args, kwargs = arguments.outline.fill(tensors)
            results = pack(function(*args, **kwargs))
            outlines.append(results.outline)
            return tuple(results.tensors)

        results = recompute_on_xla(flat, arguments.tensors)
        return outlines[0].fill(results)
    return torch.utils.checkpoint.checkpoint(
        lambda *positional: function(*positional, **kwargs), *args, use_reentrant=False
    )
