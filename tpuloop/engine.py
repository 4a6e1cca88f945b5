"""The training loop, and the hooks that a subclass overrides."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from tpuloop import backends, targets
from tpuloop.config import Config, load_config
from tpuloop.data.batches import Packed
from tpuloop.data.seeding import Purpose
from tpuloop.errors import ConfigError, Error
from tpuloop.loop import building, evaluation, feeding, saving, startup, supervised, updating
from tpuloop.loop.gradients import Loss, scalar
from tpuloop.loop.run import Run
from tpuloop.process import warn
from tpuloop.runtime.ranks import launched
from tpuloop.runtime.supervisor import supervise
from tpuloop.schedule import watches_metric
from tpuloop.state import State

Module = TypeVar("Module", bound=nn.Module)
ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


class Engine:
    """Trains what a config describes, and goes on from its last checkpoint if there is one.

    `config` is a YAML file or a mapping, and each override is `dotted.key=value`. Hooks run on
    every rank. Creating an engine touches no device and no run folder.
    """

    def __new__(cls, config: Any = None, *overrides: Any, **_: Any) -> Engine:
        if cls is Engine and config is not None:  # the config may name a subclass
            cls = _named_engine(_read(config, *overrides))
        return super().__new__(cls)

    def __init__(self, config: ConfigSource, *overrides: str) -> None:
        self.config = _read(config, *overrides)
        self.state = State()
        self._run: Run | None = None
        self._live: Callable[[], Generator[State] | None] | None = None
        named = (self.config.engine or "Engine").rpartition(".")[2]
        if all(kind.__name__ != named for kind in type(self).__mro__):
            warn(f"the config's engine is {self.config.engine}, but {type(self).__name__} runs it")

    # The loop

    def _loop(self, hand_over: bool) -> Generator[State]:
        with startup.training(self) as run, contextlib.closing(feeding.training(run)) as data:
            update, state, first = updating.choose(self, run), self.state, self.state.step + 1
            going = state.step == 0 or self._conclude(run)  # a resume may owe an eval
            while going:
                if (batches := next(data)) is None:  # a stream's last epoch is over
                    run.progress.finished = "length"
                    self._conclude(run)
                    return
                with run.observer.step(batches):
                    self._step(run, update, batches)
                if state.step == first:
                    saving.check_can_save(run)
                if state.step % self.config.log.every_steps == 0 or state.step == run.total_steps:
                    run.log_step()
                run.progress.eval_pending = run.eval_data is not None and run.is_due(
                    self.config.eval
                )
                going = self._conclude(run)
                if hand_over:
                    run.hand_over()
                    yield state
                    run.cut_after_user_code()
                    going &= self._conclude(run)  # for what the caller has requested

    def _step(self, run: Run, update: updating.Update, batches: list[Packed]) -> None:
        """The first half of a step: update, scheduler, after_step."""
        scheduler = self.state.scheduler
        run.begin_step(batches)
        update(batches)
        if scheduler is not None and not watches_metric(scheduler):
            scheduler.step()
        run.count_step()
        if self._overrides("after_step"):
            run.seed(Purpose.AFTER_STEP, self.state.step)
            self.after_step()
            run.cut_after_user_code()
        elif update.leaves_work:
            run.backend.cut()
        run.end_step()

    def _conclude(self, run: Run) -> bool:
        """The second half: eval, decisions, save. Returns whether another follows."""
        progress, saver = run.progress, run.saver
        if progress.eval_pending:
            evaluation.evaluate(run, self._score, self.summarize)
        decision = run.decide()
        unscored = run.eval_data is not None and progress.evaluated_step != self.state.step
        if progress.finished and unscored:
            evaluation.evaluate(run, self._score, self.summarize)

        ends = decision.stop or progress.finished is not None
        if decision.save or ((ends or saver.is_due()) and not saver.is_current()):
            saver.save()
        return not ends

    # Running

    def fit(self) -> State:
        """Train to the end, or until a stop, and return the state once it is committed."""
        if self._needs_launch():
            self._launch()
            startup.restored(self, on_cpu=True)
        else:
            self._train_here()
        return self.state

    def steps(self) -> Generator[State]:
        """Like `fit`, but yields the state after each step, with that step's eval and save."""
        if self._needs_launch():
            raise ConfigError(
                "steps() cannot yield from other processes: use fit(), or start this script with "
                "torchrun in place of parallel.processes"
            )
        return self._open_loop(hand_over=True)

    def predict(self, dataset: Any, fn: Callable[[Any], Any] | None = None) -> dict[str, Any]:
        """`fn(batch)`, by default `metrics`, for every example: what `summarize` would get.

        Before `fit`, it uses the run's last checkpoint. Every rank must call it.
        """
        run = self._run or startup.restored(self, on_cpu=self._needs_launch())
        values = evaluation.collect(
            run, building.check_dataset("dataset", dataset), fn or self._score
        )
        assert values is not None
        return values

    # Hooks that build. Each defaults to the config.

    def build_dataset(self, split: str) -> Any:
        """The dataset for "train", or for "eval", which may be None."""
        if split == "eval":
            return targets.build(self.config.data.eval, "data.eval")
        return building.required(self.config.data.train, "data.train")

    def build_model(self) -> nn.Module:
        """The model, on the CPU. The loop moves it."""
        return building.required(self.config.model, "model")

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        return building.required(self.config.optimizer, "optimizer", model.parameters())

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        return building.scheduler_from_config(self.config, optimizer)

    def setup(self) -> None:
        """Build the rest, and `state.track` whatever of it changes. The restore comes next."""

    # Hooks that train

    def loss(self, batch: Any) -> Loss:
        """A scalar mean, or {"loss": mean, "weight": what it is a mean over, other scalars}."""
        return supervised.loss(self.state.model, batch)

    def update(self, batches: Sequence[Any]) -> None:
        """One whole step, from its micro-batches."""
        for batch in batches:
            self.backward(self.loss(batch))
        self.optimizer_step(self.state.optimizer)

    def after_step(self) -> None:
        """Plain Python at every step. `state.step` is already raised."""

    def metrics(self, batch: Any) -> Mapping[str, Any]:
        """For an eval batch: {name: a value or a row for each example}."""
        run = self._started
        if run.padding is None:
            raise Error("the default metrics() works only inside an eval or predict()")
        return supervised.metrics(self.state.model, batch, *run.padding)

    def summarize(self, values: dict[str, Any]) -> Mapping[str, float]:
        """From all of `metrics`' values, on the CPU, unpadded and in order, to {name: number}."""
        return evaluation.means(values)

    def save_extras(self, folder: Path) -> None:
        """Write files that every checkpoint carries. Called on rank 0, once a launch."""

    # For hooks to call

    def backward(self, loss: Loss) -> None:
        """Add a micro-batch's gradients. The first call after an optimizer step starts afresh."""
        self._started.gradients.backward(loss)

    def optimizer_step(self, optimizer: Optimizer) -> None:
        """Reduce this optimizer's gradients over micro-batches and ranks, clip them, and step."""
        self._started.gradients.step(optimizer)

    def place(self, module: Module) -> Module:
        """Move another module as the model is moved: tied, sharded, and equal on all ranks."""
        self._started.backend.place(module)
        self._started.backend.cut()
        self._started.placed.append(module)
        return module

    def sync(self) -> None:
        """Cut XLA's graph here, so that reading a value does not compute it twice."""
        self._started.cut_after_user_code()

    def log(self, **values: Any) -> None:
        """Add scalars to this step's row of metrics.jsonl, if it has one. Nothing is read yet."""
        logged = self._started.logged
        if logged is None:
            raise Error("log() works during a step: call it from loss, update or after_step")
        logged.update({name: scalar(name, value) for name, value in values.items()})

    def request_save(self) -> None:
        """Have all ranks save at the end of this step. Safe to call from any one rank."""
        self._started.requests.save = True

    def request_stop(self, finished: bool = False) -> None:
        """Have all ranks save and stop. A `finished` run trains nothing when launched again."""
        self._started.requests.stop = True
        self._started.requests.finish |= bool(finished)

    @property
    def device(self) -> torch.device:
        return self._started.backend.device

    @property
    def rank(self) -> int:
        return self._started.ranks.rank

    @property
    def world_size(self) -> int:
        """The number of processes. Under SPMD, one process drives all of a host's chips."""
        return self._started.ranks.size

    @property
    def total_steps(self) -> int:
        if self._started.known_steps is None:
            raise ConfigError("total_steps is not known for a stream: set train.steps")
        return self._started.total_steps

    @property
    def steps_per_epoch(self) -> int:
        """Rounded up: batches run across the ends of epochs."""
        if self._started.length is None:
            raise ConfigError("steps_per_epoch is not known for a stream")
        return math.ceil(self._started.length / self.config.data.batch_size)

    # Internals

    @property
    def _started(self) -> Run:
        if self._run is None:
            raise Error("the engine has not started: use this in a hook, or after fit()")
        return self._run

    def _overrides(self, hook: str) -> bool:
        return getattr(getattr(self, hook), "__func__", None) is not getattr(Engine, hook)

    def _score(self, batch: Any) -> Mapping[str, Any]:
        values = self.metrics(batch)
        if self._overrides("loss") and not self._overrides("metrics"):
            self._started.console.warn_once(
                f"{type(self).__name__} has its own loss() but the default metrics(), whose loss "
                "may be another, and is reported as eval/default_loss. Override metrics() too."
            )
            return {"default_loss" if k == "loss" else k: v for k, v in values.items()}
        return values

    def _needs_launch(self) -> bool:
        return self.config.parallel.processes > 1 and not launched()

    def _launch(self) -> None:
        parallel = self.config.parallel
        backends.check_can_launch(self.config.device)
        supervise(
            functools.partial(Engine._train_here, self), parallel.processes, parallel.timeout_s
        )

    def _train_here(self) -> None:
        for _ in self._open_loop(hand_over=False):
            pass

    def _open_loop(self, hand_over: bool) -> Generator[State]:
        if self._live is not None and (earlier := self._live()) is not None:
            earlier.close()  # a steps() that was left half way still holds the run
        loop = self._loop(hand_over)
        self._live = weakref.ref(loop)
        return loop

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "state": State(), "_run": None, "_live": None}


def _read(source: ConfigSource, *overrides: str) -> Config:
    config = load_config(source, *overrides)
    beside = [] if isinstance(source, Mapping) else [Path(source).expanduser().absolute().parent]
    targets.make_importable(map(str, [Path.cwd(), *beside]))
    return config


def _named_engine(config: Config) -> type[Engine]:
    kind = targets.locate(config.engine, "engine") if config.engine else Engine
    if not (isinstance(kind, type) and issubclass(kind, Engine)):
        raise ConfigError(f"engine: {config.engine} is not a subclass of tpuloop.Engine")
    return kind
