"""What the loop needs from data, whether it is indexed or a stream."""

import abc
import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from tpuloop.config.schema import Config
from tpuloop.data import forking
from tpuloop.data.audit import HookAudit, Note, Scope
from tpuloop.data.handover import CannotHandOver
from tpuloop.data.source import RANDOM_EVAL, Collate, Source, failure
from tpuloop.data.worker_count import WorkerCount
from tpuloop.data.workers import ToDevice, fetch
from tpuloop.distributed.group import Group
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import ConfigError, some
from tpuloop.process import NO_CONTEXT
from tpuloop.state import Cursor, State
from tpuloop.trees import Packed

_FEWEST_STEPS = 4  # workers that last for fewer, twice in a row, cost more than they save
_NEW_COUNT = Note("warning", "the number of workers has changed")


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

    def for_eval(self) -> "FeedOptions":
        return self._replace(collate=self.eval_collate, adapted=self.eval_adapted)


class Feed(abc.ABC):
    """`name` is what messages call the dataset."""

    def __init__(self, dataset: Any, options: FeedOptions, name: str = "data.train") -> None:
        _check_is_dataset(name, dataset)
        self.dataset, self.options, self.name = dataset, options, name
        self.latest: Step | None = None
        self.odd_batch: str | None = None  # why the latest batch may fail in the user's code
        self._hooks: HookAudit | None = None
        self._suits_workers = True

    def steps(self, state: State, to_device: ToDevice) -> Generator[Step]:
        """The steps that follow `state`'s cursor. Close the generator to end its workers.

        Workers hold copies of the data. Once those differ from the training process's, their
        batches are dropped and made again, so that workers never change a result.
        """
        workers, was_brief = self.options.workers.count, False
        while True:
            first = state.step
            why = yield from self._steps_while_fresh(state, to_device, workers)
            if why is None:
                return
            if why is _NEW_COUNT:
                workers = self.options.workers.count
                continue
            is_brief = state.step - first < _FEWEST_STEPS
            if why.kind == "needs no workers" or (is_brief and was_brief) or not self.can_seek():
                workers = 0
                self.options.warn(
                    f"{why.text}. Workers have only a copy of it, so the training process makes "
                    "the batches from here on. Set data.workers: 0 to do so from the start."
                )
            was_brief = is_brief

    def _steps_while_fresh(
        self, state: State, to_device: ToDevice, workers: int
    ) -> Generator[Step, None, Note | None]:
        """Returns why the workers' copies are stale, or None when there are no more steps."""
        config, watchdog = self.options.config, self.options.watchdog
        size, accumulate = config.data.batch_size, config.train.accumulate
        steps_left = state.total_steps - state.step
        end = min(state.samples + steps_left * size, 2**62)
        starts = range(state.samples, end, size // accumulate)
        source = self.train_source(size // accumulate, state)
        source.scope, source.in_worker = self.scope().within(state), workers > 0
        hooks = self._hooks = HookAudit(source.scope, state, state.dataset_length is None)

        counter = self.options.workers
        counter.start(source.most_workers, can_restart=workers > 0 and self.can_seek())

        watchdog.phase(Phase.DATA)
        with contextlib.closing(self.fetch(source, starts, to_device, workers)) as batches:
            for _ in range(steps_left):
                began = time.perf_counter()
                micro_batches = [next(batches) for _ in range(accumulate)]
                recount = counter.observe(micro_batches, time.perf_counter() - began)
                notes = [note for batch in micro_batches for note in batch.notes]
                if stale := next((n for n in notes if n.kind == "needs no workers"), None):
                    return stale
                self.odd_batch = None
                self._heed(notes, state)
                cursor = self.cursor_after(state, micro_batches[-1])
                if cursor is None:
                    break
                self.latest = Step(micro_batches, cursor)
                if not source.in_worker:  # what making the batch has changed was not a hook's doing
                    hooks.mark()
                yield self.latest
                watchdog.phase(Phase.DATA)
                self.audit(state)
                if source.in_worker and hooks.changed:
                    return Note("warning", f"{hooks.changed} changes between steps")
                if recount:
                    return _NEW_COUNT
        return None

    def audit(self, state: State) -> None:
        """Look for what hooks have changed in the data. A save must, to know what it leaves out."""
        if self._hooks:
            self._heed(self._hooks.look(), state)

    def _heed(self, notes: Iterable[Note], state: State) -> None:
        for note in notes:
            if note.kind == "odd batch":
                self.odd_batch = note.text
            elif note.kind == "warning":
                self.options.warn(note.text)
            else:
                self.options.warn(f"{note.text}, so a resume will not be exact. {note.advice}")
                if note.text not in state.inexact:
                    state.inexact.append(note.text)

    def heed_eval(self, batch: Packed) -> None:
        """An eval watches only its collate function's private generators."""
        self.odd_batch = None
        for note in batch.notes:
            if note.kind == "odd batch":
                self.odd_batch = note.text
            elif note == RANDOM_EVAL or note.kind == "private generator":
                self.options.warn(RANDOM_EVAL.text)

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

    def scope(self) -> Scope:
        return Scope({self.name: self.dataset, "data.collate": self.options.collate})

    def eval_scope(self) -> Scope:
        return Scope({"data.collate": self.options.collate})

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
        source.in_worker = False
        return (yield from run(0, may_fork=options.may_fork))

    def source_arguments(self, size: int) -> tuple[Any, int, int, Collate | None, int, int]:
        options, group = self.options, self.options.group
        collate = options.adapted or options.collate
        return self.dataset, size, options.config.seed, collate, group.rank, group.size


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
