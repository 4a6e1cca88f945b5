"""The loop's side of the data: the next step's micro-batches, and the batches of an eval."""

import collections
import contextlib
import copy
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from tpuloop import values
from tpuloop.config.schema import Config
from tpuloop.data.batches import (
    CannotPickle,
    Collate,
    EvalSource,
    Padding,
    Source,
    TrainSource,
    failure,
)
from tpuloop.data.order import sample_indices
from tpuloop.data.seeding import OwnGenerators
from tpuloop.data.workers import Copies, WorkerCount, tracked_by
from tpuloop.distributed.group import Group
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import Error, some
from tpuloop.process import NO_CONTEXT, warn_once
from tpuloop.state import Cursor, State
from tpuloop.values import FlatTree

_FEWEST_STEPS = 4  # workers that last for fewer, twice in a row, cost more than they save

# Moves batches to the device. It takes their tensors, their rows, and whether it may run ahead.
ToDevice = Callable[[Iterator[list[Tensor]], int, bool], Generator[list[Tensor]]]
Checksums = dict[str, str]  # of this rank's next batch, and of how it was made


class TrainBatch(NamedTuple):
    """The data of one step."""

    micro_batches: list[FlatTree]  # this rank's rows, on the device
    cursor: Cursor  # where the data will stand once they are trained on
    is_as_saved: bool | None  # for a resume's first step: whether the checkpoint expected it


class EvalBatch(NamedTuple):
    contents: Any
    real: Tensor  # which of its rows are examples, and not padding
    examples: int  # how many of this rank's rows are
    padded: bool  # whether any rank has padding


class FeedOptions(NamedTuple):
    """What all the feeds of a launch have in common."""

    engine: Any
    config: Config
    group: Group
    watchdog: Watchdog
    to_device: ToDevice
    workers: WorkerCount
    pin_memory: bool
    may_fork: bool
    eval_collate: Collate | None
    eval_batch_size: int


