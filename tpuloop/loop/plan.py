"""The loop's decisions, as pure functions."""

import math
from fractions import Fraction

from tpuloop.checkpoint.manifest import Best, Progress
from tpuloop.config import Config, Eval, Interval
from tpuloop.errors import ConfigError, did_you_mean

ENDLESS = 2**53  # the length of a run that a stream's last epoch will end


def total_steps(config: Config, length: int | None, step: int, samples: int) -> int:
    """The step at which the run ends. Steps so far may have had another batch size."""
    if config.train.steps is not None:
        return config.train.steps
    if length is None:
        return ENDLESS
    wanted = Fraction(str(config.train.epochs)) * length
    return step + max(0, math.ceil((wanted - samples) / config.data.batch_size))


def is_due(every: Interval, step: int, epoch_before: int, epoch: int) -> bool:
    """Whether the step that has just been taken ends an interval."""
    if every.every_epochs:
        return epoch // every.every_epochs > epoch_before // every.every_epochs
    return every.every_steps is not None and step % every.every_steps == 0


def check_batch_size(size: int, accumulate: int, chips: int) -> None:
    unit = accumulate * chips
    if size % unit:
        nearest = [str(n * unit) for n in (size // unit, size // unit + 1) if n]
        raise ConfigError(
            f"data.batch_size {size} does not divide into {accumulate} micro-batches "
            f"(train.accumulate) on each of {chips} devices. Use {' or '.join(nearest)}."
        )


def judge(progress: Progress, config: Eval, step: int, periodic: bool) -> None:
    """Record whether the eval in `progress.metrics` is the best so far."""
    if config.best is None:
        return
    if config.best not in progress.metrics:
        raise ConfigError(
            f"eval.best is {config.best}, but the eval gives {', '.join(progress.metrics)}."
            + did_you_mean(config.best, progress.metrics)
        )
    value = progress.metrics[config.best]
    result = Best(metric=config.best, mode=config.mode or "min", value=value, step=step)
    if _beats(result, progress.best):
        progress.best = result
    if periodic and _beats(result, progress.periodic_best):
        progress.periodic_best, progress.evals_since_best = result, 0
    elif periodic:
        progress.evals_since_best += 1


def out_of_patience(progress: Progress, config: Eval) -> bool:
    return config.patience is not None and progress.evals_since_best >= config.patience


def carry_over(saved: Progress, config: Eval, unfinished: bool, lengthened: bool) -> Progress:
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
        "patience": not out_of_patience(progress, config),
    }
    if goes_on[progress.finished]:
        progress.finished = None
    return progress


def _beats(result: Best, best: Best | None) -> bool:
    if best is None or math.isnan(result.value):
        return not math.isnan(result.value)
    return result.value < best.value if result.mode == "min" else result.value > best.value
