"""torch_xla's activation checkpointing: torch's own raises on XLA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_xla.utils.checkpoint import checkpoint

from tpuloop.trees import Outline, pack


def recompute_on_xla(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    arguments = pack((args, kwargs))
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
