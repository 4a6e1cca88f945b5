"""Pad samples to a few fixed lengths, since XLA compiles once for each shape."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tpuloop.data.batches import collate
from tpuloop.errors import BadArgument

_TRANSFORMERS = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": -100}


class PadCollate:
    """A collate function that pads to the first of `lengths` that fits the batch.

    `values` maps each field to pad (a key, or a place in a tuple) to its padding. The default is
    Transformers' fields, but not multi-label targets. A field that is one number is left as it is.
    Mappings inside a sample, such as `chosen` and `rejected`, are all padded to one length.
    """

    def __init__(
        self, lengths: Sequence[int], values: Mapping[Any, float] | None = None, side: str = "right"
    ) -> None:
        if not lengths or not all(type(length) is int and length > 0 for length in lengths):
            raise ValueError(f"lengths should be a list of positive integers, not {lengths!r}")
        if side not in ("left", "right"):
            raise ValueError(f"side should be left or right, not {side!r}")
        self.lengths, self.side = sorted(lengths), side
        self.values = dict(_TRANSFORMERS if values is None else values)
        self._required = values is not None

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not isinstance(samples[0], Mapping | tuple | list):
            raise TypeError("PadCollate takes samples that are mappings or tuples")
        rows = [dict(s) if isinstance(s, Mapping) else dict(enumerate(s)) for s in samples]
        groups = [(group, self._sequences(group)) for group in self._groups(rows)]
        found = {field for group, _ in groups for field in group[0] if field in self.values}
        if not found or (self._required and len(found) < len(self.values)):
            raise KeyError(f"PadCollate pads {list(self.values)}, but samples have {list(rows[0])}")

        sizes = (len(t) for _, fields in groups for each in fields.values() for t in each)
        length = self.length_for(max(sizes, default=0))
        for group, sequences in groups:
            for field, tensors in sequences.items():
                like = max(tensors, key=len)  # an empty list has no dtype of its own
                for row, tensor in zip(group, tensors, strict=True):
                    start = length - len(tensor) if self.side == "left" else 0
                    row[field] = like.new_full((length, *like.shape[1:]), self.values.get(field, 0))
                    row[field][start : start + len(tensor)] = tensor.view(-1, *like.shape[1:])
        batch = collate(rows)
        return batch if isinstance(samples[0], Mapping) else tuple(batch.values())

    def _groups(self, rows: list[dict[Any, Any]]) -> Iterator[list[dict[Any, Any]]]:
        """The rows, and then copies of each mapping in them, which take its place."""
        yield rows
        for name in [name for name, value in rows[0].items() if isinstance(value, Mapping)]:
            if all(isinstance(row.get(name), Mapping) for row in rows):
                for row in rows:
                    row[name] = dict(row[name])
                yield from self._groups([row[name] for row in rows])

    def _sequences(self, rows: list[dict[Any, Any]]) -> dict[Any, list[torch.Tensor]]:
        """Those to pad, by their field."""
        wanted = [*self.values, "attention_mask"] if self.side == "left" else self.values
        fields = [field for field in wanted if field in rows[0]]
        sequences = {field: [torch.as_tensor(row[field]) for row in rows] for field in fields}
        sequences = {field: each for field, each in sequences.items() if each[0].dim()}
        if not self._required and _are_multi_label(sequences):
            for row, labels in zip(rows, sequences.pop("labels"), strict=True):
                row["labels"] = labels
        if self.side == "left" and "input_ids" in sequences and "attention_mask" not in rows[0]:
            # Without one, a causal model would read the padding.
            ones = (torch.ones(len(ids), dtype=torch.int64) for ids in sequences["input_ids"])
            sequences["attention_mask"] = list(ones)
        return sequences

    def length_for(self, longest: int) -> int:
        if longest > self.lengths[-1]:
            raise BadArgument(
                f"a sample has the length {longest}, and PadCollate's lengths end at "
                f"{self.lengths[-1]}: truncate it, or add a length"
            )
        return next(length for length in self.lengths if length >= longest)

    def filled(self, counts: np.ndarray) -> float:
        """The share that is not padding, of batches whose samples have these lengths."""
        places = np.searchsorted(self.lengths, counts.max(1))
        return float(counts.mean() / np.take(self.lengths, places).mean())

    def without(self, field: Any) -> "PadCollate":
        """One that stacks `field` as it is."""
        other = copy.copy(self)
        other.values = {name: value for name, value in self.values.items() if name != field}
        return other

    def longest_only(self) -> "PadCollate":
        """For hosts that must all have one shape, and cannot see each other's samples."""
        return PadCollate(self.lengths[-1:], self.values if self._required else None, self.side)


def _are_multi_label(sequences: Mapping[Any, list[torch.Tensor]]) -> bool:
    """Labels of one length, which is not that of the tokens, that cannot be token ids."""
    labels, tokens = sequences.get("labels"), sequences.get("input_ids")
    if not labels or not tokens or len(set(map(len, labels))) > 1:
        return False
    if list(map(len, labels)) == list(map(len, tokens)) or len(labels[0]) == 0:
        return False
    return all(t.is_floating_point() or bool(((t == 0) | (t == 1)).all()) for t in labels)
