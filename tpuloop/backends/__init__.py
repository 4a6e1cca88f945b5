"""Everything that differs between machines. This file opens the back end that a job gets."""

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator

import torch

from tpuloop.backends import choice, tpu
from tpuloop.backends.base import Layout, open_device
from tpuloop.backends.choice import Host
from tpuloop.distributed.group import Group, world_size
from tpuloop.errors import ConfigError

_SHAPES = 64
_TORCHS_DEFAULT = 8


def this_host(device: str) -> Host:
    """The facts that `device` is chosen by. Looking opens no device."""
    names = "torch_tpu", "torch_xla", "libtpu"
    installed = {name for name in names if importlib.util.find_spec(name)}
    loaded = {"torch_xla"} if sys.modules.get("torch_xla") else set()
    if {"TPU_LIBRARY_PATH", "PTXLA_TPU_LIBRARY_PATH"} & os.environ.keys():
        loaded.add("libtpu")  # each runtime notes there which one it has found
    chips = len(tpu.generations())
    if torch._C._get_privateuse1_backend_name() == "tpu":
        from tpuloop.backends.torchtpu import host_chips

        loaded.add("torch_tpu")
        chips = host_chips()
    may_use_cuda = device.startswith(("auto", "cuda")) and torch.cuda.is_available()
    gpus = torch.cuda.device_count() if may_use_cuda else 0
    environment, group_size = dict(os.environ), world_size()
    return Host(
        environment, chips, gpus, frozenset(installed | loaded), frozenset(loaded), group_size
    )


def open_layout(device: str, shard: bool, group: Group) -> Layout:
    """`group` has the ranks that each take a chip. A process that is to drive them all is alone."""
    kind = choice.runtime(device, this_host(device))
    index = int(device.partition(":")[2]) if ":" in device else None
    if index is not None and group.size > 1:
        raise ConfigError(f"device: {device} is one chip, so it cannot serve several processes")
    if kind == "tpu":
        from tpuloop.backends.torchtpu import open_torchtpu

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
    from tpuloop.backends.replicated import Replicated

    return Replicated(own_device, group)


def launch_environment(kind: str, count: int) -> dict[str, str]:
    """The variables that `count` ranks need to reach their devices. Refuses if they could not."""
    if kind == "tpu":
        from tpuloop.backends import torchtpu

        return torchtpu.launch_environment(count)
    if kind == "xla" and "torch_xla" in sys.modules:
        from tpuloop.backends.xla import runtime as xla

        xla.check_can_launch()
    return {}


@contextlib.contextmanager
def more_dynamo_shapes() -> Iterator[None]:
    """Dynamo compiles a function for 8 shapes, and runs it eagerly for any more.

    Which shapes come first changes at a resume, and compiled code does not round as eager code
    does. So raise the limit, unless the user has set one.
    """
    import torch._dynamo  # slow, and only needed with train.compile

    limit = torch._dynamo.config.recompile_limit
    with torch._dynamo.config.patch(recompile_limit=_SHAPES if limit == _TORCHS_DEFAULT else limit):
        yield


def times_at_shape_limit() -> int:
    """How often Dynamo has given up compiling in this process, because of the limit."""
    if "torch._dynamo.utils" not in sys.modules:
        return 0
    refusals = torch._dynamo.utils.counters["unimplemented"]
    return sum(count for why, count in refusals.items() if re.search("recompile.limit", why))
