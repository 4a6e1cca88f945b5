"""The default loss: for (inputs, labels), and for a model that takes a mapping."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpuloop.data.source import UNSCORED
from tpuloop.errors import Error
from tpuloop.training.scalars import Loss

SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)  # the types that can hold UNSCORED


def loss(
    model: nn.Module, batch: Any, note_scored: Callable[[Tensor, Tensor], None] = lambda *_: None
) -> Loss:
    """With one label a sample this is a bare tensor, and `note_scored` is told which count."""
    if isinstance(batch, Mapping):
        mean, given = own_loss(model(**batch)), batch.get("labels")
    else:
        logits, given = classify(model, batch, "loss")
        mean = F.cross_entropy(logits, given)
    if not (isinstance(given, Tensor) and given.dtype in SIGNED):
        return mean
    scored = (targets_of(model, given) if isinstance(batch, Mapping) else given) != UNSCORED
    if given.dim() > 1 and given.dtype is torch.int64:
        return {"loss": mean, "weight": scored.sum()}
    note_scored(mean, scored.flatten())
    return mean


def targets_of(model: nn.Module, labels: Tensor) -> Tensor:
    """The labels that the model scores. A causal language model has no guess for the first."""
    generates = getattr(model, "can_generate", lambda: False)()
    causal = generates and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return labels[:, 1:] if causal and labels.dim() == 2 else labels


def classify(model: nn.Module, batch: Any, hook: str) -> tuple[Tensor, Tensor]:
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor)):
        raise Error(
            f"the default {hook}() takes (inputs, labels) batches, or mappings for a model that "
            f"returns its own loss. For other batches, override Engine.{hook}."
        )
    inputs, labels = batch
    output = model(inputs)
    logits = output if isinstance(output, Tensor) else field_of(output, "logits")
    fits = isinstance(logits, Tensor) and logits.dim() > 1 and logits.shape[1] > 1
    if not fits or (labels.is_floating_point() and labels.shape != logits.shape):
        raise Error(
            f"the default {hook}() uses cross-entropy, which needs a score for each of several "
            f"classes, and classes as labels. For anything else, override Engine.{hook}."
        )
    return logits, labels if labels.is_floating_point() else labels.long()


def own_loss(output: Any) -> Tensor:
    mean = field_of(output, "loss")
    if not isinstance(mean, Tensor):
        raise Error(
            "for mapping batches the model must return its own .loss. "
            "Give the batch labels, or override Engine.loss and Engine.metrics."
        )
    return mean


def field_of(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
