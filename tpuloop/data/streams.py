"""Data that cannot be indexed: an IterableDataset, or a torchdata node.

One reader takes the samples in the stream's own order, so workers change nothing. A stream that is
the same on all ranks is read by each, which keeps its own rows; one that differs is all its own.
"""

import copy
import dataclasses
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker
from tqdm import tqdm

from tpuloop.data.batches import Packed, pack
from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.data.sources import DataError, Source, failure

_END = object()
_first_states: dict[int, Any] = {}


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


def why_replayed(dataset: Any) -> str | None:
    """Why a resume has to read the stream again up to its place, if it has to."""
    if not all(hasattr(dataset, name) for name in ("state_dict", "load_state_dict")):
        return None if _node(dataset) else "it has no state_dict() and load_state_dict()"
    inner: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    while inner:  # the stages of a Hugging Face stream
        stage = inner.pop()
        if "BufferShuffled" in type(stage).__name__:
            return "its state_dict() leaves out the samples in its shuffle buffer"
        inner += getattr(stage, "ex_iterables", [])
        inner += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return None


@dataclasses.dataclass
class Position:
    """A place in a stream. It travels with each batch, so what is saved is what was trained."""

    epoch: int = 0
    offset: int = 0  # samples read in this epoch
    state: Any = None  # the stream's own

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Reader:
    """Goes through a stream, epoch after epoch, seeding each sample by its place."""

    def __init__(self, dataset: Any, seed: int, purpose: Purpose, rank: int) -> None:
        self._dataset, self._node = dataset, _node(dataset)
        self._seeding = seed, purpose, rank
        self._stateful = why_replayed(dataset) is None
        self._first_state = _first_state(dataset) if self._stateful and not self._node else None
        self._samples: Iterator[Any] = iter(())
        self.epoch = self.offset = 0

    def seek(self, position: Position, show_progress: bool = False) -> None:
        if self._stateful and position.state is not None:
            self._open(position.epoch, position.state)
            self.offset = position.offset
            return
        self._open(position.epoch, self._first_state if position.epoch == 0 else None)
        quiet = not (show_progress and position.offset)
        for _ in tqdm(
            range(position.offset), "Replaying the stream", disable=quiet, file=sys.stdout
        ):
            if self._next() is _END:
                raise DataError(f"the stream now ends before sample {position.offset} of the epoch")

    def take(self, count: int, epochs: float) -> list[Any]:
        """`count` samples, or fewer if the last of `epochs` ends first."""
        samples: list[Any] = []
        rewound = False
        while len(samples) < count and self.epoch < epochs:
            if (sample := self._next()) is not _END:
                samples.append(sample)
            elif self.offset and self.epoch + 1 >= epochs:
                break
            elif self.offset:
                self._open(self.epoch + 1, None)
                rewound = False
            elif self._first_state is not None and not rewound:  # it does not start again by itself
                self._open(self.epoch, self._first_state)
                rewound = True
            elif self.epoch:
                raise DataError("the stream gave nothing after its first epoch: it cannot restart")
            else:
                break
        return samples

    def position(self) -> Position:
        owner = self._node or self._dataset
        state = copy.deepcopy(owner.state_dict()) if self._stateful else None
        return Position(self.epoch, self.offset, state)

    def _open(self, epoch: int, state: Any) -> None:
        self.epoch, self.offset = epoch, 0
        seed_host(*self._seeding, epoch)
        try:
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            if self._node:
                self._node.reset(copy.deepcopy(state))
            elif state is not None:
                self._dataset.load_state_dict(copy.deepcopy(state))
            self._samples = iter(self._node or self._dataset)
        except Exception:
            raise failure(f"the stream raised at the start of epoch {epoch}") from None

    def _next(self) -> Any:
        seed_host(*self._seeding, self.epoch, self.offset)
        try:
            sample = next(self._samples, _END)
        except Exception:
            raise failure(
                f"the stream raised at sample {self.offset} of epoch {self.epoch}"
            ) from None
        self.offset += sample is not _END
        return sample


@dataclasses.dataclass
class StreamSource(Source):
    """Batches must be asked for in order. One without a position says that the stream is over."""

    shared: bool = True  # whether the stream is the same on all ranks
    start: Position = dataclasses.field(default_factory=Position)
    epochs: float = float("inf")
    _reader: Reader | None = None

    def __getitem__(self, at: int) -> Packed:
        if self._reader is None:  # only now, since this may be a worker
            worker._worker_info = None  # or the stream might take another order than without one
            self._reader = self.reader(Purpose.SAMPLE)
            self._reader.seek(self.start, show_progress=self.rank == 0)
        samples = self.own(self._reader.take(self.wanted, self.epochs), whole=True)
        if not samples:
            return pack(None)
        positions = self.own_positions(at)
        batch = self.join(samples, positions, Purpose.COLLATE, positions.start)
        return pack(batch)._replace(position=self._reader.position())

    @property
    def wanted(self) -> int:
        return self.size if self.shared else self.rows

    def reader(self, purpose: Purpose) -> Reader:
        return Reader(self.dataset, self.seed, purpose, 0 if self.shared else self.rank)

    def own(self, samples: list[Any], whole: bool = False) -> list[Any]:
        """This rank's rows of `wanted` samples. With `whole`, nothing if any are lacking."""
        if whole and len(samples) < self.wanted:
            return []
        first = self.rank * self.rows if self.shared else 0
        return samples[first : first + self.rows]


def first_samples(dataset: Any, seed: int, count: int) -> list[Any]:
    """A look at the start of a stream, which leaves it at its start."""
    reader = Reader(dataset, seed, Purpose.SAMPLE, rank=0)
    reader.seek(Position())
    samples = reader.take(count, epochs=1)
    reader.seek(Position())
    return samples


def _first_state(dataset: Any) -> Any:
    """A stream's state when it was first seen. Asking again would give where it was last read."""
    if id(dataset) not in _first_states:
        _first_states[id(dataset)] = copy.deepcopy(dataset.state_dict())
        weakref.finalize(dataset, _first_states.pop, id(dataset))
    return _first_states[id(dataset)]


def _node(dataset: Any) -> Any:
    """The torchdata node that `dataset` is, or that it loads."""
    node = getattr(dataset, "root", dataset)
    return node if hasattr(node, "reset") and hasattr(node, "get_state") else None
