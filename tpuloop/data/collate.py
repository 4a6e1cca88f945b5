"""The default way to put samples together into a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from tpuloop.trees import fields_of, rebuild


def collate(samples: Sequence[Any]) -> Any:
    """Like torch's default, but tuples stay tuples, and what cannot be stacked becomes a list."""
    first = samples[0]
    if any(sample is None for sample in samples):
        return list(samples)
    if isinstance(first, Tensor | int | float) or _is_numpy_number(first):
        return default_collate(list(samples))
    fields = fields_of(first)
    if fields is None or (isinstance(first, list) and all(isinstance(x, str) for x in first)):
        return list(samples)
    rows = [fields_of(sample) for sample in samples]
    if any(row is None or row.keys() != fields.keys() for row in rows):
        raise ValueError(
            "the samples of a batch differ in their fields or their lengths: "
            "make them alike, or set data.collate"
        )
    return rebuild(first, {name: collate([row[name] for row in rows if row]) for name in fields})


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
