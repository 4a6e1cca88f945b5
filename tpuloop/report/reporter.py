"""All that a launch shows and records: the console, the metrics, and where the time goes."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tpuloop.backends import Backend, dynamo
from tpuloop.checkpoint.lease import Lease
from tpuloop.checkpoint.progress import Watcher
from tpuloop.data.feed import FeedOptions
from tpuloop.data.padding import PadCollate
from tpuloop.errors import Error
from tpuloop.process import warn
from tpuloop.report import summary
from tpuloop.report.console import Console, in_words
from tpuloop.report.metrics import Recorder, built_in_trackers
from tpuloop.report.restarts import Resume, ResumeCheck
from tpuloop.report.speed import Speedometer
from tpuloop.report.trackers import Tracker
from tpuloop.schedule import WarmupDecay
from tpuloop.state import State
from tpuloop.trees import Packed

_SETTLING_STEPS = 8  # the first steps wait for workers to start, and say little about later ones


class Reporter:
    def __init__(
        self,
        state: State,
        backend: Backend,
        data: FeedOptions,
        console: Console,
        lease: Lease,
        trackers: list[Any],
        resume: Resume | None,
    ) -> None:
        self._config, self._state, self._backend = data.config, state, backend
        self._data, self._console = data, console
        self._steps = 0  # of this launch
        self._settled: dict[str, float] | None = {}  # the time by then; None once it has warned
        self._times_at_limit = dynamo.times_at_limit()
        self.count_compiles("starting")

        storage, log = lease.folder.storage, self._config.log
        self._monitor = backend.device.monitor(console.warn, isinstance(data.collate, PadCollate))
        self._profiling = contextlib.ExitStack()
        self._storage, self._profiled = storage, log.profile or [0, 0]
        leads = backend.group.rank == 0
        self._check = ResumeCheck(state, lease, console, resume) if leads else None
        self._recorder = Recorder(log, state, lease) if leads else None
        self._speed = Speedometer(state, backend.layout, self._config.data.batch_size, console.say)
        if self._recorder:
            trackers = [*trackers, *built_in_trackers(self._config, state, storage)]
        self._trackers = [Tracker(each, data.watchdog) for each in trackers]
        for tracker in self._trackers:
            tracker.start(state.step)

    def opening(self, dataset: Any, about_resume: list[str]) -> None:
        config, layout, console = self._config, self._backend.layout, self._console
        where = self._backend.description
        if config.train.precision == "fp32" and layout.device.fp32_is_bf16():
            where += ", where fp32 products are really bf16"
        console.say(summary.opening(config, self._state, where, layout.chips))
        for line in summary.composition(dataset):
            console.say(line)
        if config.parallel.shard and not layout.shards:
            console.warn("parallel.shard is set, but there is only one device to shard over")
        if config.eval.batch_size not in (None, size := self._data.eval_batch_size):
            console.say(f"eval.batch_size is rounded up to {size}, to fill every device.")
        for line in about_resume:
            console.say(line)

    @contextlib.contextmanager
    def step(self, micro_batches: list[Packed]) -> Iterator[None]:
        """Goes around each step."""
        state = self._state
        if self._steps == 0:
            self._console.announce_compile("the first steps")
            self._console.begin(state.step, state.known_steps, self._config.data.batch_size)
            self._speed.start()
        self._speed.count(micro_batches)
        first, last = self._profiled
        if state.step + 1 == first or (self._steps == 0 and first <= state.step < last):
            with _profile_may_fail():
                self._profiling.enter_context(self._profile(f"steps-{state.step + 1}-{last}"))
        with self._monitor(state.step + 1, micro_batches):
            yield
        if state.step == last:
            self._end_profile()
        self._console.advance()
        self._steps += 1
        if self._steps == 1:
            self._check_schedules()
        if self._steps % _SETTLING_STEPS == 0:
            self._check_data_time()

    def first_batch(self, is_same: bool) -> None:
        """Whether it is the one whose checksum the checkpoint has."""
        if self._check:
            self._check.first_batch(is_same)

    def train(self, values: Mapping[str, float]) -> None:
        speed = self._speed.row()
        self._record(values, speed)
        self._console.show_step(self._state.step, values, speed)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.count_compiles("training")
        self._console.announce_compile("the eval")
        with self._speed.paused():
            yield
        self.count_compiles("eval")

    def eval(self, values: Mapping[str, Any]) -> None:
        self._record(values, {})
        step, best = self._state.step, self._state.progress.best
        remark = " (best so far)" if best and best.step == step else ""
        self._console.say(f"eval at step {step}: {in_words(values)}{remark}")

    def count_compiles(self, account: str) -> None:
        """Move the time of recent compiles out of the account in which they happened."""
        seconds, compiling = self._state.seconds, self._backend.new_compile_seconds()
        seconds[account] = max(0, seconds[account] - compiling)
        seconds["compiling"] += compiling
        if self._config.train.compile:
            self._check_shape_limit()

    def flush(self) -> None:
        if self._recorder:
            self._recorder.flush()

    def close(self) -> None:
        self._console.end()
        if self._check:
            self._check.close()
        self._end_profile()
        for tracker in self._trackers:
            tracker.close()

    def closing(self, signal_number: int, checkpoint: str | None) -> None:
        self.count_compiles("training")
        restarts = self._check.restarts if self._check else []
        if self._recorder:
            with Watcher(self._data.watchdog.excuse).watching(self._storage, "", 0):
                self._recorder.flush(last=True)
        self._console.say(summary.ending(self._state, signal_number, checkpoint))
        self._console.say(summary.time_spent(self._state, restarts))
        stopped = not (signal_number or self._state.progress.finished)
        if stopped and self._data.watchdog.output_is_stuck:
            raise Error(
                "nothing has read the run's output for parallel.timeout_s, so it has saved and "
                "stopped. Run the same command to go on, with its output sent to a file."
            )

    def _record(self, values: Mapping[str, Any], speed: Mapping[str, float]) -> None:
        if self._recorder:
            self._recorder.record(self._state.step, values, speed)
        if self._check:
            self._check.row(self._state.step, values)
        for tracker in self._trackers:
            tracker.log(self._state.step, {**values, **speed})

    @contextlib.contextmanager
    def _profile(self, name: str) -> Iterator[None]:
        target = f"profile/{name}/rank-{self._backend.group.rank}"
        with tempfile.TemporaryDirectory() as folder:
            with self._backend.device.profiling(Path(folder)):
                yield
            for file in (path for path in Path(folder).rglob("*") if path.is_file()):
                self._storage.write(f"{target}/{file.relative_to(folder)}", [file.read_bytes()])
        self._console.say(f"The profile is in {self._storage.url(target)}")

    def _end_profile(self) -> None:
        with _profile_may_fail():
            self._profiling.close()

    def _check_shape_limit(self) -> None:
        (hit,) = self._backend.group.all_max([dynamo.times_at_limit() > self._times_at_limit])
        if hit:
            self._console.warn_once(
                "torch.compile has met more shapes than its limit, and runs the rest eagerly, so a "
                "resume will not be bit-identical. Pad to a few lengths "
                "with tpuloop.PadCollate, or raise torch._dynamo.config.recompile_limit in setup()."
            )

    def _check_schedules(self) -> None:
        for name, obj in self._state.tracked.items():
            if isinstance(obj, WarmupDecay) and obj.last_epoch == 0:
                self._console.warn(f"nothing steps {name}: call its step() in after_step")

    def _check_data_time(self) -> None:
        if self._steps == _SETTLING_STEPS:
            self._settled = dict(self._state.seconds)
        elif self._settled is not None:
            since = {k: v - self._settled.get(k, 0) for k, v in self._state.seconds.items()}
            data, total = since["data"], since["data"] + since["training"]
            # Workers cost milliseconds too, so the wait must be long as well as most of the time.
            if self._steps >= 20 and data >= max(2, 0.6 * total, 0.005 * self._steps):
                self._settled = None
                if advice := self._data.workers.advice():
                    share = f"{data / total:.0%} of its time"
                    self._console.warn(f"the loop spends {share} waiting for data. {advice}")


@contextlib.contextmanager
def _profile_may_fail() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"the run goes on without its profile: {error}")
