"""Run a copy of a model on the meta device, which computes nothing and leaves the model alone."""

import collections
import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_MOST_READS = 10_000  # a loop that waits for a value would never end


def blank(tensor: Tensor) -> Tensor:
    """All floats are fp32, since there is no autocast to make them agree."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="meta", requires_grad=tensor.requires_grad)


def blank_copy(model: nn.Module) -> nn.Module:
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
    return memo[id(model)]


class _CopyingBlanks(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            blank(args[0]) if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})
        )


class DryRun(TorchDispatchMode):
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
