"""Call an engine's build hooks, each with its own seed, and check what they return."""

import inspect
import math
import re
import tempfile
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from tpuloop import schedule
from tpuloop.backends.base import Backend
from tpuloop.checkpoint.manifest import Header
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.run_folder import is_our_file
from tpuloop.checkpoint.snapshot import arguments_of
from tpuloop.config import targets
from tpuloop.config.schema import Config, Eval
from tpuloop.data import chats_of, is_chats, length_of, packs_of
from tpuloop.data.batches import Collate
from tpuloop.data.feed import Feed, FeedOptions
from tpuloop.data.padding import PadCollate
from tpuloop.data.seeding import Purpose, seeded_entropy
from tpuloop.data.workers import WorkerCount
from tpuloop.distributed.watchdog import Watchdog
from tpuloop.errors import ConfigError, some
from tpuloop.process import say, warn_once
from tpuloop.state import STREAM, State, is_overridden, parameters_of
from tpuloop.training import entries, policy
from tpuloop.training.first_weights import FirstWeights
from tpuloop.training.structure import Modes


class Builder:
    """Fills the engine's new State. `saved` is the checkpoint that will be restored into it."""

    def __init__(
        self, engine: Any, config: Config, backend: Backend, saved: Checkpoint | None
    ) -> None:
        self._engine, self._config, self._backend, self._saved = engine, config, backend, saved
        self._state: State = engine.state
        self._position = saved.manifest if saved else Header(step=0)
        self._weights = FirstWeights(engine, config, backend, saved)
        if saved and saved.manifest.rules < 2:
            self._state.rules, backend.layout.large_layer = saved.manifest.rules, math.inf

    @seeded_entropy()
    def feeds(self, watchdog: Watchdog) -> tuple[Feed, dict[str | None, Feed]]:
        """The training data, and the eval sets by name."""
        config, state, backend = self._config, self._state, self._backend
        state.total_steps = config.train.steps or 0  # with train.epochs, the data will tell
        backend.seed(Purpose.BUILD_TRAIN_DATA)
        train_data = self._engine.build_dataset("train")
        state.dataset_length = length_of("data.train", train_data)
        set_length(config, state, self._position)
        backend.seed(Purpose.BUILD_EVAL_DATA)
        eval_data = _eval_sets(self._engine.build_dataset("eval"), config.eval.best)
        if self._saved is None:  # a resume reads no old sample
            for dataset in (train_data, *eval_data.values()):
                for pack in packs_of(dataset):
                    pack.check_lengths()
        if not eval_data and (config.eval.every_steps or config.eval.every_epochs):
            warn_once("an eval interval is set, but there is no data.eval, so no eval will run")

        collate = self._collate("data.collate", config.data.collate)
        eval_collate = collate if config.data.eval_collate is None else None
        if config.data.eval_collate not in (None, "default"):
            eval_collate = self._collate("data.eval_collate", config.data.eval_collate)
        device, chips = backend.device, backend.layout.chips
        eval_size = config.eval.batch_size or config.data.batch_size // config.train.accumulate
        options = FeedOptions(
            self._engine,
            config,
            backend.group,
            watchdog,
            backend.to_device,
            WorkerCount(config.data.workers, usual=0 if device.type == "cpu" else 2),
            pin_memory=device.type == "cuda",
            may_fork=device.may_fork,
            eval_collate=eval_collate,
            eval_batch_size=math.ceil(eval_size / chips) * chips,
        )
        feed = open_feed("data.train", train_data, collate, options)
        saved = self._saved.manifest if self._saved else None
        stream = (
            saved.entries.get(STREAM) if saved and saved.layout == backend.description else None
        )
        feed.track(stream.per_rank if stream else None)
        return feed, {
            name: open_feed(
                f"data.eval.{name}" if name else "data.eval", each, eval_collate, options
            )
            for name, each in eval_data.items()
        }

    def _collate(self, key: str, node: Any) -> Collate | None:
        self._backend.seed(Purpose.BUILD_COLLATE)
        built = targets.build(node, key)
        collate = None if built is None else targets.locate(built, key)
        if isinstance(collate, PadCollate) and self._backend.is_pod:
            collate = collate.longest_only()
            say(f"A pod's hosts need one shape, so all pad to {collate.lengths[0]}.")
        return collate

    def model(self, feeds: list[Feed]) -> Modes:
        state, backend = self._state, self._backend
        backend.seed(Purpose.BUILD_MODEL)
        try:
            model = state.model = _expect("model", self._engine.build_model(), nn.Module)
        except (RuntimeError, ConfigError) as error:
            from tpuloop.hf import NEEDS_BASE, failed_without_base

            if failed_without_base(error):
                raise ConfigError(f"model: {NEEDS_BASE}") from error
            raise
        self._modes = Modes(state)
        state.first_values["model"] = entries.first_values(model, backend)
        if setting := self._config.train.recompute:
            _recompute_blocks(model, setting, backend.device.type)
        self._weights.load_and_place(model)
        if not self._config.checkpoint.frozen and _hf_support(model):
            from tpuloop.hf.configs import adapters_own

            state.always_saved = adapters_own(model)
        model.train()
        for feed in feeds:
            adapt_to_model(feed, self._engine)
        return self._modes

    def optimizer(self) -> None:
        state, engine = self._state, self._engine
        self._backend.seed(Purpose.BUILD_OPTIMIZER)
        state.optimizer = _expect("optimizer", engine.build_optimizer(state.model), Optimizer)
        state.arguments["optimizer"] = arguments_of(state.optimizer)  # a scheduler changes them
        state.refresh()
        self._modes.keep()
        self._backend.seed(Purpose.BUILD_SCHEDULER)
        state.scheduler = engine.build_scheduler(state.optimizer)
        _check_scheduler(state.scheduler, self._config.eval)

    def setup(self) -> None:
        self._backend.seed(Purpose.SETUP)
        with self._modes.recording(), self._weights.watching_setup():
            self._engine.setup()

    def finish(self) -> None:
        """After `setup`: note how everything was built, and check it."""
        state, backend = self._state, self._backend
        backend.sync(state.tensors)
        self._modes.keep()  # setup() may have frozen a part, or given one an optimizer
        for name, obj in state.entries().items():
            state.arguments.setdefault(name, arguments_of(obj))
            if name not in state.first_values:
                state.first_values[name] = entries.first_values(obj, backend)
        for name, optimizer in state.optimizers.items():
            names = entries.parameter_names(optimizer, state)
            _check_optimizer(name, names, state, backend.device.type)
            state.groups[name] = entries.in_groups(names, optimizer.param_groups)
        set_length(self._config, state, self._position)  # now for the schedulers too
        backend.group.check_equal("the length of data.train", state.dataset_length)
        backend.group.check_equal("what is tracked", sorted(state.entries()))


