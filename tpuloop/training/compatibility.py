"""What has changed since a checkpoint, and whether the run can go on from it."""

import contextlib
import fnmatch
import functools
import itertools
import math
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop import redact, schedule
from tpuloop.backends.base import Backend
from tpuloop.checkpoint.manifest import Manifest, jsonable
from tpuloop.checkpoint.read import Checkpoint
from tpuloop.checkpoint.snapshot import state_of
from tpuloop.config.schema import Config, keys, settings
from tpuloop.data import is_stream
from tpuloop.data.batches import EvalSource
from tpuloop.data.feed import Feed
from tpuloop.data.seeding import OwnGenerators
from tpuloop.errors import ConfigError, Error, some
from tpuloop.state import ATTRIBUTES, SKIP_NORMS, STREAM, Progress, State
from tpuloop.training import entries, policy
from tpuloop.values import fields_of

_ORIGINS = "run_dir", "init_from", "init_skip", "init_prefix", "resume_from", "resume_reset"
_UNREPORTED = *_ORIGINS, "device", "parallel.processes", "train.compile_cache"
_NO_EFFECT = "data.workers", "log.*", "checkpoint.*", "train.max_minutes", "*.timeout_s"
_OF_EVALS = "eval.*", "data.eval*"
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")  # optimizer arguments
_NOT_ARGUMENTS = ("_last_lr", "_step_count", "_is_initial", "_get_lr_called_within_step", "verbose")
_SAMPLES = 16  # of an eval set, by which it is known
_SCOPES = {False: "one for all ranks", True: "one for each rank"}


class Change(NamedTuple):
    key: str
    before: Any
    now: Any

    def __str__(self) -> str:
        before, now = ("unset" if each is None else each for each in (self.before, self.now))
        return f"{self.key} was {before!s:.200} and is now {now!s:.200}"


class Review(NamedTuple):
    changes: list[Change]
    affecting: list[Change]  # those of them that may change what training gives
    warnings: list[str]


def review(
    checkpoint: Checkpoint,
    config: Config,
    state: State,
    backend: Backend,
    training: bool,
    fresh: Collection[str],
) -> Review:
    """Refuse what a resume cannot follow, and list the other changes.

    To only look at the weights, not `training`, the data need not be the same. The entries named
    in `fresh` are not restored, so they may differ. data.train among them stands for the position.
    """
    saved, objects = checkpoint.manifest, state.entries()
    before = redact.withhold(saved.config)  # versions before 0.3 saved the secrets
    changes = list(differences("", before, jsonable(settings(config))))
    changes = [each for each in changes if redact.WITHHELD not in (each.before, each.now)]
    problems = _object_problems(checkpoint, config, state, changes, fresh)
    if training and STREAM not in fresh:
        problems = itertools.chain(_position_problems(saved, state, changes), problems)
    for problem in problems:
        if not training:
            raise ConfigError(f"{checkpoint.url} is not of the job in this config: {problem}")
        raise refusal(checkpoint, problem)

    changes = [c for c in changes if c.key not in _UNREPORTED and not _was_not_recorded(c)]
    for change in _argument_changes(checkpoint, state):
        if not any(f"{known.key}.".startswith(f"{change.key}.") for known in changes):
            changes.append(change)
    environment = entries.environment(state, backend)
    machine = list(differences("", saved.environment, environment, common=True))
    if saved.layout != backend.description:
        machine.insert(0, Change("the layout", saved.layout, backend.description))

    warnings = []
    if before != saved.config and training:
        warnings.append(
            f"{checkpoint.url} holds secrets in plain text: {some(redact.withheld_keys(before))}. "
            "So may the run's other old checkpoints, and its W&B records. New ones do not. Before "
            "you share the run folder, delete the old ones, or revoke the secrets."
        )
    for name in objects.keys() - {*saved.entries, *fresh, SKIP_NORMS}:
        warnings.append(f"the checkpoint has no {name!r}, so it starts afresh")
    for name in saved.entries.keys() - {*objects, SKIP_NORMS, ATTRIBUTES} if training else ():
        warnings.append(f"the checkpoint has {name!r}, which is no longer tracked, and is dropped")
    overwritten = _overwritten(checkpoint, state)
    # Tensors from setup() may differ merely because the weights of init_from are not loaded again.
    has_new_params = any(change.key.startswith("params.") for change in changes)
    from_setup = overwritten.pop(ATTRIBUTES, [])
    names = [name + path for name, paths in overwritten.items() for path in paths if changes]
    names += from_setup if has_new_params or not (config.init_from or machine) else []
    if names and training:
        warnings.append(
            f"{some(names)} is now built with another value, but the checkpoint's is restored "
            "over it, so that change has no effect. Set it in after_step, or keep it out of "
            "checkpoints: a buffer with persistent=False, or an attribute with state.ignore()."
        )
    evals_steer = bool(config.eval.patience) or schedule.watches_metric(state.scheduler)
    harmless = _NO_EFFECT if evals_steer else _NO_EFFECT + _OF_EVALS
    affecting = [c for c in changes if not any(fnmatch.fnmatchcase(c.key, p) for p in harmless)]
    return Review(machine + changes, machine + affecting, warnings)


