"""Transformers models in a dry run, on the meta device."""

import contextlib
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import masking_utils

from tpuloop.backends.dry_run import DryRun, blank_copy


def simplify_all(module: nn.Module) -> None:
    """Take the plain forms, whose arithmetic is the one that is usually counted."""
    for inner in module.modules():
        if hasattr(inner, "gradient_checkpointing"):
            inner.gradient_checkpointing = False  # type: ignore[assignment]
        config: Any = getattr(inner, "config", None)
        if getattr(config, "_attn_implementation", "eager") not in ("eager", None):
            config._attn_implementation_internal = "sdpa"
        if hasattr(inner, "has_gate") and hasattr(config, "_experts_implementation"):
            config._experts_implementation_internal = "batched_mm"


def separates_documents(model: Any) -> bool:
    """Whether its masks look for the places where `position_ids` start again."""
    if "flash" in str(model.config._attn_implementation):  # these kernels look by themselves
        return True
    model, ids = blank_copy(model), torch.zeros(1, 4, dtype=torch.int64, device="meta")
    simplify_all(model)
    with (
        mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=ids),
        mock.patch.object(masking_utils, "packed_sequence_mask_function") as separate,
        contextlib.suppress(Exception),  # the masks come first, and nothing after them matters
        torch.device("meta"),
        DryRun(),
    ):
        model(input_ids=ids, position_ids=ids, use_cache=False)
    return separate.called
