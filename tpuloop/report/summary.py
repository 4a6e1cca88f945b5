"""The words at the start and at the end of a launch."""

import signal
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from tpuloop.report.console import in_words


def parameters(model: nn.Module) -> str:
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return f"{total:,} parameters" + (f", {trained:,} of them trained" if trained < total else "")


def batches(size: int, accumulate: int, chips: int, length: int | None, steps: int | None) -> str:
    text = (f"{steps:,} steps" if steps else "Steps") + f" of {size:,} samples"
    if accumulate * chips > 1:
        factors = [f"{accumulate} micro-batches"] * (accumulate > 1) + [f"{chips} devices"] * (
            chips > 1
        )
        text += f" ({' x '.join(factors)} x {size // accumulate // chips})"
    return text + (
        f", with {length:,} samples in an epoch" if length else ", from a stream, in its own order"
    )


def ending(step: int, progress: Any, signal_number: int, checkpoint: str | None) -> str:
    if signal_number:
        lines = [f"Stopped by {signal.Signals(signal_number).name} at step {step}."]
    else:
        lines = [
            {
                None: f"Stopped at step {step}.",
                "length": f"Finished at step {step}.",
                "request": f"Finished at step {step}, as the engine asked.",
                "patience": f"Finished early at step {step}: eval.patience ran out.",
            }[progress.finished]
        ]
    if signal_number or not progress.finished:
        lines[0] += " Run the same command to go on."
    if progress.metrics:
        shown = {k: v for k, v in progress.metrics.items() if k != "eval/examples"}
        lines.append(f"  Eval at step {progress.evaluated_step}: {in_words(shown)}")
    if best := progress.best:
        lines.append(f"  Best: {best.metric} {best.value:.4g} at step {best.step}")
    return "\n".join([*lines, f"  Checkpoint: {checkpoint}"])


def time_spent(
    seconds: Mapping[str, float], step: int, restarts: Sequence[Mapping[str, int]]
) -> str:
    """Work that a kill threw away left no clock behind, so it is put at the run's average pace."""
    accounts = "training", "compiling", "data", "eval", "saving", "starting"
    parts = [f"{name} {_duration(seconds.get(name, 0))}" for name in accounts]
    if not restarts:
        return f"  Time: {', '.join(parts)}"
    redone = sum(each["redone"] for each in restarts)
    pace = (seconds.get("training", 0) + seconds.get("data", 0)) / max(step, 1)
    parts.append(
        f"steps redone {_duration(redone * pace)} ({redone} or more)"
        if redone
        else "no logged step redone"
    )
    return f"  Time over {len(restarts) + 1} launches: {', '.join(parts)}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
