"""Move a module without untying it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.errors import ConfigError


def move(module: nn.Module, device: torch.device) -> None:
    """`Module.to` gives each use of a shared tensor a copy of its own, so tie them again."""
    _check_movable(module, device)
    before = [(table, name, table[name]) for table, name in _slots(module)]
    module.to(device)
    moved: dict[int, Tensor] = {}
    for table, name, old in before:
        table[name] = moved.setdefault(id(old), table[name])


def _slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers):
            yield from ((table, name) for name, tensor in table.items() if tensor is not None)


def _check_movable(module: nn.Module, device: torch.device) -> None:
    owners: dict[int, str] = {}
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigError(
                f"the parameter {name} has no values yet. Initialize it when the model is built "
                "(for a lazy module, by one forward pass)."
            )
        if device.type != "cpu" and parameter.device.type == "cpu" and parameter.numel():
            first = owners.setdefault(parameter.data_ptr(), name)
            if first != name:
                raise ConfigError(
                    f"{name} and {first} are two Parameters on the same memory, and would come "
                    f"apart on {device.type}. Tie them as one Parameter: b.weight = a.weight."
                )
