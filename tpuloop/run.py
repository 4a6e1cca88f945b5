"""The working parts of one launch, and the small services that the loop asks of them."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from tpuloop import plan
from tpuloop.backends import Backend
from tpuloop.checkpoint.manifest import Progress
from tpuloop.config import Config, Interval
from tpuloop.data.batches import Packed, map_leaves
from tpuloop.data.loading import load
from tpuloop.data.seeding import Purpose, device_seed, seed_host
from tpuloop.data.sources import TrainSource
from tpuloop.errors import Error
from tpuloop.gradients import Gradients, combine
from tpuloop.report.console import Console
from tpuloop.runtime.ranks import Ranks
from tpuloop.runtime.requests import Decision, Requests
from tpuloop.runtime.watchdog import Watchdog
from tpuloop.state import State

if TYPE_CHECKING:
    from tpuloop.saving import Saver


class Run:
    # Start-up fills these in, in this order.
    gradients: Gradients
    requests: Requests
    train_data: Any
    eval_data: Any
    collate: Callable[[list[Any]], Any] | None
    length: int
    total_steps: int
    saver: Saver

    def __init__(self, config: Config, backend: Backend, ranks: Ranks, watchdog: Watchdog) -> None:
        self.config, self.backend, self.ranks, self.watchdog = config, backend, ranks, watchdog
        self.state = State()
        self.progress = Progress()
        self.console = Console(speaks=ranks.rank == 0)
        self.placed: list[nn.Module] = []
        self.built: dict[str, Any] = {}  # optimizers' and schedulers' arguments, before training
        self.logged: dict[str, Any] | None = None  # by hooks, while a step is open
        self.padding: tuple[Tensor, bool] | None = None  # of the eval batch in hand
        self.workers = (
            backend.default_workers if config.data.workers is None else config.data.workers
        )
        micro_batch = config.data.batch_size // config.train.accumulate
        wanted = config.eval.batch_size or micro_batch
        self.eval_batch_size = math.ceil(wanted / backend.chips) * backend.chips
        self.patience_s = min(300.0, config.parallel.timeout_s / 2)  # with a bucket that is down
        self._deadline = time.monotonic() + 60 * (config.train.max_minutes or math.inf)
        self._scalars: dict[str, Any] = {}

    def modules(self) -> list[nn.Module]:
        """The model, and the other modules that were placed or tracked."""
        tracked = [obj for obj in self.state._objects().values() if isinstance(obj, nn.Module)]
        return list(dict.fromkeys([*tracked, *self.placed]))

    def seed(self, purpose: Purpose, *counters: int) -> None:
        self.backend.seed(seed_host(self.config.seed, purpose, *counters))

    def is_due(self, every: Interval) -> bool:
        state, size = self.state, self.config.data.batch_size
        return plan.is_due(every, state.step, state.samples, size, self.length)

    def announce_compile(self, what: str) -> None:
        if self.backend.compiles:
            self.console.say_once(
                f"XLA is compiling {what}, which can take minutes for a large model."
            )

    def training_batches(self) -> Generator[list[Packed]]:
        """The micro-batches of each step that is left."""
        config, state = self.config, self.state
        accumulate, size = config.train.accumulate, config.data.batch_size
        source = TrainSource(self.train_data, size // accumulate, config.seed, self.collate)
        source.rank, source.ranks = self.ranks.rank, self.ranks.size
        source.shuffle = config.data.shuffle
        end = state.samples + (self.total_steps - state.step) * size
        batches = load(source, range(state.samples, end, source.size), self.workers, self.backend)
        self.announce_compile("the first steps")
        self.console.begin(state.step, self.total_steps, size)
        with contextlib.closing(batches):
            while True:
                self.watchdog.phase("waiting for data")
                yield [next(batches) for _ in range(accumulate)]

    def begin_step(self) -> None:
        self.watchdog.phase("in a step")
        self.gradients.begin_step()
        self.logged, self._step = {}, self.state.step
        rate = self.state.optimizer.param_groups[0].get("lr", math.nan)
        self._scalars = {"lr": rate.clone() if isinstance(rate, Tensor) else rate}

    def seed_micro_batch(self, taken: int) -> None:
        self.seed(Purpose.MICRO_BATCH, self._step, taken, self.backend.replica)

    def micro_batch_seed(self, taken: int) -> int:
        """What `seed_micro_batch` gives the device."""
        counters = self._step, taken, self.backend.replica
        return device_seed(self.config.seed, Purpose.MICRO_BATCH, *counters)

    def end_step(self) -> None:
        self._scalars |= self.logged or {}
        self.logged = None
        self.console.advance()

    def hand_over(self) -> None:
        """The body of a `for` over steps() comes next."""
        self.watchdog.phase("in the caller's loop over steps()", bounded=False)
        self.seed(Purpose.BETWEEN_STEPS, self.state.step)

    def step_values(self) -> dict[str, float]:
        """The last step's scalars, over all ranks. This waits for the device."""
        tensors: list[Tensor] = []
        mine = self.gradients.records, self._scalars
        map_leaves(mine, Tensor, tensors.append)
        numbers = iter(self.backend.read(tensors))
        everyone = self.ranks.gather(map_leaves(mine, Tensor, lambda _: float(next(numbers))))

        values = combine([records for records, _ in everyone], self.config.train.accumulate)
        for name in dict.fromkeys(name for _, scalars in everyone for name in scalars):
            each = [scalars[name] for _, scalars in everyone if name in scalars]
            values[name] = each[0] if len(set(each)) == 1 else sum(each) / len(each)
        if not math.isfinite(values.get("loss", 0.0)):
            raise Error(
                f"training has diverged: the loss is {values['loss']} at step {self.state.step}. "
                "Earlier checkpoints are untouched. Try a lower learning rate or train.clip_norm."
            )
        return {f"train/{name}": value for name, value in values.items()}

    def log_step(self) -> None:
        values = self.step_values()
        self.record(values)
        self.console.show_step(self.state.step, values)

    def record(self, values: Mapping[str, float]) -> None:
        self.saver.record(self.state.step, values)

    def decide(self) -> Decision:
        """Agree on requests and clocks with the other ranks, and see whether the run is over."""
        self.watchdog.phase("waiting for the other ranks")
        self.saver.check()
        now = time.monotonic()
        self.requests.save |= self.saver.is_overdue(now)
        self.requests.stop |= now > self._deadline
        decision = self.requests.agree()

        progress = self.progress
        if progress.finished is None and not progress.eval_pending:
            if plan.out_of_patience(progress, self.config.eval):
                progress.finished = "patience"
            elif self.state.step >= self.total_steps:
                progress.finished = "length"
        if decision.finish:
            progress.finished = progress.finished or "request"
        return decision
