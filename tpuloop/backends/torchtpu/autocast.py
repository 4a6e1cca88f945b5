"""A rule that TorchTPU's autocast lacks. Without it, a LayerNorm after a Linear fails in bf16."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_KEY = "AutocastPrivateUse1"


@functools.cache  # the rule lasts as long as its library
def mend_layer_norm() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl("layer_norm", _layer_norm, _KEY)
    return library


def _layer_norm(
    input: Any, shape: Sequence[int], weight: Any = None, bias: Any = None, *rest: Any
) -> Tensor:
    """Mixed types are computed in fp32, as on CUDA."""
    tensors = [input, weight, bias]
    if len({each.dtype for each in tensors if each is not None}) > 1:
        input, weight, bias = (None if each is None else each.float() for each in tensors)
    with torch.autocast("tpu", enabled=False):
        return torch.layer_norm(input, shape, weight, bias, *rest)