class Feed:
    """For data with a length and an index. A stream has a subclass. Messages call it `name`."""

    def __init__(
        self, name: str, dataset: Any, collate: Collate | None, options: FeedOptions
    ) -> None:
        self.name, self.dataset, self.collate, self.options = name, dataset, collate, options
        self.state: State = options.engine.state
        self.adapted: Collate | None = None  # goes around `collate`, to suit the model
        self.expected: Checksums = {}  # what the checkpoint says of the first batch
        self.latest: TrainBatch | None = None
        self.generators, self._collates_generators = OwnGenerators(dataset), OwnGenerators(None)
        self._parts = {name: dataset, "data.collate": collate}
        self._tracked: dict[str, Any] = {}  # the objects in State that the data has a part in
        self._odd_batch: str | None = None  # why the latest batch may fail in the user's code

        self._batches: Generator[FlatTree] | None = None
        self._ahead: list[FlatTree] | Exception | None = None  # what a save has fetched
        self._copies: Copies | None = None  # while there are batches that hooks could outdate
        self._workers, self._suits_workers = options.workers.count, True
        self._started_at, self._was_brief, self._may_look_ahead = 0, False, False

    def finish_building(self) -> None:
        """Find the data's own generators, as they were built."""
        self._tracked = tracked_by(self._parts, self.state)
        self.generators = OwnGenerators(self.dataset, self._tracked)
        self._collates_generators = OwnGenerators(self.adapted or self.collate, self._tracked)

    def next_batch(self) -> TrainBatch | None:
        """The batch that follows State's cursor, or None if a stream's last epoch is over."""
        began, counter, self._may_look_ahead = time.perf_counter(), self.options.workers, True
        micro_batches, self._ahead = self._upcoming_on_all_ranks(), None
        counter.making_times.append(micro_batches[0].making_s)
        if self._workers and counter.observe(micro_batches, time.perf_counter() - began):
            self._workers = counter.count
            self.close()
        self.handle_notes(micro_batches)
        is_as_saved = None
        if self.expected:
            then, now, self.expected = self.expected, self.checksums(micro_batches), {}
            if then.get("split") == now["split"]:
                is_as_saved = not self.options.group.all_max([then.get("batch") != now["batch"]])[0]
        cursor = self.cursor_after(micro_batches[-1])
        self.latest = None if cursor is None else TrainBatch(micro_batches, cursor, is_as_saved)
        return self.latest

    def next_checksums(self, may_save_again: bool) -> Checksums:
        """For a checkpoint whose state has been copied. The batch is kept for the next step."""
        if not self._may_look_ahead:
            return self.expected
        # Making a batch may change what is tracked, which a second save at this step would keep.
        may_change_state = may_save_again and self._tracked and not self._workers
        if may_change_state or self.state.step >= self.state.total_steps:
            return {}
        try:
            self._ahead = self._upcoming()
        except Exception as error:  # it is the next step's, and no reason to lose this save
            self._ahead = error
            return {}
        if not self._copies and self.state.dataset_length is not None:
            self._copies = Copies(self._parts, self.options.engine)
        return self.checksums(self._ahead)

    def close(self) -> None:
        """End the workers, and drop the batches that were made ahead."""
        batches, self._batches, self._ahead, self._copies = self._batches, None, None, None
        if batches:
            batches.close()

    def _upcoming_on_all_ranks(self) -> list[FlatTree]:
        """If that fails on any rank, all raise, with the state as it was."""
        tracked, own = [] if self._workers else self._tracked.values(), None
        kept = [(o, copy.deepcopy(o.state_dict())) for o in tracked if not isinstance(o, nn.Module)]
        try:
            batches = self._upcoming()
        except Exception as error:
            own = error
        self.options.watchdog.phase(Phase.AGREEING)
        try:
            self.options.group.raise_together("the data", own)
        except Exception:
            # No checkpoint should expect this batch.
            self._may_look_ahead, self.expected = False, {}
            for obj, saved in kept:
                obj.load_state_dict(saved)
            raise
        return batches

    def _upcoming(self) -> list[FlatTree]:
        """Batches that were made before a hook changed the data are dropped, and made again."""
        self.options.watchdog.phase(Phase.DATA)
        if self._copies:
            self._check_copies(self._copies)
        if isinstance(self._ahead, Exception):
            raise self._ahead
        while self._ahead is None:
            batches = self._batches or self._start()
            self._ahead = [next(batches) for _ in range(self.options.config.train.accumulate)]
            notes = (note for batch in self._ahead for note in batch.notes)
            if stale := next((note for note in notes if note.kind == "needs no workers"), None):
                self._do_without_workers(stale.text)
        return self._ahead

    def _check_copies(self, copies: Copies) -> None:
        began = time.perf_counter()
        changed = copies.changed()
        look_s = time.perf_counter() - began
        if not self._workers:
            self._copies = None
        if changed:
            is_brief = self.state.step - self._started_at < _FEWEST_STEPS
            if self._workers and ((is_brief and self._was_brief) or not self.can_seek()):
                self._do_without_workers(f"{changed} changes between steps")
            self._was_brief = is_brief
            self.close()
        elif self._workers and copies.is_too_slow(look_s - self.options.workers.making_s()):
            self._do_without_workers(
                f"hooks use {some(copies.large)}, which is too large to compare at each step"
            )

    def _do_without_workers(self, why: str) -> None:
        self._workers = 0
        self.close()
        warn_once(
            f"{why}. Workers have only a copy of it, so the training process makes the batches "
            "from here on. Set data.workers: 0 to do so from the start."
        )

    def _start(self) -> Generator[FlatTree]:
        config, state = self.options.config, self.state
        size = config.data.batch_size // config.train.accumulate
        end = state.samples + (state.total_steps - state.step) * config.data.batch_size
        source = self.train_source(size)
        if self._workers:
            source.tracked, self._copies = self._tracked, Copies(self._parts, self.options.engine)
        self.options.workers.start(source.most_workers, self._workers > 0 and self.can_seek())
        starts, self._started_at = range(state.samples, min(end, 2**62), size), state.step
        self._batches = self.fetch(source, starts, self._workers)
        return self._batches

    def fetch(
        self, source: Source, starts: range, workers: int | None = None, on_host: bool = False
    ) -> Generator[FlatTree]:
        """The batches at `starts`. Close the generator to end its workers."""
        options = self.options
        workers = min(options.workers.count if workers is None else workers, source.most_workers)
        to_device = None if on_host else options.to_device

        if workers and self._suits_workers:
            from tpuloop.data.processes import bucket_clients, has_grpc, in_workers

            def run(forks: bool) -> Generator[FlatTree]:
                with in_workers(source, starts, workers, options.pin_memory, forks) as batches:
                    yield from _send(batches, to_device, source.rows, ahead=True)

            try:
                return (yield from run(forks=options.may_fork and not bucket_clients()))
            except CannotPickle as error:
                why = str(error)
            if options.may_fork and not has_grpc():
                return (yield from run(forks=True))
            self._suits_workers = False
            whose = "workers cannot be forked once gcsfs uses gRPC, and"
            whose = whose if options.may_fork else "TorchTPU's workers"
            warn_once(
                f"{whose} cannot get a copy of {self.name}: {why}. So the training "
                "process makes its batches. Set data.workers: 0 to do so from the start."
            )
        source.tracked, self._workers, self._copies = {}, 0, None
        # Not ahead, since a thread that made samples would share the step's generators.
        yield from _send(map(source.__getitem__, starts), to_device, source.rows, ahead=False)

    def source_arguments(self, size: int) -> tuple[Any, int, int, Any, Any, Any, int, int]:
        group, own = self.options.group, (self.generators, self._collates_generators)
        collate = self.adapted or self.collate
        return self.dataset, size, self.options.config.seed, collate, *own, group.rank, group.size

    def handle_notes(self, batches: list[FlatTree]) -> None:
        """Act on what was found while they were made."""
        self._odd_batch = None
        for note in (note for batch in batches for note in batch.notes):
            if note.kind == "odd batch":
                self._odd_batch = note.text
            else:
                warn_once(note.text)

    def annotating_errors(self) -> AbstractContextManager[None]:
        """Around code that takes the latest batch: if that was odd, an error says so first."""
        return NO_CONTEXT if self._odd_batch is None else self._blaming_batch()

    @contextlib.contextmanager
    def _blaming_batch(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            what = f"in {self.name}, {self._odd_batch}. Mend that, or handle it in data.collate."
            raise failure(f"{what} The batch then failed with:") from error

    # A stream does the rest in its own way.

    def train_source(self, size: int) -> Source:
        """What makes micro-batches of `size` samples."""
        return TrainSource(*self.source_arguments(size), shuffle=self.options.config.data.shuffle)

    def cursor_after(self, last: FlatTree) -> Cursor | None:
        """The cursor after the step that ends with `last`, or None if the data is over."""
        return Cursor(self.state.samples + self.options.config.data.batch_size)

    def eval_batches(self, padding: Padding) -> Generator[EvalBatch]:
        """Every rank gets as many batches, whatever its share of the examples."""
        source = EvalSource(*self.source_arguments(self.options.eval_batch_size), padding=padding)
        starts = range(0, source.length, source.size)
        with contextlib.closing(self.fetch(source, starts)) as batches:
            for start, flat in zip(starts, batches, strict=True):
                examples = sum(position < source.length for position in source.own_positions(start))
                self.handle_notes([flat])
                contents, real = flat.unflatten()
                yield EvalBatch(contents, real, examples, start + source.size > source.length)

    def checksums(self, micro_batches: list[FlatTree]) -> Checksums:
        config = self.options.config
        split = self.options.group.size, config.data.batch_size, config.train.accumulate
        contents = [(batch.outline.tree, list(batch.on_host)) for batch in micro_batches]
        return {"split": repr(split), "batch": values.digest(contents)}

    def name_samples(self, position: int, most: int) -> str:
        """Those of the step that begins at a position, for a message."""
        config = self.options.config
        positions = np.arange(position, position + config.data.batch_size, dtype=np.uint64)
        indices = sample_indices(positions, len(self.dataset), config.seed, config.data.shuffle)
        return f"the samples {some(indices.tolist(), most)}"

    def track(self, per_rank: bool | None) -> None:
        """Track what a resume needs beside the count of samples, as a checkpoint had it."""

    def can_seek(self) -> bool:
        """Whether new workers can start at any position without reading up to it."""
        return True


def _send(
    batches: Iterator[FlatTree | Error], to_device: ToDevice | None, rows: int, ahead: bool
) -> Iterator[FlatTree]:
    """MpDeviceLoader would take an error for the end of the data, so errors go around it."""
    waiting: collections.deque[FlatTree] = collections.deque()
    errors: list[BaseException] = []

    def tensors() -> Generator[list[Tensor]]:
        try:
            for batch in batches:
                if isinstance(batch, Error):
                    raise batch
                waiting.append(batch._replace(on_host=batch.tensors))
                yield batch.tensors
        except Exception as error:
            errors.append(error)

    with contextlib.closing(to_device(tensors(), rows, ahead) if to_device else tensors()) as sent:
        for on_device in sent:
            yield waiting.popleft()._replace(tensors=on_device)
    if errors:
        raise errors[0]
