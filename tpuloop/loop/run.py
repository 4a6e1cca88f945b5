"""The working parts of one launch, and the small services that the loop asks of them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.backends import Backend
from tpuloop.checkpoint.manifest import Progress
from tpuloop.config import Config, Interval
from tpuloop.data.batches import Packed, map_leaves, pack
from tpuloop.data.seeding import Purpose, device_seed, seed_host
from tpuloop.data.streams import Position
from tpuloop.errors import Error
from tpuloop.loop import plan
from tpuloop.loop.frozen import Frozen
from tpuloop.loop.gradients import Gradients, combine
from tpuloop.loop.recording import Recorder
from tpuloop.report.console import Console
from tpuloop.runtime import phases
from tpuloop.runtime.ranks import Ranks
from tpuloop.runtime.requests import Decision, Requests
from tpuloop.runtime.watchdog import Watchdog
from tpuloop.state import State

if TYPE_CHECKING:
    from tpuloop.loop.observing import Observer
    from tpuloop.loop.saving import Saver


class Run:
    # Start-up fills these in, in this order.
    gradients: Gradients
    requests: Requests
    train_data: Any
    eval_data: Any
    collate: Callable[[list[Any]], Any] | None
    length: int | None  # None for a stream
    total_steps: int
    recorder: Recorder | None  # on rank 0
    observer: Observer
    saver: Saver

    def __init__(self, config: Config, backend: Backend, ranks: Ranks, watchdog: Watchdog) -> None:
        self.config, self.backend, self.ranks, self.watchdog = config, backend, ranks, watchdog
        self.state = State()
        self.progress = Progress()
        self.console = Console(speaks=ranks.rank == 0)
        self.stream: Position | None = None
        self.frozen: Frozen | None = None
        self.epoch_before = self.next_epoch = 0
        self.batches: list[Packed] = []  # of the latest step
        self.earlier_seconds: dict[str, float] = {}
        self._compiled_s = backend.compile_seconds()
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
        self._tables: list[dict[str, Any]] = []
        self._holders: list[Any] = []

    @property
    def known_steps(self) -> int | None:
        """The run's length, unless only the end of a stream will tell."""
        return None if self.total_steps == plan.ENDLESS else self.total_steps

    def modules(self) -> list[nn.Module]:
        """The model, and the other modules that were placed or tracked."""
        tracked = [obj for obj in self.state._objects().values() if isinstance(obj, nn.Module)]
        return list(dict.fromkeys([*tracked, *self.placed]))

    def tensors(self) -> list[Tensor]:
        """Those of the modules and of tracked objects, as they are now: hooks may replace them."""
        tensors = [t for table in self._tables for t in table.values() if t is not None]
        for holder in self._holders:
            tensors += pack(holder.state_dict()).tensors
        return tensors

    def find_tensors(self) -> None:
        self.submodules = list(dict.fromkeys(m for top in self.modules() for m in top.modules()))
        self._tables = [t for m in self.submodules for t in (m._parameters, m._buffers) if t]
        known = nn.Module | Optimizer | LRScheduler | Position
        self._holders = [obj for obj in self.state._tracked.values() if not isinstance(obj, known)]

    def cut_after_user_code(self) -> None:
        self.backend.cut_after_user_code(self.tensors)

    def seed(self, purpose: Purpose, *counters: int) -> None:
        self.backend.seed(seed_host(self.config.seed, purpose, *counters))

    def is_due(self, every: Interval) -> bool:
        return plan.is_due(every, self.state.step, self.epoch_before, self.state.epoch)

    def count_compiles(self, account: str) -> None:
        """Move the time of recent compiles out of the account in which they happened."""
        before, self._compiled_s = self._compiled_s, self.backend.compile_seconds()
        self.watchdog.seconds[account] -= self._compiled_s - before
        self.watchdog.seconds["compiling"] += self._compiled_s - before

    def seconds(self) -> dict[str, float]:
        """Where the time has gone, over all launches that reached a checkpoint."""
        self.count_compiles("training")
        earlier, now = self.earlier_seconds, self.watchdog.seconds
        return {
            name: earlier.get(name, 0) + max(0, now.get(name, 0)) for name in {**earlier, **now}
        }

    def announce_compile(self, what: str) -> None:
        if self.backend.compiles:
            self.console.say_once(
                f"XLA is compiling {what}, which can take minutes for a large model."
            )

    def begin_step(self, batches: list[Packed]) -> None:
        self.batches = batches
        self.watchdog.phase(phases.STEP)
        self.gradients.begin_step()
        self.logged, self._step, self.epoch_before = {}, self.state.step, self.state.epoch
        rate = self.state.optimizer.param_groups[0].get("lr", math.nan)
        self._scalars = {"lr": rate.clone() if isinstance(rate, Tensor) else rate}

    def seed_micro_batch(self, taken: int) -> None:
        self.seed(Purpose.MICRO_BATCH, self._step, taken, self.backend.replica)

    def micro_batch_seed(self, taken: int) -> int:
        """What `seed_micro_batch` gives the device."""
        counters = self._step, taken, self.backend.replica
        return device_seed(self.config.seed, Purpose.MICRO_BATCH, *counters)

    def count_step(self) -> None:
        self.state.step += 1
        self.state.samples += self.config.data.batch_size
        self.state._epoch = self.next_epoch

    def end_step(self) -> None:
        self._scalars |= self.logged or {}
        self.logged = None
        self.console.advance()

    def hand_over(self) -> None:
        """The body of a `for` over steps() comes next."""
        self.watchdog.phase(phases.CALLER, bounded=False)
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
        if self.recorder:
            self.recorder.record(self.state.step, values)

    def decide(self) -> Decision:
        """Agree on requests and clocks with the other ranks, and see whether the run is over."""
        self.watchdog.phase(phases.AGREEING)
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
