"""What the loop needs from data, whether it is indexed or a stream."""

import abc
import contextlib
import copy
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from tpuloop import values
from tpuloop.config.schema import Config
from tpuloop.data import forking
from tpuloop.data.copies import Copies, tracked_by
from tpuloop.data.generators import OwnGenerators
from tpuloop.data.handover import CannotHandOver
from tpuloop.data.source import Collate, Padding, Source, failure
from tpuloop.data.worker_count import WorkerCount
from tpuloop.data.workers import ToDevice, fetch
from tpuloop.distributed.group import Group
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import ConfigError, Error, SharedFailure, describe, some
from tpuloop.process import NO_CONTEXT
from tpuloop.state import Cursor, State
from tpuloop.trees import Packed

_FEWEST_STEPS = 4  # workers that last for fewer, twice in a row, cost more than they save

Checksums = dict[str, str]  # of this rank's next batch, and of how it was made


class Step(NamedTuple):
    micro_batches: list[Packed]  # this rank's rows, on the device
    cursor: Cursor  # where the data will stand once they are trained on


class EvalBatch(NamedTuple):
    contents: Any
    real: Tensor  # which of its rows are examples, and not padding
    examples: int  # how many of this rank's rows are
    padded: bool  # whether any rank has padding


class FeedOptions(NamedTuple):
    """What all the feeds of a run have in common."""

    config: Config
    collate: Collate | None
    eval_collate: Collate | None
    workers: WorkerCount
    pin_memory: bool
    may_fork: bool
    eval_batch_size: int
    group: Group
    watchdog: Watchdog
    warn: Callable[[str], None]  # says each text once, on rank 0
    adapted: Collate | None = None  # goes around `collate`, to suit the model
    eval_adapted: Collate | None = None
    padding: Padding = "always"

    def for_eval(self) -> "FeedOptions":
        return self._replace(collate=self.eval_collate, adapted=self.eval_adapted)


