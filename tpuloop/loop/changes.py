"""What has changed since a checkpoint, and whether the run can go on from it."""

import fnmatch
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop import schedule
from tpuloop.checkpoint.manifest import jsonable
from tpuloop.checkpoint.reading import Checkpoint
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config import keys, settings
from tpuloop.errors import ConfigError, some
from tpuloop.loop import capture
from tpuloop.loop.run import Run
from tpuloop.loop.saving import environment

_NO_NEWS = (
    "run_dir",
    "init_from",
    "init_skip",
    "init_prefix",
    "resume_from",
    "device",
    "parallel.processes",
    "train.compile_cache",
)
_EXACT = ("data.workers", "log.*", "eval.*", "checkpoint.*", "train.max_minutes", "*.timeout_s")
_SAME_SAMPLES = ("parallel.shard", "train.accumulate", "train.compile", "data.batch_size")
_HOW_NOT_WHAT = ("foreach", "fused", "capturable", "differentiable")  # optimizer arguments
_NOT_ARGUMENTS = ("_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step", "verbose")


class Change(NamedTuple):
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.key} was {_show(self.before)} and is now {_show(self.now)}"


def review(run: Run, checkpoint: Checkpoint) -> list[str]:
    """Refuse what a resume cannot follow. Returns lines that tell the user about the rest."""
    saved = checkpoint.manifest
    changes = list(differences("", saved.config, jsonable(settings(run.config))))
    for problem in _problems(run, checkpoint, changes):
        raise refusal(checkpoint, problem)

    changes = [change for change in changes if change.key not in _NO_NEWS]
    changes += [c for c in _argument_changes(run, checkpoint) if not _among(c.key, changes)]
    machine = list(differences("", saved.environment, environment(), common=True))
    if saved.layout != run.backend.layout:
        machine.insert(0, Change("the layout", saved.layout, run.backend.layout))

    inexact = [change.key for change in changes if not _keeps_results(change.key, run)]
    if any(key not in _SAME_SAMPLES for key in inexact):
        promise = "All state is restored, and these changes take effect from here on."
    elif inexact or machine:
        promise = "All state is restored, and the same samples follow in the same order."
    else:
        promise = "Results will be bit-identical to a run that never stopped."
    return [*(f"Changed: {change}" for change in machine + changes), promise]


def refusal(checkpoint: Checkpoint, problem: str) -> ConfigError:
    return ConfigError(
        f"cannot resume from {checkpoint.url}: {problem}. Undo that change, or start a new run "
        "from these weights: set another run_dir, and set init_from to this one."
    )


def changed_arguments(run: Run, checkpoint: Checkpoint, name: str) -> Iterator[tuple[int, str]]:
    """The groups and keys at which an optimizer is now built differently."""
    before = about(checkpoint, name).get("built") or []
    for number, (old, new) in enumerate(zip(before, run.built[name], strict=False)):
        for key in new:
            if key in old and key != "initial_lr" and not _equal(old[key], new[key]):
                yield number, key


def _problems(run: Run, checkpoint: Checkpoint, changes: list[Change]) -> Iterator[str]:
    saved, objects = checkpoint.manifest, run.state._objects()
    yield from (str(change) for change in changes if change.key in ("seed", "data.shuffle"))
    if saved.dataset_length != run.length:
        yield str(Change("the length of data.train", saved.dataset_length, run.length))
    for name in ("optimizer", "scheduler"):
        if (name in objects) != (name in saved.entries):
            yield f"the {name} was {'added' if name in objects else 'removed'}"

    for name, obj in objects.items():
        entry = saved.entries.get(name)
        if entry is None:
            continue
        if entry.per_rank != (name in run.state._per_rank):
            then, today = ("one for all ranks", "one for each rank")[:: -1 if entry.per_rank else 1]
            yield f"the state of {name} was {then} and is now {today}, so it cannot follow"
        before, now = about(checkpoint, name).get("type"), capture.type_name(obj)
        if isinstance(obj, Optimizer | LRScheduler) and before != now:
            yield str(Change(f"the type of {name}", before, now))
        if isinstance(obj, nn.Module):
            yield from _frozen_problems(name, run, checkpoint)
            yield from _shape_problems(name, obj, checkpoint.outline(entry.trees[0]), checkpoint)
        if schedule.is_torch_scheduler(obj):
            yield from _schedule_problems(name, obj, run, checkpoint, changes)


def _frozen_problems(name: str, run: Run, checkpoint: Checkpoint) -> Iterator[str]:
    now = run.frozen.checksums if run.frozen else {}
    before = about(checkpoint, name).get("frozen", {})
    if other := [key for key, checksum in before.items() if now.get(key) != checksum]:
        yield f"the frozen weights, which checkpoint.frozen left out, now differ: {some(other)}"


