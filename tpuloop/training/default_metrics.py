"""The default metrics, which leave out the rows that pad an eval's last batch."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tpuloop.backends.layout import OutOfStep
from tpuloop.data.source import UNSCORED
from tpuloop.process import warn
from tpuloop.training.default_loss import SIGNED, classify, field_of, own_loss, targets_of
from tpuloop.trees import fields_of, map_leaves, pack, rebuild

_PADDING = (
    "the eval's last batch has padding rows, and {}, so they may count in the model's own loss. "
    "Choose an eval.batch_size that divides the eval set, or override Engine.metrics."
)
_warn_once = functools.cache(warn)  # on the rank that has the padding, which need not be rank 0


def metrics(model: nn.Module, batch: Any, real: Tensor, padded: bool) -> dict[str, Tensor]:
    """`real` marks the rows that are not padding, and `padded` says whether any rank has some."""
    if isinstance(batch, Mapping):
        return _mapping_metrics(model, batch, real, padded)
    logits, labels = classify(model, batch, "metrics")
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
    if _is_flattened(batch, rows):
        return _flattened_metrics(model, batch, real)
    kept = real.cpu().nonzero()[:, 0].tolist() if padded else []
    if len(kept) in (0, rows):  # with no real row, it still runs: other ranks need its shards
        return _own_metrics(model, batch, rows)

    try:
        values = _own_metrics(model, _take(batch, kept, rows), len(kept))
    except OutOfStep:
        raise
    except Exception as error:
        why = f"the model cannot run without them ({type(error).__name__}: {error})"
        _warn_once(_PADDING.format(why))
        return _masked_metrics(model, batch, real)
    labels = batch.get("labels")
    deciding = [labels] if isinstance(labels, Tensor) else pack(batch).tensors
    if any(tensor.numel() > 1 and len(tensor) != rows for tensor in deciding):
        _warn_once(_PADDING.format("some of the batch's tensors have no row for each example"))
    places = (real.cpu().cumsum(0) - 1).clamp(min=0).to(real.device)
    return {name: value[places] for name, value in values.items()}


def _own_metrics(model: nn.Module, batch: Mapping[str, Any], rows: int) -> dict[str, Tensor]:
    output, labels = model(**batch), _class_labels(batch.get("labels"))
    values = {"loss": own_loss(output).float().expand(rows)}
    if labels is None or labels.shape[:1] != (rows,):
        return values
    targets = targets_of(model, labels)
    scored = targets != UNSCORED
    values["weight"] = _row_sums(scored)
    logits = field_of(output, "logits")
    if isinstance(logits, Tensor) and logits.shape[:-1] == labels.shape and logits.shape[-1] > 1:
        if labels.dim() == 2 and labels.shape[1] > 1 and not hasattr(model, "can_generate"):
            return values | _aligned_accuracy(logits, labels, values["loss"][0], batch)
        guesses = logits.argmax(-1)
        guesses = guesses if targets is labels else guesses[:, :-1]
        values["accuracy"] = _row_means(guesses == targets, scored)
    return values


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


def _is_flattened(batch: Mapping[str, Any], rows: int) -> bool:
    """Whether all examples are in one row, with positions that start again at each."""
    labels, positions = _class_labels(batch.get("labels")), batch.get("position_ids")
    if labels is None or not isinstance(positions, Tensor):
        return False
    return rows > 1 and len(labels) == 1 and labels.shape == positions.shape


def _flattened_metrics(
    model: nn.Module, batch: Mapping[str, Any], real: Tensor
) -> dict[str, Tensor]:
    positions = batch["position_ids"].cpu()
    examples = ((positions == positions[:, :1]).cumsum(1) - 1).clamp(max=len(real) - 1)
    labels = torch.where(real.cpu()[examples].to(real.device), batch["labels"], UNSCORED)
    values = _own_metrics(model, {**batch, "labels": labels}, rows=1)
    values["weight"] = values["weight"] / real.sum().clamp(min=1)
    return {name: value.expand(len(real)) for name, value in values.items()}


def _take(value: Any, kept: list[int], rows: int) -> Any:
    """Those rows of each part of a batch that has one for each example."""
    if isinstance(value, Tensor | np.ndarray):
        return value[kept] if value.shape[:1] == (rows,) else value
    if isinstance(value, list | tuple) and len(value) == rows:
        are_fields = all(isinstance(item, Tensor) and item.shape[:1] == (rows,) for item in value)
        if not are_fields and not hasattr(value, "_fields"):
            return type(value)(value[row] for row in kept)
    fields = fields_of(value)
    if fields is None:
        return value
    return rebuild(value, {name: _take(item, kept, rows) for name, item in fields.items()})


def _masked_metrics(model: nn.Module, batch: Mapping[str, Any], real: Tensor) -> dict[str, Tensor]:
    """Right for a mean over independent rows that ignores -100."""
    labels = _class_labels(batch.get("labels"))
    if labels is None:
        mean = own_loss(model(**batch)).float()
        return {"loss": _unpadded(mean, model, batch, real).expand(len(real))}
    labels = torch.where(real.view(-1, *[1] * (labels.dim() - 1)), labels, UNSCORED)
    return _own_metrics(model, {**batch, "labels": labels}, len(real))


def _unpadded(mean: Tensor, model: nn.Module, batch: Any, real: Tensor) -> Tensor:
    """With no labels to mask, score the padding row alone, and subtract its share of the mean."""
    rows, count = len(real), real.sum()
    pad = real.int().argmin().expand(rows)
    alone = map_leaves(batch, Tensor, lambda t: t[pad] if t.shape[:1] == (rows,) else t)
    return (mean * rows - own_loss(model(**alone)).float() * (rows - count)) / count.clamp(min=1)


def _class_labels(labels: Any) -> Tensor | None:
    return labels if isinstance(labels, Tensor) and labels.dtype in SIGNED else None


def _row_sums(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).float().sum(1)


def _row_means(values: Tensor, scored: Tensor) -> Tensor:
    return _row_sums(torch.where(scored, values.float(), 0.0)) / _row_sums(scored).clamp(min=1)
