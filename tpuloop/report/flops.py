"""The FLOPs of a model's forward and backward pass, without recompute. No hook is called."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tpuloop import hf
from tpuloop.backends.dry_run import DryRun, blank, blank_copy
from tpuloop.trees import map_leaves, tensors_in


def count_flops(model: nn.Module, batch: Any) -> int:
    """Of matrix products, convolutions and attention, for a batch of these shapes."""
    model, batch = blank_copy(model), map_leaves(batch, Tensor, blank)
    hf.simplify(model)
    with torch.enable_grad(), torch.device("meta"), DryRun() as run:
        output = _call(model, batch)
        loss = output.get("loss") if isinstance(output, Mapping) else None
        ends = [each for each in tensors_in(output if loss is None else loss) if each.requires_grad]
        torch.autograd.backward([each.sum() for each in ends])
    return run.flops


def _call(model: nn.Module, batch: Any) -> Any:
    """With the fields that the model names, or else with as many as it needs, in their order."""
    parameters = inspect.signature(model.forward).parameters
    if isinstance(batch, Mapping):
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if named := {k: v for k, v in batch.items() if takes_any or k in parameters}:
            return model(**named)
        batch = list(batch.values())
    positional = [each for each in parameters.values() if each.kind < each.VAR_POSITIONAL]
    needed = max(1, sum(each.default is each.empty for each in positional))
    return model(*batch[:needed]) if isinstance(batch, tuple | list) else model(batch)
