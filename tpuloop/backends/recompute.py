"""Activation checkpointing on any device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch import Tensor

from tpuloop.trees import Outline, Packed, pack

T = TypeVar("T")


def recompute(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function`, keep none of its activations, and call it again in the backward pass.

    Dropout repeats itself, and parameters get their gradients even if no argument needs one.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    arguments = pack((args, kwargs))
    if any(tensor.device.type == "xla" for tensor in arguments.tensors):
        return _recompute_on_xla(function, arguments)
    return torch.utils.checkpoint.checkpoint(
        lambda *positional: function(*positional, **kwargs), *args, use_reentrant=False
    )


def _recompute_on_xla(function: Callable[..., Any], arguments: Packed) -> Any:
    from torch_xla.utils.checkpoint import checkpoint  # torch's own raises on XLA

    outlines: list[Outline] = []

    def flat(anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = arguments.outline.fill(tensors)
        results = pack(function(*args, **kwargs))
        outlines.append(results.outline)
        return (*results.tensors, anchor.clone())

    # It runs a backward pass only if an argument needs a gradient, which under adapters none may.
    # And it writes to its arguments, which may be the batch.
    anchor = torch.zeros((), device=arguments.tensors[0].device, requires_grad=True)
    *results, _ = checkpoint(flat, anchor.clone(), *(each.clone() for each in arguments.tensors))
    return outlines[0].fill(results)
