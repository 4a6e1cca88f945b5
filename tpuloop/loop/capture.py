"""Describe the objects in a State to the checkpoint code, which knows only plain values."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tpuloop.checkpoint.snapshot import Item, state_of
from tpuloop.loop.gradients import parameters_of
from tpuloop.loop.run import Run


def items(run: Run) -> dict[str, Item]:
    found = {}
    for name, obj in run.state._objects().items():
        saved, facts = state_of(obj), about(name, obj, run)
        if name == "model" and run.frozen and not run.config.checkpoint.frozen:
            facts["frozen"] = run.frozen.left_out(saved)
            for key in facts["frozen"]:
                del saved[key]
        found[name] = Item(saved, _host_test(obj, saved, run), name in run.state._per_rank, facts)
    return found


def about(name: str, obj: Any, run: Run) -> dict[str, Any]:
    """What a resume compares, to find out whether this is still the same object."""
    facts = {"type": type_name(obj), "built": run.built.get(name)}
    if isinstance(obj, Optimizer):
        known = parameter_names(run)
        parameters = parameters_of(obj)
        facts["names"] = [known.get(id(parameter)) for parameter in parameters]
        facts["dtypes"] = [str(parameter.dtype) for parameter in parameters]
    return facts


def arguments(obj: Any) -> Any:
    """The settings of an optimizer or a scheduler that has not run yet."""
    if isinstance(obj, Optimizer):
        skipped = ("params", "param_names")
        groups = [{k: v for k, v in g.items() if k not in skipped} for g in obj.param_groups]
        return copy.deepcopy(groups)
    return copy.deepcopy(state_of(obj)) if isinstance(obj, LRScheduler) else None


def parameter_names(run: Run) -> dict[int, str]:
    """Names by id: the model's as they are, and other modules' behind their tracked name."""
    names: dict[int, str] = {}
    for owner, obj in run.state._objects().items():
        if isinstance(obj, nn.Module):
            for name, parameter in obj.named_parameters():
                names.setdefault(id(parameter), name if owner == "model" else f"{owner}/{name}")
    return names


def type_name(obj: Any) -> str:
    """Without the user's module, which is __main__ one day and my_job the next."""
    kind = type(obj)
    return ("torch " if kind.__module__.startswith("torch.") else "") + kind.__qualname__


def _host_test(obj: Any, saved: Any, run: Run) -> Callable[[Tensor], bool]:
    if run.backend.device.type != "cpu":
        return lambda tensor: tensor.is_cpu
    if not isinstance(obj, Optimizer):
        return lambda tensor: False
    # Here all is on the CPU, so go by what torch does elsewhere: counters stay on the host.
    parameters = parameters_of(obj)
    counters = {
        id(value)
        for index, values in saved["state"].items()
        if isinstance(index, int)
        for key, value in values.items()
        if isinstance(value, Tensor) and not value.dim()
        if key in ("step", "mu_product") or parameters[index].dim()
    }
    return lambda tensor: id(tensor) in counters
