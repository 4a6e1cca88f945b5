"""A rule that XLA's autocast lacks. Without it, attention with rotary embeddings fails in bf16."""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache  # the rule lasts as long as its library
def mend_attention() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutocastXLA")
    return library


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Mixed types are cast to autocast's. Inputs of one type are computed as without this rule."""
    if not query.dtype == key.dtype == value.dtype:
        dtype = torch.get_autocast_dtype("xla")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if rest and rest[0] is not None and rest[0].dtype not in (torch.bool, query.dtype):
        rest = rest[0].float(), *rest[1:]  # the mask
    # The plain operations that it is made of, which autocast then sees one by one.
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(
        query, key, value, *rest, **options
    )
