"""Data that cannot be indexed: an IterableDataset, or a torchdata node.

One reader takes the samples in the stream's own order, so workers change nothing. If all ranks
have the same stream, each reads all of it and keeps its own rows. If not, each keeps all it reads.
"""

import dataclasses
import itertools
import math
import pickle
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker

from tpuloop.data.feed import EvalBatch, Feed
from tpuloop.data.seeding import Purpose
from tpuloop.data.source import Source
from tpuloop.data.stream_reader import Position, Reader, why_read_again
from tpuloop.data.workers import ToDevice
from tpuloop.errors import ConfigError
from tpuloop.state import Cursor, State
from tpuloop.trees import Packed, map_leaves, pack

_ENTRY = "data.train"  # the name of the stream's position in a checkpoint
_COMPARED = 8  # samples that ranks compare, to see whether they have one stream or one each


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


class StreamFeed(Feed):
    length = None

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
        arguments = self._source_arguments(self.options.eval_batch_size)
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

    def _train_source(self, size: int, state: State) -> Source:
        return StreamSource(
            *self._source_arguments(size),
            shared=_ENTRY not in state.per_rank,
            start=Position(**state.cursor.stream),
            epochs=self.options.config.train.epochs or math.inf,
        )

    def _cursor_after(self, state: State, last: Packed) -> Cursor | None:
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
