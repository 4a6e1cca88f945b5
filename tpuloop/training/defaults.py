"""What the hooks `loss`, `metrics` and `summarize` do unless a subclass overrides them."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpuloop.data.batches import UNSCORED
from tpuloop.errors import Error
from tpuloop.training.scalars import Loss
from tpuloop.values import map_leaves

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)  # the types that can hold UNSCORED


def loss(
    model: nn.Module,
    batch: Any,
    record_label_mask: Callable[[Tensor, Tensor], None] = lambda *_: None,
) -> Loss:
    """With one label a sample this is a bare mean, and `record_label_mask` learns which count."""
    if isinstance(batch, Mapping):
        mean, given = _own_loss(model(**batch)), batch.get("labels")
    else:
        logits, given = _classify(model, batch, "loss")
        mean = F.cross_entropy(logits, given)
    if not (isinstance(given, Tensor) and given.dtype in _SIGNED):
        return mean
    scored = (_targets(model, given) if isinstance(batch, Mapping) else given) != UNSCORED
    if given.dim() > 1 and given.dtype is torch.int64:
        return {"loss": mean, "weight": scored.sum()}
    record_label_mask(mean, scored.flatten())
    return mean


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
    logits = output if isinstance(output, Tensor) else field(output, "logits")
    fits = isinstance(logits, Tensor) and logits.dim() > 1 and logits.shape[1] > 1
    if not fits or (labels.is_floating_point() and labels.shape != logits.shape):
        raise Error(
            f"the default {hook}() uses cross-entropy, which needs a score for each of several "
            f"classes, and classes as labels. For anything else, override Engine.{hook}."
        )
    return logits, labels if labels.is_floating_point() else labels.long()


def _own_loss(output: Any) -> Tensor:
    mean = field(output, "loss")
    if not isinstance(mean, Tensor):
        raise Error(
            "for mapping batches the model must return its own .loss. "
            "Give the batch labels, or override Engine.loss and Engine.metrics."
        )
    return mean


def field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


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
    """The model's loss mixes its rows in a way that only it knows, so it must see no padding."""
    rows = len(real)
    kept = real.cpu().nonzero()[:, 0].tolist() if padded else []
    if len(kept) in (0, rows):  # with no real row, it still runs: other ranks need its shards
        return _own_metrics(model, batch, rows)
    # Only a pod pads such a batch.
    cut = map_leaves(batch, Tensor, lambda each: each[kept] if each.shape[:1] == (rows,) else each)
    places = (real.cpu().cumsum(0) - 1).clamp(min=0).to(real.device)
    return {name: value[places] for name, value in _own_metrics(model, cut, len(kept)).items()}


def _own_metrics(model: nn.Module, batch: Mapping[str, Any], rows: int) -> dict[str, Tensor]:
    output, labels = model(**batch), _class_labels(batch.get("labels"))
    values = {"loss": _own_loss(output).float()}
    if labels is not None and labels.shape[:1] in [(rows,), (1,)]:  # a collator may join all rows
        targets, logits = _targets(model, labels), field(output, "logits")
        values["weight"] = _row_sums(targets != UNSCORED)
        if (
            isinstance(logits, Tensor)
            and logits.shape[:-1] == labels.shape
            and logits.shape[-1] > 1
        ):
            if labels.dim() == 2 and labels.shape[1] > 1 and not hasattr(model, "can_generate"):
                values |= _aligned_accuracy(logits, labels, values["loss"], batch)
            else:
                guesses = logits.argmax(-1) if targets is labels else logits.argmax(-1)[:, :-1]
                values["accuracy"] = _row_means(guesses == targets, targets != UNSCORED)
        if len(labels) < rows:
            values["weight"] = values["weight"] / rows
    return {name: value.expand(rows) for name, value in values.items()}