def refusal(checkpoint: Checkpoint, problem: str) -> ConfigError:
    return ConfigError(
        f"cannot resume from {checkpoint.url}: {problem}. Undo that change, or start a new run "
        "from these weights: set another run_dir, and set init_from to this one. To keep the "
        "optimizer's state with other data or another scheduler, use resume_from and resume_reset."
    )


def changed_arguments(checkpoint: Checkpoint, state: State, name: str) -> Iterator[tuple[int, str]]:
    """The groups and keys at which an optimizer is now built differently."""
    before = checkpoint.about(name).get("built") or []
    for number, (old, new) in enumerate(zip(before, state.arguments[name], strict=False)):
        for key in new:
            if key in old and key != "initial_lr" and not _equal(old[key], new[key]):
                yield number, key


def _position_problems(saved: Manifest, state: State, changes: list[Change]) -> Iterator[str]:
    yield from (str(change) for change in changes if change.key in ("seed", "data.shuffle"))
    if saved.dataset_length != state.dataset_length:
        yield str(Change("the length of data.train", saved.dataset_length, state.dataset_length))
    for name in state.entries().keys() & saved.entries.keys():
        per_rank = saved.entries[name].per_rank
        if per_rank != (name in state.per_rank):
            then, today = _SCOPES[per_rank], _SCOPES[not per_rank]
            yield f"the state of {name} was {then} and is now {today}, so it cannot follow"


def _object_problems(
    checkpoint: Checkpoint,
    config: Config,
    state: State,
    changes: list[Change],
    fresh: Collection[str],
) -> Iterator[str]:
    saved, objects = checkpoint.manifest, state.entries()
    for name in ("model", "optimizer", "scheduler"):
        if name not in fresh and (name in objects) != (name in saved.entries):
            yield f"the {name} was {'added' if name in objects else 'removed'}"

    for name, obj in objects.items():
        if name not in saved.entries:
            continue
        before, now = checkpoint.about(name).get("type"), entries.type_name(obj)
        if isinstance(obj, Optimizer | LRScheduler) and before != now:
            yield str(Change(f"the type of {name}", before, now))
        if isinstance(obj, nn.Module):
            yield from _module_problems(checkpoint, state, name)
        if isinstance(obj, LRScheduler) and not isinstance(obj, schedule.WarmupDecay):
            for problem in _schedule_problems(checkpoint, config, state, name, changes):
                yield (
                    f"{problem}, but a torch scheduler keeps the arguments that it was saved with "
                    "(tpuloop.WarmupDecay follows changes)"
                )


