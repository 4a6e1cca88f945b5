"""The loop's decisions, as pure functions."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from tpuloop.config.schema import Checkpoint, Config, Eval, Interval, Log
from tpuloop.distributed.control import Requests
from tpuloop.errors import ConfigError, did_you_mean, on_all_ranks
from tpuloop.state import ENDLESS, Best, Finish, Progress, State


def total_steps(config: Config, length: int | None, step: int, samples: int) -> int:
    """The step at which the run ends. The steps so far may have had another batch size."""
    if config.train.steps is not None:
        return config.train.steps
    if length is None:
        return ENDLESS
    wanted = Fraction(str(config.train.epochs)) * length
    return step + max(0, math.ceil((wanted - samples) / config.data.batch_size))


def is_due(every: Interval, state: State) -> bool:
    """Whether the latest step ends an interval."""
    if every.every_epochs:
        return state.epoch // every.every_epochs > state.epoch_before // every.every_epochs
    return every.every_steps is not None and state.step % every.every_steps == 0


def log_is_due(config: Log, state: State) -> bool:
    return state.step % config.every_steps == 0 or state.step == state.total_steps


def finish_reason(config: Eval, state: State, requests: Requests) -> Finish | None:
    """Why the run is over for good, if it is."""
    progress = state.progress
    if progress.finished is not None:
        return progress.finished
    if not progress.eval_pending and _out_of_patience(config, progress):
        return "patience"
    if not progress.eval_pending and state.step >= state.total_steps:
        return "length"
    return "request" if requests.finish else None


def should_save(
    config: Checkpoint, state: State, requests: Requests, is_saved: Callable[[], bool]
) -> bool:
    """`is_saved` says whether the newest checkpoint holds this state already."""
    best, milestones = state.progress.best, config.keep_every_steps
    ends = requests.stop or state.progress.finished is not None
    is_best = best is not None and best.step == state.step
    is_milestone = milestones is not None and state.step % milestones == 0
    wanted = ends or is_best or is_milestone or is_due(config, state)
    return requests.save or (wanted and not is_saved())


def progress_after_eval(
    config: Eval, before: Progress, step: int, metrics: Mapping[str, Any]
) -> Progress:
    """The progress once an eval has given `metrics`. Only a periodic eval moves patience."""
    texts = {name: value for name, value in metrics.items() if isinstance(value, str)}
    lists = {name: value for name, value in metrics.items() if isinstance(value, list)}
    numbers = {name: value for name, value in metrics.items() if name not in texts | lists}
    values = {"metrics": numbers, "texts": texts, "lists": lists}
    progress = before.model_copy(update=values | {"evaluated_step": step, "eval_pending": False})
    if config.best is None:
        return progress
    if config.best not in metrics:
        problem = f"eval.best is {config.best}, but the eval gives {', '.join(metrics)}."
        raise on_all_ranks(ConfigError(problem + did_you_mean(config.best, metrics)))
    try:
        value = float(metrics[config.best])
    except (ValueError, TypeError):
        kind = "list" if config.best in lists else "text"
        problem = f"eval.best is {config.best}, which is a {kind}, not a number"
        raise on_all_ranks(ConfigError(problem)) from None
    result = Best(metric=config.best, mode=config.mode or "min", value=value, step=step)
    if _beats(result, progress.best):
        progress.best = result
    if before.eval_pending and _beats(result, progress.periodic_best):
        progress.periodic_best, progress.evals_since_best = result, 0
    elif before.eval_pending:
        progress.evals_since_best += 1
    return progress


def progress_after_resume(
    config: Eval, saved: Progress, unfinished: bool, lengthened: bool
) -> Progress:
    """A checkpoint's progress, under today's settings."""
    progress = saved.model_copy(deep=True)
    judged = progress.best or progress.periodic_best
    if judged and (judged.metric, judged.mode) != (config.best, config.mode or "min"):
        progress.best = progress.periodic_best = None
        progress.evals_since_best = 0
    goes_on = {
        None: True,
        "length": unfinished,
        "request": lengthened,
        "patience": not _out_of_patience(config, progress),
    }
    if goes_on[progress.finished]:
        progress.finished = None
    return progress


def progress_after_new_eval_set(before: Progress) -> Progress:
    """Nothing has been scored on it yet, and patience that ran out on the old one is back."""
    finished = None if before.finished == "patience" else before.finished
    kept = "eval_pending", "unlogged", "skipped", "recent_skips", "unscored", "schedule_start"
    return Progress(finished=finished, **{name: getattr(before, name) for name in kept})


def _out_of_patience(config: Eval, progress: Progress) -> bool:
    return config.patience is not None and progress.evals_since_best >= config.patience


def _beats(result: Best, best: Best | None) -> bool:
    if best is None:
        return not math.isnan(result.value)
    return result.value < best.value if result.mode == "min" else result.value > best.value
