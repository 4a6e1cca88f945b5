"""Pack documents into rows of one length. The plan is part of the checkpoint format."""

import bisect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from tpuloop.data import Composed, indexed_length, is_chats
from tpuloop.data.batches import LOSS_MASKS, UNSCORED, loss_masks
from tpuloop.errors import BadArgument

Integers = NDArray[np.int64]

_WHOLE = slice(None)
_CHECKED = 64  # documents
_MANY_ROWS = 10**6  # for one document


class Pack(Composed):
    """Rows of `length` tokens, from documents that have `input_ids` and perhaps `labels`.

    `position_ids` start again at each document. `lengths` has the documents' numbers of tokens,
    and saves reading them all to find out.
    """

    def __init__(self, dataset: Any, length: int, lengths: Sequence[int] | None = None) -> None:
        if not isinstance(length, int | np.integer) or length < 2:
            raise BadArgument(f"Pack's length should be a whole number from 2 on, not {length!r}")
        self.dataset, self.datasets, self.length = dataset, [dataset], int(length)
        count = indexed_length("Pack's dataset", dataset)
        if lengths is None and is_chats(dataset):
            lengths = dataset.token_counts
            if dataset.has_pairs:
                raise BadArgument("Pack cannot take chosen and rejected pairs: use PadCollate")
            if (longest := lengths.max()) > self.length:
                raise BadArgument(
                    f"Pack's length is {length:,}, so it would part an answer from its prompt in a "
                    f"chat of {longest:,} tokens. Give Pack and Chats the same length."
                )
        if lengths is None:
            indices = tqdm(range(count), "Measuring documents", delay=10, leave=False)
            lengths = [len(self._document(index)[0]) for index in indices]
        self._lengths = _checked(lengths, count)

        # A piece is a document, or one row's worth of a longer one.
        pieces = -(-self._lengths // self.length)
        if pieces.max() > _MANY_ROWS:  # a wrong length could fill the memory with its plan
            self._read(int(pieces.argmax()), slice(0))
        documents = np.repeat(np.arange(count), pieces)
        starts = np.arange(len(documents)) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        starts *= self.length
        rows = _best_fit(np.minimum(self._lengths[documents] - starts, self.length), self.length)
        order = np.argsort(rows, kind="stable")
        self._documents, self._starts = documents[order], starts[order]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(rows))])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        own = slice(*self._bounds[index : index + 2])
        pieces = zip(self._documents[own].tolist(), self._starts[own].tolist(), strict=True)
        read = [self._read(number, slice(at, at + self.length)) for number, at in pieces]
        return self.row(read, self.length)

    @staticmethod
    def row(documents: list[tuple[Tensor, Tensor]], length: int) -> dict[str, Tensor]:
        """From each document's tokens and labels."""
        ids = torch.zeros(length, dtype=torch.int64)
        labels, positions, used = ids + UNSCORED, ids.clone(), 0
        for tokens, targets in documents:
            end = used + len(tokens)
            ids[used:end], positions[used:end] = tokens, torch.arange(len(tokens))
            labels[used + 1 : end] = targets[1:]
            used = end
        positions[used:] = torch.arange(length - used)  # the padding is a document of its own
        return {"input_ids": ids, "labels": labels, "position_ids": positions}

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows of {self.length:,} tokens"
        return f"Pack: {len(self._lengths):,} documents in {rows}, {self.filled:.1%} filled"

    @property
    def filled(self) -> float:
        return float(self._lengths.sum() / (len(self) * self.length))

    def longest_document(self) -> Tensor:
        return self._read(int(self._lengths.argmax()))[0]

    def check_lengths(self) -> None:
        """Of a few documents. Each of the others is checked when it is read."""
        for index in np.unique(np.linspace(0, len(self._lengths) - 1, _CHECKED).astype(int)):
            self._read(int(index))

    def _read(self, index: int, piece: slice = _WHOLE) -> tuple[Tensor, Tensor]:
        """Only the piece is converted, or a long document would be for each of its rows."""
        tokens, labels, masks = self._document(index, piece)
        if len(tokens) != self._lengths[index]:
            raise BadArgument(
                f"Pack's lengths say that document {index} has {self._lengths[index]} tokens, but "
                f"it has {len(tokens)}. A document must have the same length whenever it is read."
            )
        scored = _as_tensor(labels[piece])
        for mask in masks:
            scored = scored.masked_fill(_as_tensor(mask[piece]) == 0, UNSCORED)
        return _as_tensor(tokens[piece]), scored

    def _document(self, index: int, piece: slice = _WHOLE) -> tuple[Any, Any, list[Any]]:
        """Its tokens, its labels, and the masks that say which of those are scored."""
        document = self.dataset[index]
        if not (isinstance(document, Mapping) and _is_flat(document.get("input_ids"))):
            problem = f"should be a mapping with one list of input_ids, not {document!r:.80}"
        elif not _is_flat(labels := _labels(document)) or len(labels) != len(document["input_ids"]):
            problem = "should have one label for each token, unshifted, or no labels"
        elif 0 in document.get("attention_mask", ())[piece]:
            problem = "has padding, by its attention_mask: tokenize without any"
        elif document.get("labels") is None and (unknown := _unknown_masks(document)):
            problem = (
                f"has {unknown[0]}, which Pack would drop. Give it labels, with -100 where unscored"
            )
        elif any(not _is_flat(m) or len(m) != len(labels) for m in loss_masks(document)):
            problem = "should have one value for each token in its mask of what is scored"
        else:
            return document["input_ids"], labels, loss_masks(document)
        raise BadArgument(f"Pack's document {index} {problem}")


