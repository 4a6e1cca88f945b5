"""Call an engine's build hooks, each with its own seed, and check what they return."""

import inspect
import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tpuloop import hf, schedule
from tpuloop.backends import Backend
from tpuloop.backends.layout import Place
from tpuloop.checkpoint.lease import is_our_file
from tpuloop.checkpoint.manifest import Header
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.snapshot import arguments_of
from tpuloop.config import targets
from tpuloop.config.schema import Config, Eval
from tpuloop.data.composed import packs_of
from tpuloop.data.feed import Feed, FeedOptions
from tpuloop.data.indexed import IndexedFeed
from tpuloop.data.padding import PadCollate
from tpuloop.data.seeding import Purpose, seeded_entropy
from tpuloop.data.source import Collate
from tpuloop.data.stream import StreamFeed, is_stream
from tpuloop.data.worker_count import WorkerCount
from tpuloop.distributed.watchdog import Watchdog
from tpuloop.errors import ConfigError, some
from tpuloop.report.console import Console
from tpuloop.state import State, parameters_of
from tpuloop.training import entries, policy
from tpuloop.training.blocks import recompute_blocks
from tpuloop.training.model_start import ModelStart
from tpuloop.training.modes import Modes

Saved = Checkpoint | None
Extras = dict[str, bytes]
EvalFeeds = dict[str | None, Feed]  # a single set has the name None


class Builder:
    """Fills a new State. `saved` is the checkpoint that will be restored into it, if any."""

    def __init__(
        self, config: Config, state: State, backend: Backend, console: Console, saved: Saved
    ) -> None:
        self._config, self._state, self._backend = config, state, backend
        self._console, self._saved = console, saved
        self._position = saved.manifest if saved else Header(step=0)
        if saved and saved.manifest.rules < 2:
            state.rules, backend.layout.large_layer = saved.manifest.rules, math.inf

    @seeded_entropy()
    def feeds(self, build: Callable[[str], Any], watchdog: Watchdog) -> tuple[Feed, EvalFeeds]:
        """The training data and the eval data."""
        config, state, backend, warn = self._config, self._state, self._backend, self._console.warn
        state.total_steps = config.train.steps or 0  # with train.epochs, the data will tell
        backend.seed(Purpose.BUILD_TRAIN_DATA)
        train_data = build("train")
        state.dataset_length = _length("data.train", train_data)
        set_length(config, state, self._position)
        backend.seed(Purpose.BUILD_EVAL_DATA)
        eval_data = _eval_sets(build("eval"), config.eval.best)
        if self._saved is None:  # a resume reads no old sample
            for dataset in (train_data, *eval_data.values()):
                for pack in packs_of(dataset):
                    pack.check_lengths()
        if not eval_data and (config.eval.every_steps or config.eval.every_epochs):
            warn("an eval interval is set, but there is no data.eval, so no eval will run")

        traits, chips = backend.device.traits, backend.layout.chips
        eval_size = config.eval.batch_size or config.data.batch_size // config.train.accumulate
        collate = self._collate("data.collate", config.data.collate)
        eval_collate = collate if config.data.eval_collate is None else None
        if config.data.eval_collate not in (None, "default"):
            eval_collate = self._collate("data.eval_collate", config.data.eval_collate)
        options = FeedOptions(
            config,
            collate,
            eval_collate,
            workers=WorkerCount(config.data.workers, traits.default_workers),
            pin_memory=traits.pin_memory,
            may_fork=traits.may_fork,
            eval_batch_size=math.ceil(eval_size / chips) * chips,
            group=backend.group,
            watchdog=watchdog,
            warn=self._console.warn_once,
        )
        feed = open_feed("data.train", train_data, options)
        eval_feeds = {
            name: open_feed(f"data.eval.{name}" if name else "data.eval", each, options.for_eval())
            for name, each in eval_data.items()
        }
        per_rank = {}
        if self._saved and self._saved.manifest.layout == backend.description:
            per_rank = {name: each.per_rank for name, each in self._saved.manifest.entries.items()}
        feed.track(state, per_rank, warn)
        return feed, eval_feeds

    def model(self, build: Callable[[], Any], place: Place, has_setup: bool) -> None:
        state = self._state
        self._backend.seed(Purpose.BUILD_MODEL)
        state.model = _expect("model", build(), nn.Module)
        self.modes = Modes(state, self._console.say)
        state.first_values["model"] = entries.first_values(state.model, self._backend)
        recompute_blocks(state.model, self._config.train.recompute, self._backend.device.type)
        start = ModelStart(self._config, state, self._backend, self._console.say, self._saved)
        start.load_and_place(place, has_setup)
        state.model.train()

    def adapt_batches(self, feed: Feed, eval_feeds: EvalFeeds, own_metrics: bool) -> None:
        """For the default loss: make rows of `datasets` into a Transformers model's arguments."""
        model, options = self._state.model, feed.options
        feed.options = options._replace(
            adapted=hf.feeding(model, options.collate, keep_unused=False),
            eval_adapted=hf.feeding(model, options.eval_collate, keep_unused=own_metrics),
        )
        for each in eval_feeds.values():
            each.options = feed.options.for_eval()

    def check_packing(self, feeds: list[Feed]) -> None:
        model = self._state.model
        if any(packs_of(feed.dataset) for feed in feeds) and hf.lets_documents_meet(model):
            self._console.warn(
                f"{type(model).__name__} does not keep documents apart by their position_ids, so "
                "those in a row of tpuloop.Pack attend to each other. To avoid that, pad them."
            )

    def optimizer(
        self, build: Callable[[nn.Module], Any], build_scheduler: Callable[[Optimizer], Any]
    ) -> None:
        state = self._state
        self._backend.seed(Purpose.BUILD_OPTIMIZER)
        state.optimizer = _expect("optimizer", build(state.model), Optimizer)
        state.arguments["optimizer"] = arguments_of(state.optimizer)  # a scheduler changes them
        state.refresh()
        self.modes.keep()
        self._backend.seed(Purpose.BUILD_SCHEDULER)
        state.scheduler = build_scheduler(state.optimizer)
        _check_scheduler(state.scheduler, self._config.eval)

    def finish(self) -> None:
        """After `setup`: note how everything was built, and check it."""
        state, group = self._state, self._backend.group
        self.modes.keep()  # setup() may have frozen a part, or given one an optimizer
        for name, obj in state.entries().items():
            state.arguments.setdefault(name, arguments_of(obj))
            if name not in state.first_values:
                state.first_values[name] = entries.first_values(obj, self._backend)
        for name, optimizer in state.optimizers.items():
            _check_optimizer(name, optimizer, state, self._backend.device.type)
            names = entries.parameter_names(optimizer, state)
            _warn_of_16_bits(optimizer, names, self._console)
            state.groups[name] = entries.in_groups(names, optimizer.param_groups)
        set_length(self._config, state, self._position)  # now for the schedulers too
        group.check_equal("the length of data.train", state.dataset_length)
        group.check_equal("what is tracked", sorted(state.entries()))

    def _collate(self, key: str, node: Any) -> Collate | None:
        self._backend.seed(Purpose.BUILD_COLLATE)
        built = targets.build(node, key)
        collate = None if built is None else targets.locate(built, key)
        on_pod = self._backend.layout.replicas < self._backend.group.size
        if isinstance(collate, PadCollate) and on_pod:
            collate = collate.longest_only()
            self._console.say(f"A pod's hosts need one shape, so all pad to {collate.lengths[0]}.")
        return collate


