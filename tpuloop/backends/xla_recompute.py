"""torch_xla's activation checkpointing: torch's own raises on XLA."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch_xla.utils.checkpoint import checkpoint


def recompute_on_xla(
    function: Callable[..., Sequence[Tensor]], tensors: list[Tensor]
) -> list[Tensor]:
    # It runs a backward pass only if an argument needs a gradient, which under adapters none may.
    # And it writes to its arguments, which may be the batch.
    anchor = torch.zeros((), device=tensors[0].device, requires_grad=True)

    def anchored(anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (*function(*inputs), anchor.clone())

    return list(checkpoint(anchored, anchor.clone(), *(tensor.clone() for tensor in tensors))[:-1])
