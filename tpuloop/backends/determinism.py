"""`train.deterministic`: have CUDA's kernels give the same bits every time."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from tpuloop.process import warn_once

_HAS_NONE = " does not have a deterministic implementation"
# They take their deterministic path only if torch is strict, and otherwise warn.
ATTENTION = [
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
]


@contextlib.contextmanager
def strictly() -> Iterator[None]:
    """An operation that has no deterministic kernel raises an error that names it."""
    with _choosing_kernels(), _mode(warn_only=False):
        yield


@contextlib.contextmanager
def where_possible() -> Iterator[None]:
    """An operation that has no deterministic kernel runs, and one line names it."""
    is_users = torch.are_deterministic_algorithms_enabled()
    if is_users and not torch.is_deterministic_algorithms_warn_only_enabled():
        with strictly():
            yield
        return
    settings: Any = torch.utils.deterministic
    with contextlib.ExitStack() as stack:
        for each in (_choosing_kernels(), _mode(warn_only=True), _naming_the_others()):
            stack.enter_context(each)
        stack.callback(
            setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory
        )
        settings.fill_uninitialized_memory &= is_users  # a pass over each new tensor, to find bugs
        stack.callback(
            torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled()
        )
        torch.backends.cuda.enable_cudnn_sdp(False)  # as torch does when it is strict
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        for name in ATTENTION:  # BackendSelect comes just before any device's kernel
            kernel = functools.partial(_call_strictly, getattr(torch.ops.aten, name).default)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
        yield


def _call_strictly(operation: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    rest = keys.remove(torch._C.DispatchKey.BackendSelect)
    with _mode(warn_only=False):
        return operation.redispatch(rest, *args, **kwargs)


@contextlib.contextmanager
def _mode(warn_only: bool) -> Iterator[None]:
    enabled = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warned_only)


@contextlib.contextmanager
def _choosing_kernels() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it when it starts
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False  # it times
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


@contextlib.contextmanager
def _naming_the_others() -> Iterator[None]:
    show = warnings.showwarning

    def show_briefly(message: Any, *args: Any, **kwargs: Any) -> None:
        name, found, _ = str(message).partition(_HAS_NONE)
        if not found:
            return show(message, *args, **kwargs)
        warn_once(f"{name} has no deterministic kernel, so a resume may differ in its last bits")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{_HAS_NONE}")
        warnings.showwarning = show_briefly
        yield
