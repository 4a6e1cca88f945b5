"""torch's global settings that decide results, so that a fresh rank computes as its caller would.

Their public names differ between releases, and some have none, so this uses the calls beneath.
"""

import contextlib
import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.backends.opt_einsum

Setting = tuple[Callable[[], Any], Callable[..., object]]  # how to get it, and how to set it

# Each has a `torch._C._get_...` and a `torch._C._set_...`, if this release has it at all.
_FLAGS = (
    "float32_matmul_precision",
    "cublas_allow_tf32",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "blas_preferred_backend",
    "linalg_preferred_backend",
    "cudnn_enabled",
    "cudnn_allow_tf32",
    "cudnn_benchmark",
    "cudnn_deterministic",
    "cudnn_depthwise_kernel",
    "miopen_immediate",
    "mkldnn_enabled",
    "mkldnn_deterministic",
    "onednn_allow_tf32",
    "nnpack_enabled",
    "deterministic_fill_uninitialized_memory",
    "math_sdp_allow_fp16_bf16_reduction",
    "sdp_priority_order",
    "rocm_fa_preferred_backend",
)
_ATTENTION_KERNELS = "flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable"


def read() -> dict[str, Any]:
    values = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the older TF32 flags are deprecated
        for name, (get, _) in _settings():
            with contextlib.suppress(RuntimeError):  # an older flag that a newer has overruled
                values[name] = get()
    return values


def adopt(values: dict[str, Any]) -> None:
    """Set only what differs: torch refuses to mix its two ways of asking for TF32."""
    for name, (_, set_to) in _settings():
        if name in values and read().get(name) != (value := values[name]):
            set_to(*value) if isinstance(value, tuple) else set_to(value)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Inside, each operation gives the same bits every time, or raises an error that names it."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it starts
    before = _determinism(), torch.backends.cudnn.benchmark
    _set_determinism(True, warn_only=False)
    torch.backends.cudnn.benchmark = False  # it picks kernels by timing them
    try:
        yield
    finally:
        _set_determinism(*before[0])
        torch.backends.cudnn.benchmark = before[1]


def _settings() -> Iterator[tuple[str, Setting]]:
    """In the order in which to set them: a general one may overwrite the particular ones."""
    native: Any = torch._C
    calls = [(f"_get_{flag}", f"_set_{flag}") for flag in _FLAGS]
    calls += [(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in _ATTENTION_KERNELS]
    for getter, setter in calls:
        if hasattr(native, getter):
            yield getter, (getattr(native, getter), getattr(native, setter))

    particular = itertools.product(["cuda", "mkldnn"], ["all", "matmul", "conv", "rnn"])
    keys = [("generic", "all"), *particular]
    for key in keys if hasattr(native, "_get_fp32_precision_getter") else []:  # since torch 2.9
        get = functools.partial(native._get_fp32_precision_getter, *key)
        yield ".".join(key), (get, functools.partial(native._set_fp32_precision_setter, *key))

    for name in ("enabled", "strategy"):
        get = functools.partial(getattr, torch.backends.opt_einsum, name)
        yield f"einsum.{name}", (get, functools.partial(setattr, torch.backends.opt_einsum, name))

    if native._get_privateuse1_backend_name() == "tpu":  # TorchTPU has put its own in their place
        pair = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
        yield "TorchTPU's precision", pair

    mha = torch.backends.mha
    yield "attention fast path", (mha.get_fastpath_enabled, mha.set_fastpath_enabled)
    yield "dtype", (torch.get_default_dtype, torch.set_default_dtype)
    yield "determinism", (_determinism, _set_determinism)
    yield "denormals", (_flushes_denormals, torch.set_flush_denormal)


def _determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_determinism(enabled: bool, warn_only: bool) -> None:
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _flushes_denormals() -> bool:
    """torch has no call that tells, but the processor's mode shows in any arithmetic."""
    return sys.float_info.min / 2 == 0
