"""Adam, AdamW and SGD with their numbers as a graph input, so that one graph serves every step.

torch's own steps bake the rate and the bias corrections in as Python numbers. These use the same
optimizer object and the same state, so checkpoints move freely between the two.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_FLAGS = ("maximize", "amsgrad", "nesterov", "decoupled_weight_decay", "weight_decay", "momentum")
_ONE = torch.ones((), device="cpu")


def unsupported(optimizers: Iterable[Optimizer], loop_hooks: Collection[Any] = ()) -> str | None:
    """`loop_hooks` are hooks on all optimizers that need not run."""
    for optimizer in optimizers:
        kind = type(optimizer)
        if kind not in (Adam, AdamW, SGD):
            return f"it uses {kind.__name__}, and only Adam, AdamW and SGD can be put in a graph"
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return "its optimizer has hooks"
        hooks = [*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()]
        if any(hook not in loop_hooks for hook in hooks):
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


class Operand(NamedTuple):
    """One parameter's part in a step. None of its Python values changes as the rate does."""

    parameter: Tensor
    grad: Tensor
    state: dict[str, Any]  # without the count of steps, if that is on the host
    flags: dict[str, bool]
    row: int  # where its numbers start


class OptimizerStep:
    """One coming step of an optimizer: its `numbers`, and a `key` for all else that shapes it.

    If the device `selects` whether the step counts, it holds Adam's count of steps too. Without
    `frozen_too`, parameters that need no gradient are left out, so that they cost almost nothing.
    """

    def __init__(
        self, optimizer: Optimizer, selects: bool = False, frozen_too: bool = True
    ) -> None:
        self.optimizer, self._selects = optimizer, selects
        self.numbers: list[float] = []
        self.tensors: list[Tensor] = []  # the state that is on the device
        # Each parameter, with its group's flags and its state as they are now:
        self._members: list[tuple[Tensor, dict[str, Any], dict[str, Any]]] = []
        self._rows: list[int] = []  # where each parameter's numbers start
        is_sgd = type(optimizer) is SGD
        known, shape = optimizer.state, list[object]()
        for group in optimizer.param_groups:
            flags = {flag: bool(group.get(flag)) for flag in _FLAGS} | {"sgd": is_sgd}
            shape += flags.values()
            rows: dict[float, int] = {}  # parameters that have taken as many steps share numbers
            for parameter in group["params"]:
                if not (frozen_too or parameter.requires_grad):
                    continue
                state = dict(known.get(parameter, ()))
                counter = None if selects else state.get("step")
                count = 0 if counter is None else counter.item()
                if count not in rows:
                    rows[count] = len(self.numbers)
                    taken = None if selects else count
                    self.numbers += _sgd_numbers(group) if is_sgd else _adam_numbers(group, taken)
                self._members.append((parameter, flags, state))
                self._rows.append(rows[count])
                self.tensors += [t for t in state.values() if t is not counter and t is not None]
        self.key = (*shape, *self._rows, len(self.tensors))

    def as_tensor(self) -> Tensor:
        """The numbers, on the host."""
        dtype = np.float64 if torch.get_default_dtype() is torch.float64 else np.float32
        return torch.from_numpy(np.array(self.numbers, dtype))  # quicker than torch.tensor

    @torch.no_grad()
    def apply(self, numbers: Tensor, goes_ahead: Tensor | None = None) -> dict[int, Operand]:
        """Trace the step. Returns the operands, whose numbers `advance` takes."""
        operands = self.operands()
        update_all(list(operands.values()), numbers, goes_ahead)
        return operands

    def operands(self) -> dict[int, Operand]:
        """For each parameter that has a gradient, by its number."""
        is_sgd, operands = type(self.optimizer) is SGD, {}
        for number, (parameter, flags, state) in enumerate(self._members):
            if parameter.grad is not None:
                if not (state or is_sgd):
                    state |= _first_adam_state(parameter, flags, self._selects)
                moments = {k: v for k, v in state.items() if k != "step" or self._selects}
                row = self._rows[number]
                operands[number] = Operand(parameter, parameter.grad, moments, flags, row)
        return operands

    def keep_new_state(self, operands: Mapping[int, Operand]) -> None:
        """Hand the optimizer the state that was made for a parameter's first step."""
        for number, operand in operands.items():
            if state := self._members[number][2] | operand.state:
                self.optimizer.state[operand.parameter].update(state)

    def advance(self, stepped: tuple[int, ...]) -> None:
        """The host's part of the step, which a replay needs too."""
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers check it
        if type(self.optimizer) is not SGD and stepped and not self._selects:
            counters = [self._members[number][2]["step"] for number in stepped]
            torch._foreach_add_(counters, [_ONE] * len(counters))


