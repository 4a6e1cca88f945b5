"""Everything that differs between machines. A back end is a device and a layout."""

import importlib.util
import os
import sys
from collections.abc import Callable, Generator

import torch
from torch import Tensor

from tpuloop.backends import choice, tpu
from tpuloop.backends.choice import Host
from tpuloop.backends.device import Batches, Device, open_device
from tpuloop.backends.layout import Layout
from tpuloop.backends.replicated import Replicated
from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.distributed.group import Group, world_size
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


def this_host(device: str) -> Host:
    """The facts that `device` is chosen by. Looking opens no device."""
    names = "torch_tpu", "torch_xla", "libtpu"
    installed = {name for name in names if importlib.util.find_spec(name)}
    loaded = {"torch_xla"} if sys.modules.get("torch_xla") else set()
    if {"TPU_LIBRARY_PATH", "PTXLA_TPU_LIBRARY_PATH"} & os.environ.keys():
        loaded.add("libtpu")  # each runtime notes there which one it has found
    chips = tpu.chips()
    if torch._C._get_privateuse1_backend_name() == "tpu":
        from tpuloop.backends.torchtpu import runtime

        loaded.add("torch_tpu")
        chips = runtime.chips()
    may_use_cuda = device.startswith(("auto", "cuda")) and torch.cuda.is_available()
    gpus = torch.cuda.device_count() if may_use_cuda else 0
    environment, group_size = dict(os.environ), world_size()
    return Host(
        environment, chips, gpus, frozenset(installed | loaded), frozenset(loaded), group_size
    )


def resolve(device: str) -> tuple[str, int | None]:
    """The type of device that the `device` setting means here, and its index if it names one."""
    index = device.partition(":")[2]
    return choice.runtime(device, this_host(device)), int(index) if index else None


def open_layout(device: str, shard: bool, group: Group) -> Layout:
    """`group` has the ranks that each take a chip. A process that is to drive them all is alone."""
    kind, index = resolve(device)
    if index is not None and group.size > 1:
        raise ConfigError(f"device: {device} is one chip, so it cannot serve several processes")
    if kind == "tpu":
        from tpuloop.backends.torchtpu.runtime import open_torchtpu

        return open_torchtpu(shard, group)
    if kind == "xla":
        from tpuloop.backends.xla.runtime import open_xla

        return open_xla(index, shard, group)

    if group.size == 1:
        return Layout(open_device(kind, index or 0), group)
    own_device = open_device(kind, choice.own_gpu(this_host(device)))
    if shard:
        from tpuloop.backends.sharded import Sharded  # FSDP is slow to import

        return Sharded(own_device, group)
    return Replicated(own_device, group)


def launch_environment(kind: str, count: int) -> dict[str, str]:
    """The variables that `count` ranks need to reach their devices. Refuses if they could not."""
    if kind == "tpu":
        from tpuloop.backends.torchtpu import runtime as torchtpu

        return torchtpu.launch_environment(count)
    if kind == "xla" and "torch_xla" in sys.modules:
        from tpuloop.backends.xla import runtime as xla

        xla.check_can_launch()
    return {}
