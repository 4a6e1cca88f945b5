"""The words at the start and at the end of a launch."""

import signal
from typing import Any

from torch import nn

from tpuloop.report.console import in_words


def parameters(model: nn.Module) -> str:
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return f"{total:,} parameters" + (f", {trained:,} of them trained" if trained < total else "")


def batches(size: int, accumulate: int, chips: int, length: int | None, steps: int) -> str:
    text = f"{steps:,} steps of {size:,} samples"
    if accumulate * chips > 1:
        factors = [f"{accumulate} micro-batches"] * (accumulate > 1) + [f"{chips} devices"] * (
            chips > 1
        )
        text += f" ({' x '.join(factors)} x {size // accumulate // chips})"
    return text + (f", with {length:,} samples in an epoch" if length else "")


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
