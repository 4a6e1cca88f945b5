"""The default loss and metrics: for (inputs, labels), and for a model that takes a mapping."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpuloop.errors import Error
from tpuloop.training.scalars import Loss
from tpuloop.trees import map_leaves

UNSCORED = -100  # the label that torch and Transformers leave out of a loss


def loss(model: nn.Module, batch: Any) -> Loss:
    if isinstance(batch, Mapping):
        mean, labels = _own_loss(model(**batch)), _class_labels(batch.get("labels"))
        labels = None if labels is None else _targets(model, labels)
    else:
        logits, labels = _classify(model, batch, "loss")
        mean, labels = F.cross_entropy(logits, labels), _class_labels(labels)
    if labels is None or labels.dim() < 2:
        return mean
    return {"loss": mean, "weight": (labels != UNSCORED).sum()}


def metrics(model: nn.Module, batch: Any, real: Tensor, padded: bool) -> dict[str, Tensor]:
    """`real` marks the rows that are not padding, and `padded` says whether any rank has some."""
    if isinstance(batch, Mapping):
        return _mapping_metrics(model, batch, real, padded)
    logits, labels = _classify(model, batch, "metrics")
    losses = F.cross_entropy(logits.float(), labels, reduction="none")
    labels = labels.argmax(1) if labels.is_floating_point() else labels
    scored = labels != UNSCORED
    return {
        "loss": _row_means(losses, scored),
        "accuracy": _row_means(logits.argmax(1) == labels, scored),
        "weight": _row_sums(scored),
    }


def _mapping_metrics(
    model: nn.Module, batch: Mapping[str, Any], real: Tensor, padded: bool
) -> dict[str, Tensor]:
    """The model averages its loss over all rows, so padding rows get labels that it ignores."""
    labels = _class_labels(batch.get("labels"))
    if labels is None:
        mean = _own_loss(model(**batch)).float()
        return {"loss": (_unpadded(mean, model, batch, real) if padded else mean).expand(len(real))}

    labels = torch.where(real.view(-1, *[1] * (labels.dim() - 1)), labels, UNSCORED)
    output = model(**{**batch, "labels": labels})
    targets = _targets(model, labels)
    scored = targets != UNSCORED
    values = {"loss": _own_loss(output).float().expand(len(real)), "weight": _row_sums(scored)}
    logits = _field(output, "logits")
    if isinstance(logits, Tensor) and logits.shape[:-1] == labels.shape:
        guesses = logits.argmax(-1)
        guesses = guesses if targets is labels else guesses[:, :-1]
        values["accuracy"] = _row_means(guesses == targets, scored)
    return values


def _unpadded(mean: Tensor, model: nn.Module, batch: Any, real: Tensor) -> Tensor:
    """With no labels to mask, score the padding row alone, and subtract its share of the mean."""
    rows, count = len(real), real.sum()
    pad = real.int().argmin().expand(rows)
    alone = map_leaves(batch, Tensor, lambda t: t[pad] if t.shape[:1] == (rows,) else t)
    return (mean * rows - _own_loss(model(**alone)).float() * (rows - count)) / count.clamp(min=1)


def _targets(model: nn.Module, labels: Tensor) -> Tensor:
    """The labels that the model scores. A causal language model has no guess for the first."""
    generates = getattr(model, "can_generate", lambda: False)()
    causal = generates and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return labels[:, 1:] if causal and labels.dim() == 2 else labels


def _classify(model: nn.Module, batch: Any, hook: str) -> tuple[Tensor, Tensor]:
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor)):
        raise Error(
            f"the default {hook}() takes (inputs, labels) batches, or mappings for a model that "
            f"returns its own loss. For other batches, override Engine.{hook}."
        )
    inputs, labels = batch
    output = model(inputs)
    logits = output if isinstance(output, Tensor) else _field(output, "logits")
    fits = isinstance(logits, Tensor) and logits.dim() > 1 and logits.shape[1] > 1
    if not fits or (labels.is_floating_point() and labels.shape != logits.shape):
        raise Error(
            f"the default {hook}() uses cross-entropy, which needs a score for each of several "
            f"classes, and classes as labels. For anything else, override Engine.{hook}."
        )
    return logits, labels if labels.is_floating_point() else labels.long()


def _class_labels(labels: Any) -> Tensor | None:
    return labels if isinstance(labels, Tensor) and labels.dtype is torch.int64 else None


def _own_loss(output: Any) -> Tensor:
    mean = _field(output, "loss")
    if not isinstance(mean, Tensor):
        raise Error(
            "for mapping batches the model must return its own .loss. "
            "Give the batch labels, or override Engine.loss and Engine.metrics."
        )
    return mean


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _row_sums(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).float().sum(1)


def _row_means(values: Tensor, scored: Tensor) -> Tensor:
    return _row_sums(torch.where(scored, values.float(), 0.0)) / _row_sums(scored).clamp(min=1)
