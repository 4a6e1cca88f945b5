"""The training loop, and the hooks that a subclass overrides."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.backends import Backend
from tpuloop.backends.compiler import Update, UpdateHooks
from tpuloop.config import targets
from tpuloop.config.loader import ConfigSource, load_job
from tpuloop.config.schema import Config
from tpuloop.data.feed import EvalBatch, Feed, Step
from tpuloop.data.seeding import Purpose
from tpuloop.data.source import Padding
from tpuloop.distributed.control import Control
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import ConfigError, Error, SharedFailure, some
from tpuloop.process import NO_CONTEXT, warn
from tpuloop.report.console import Console
from tpuloop.report.metrics import build_trackers
from tpuloop.report.reporter import Reporter
from tpuloop.schedule import step_scheduler, watches_metric
from tpuloop.state import State
from tpuloop.training import build, default_loss, default_metrics, launch, model_start, policy
from tpuloop.training.attributes import Attributes
from tpuloop.training.checkpointer import Checkpointer
from tpuloop.training.eval_set import EvalSets
from tpuloop.training.evaluate import Evaluator, means
from tpuloop.training.leaving import Leaving, close_at_exit, telling_errors
from tpuloop.training.scalars import Loss
from tpuloop.training.step import Stepper

Module = TypeVar("Module", bound=nn.Module)

_STEP_HOOKS = "update", "loss", "before_optimizer_step"
_TOO_EARLY = "{} depends on the training data, which is not built yet: use it in a later hook"


class _NotStarted:
    """Stands for one of an engine's parts until a launch has built it."""

    def __get__(self, engine: Engine | None, _owner: type) -> Any:
        if engine is None:
            return self
        raise Error("the engine has not started: use this in a hook, or after fit()")


