"""Transformers models in a dry run, on the meta device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import masking_utils

from tpuloop.backends.dry_run import DryRun, blank_copy
from tpuloop.process import warn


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
    ids, uses = torch.zeros(1, 4, dtype=torch.int64, device="meta"), list[Any]()
    try:
        model = blank_copy(model)
    except Exception as error:
        warn(f"could not check whether the model keeps packed documents apart: {error}")
        return True
    simplify_all(model)
    with (
        _masks_using("find_packed_sequence_indices", lambda *_, **__: ids),
        _masks_using("packed_sequence_mask_function", uses.append),
        contextlib.suppress(Exception),  # the masks come first, and nothing after them matters
        torch.device("meta"),
        DryRun(),
    ):
        model(input_ids=ids, position_ids=ids, use_cache=False)
    return bool(uses)


@contextlib.contextmanager
def _masks_using(name: str, function: Any) -> Iterator[None]:
    original = getattr(masking_utils, name)
    setattr(masking_utils, name, function)
    try:
        yield
    finally:
        setattr(masking_utils, name, original)