def _shape_problems(name: str, module: nn.Module, saved: Any, of: Checkpoint) -> Iterator[str]:
    frozen = about(of, name).get("frozen", {})
    current = {key: value for key, value in state_of(module).items() if key not in frozen}
    if missing := [key for key in current if key not in saved]:
        yield f"{name} now has {some(missing)}, which the checkpoint lacks"
    if extra := [key for key in saved if key not in current]:
        yield f"{name} no longer has {some(extra)}"
    ties: dict[int, str] = {}
    for key, tensor in current.items():
        if isinstance(tensor, nn.Parameter):
            before = of.manifest.tensors[saved[key].key].shape
            if before != list(tensor.shape):
                yield str(Change(f"the shape of {name}.{key}", before, list(tensor.shape)))
            first = ties.setdefault(id(tensor), key)
            if saved[first] != saved[key]:
                yield f"{name}.{key} is now tied to {first}, but they were trained apart"


def _schedule_problems(
    name: str, scheduler: Any, run: Run, checkpoint: Checkpoint, changes: list[Change]
) -> Iterator[str]:
    """Loading a torch scheduler brings its old arguments back, so new ones would be ignored."""
    why = "but a torch scheduler keeps the arguments that it was saved with"
    why += " (tpuloop.WarmupDecay follows changes)"
    driven = [key for key, obj in run.state._objects().items() if obj is scheduler.optimizer]
    for change in _argument_changes(run, checkpoint):
        owner, _, key = change.key.partition(".")
        if owner in driven and key not in _HOW_NOT_WHAT:
            yield f"{change}, {why}"

    written = [c for c in changes if c.key.startswith(f"{name}.") and "_target_" not in c.key]
    before, now = about(checkpoint, name).get("built"), run.built[name]
    built = [
        change
        for change in differences(name, before, now, common=True)
        if change.key.rpartition(".")[2] not in _NOT_ARGUMENTS
    ]
    if built:
        yield f"{(written or built)[0]}, {why}"

    end, total = schedule.horizon(scheduler), run.known_steps or 0
    if end and total > end[1] and total > (checkpoint.manifest.total_steps or 0):
        key = "train.steps" if run.config.train.steps else "train.epochs"
        yield f"{key} now reaches step {total}, past the {end[0]} of {name} at step {end[1]}, {why}"


def _argument_changes(run: Run, checkpoint: Checkpoint) -> Iterator[Change]:
    """These show even when a subclass, and not the config, builds the optimizer."""
    for name, obj in run.state._objects().items():
        if isinstance(obj, Optimizer) and name in checkpoint.manifest.entries:
            before = about(checkpoint, name).get("built") or []
            firsts = {key: n for n, key in reversed([*changed_arguments(run, checkpoint, name)])}
            for key, group in firsts.items():
                yield Change(f"{name}.{key}", before[group][key], run.built[name][group][key])


def _keeps_results(key: str, run: Run) -> bool:
    steers = run.config.eval.patience or schedule.watches_metric(run.state.scheduler)
    if key.startswith("eval.") and steers:
        return key == "eval.batch_size"
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in _EXACT)


def differences(key: str, before: Any, now: Any, common: bool = False) -> Iterator[Change]:
    """With `common`, keys that only one side has do not count: libraries add and drop them."""
    if isinstance(before, dict) and isinstance(now, dict):
        for name in dict.fromkeys([*before, *now]):
            path = f"{key}.{name}".lstrip(".")
            if name in before and name in now:
                yield from differences(path, before[name], now[name], common)
            elif not common and (name in before or not _is_later_setting(path, now[name])):
                yield Change(path, before.get(name), now.get(name))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for number, pair in enumerate(zip(before, now, strict=True)):
            yield from differences(f"{key}.{number}", *pair, common)
    elif not _equal(before, now):
        yield Change(key, before, now)


def _is_later_setting(key: str, value: Any) -> bool:
    """Whether an older checkpoint lacks `key` only because it is new, and it is left unset."""
    return key in set(keys()) and not value


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor | np.ndarray | np.generic):
        return _equal(first.tolist(), second)
    if isinstance(second, Tensor | np.ndarray | np.generic):
        return _equal(first, second.tolist())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return bool(first == second or (first != first and second != second))


def about(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    return checkpoint.value(checkpoint.manifest.entries[name].about) or {}


def _among(key: str, changes: list[Change]) -> bool:
    return any(f"{change.key}.".startswith(f"{key}.") for change in changes)


def _show(value: Any) -> str:
    return "unset" if value is None else f"{value!s:.200}"