def make_first_state(optimizer: Optimizer, zeros_like: Callable[[Tensor], Tensor]) -> None:
    """An optimizer would make its state in its first step, which would then be another graph."""
    if optimizer.state or unsupported([optimizer]):
        return
    for group in optimizer.param_groups:
        for parameter in (each for each in group["params"] if each.requires_grad):
            if type(optimizer) is not SGD:
                optimizer.state[parameter] = _first_adam_state(parameter, group, False, zeros_like)
            elif group["momentum"] and not group["dampening"]:  # or the first step is another
                optimizer.state[parameter] = {"momentum_buffer": zeros_like(parameter)}


def move_counters(optimizer: Optimizer, move: Callable[[list[Tensor]], list[Tensor]]) -> None:
    """Adam's counts of steps, unless its settings say where they are."""
    if type(optimizer) in (Adam, AdamW):
        groups = [g for g in optimizer.param_groups if not (g["capturable"] or g["fused"])]
        states = [optimizer.state[p] for g in groups for p in g["params"] if optimizer.state.get(p)]
        for state, moved in zip(states, move([state["step"] for state in states]), strict=True):
            state["step"] = moved


def update_all(operands: list[Operand], numbers: Tensor, goes_ahead: Tensor | None = None) -> None:
    """Where the flag `goes_ahead` is false, all stays as it was."""
    scalars = numbers.unbind()
    for parameter, grad, state, flags, row in operands:
        changed = [] if goes_ahead is None else [parameter, *state.values()]
        before = {id(tensor): tensor.clone() for tensor in changed if tensor is not None}
        update = _sgd if flags["sgd"] else _adam
        update(parameter, -grad if flags["maximize"] else grad, state, flags, scalars[row:])
        if goes_ahead is not None:
            for tensor in (each for each in (parameter, *state.values()) if each is not None):
                tensor.copy_(torch.where(goes_ahead, tensor, before.get(id(tensor), 0.0)))


def _first_adam_state(
    parameter: Tensor, flags: dict[str, Any], selects: bool, zeros_like: Any = torch.zeros_like
) -> dict[str, Any]:
    names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * flags["amsgrad"]
    step = torch.zeros((), device=parameter.device) if selects else torch.tensor(0.0)
    return {"step": step} | {name: zeros_like(parameter) for name in names}


def _adam_numbers(group: dict[str, Any], steps_taken: float | None) -> list[float]:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    decay = 1 - lr * decay if group["decoupled_weight_decay"] else decay
    if steps_taken is None:  # the device works the corrections out, from the betas' logarithms
        log1, log2 = (math.log(beta) if beta else -1e3 for beta in (beta1, beta2))
        return [decay, 1 - beta1, beta2, 1 - beta2, log2, group["eps"], -lr, log1]
    step = steps_taken + 1
    size, correction = -lr / (1 - beta1**step), (1 - beta2**step) ** 0.5
    return [decay, 1 - beta1, beta2, 1 - beta2, correction, group["eps"], size]


def _adam(parameter: Tensor, grad: Tensor, state: Any, flags: Any, numbers: Any) -> None:
    decay, rest1, beta2, rest2, correction, eps, size, *_ = numbers
    if "step" in state:
        step, log1, log2 = state["step"].add_(1), numbers[7], numbers[4]
        size, correction = size / -torch.expm1(step * log1), (-torch.expm1(step * log2)).sqrt()
    if flags["weight_decay"] and flags["decoupled_weight_decay"]:
        parameter.mul_(decay)
    elif flags["weight_decay"]:
        grad = grad + decay * parameter
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    mean.add_(rest1 * (grad - mean))
    square.mul_(beta2).add_(rest2 * grad * grad)
    if flags["amsgrad"]:
        square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
    parameter.add_(size * mean / (square.sqrt() / correction + eps))


def _sgd_numbers(group: dict[str, Any]) -> list[float]:
    values = -group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"]
    return [float(value) for value in values]


def _sgd(parameter: Tensor, grad: Tensor, state: Any, flags: Any, numbers: Any) -> None:
    size, decay, momentum, share, *_ = numbers
    if flags["weight_decay"]:
        grad = grad + decay * parameter
    if flags["momentum"]:
        if state.get("momentum_buffer") is None:
            velocity = state["momentum_buffer"] = torch.zeros_like(parameter).add_(grad)
        else:
            velocity = state["momentum_buffer"].mul_(momentum).add_(share * grad)
        grad = grad + momentum * velocity if flags["nesterov"] else velocity
    parameter.add_(size * grad)
