"""Data that cannot be indexed: an IterableDataset, or a torchdata node.

One reader takes the samples in the stream's own order, so workers change nothing. If all ranks
have the same stream, each reads all of it and keeps its own rows. If not, each keeps all it reads.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import multiprocessing
import pickle
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker

from tpuloop.data.copies import search_hooks
from tpuloop.data.feed import Checksums, EvalBatch, Feed
from tpuloop.data.reader import Position, Reader, why_read_again
from tpuloop.data.seeding import Purpose, seeded_entropy
from tpuloop.data.source import Source
from tpuloop.data.workers import ToDevice
from tpuloop.errors import ConfigError
from tpuloop.state import STREAM, Cursor, State
from tpuloop.trees import Packed, map_leaves, pack

_COMPARED = 8  # samples that ranks compare, to see whether they have one stream or one each
_PULSE_S = 0.1


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


class StreamFeed(Feed):
    def track(self, state: State, saved: dict[str, bool], warn: Callable[[str], None]) -> None:
        config = self.options.config
        per_rank = saved[STREAM] if STREAM in saved else not self._is_shared()
        state.cursor.stream = Position().as_saved()
        state.track(STREAM, state.cursor, per_rank)
        if (config.train.epochs or 0) % 1:
            raise ConfigError("train.epochs must be a whole number, since data.train is a stream")
        if why := why_read_again(self.dataset):
            warn(f"a resume must read data.train again up to its place, because {why}")
        if (config.data.workers or 0) > 1:
            warn("a stream is read by one worker, so that its order stays the same")

    def eval_batches(self, to_device: ToDevice) -> Generator[EvalBatch]:
        with self.generators.borrowed():  # the training stream may share them
            yield from self._eval_batches(to_device)

    def _eval_batches(self, to_device: ToDevice) -> Generator[EvalBatch]:
        group = self.options.group
        arguments = self.source_arguments(self.options.eval_batch_size)
        source = StreamSource(*arguments, shared=self._is_shared(), padding=self.options.padding)
        reader = source.reader(Purpose.EVAL_SAMPLE, self.options.watchdog.beat)
        filler: list[Any] = []
        # A stream that raises on one rank must not leave the others waiting below.
        group.all_or_none(seeded_entropy()(lambda: reader.seek(Position())))
        try:
            for start in itertools.count(0, source.size):
                taken = group.all_or_none(seeded_entropy()(lambda: reader.take(source.wanted, 1)))
                samples = source.own_rows(taken)
                count = len(samples)
                any_left, padded = group.all_max([count > 0, count < source.rows])
                if not any_left:
                    break
                if padded and not filler:  # a rank may have no sample of its own to repeat
                    filler = next(last for last in group.all_gather(samples[-1:]) if last)
                samples += filler * (source.rows - count)
                own = source.own_positions(start)
                packed = source.noted(
                    functools.partial(source.eval_batch, samples, own, count, own[0])
                )
                self.heed([packed])
                (tensors,) = to_device(iter([packed.tensors]), source.rows, False)
                contents, real = packed.outline.fill(tensors)
                yield EvalBatch(contents, real, count, bool(padded))
            if start == 0:
                raise ConfigError("the stream to score is empty")
        finally:
            reader.seek(Position())  # for the next eval

    def train_source(self, size: int, state: State) -> Source:
        hooks = search_hooks(self.engine).found
        return StreamSource(
            *self.source_arguments(size),
            shared=STREAM not in state.per_rank,
            start=Position.from_saved(state.cursor.stream),
            first_sample=self.expected.get("first sample", ""),
            hooks_draw=any(id(each) in hooks for each in self.generators.found.values()),
            epochs=self.options.config.train.epochs or math.inf,
        )

    def can_seek(self) -> bool:
        return why_read_again(self.dataset) is None

    def checksums(self, micro_batches: list[Packed]) -> Checksums:
        first = getattr(micro_batches[0].position, "first_sample", "")
        return super().checksums(micro_batches) | {"first sample": first}

    def fetch(
        self, source: Source, starts: range, to_device: ToDevice, workers: int | None = None
    ) -> Generator[Packed]:
        assert isinstance(source, StreamSource)
        with _beating(self.options.watchdog.beat, source.pulse):
            yield from super().fetch(source, starts, to_device, workers)

    def cursor_after(self, state: State, last: Packed) -> Cursor | None:
        """The shortest stream ends the epochs for all ranks."""
        config, position = self.options.config, last.position
        over, epoch = self.options.group.all_max([not position, position.epoch if position else 0])
        if over and (state.step == 0 or config.train.steps):
            raise ConfigError("data.train is empty, or does not fill one batch")
        if over:
            return None
        return Cursor(state.samples + config.data.batch_size, epoch, position.as_saved())

    def _is_shared(self) -> bool:
        """Whether all ranks have the same stream. Looking leaves it at its start."""
        group = self.options.group
        if group.size == 1:
            return True
        beat = self.options.watchdog.beat  # with several ranks, it times every phase
        beat()
        seeds = self.options.config.seed, Purpose.SAMPLE, 0
        reader = Reader(self.dataset, self.generators, seeds, beat)

        @seeded_entropy()
        def look() -> list[Any]:
            reader.seek(Position())
            samples = reader.take(_COMPARED, epochs=1)
            reader.seek(Position())
            return samples

        samples = group.all_or_none(look)
        mine = pickle.dumps(map_leaves(samples, Tensor, lambda tensor: tensor.tolist()))
        return len(set(group.all_gather(mine))) == 1


@dataclasses.dataclass
class StreamSource(Source):
    """Batches must be asked for in order. One without a position says that the stream is over."""

    shared: bool = True  # whether the stream is the same on all ranks
    start: Position = dataclasses.field(default_factory=Position)  # of the next batch
    first_sample: str = ""  # its checksum, if a checkpoint has that
    hooks_draw: bool = False  # whether hooks use the stream's generators too
    epochs: float = math.inf
    pulse: Any = dataclasses.field(default_factory=lambda: multiprocessing.RawValue("Q"))
    _reader: Reader | None = None
    most_workers = 1

    def make(self, start: int) -> Packed:
        is_first = self._reader is None
        with self.generators.borrowed() if self.hooks_draw else contextlib.nullcontext():
            samples = self._read()
        if len(samples) < self.wanted:
            return pack(None)
        rows, positions = self.own_rows(samples), self.own_positions(start)
        spare = map_leaves(rows, Tensor, Tensor.clone) if is_first and self.collate else None
        batch = self.join(rows, positions, Purpose.COLLATE, positions.start)
        if self.collates_generators.refresh() and spare:  # one was made on first use, with no seed
            batch = self.join(spare, positions, Purpose.COLLATE, positions.start)
        return pack(batch)._replace(position=self.start)

    def _read(self) -> list[Any]:
        if self._reader is None:  # only now, since this may be a worker
            worker._worker_info = None  # or the stream might take another order than without one
            self._reader = self.reader(Purpose.SAMPLE, self._beat)
            self._reader.seek(self.start, self.first_sample, show_progress=self.rank == 0)
        elif self.hooks_draw:
            self.generators.set_states(self.start.generators)
        samples = self._reader.take(self.wanted, self.epochs)
        if len(samples) == self.wanted:
            self.start = self._reader.position()
        return samples

    def _beat(self) -> None:
        self.pulse.value += 1

    @property
    def wanted(self) -> int:
        """The samples that this rank reads for one batch."""
        return self.size if self.shared else self.rows

    def reader(self, purpose: Purpose, beat: Callable[[], None]) -> Reader:
        seeds = self.seed, purpose, 0 if self.shared else self.rank
        return Reader(self.dataset, self.generators, seeds, beat)

    def own_rows(self, samples: list[Any]) -> list[Any]:
        first = self.rank * self.rows if self.shared else 0
        return samples[first : first + self.rows]


@contextlib.contextmanager
def _beating(beat: Callable[[], None], pulse: Any) -> Iterator[None]:
    """Tell the watchdog whenever the count of samples read moves, also in a worker."""
    done = threading.Event()

    def listen() -> None:
        last = 0
        while not done.wait(_PULSE_S):
            if pulse.value != last:
                last = pulse.value
                beat()

    threading.Thread(target=listen, name="tpuloop-stream", daemon=True).start()
    try:
        yield
    finally:
        done.set()
