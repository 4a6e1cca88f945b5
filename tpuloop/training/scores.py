"""What `metrics` and `summarize` return: checked, joined over batches, and averaged."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpuloop.errors import Error
from tpuloop.trees import map_leaves

Values = dict[str, Any]  # a CPU tensor, or a list, with a row for each example

_LONGEST_LIST = 10_000  # numbers, in one value of a row


def checked(result: Any, rows: int, own_rows: int) -> Values:
    """One batch's. Under SPMD, a tensor has all hosts' `rows`, and a list this host's."""
    result = {"output": result} if isinstance(result, Tensor) else result
    if not isinstance(result, Mapping) or not result:
        raise Error("metrics() should return a mapping: {name: a value or a row for each example}")
    values = {}
    for name, value in result.items():
        if isinstance(value, np.ndarray):
            is_numeric = value.dtype.kind in "biufc"
            value = torch.from_numpy(value.copy()) if is_numeric else value.tolist()
        if isinstance(value, Tensor):
            fits, found = value.shape[:1] == (rows,), f"has the shape {list(value.shape)}"
        else:
            fits = isinstance(value, list | tuple) and len(value) == own_rows
            found = "" if fits else f"is {value!r:.60}"
        if not fits:
            raise Error(
                f"the metric {name!r} needs a value or a row for each of the batch's {rows} "
                f'examples, but it {found}. Use reduction="none".'
            )
        values[name] = value
    return values


def joined(pieces: list[Values]) -> Values:
    """Rows whose shape varies from batch to batch become a list."""
    if any(piece.keys() != pieces[0].keys() for piece in pieces):
        raise Error("metrics() must return the same names for every batch")
    values: Values = {}
    for name in pieces[0]:
        parts = [piece[name] for piece in pieces]
        if all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
            values[name] = torch.cat(parts)
        else:
            values[name] = [row for part in parts for row in part]
    return values


def mean(rows: Any, weights: Any) -> float | None:
    """The mean over the examples that have numbers, or None if none has."""
    if isinstance(rows, Tensor) and not isinstance(weights, list):
        parts = [_row_means(rows, weights)]
    else:
        parts = []
        for number, row in enumerate(map(_numbers, rows)):
            if row is not None and row.numel():
                weight = None if weights is None else _weight(weights[number])[None]
                parts.append(_row_means(row[None], weight))
    if not parts:
        return None
    each, weight = (torch.cat(columns) for columns in zip(*parts, strict=True))
    # A row with no weight may well be a mean of nothing.
    return (torch.where(weight != 0, each * weight, 0.0) / weight.mean()).mean().item()


def as_row(summary: Any, prefix: str) -> dict[str, Any]:
    """What `summarize` returned, named as in metrics.jsonl."""
    if not hasattr(summary, "items"):
        raise Error(f"summarize() should return {{name: number}}, not {summary!r:.60}")
    row = {}
    for name, value in summary.items():
        try:
            row[f"{prefix}{name}"] = str(value) if isinstance(value, str) else _logged(value)
        except (TypeError, ValueError, RuntimeError):
            raise Error(
                f"summarize() should return a text, a number or a tensor of up to "
                f"{_LONGEST_LIST:,} numbers for each name, but {name!r} is {value!r:.60}"
            ) from None
    return row


def _logged(value: Any) -> Any:
    """One number, or lists of them. Strict JSON has no NaN or infinity, so there those are None."""
    table = np.array(map_leaves(value, Tensor, Tensor.tolist))
    if table.size == 1 or not table.ndim:
        return float(table.item())
    if table.size > _LONGEST_LIST or table.dtype.kind not in "biuf":
        raise ValueError
    return np.where(np.isfinite(table), table, np.array(None)).tolist()


def _row_means(rows: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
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