def open_feed(key: str, dataset: Any, options: FeedOptions) -> Feed:
    kind = StreamFeed if _length(key, dataset) is None else IndexedFeed
    return kind(dataset, options, key)


def set_length(config: Config, state: State, position: Header) -> None:
    """Work out the run's length, going on from `position`, and tell the schedulers."""
    length = state.dataset_length
    state.total_steps = policy.total_steps(config, length, position.step, position.samples)
    steps = state.known_steps and state.known_steps - position.progress.schedule_start
    for obj in state.entries().values():
        schedule.follow_length(obj, steps)


def check_schedule_length(state: State, console: Console) -> None:
    end = schedule.horizon(state.scheduler, state.progress.schedule_start)
    if end and end.step < (state.known_steps or 0):
        ending = f"the scheduler's {end.argument} ends at step {end.step}"
        problem = f"{ending}, but the run has {state.total_steps}"
        if schedule.ends_with_an_error(state.scheduler):
            raise ConfigError(problem)
        console.warn(f"{problem}. It is stepped at every optimizer step, not at every epoch.")


def collect_extras(write: Callable[[Path], None], model: nn.Module, config: Config) -> Extras:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        hf.write_configs(model, config.init_from, Path(folder))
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


def _length(key: str, dataset: Any) -> int | None:
    """None for a stream."""
    if is_stream(dataset):
        return None
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigError(f"{key} should be a dataset or a stream, not {type(dataset).__name__}")
    if len(dataset) == 0:
        raise ConfigError(f"{key} is empty: {type(dataset).__name__} has no samples")
    return len(dataset)


def _expect(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ConfigError(f"{key} should be a torch {kind.__name__}, not {type(value).__name__}")
    return value


def _check_optimizer(name: str, optimizer: Optimizer, state: State, device_type: str) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(f"{name}: {type(optimizer).__name__} needs a closure, and gets none here")
    others = [obj for obj in state.tracked.values() if not isinstance(obj, nn.Module | Optimizer)]
    may_be_held = any(not hasattr(obj, "optimizer") for obj in others)  # schedulers hold none
    known_as = entries.parameter_names(optimizer, state)
    for parameter, known in zip(parameters_of(optimizer), known_as, strict=True):
        if parameter.device.type != device_type or not (known or may_be_held):
            raise ConfigError(
                f"{name} trains a parameter of the shape {list(parameter.shape)} that is in "
                "neither the model nor a placed and tracked module, so it would be unused or "
                "unsaved. Build optimizers from build_optimizer's model, or after place()."
            )


def _warn_of_16_bits(optimizer: Optimizer, names: list[Any], console: Console) -> None:
    """Other libraries' optimizers may keep an fp32 copy, or round at random."""
    if not type(optimizer).__module__.startswith(("torch.", "transformers.")):
        return
    pairs = zip(names, parameters_of(optimizer), strict=True)
    narrow = {n: p.dtype for n, p in pairs if p.requires_grad and p.element_size() == 2}
    if narrow:
        console.warn(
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
