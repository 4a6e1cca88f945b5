"""Everything that differs between devices and layouts, behind one interface: `Backend`."""

import importlib.util
import os
import sys

import torch

from tpuloop.backends import tpu
from tpuloop.backends.base import Backend, Group
from tpuloop.backends.eager import Eager
from tpuloop.errors import ConfigError

__all__ = ["Backend", "check_can_launch", "open_backend", "resolve"]


def resolve(device: str) -> tuple[str, int | None]:
    """The kind of device that the `device` setting means here, and its index if it names one."""
    kind, _, index = device.partition(":")
    if kind == "auto":
        chosen = os.environ.get("PJRT_DEVICE")
        has_tpu = chosen == "TPU" or (chosen is None and tpu.chips() > 0)
        kind = "xla" if has_tpu else "cuda" if torch.cuda.is_available() else "cpu"
    return kind, int(index) if index else None


def open_backend(device: str, shard: bool, group: Group) -> Backend:
    """`group` is the ranks' host-side group, or None for a single process."""
    kind, index = resolve(device)
    if index is not None and group is not None:
        raise ConfigError(f"device: {device} is one chip, so it cannot serve several processes")
    if kind == "xla":
        if importlib.util.find_spec("torch_xla") is None:
            extra = tpu.extra()
            raise ConfigError(
                f"device: {device} needs torch_xla here. Install tpuloop's `{extra}` extra "
                f'(pip install ".[{extra}]" in its checkout), or set device=cpu.'
            )
        from tpuloop.backends.xla_runtime import open_xla

        return open_xla(index, shard, group)
    if shard and group is not None:
        from tpuloop.backends.fsdp import Fsdp

        return Fsdp(kind, index, group)
    return Eager(kind, index, group)


def check_can_launch(device: str) -> None:
    """Refuse to start ranks that could not reach their devices."""
    if resolve(device)[0] == "xla" and "torch_xla" in sys.modules:
        from tpuloop.backends import xla_runtime

        xla_runtime.check_can_launch()
