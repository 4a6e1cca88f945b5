"""All that tpuloop changes in TorchTPU."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


@functools.cache  # the rule lasts as long as its library
def patch_layer_norm() -> torch.library.Library:
    """TorchTPU's autocast lacks this rule, so a LayerNorm after a Linear fails in bf16."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("layer_norm", _layer_norm, "AutocastPrivateUse1")
    return library


def _layer_norm(
    input: Any, shape: Sequence[int], weight: Any = None, bias: Any = None, *rest: Any
) -> Tensor:
    """Mixed types are computed in fp32, as on CUDA."""
    tensors = [input, weight, bias]
    if len({each.dtype for each in tensors if each is not None}) > 1:
        input, weight, bias = (None if each is None else each.float() for each in tensors)
    with torch.autocast("tpu", enabled=False):
        return torch.layer_norm(input, shape, weight, bias, *rest)


@functools.cache  # the kernel lasts as long as its library
def patch_batch_norm() -> torch.library.Library:
    """TorchTPU 0.2.0 leaves the running statistics as they were built, which spoils evals."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm", _batch_norm, "AutogradPrivateUse1")
    return library


def _batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool,
) -> Tensor:
    """In training the kernel gets no statistics, so this stays right once it does update them."""
    if training and mean is not None:
        values, dims = input.detach().to(mean.dtype), [0, *range(2, input.dim())]
        mean.mul_(1 - momentum).add_(momentum * values.mean(dims))
        variance.mul_(1 - momentum).add_(momentum * values.var(dims))
        mean = variance = None
    return torch.native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps)[0]


@contextlib.contextmanager
def before_each_read(note: Callable[[], None]) -> Iterator[None]:
    """To find the line that reads from the device. One of torch's modes would make Dynamo
    compile everything again, so this wraps TorchTPU's own kernels.
    """

    def wrapped(name: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        to = {"copy_": args[0].device, "_to_copy": kwargs.get("device") or args[0].device}
        if name not in to or to[name].type == "cpu":
            note()
        return kernel.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is replaced
            for name in ("_local_scalar_dense", "_to_copy", "copy_"):
                kernel = torch.library.get_kernel(f"aten::{name}", "PrivateUse1")
                function = functools.partial(wrapped, name, kernel)
                library.impl(name, function, "PrivateUse1", with_keyset=True, allow_override=True)
        yield
    finally:
        library._destroy()
