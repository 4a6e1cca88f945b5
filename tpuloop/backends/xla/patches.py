"""All that tpuloop changes in torch_xla."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"}
_READS |= {"__index__", "__format__", "__repr__"}


@functools.cache  # the rule lasts as long as its library
def patch_attention() -> torch.library.Library:
    """XLA's autocast lacks this rule, so attention with rotary embeddings fails in bf16."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutocastXLA")
    return library


@functools.cache
def patch_parametrize() -> None:
    """Adding a parametrization sets a weight to itself, after which XLA refuses any change to it.

    PEFT does that at each call of a layer of experts.
    """
    set_ = parametrize._maybe_set
    vars(parametrize)["_maybe_set"] = lambda a, b: None if a is b and a.is_xla else set_(a, b)


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Mixed types are cast to autocast's. Inputs of one type are computed as without this rule."""
    if not query.dtype == key.dtype == value.dtype:
        dtype = torch.get_autocast_dtype("xla")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if rest and rest[0] is not None and rest[0].dtype not in (torch.bool, query.dtype):
        rest = rest[0].float(), *rest[1:]  # the mask
    # The plain operations that it is made of, which autocast then sees one by one.
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(
        query, key, value, *rest, **options
    )


@contextlib.contextmanager
def before_each_fetch(look: Callable[[list[Tensor]], None]) -> Iterator[None]:
    """`xm.save` fetches its tensors by this call, which torch's own modes do not see."""
    original = torch_xla._XLAC._xla_get_cpu_tensors

    def watched(tensors: list[Tensor]) -> Any:
        look(tensors)
        return original(tensors)

    torch_xla._XLAC._xla_get_cpu_tensors = watched
    try:
        yield
    finally:
        torch_xla._XLAC._xla_get_cpu_tensors = original


class OnRead(TorchFunctionMode):
    """Calls `replace(tensor)` before an XLA tensor's values come to the host, and reads its result.

    It slows every operation a little.
    """

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(self, call: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs, name = list(args), kwargs or {}, getattr(call, "__name__", "")
        if name == "to":
            given = [*args[1:], *kwargs.values()]
            places = [each.device if isinstance(each, Tensor) else each for each in given]
            reads = any(
                isinstance(each, str | torch.device) and str(each) == "cpu" for each in places
            )
        else:
            reads = name in _READS or (name == "copy_" and args[0].is_cpu and len(args) > 1)
        source = int(name == "copy_")
        if reads and getattr(args[source], "is_xla", False):
            args[source] = self._replace(args[source])
        return call(*args, **kwargs)
