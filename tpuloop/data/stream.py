"""Data that cannot be indexed: an IterableDataset, or a torchdata node.

One reader takes the samples in the stream's own order, so workers change nothing. If all ranks
have the same stream, each reads all of it and keeps its own rows. If not, each keeps all it reads.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import multiprocessing
import pickle
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data._utils import worker
from tqdm import tqdm

from tpuloop import values
from tpuloop.data import seeding
from tpuloop.data.batches import DataError, Padding, Source, failure
from tpuloop.data.feed import Checksums, EvalBatch, Feed
from tpuloop.data.seeding import OwnGenerators, Purpose, States, seed_host, seeded_entropy
from tpuloop.data.workers import search_hooks
from tpuloop.errors import ConfigError
from tpuloop.process import warn_once, watching
from tpuloop.search import Guard, Search, roots
from tpuloop.state import STREAM, Cursor
from tpuloop.values import FlatTree, flatten, map_leaves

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


@dataclasses.dataclass
class Position:
    """A place in a stream. It travels with each batch, so what is saved is what was trained."""

    epoch: int = 0
    offset: int = 0  # samples read in this epoch
    state: Any = None  # the stream's own, if it can go straight back to that
    generators: States = dataclasses.field(default_factory=dict)
    opening: tuple[Any, States] | None = None  # those two at the start of the epoch
    first_sample: str = ""  # a checksum of the batch's first sample, and of the draws for it

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Position":
        if saved.get("read_again"):  # how 0.2 marked a state from the start of the epoch
            return cls(saved["epoch"], saved["offset"], opening=(saved["state"], {}))
        return cls(**saved)

    def as_saved(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "first_sample"}


class Reader:
    """Goes through a stream, epoch after epoch, seeding each sample by its place.

    The stream's own generators run on from sample to sample, so a position has their states.
    It calls `beat` for every sample, to show that it has not stalled.
    """

    def __init__(
        self,
        dataset: Any,
        generators: OwnGenerators,
        seeds: tuple[int, Purpose, int],
        beat: Callable[[], None],
    ) -> None:
        """`seeds` has the run's seed, the purpose and the rank."""
        self._dataset, self._node, self._generators = dataset, _node(dataset), generators
        self._seeding, self._beat = seeds, beat
        self._stateful = why_read_again(dataset) is None
        self._first_state = _first_state(dataset) if self._stateful and not self._node else None
        self._samples: Iterator[Any] = iter(())
        self._opening: tuple[Any, States] | None = None
        self._taken: list[Any] = []  # a sample that seeking has read, and `take` has not given yet
        self._checksum, self._draws = "", list[object]()  # after the latest batch's first sample
        self.epoch = self.offset = 0

    def seek(self, position: Position, first_sample: str = "", show_progress: bool = False) -> None:
        """`first_sample` is the checksum that the next sample had in an earlier launch."""
        self._taken = []
        if self._stateful and position.state is not None and self._jump(position, first_sample):
            return
        first = self._first_state if position.epoch == 0 else None
        self._open(position.epoch, *(position.opening or (first, self._generators.built)))
        quiet = not (show_progress and position.offset)
        skipped = range(position.offset)
        for _ in tqdm(skipped, "Replaying the stream", disable=quiet, file=sys.stdout):
            if self._next() is _END:
                raise DataError(f"the stream now ends before sample {position.offset} of the epoch")

    def _jump(self, position: Position, first_sample: str) -> bool:
        """Load the stream's state, unless it draws its order at the top of `__iter__`.

        That code now runs with a later sample, and would draw other numbers than it did.
        """
        as_built = Guard(Search(roots({"": self._dataset}), skip=_is_a_librarys))
        self._load(position)
        if position.opening is None:
            return True
        self._taken = [self._first()]
        if self._checksum == first_sample or not self._has_drawn(position):
            return True
        # See whether the sample after this one is the same if the stream starts there.
        following, self._taken = self.position(), []
        self._first()
        going_on = self._checksum
        as_built.put_back()
        self._load(following)
        self._first()
        as_built.put_back()
        if self._checksum != going_on:
            return False
        self._load(position)
        return True

    def _load(self, position: Position) -> None:
        at_start = position.opening[1] if position.opening else {}
        self._open(position.epoch, position.state, at_start, position.generators)
        self.offset, self._opening = position.offset, position.opening

    def _has_drawn(self, position: Position) -> bool:
        """Whether the sample after `position`, which was the last read, used any generator."""
        own = values.digest(self._generators.states()) != values.digest(position.generators)
        drawn = seeding.have_drawn(self._draws, *self._seeding, position.epoch, position.offset)
        return own or any(drawn) or seeding.entropy_was_used()

    def _first(self) -> Any:
        """The next sample, whose checksum is noted."""
        if self._taken:
            return self._taken.pop()
        sample, self._draws = self._next(), seeding.next_draws()
        self._generators.refresh()
        self._checksum = values.digest((sample, self._draws, self._generators.states()))
        return sample

    def take(self, count: int, epochs: float) -> list[Any]:
        """`count` samples, or fewer if the last of `epochs` ends first."""
        samples: list[Any] = []
        rewound, read = False, self._first
        while len(samples) < count and self.epoch < epochs:
            sample, read = read(), self._next
            if sample is not _END:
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
        self._generators.refresh()
        now = self._state(), self._generators.states()
        return Position(self.epoch, self.offset, *now, self._opening, self._checksum)

    def _state(self) -> Any:
        return copy.deepcopy((self._node or self._dataset).state_dict()) if self._stateful else None

    def _open(
        self, epoch: int, state: Any, at_start: States | None = None, now: States | None = None
    ) -> None:
        """The generators get the states `at_start` before `set_epoch`, and `now` after it."""
        self.epoch, self.offset, own = epoch, 0, self._generators
        seed_host(*self._seeding, epoch)
        own.refresh()
        own.set_states(at_start or {})
        at_start = own.states()
        try:
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            if self._node:
                self._node.reset(copy.deepcopy(state))
            elif state is not None:
                self._dataset.load_state_dict(copy.deepcopy(state))
            own.refresh()
            own.set_states(now or {})
            if hasattr(self._dataset, "_ex_iterable"):  # Hugging Face's start each epoch afresh
                self._opening = self._first_state, at_start
            elif self._seeding[1] is Purpose.SAMPLE:
                self._opening = self._state() if state is None else state, at_start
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
        self._beat()
        self.offset += sample is not _END
        return sample


