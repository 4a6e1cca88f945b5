"""All that a launch shows and records: the console, the metrics, and where the time goes."""

import contextlib
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tpuloop.backends import times_at_shape_limit
from tpuloop.backends.base import Backend
from tpuloop.checkpoint.run_folder import Lease
from tpuloop.config.schema import Config
from tpuloop.data import chats_of, parts_of
from tpuloop.data.feed import Feed, TrainBatch
from tpuloop.data.padding import PadCollate
from tpuloop.distributed.control import Control
from tpuloop.distributed.watchdog import Phase
from tpuloop.process import in_words, say, shows_bars, warn, warn_once
from tpuloop.report.metrics import Recorder
from tpuloop.report.restarts import Restart, Resume, ResumeCheck
from tpuloop.report.speed import Speedometer
from tpuloop.schedule import WarmupDecay
from tpuloop.state import State

_SETTLING_STEPS = 8  # the first steps wait for workers to start, and say little about later ones
_BAR = "{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left"
_ENDINGS = {
    None: "Stopped at step {}.",
    "length": "Finished at step {}.",
    "request": "Finished at step {}, as the engine asked.",
    "patience": "Finished early at step {}: eval.patience ran out.",
}


class Reporter:
    def __init__(
        self,
        state: State,
        backend: Backend,
        feed: Feed,
        lease: Lease,
        trackers: list[Any],
        resume: Resume | None,
    ) -> None:
        self._config, self._state, self._backend, self._feed = (
            feed.options.config,
            state,
            backend,
            feed,
        )
        self._storage, self._watchdog = lease.folder.storage, feed.options.watchdog
        self._steps = 0  # of this launch
        self._settled: dict[str, float] | None = {}  # the time by then; None once it has warned
        self._bar: Any = None
        self._times_at_limit = times_at_shape_limit()
        self.count_compiles("starting")
        self._monitor = backend.device.monitor(isinstance(feed.collate, PadCollate))
        self._profiling = contextlib.ExitStack()
        self._speed = Speedometer(state, backend.layout, self._config.data.batch_size)
        leads = backend.group.rank == 0
        self._check = ResumeCheck(state, lease, resume) if leads else None
        self._recorder = Recorder(self._config, state, lease, trackers) if leads else None
        self._watchdog.phase(Phase.STARTING)  # a tracker that hangs is a stall like any other
        if self._recorder:
            self._recorder.tell_trackers("start", state.step)

    def opening(self, notes: list[str]) -> None:
        config, state, layout = self._config, self._state, self._backend.layout
        where = self._backend.description
        if config.train.precision == "fp32" and layout.device.fp32_is_bf16():
            where += ", where fp32 products are really bf16"
        say(_opening(config, state, where, layout.chips))
        for part in parts_of(self._feed.dataset):
            say(f"  {part!r}")
        for chats in chats_of(self._feed.dataset) if state.step == 0 else ():
            for line in chats.preview(chats.filled(self._feed)):
                say(f"  {line}")
        if config.parallel.shard and not layout.shards:
            warn_once("parallel.shard is set, but there is only one device to shard over")
        if config.eval.batch_size not in (None, size := self._feed.options.eval_batch_size):
            say(f"eval.batch_size is rounded up to {size}, to fill every device.")
        for line in notes:
            say(line)

    @contextlib.contextmanager
    def step_scope(self, batch: TrainBatch) -> Iterator[None]:
        """Goes around each step."""
        state = self._state
        if self._steps == 0:
            self._before_first_step(batch)
        self._speed.count(batch.micro_batches)
        first, last = self._config.log.profile or (0, 0)
        if state.step + 1 == first or (self._steps == 0 and first <= state.step < last):
            with _profile_may_fail():
                self._profiling.enter_context(self._profile(f"steps-{state.step + 1}-{last}"))
        with self._monitor(state.step + 1, batch.micro_batches):
            yield
        if state.step == last:
            with _profile_may_fail():
                self._profiling.close()
        if self._bar is not None:
            self._bar.update()
        self._steps += 1
        for name, obj in state.tracked.items() if self._steps == 1 else ():
            if isinstance(obj, WarmupDecay) and obj.last_epoch == 0:
                warn_once(f"nothing steps {name}: call its step() in after_step")
        if self._steps % _SETTLING_STEPS == 0:
            self._check_data_time()

    def _before_first_step(self, batch: TrainBatch) -> None:
        if self._check and batch.is_as_saved is not None:
            self._check.first_batch(batch.is_as_saved)
        self._backend.device.announce_compile("the first steps")
        if self._recorder and shows_bars():
            total = self._state.known_steps
            form = (_BAR if total else "step {n}") + "{postfix}"
            self._bar = tqdm(
                initial=self._state.step,
                total=total,
                file=sys.stdout,
                dynamic_ncols=True,
                bar_format=form,
            )
        self._speed.start()

    def train(self, values: Mapping[str, float]) -> None:
        speed, step, total = self._speed.row(), self._state.step, self._state.known_steps
        self._record(values, speed)
        parts = [in_words(values)]
        for unit in ("samples", "tokens"):
            if rate := speed.get(f"speed/{unit}_per_s"):
                parts.append(f"{rate:,.0f} {unit}/s" if rate >= 10 else f"{rate:.2g} {unit}/s")
        if mfu := speed.get("speed/mfu"):
            parts.append(f"MFU {100 * mfu:.3g}%")
        text = ", ".join(parts)
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
        elif total is None or not speed:
            say(f"step {step}: {text}")
        else:
            left_s = (total - step) * self._config.data.batch_size / speed["speed/samples_per_s"]
            say(f"step {step}/{total}: {text}, {tqdm.format_interval(left_s)} left")

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.count_compiles("training")
        with self._speed.paused():
            yield
        self.count_compiles("eval")

    def eval(self, values: Mapping[str, Any]) -> None:
        self._record(values, {})
        step, best = self._state.step, self._state.progress.best
        remark = " (best so far)" if best and best.step == step else ""
        say(f"eval at step {step}: {in_words(values)}{remark}")

    def count_compiles(self, account: str) -> None:
        """Move the time of recent compiles out of the account in which they happened."""
        seconds, compiling = self._state.seconds, self._backend.new_compile_seconds()
        seconds[account] = max(0, seconds[account] - compiling)
        seconds["compiling"] += compiling
        is_at_limit = times_at_shape_limit() > self._times_at_limit
        if self._config.train.compile and self._backend.group.all_max([is_at_limit])[0]:
            warn_once(
                "torch.compile has met more shapes than its limit, and runs the rest eagerly, so a "
                "resume will not be bit-identical. Pad to a few lengths "
                "with tpuloop.PadCollate, or raise torch._dynamo.config.recompile_limit in setup()."
            )

    def flush(self) -> None:
        if self._recorder:
            self._recorder.flush()

    @contextlib.contextmanager
    def reporting(self, control: Control) -> Iterator[None]:
        """Goes around the loop and its last save."""
        outcome = "failed"
        try:
            yield
            outcome = "ended"
        except (GeneratorExit, KeyboardInterrupt):
            outcome = "ended"
            raise
        finally:
            is_cut = not self._state.finished and (control.heard() or control.is_out_of_time)
            self._close("preempted" if is_cut and outcome == "ended" else outcome)

    def _close(self, outcome: str) -> None:
        if self._bar is not None:
            self._bar.close()
        with _profile_may_fail():
            self._profiling.close()
        if self._check and self._recorder:
            self._check.close()
            self._recorder.close(outcome)

    def closing(self, control: Control, checkpoint: str | None) -> None:
        """If it has ended with no error."""
        self.count_compiles("training")
        if self._check and self._recorder:
            with self._storage.watched(self._watchdog.beat_all):
                self._recorder.flush(last=True)
            say(_ending(self._state, control, checkpoint))
            say(_time_spent(self._state, self._check.restarts))

    def _record(self, values: Mapping[str, Any], speed: Mapping[str, float]) -> None:
        if self._check and self._recorder:
            self._check.row(self._state.step, values)
            self._recorder.record(self._state.step, values, speed)

    @contextlib.contextmanager
    def _profile(self, name: str) -> Iterator[None]:
        target = f"profile/{name}/rank-{self._backend.group.rank}"
        with tempfile.TemporaryDirectory() as folder:
            with self._backend.device.profiling(Path(folder)):
                yield
            for file in (path for path in Path(folder).rglob("*") if path.is_file()):
                self._storage.write(f"{target}/{file.relative_to(folder)}", [file.read_bytes()])
        say(f"The profile is in {self._storage.url(target)}")

    def _check_data_time(self) -> None:
        if self._steps == _SETTLING_STEPS:
            self._settled = dict(self._state.seconds)
        elif self._settled is not None:
            since = {k: v - self._settled.get(k, 0) for k, v in self._state.seconds.items()}
            data, total = since["data"], since["data"] + since["training"]
            # Workers cost milliseconds too, so the wait must be long as well as most of the time.
            if self._steps >= 20 and data >= max(2, 0.6 * total, 0.005 * self._steps):
                self._settled = None
                if advice := self._feed.options.workers.advice():
                    warn_once(
                        f"the loop spends {data / total:.0%} of its time waiting for data. {advice}"
                    )