def _module_problems(checkpoint: Checkpoint, state: State, name: str) -> Iterator[str]:
    saved = checkpoint.outline(checkpoint.manifest.entries[name].trees[0])
    frozen = checkpoint.about(name).get("frozen", {})
    if other := [key for key, checksum in frozen.items() if state.checksums.get(key) != checksum]:
        yield (
            f"the frozen weights, which checkpoint.frozen left out, now differ: {some(other)}. "
            "They must be built, and read from init_from, as in the first launch"
        )
    current = {k: v for k, v in state_of(state.entries()[name]).items() if k not in frozen}
    if missing := [key for key in current if key not in saved]:
        yield f"{name} now has {some(missing)}, which the checkpoint lacks"
    if extra := [key for key in saved if key not in current]:
        yield f"{name} no longer has {some(extra)}"
    ties: dict[int, str] = {}
    for key, tensor in current.items():
        if isinstance(tensor, nn.Parameter):
            before = checkpoint.manifest.tensors[saved[key].key].shape
            if before != list(tensor.shape):
                yield str(Change(f"the shape of {name}.{key}", before, list(tensor.shape)))
            first = ties.setdefault(id(tensor), key)
            if saved[first] != saved[key]:
                yield f"{name}.{key} is now tied to {first}, but they were trained apart"


def _schedule_problems(
    checkpoint: Checkpoint, config: Config, state: State, name: str, changes: list[Change]
) -> Iterator[str]:
    """Loading a torch scheduler brings its old arguments back, so new ones would be ignored."""
    scheduler = state.entries()[name]
    for change in _argument_changes(checkpoint, state):
        owner, _, key = change.key.partition(".")
        if state.optimizers.get(owner) is scheduler.optimizer and key not in _KERNEL_CHOICES:
            yield str(change)

    before, now = checkpoint.about(name).get("built"), state.arguments[name]
    in_object = [
        change
        for change in differences(name, before, now, common=True)
        if change.key.rpartition(".")[2] not in _NOT_ARGUMENTS
    ]
    in_config = [c for c in changes if c.key.startswith(f"{name}.") and "_target_" not in c.key]
    if in_object:
        yield str((in_config or in_object)[0])  # the config has the names that the user knows

    end = schedule.horizon(scheduler, checkpoint.manifest.progress.schedule_start)
    total = state.known_steps or 0
    if end and total > end.step and total > (checkpoint.manifest.total_steps or 0):
        key = "train.steps" if config.train.steps else "train.epochs"
        yield (
            f"{key} now reaches step {total}, past the {end.argument} of {name} at step {end.step}"
        )


def _argument_changes(checkpoint: Checkpoint, state: State) -> Iterator[Change]:
    """These show even when a subclass, and not the config, builds the optimizer."""
    for name in state.optimizers:
        if name in checkpoint.manifest.entries:
            before, now = checkpoint.about(name).get("built") or [], state.arguments[name]
            first_groups: dict[str, int] = {}
            for group, key in changed_arguments(checkpoint, state, name):
                first_groups.setdefault(key, group)
            for key, group in first_groups.items():
                yield Change(f"{name}.{key}", before[group][key], now[group][key])


def _overwritten(checkpoint: Checkpoint, state: State) -> dict[str, list[str]]:
    """By entry, the paths of the values that are now built differently."""
    found = {}
    for name, now in state.first_values.items():
        if name in checkpoint.manifest.entries and name not in state.per_rank:
            before = checkpoint.about(name).get("first values", {})
            found[name] = [path for path, value in now.items() if before.get(path, value) != value]
    return found


def _was_not_recorded(change: Change) -> bool:
    """Version 0.1 recorded NumPy numbers and the like by their type alone."""
    unknown = isinstance(change.before, str) and re.fullmatch(r"<\w+>", change.before)
    return bool(unknown) and change.now is not None and not str(change.now).startswith("<")


def differences(key: str, before: Any, now: Any, common: bool = False) -> Iterator[Change]:
    """With `common`, keys that only one side has do not count: libraries add and drop them."""
    if isinstance(before, dict) and isinstance(now, dict):
        for name in dict.fromkeys([*before, *now]):
            path = f"{key}.{name}".lstrip(".")
            if name in before and name in now:
                yield from differences(path, before[name], now[name], common)
            elif name in now and path in keys() and not now[name]:
                continue  # a setting that is newer than the checkpoint, and is left unset
            elif not common:
                yield Change(path, before.get(name), now.get(name))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for number, pair in enumerate(zip(before, now, strict=True)):
            yield from differences(f"{key}.{number}", *pair, common)
    elif not _equal(before, now):
        yield Change(key, before, now)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor | np.ndarray | np.generic):
        return _equal(first.tolist(), second)
    if isinstance(second, Tensor | np.ndarray | np.generic):
        return _equal(first, second.tolist())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return bool(first == second or (first != first and second != second))


