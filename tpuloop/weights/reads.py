"""Notice whether some code reads the values of a model's tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tpuloop.values import tensors_in

# These tell nothing about the values, unless they return another tensor, as `.data` does.
_ABOUT = {"__get__", "__set__", "__hash__", "__len__", "size", "dim", "numel", "nelement"}
_ABOUT |= {"element_size", "is_floating_point", "is_complex", "requires_grad_", "register_hook"}
_TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "__array__"}
_TO_PYTHON |= {"__float__", "__int__", "__index__", "__bool__", "__format__", "__repr__"}


class WeightReads(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights = {id(each): each for each in (*model.parameters(), *model.buffers())}
        self.seen = False
        self.made_numbers = False  # whether a tensor's values went to Python after that

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        is_new = isinstance(result, Tensor) and id(result) not in self._weights
        if not self.seen and (is_new or name not in _ABOUT):
            self.seen = any(id(each) in self._weights for each in tensors_in((args, kwargs)))
        self.made_numbers |= self.seen and name in _TO_PYTHON
        return result