@contextlib.contextmanager
def _profile_may_fail() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"the run goes on without its profile: {error}")


def _opening(config: Config, state: State, layout: str, chips: int) -> str:
    total = sum(each.numel() for each in state.model.parameters())
    trained = sum(each.numel() for each in state.model.parameters() if each.requires_grad)
    text = f"Training on {layout}: {total:,} parameters"
    text += f", {trained:,} of them trained\n" if trained < total else "\n"

    size, accumulate = config.data.batch_size, config.train.accumulate
    text += f"{state.known_steps:,} steps" if state.known_steps else "Steps"
    text += f" of {size:,} samples"
    splits = {"micro-batches": accumulate, "devices": chips}
    if factors := [f"{count} {name}" for name, count in splits.items() if count > 1]:
        text += f" ({' x '.join(factors)} x {size // accumulate // chips})"
    if state.dataset_length is None:
        return f"{text}, from a stream, in its own order"
    return f"{text}, with {state.dataset_length:,} samples in an epoch"


def _ending(state: State, control: Control, checkpoint: str | None) -> str:
    progress, signal_number = state.progress, control.signal
    lines = [_ENDINGS[progress.finished].format(state.step)]
    if signal_number:
        lines = [f"Stopped by {signal.Signals(signal_number).name} at step {state.step}."]
    elif control.is_out_of_time and not state.finished:
        lines = [f"Stopped by train.max_minutes at step {state.step}."]
    if signal_number or not progress.finished:
        lines[0] += " Run the same command to go on."
    if progress.metrics:
        shown = {k: v for k, v in progress.metrics.items() if not k.endswith("/examples")}
        lines.append(f"  Eval at step {progress.evaluated_step}: {in_words(shown)}")
    if progress.skipped:
        lines.append(f"  Skipped: {progress.skipped:,} of {state.step:,} steps")
    if best := progress.best:
        lines.append(f"  Best: {best.metric} {best.value:.4g} at step {best.step}")
    return "\n".join([*lines, f"  Checkpoint: {checkpoint}"])


def _time_spent(state: State, restarts: Sequence[Restart]) -> str:
    """Nothing timed the steps that a kill threw away, so they count at the run's average pace."""
    seconds = state.seconds
    accounts = "training", "compiling", "data", "eval", "saving", "starting"
    parts = [f"{name} {_duration(seconds.get(name, 0))}" for name in accounts]
    if not restarts:
        return f"  Time: {', '.join(parts)}"
    redone = sum(each.redone for each in restarts)
    pace = (seconds.get("training", 0) + seconds.get("data", 0)) / max(state.step, 1)
    lost = f"steps redone {_duration(redone * pace)} ({redone} or more)"
    parts.append(lost if redone else "no logged step redone")
    return f"  Time over {len(restarts) + 1} launches: {', '.join(parts)}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
