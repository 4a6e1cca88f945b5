"""The training loop, and the Engine whose hooks it calls. training/launch.py builds its parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.config import targets
from tpuloop.config.loader import ConfigSource, load_job
from tpuloop.errors import ConfigError, Error
from tpuloop.process import warn
from tpuloop.schedule import step_scheduler
from tpuloop.state import State
from tpuloop.training import build, defaults, policy
from tpuloop.training.launch import Ending, Launch
from tpuloop.training.ranks import needs_processes, resolve_auto, run_on_ranks
from tpuloop.training.scalars import Loss

Module = TypeVar("Module", bound=nn.Module)

_TOO_EARLY = "{} depends on the training data, which is not built yet: use it in a later hook"


def loop(launch: Launch, yields: bool) -> Generator[State]:
    """Train until the run finishes or is stopped. With `yields`, the caller sees each step."""
    config, state, control = launch.config, launch.state, launch.control
    stop = False
    takes_step = state.step == 0  # a resume first does any eval that was due, and may have finished
    while True:
        batch = launch.next_batch() if takes_step else None  # on XLA, through MpDeviceLoader
        if batch:
            batch = launch.prepare(batch)
            with launch.step_scope(batch):
                launch.step_runner.run(batch.micro_batches)  # Engine.update, or its replayed graph
                step_scheduler(state.scheduler, state.scheduled_steps + 1)
                state.advance(batch.cursor)  # the step count and the data position, at once
                launch.after_step()  # the hook, and then the sync at which XLA runs the step
            if policy.log_is_due(config.log, state):
                launch.log_step()  # waits for the device, and raises if a loss was not finite
            if launch.eval_feeds and policy.is_due(config.eval, state):
                state.progress.eval_pending = True

        launch.check()  # raises if a save in the background has failed, or a later one would
        if state.progress.eval_pending:
            launch.run_eval()
        requests = launch.agree()  # on saving and stopping: one answer on all ranks
        state.progress.finished = policy.finish_reason(config.eval, state, requests)
        if state.finished:
            launch.log_step()  # the last step is logged and scored, however the run ends
            if launch.eval_feeds and state.progress.evaluated_step != state.step:
                launch.run_eval()
        stop = stop or requests.stop or state.finished
        if policy.should_save(config.checkpoint, state, requests, launch.checkpointer.is_saved):
            launch.save()  # every rank joins, and the files are written in the background
            stop = stop or control.interrupted()  # a signal during this save needs no second one

        takes_step = True
        if batch and yields:
            takes_step = False  # the next pass only acts on the caller's requests
            try:
                with launch.in_caller():
                    yield state
            except GeneratorExit:  # as by `break`
                if not launch.may_save_at_break():
                    raise
                control.request_stop()
        elif stop:
            return


def train_here(engine: Engine) -> Ending:
    """What each rank does in `fit`."""
    launch = engine._tpuloop
    with launch.training():
        list(loop(launch, yields=False))  # runs to the end, and yields nothing
    return launch.ending


class Engine:
    """Trains what a config describes, and goes on from its last checkpoint if there is one.

    `config` is a YAML file or a mapping, and each override is `dotted.key=value`. Hooks run on
    every rank. Creating an engine touches no device and no run folder.
    """

    eval_name: str | None = None  # of the set that an eval is scoring, if the sets have names

    def __new__(cls, config: Any = None, *overrides: Any, **_: Any) -> Engine:
        if cls is Engine and config is not None:  # the config may name a subclass
            name = load_job(config, *overrides).engine
            named = targets.locate(name, "engine") if name else Engine
            if not (isinstance(named, type) and issubclass(named, Engine)):
                raise ConfigError(f"engine: {name} is not a subclass of tpuloop.Engine")
            cls = named
        return super().__new__(cls)

    def __init__(self, config: ConfigSource, *overrides: str) -> None:
        self.config = resolve_auto(load_job(config, *overrides))
        self.state = State()
        named = (self.config.engine or "Engine").rpartition(".")[2]
        if all(kind.__name__ != named for kind in type(self).__mro__):
            warn(f"the config's engine is {self.config.engine}, but {type(self).__name__} runs it")

    @functools.cached_property
    def _tpuloop(self) -> Launch:
        """All of the loop's parts. Every other private name is free for a subclass."""
        return Launch(self)

    def __getstate__(self) -> dict[str, Any]:
        """What goes to the ranks of `parallel.processes`: the subclass's own attributes."""
        return {k: v for k, v in vars(self).items() if k != "_tpuloop"} | {"state": State()}

    # Running

    def fit(self) -> State:
        """Train to the end, or until a stop, and return the state once it is committed."""
        launch = self._tpuloop
        launch.end_earlier()
        launch.ending = run_on_ranks(self.config, functools.partial(train_here, self))
        if needs_processes(self.config):
            launch.load()
        return self.state

    def steps(self) -> Generator[State]:
        """Like `fit`, but yields the state after each step, and after that step's eval and save.

        So the caller may look and make requests, but should change state only in `after_step`.
        """
        if needs_processes(self.config):
            raise ConfigError(
                "steps() cannot yield from other processes: use fit(), or start this script with "
                "torchrun in place of parallel.processes"
            )
        return self._tpuloop.generator(loop)

    def predict(
        self, dataset: Any, fn: Callable[[Any], Any] | None = None, step: int | str | None = None
    ) -> dict[str, Any]:
        """`fn(batch)`, by default `metrics`, for every example: what `summarize` would get.

        With `step`, it loads that checkpoint. Otherwise it uses the current weights, or the latest
        checkpoint's if nothing is built yet. Every rank must call it.
        """
        return self._tpuloop.predict(dataset, fn, step)

    def evaluate(self, step: int | str = "latest") -> dict[str, Any]:
        """Load a checkpoint into `self.state`, and score it. Nothing is written to run_dir.

        `step` is "latest", "best", a number, or "init" for the weights before any training.
        """
        return self._tpuloop.score_checkpoint(step)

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
        """Make extra state as attributes, which are saved. A launch calls it before restoring."""

    # Hooks that train

    def prepare(self, batch: Any) -> Any:
        """From a training micro-batch to what `loss` gets. Plain Python, with no gradients."""
        return batch

    def loss(self, batch: Any) -> Loss:
        """A scalar mean, or {"loss": mean, "weight": its count of tokens, other scalars}."""
        if not self._tpuloop.is_built:  # outside a run, as in a unit test
            return defaults.loss(self.state.model, batch)
        return defaults.loss(self.state.model, batch, self._tpuloop.stepper.record_label_mask)

    def update(self, batches: Sequence[Any]) -> None:
        """One whole step, from its micro-batches."""
        for batch in batches:
            self.backward(self.loss(batch))
        self.optimizer_step(self.state.optimizer)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Sees the step's true gradients: reduced, averaged and unscaled, but not yet clipped."""

    def after_step(self) -> None:
        """Called after the scheduler's step, and never compiled. `state.step` counts this step."""

    def metrics(self, batch: Any) -> Mapping[str, Any]:
        """For an eval batch: {name: a value or a row for each example}."""
        if (current := self._tpuloop.evaluator.batch) is None:
            raise Error("the default metrics() works only inside an eval or predict()")
        return defaults.metrics(self.state.model, batch, current.real, current.padded)

    def summarize(self, values: dict[str, Any]) -> Mapping[str, Any]:
        """From all of `metrics`' values, on the CPU, unpadded and in order, to numbers or texts."""
        return defaults.means(values)

    def save_extras(self, folder: Path) -> None:
        """Write files that every checkpoint carries. Called on rank 0, once a launch."""

    # For hooks to call

    def backward(self, loss: Loss) -> None:
        """Add a micro-batch's gradients. The first call after an optimizer step starts afresh."""
        self._tpuloop.stepper.backward(loss)

    def optimizer_step(self, optimizer: Optimizer) -> None:
        """Reduce this optimizer's gradients over micro-batches and ranks, clip them, and step."""
        self._tpuloop.stepper.optimizer_step(optimizer)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """All ranks' rows of this batch, with gradients. Every rank must call it."""
        if tensor.dim() == 0:
            raise Error(
                "all_gather() joins rows, and a single number has none: give it tensor[None]"
            )
        scored = self._tpuloop.evaluator.batch
        only_padding = scored is not None and not scored.examples
        return self._tpuloop.backend.layout.all_gather(tensor, 0 if only_padding else len(tensor))

    def place(self, module: Module) -> Module:
        """Move another module as the model is moved: tied, sharded, and equal on all ranks."""
        build.place(module, self.state, self._tpuloop.backend)
        return module

    def sync(self) -> None:
        """Have XLA run what it has traced, so that reading a value does not compute it twice."""
        self._tpuloop.backend.sync(self.state.tensors)

    def log(self, **values: Any) -> None:
        """Log scalars, averaged over micro-batches, if this step is logged. Only during a step."""
        self._tpuloop.stepper.log(values)

    def request_save(self) -> None:
        """Have all ranks save at the end of this step. Safe to call from any one rank."""
        self._tpuloop.control.request_save()

    def request_stop(self, finished: bool = False) -> None:
        """Have all ranks save and stop. A `finished` run trains nothing when launched again."""
        self._tpuloop.control.request_stop(finished)

    @property
    def device(self) -> torch.device:
        return self._tpuloop.backend.device.torch_device

    @property
    def rank(self) -> int:
        return self._tpuloop.backend.group.rank

    @property
    def world_size(self) -> int:
        """The number of processes. Under SPMD, one process drives all of a host's chips."""
        return self._tpuloop.backend.group.size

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
