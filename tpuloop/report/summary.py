"""The words at the start and at the end of a launch."""

import signal
from collections.abc import Sequence
from typing import Any

from tpuloop.config.schema import Config
from tpuloop.data.composed import parts_of
from tpuloop.report.console import in_words
from tpuloop.report.restarts import Restart
from tpuloop.state import State

_ENDINGS = {
    None: "Stopped at step {}.",
    "length": "Finished at step {}.",
    "request": "Finished at step {}, as the engine asked.",
    "patience": "Finished early at step {}: eval.patience ran out.",
}


def opening(config: Config, state: State, layout: str, chips: int) -> str:
    total = sum(each.numel() for each in state.model.parameters())
    trained = sum(each.numel() for each in state.model.parameters() if each.requires_grad)
    text = f"Training on {layout}: {total:,} parameters"
    text += f", {trained:,} of them trained\n" if trained < total else "\n"

    size, accumulate = config.data.batch_size, config.train.accumulate
    text += f"{state.known_steps:,} steps" if state.known_steps else "Steps"
    text += f" of {size:,} samples"
    splits = {"micro-batches": accumulate, "devices": chips}
    if factors := [f"{count} {name}" for name, count in splits.items() if count > 1]:
        text += f" ({' x '.join(factors)} x {size // accumulate // chips})"
    if state.dataset_length is None:
        return f"{text}, from a stream, in its own order"
    return f"{text}, with {state.dataset_length:,} samples in an epoch"


def composition(dataset: Any) -> list[str]:
    return [f"  {part!r}" for part in parts_of(dataset)]


def ending(state: State, signal_number: int, checkpoint: str | None) -> str:
    progress = state.progress
    lines = [_ENDINGS[progress.finished].format(state.step)]
    if signal_number:
        lines = [f"Stopped by {signal.Signals(signal_number).name} at step {state.step}."]
    if signal_number or not progress.finished:
        lines[0] += " Run the same command to go on."
    if progress.metrics:
        shown = {k: v for k, v in progress.metrics.items() if not k.endswith("/examples")}
        lines.append(f"  Eval at step {progress.evaluated_step}: {in_words(shown)}")
    if progress.skipped:
        lines.append(f"  Skipped: {progress.skipped:,} of {state.step:,} steps")
    if best := progress.best:
        lines.append(f"  Best: {best.metric} {best.value:.4g} at step {best.step}")
    return "\n".join([*lines, f"  Checkpoint: {checkpoint}"])


def time_spent(state: State, restarts: Sequence[Restart]) -> str:
    """Nothing timed the steps that a kill threw away, so they count at the run's average pace."""
    seconds = state.seconds
    accounts = "training", "compiling", "data", "eval", "saving", "starting"
    parts = [f"{name} {_duration(seconds.get(name, 0))}" for name in accounts]
    if not restarts:
        return f"  Time: {', '.join(parts)}"
    redone = sum(each.redone for each in restarts)
    pace = (seconds.get("training", 0) + seconds.get("data", 0)) / max(state.step, 1)
    lost = f"steps redone {_duration(redone * pace)} ({redone} or more)"
    parts.append(lost if redone else "no logged step redone")
    return f"  Time over {len(restarts) + 1} launches: {', '.join(parts)}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