class Engine:
    """Trains what a config describes, and goes on from its last checkpoint if there is one.

    `config` is a YAML file or a mapping, and each override is `dotted.key=value`. Hooks run on
    every rank. Creating an engine touches no device and no run folder.
    """

    eval_name: str | None = None  # of the set that an eval is scoring, if the sets have names

    # The loop. Private names have two underscores, so that a subclass's own cannot replace them.

    def __loop(self, feed: Feed, hand_over: bool) -> Generator[State]:
        config, state, backend = self.config, self.state, self.__backend
        stepper, runner, reporter = self.__stepper, self.__runner, self.__reporter

        with contextlib.closing(feed.steps(state, backend.to_device)) as steps:  # MpDeviceLoader
            going = state.step == 0 or self.__between_steps()  # a resume may owe an eval
            while going and (step := self.__next_step(steps)):
                with reporter.step(step.micro_batches), stepper.step(), feed.explaining():
                    runner.run(step.micro_batches)  # self.update, or its replayed graph
                    step_scheduler(state.scheduler, state.scheduled_steps + 1)
                    state.advance(step.cursor)  # the step count and the data position, at once
                    if _overrides(self, "after_step"):
                        if policy.is_due(config.checkpoint, state):
                            runner.confirm()  # before the hook changes what the step has read
                        backend.seed(Purpose.AFTER_STEP, state.step)
                        with self.__modes.listening():
                            self.after_step()
                        self.__after_user_code()
                    elif runner.needs_sync:
                        backend.sync()  # XLA runs the step here

                if policy.log_is_due(config.log, state):
                    self.__log_step()  # waits for the device
                if self.__evaluators and policy.is_due(config.eval, state):
                    state.progress.eval_pending = True
                going = self.__between_steps()

                if hand_over:  # to the body of a `for` over steps()
                    yield from self.__hand_over()
                    going &= self.__between_steps()  # for what the caller has requested

            if going:  # a stream's last epoch is over
                state.progress.finished = "length"
                self.__between_steps()

    def __next_step(self, steps: Iterator[Step]) -> Step | None:
        try:
            return next(steps, None)
        except SharedFailure as failure:  # a sample cannot be read, which need cost no step
            error = failure.error
        if self.state.step > self.__first_step and not self.__checkpointer.is_saved(self.state):
            self.__save()
            self.__console.say(f"Saving step {self.state.step}, since the data has failed.")
        raise error

    def __hand_over(self) -> Generator[State]:
        state, checkpointer, leaving = self.state, self.__checkpointer, self.__leaving
        self.__backend.seed(Purpose.BETWEEN_STEPS, state.step)
        leaving.hand_over()
        self.__watchdog.phase(Phase.CALLER, bounded=False)
        try:
            yield state
        except GeneratorExit:  # as by `break`
            if not checkpointer.is_saved(state) and leaving.may_save(checkpointer.saved_step):
                self.__after_user_code()
                self.__control.request_stop(finished=False)
                self.__between_steps()
            raise
        leaving.go_on()
        self.__after_user_code()

    def __between_steps(self) -> bool:
        """Evaluate, agree and save. Returns whether another step follows."""
        config, state, checkpointer = self.config, self.state, self.__checkpointer
        checkpointer.check(state)
        self.__stepper.catch_up(self.__runner.needs_sync)
        if state.progress.eval_pending:
            self.__evaluate()
        if self.__modes.follow():
            self.__runner.after_user_code()

        requests = self.__control.agree()  # one answer on all ranks
        state.progress.finished = policy.finish(config.eval, state, requests)
        if state.progress.finished:
            self.__log_step()  # the last step is logged, however the run ends
        if self.__evaluators and policy.owes_closing_eval(state):
            self.__evaluate()

        decision = policy.decide(config.checkpoint, state, requests, checkpointer.is_saved)
        if decision.save:
            self.__save()
            if decision.go_on and self.__control.interrupted():  # this save will do for the signal
                return False
        return decision.go_on

    def __read_step(self) -> dict[str, float]:
        """The latest step's row, unless it is logged already. A checkpoint carries it."""
        if self.state.progress.unlogged is None:
            self.state.progress.unlogged = self.__stepper.read()
        return self.state.progress.unlogged

    def __log_step(self) -> None:
        if values := self.__read_step():
            self.__reporter.train(values)
            self.state.progress.unlogged = {}

    def __save(self) -> None:
        assert self.__feed is not None
        self.__read_step()  # refuses any step so far whose loss was not finite, logged or not
        self.__runner.confirm()
        self.__reporter.count_compiles("training")
        # Every rank joins, and the files are written in the background.
        next_batch = functools.partial(self.__feed.next_checksums, self.state, self.__hands_over)
        self.__checkpointer.save(
            self.state, next_batch, self.__reporter.flush, self.__control.heard
        )
        self.__control.restart_save_timer()

    def __evaluate(self) -> None:
        """Run the periodic eval if one is pending, or else the closing one."""
        config, state = self.config.eval, self.state
        periodic = state.progress.eval_pending
        try:
            with self.__reporter.evaluating():
                metrics = self.__score_sets()
            self.__after_user_code()
            if metrics is None:  # a signal cut it short, so the next launch owes it
                return
            state.progress = policy.after_eval(config, state.progress, state.step, metrics)
        except (SharedFailure, policy.UnknownMetric) as failure:  # all ranks are here, and can save
            if not self.__checkpointer.is_saved(state):
                self.__save()
            error = failure.error if isinstance(failure, SharedFailure) else failure
            raise error from error.__cause__
        state.metrics = metrics
        self.__eval_sets.mark(state.progress)
        if periodic and watches_metric(state.scheduler):
            state.scheduler.step(float(metrics[str(config.best)]))
        self.__reporter.eval(metrics)

    def __score_sets(self) -> dict[str, Any] | None:
        row: dict[str, Any] = {}
        for name, evaluator in self.__evaluators.items():
            with _named(self, name):
                values = evaluator.run(self.state, name, self.summarize, self.__control.interrupted)
            if values is None:
                return None
            row |= values
        return row

    def __after_user_code(self) -> None:
        self.state.refresh()
        self.__checkpointer.structure.check()
        if not self.__backend.device.is_idle():
            self.__backend.sync(self.state.tensors)
        self.__runner.after_user_code()

    # Running

    def __new__(cls, config: Any = None, *overrides: Any, **_: Any) -> Engine:
        if cls is Engine and config is not None:  # the config may name a subclass
            name = load_job(config, *overrides).engine
            named = targets.locate(name, "engine") if name else Engine
            if not (isinstance(named, type) and issubclass(named, Engine)):
                raise ConfigError(f"engine: {name} is not a subclass of tpuloop.Engine")
            cls = named
        return super().__new__(cls)

    def __init__(self, config: ConfigSource, *overrides: str) -> None:
        self.config = launch.resolve_auto(load_job(config, *overrides))
        self.state = State()
        named = (self.config.engine or "Engine").rpartition(".")[2]
        if all(kind.__name__ != named for kind in type(self).__mro__):
            warn(f"the config's engine is {self.config.engine}, but {type(self).__name__} runs it")

    def fit(self) -> State:
        """Train to the end, or until a stop, and return the state once it is committed."""
        if launch.needs_processes(self.config):
            self.__undo_last_launch()
            launch.run_in_processes(self.config, functools.partial(Engine.fit, self))
            self.__load()
        else:
            for _ in self.__start(hand_over=False):
                pass
        return self.state

    def steps(self) -> Generator[State]:
        """Like `fit`, but yields the state after each step, with that step's eval and save."""
        if launch.needs_processes(self.config):
            raise ConfigError(
                "steps() cannot yield from other processes: use fit(), or start this script with "
                "torchrun in place of parallel.processes"
            )
        return self.__start(hand_over=True)

    def predict(
        self, dataset: Any, fn: Callable[[Any], Any] | None = None, step: int | str | None = None
    ) -> dict[str, Any]:
        """`fn(batch)`, by default `metrics`, for every example: what `summarize` would get.

        It loads the checkpoint of `step`, as `evaluate` does, or before `fit` the last one. Every
        rank must call it.
        """
        earlier = self.state
        if self.__feed is None or step is not None:
            self.__load(step)
            self.__checkpointer.say_what_is_scored(self.state)
        assert self.__feed is not None
        options = self.__feed.options.for_eval()
        if fn is not None:  # it gets batches as they are collated
            options = options._replace(adapted=None)
        feed = build.open_feed("dataset", dataset, options)
        feed.finish_building(self.state, self)
        self.__console.announce_compile("the eval")
        with self.__watchdog, _standing_for(earlier, self.state):
            return self.__new_evaluator(feed, fn).collect(self.state)

    def evaluate(self, step: int | str = "latest") -> dict[str, Any]:
        """Score a checkpoint on the eval sets, in place of any state. run_dir does not change.

        `step` is "latest", "best", a number, or "init" for the weights before any training.
        """
        self.__load(step)
        if not self.__evaluators:
            raise ConfigError("there is nothing to score: set data.eval")
        self.__checkpointer.say_what_is_scored(self.state)
        self.__console.announce_compile("the eval")
        try:
            with self.__watchdog:
                return self.__score_sets() or {}
        except SharedFailure as failure:
            raise failure.error from failure.error.__cause__

    # Hooks that build. Each defaults to the config.

    def build_dataset(self, split: str) -> Any:
        """The dataset for "train", or for "eval", which may be None or several by name."""
        if split == "eval":
            return targets.build(self.config.data.eval, "data.eval")
        return build.required(self.config.data.train, "data.train")

    def build_model(self) -> nn.Module:
        """The model, on the CPU or with parameters on the meta device. The loop moves it."""
        return build.required(self.config.model, "model")

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        return build.required(self.config.optimizer, "optimizer", model.parameters())

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        return build.scheduler_from_config(self.config, optimizer)

    def setup(self) -> None:
        """Build the rest, as attributes of the engine, which are saved. The restore comes next."""

    # Hooks that train

    def loss(self, batch: Any) -> Loss:
        """A scalar mean, or {"loss": mean, "weight": what it is a mean over, other scalars}."""
        if self.__feed is None:  # outside a run, as in a unit test
            return default_loss.loss(self.state.model, batch)
        return default_loss.loss(self.state.model, batch, self.__stepper.note_scored)

    def update(self, batches: Sequence[Any]) -> None:
        """One whole step, from its micro-batches."""
        for batch in batches:
            self.backward(self.loss(batch))
        self.optimizer_step(self.state.optimizer)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Sees the step's true gradients: reduced, averaged and unscaled, but not yet clipped."""

    def after_step(self) -> None:
        """Plain Python at every step. `state.step` is already raised."""

    def metrics(self, batch: Any) -> Mapping[str, Any]:
        """For an eval batch: {name: a value or a row for each example}."""
        current = self.__eval_batch
        if current is None:
            raise Error("the default metrics() works only inside an eval or predict()")
        return default_metrics.metrics(self.state.model, batch, current.real, current.padded)

    def summarize(self, values: dict[str, Any]) -> Mapping[str, Any]:
        """From all of `metrics`' values, on the CPU, unpadded and in order, to numbers or texts."""
        return means(values)

    def save_extras(self, folder: Path) -> None:
        """Write files that every checkpoint carries. Called on rank 0, once a launch."""

    # For hooks to call

    def backward(self, loss: Loss) -> None:
        """Add a micro-batch's gradients. The first call after an optimizer step starts afresh."""
        self.__stepper.backward(loss)

    def optimizer_step(self, optimizer: Optimizer) -> None:
        """Reduce this optimizer's gradients over micro-batches and ranks, clip them, and step."""
        self.__stepper.optimizer_step(optimizer)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """All ranks' rows of this batch, with gradients. Every rank must call it."""
        if tensor.dim() == 0:
            raise Error(
                "all_gather() joins rows, and a single number has none: give it tensor[None]"
            )
        only_padding = self.__eval_batch is not None and not self.__eval_batch.examples
        return self.__backend.layout.all_gather(tensor, 0 if only_padding else len(tensor))

    def place(self, module: Module) -> Module:
        """Move another module as the model is moved: tied, sharded, and equal on all ranks."""
        model_start.place(module, self.state, self.__backend)
        return module

    def sync(self) -> None:
        """Have XLA run what it has traced, so that reading a value does not compute it twice."""
        self.__backend.sync(self.state.tensors)

    def log(self, **values: Any) -> None:
        """Add scalars to this step's row, if it has one, as means over its micro-batches."""
        self.__stepper.log(values)

    def request_save(self) -> None:
        """Have all ranks save at the end of this step. Safe to call from any one rank."""
        self.__control.request_save()

    def request_stop(self, finished: bool = False) -> None:
        """Have all ranks save and stop. A `finished` run trains nothing when launched again."""
        self.__control.request_stop(finished)

    @property
    def device(self) -> torch.device:
        return self.__backend.device.torch_device

    @property
    def rank(self) -> int:
        return self.__backend.group.rank

    @property
    def world_size(self) -> int:
        """The number of processes. Under SPMD, one process drives all of a host's chips."""
        return self.__backend.group.size

    @property
    def total_steps(self) -> int:
        if self.state.total_steps == 0 == self.state.dataset_length:
            raise ConfigError(_TOO_EARLY.format("total_steps") + ", or set train.steps")
        if self.state.known_steps is None:
            raise ConfigError("total_steps is not known for a stream: set train.steps")
        return self.state.known_steps

    @property
    def steps_per_epoch(self) -> int:
        """Rounded up: batches run across the ends of epochs."""
        if self.state.dataset_length == 0:
            raise ConfigError(_TOO_EARLY.format("steps_per_epoch"))
        if self.state.dataset_length is None:
            raise ConfigError("steps_per_epoch is not known for a stream")
        return math.ceil(self.state.dataset_length / self.config.data.batch_size)

    # Starting and ending a launch

    __backend: Backend = _NotStarted()  # type: ignore[assignment]
    __control: Control = _NotStarted()  # type: ignore[assignment]
    __stepper: Stepper = _NotStarted()  # type: ignore[assignment]
    __feed: Feed | None = None
    __attributes: Attributes | None = None
    __eval_batch: EvalBatch | None = None
    __live: Callable[[], Generator[State] | None] | None = None

    def __start(self, hand_over: bool) -> Generator[State]:
        if self.__live is not None and (earlier := self.__live()) is not None:
            earlier.close()  # a steps() that was left half way still holds the run

        def launched() -> Generator[State]:
            with telling_errors(lambda: live() is None):  # which it is once it has been dropped
                yield from self.__launch(hand_over)

        generator = launched()
        live = self.__live = weakref.ref(generator)
        close_at_exit(live)
        return generator

    def __launch(self, hand_over: bool) -> Generator[State]:
        """Nothing in run_dir changes until all is built, checked and restored."""
        config, self.__hands_over = self.config, hand_over
        with self.__connect(config), contextlib.closing(self.__checkpointer.lease) as lease:
            state, backend, checkpointer = self.state, self.__backend, self.__checkpointer
            control, console = self.__control, self.__console
            checkpointer.check_folder()
            feed = self.__build(config)
            checkpointer.check_can_save(state)
            checkpointer.restore(state)
            build.check_schedule_length(state, console)
            leads = backend.group.rank == 0
            with backend.layout.on_one_rank("save_extras"):
                if leads:
                    state.extras = build.collect_extras(self.save_extras, state.model, config)
            trackers = build_trackers(config.log) if leads else []

            about_resume = checkpointer.claim(state)
            about_resume += self.__eval_sets.follow(state)
            state.progress.eval_pending &= bool(self.__evaluators)
            self.__reporter = Reporter(
                state, backend, feed.options, console, lease, trackers, checkpointer.resume()
            )
            feed.expected, feed.on_first_batch = (
                checkpointer.next_batch(),
                self.__reporter.first_batch,
            )
            self.__reporter.opening(feed.dataset, about_resume)
            self.__modes.note()
            if kept := self.__modes.kept():
                console.say(f"Kept in eval mode, since frozen and built so: {some(kept)}")
            self.__first_step = state.step
            if hand_over:
                self.__leaving = Leaving(state, backend.group, lease.token)
            self.__runner: Update = self.__stepper
            if config.train.compile:
                compile_step = backend.device.compile
                self.__runner = compile_step(self.__stepper, state, console.say, console.warn)
            with control:
                reporting, saving = (
                    contextlib.closing(self.__reporter),
                    checkpointer.finishing_saves(),
                )
                with reporting, saving, checkpointer.explaining():
                    yield from self.__loop(feed, hand_over)
                control.interrupted()  # a signal may have come during the last save
                self.__reporter.closing(control.signal, checkpointer.latest)
        control.exit_if_signalled()

    def __load(self, scored: int | str | None = None) -> None:
        """Take the last checkpoint's state, or that of the one to score, only to look at it."""
        config, live = self.config, self.__live and self.__live()
        if live and inspect.getgeneratorstate(live) in (inspect.GEN_RUNNING, inspect.GEN_SUSPENDED):
            raise Error(
                "this engine is training, so it cannot load a checkpoint in place of its state. Do "
                "that after fit(), after steps() has ended or is closed, or with a second Engine."
            )
        if launch.needs_processes(config):  # the devices belong to the ranks
            train = config.train.model_copy(update={"precision": "fp32"})
            config = config.model_copy(update={"device": "cpu", "train": train})
        with self.__connect(config):
            if scored is not None:
                self.__checkpointer.choose(scored)
            self.__build(config)
            self.__checkpointer.restore(self.state, training=False)

    @contextlib.contextmanager
    def __connect(self, config: Config) -> Iterator[None]:
        """Meet the other ranks, open the device, and look at the run folder."""
        self.__undo_last_launch()
        self.state, self.__feed = State(), None
        watchdog = Watchdog(config.parallel.timeout_s, self.state.seconds)
        with watchdog, launch.surroundings(config):
            backend = launch.connect(config, watchdog)
            self.__watchdog, self.__backend = watchdog, backend
            self.__console = Console(backend.group.rank == 0, backend.device.traits.traces)
            minutes = config.checkpoint.every_minutes, config.train.max_minutes
            self.__control = Control(backend.group, watchdog, *minutes, time.monotonic)
            self.__checkpointer = Checkpointer(config, backend, watchdog, self.__console)
            try:
                yield
            finally:
                if self.__attributes:
                    self.__attributes.close()

    def __undo_last_launch(self) -> None:
        """An engine that is run again must build as a new one would."""
        if self.__attributes:
            self.__attributes.undo()
        self.__attributes = None

    def __build(self, config: Config) -> Feed:
        """Call the build hooks, and return the training data."""
        state, backend, watchdog = self.state, self.__backend, self.__watchdog
        saved = self.__checkpointer.newest()
        builder = build.Builder(config, state, backend, self.__console, saved)
        watchdog.phase(Phase.BUILDING, bounded=False)

        def call_update(batches: Sequence[Any]) -> None:
            self.update(batches)
            if _overrides(self, "update") or _overrides(self, "before_optimizer_step"):
                state.refresh()  # so that the gradients of any new parameters are cleared

        hooks = UpdateHooks(
            update=call_update,
            is_default=not _overrides(self, "update"),
            still_default=lambda: not _overrides(self, "update"),
            is_plain=lambda: not any(_overrides(self, hook) for hook in _STEP_HOOKS),
            loss=lambda batch: self.loss(batch),
            backward=lambda loss: self.backward(loss),
            optimizer_step=lambda: self.optimizer_step(state.optimizer),
            before_optimizer_step=lambda optimizer: self.before_optimizer_step(optimizer),
            owner=self,
        )
        stepper = Stepper(
            config.train,
            state,
            backend,
            watchdog,
            hooks,
            lambda *at: feed.name_samples(*at),
            self.__console.warn_once,
        )
        self.__stepper = stepper
        with state.building():
            feed, evals = builder.feeds(self.build_dataset, watchdog)
            self.__feed, self.__eval_sets = feed, EvalSets(evals, config.eval.best)
            builder.model(self.build_model, self.place, _overrides(self, "setup"))
            builder.check_packing([feed, *evals.values()])
            if hooks.is_default and not _overrides(self, "loss"):
                builder.adapt_batches(feed, evals, _overrides(self, "metrics"))
            self.__evaluators = {name: self.__new_evaluator(each) for name, each in evals.items()}
            builder.optimizer(self.build_optimizer, self.build_scheduler)
            if stepper.scaler:
                state.track("scaler", stepper.scaler)
            feeds = [feed, *evals.values()]
            data = [part for each in feeds for part in (each.dataset, each.options.collate)]
            attributes = Attributes(self, state, backend, self.__console, data)
            backend.seed(Purpose.SETUP)
            with builder.modes.listening():
                self.setup()
            if stepper.skipper:
                stepper.skipper.track()
        backend.sync(state.tensors)
        builder.finish()
        self.__modes = builder.modes
        for each in feeds:
            each.finish_building(state, self)
        attributes.finish_building()
        self.__attributes = attributes
        self.__checkpointer.note_how_built(state, attributes)
        return feed

    def __new_evaluator(self, feed: Feed, fn: Callable[[Any], Any] | None = None) -> Evaluator:
        layout, is_own = self.__backend.layout, fn is not None or _overrides(self, "metrics")
        if layout.replicas == layout.group.size:  # a pod's hosts need batches of one shape
            padding: Padding = "never" if is_own else "if it can be cut off"
            feed.options = feed.options._replace(padding=padding)

        def score_batch(batch: EvalBatch) -> Any:
            self.__eval_batch = batch  # the default metrics() must know which rows are padding
            try:
                with feed.explaining(), layout.quick_reads() if is_own else NO_CONTEXT:
                    return (fn or self.__score)(batch.contents)
            finally:
                self.__eval_batch = None

        return Evaluator(feed, score_batch, self.__backend, self.__stepper.autocast)

    def __score(self, batch: Any) -> Mapping[str, Any]:
        values = self.metrics(batch)
        if _overrides(self, "loss") and not _overrides(self, "metrics"):
            self.__console.warn_once(
                f"{type(self).__name__} has its own loss() but the default metrics(), whose loss "
                "may be another, and is reported as eval/default_loss. Override metrics() too."
            )
            return {"default_loss" if k == "loss" else k: v for k, v in values.items()}
        return values

    def __getstate__(self) -> dict[str, Any]:
        """What goes to the ranks of `parallel.processes`: the subclass's own attributes."""
        own = {name: value for name, value in vars(self).items() if "_Engine__" not in name}
        return {**own, "state": State()}


def _overrides(engine: Engine, hook: str) -> bool:
    return getattr(getattr(engine, hook), "__func__", None) is not getattr(Engine, hook)


@contextlib.contextmanager
def _standing_for(earlier: State, now: State) -> Iterator[None]:
    """A function may hold the State that fit() returned, and means the one that is scored."""
    own, earlier.__dict__ = vars(earlier), vars(now)
    try:
        yield
    finally:
        earlier.__dict__ = own


@contextlib.contextmanager
def _named(engine: Engine, name: str | None) -> Iterator[None]:
    """With a single set, an `eval_name` that a subclass has for its own ends is left alone."""
    if name is not None:
        engine.eval_name = name
    try:
        yield
    finally:
        if name is not None:
            del engine.eval_name
