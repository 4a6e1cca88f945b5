"""Adam, AdamW and SGD with their numbers as a graph input, so that one graph serves every step.

torch's own steps bake the rate and the bias corrections in as Python numbers. These use the same
optimizer object and the same state, so checkpoints move freely between the two.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_FLAGS = ("maximize", "amsgrad", "nesterov", "decoupled_weight_decay", "weight_decay", "momentum")
_ONE = torch.ones((), device="cpu")


def unsupported(optimizers: Iterable[Optimizer]) -> str | None:
    for optimizer in optimizers:
        kind = type(optimizer)
        if kind not in (Adam, AdamW, SGD):
            return f"it uses {kind.__name__}, and only Adam, AdamW and SGD can be replayed"
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return "its optimizer has hooks"
        if _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
            return "there is a hook on all optimizers"
        if not _is_torchs(optimizer.step):
            return "its optimizer's step() has been wrapped or replaced"
        for group in optimizer.param_groups:
            if any(group.get(name) for name in ("capturable", "fused", "differentiable")):
                return "its optimizer is capturable, fused or differentiable"
            if any(parameter.is_complex() for parameter in group["params"]):
                return "it has complex parameters"
            if any(parameter.is_cpu for parameter in group["params"]):
                return "it trains a parameter that is on the host"
    return None


def _is_torchs(function: Any) -> bool:
    """torch wraps `step` itself, for its profiler and its schedulers."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return module.startswith("torch.") and (inner is None or _is_torchs(inner))


class OptimizerStep:
    """One coming step of an optimizer: its `numbers`, and a `key` for all else that shapes it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.numbers: list[float] = []
        self.tensors: list[Tensor] = []  # the state that is on the device
        # Each parameter, with its group and its state as they are now:
        self._members: list[tuple[Tensor, dict[str, Any], dict[str, Any]]] = []
        self._rows: list[int] = []  # where each parameter's numbers start
        is_sgd = type(optimizer) is SGD
        shape: list[object] = []
        for group in map(dict, optimizer.param_groups):
            shape += [bool(group.get(flag)) for flag in _FLAGS]
            rows: dict[float, int] = {}  # parameters that have taken as many steps share numbers
            for parameter in group["params"]:
                state = dict(optimizer.state.get(parameter, ()))
                counter = state.get("step")
                count = 0 if counter is None else counter.item()
                if count not in rows:
                    rows[count] = len(self.numbers)
                    self.numbers += _sgd_numbers(group) if is_sgd else _adam_numbers(group, count)
                self._members.append((parameter, group, state))
                self._rows.append(rows[count])
                self.tensors += [t for t in state.values() if t is not counter and t is not None]
        self.key = (*shape, *self._rows, len(self.tensors))

    @torch.no_grad()
    def apply(self, numbers: Tensor) -> tuple[int, ...]:
        """Trace the step. Returns which parameters took part, for `advance`."""
        update = _sgd if type(self.optimizer) is SGD else _adam
        scalars = numbers.unbind()
        stepped = []
        for number, (parameter, group, state) in enumerate(self._members):
            if parameter.grad is not None:
                grad = -parameter.grad if group["maximize"] else parameter.grad
                update(parameter, grad, state, group, scalars[self._rows[number] :])
                stepped.append(number)
        return tuple(stepped)

    def keep_new_state(self) -> None:
        """Hand the optimizer the state that `apply` has made for a parameter's first step."""
        for parameter, _, state in self._members:
            if state:
                self.optimizer.state[parameter].update(state)

    def advance(self, stepped: tuple[int, ...]) -> None:
        """The host's part of the step, which a replay needs too."""
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers check it
        if type(self.optimizer) is not SGD and stepped:
            counters = [self._members[number][2]["step"] for number in stepped]
            torch._foreach_add_(counters, [_ONE] * len(counters))


def _adam_numbers(group: dict[str, Any], steps_taken: float) -> list[float]:
    step = steps_taken + 1
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    decay = 1 - lr * decay if group["decoupled_weight_decay"] else decay
    size, correction = -lr / (1 - beta1**step), (1 - beta2**step) ** 0.5
    return [decay, 1 - beta1, beta2, 1 - beta2, correction, group["eps"], size]


def _adam(parameter: Tensor, grad: Tensor, state: Any, group: Any, numbers: Any) -> None:
    decay, rest1, beta2, rest2, correction, eps, size, *_ = numbers
    if not state:
        state["step"] = torch.tensor(0.0)
        state["exp_avg"] = torch.zeros_like(parameter)
        state["exp_avg_sq"] = torch.zeros_like(parameter)
        if group["amsgrad"]:
            state["max_exp_avg_sq"] = torch.zeros_like(parameter)
    if group["weight_decay"] and group["decoupled_weight_decay"]:
        parameter.mul_(decay)
    elif group["weight_decay"]:
        grad = grad + decay * parameter
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    mean.add_(rest1 * (grad - mean))
    square.mul_(beta2).add_(rest2 * grad * grad)
    if group["amsgrad"]:
        square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
    parameter.add_(size * mean / (square.sqrt() / correction + eps))


def _sgd_numbers(group: dict[str, Any]) -> list[float]:
    values = -group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"]
    return [float(value) for value in values]


def _sgd(parameter: Tensor, grad: Tensor, state: Any, group: Any, numbers: Any) -> None:
    size, decay, momentum, share, *_ = numbers
    if group["weight_decay"]:
        grad = grad + decay * parameter
    if group["momentum"]:
        if state.get("momentum_buffer") is None:
            velocity = state["momentum_buffer"] = torch.zeros_like(parameter).add_(grad)
        else:
            velocity = state["momentum_buffer"].mul_(momentum).add_(share * grad)
        grad = grad + momentum * velocity if group["nesterov"] else velocity
    parameter.add_(size * grad)
