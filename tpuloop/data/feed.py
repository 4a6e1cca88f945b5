"""What the loop needs from data, whether it is indexed or a stream."""

import abc
import contextlib
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from torch import Tensor

from tpuloop.config.schema import Config
from tpuloop.data.source import Collate, Source
from tpuloop.data.workers import ToDevice, fetch
from tpuloop.distributed.group import Group
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.state import Cursor, State
from tpuloop.trees import Packed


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
    workers: int
    pin_memory: bool
    eval_batch_size: int
    group: Group
    watchdog: Watchdog
    warn: Callable[[str], None]  # says each text once, on rank 0

    def for_eval(self) -> "FeedOptions":
        return self._replace(collate=self.eval_collate)


class Feed(abc.ABC):
    def __init__(self, dataset: Any, options: FeedOptions) -> None:
        self.dataset, self.options = dataset, options
        self.latest: Step | None = None

    def steps(self, state: State, to_device: ToDevice) -> Generator[Step]:
        """The steps that follow `state`'s cursor. Close the generator to end its workers."""
        config, watchdog = self.options.config, self.options.watchdog
        size, accumulate = config.data.batch_size, config.train.accumulate
        steps_left = state.total_steps - state.step
        end = min(state.samples + steps_left * size, 2**62)
        starts = range(state.samples, end, size // accumulate)
        source = self.train_source(size // accumulate, state)

        watchdog.phase(Phase.DATA, bounded=state.dataset_length is not None)  # a stream may replay
        with contextlib.closing(self.fetch(source, starts, to_device)) as batches:
            for _ in range(steps_left):
                micro_batches = [next(batches) for _ in range(accumulate)]
                cursor = self.cursor_after(state, micro_batches[-1])
                if cursor is None:
                    return
                self.latest = Step(micro_batches, cursor)
                yield self.latest
                watchdog.phase(Phase.DATA)

    @abc.abstractmethod
    def eval_batches(self, to_device: ToDevice) -> Generator[EvalBatch]:
        """Batches of one shape. Every rank gets as many, whatever its share of the examples."""

    def track(self, state: State, saved: dict[str, bool], warn: Callable[[str], None]) -> None:  # noqa: B027
        """Track what a resume needs beside the sample count. `saved` says what was per rank."""

    def audit(self, state: State) -> None:  # noqa: B027
        """Once all is built and tracked: warn of, or refuse, what a resume would not restore."""

    @abc.abstractmethod
    def train_source(self, size: int, state: State) -> Source:
        """What makes micro-batches of `size` samples."""

    @abc.abstractmethod
    def cursor_after(self, state: State, last: Packed) -> Cursor | None:
        """The cursor after the step that ends with `last`, or None if the data is over."""

    def fetch(self, source: Source, starts: range, to_device: ToDevice) -> Generator[Packed]:
        workers = min(self.options.workers, source.most_workers)
        return fetch(source, starts, workers, self.options.pin_memory, to_device)

    def source_arguments(self, size: int) -> tuple[Any, int, int, Collate | None, int, int]:
        options, group = self.options, self.options.group
        return self.dataset, size, options.config.seed, options.collate, group.rank, group.size
