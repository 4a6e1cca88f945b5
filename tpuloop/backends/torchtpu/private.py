"""Every use of a private name of TorchTPU or torch that this back end needs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch_tpu._internal.utils import hardware

SUPPORTED = "0.2."

tpu: Any = torch.get_device_module("tpu")  # torch.tpu
_cache_misses = tpu._get_cache_misses  # looking it up takes longer than calling it


def host_chips() -> int:
    """torch.accelerator.device_count() gives 1 once the runtime is open."""
    return int(hardware.get_tpu_device_count())


def compiles() -> int:
    return int(_cache_misses())


def compile_seconds() -> float:
    programs = tpu._get_cache_stats().per_entry_stats
    return float(sum(program.compilation_duration.total_seconds() for program in programs))


@contextlib.contextmanager
def before_each_read(note: Callable[[], None]) -> Iterator[None]:
    """Wraps TorchTPU's own kernels. One of torch's modes would make Dynamo compile all again."""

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


def serves_tpu(group: Any) -> bool:
    return any(device.type == "tpu" for device in group._device_types)


def serve_tpu(group: Any, through: Any) -> None:
    """Have a group that was made for the host pass TPU tensors on to another group's back end."""
    device = torch.device("tpu")
    group._register_backend(
        device, dist.ProcessGroup.BackendType.CUSTOM, through._get_backend(device)
    )
