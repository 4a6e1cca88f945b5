"""Start TorchTPU's runtime, on one chip or as one rank of many. A process can do that only once."""

import importlib.metadata
import os
import socket
import warnings

import torch
import torch.distributed as dist

from tpuloop.backends.layout import Layout
from tpuloop.backends.replicated import Replicated
from tpuloop.backends.torchtpu import private
from tpuloop.backends.torchtpu.autocast import mend_layer_norm
from tpuloop.backends.torchtpu.batch_norm import mend_batch_norm
from tpuloop.backends.torchtpu.device import TorchTpuDevice
from tpuloop.backends.torchtpu.topology import pod_topology
from tpuloop.distributed.cluster import pod_names
from tpuloop.distributed.group import PATIENCE, Group
from tpuloop.errors import ConfigError

_ADDRESSES, _TOPOLOGY = "TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY"
_RESTART = "Restart the process (in a notebook, the kernel), and run this before other TPU work."

# TorchTPU calls nearly all of its interface experimental. Its users cannot act on our use of it.
warnings.filterwarnings("ignore", "<TorchTpu/ApiStage/ExperimentalApi/>", module=r"tpuloop\.")


def chips() -> int:
    """This host's, without opening the runtime."""
    return private.host_chips()


def launch_environment(count: int) -> dict[str, str]:
    """The variables with which `count` new processes on this host find each other's chips."""
    if private.tpu.is_initialized():
        raise ConfigError(
            "parallel.processes needs the TPU, but this process has already opened it. "
            f"Set parallel.processes=1 to use one chip from here. Or else: {_RESTART}"
        )
    return {} if len(pod_names(os.environ)) > 1 else _one_host_environment(count)


def open_torchtpu(shard: bool, group: Group) -> Layout:
    _check_installation()
    mend_layer_norm()
    mend_batch_norm()
    if group.size == 1:
        _open_alone()
        return Layout(TorchTpuDevice(), group)
    if not private.serves_tpu(dist.group.WORLD):
        _connect_chips(group)
    if shard:
        from tpuloop.backends.sharded import Sharded  # FSDP is slow to import

        return Sharded(TorchTpuDevice(), group)
    return Replicated(TorchTpuDevice(), group)


def _check_installation() -> None:
    version = importlib.metadata.version("torch-tpu")
    if not version.startswith(private.SUPPORTED):
        raise ConfigError(
            f"tpuloop needs TorchTPU {private.SUPPORTED}x, not {version}: "
            f'pip install "torch-tpu=={private.SUPPORTED}*"'
        )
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
    on_host = int(os.environ.get("LOCAL_WORLD_SIZE", chips()))
    group.all_or_none(lambda: _check_rank(on_host))
    if on_host == group.size:
        mine = _one_host_environment(on_host) if group.rank == 0 else None
        os.environ.update(group.broadcast(mine))
    else:
        os.environ[_TOPOLOGY] = group.all_or_none(lambda: pod_topology(os.environ, group.size))
        addresses = group.all_gather(_own_address())
        if len(os.environ.get(_ADDRESSES, "").split(",")) != group.size:
            os.environ[_ADDRESSES] = ",".join(addresses)
    private.serve_tpu(dist.group.WORLD, dist.new_group(backend="tpu_dist", timeout=PATIENCE))


def _check_rank(on_host: int) -> None:
    if on_host != chips():
        raise ConfigError(
            f"{on_host} processes cannot share this host's {chips()} chips: TorchTPU needs one "
            "for each. Set parallel.processes=auto, or give torchrun that many."
        )


def _one_host_environment(count: int) -> dict[str, str]:
    """TorchTPU works these out, but only by setting them in this process."""
    before = dict(os.environ)
    os.environ.pop("JOB_COMPLETION_INDEX", None)  # which it takes for the sign of a pod
    try:
        private.tpu.distributed.set_tpu_launch_env(nproc_per_node=count)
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