def _is_a_librarys(value: Any) -> bool:
    """A library's stream starts afresh by itself, and its threads must not be disturbed."""
    is_plain = isinstance(value, (*values.CONTAINERS, np.ndarray, Tensor))
    return not (is_plain or values.is_users(type(value).__module__))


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


class StreamFeed(Feed):
    def track(self, per_rank: bool | None) -> None:
        config, state = self.options.config, self.state
        per_rank = not self._is_shared() if per_rank is None else per_rank
        state.cursor.stream = Position().as_saved()
        state.track(STREAM, state.cursor, per_rank)
        if (config.train.epochs or 0) % 1:
            raise ConfigError("train.epochs must be a whole number, since data.train is a stream")
        if why := why_read_again(self.dataset):
            warn_once(f"a resume must read data.train again up to its place, because {why}")
        if (config.data.workers or 0) > 1:
            warn_once("a stream is read by one worker, so that its order stays the same")

    def eval_batches(self, padding: Padding) -> Generator[EvalBatch]:
        with self.generators.borrowed():  # the training stream may share them
            yield from self._eval_batches(padding)

    def _eval_batches(self, padding: Padding) -> Generator[EvalBatch]:
        group = self.options.group
        arguments = self.source_arguments(self.options.eval_batch_size)
        source = StreamSource(*arguments, shared=self._is_shared(), padding=padding)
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
                flat = source.noted(
                    functools.partial(source.eval_batch, samples, own, count, own[0])
                )
                self.handle_notes([flat])
                (tensors,) = self.options.to_device(iter([flat.tensors]), source.rows, False)
                contents, real = flat.outline.fill(tensors)
                yield EvalBatch(contents, real, count, bool(padded))
            if start == 0:
                raise ConfigError("the stream to score is empty")
        finally:
            reader.seek(Position())  # for the next eval

    def train_source(self, size: int) -> Source:
        state, hooks = self.state, search_hooks(self.options.engine).found
        return StreamSource(
            *self.source_arguments(size),
            shared=STREAM not in state.per_rank,
            start=Position.from_saved(state.cursor.stream),
            first_sample=self.expected.get("first sample", ""),
            hooks_draw=any(id(each) in hooks for each in self.generators.found.values()),
            epochs=self.options.config.train.epochs or math.inf,
        )

    def name_samples(self, position: int, most: int) -> str:
        last = position + self.options.config.data.batch_size - 1
        return f"the samples {position} to {last} since the stream first began"

    def can_seek(self) -> bool:
        return why_read_again(self.dataset) is None

    def checksums(self, micro_batches: list[FlatTree]) -> Checksums:
        first = getattr(micro_batches[0].position, "first_sample", "")
        return super().checksums(micro_batches) | {"first sample": first}

    def fetch(
        self, source: Source, starts: range, workers: int | None = None, on_host: bool = False
    ) -> Generator[FlatTree]:
        assert isinstance(source, StreamSource)
        with watching(lambda: source.pulse.value, self.options.watchdog.beat):  # also in a worker
            yield from super().fetch(source, starts, workers, on_host)

    def cursor_after(self, last: FlatTree) -> Cursor | None:
        """The shortest stream ends the epochs for all ranks."""
        config, state, position = self.options.config, self.state, last.position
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

    def make(self, start: int) -> FlatTree:
        is_first = self._reader is None
        with self.generators.borrowed() if self.hooks_draw else contextlib.nullcontext():
            samples = self._read()
        if len(samples) < self.wanted:
            return flatten(None)
        rows, positions = self.own_rows(samples), self.own_positions(start)
        spare = map_leaves(rows, Tensor, Tensor.clone) if is_first and self.collate else None
        batch = self.join(rows, positions, Purpose.COLLATE, positions.start)
        if self.collates_generators.refresh() and spare:  # one was made on first use, with no seed
            batch = self.join(spare, positions, Purpose.COLLATE, positions.start)
        return flatten(batch)._replace(position=self.start)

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
