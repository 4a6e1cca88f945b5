"""Call an engine's build hooks in order, each with its own seed, and check what they return."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from tpuloop import schedule, targets
from tpuloop.checkpoint.manifest import About
from tpuloop.checkpoint.reading import Checkpoint
from tpuloop.config import Config
from tpuloop.data.padding import PadCollate
from tpuloop.data.seeding import Purpose
from tpuloop.data.streams import is_stream
from tpuloop.errors import ConfigError
from tpuloop.loop import capture, changes, feeding, initializing, plan
from tpuloop.loop.frozen import Frozen
from tpuloop.loop.gradients import Gradients, parameters_of
from tpuloop.loop.run import Run

if TYPE_CHECKING:
    from tpuloop.engine import Engine


def build(engine: Engine, run: Run, saved: Checkpoint | None) -> None:
    """`saved` is the checkpoint that will be restored, unless it proves damaged."""
    position = saved.manifest if saved else About(step=0)
    state, config = run.state, run.config
    state._building = True
    run.gradients = Gradients(run.backend, config.train, one_loss=not engine._overrides("update"))
    _build_data(engine, run)
    if run.length is None:
        feeding.track_stream(run, saved.manifest if saved else None)
    run.total_steps = plan.total_steps(config, run.length, position.step, position.samples)

    run.seed(Purpose.BUILD_MODEL)
    state.model = _expect("model", engine.build_model(), nn.Module)
    _fill_model(run, saved)
    engine.place(state.model).train()
    run.seed(Purpose.BUILD_OPTIMIZER)
    state.optimizer = _expect("optimizer", engine.build_optimizer(state.model), Optimizer)
    run.built["optimizer"] = capture.arguments(state.optimizer)  # before a scheduler changes them
    run.seed(Purpose.BUILD_SCHEDULER)
    state.scheduler = engine.build_scheduler(state.optimizer)
    _check_scheduler(state.scheduler, run)
    if run.gradients.scaler:
        state.track("scaler", run.gradients.scaler)

    run.seed(Purpose.SETUP)
    engine.setup()
    run.find_tensors()
    run.cut_after_user_code()
    state._building = False
    if run.frozen:
        run.frozen.note_versions(state.model)
    objects = state._objects()
    run.built = {name: capture.arguments(obj) for name, obj in objects.items()} | run.built
    optimizers = {name: obj for name, obj in objects.items() if isinstance(obj, Optimizer)}
    for name, optimizer in optimizers.items():
        _check_optimizer(name, optimizer, run)
    own = [objects[name] for name in state._per_rank]
    shared = [module for module in run.modules() if not any(module is obj for obj in own)]
    run.gradients.manage(shared, list(optimizers.values()))


def _fill_model(run: Run, saved: Checkpoint | None) -> None:
    """A checkpoint without its frozen weights needs them from where they first came."""
    config, model = run.config, run.state.model
    partial = saved is not None and bool(changes.about(saved, "model").get("frozen"))
    if config.init_from and (saved is None or partial):
        initializing.initialize(model, config, run.console.say)
    if partial or not config.checkpoint.frozen:
        run.frozen = Frozen(model)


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


def _build_data(engine: Engine, run: Run) -> None:
    config = run.config
    run.seed(Purpose.BUILD_TRAIN_DATA)
    run.train_data = check_dataset("data.train", engine.build_dataset("train"))
    run.length = run.state._epoch_size = None if is_stream(run.train_data) else len(run.train_data)
    run.seed(Purpose.BUILD_EVAL_DATA)
    run.eval_data = engine.build_dataset("eval")
    if run.eval_data is not None:
        check_dataset("data.eval", run.eval_data)
    elif config.eval.best:
        raise ConfigError(f"eval.best is {config.eval.best}, but there is no data.eval")
    elif config.eval.every_steps or config.eval.every_epochs:
        run.console.warn("an eval interval is set, but there is no data.eval, so no eval will run")

    run.seed(Purpose.BUILD_COLLATE)
    collate = targets.build(config.data.collate, "data.collate")
    run.collate = None if collate is None else targets.locate(collate, "data.collate")
    if isinstance(run.collate, PadCollate) and run.backend.replicas < run.ranks.size:
        run.collate = run.collate.longest_only()
        run.console.say(f"A pod's hosts need one shape, so all pad to {run.collate.lengths[0]}.")


def check_dataset(key: str, dataset: Any) -> Any:
    if is_stream(dataset):
        return dataset
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigError(f"{key} should be a dataset or a stream, not {type(dataset).__name__}")
    if len(dataset) == 0:
        raise ConfigError(f"{key} is empty: {type(dataset).__name__} has no samples")
    return dataset


def _expect(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ConfigError(f"{key} should be a torch {kind.__name__}, not {type(value).__name__}")
    return value


def _check_optimizer(name: str, optimizer: Optimizer, run: Run) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(f"{name}: {type(optimizer).__name__} needs a closure, and gets none here")
    saved = set(capture.parameter_names(run))
    plain = [o for o in run.state._tracked.values() if not isinstance(o, nn.Module | Optimizer)]
    may_hold_more = any(not hasattr(obj, "optimizer") for obj in plain)
    for parameter in parameters_of(optimizer):
        misplaced = parameter.device.type != run.backend.device.type
        if misplaced or (id(parameter) not in saved and not may_hold_more):
            raise ConfigError(
                f"{name} trains a parameter of the shape {list(parameter.shape)} that is in "
                "neither the model nor a placed and tracked module, so it would be unused or "
                "unsaved. Build optimizers from build_optimizer's model, or after place()."
            )


def _check_scheduler(scheduler: Any, run: Run) -> None:
    if scheduler is None:
        return
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise ConfigError(f"scheduler should be a torch scheduler, not {type(scheduler).__name__}")
    config = run.config.eval
    if schedule.watches_metric(scheduler):
        if not config.best or not (config.every_steps or config.every_epochs):
            raise ConfigError(
                "ReduceLROnPlateau needs eval.best, the metric to watch, "
                "and eval.every_steps or eval.every_epochs"
            )
        if scheduler.mode != (config.mode or "min"):
            raise ConfigError(f"scheduler.mode is {scheduler.mode}, which is not eval.mode")


def check_schedule_length(run: Run) -> None:
    end = schedule.horizon(run.state.scheduler)
    if end and end[1] < (run.known_steps or 0):
        problem = (
            f"the scheduler's {end[0]} ends at step {end[1]}, but the run has {run.total_steps}"
        )
        if schedule.ends_with_an_error(run.state.scheduler):
            raise ConfigError(problem)
        run.console.warn(f"{problem}. It is stepped at every optimizer step, not at every epoch.")