class EvalSets:
    """Tells one eval set from another, so that a new one is not judged by the old one's best."""

    def __init__(self, feeds: Mapping[str | None, Feed], best: str | None) -> None:
        self._feeds, self._best = feeds, best

    def mark(self, progress: Progress) -> None:
        """Note that the scores are of these sets."""
        progress.eval_set = self._fingerprints.get(None, [])
        progress.eval_sets = {k: v for k, v in self._fingerprints.items() if k is not None}

    def follow(self, state: State) -> list[str]:
        """On a resume, forget the scores of any other set. Returns what to say about that."""
        progress = state.progress
        scored: dict[Any, list[float]] = progress.eval_sets or {None: progress.eval_set}
        if not self._feeds or not any(scored.values()):
            return []
        now = self._fingerprints
        new = [name for name in now if name not in scored or not _is_same(scored[name], now[name])]
        if not new:
            return []
        if not any(name is None or str(self._best).startswith(f"eval/{name}/") for name in new):
            progress.evaluated_step = None
            return [f"  New or changed eval sets: {some(new)}."]
        state.progress, state.metrics = policy.progress_after_new_eval_set(progress), {}
        schedule.forget_best(state.scheduler)
        return ["  The eval set has changed, so the best score and patience start afresh."]

    @functools.cached_property
    def _fingerprints(self) -> dict[str | None, list[float]]:
        """A few numbers that depend on the examples. Every rank must ask, and gets rank 0's."""
        group = next(iter(self._feeds.values())).options.group
        own = {k: _measure(k, feed) for k, feed in self._feeds.items() if group.rank == 0}
        return group.broadcast(own)


def _measure(name: str | None, feed: Feed) -> list[float]:
    """A stream is not read: its settings stand in for it."""
    data = feed.options.config.data
    collate = _number(repr(settings(data.eval_collate)))
    if is_stream(feed.dataset):
        node = data.eval if name is None else (data.eval or {}).get(name, data.eval)
        return [_number(repr(settings(node))), collate]
    numbers = [float(len(feed.dataset)), collate]
    with contextlib.suppress(Error):  # the eval itself reports a sample that cannot be read
        samples = _read(feed)
        if _is_same(samples, _read(feed)):  # or they are random, and would tell nothing
            numbers += samples
    return numbers


def _read(feed: Feed) -> list[float]:
    length = len(feed.dataset)
    source = EvalSource(
        feed.dataset, 1, feed.options.config.seed, list, feed.generators, OwnGenerators(None)
    )
    starts = range(0, length, length // _SAMPLES | 1)  # odd, to miss no half of a pattern
    with contextlib.closing(feed.fetch(source, starts, on_host=True)) as samples:
        return [_number(sample.unflatten()[0]) for sample in samples]


def _is_same(first: list[float], second: list[float]) -> bool:
    """To rounding, since another machine may decode or resize an image a little differently."""
    pairs = zip(first, second, strict=False)
    return all(math.isclose(*pair, rel_tol=1e-5, abs_tol=1e-5) for pair in pairs)


def _number(value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        value = torch.tensor(np.array(value, dtype=np.float64))
    if isinstance(value, Tensor) and not value.is_complex() and not value.is_sparse:
        values = value.detach().flatten().double().nan_to_num(0, 0, 0)
        weights = torch.linspace(1, 2, len(values), dtype=torch.float64)  # so that order counts
        return (values @ weights).item() / max(len(values), 1)
    if isinstance(value, int | float):
        return float(value) if math.isfinite(value) else 0.0
    if isinstance(value, str) and not os.path.isabs(value):  # data may move
        return zlib.crc32(value.encode(errors="replace")) % 1000 / 10
    items = list((fields_of(value) or {}).values())
    return sum(_number(item) * (1 + place / len(items)) for place, item in enumerate(items))
