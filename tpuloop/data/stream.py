"""Data that cannot be indexed: an IterableDataset, or a torchdata node.

One reader takes the samples in the stream's own order, so workers change nothing. If all ranks
have the same stream, each reads all of it and keeps its own rows. If not, each keeps all it reads.
"""

import copy
import dataclasses
import itertools
import math
import pickle
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker
from tqdm import tqdm

from tpuloop.data.feed import EvalBatch, Feed
from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.data.source import DataError, Source, failure
from tpuloop.data.workers import ToDevice
from tpuloop.errors import ConfigError
from tpuloop.state import Cursor, State
from tpuloop.trees import Packed, map_leaves, pack

_ENTRY = "data.train"  # the name of the stream's position in a checkpoint
_COMPARED = 8  # samples that ranks compare, to see whether they have one stream or one each
_END = object()
_first_states: dict[int, Any] = {}


def why_read_again(dataset: Any) -> str | None:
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


class Position(NamedTuple):
    """A place in a stream. It travels with each batch, so what is saved is what was trained."""

    epoch: int = 0
    offset: int = 0  # samples read in this epoch
    state: Any = None  # the stream's own


class Reader:
    """Goes through a stream, epoch after epoch, seeding each sample by its place."""

    def __init__(self, dataset: Any, seed: int, purpose: Purpose, rank: int) -> None:
        self._dataset, self._node = dataset, _node(dataset)
        self._seeding = seed, purpose, rank
        self._stateful = why_read_again(dataset) is None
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
        skipped = range(position.offset)
        for _ in tqdm(skipped, "Replaying the stream", disable=quiet, file=sys.stdout):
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


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


class StreamFeed(Feed):
    def track(self, state: State, saved: dict[str, bool], warn: Callable[[str], None]) -> None:
        config = self.options.config
        per_rank = saved[_ENTRY] if _ENTRY in saved else not self._is_shared()
        state.cursor.stream = Position()._asdict()
        state.track(_ENTRY, state.cursor, per_rank)
        if (config.train.epochs or 0) % 1:
            raise ConfigError("train.epochs must be a whole number, since data.train is a stream")
        if why := why_read_again(self.dataset):
            warn(f"a resume must read data.train again up to its place, because {why}")
        if (config.data.workers or 0) > 1:
            warn("a stream is read by one worker, so that its order stays the same")

    def eval_batches(self, to_device: ToDevice) -> Generator[EvalBatch]:
        group = self.options.group
        arguments = self.source_arguments(self.options.eval_batch_size)
        source = StreamSource(*arguments, shared=self._is_shared())
        reader, filler = source.reader(Purpose.EVAL_SAMPLE), list[Any]()
        reader.seek(Position())
        try:
            for start in itertools.count(0, source.size):
                samples = source.own_rows(reader.take(source.wanted, epochs=1))
                count = len(samples)
                any_left, padded = group.all_max([count > 0, count < source.rows])
                if not any_left:
                    break
                if padded and not filler:  # a rank may have no sample of its own to repeat
                    filler = next(last for last in group.all_gather(samples[-1:]) if last)
                samples += filler * (source.rows - count)
                positions = source.own_positions(start)
                batch = source.join(samples, positions, Purpose.EVAL_COLLATE, positions.start)
                packed = pack((batch, torch.arange(source.rows) < count))
                (tensors,) = to_device(iter([packed.tensors]), source.rows, False)
                contents, real = packed.outline.fill(tensors)
                yield EvalBatch(contents, real, count, bool(padded))
            if start == 0:
                raise ConfigError("the stream to score is empty")
        finally:
            reader.seek(Position())  # for the next eval

    def train_source(self, size: int, state: State) -> Source:
        return StreamSource(
            *self.source_arguments(size),
            shared=_ENTRY not in state.per_rank,
            start=Position(**state.cursor.stream),
            epochs=self.options.config.train.epochs or math.inf,
        )

    def cursor_after(self, state: State, last: Packed) -> Cursor | None:
        """The shortest stream ends the epochs for all ranks."""
        config, position = self.options.config, last.position
        over, epoch = self.options.group.all_max([not position, position.epoch if position else 0])
        if over and (state.step == 0 or config.train.steps):
            raise ConfigError("data.train is empty, or does not fill one batch")
        if over:
            return None
        return Cursor(state.samples + config.data.batch_size, epoch, position._asdict())

    def _is_shared(self) -> bool:
        """Whether all ranks have the same stream. Looking leaves it at its start."""
        group = self.options.group
        if group.size == 1:
            return True
        reader = Reader(self.dataset, self.options.config.seed, Purpose.SAMPLE, rank=0)
        reader.seek(Position())
        samples = reader.take(_COMPARED, epochs=1)
        reader.seek(Position())
        mine = pickle.dumps(map_leaves(samples, Tensor, lambda tensor: tensor.tolist()))
        return len(set(group.all_gather(mine))) == 1


@dataclasses.dataclass
class StreamSource(Source):
    """Batches must be asked for in order. One without a position says that the stream is over."""

    shared: bool = True  # whether the stream is the same on all ranks
    start: Position = dataclasses.field(default_factory=Position)
    epochs: float = math.inf
    _reader: Reader | None = None
    most_workers = 1

    def __getitem__(self, start: int) -> Packed:
        if self._reader is None:  # only now, since this may be a worker
            worker._worker_info = None  # or the stream might take another order than without one
            self._reader = self.reader(Purpose.SAMPLE)
            self._reader.seek(self.start, show_progress=self.rank == 0)
        samples = self._reader.take(self.wanted, self.epochs)
        if len(samples) < self.wanted:
            return pack(None)
        positions = self.own_positions(start)
        batch = self.join(self.own_rows(samples), positions, Purpose.COLLATE, positions.start)
        return pack(batch)._replace(position=self._reader.position())

    @property
    def wanted(self) -> int:
        """The samples that this rank reads for one batch."""
        return self.size if self.shared else self.rows

    def reader(self, purpose: Purpose) -> Reader:
        return Reader(self.dataset, self.seed, purpose, 0 if self.shared else self.rank)

    def own_rows(self, samples: list[Any]) -> list[Any]:
        first = self.rank * self.rows if self.shared else 0
        return samples[first : first + self.rows]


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