def make_optimizer_state(state: State, backend: Backend) -> None:
    """For a device that compiles, so that a new run's first step is the graph of its later ones."""
    if backend.device.traces:
        from tpuloop.backends.optimizers import make_first_state

        for optimizer in state.optimizers.values():
            make_first_state(optimizer, backend.layout.zeros_like)
        backend.sync()


def place(module: nn.Module, state: State, backend: Backend) -> None:
    if hf := _hf_support(module):
        hf.prepare(module, backend.device.type)
    backend.layout.place(module)
    backend.sync()
    state.placed.append(module)


def open_feed(name: str, dataset: Any, collate: Collate | None, options: FeedOptions) -> Feed:
    if length_of(name, dataset) is None:
        from tpuloop.data.stream import StreamFeed

        return StreamFeed(name, dataset, collate, options)
    feed = Feed(name, dataset, collate, options)
    if is_chats(dataset):
        dataset.check_feed(feed)
    return feed


def adapt_to_model(feed: Feed, engine: Any) -> None:
    """For the default loss: make rows of `datasets` into a Transformers model's arguments."""
    hf = _hf_support(engine.state.model)
    if hf and not is_overridden(engine, "loss", "update"):
        keep_unused = feed.name != "data.train" and is_overridden(engine, "metrics")
        feed.adapted = hf.adapt_collate(engine.state.model, feed.collate, keep_unused)


def _hf_support(model: nn.Module) -> Any:
    """The module that adapts Transformers and PEFT, if the model has a part from either."""
    classes = {base.__name__ for each in model.modules() for base in type(each).__mro__}
    if classes.isdisjoint(["PreTrainedModel", "PeftModel"]):
        return None
    from tpuloop.hf import training

    return training


def _recompute_blocks(model: nn.Module, setting: bool | list[str], device_type: str) -> None:
    from tpuloop.backends.recompute import find_blocks, recompute_calls

    hf = _hf_support(model)
    if hf:
        hf.check_can_recompute(model)
    if setting is True and hf and hf.recompute_layers(model, device_type):
        return
    for block in find_blocks(model, setting):
        recompute_calls(block)
    if hf:
        hf.turn_off_cache(model)


def set_length(config: Config, state: State, position: Header) -> None:
    """Work out the run's length, going on from `position`, and tell the schedulers."""
    length = state.dataset_length
    state.total_steps = policy.total_steps(config, length, position.step, position.samples)
    steps = state.known_steps and state.known_steps - position.progress.schedule_start
    for obj in state.entries().values():
        schedule.follow_length(obj, steps)


def check_schedule_length(state: State) -> None:
    end = schedule.horizon(state.scheduler, state.progress.schedule_start)
    if end and end.step < (state.known_steps or 0):
        ending = f"the scheduler's {end.argument} ends at step {end.step}"
        problem = f"{ending}, but the run has {state.total_steps}"
        schedulers = schedule.schedulers_in(state.scheduler)
        if any(isinstance(each, OneCycleLR) for each in schedulers):  # which would raise
            raise ConfigError(problem)
        warn_once(f"{problem}. It is stepped at every optimizer step, not at every epoch.")


