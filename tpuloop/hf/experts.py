"""A mixture of experts with fixed shapes. Transformers' default sorts tokens in a way TPUs lack."""

from typing import Any

import torch
from torch import Tensor, nn

from tpuloop.process import warn

_NAME = "all_experts"


def fix_shapes(model: nn.Module) -> None:
    """Replace the default implementation of any experts in `model`."""
    for module in model.modules():
        config: Any = getattr(module, "config", None) if hasattr(module, "has_gate") else None
        if getattr(config, "_experts_implementation", None) in ("auto", "grouped_mm"):
            from transformers.integrations.moe import ExpertsInterface  # as new as that setting

            ExpertsInterface.register(_NAME, _all_experts)
            config._experts_implementation_internal = _NAME
            warn(
                f"on a TPU, each of the {module.num_experts} experts runs on every token, so that "
                "the step has one shape. Results are the same, for more arithmetic. For few tokens "
                'and small experts, give the model experts_implementation="batched_mm".'
            )


def _all_experts(experts: Any, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    def project(name: str, rows: Tensor) -> Tensor:
        matrices = getattr(experts, name)
        rows = rows @ (matrices if experts.is_transposed else matrices.mT)
        return rows + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else rows

    numbers = torch.arange(experts.num_experts, device=tokens.device)
    hidden = project("gate_up_proj" if experts.has_gate else "up_proj", tokens)
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    outputs = project("down_proj", activate(hidden.flatten(0, 1)).unflatten(0, (len(numbers), -1)))
    if getattr(experts, "has_post_expert_norm", False):
        owners = numbers[:, None].expand(-1, len(tokens)).flatten()
        outputs = experts._apply_post_expert_norm(outputs.flatten(0, 1), owners).view_as(outputs)
    shares = ((chosen == numbers[:, None, None]) * weights).sum(-1, keepdim=True)
    return (outputs * shares).sum(0).to(tokens.dtype)
