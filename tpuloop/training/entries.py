"""Describe a State to the checkpoint code, which knows only plain values."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.checkpoint.manifest import Header
from tpuloop.checkpoint.snapshot import Item, state_of
from tpuloop.config.schema import Config, settings
from tpuloop.state import State, parameters_of


def header(config: Config, state: State, layout: str) -> Header:
    return Header(
        step=state.step,
        samples=state.samples,
        epoch=state.epoch,
        total_steps=state.total_steps,
        dataset_length=state.dataset_length,
        layout=layout,
        environment=environment(),
        seconds=state.seconds,
        config=settings(config),
        progress=state.progress.model_copy(deep=True),
    )


def environment() -> dict[str, str]:
    """What else decides the last bits of a result."""
    versions = {"torch": str(torch.__version__), "threads": str(torch.get_num_threads())}
    for name in ("tpuloop", "numpy", "torch_xla"):
        if module := sys.modules.get(name):
            versions[name] = module.__version__
    return versions


def items(state: State, device_type: str, with_frozen: bool) -> dict[str, Item]:
    found = {}
    for name, obj in state.entries().items():
        saved = state_of(obj)
        about = {"type": type_name(obj), "built": state.arguments.get(name)}
        if isinstance(obj, Optimizer):
            about["names"] = parameter_names(obj, state)
            about["dtypes"] = [str(parameter.dtype) for parameter in parameters_of(obj)]
        if name == "model" and not with_frozen:
            about["frozen"] = _leave_out_frozen(saved, state.as_built)
        on_host = _host_test(obj, saved, device_type)
        found[name] = Item(saved, on_host, name in state.per_rank, about)
    return found


def parameter_names(optimizer: Optimizer, state: State) -> list[str | None]:
    """The model's names as they are, and other modules' behind their tracked name."""
    names: dict[int, str] = {}
    for owner, obj in state.entries().items():
        if isinstance(obj, nn.Module):
            for name, parameter in obj.named_parameters():
                names.setdefault(id(parameter), name if owner == "model" else f"{owner}/{name}")
    return [names.get(id(parameter)) for parameter in parameters_of(optimizer)]


def type_name(obj: Any) -> str:
    """Without the user's module, which may be __main__ in one launch and my_job in the next."""
    kind = type(obj)
    return ("torch " if kind.__module__.startswith("torch.") else "") + kind.__qualname__


def _leave_out_frozen(saved: Any, as_built: dict[str, tuple[str, int]]) -> dict[str, str]:
    """Remove the parameters that a resume can build again. Returns their checksums."""
    checksums = {}
    for name, (checksum, version) in as_built.items():
        if name in saved and not saved[name].requires_grad and saved[name]._version == version:
            checksums[name] = checksum
            del saved[name]
    return checksums


def _host_test(obj: Any, saved: Any, device_type: str) -> Callable[[Tensor], bool]:
    """Says whether a tensor should stay on the host when the run is on an accelerator."""
    if device_type != "cpu":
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
