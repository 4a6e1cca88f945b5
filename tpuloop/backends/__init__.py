"""Everything that differs between machines. A back end is a device and a layout."""

import importlib.util
import os
import sys
from collections.abc import Callable, Generator

import torch
from torch import Tensor

from tpuloop.backends import tpu
from tpuloop.backends.device import Batches, Device, open_device
from tpuloop.backends.layout import Layout
from tpuloop.backends.replicated import Replicated
from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.distributed.group import Group
from tpuloop.errors import ConfigError


class Backend:
    """The `device` computes. The `layout` spreads the model and the batch over devices."""

    def __init__(self, layout: Layout, group: Group, seed: int) -> None:
        self.device: Device = layout.device
        self.layout, self.group, self.run_seed = layout, group, seed
        # Checkpoints record this. Equal descriptions compute bit-identical results.
        self.description = self.device.name + layout.description
        self._compile_seconds = self.device.compile_seconds()

    def to_device(self, batches: Batches, rows: int, ahead: bool) -> Generator[list[Tensor]]:
        """Move batches of `rows` samples. On XLA, MpDeviceLoader moves them `ahead` of the step."""
        return self.device.feed(batches, self.layout.input_sharding(rows), ahead)

    def seed(self, purpose: Purpose, *counters: int) -> None:
        """Seed the host's generators and the device's."""
        self.device.seed(seed_host(self.run_seed, purpose, *counters))

    def sync(self, exposed: Callable[[], list[Tensor]] | None = None) -> None:
        """XLA runs what it has traced. After user code, give it the tensors that were exposed."""
        self.layout.release()
        self.device.sync(exposed)

    def new_compile_seconds(self) -> float:
        """The time spent compiling since the last call."""
        before, self._compile_seconds = self._compile_seconds, self.device.compile_seconds()
        return self._compile_seconds - before


def resolve(device: str) -> tuple[str, int | None]:
    """The type of device that the `device` setting means here, and its index if it names one."""
    kind, _, index = device.partition(":")
    if kind != "auto":
        return kind, int(index) if index else None
    chosen = os.environ.get("PJRT_DEVICE")
    if chosen == "TPU" or (chosen is None and tpu.chips() > 0):
        return "xla", None
    return "cuda" if torch.cuda.is_available() else "cpu", None


def open_layout(device: str, shard: bool, group: Group) -> Layout:
    kind, index = resolve(device)
    if index is not None and group.size > 1:
        raise ConfigError(f"device: {device} is one chip, so it cannot serve several processes")
    if kind == "xla":
        if importlib.util.find_spec("torch_xla") is None:
            extra = tpu.extra()
            raise ConfigError(
                f"device: {device} needs torch_xla here. Install tpuloop's `{extra}` extra "
                f'(pip install ".[{extra}]" in its checkout), or set device=cpu.'
            )
        from tpuloop.backends.xla.runtime import open_xla

        return open_xla(index, shard, group)

    if group.size == 1:
        return Layout(open_device(kind, index or 0), group)
    own_device = open_device(kind, int(os.environ.get("LOCAL_RANK", 0)))
    if shard:
        from tpuloop.backends.sharded import Sharded  # FSDP is slow to import

        return Sharded(own_device, group)
    return Replicated(own_device, group)


def check_can_launch(device: str) -> None:
    """Refuse to start ranks that could not reach their devices."""
    if resolve(device)[0] == "xla" and "torch_xla" in sys.modules:
        from tpuloop.backends.xla import runtime

        runtime.check_can_launch()