def _aligned_accuracy(
    logits: Tensor, labels: Tensor, loss: Tensor, batch: Mapping[str, Any]
) -> dict[str, Tensor]:
    """A model may score each label by the logits before it. Its loss shows whether it does."""
    logs = logits.float().log_softmax(-1)

    def judged(logs: Tensor, labels: Tensor) -> list[Tensor]:
        scored = labels != UNSCORED
        losses = -logs.gather(-1, labels.clamp(0, logs.shape[-1] - 1)[..., None])[..., 0]
        gap = (torch.where(scored, losses, 0.0).sum() / scored.sum().clamp(min=1) - loss).abs()
        return [gap, _row_means(logs.argmax(-1) == labels, scored), _row_sums(scored)]

    same, following = judged(logs, labels), judged(logs[:, :-1], labels[:, 1:])
    close = 0.01 * loss.abs() + 1e-5  # bf16 rounds so much
    shifts = (following[0] < same[0]) & (following[0] <= close)
    gap, accuracy, weight = (
        torch.where(shifts, *pair) for pair in zip(following, same, strict=True)
    )
    # With another kind of loss, labels that repeat an input could be meant either way.
    for name, given in batch.items():
        if name != "labels" and _class_labels(given) is not None and given.shape == labels.shape:
            repeats = ((given == labels) | (labels == UNSCORED)).all()
            accuracy = torch.where(repeats & (gap > close), torch.nan, accuracy)
    return {"weight": weight, "accuracy": accuracy}


def _class_labels(labels: Any) -> Tensor | None:
    return labels if isinstance(labels, Tensor) and labels.dtype in _SIGNED else None


def _row_sums(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).float().sum(1)


def _row_means(values: Tensor, scored: Tensor) -> Tensor:
    return _row_sums(torch.where(scored, values.float(), 0.0)) / _row_sums(scored).clamp(min=1)


def means(values: Mapping[str, Any]) -> dict[str, float]:
    """The mean of each numeric value, by "weight" if there is one."""
    each = {
        name: _mean(rows, values.get("weight")) for name, rows in values.items() if name != "weight"
    }
    if math.isnan(each.get("accuracy") or 0):  # the default metrics could not tell it
        del each["accuracy"]
    return {name: mean for name, mean in each.items() if mean is not None}


def _mean(rows: Any, weights: Any) -> float | None:
    """The mean over the examples that have numbers, or None if none has."""
    if isinstance(rows, Tensor) and not isinstance(weights, list):
        parts = [_example_means(rows, weights)]
    else:
        parts = []
        for number, row in enumerate(map(_numbers, rows)):
            if row is not None and row.numel():
                weight = None if weights is None else _weight(weights[number])[None]
                parts.append(_example_means(row[None], weight))
    if not parts:
        return None
    each, weight = (torch.cat(columns) for columns in zip(*parts, strict=True))
    # A row with no weight may well be a mean of nothing.
    return (torch.where(weight != 0, each * weight, 0.0) / weight.mean()).mean().item()


def _example_means(rows: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each example's mean and weight. Weights in the shape of the rows are for each token."""
    count = len(rows)
    each = rows.double().reshape(count, -1).mean(1)
    if weights is None:
        return each, torch.ones_like(each)
    by_token = weights.double().reshape(count, -1)
    totals = by_token.sum(1)
    if by_token.shape[1] > 1 and rows.shape[: weights.dim()] == weights.shape:
        tokens = rows.double().reshape(*by_token.shape, -1).mean(2)
        each = torch.where(by_token != 0, tokens * by_token, 0.0).sum(1) / totals
    return each, totals


def _weight(row: Any) -> Tensor:
    weight = _numbers(row)
    if weight is None:
        raise Error(f'the metric "weight" weighs the others, so it cannot hold {row!r:.60}')
    return weight


def _numbers(row: Any) -> Tensor | None:
    """One example's value as a tensor, or None for text and the like."""
    if isinstance(row, Tensor):
        return row
    if isinstance(row, numbers.Real | np.bool_):
        return torch.tensor(float(row), dtype=torch.float64)
    if isinstance(row, np.ndarray):
        return _numbers(row.tolist())
    if not isinstance(row, list | tuple):
        return None
    if all(isinstance(item, int | float) for item in row):
        return torch.tensor(row, dtype=torch.float64)
    items = [item for item in map(_numbers, row) if item is not None]
    return (
        torch.cat([item.double().flatten() for item in items]) if len(items) == len(row) else None
    )
