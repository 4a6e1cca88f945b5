"""Count a model's FLOPs, by running a copy of it on the meta device, which computes nothing."""

import collections
import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from tpuloop.values import blank, map_leaves, tensors_in

_MOST_READS = 10_000  # a loop that waits for a value would never end


def _blank_copy(model: nn.Module) -> nn.Module:
    """Without its hooks, and without what sharding, compiling and recomputing have added."""
    memo: dict[int, Any] = {id(each): object.__new__(type(each)) for each in model.modules()}
    memo |= {id(p): nn.Parameter(blank(p), p.requires_grad) for p in model.parameters()}
    with _CopyingBlanks():
        for module in model.modules():
            own = vars(memo[id(module)])
            for name, value in vars(module).items():
                if name.startswith("_") and "_hooks" in name and isinstance(value, dict):
                    own[name] = collections.OrderedDict()
                elif not name.startswith(("__composable", "_compiled_call")) and name != "forward":
                    own[name] = copy.deepcopy(value, memo)
    _simplify(memo[id(model)])
    return memo[id(model)]


class _CopyingBlanks(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            blank(args[0]) if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})
        )


class _Counter(TorchDispatchMode):
    """Counts FLOPs, and answers 0 to any read of a value, such as whether a mask is all ones."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self._reads = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            self._reads += 1
            if self._reads < _MOST_READS:
                return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        result = function(*args, **kwargs)
        recomputes = torch._C._current_graph_task_id() >= 0 and torch.is_grad_enabled()
        if (count := flop_registry.get(function.overloadpacket)) and not recomputes:
            self.flops += count(*args, **kwargs, out_val=result)
        return result


def count_flops(model: nn.Module, batch: Any) -> int:
    """Of matrix products, convolutions and attention, for a batch of these shapes."""
    model, batch = _blank_copy(model), map_leaves(batch, Tensor, blank)
    with torch.enable_grad(), torch.device("meta"), _Counter() as counter:
        output = _call(model, batch)
        loss = output.get("loss") if isinstance(output, Mapping) else None
        ends = [each for each in tensors_in(output if loss is None else loss) if each.requires_grad]
        torch.autograd.backward([each.sum() for each in ends])
    return counter.flops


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


def _simplify(module: nn.Module) -> None:
    """Take Transformers' plain forms, whose arithmetic is the one that is usually counted."""
    for inner in module.modules():
        if hasattr(inner, "gradient_checkpointing"):
            inner.gradient_checkpointing = False  # type: ignore[assignment]
        config: Any = getattr(inner, "config", None)
        if getattr(config, "_attn_implementation", "eager") not in ("eager", None):
            config._attn_implementation_internal = "sdpa"
        if hasattr(inner, "has_gate") and hasattr(config, "_experts_implementation"):
            config._experts_implementation_internal = "batched_mm"
