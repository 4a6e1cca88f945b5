"""TorchTPU 0.2.0 leaves BatchNorm's running statistics as they were built, which spoils evals."""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache  # the kernel lasts as long as its library
def mend_batch_norm() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm", _batch_norm, "AutogradPrivateUse1")
    return library


def _batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    """In training the kernel gets no statistics, so this stays right once it does update them."""
    if training and mean is not None:
        values, dims = input.detach().to(mean.dtype), [0, *range(2, input.dim())]
        mean.mul_(1 - momentum).add_(momentum * values.mean(dims))
        variance.mul_(1 - momentum).add_(momentum * values.var(dims))
        mean = variance = None
    return torch.native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps)[0]
