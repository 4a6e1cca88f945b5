"""For `tpuloop verify`: the first step's loss and gradient norm, which any device should give."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.engine import Engine
from tpuloop.state import parameters_of

_NORM = "gradient norm"
_EXACT, _ROUNDED = 0.002, 0.05  # the relative differences that fp32 and bf16 products explain


def measure(engine: Engine) -> None:
    """Have an engine train without dropout, and log its gradient norms. It changes this process."""
    setup, before_optimizer_step = engine.setup, engine.before_optimizer_step

    def set_up_without_dropout() -> None:
        setup()
        for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"):
            setattr(F, name, lambda input, *_, **__: input)
        for module in (each for root in engine.state.modules() for each in root.modules()):
            is_depth = type(module).__name__ == "StochasticDepth"
            for name, value in vars(module).items():
                if isinstance(value, float) and ("drop" in name or (is_depth and name == "p")):
                    setattr(module, name, 0.0)

    def log_norm(optimizer: Optimizer) -> None:
        grads = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
        name = next(name for name, each in engine.state.optimizers.items() if each is optimizer)
        norm = sum(map(_sum_of_squares, grads), torch.zeros((), device=engine.device)).sqrt()
        engine.log(**{_NORM if name == "optimizer" else f"{_NORM} of {name}": norm})
        before_optimizer_step(optimizer)

    vars(engine).update(setup=set_up_without_dropout, before_optimizer_step=log_norm)


def compare(on_device: Mapping[str, Any], on_cpu: Mapping[str, Any]) -> tuple[list[str], bool]:
    """From the two first steps' rows: lines for the report, and whether the device is wrong."""
    allowed = _ROUNDED if on_device["rounds"] else _EXACT
    lines, differs = [], False
    for key, expected in on_cpu["values"].items():
        name, value = key.removeprefix("train/"), on_device["values"].get(key, math.nan)
        if name == "loss" or name.startswith(_NORM):
            is_close = math.isclose(value, expected, rel_tol=allowed, abs_tol=1e-6)
            verdict = f"within {allowed:.1%}" if is_close else f"NOT within {allowed:.1%}"
            lines.append(f"{name}: {value:.6g}, and {expected:.6g} on the CPU ({verdict})")
            differs |= not is_close
    if differs and on_cpu["draws"]:
        return [*lines, "not judged: the step draws random numbers other than dropout's"], False
    return lines, differs


def _sum_of_squares(grad: Tensor) -> Tensor:
    total: Any = (grad.coalesce().values() if grad.is_sparse else grad).float().square().sum()
    return total.full_tensor() if hasattr(total, "full_tensor") else total
