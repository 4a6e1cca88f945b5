"""TorchTPU, the successor of torch_xla: an eager device, with one process for each chip.

This file starts its runtime, which a process can do only once.
"""

import math
import os
import re
import socket
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from tpuloop.backends.base import Layout
from tpuloop.backends.replicated import Replicated
from tpuloop.backends.torchtpu.device import TorchTpuDevice, hardware, needed
from tpuloop.backends.torchtpu.patches import patch_batch_norm, patch_layer_norm
from tpuloop.backends.tpu import generations
from tpuloop.distributed.cluster import pod_names
from tpuloop.distributed.group import NO_TIMEOUT, Group
from tpuloop.errors import ConfigError

_ADDRESSES, _TOPOLOGY = "TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY"
_RESTART = "Restart the process (in a notebook, the kernel), and run this before other TPU work."


def host_chips() -> int:
    """torch.accelerator.device_count() gives 1 once the runtime is open."""
    return int(count()) if (count := hardware("get_tpu_device_count")) else len(generations())


def launch_environment(count: int) -> dict[str, str]:
    """The variables with which `count` new processes on this host find each other's chips."""
    if needed("is_initialized")():
        raise ConfigError(
            "parallel.processes needs the TPU, but this process has already opened it. "
            "torch.manual_seed() and Transformers' set_seed() do that, as does any tensor on the "
            "TPU. Remove such calls: tpuloop seeds everything from the setting `seed`. "
            f"{_RESTART} Or set parallel.processes=1 to use one chip from here."
        )
    return {} if len(pod_names(os.environ)) > 1 else _one_host_environment(count)


def open_torchtpu(shard: bool, group: Group) -> Layout:
    _check_installation()
    patch_layer_norm()
    patch_batch_norm()
    if group.size == 1:
        _open_alone()
        return Layout(TorchTpuDevice(), group)
    world: Any = dist.group.WORLD
    if not any(device.type == "tpu" for device in world._device_types):
        _connect_chips(group)
    if shard:
        from tpuloop.backends.sharded import Sharded  # FSDP is slow to import

        return Sharded(TorchTpuDevice(), group)
    return Replicated(TorchTpuDevice(), group)


def _check_installation() -> None:
    if not os.path.exists(os.environ.get("TPU_LIBRARY_PATH", "")):  # importing libtpu sets it
        raise ConfigError(
            "this machine has a TPU, but TorchTPU finds no libtpu. Install tpuloop's `torchtpu` "
            'extra (pip install ".[torchtpu]" in its checkout), or set device=cpu.'
        )


def _open_alone() -> None:
    """With WORLD_SIZE set, even to 1, the runtime would ask for the addresses of a slice."""
    size = os.environ.pop("WORLD_SIZE", None)
    try:
        torch.accelerator.synchronize()
    finally:
        if size is not None:
            os.environ["WORLD_SIZE"] = size


def _connect_chips(group: Group) -> None:
    """Add `tpu_dist` to the default group. The ranks needed that first, to agree on addresses."""
    on_host = int(os.environ.get("LOCAL_WORLD_SIZE", host_chips()))
    group.all_or_none(lambda: _check_rank(on_host))
    if on_host == group.size:
        mine = _one_host_environment(on_host) if group.rank == 0 else None
        os.environ.update(group.broadcast(mine))
    else:
        os.environ[_TOPOLOGY] = group.all_or_none(lambda: pod_topology(os.environ, group.size))
        addresses = group.all_gather(_own_address())
        if len(os.environ.get(_ADDRESSES, "").split(",")) != group.size:
            os.environ[_ADDRESSES] = ",".join(addresses)
    world: Any = dist.group.WORLD
    device, on_chips = torch.device("tpu"), dist.new_group(backend="tpu_dist", timeout=NO_TIMEOUT)
    world._register_backend(
        device, dist.ProcessGroup.BackendType.CUSTOM, on_chips._get_backend(device)
    )


def _check_rank(on_host: int) -> None:
    if on_host != host_chips():
        raise ConfigError(
            f"{on_host} processes cannot share this host's {host_chips()} chips: TorchTPU needs "
            "one for each. Set parallel.processes=auto, or give torchrun that many."
        )


def _one_host_environment(count: int) -> dict[str, str]:
    """TorchTPU works these out, but only by setting them in this process."""
    before = dict(os.environ)
    os.environ.pop("JOB_COMPLETION_INDEX", None)  # which it takes for the sign of a pod
    try:
        needed("distributed.set_tpu_launch_env")(nproc_per_node=count)
        return {name: value for name, value in os.environ.items() if name.startswith("TORCH_TPU_")}
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: before[name] for name in before.keys() - os.environ.keys()})


def _own_address() -> str:
    """Where the other chips' runtimes can reach this one's."""
    hosts, number = pod_names(os.environ), os.environ.get("TPU_WORKER_ID", "")
    is_listed = len(hosts) > 1 and number.isdigit() and int(number) < len(hosts)
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    return f"{hosts[int(number)] if is_listed else socket.gethostname()}:{port}"


def pod_topology(environment: Mapping[str, str], ranks: int) -> str:
    """The first shape that has a device for each rank. TorchTPU's own guess is one host's."""

    def bounds(name: str) -> list[int]:
        sizes = [int(size) for size in re.findall(r"\d+", environment.get(name, ""))]
        return sizes + [1] * (3 - len(sizes))

    hosts, on_each = bounds("TPU_HOST_BOUNDS"), bounds("TPU_CHIPS_PER_HOST_BOUNDS")
    shapes = [
        bounds("TORCH_TPU_TOPOLOGY"),
        bounds("TPU_TOPOLOGY"),  # on Kubernetes
        [count * chips for count, chips in zip(hosts, on_each, strict=False)],
    ]
    if environment.get("TPU_ACCELERATOR_TYPE", "").startswith("tpu7"):  # two devices on a chip
        shapes += [[*shape, 2] for shape in shapes]
    for shape in shapes:
        if math.prod(shape) == ranks:
            return ",".join(map(str, shape))
    raise ConfigError(
        f"TorchTPU needs the shape of this pod, and no variable here gives one of {ranks} chips. "
        "Start one process for each chip of the pod, and set TORCH_TPU_TOPOLOGY to its shape, "
        "such as 4,4,1 for a v5e-16."
    )