class Feed(abc.ABC):
    """`name` is what messages call the dataset."""

    def __init__(self, dataset: Any, options: FeedOptions, name: str = "data.train") -> None:
        _check_is_dataset(name, dataset)
        self.dataset, self.options, self.name = dataset, options, name
        self.latest: Step | None = None
        self.odd_batch: str | None = None  # why the latest batch may fail in the user's code
        self.generators = OwnGenerators(dataset)
        self._collates_generators = OwnGenerators(None)
        self._tracked: dict[str, Any] = {}  # the objects in State that the data has a part in
        self.engine: Any = None
        self.expected: Checksums = {}  # what the checkpoint says of the first batch
        self.on_first_batch: Callable[[bool], None] = lambda _: None  # gets whether it was that
        self._suits_workers = True

        self._to_device: ToDevice | None = None  # once the steps have begun
        self._batches: Generator[Packed] | None = None
        self._ahead: list[Packed] | Exception | None = None  # what a save has fetched
        self._copies: Copies | None = None  # while there are batches that hooks could outdate
        self._workers, self._started_at, self._was_brief = options.workers.count, 0, False

    def finish_building(self, state: State, engine: Any) -> None:
        """Find the data's own generators, as they were built."""
        collate = self.options.adapted or self.options.collate
        self.engine, self._tracked = engine, tracked_by(self._parts(), state)
        self.generators = OwnGenerators(self.dataset, self._tracked)
        self._collates_generators = OwnGenerators(collate, self._tracked)

    def steps(self, state: State, to_device: ToDevice) -> Generator[Step]:
        """The steps that follow `state`'s cursor. Close the generator to end its workers."""
        self._to_device, counter = to_device, self.options.workers
        try:
            while state.step < state.total_steps:
                began = time.perf_counter()
                micro_batches, self._ahead = self._upcoming_on_all_ranks(state), None
                if counter.observe(micro_batches, time.perf_counter() - began):
                    self._workers = counter.count
                    self._stop()
                self.heed(micro_batches)
                if self.expected:
                    self._compare(micro_batches)
                cursor = self.cursor_after(state, micro_batches[-1])
                if cursor is None:
                    return
                self.latest = Step(micro_batches, cursor)
                yield self.latest
        finally:
            self._stop()

    def next_checksums(self, state: State, may_save_again: bool) -> Checksums:
        """For a checkpoint whose state has been copied. The batch is kept for the next step."""
        if self._to_device is None:
            return self.expected
        # Making a batch may change what is tracked, which a second save at this step would keep.
        if state.step >= state.total_steps or (
            may_save_again and self._tracked and not self._workers
        ):
            return {}
        try:
            self._ahead = self._upcoming(state)
        except Exception as error:  # it is the next step's, and no reason to lose this save
            self._ahead = error
            return {}
        if not self._copies and state.dataset_length is not None:
            self._copies = Copies(self._parts(), self.engine)
        return self.checksums(self._ahead)

    def checksums(self, micro_batches: list[Packed]) -> Checksums:
        config = self.options.config
        split = self.options.group.size, config.data.batch_size, config.train.accumulate
        contents = [(batch.outline.tree, list(batch.on_host)) for batch in micro_batches]
        return {"split": repr(split), "batch": values.digest(contents)}

    def _compare(self, micro_batches: list[Packed]) -> None:
        then, now, self.expected = self.expected, self.checksums(micro_batches), {}
        if then.get("split") == now["split"]:
            (differs,) = self.options.group.all_max([then.get("batch") != now["batch"]])
            self.on_first_batch(not differs)

    def _upcoming_on_all_ranks(self, state: State) -> list[Packed]:
        """If that fails on any rank, all raise SharedFailure, with the state as it was."""
        group, own = self.options.group, None
        tracked = [] if self._workers else self._tracked.values()
        kept = [(o, copy.deepcopy(o.state_dict())) for o in tracked if not isinstance(o, nn.Module)]
        try:
            batches = self._upcoming(state)
        except Exception as error:
            own = error
        self.options.watchdog.phase(Phase.AGREEING)
        if not group.all_max([own is not None])[0]:
            return batches

        self._to_device, self.expected = None, {}  # no checkpoint should expect this batch
        for obj, saved in kept:
            obj.load_state_dict(saved)
        rank, text = min(filter(None, group.all_gather(own and (group.rank, describe(own)[1]))))
        raise SharedFailure(own or Error(f"the data failed on rank {rank}: {text}"))

    def _upcoming(self, state: State) -> list[Packed]:
        """Batches that were made before a hook changed the data are dropped, and made again."""
        self.options.watchdog.phase(Phase.DATA)
        if self._copies:
            self._check_copies(self._copies, state)
        if isinstance(self._ahead, Exception):
            raise self._ahead
        while self._ahead is None:
            batches = self._batches or self._start(state)
            self._ahead = [next(batches) for _ in range(self.options.config.train.accumulate)]
            notes = (note for batch in self._ahead for note in batch.notes)
            if stale := next((note for note in notes if note.kind == "needs no workers"), None):
                self._do_without_workers(stale.text)
        return self._ahead

    def _check_copies(self, copies: Copies, state: State) -> None:
        began = time.perf_counter()
        changed = copies.changed()
        look_s = time.perf_counter() - began
        if not self._workers:
            self._copies = None
        if changed:
            is_brief = state.step - self._started_at < _FEWEST_STEPS
            if self._workers and ((is_brief and self._was_brief) or not self.can_seek()):
                self._do_without_workers(f"{changed} changes between steps")
            self._was_brief = is_brief
            self._stop()
        elif self._workers and copies.is_too_slow(look_s - self.options.workers.making_s()):
            self._do_without_workers(
                f"hooks use {some(copies.large)}, which is too large to compare at each step"
            )

    def _do_without_workers(self, why: str) -> None:
        self._workers = 0
        self._stop()
        self.options.warn(
            f"{why}. Workers have only a copy of it, so the training process makes the batches "
            "from here on. Set data.workers: 0 to do so from the start."
        )

    def _start(self, state: State) -> Generator[Packed]:
        assert self._to_device is not None
        config = self.options.config
        size = config.data.batch_size // config.train.accumulate
        end = state.samples + (state.total_steps - state.step) * config.data.batch_size
        source = self.train_source(size, state)
        if self._workers:
            source.tracked, self._copies = self._tracked, Copies(self._parts(), self.engine)
        self.options.workers.start(source.most_workers, self._workers > 0 and self.can_seek())
        starts, self._started_at = range(state.samples, min(end, 2**62), size), state.step
        self._batches = self.fetch(source, starts, self._to_device, self._workers)
        return self._batches

    def _stop(self) -> None:
        batches, self._batches, self._ahead, self._copies = self._batches, None, None, None
        if batches:
            batches.close()

    def _parts(self) -> dict[str, Any]:
        return {self.name: self.dataset, "data.collate": self.options.collate}

    def heed(self, batches: list[Packed]) -> None:
        """Act on what was found while they were made."""
        self.odd_batch = None
        for note in (note for batch in batches for note in batch.notes):
            if note.kind == "odd batch":
                self.odd_batch = note.text
            else:
                self.options.warn(note.text)

    def explaining(self) -> contextlib.AbstractContextManager[None]:
        """Around code that takes the latest batch: if that was odd, an error says so first."""
        return NO_CONTEXT if self.odd_batch is None else self._blaming_batch()

    @contextlib.contextmanager
    def _blaming_batch(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            what = f"in {self.name}, {self.odd_batch}. Mend that, or handle it in data.collate."
            raise failure(f"{what} The batch then failed with:") from error

    @abc.abstractmethod
    def eval_batches(self, to_device: ToDevice) -> Generator[EvalBatch]:
        """Batches of one shape. Every rank gets as many, whatever its share of the examples."""

    def track(self, state: State, saved: dict[str, bool], warn: Callable[[str], None]) -> None:  # noqa: B027
        """Track what a resume needs beside the sample count. `saved` says what was per rank."""

    def name_samples(self, position: int, most: int) -> str:
        """Those of the step that begins at a position, for a message."""
        last = position + self.options.config.data.batch_size - 1
        return f"the samples {position} to {last} since the stream first began"

    def can_seek(self) -> bool:
        """Whether new workers can start at any position without reading up to it."""
        return True

    @abc.abstractmethod
    def train_source(self, size: int, state: State) -> Source:
        """What makes micro-batches of `size` samples."""

    @abc.abstractmethod
    def cursor_after(self, state: State, last: Packed) -> Cursor | None:
        """The cursor after the step that ends with `last`, or None if the data is over."""

    def fetch(
        self, source: Source, starts: range, to_device: ToDevice, workers: int | None = None
    ) -> Generator[Packed]:
        options = self.options
        workers = min(options.workers.count if workers is None else workers, source.most_workers)
        run = functools.partial(fetch, source, starts, pin=options.pin_memory, to_device=to_device)
        if workers and self._suits_workers:
            try:
                forks = options.may_fork and not forking.has_bucket_client()
                return (yield from run(workers, may_fork=forks))
            except CannotHandOver as error:
                why = str(error)
            if options.may_fork and not forking.has_grpc():
                return (yield from run(workers, may_fork=True))
            self._suits_workers = False
            whose = (
                "workers cannot be forked once gcsfs uses gRPC, and"
                if options.may_fork
                else "TorchTPU's workers"
            )
            options.warn(
                f"{whose} cannot get a copy of {self.name}: {why}. So the training "
                "process makes its batches. Set data.workers: 0 to do so from the start."
            )
        source.tracked, self._workers, self._copies = {}, 0, None
        return (yield from run(0, may_fork=options.may_fork))

    def source_arguments(self, size: int) -> tuple[Any, int, int, Any, Any, Any, int, int]:
        options, group = self.options, self.options.group
        collate = options.adapted or options.collate
        own = self.generators, self._collates_generators
        return self.dataset, size, options.config.seed, collate, *own, group.rank, group.size


def _check_is_dataset(name: str, dataset: Any) -> None:
    """Refuse what can be indexed or iterated, but does not give samples."""
    kind = type(dataset).__name__
    batches = isinstance(dataset, DataLoader) and dataset.batch_sampler is not None
    # With batches of one, a collate function of its own may well give the sample back.
    if batches and (dataset.batch_size != 1 or dataset.collate_fn is default_collate):
        raise ConfigError(
            f"{name} is a {kind}, whose batches would be batched again. Give its dataset, and set "
            "data.batch_size, data.collate and data.workers. To keep its sampler, build it with "
            "batch_size=None."
        )
    if isinstance(dataset, dict) and 0 not in dataset:
        raise ConfigError(
            f"{name} is a {kind} with the keys {some(dataset)}, not a dataset. Pick one split, "
            "as with `split: train`. For columns of tensors, use torch's StackDataset."
        )
    if isinstance(dataset, str):
        raise ConfigError(f"{name} is the text {dataset!r:.60}, not a dataset. Load it first.")