def _labels(document: Mapping[str, Any]) -> Any:
    return document["input_ids"] if document.get("labels") is None else document["labels"]


def _unknown_masks(document: Mapping[str, Any]) -> list[str]:
    """Fields that may say what is scored, in a way that is not known here."""
    known = *LOSS_MASKS, "attention_mask", "special_tokens_mask"
    names = (name for name, value in document.items() if name not in known and _is_flat(value))
    for_tokens = (name for name in names if len(document[name]) == len(document["input_ids"]))
    return [name for name in for_tokens if re.search("mask|label|weight", str(name))]


def _is_flat(tokens: Any) -> bool:
    if isinstance(tokens, Tensor | np.ndarray):
        return tokens.ndim == 1
    return isinstance(tokens, list | tuple | range) and all(np.ndim(t) == 0 for t in tokens[:1])


def _as_tensor(tokens: Any) -> Tensor:
    """An array is copied: torch warns of one that is read-only, as a mapped file is."""
    own = tokens.astype(np.int64) if isinstance(tokens, np.ndarray) else tokens
    return torch.as_tensor(own, dtype=torch.int64)


def _checked(lengths: Any, count: int) -> Integers:
    array = np.asarray(lengths)
    if array.shape != (count,):
        raise BadArgument(
            f"Pack's lengths should have a number for each of its {count:,} documents, but they "
            f"have the shape {list(array.shape)}"
        )
    if array.dtype.kind not in "iu" or array.min() < 0:
        raise BadArgument("Pack's lengths should be whole numbers from 0 on")
    if not array.any():
        raise BadArgument("Pack's documents are all empty")
    return array.astype(np.int64)


def _best_fit(sizes: Integers, length: int) -> Integers:
    """Each piece's row. The longest go first, each into the fullest row that has room for it.

    Pieces of one size are placed together, so Python's work does not grow with their number.
    """
    rows = np.empty(len(sizes), dtype=np.int64)
    # NumPy's stable sort takes linear time for 16-bit keys.
    by_size = np.argsort(sizes.astype(np.min_scalar_type(length)), kind="stable")
    counts = np.bincount(sizes)
    ends, opened = np.cumsum(counts), 0
    with_room: dict[int, list[Integers]] = {}  # rows, by their free places
    rooms: list[int] = []  # its keys, in order

    for size in np.flatnonzero(counts)[::-1].tolist():
        waiting = by_size[ends[size] - counts[size] : ends[size]]
        while len(waiting):
            place = bisect.bisect_left(rooms, size)
            room = rooms[place] if place < len(rooms) else length
            each = min(room // size, len(waiting))
            wanted = len(waiting) // each
            if place == len(rooms):
                chosen, opened = np.arange(opened, opened + wanted), opened + wanted
            else:
                chosen, rest = np.split(with_room[room].pop(), [wanted])
                with_room[room] += [rest] if len(rest) else []
                if not with_room[room]:
                    del with_room[rooms.pop(place)]
            placed, waiting = np.split(waiting, [len(chosen) * each])
            rows[placed] = np.repeat(chosen, each)
            if left := room - each * size:
                if left not in with_room:
                    bisect.insort(rooms, left)
                with_room.setdefault(left, []).append(chosen)

    # Rows follow their first pieces, or an unshuffled epoch would go from long to short.
    firsts = np.full(opened, len(rows))
    np.minimum.at(firsts, rows, np.arange(len(rows)))
    is_first = np.zeros(len(rows), dtype=bool)
    is_first[firsts] = True
    return (np.cumsum(is_first) - 1)[firsts][rows]
