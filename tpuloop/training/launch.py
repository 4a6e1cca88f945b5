"""The parts of an engine's current launch: how they start and end, and the phases of the loop."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from tpuloop.backends.base import Backend
from tpuloop.checkpoint.run_folder import Lease
from tpuloop.config.schema import Config
from tpuloop.data import packs_of
from tpuloop.data.feed import Feed, TrainBatch
from tpuloop.data.seeding import Purpose
from tpuloop.data.workers import explaining_shared_memory
from tpuloop.distributed.control import Control, Requests, stopped_by
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import ConfigError, Error, is_on_all_ranks
from tpuloop.process import say
from tpuloop.report.metrics import build_trackers
from tpuloop.report.reporter import Reporter
from tpuloop.schedule import watches_metric
from tpuloop.state import State, is_overridden
from tpuloop.training import build, memory, policy
from tpuloop.training.attributes import Attributes
from tpuloop.training.build import open_feed
from tpuloop.training.checkpointer import Checkpointer
from tpuloop.training.compatibility import EvalSets
from tpuloop.training.evaluate import Evaluator
from tpuloop.training.ranks import compile_cache, connect, needs_processes, torch_settings
from tpuloop.training.resume import Resumer
from tpuloop.training.step import Stepper

if TYPE_CHECKING:
    from tpuloop.training.early_exit import EarlyExit

Ending = Literal["finished", "stopped", "out of time"]


class Launch:
    """Holds the parts of the latest launch: each `fit`, `steps` or `evaluate` builds them anew."""

    config: Config
    state: State
    backend: Backend
    watchdog: Watchdog
    control: Control
    resumer: Resumer
    evaluator: Evaluator
    feed: Feed
    stepper: Stepper
    step_runner: Any  # the stepper, or with train.compile a device's wrapper of it
    checkpointer: Checkpointer
    reporter: Reporter

    def __init__(self, engine: Any) -> None:
        self.engine, self.is_built, self._is_training = engine, False, False
        self.eval_feeds: dict[str | None, Feed] = {}  # a single set has the name None
        self.ending: Ending = "stopped"  # of the latest training that did not raise
        self._first_step, self._is_first_step = 0, False
        self._attributes: Attributes | None = None
        self._early_exit: EarlyExit | None = None
        self._generator: Callable[[], Generator[State] | None] = lambda: None  # that of steps()

    if not TYPE_CHECKING:  # or mypy would accept any name

        def __getattr__(self, name: str) -> NoReturn:
            if name in Launch.__annotations__:
                raise Error("the engine has not started: use this in a hook, or after fit()")
            raise AttributeError(name)

    # The phases of the loop, in their order

    def next_batch(self) -> TrainBatch | None:
        try:
            batch = self.feed.next_batch()
        except Exception as error:  # save the completed steps before a data error ends the run
            if self.state.step > self._first_step and self._save_if_all_ranks_failed(error):
                say(f"Saving step {self.state.step}, since the data has failed.")
            raise
        if batch is None:  # a stream's last epoch is over
            self.state.progress.finished = "length"
        return batch

    def prepare(self, batch: TrainBatch) -> TrainBatch:
        if not is_overridden(self.engine, "prepare"):
            return batch
        from tpuloop.training.prepare import prepared

        self.watchdog.phase(Phase.STEP)
        call = functools.partial(prepared, self.engine, self.backend, self.stepper)
        with self._modes.recording(), self.feed.annotating_errors():
            results = [call(micro, taken) for taken, micro in enumerate(batch.micro_batches)]
        self._after_user_code()
        return batch._replace(micro_batches=results)

    @contextlib.contextmanager
    def step_scope(self, batch: TrainBatch) -> Iterator[None]:
        with (
            self.reporter.step_scope(batch),
            self.stepper.step_scope(),
            self.feed.annotating_errors(),
        ):
            yield

    def after_step(self) -> None:
        if is_overridden(self.engine, "after_step"):
            if policy.is_due(self.config.checkpoint, self.state):
                self.step_runner.verify_replay()  # for the save, before the hook changes anything
            self._call_hook(self.engine.after_step, Purpose.AFTER_STEP)
        elif self.step_runner.needs_sync:
            self.backend.sync()

    def log_step(self) -> None:
        if values := self._read_step():
            self.reporter.train(values)
            self.state.progress.unlogged = {}

    def check(self) -> None:
        """Raise what has gone wrong in the background, or would go wrong at a later save."""
        if self.checkpointer.writer.error:
            self.checkpointer.wait()  # which raises it
        if self._is_first_step and self.state.step > self._first_step:
            self._is_first_step = False
            self.checkpointer.check_can_save()  # hooks have now had a chance to change the state
        self.stepper.drain_losses(self.step_runner.needs_sync)
        if (self.state.step - self._first_step).bit_count() == 1:  # steps 1, 2, 4, 8 and so on
            self._keep_compiled()  # most compiles come early

    def run_eval(self) -> None:
        """Run the periodic eval if one is pending, or else the closing one.

        Only a periodic eval may steer training. A run that has ended can be made longer, and must
        then equal one that had that length from the start, and so had no closing eval here.
        """
        config, state = self.config.eval, self.state
        periodic = state.progress.eval_pending
        try:
            with self.reporter.evaluating():
                metrics = self.evaluator.score_sets(self.eval_feeds, self.control.interrupted)
            self._after_user_code()
            if metrics is None:  # a signal cut it short, so the next launch runs it again
                return
            state.progress = policy.progress_after_eval(config, state.progress, state.step, metrics)
        except Exception as error:
            self._save_if_all_ranks_failed(error)
            memory.explain(error, self.config, state, self.backend, Phase.EVAL)
            raise
        state.metrics = metrics
        self._eval_sets.mark(state.progress)
        if periodic and watches_metric(state.scheduler):
            state.scheduler.step(float(metrics[str(config.best)]))
        self.reporter.eval(metrics)
        self._keep_compiled()

    def agree(self) -> Requests:
        if self._modes.parts and self._modes.update():  # a hook has unfrozen a part
            self.step_runner.after_user_code()
        self.watchdog.phase(Phase.AGREEING)
        return self.control.agree()

    def save(self) -> None:
        self._read_step()  # refuses any step so far whose loss was not finite, logged or not
        self.step_runner.verify_replay()
        self.reporter.count_compiles("training")
        checksums = functools.partial(self.feed.next_checksums, self._early_exit is not None)
        self.checkpointer.save(checksums, self.reporter.flush, self.control.heard)
        self.control.restart_save_timer()
        self._keep_compiled()

    @contextlib.contextmanager
    def in_caller(self) -> Iterator[None]:
        """Goes around the body of a `for` over steps()."""
        assert self._early_exit is not None
        self.backend.seed(Purpose.BETWEEN_STEPS, self.state.step)
        self._early_exit.before_body()
        self.watchdog.phase(Phase.CALLER, bounded=False)
        yield
        self._early_exit.after_body()
        self._after_user_code()

    def may_save_at_break(self) -> bool:
        assert self._early_exit is not None
        if self.checkpointer.is_saved() or not self._early_exit.may_save(self.checkpointer.saved):
            return False
        self._after_user_code()
        return True

    def _read_step(self) -> dict[str, float]:
        """The latest step's row, unless it is logged already. A checkpoint carries it."""
        if self.state.progress.unlogged is None:
            self.state.progress.unlogged = self.stepper.read()
        return self.state.progress.unlogged

    def _save_if_all_ranks_failed(self, error: Exception) -> bool:
        """Save the steps so far, if all ranks have this error. Returns whether it did."""
        if saves := is_on_all_ranks(error) and not self.checkpointer.is_saved():
            self.save()
        return saves

    def _call_hook(self, hook: Callable[[], object], purpose: Purpose) -> None:
        """For a hook between steps. It needs a seed of its own, and a place in state.HOOKS."""
        self.backend.seed(purpose, self.state.step)
        with self._modes.recording():
            hook()
        self._after_user_code()

    def _after_user_code(self) -> None:
        self.state.refresh()
        self.checkpointer.structure.check()
        if not self.backend.device.is_idle():
            self.backend.sync(self.state.tensors)
        self.step_runner.after_user_code()

    # Starting and ending

    @contextlib.contextmanager
    def training(self, yields: bool = False) -> Iterator[None]:
        """Goes around the loop. Nothing in run_dir changes until all is built and restored."""
        with self._connected(self.engine.config), contextlib.ExitStack() as stack:
            config, state, backend = self.config, self.state, self.backend
            self._is_training = True
            stack.callback(setattr, self, "_is_training", False)
            lease = stack.enter_context(contextlib.closing(Lease(self.resumer.folder)))
            if backend.group.rank == 0:
                lease.check_folder()  # before the slow work of building
            attributes = self._build()
            checkpointer = Checkpointer(config, state, backend, self.watchdog, lease, attributes)
            self.checkpointer = checkpointer
            footprint = memory.check_fit(config, state, backend)
            if backend.group.rank == 0:
                memory.check_disk(config, state, lease.folder)
            self.resumer.restore(attributes)
            if state.step == 0:
                self._start_run()
            build.check_schedule_length(state)
            with backend.layout.on_one_rank("save_extras"):
                if backend.group.rank == 0:
                    state.extras = build.collect_extras(self.engine, self.feed.dataset)
            trackers = build_trackers(config.log) if backend.group.rank == 0 else []

            self.resumer.claim(lease, attributes)
            self.watchdog.count_stall = lease.count_stall
            self._begin(lease, trackers, yields, footprint)
            with self.control:
                with self.reporter.reporting(self.control), checkpointer.finishing_saves():
                    try:
                        with contextlib.closing(self.feed):
                            yield
                    except Exception as error:
                        if self._is_first_step:
                            self.resumer.explain(error)
                        raise
                self.control.interrupted()  # a signal may have come during the last save
                self.reporter.closing(self.control, checkpointer.latest)
        unfinished: Ending = "out of time" if self.control.is_out_of_time else "stopped"
        self.ending = "finished" if state.finished else unfinished
        if self.control.signal:
            raise stopped_by(self.control.signal)

    def _start_run(self) -> None:
        """What only a launch that begins at step 0 does."""
        self.watchdog.phase(Phase.BUILDING, bounded=False)
        feeds = self.feed, *self.eval_feeds.values()
        if packed := [feed for feed in feeds if packs_of(feed.dataset)]:
            from tpuloop.training.packing import check_packing

            check_packing(self.engine, packed, self.backend)
        build.make_optimizer_state(self.state, self.backend)

    def _begin(self, lease: Lease, trackers: list[Any], yields: bool, footprint: str) -> None:
        """Once the run folder is this launch's."""
        config, state, backend, resumer = self.config, self.state, self.backend, self.resumer
        self.checkpointer.begin(resumer.checkpoint, resumer.is_from_run_dir)
        notes = [footprint, *resumer.describe(), *self._eval_sets.follow(state)]
        notes += self._modes.begin()
        if resumer.changes_folder:  # so that run_dir is all that a later launch needs
            resumer.copy_from_source(lease)
            self.control.request_save()
        state.progress.eval_pending &= bool(self.eval_feeds)
        self._first_step, self._is_first_step = state.step, True
        self.reporter = Reporter(state, backend, self.feed, lease, trackers, resumer.findings())
        self.reporter.opening(notes)
        self.feed.expected = resumer.expected_checksums()
        self._early_exit = None
        if yields:
            from tpuloop.training.early_exit import EarlyExit

            self._early_exit = EarlyExit(state, backend.group, lease.token)
        compiles = config.train.compile
        self.step_runner = backend.device.compile(self.stepper, state) if compiles else self.stepper
        self.control.restart_save_timer()  # start-up does not count

    def generator(self, loop: Callable[["Launch", bool], Generator[State]]) -> Generator[State]:
        """What steps() returns. It is held weakly, so that a `break` closes it."""
        from tpuloop.training.early_exit import close_at_exit, reporting_errors

        def steps() -> Generator[State]:
            with reporting_errors(lambda: reference() is None), self.training(yields=True):
                yield from loop(self, True)

        self.end_earlier()
        generator = steps()
        reference = self._generator = weakref.ref(generator)
        close_at_exit(reference)
        return generator

    def end_earlier(self) -> None:
        """A steps() that was left half way still holds the run."""
        if (earlier := self._generator()) is not None:
            earlier.close()
        self._undo_hooks()

    def _undo_hooks(self) -> None:
        """An engine that is run again must build as a new one would."""
        if self._attributes:
            self._attributes.undo()
        self._attributes = None

    @contextlib.contextmanager
    def _connected(self, config: Config) -> Iterator[None]:
        """Meet the other ranks, and open the device."""
        self._undo_hooks()
        self.config, self.is_built = config, False
        self.state = self.engine.state = State()
        self.watchdog = Watchdog(config.parallel.timeout_s, self.state.seconds)
        with self.watchdog, torch_settings(config), explaining_shared_memory():
            self.backend = backend = connect(config, self.watchdog)
            minutes = config.checkpoint.every_minutes, config.train.max_minutes
            self.control = Control(backend.group, *minutes, time.monotonic)
            self.resumer = Resumer(config, self.state, backend, self.watchdog)
            self.evaluator = Evaluator(self.engine, backend, self.watchdog)
            try:
                job = type(self.engine).__qualname__
                with compile_cache(config, job, backend) as self._keep_compiled:
                    yield
            except Exception as error:
                memory.explain(error, config, self.state, backend, self.watchdog.doing)
                raise
            finally:
                if self._attributes:
                    self._attributes.close()

    def _build(self) -> Attributes:
        """Call the build hooks."""
        engine, state, backend = self.engine, self.state, self.backend
        builder = build.Builder(engine, self.config, backend, self.resumer.newest())
        self.watchdog.phase(Phase.BUILDING, bounded=False)
        with state.building():
            self.feed, self.eval_feeds = builder.feeds(self.watchdog)
            feeds = [self.feed, *self.eval_feeds.values()]
            self.stepper = Stepper(engine, backend, self.watchdog, self.feed.name_samples)
            self.is_built = True
            self._modes = builder.model(feeds)
            builder.optimizer()
            if scaler := self.stepper.gradients.scaler:
                state.track("scaler", scaler)
            data = [part for each in feeds for part in (each.dataset, each.collate)]
            attributes = Attributes(engine, state, backend, data)
            builder.setup()
            if self.stepper.skipper:
                self.stepper.skipper.track()
        builder.finish()
        for each in feeds:
            each.finish_building()
        attributes.finish_building()
        self._attributes = attributes
        self._eval_sets = EvalSets(self.eval_feeds, self.config.eval.best)
        return attributes

    # Scoring without training

    def load(self, step: int | str | None = None) -> None:
        """Take the last checkpoint's state, or only the weights of `step`, to look at them."""
        if self._is_training:
            raise Error(
                "this engine is training, so it cannot load a checkpoint in place of its state. Do "
                "that after fit(), after steps() has ended or is closed, or with a second Engine."
            )
        config = self.engine.config
        if needs_processes(config):  # the devices belong to the ranks
            train = config.train.model_copy(update={"precision": "fp32", "compile_cache": None})
            config = config.model_copy(update={"device": "cpu", "train": train})
        with self._connected(config):
            if step is not None:
                self.resumer.choose(step)
            self.resumer.restore(self._build(), training=False)

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[None]:
        with self.watchdog:
            try:
                yield
            except Exception as error:
                memory.explain(error, self.config, self.state, self.backend, Phase.EVAL)
                raise

    def score_checkpoint(self, step: int | str) -> dict[str, Any]:
        self.load(step)
        if not self.eval_feeds:
            raise ConfigError("there is nothing to score: set data.eval")
        self.resumer.say_what_is_scored()
        with self._scoring():
            return self.evaluator.score_sets(self.eval_feeds) or {}

    def predict(self, dataset: Any, fn: Callable[[Any], Any] | None, step: int | str | None) -> Any:
        earlier = self.engine.state
        if not self.is_built or step is not None:
            self.load(step)
            self.resumer.say_what_is_scored()
        feed = open_feed("dataset", dataset, self.feed.options.eval_collate, self.feed.options)
        if fn is None:  # a function of the user's gets batches as they are collated
            build.adapt_to_model(feed, self.engine)
        feed.finish_building()
        # `load` has made a new State. Alias the old one to it, in case `fn` holds that one.
        own, earlier.__dict__ = vars(earlier), vars(self.state)
        try:
            with self._scoring():
                return self.evaluator.predict(feed, fn)
        finally:
            earlier.__dict__ = own