def collect_extras(engine: Any, dataset: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        for chats in chats_of(dataset)[:1]:
            chats.save_extras(Path(folder))
        engine.save_extras(Path(folder))
        if _hf_support(engine.state.model):
            from tpuloop.hf.configs import write_configs

            write_configs(engine.state.model, engine.config.init_from, Path(folder))
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        extras = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    for name in extras:
        if is_our_file(name):
            raise ConfigError(f"save_extras wrote {name}, a name that checkpoints use themselves")
    return extras


def required(node: dict[str, Any] | None, key: str, *args: Any) -> Any:
    """Build a part from the config, for an engine that does not build it itself."""
    if node is None:
        raise ConfigError(f"{key} is required, unless an Engine subclass builds it")
    return targets.build({**node, "_partial_": False}, key, *args)


def scheduler_from_config(config: Config, optimizer: Optimizer) -> Any:
    if config.scheduler is None:
        return None
    node = _eagerly(config.scheduler)
    offered: dict[str, Any] = {"optimizer": optimizer}  # also to those inside a SequentialLR
    if targets.locate(node["_target_"], "scheduler._target_") is schedule.ReduceLROnPlateau:
        offered["mode"] = config.eval.mode or "min"
    return targets.build(node, "scheduler", offered=offered)


def _eagerly(node: dict[str, Any]) -> dict[str, Any]:
    """Hydra's configs leave schedulers partial, to wait for the optimizer. Here it is at hand."""
    inner = node.get("schedulers")
    if isinstance(inner, list) and all(isinstance(each, dict) for each in inner):
        node = {**node, "schedulers": [_eagerly(each) for each in inner]}
    return {**node, "_partial_": False}


def _eval_sets(built: Any, best: str | None) -> dict[str | None, Any]:
    are_named = isinstance(built, dict) and all(isinstance(name, str) for name in built)
    given = built if are_named and built else {None: built}
    sets = {name: dataset for name, dataset in given.items() if dataset is not None}
    if bad := [name for name in sets if name is not None and (not name.strip() or "/" in name)]:
        raise ConfigError(
            f"data.eval: the name {bad[0]!r} goes into eval/NAME/loss, so it cannot be empty or "
            "have a slash"
        )
    if best and not sets:
        raise ConfigError(f"eval.best is {best}, but there is no data.eval")
    if best and None not in sets and not any(best.startswith(f"eval/{name}/") for name in sets):
        choices = some(f"eval/{name}/{best.rpartition('/')[2]}" for name in sets)
        raise ConfigError(f"eval.best is {best}, which names no eval set. Choose from {choices}.")
    return sets


def _expect(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ConfigError(f"{key} should be a torch {kind.__name__}, not {type(value).__name__}")
    return value


def _check_optimizer(name: str, names: list[Any], state: State, device_type: str) -> None:
    """`names` are those of its parameters."""
    optimizer = state.optimizers[name]
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(f"{name}: {type(optimizer).__name__} needs a closure, and gets none here")
    others = [obj for obj in state.tracked.values() if not isinstance(obj, nn.Module | Optimizer)]
    may_be_held = any(not hasattr(obj, "optimizer") for obj in others)  # schedulers hold none
    pairs = list(zip(names, parameters_of(optimizer), strict=True))
    for known, parameter in pairs:
        if parameter.device.type != device_type or not (known or may_be_held):
            raise ConfigError(
                f"{name} trains a parameter of the shape {list(parameter.shape)} that is in "
                "neither the model nor a placed and tracked module, so it would be unused or "
                "unsaved. Build optimizers from build_optimizer's model, or after place()."
            )
    narrow = {n: p.dtype for n, p in pairs if p.requires_grad and p.element_size() == 2}
    # Other libraries' optimizers may keep an fp32 copy, or round at random.
    if narrow and type(optimizer).__module__.startswith(("torch.", "transformers.")):
        warn_once(
            f"{some(narrow, 2)}: trained as {next(iter(narrow.values()))}, in which most updates "
            "round to nothing. Build trained weights in fp32 (give from_pretrained the argument "
            "dtype: float32), and set train.precision: bf16 for the speed."
        )


def _check_scheduler(scheduler: Any, config: Eval) -> None:
    if scheduler is None:
        return
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise ConfigError(f"scheduler should be a torch scheduler, not {type(scheduler).__name__}")
    needs = schedule.required_arguments(scheduler)
    counts = len(needs) == 1 and not re.search("metric|loss|score|val", needs[0])
    wraps_plateau = schedule.watches_metric(getattr(scheduler, "lr_scheduler", None))  # timm's
    if not schedule.watches_metric(scheduler) and ((needs and not counts) or wraps_plateau):
        raise ConfigError(
            f"scheduler: {type(scheduler).__name__}.step needs more than the step count, which is "
            "all that it gets here. To follow a metric, use torch's ReduceLROnPlateau."
        )
    if schedule.watches_metric(scheduler):
        if not config.best or not (config.every_steps or config.every_epochs):
            raise ConfigError(
                "ReduceLROnPlateau needs eval.best, the metric to watch, "
                "and eval.every_steps or eval.every_epochs"
            )
        if scheduler.mode != (config.mode or "min"):
            raise ConfigError(f"scheduler.mode is {scheduler.mode}, which is not eval.mode")
