"""Start XLA's runtime in the layout that was asked for. A process can do that only once."""

import os
import socket
from collections.abc import Sequence

import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor

from tpuloop.backends.base import Layout
from tpuloop.backends.replicated import Replicated
from tpuloop.backends.xla import private
from tpuloop.backends.xla.device import XlaDevice
from tpuloop.backends.xla.spmd import Spmd
from tpuloop.distributed import cluster
from tpuloop.distributed.group import Group, meet_pod
from tpuloop.errors import ConfigError

_RESTART = "Restart the process (in a notebook, the kernel), and run this before other XLA work."
# A save waits for all the graphs that the TPU has been given. torch_xla allows 32, which can take
# longer than the notice of a preemption. One that runs and one that waits keep the chips busy.
_GRAPHS_AHEAD = 2

_opened_as: str | None = None  # on a TPU: which chips this process has taken


def open_xla(index: int | None, shard: bool, group: Group) -> Layout:
    os.environ.setdefault("XLA_TPU_MAX_INFLIGHT_COMPUTATIONS", str(_GRAPHS_AHEAD))
    if group.size > 1:
        layout = _process_per_chip(shard, group)
    else:
        layout = _all_chips(shard) if index is None else _one_chip(index)
    _enable_backward(layout.device.torch_device)
    return layout


def check_can_launch() -> None:
    """A TPU belongs to the process that opened it, so ranks started here would find it busy."""
    if _on_tpu() and private.runtime_is_open():
        raise ConfigError(
            "parallel.processes needs the TPU, but this process has already opened it. "
            f"Set parallel.processes=1 to use all chips from here. Or else: {_RESTART}"
        )


def _enable_backward(device: torch.device) -> None:
    """Autograd starts a thread for each device at a process's first backward pass, and only then.

    If that came before XLA's runtime was open, XLA has none, so its passes must run on this one.
    """
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.zeros((), device=device, requires_grad=True).neg().backward()  # traced, not run
    except RuntimeError as error:
        if "device_ready_queues_" not in str(error):
            raise
        torch.autograd.set_multithreading_enabled(False)


def _all_chips(shard: bool) -> Layout:
    if _on_tpu():
        _take_tpu("all chips", strict=False)
    if xr.global_runtime_device_count() == 1:
        return Layout(XlaDevice(), Group())
    if not xr.is_spmd():
        if private.has_made_tensors():
            raise ConfigError(
                "device: xla runs SPMD over all chips, but this process has already used XLA "
                f"without SPMD. Set device=xla:0 to use one chip. Or else: {_RESTART}"
            )
        xr.use_spmd()
    if xr.process_count() == 1:
        return Spmd(XlaDevice(), Group(), shard)
    hosts = meet_pod(xr.process_index(), xr.process_count(), private.first_host_address)
    return Spmd(XlaDevice(hosts=hosts), hosts, shard)


def _one_chip(index: int) -> Layout:
    if xr.is_spmd():
        raise ConfigError(
            f"device: xla:{index} is one chip, but this process has already used SPMD over all "
            f"of them. Set device=xla. Or else: {_RESTART}"
        )
    count = private.tpu_chips() if _on_tpu() else xr.addressable_runtime_device_count()
    if index >= count:
        raise ConfigError(f"device: there is no xla:{index}; this host has {count}, from xla:0 on")
    if not _on_tpu():
        return Layout(XlaDevice(index), Group())
    if _take_tpu(f"chip {index}"):
        with socket.socket() as probe:  # runs that share a host must not share a port
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        os.environ.update(
            TPU_VISIBLE_CHIPS=str(index),
            TPU_CHIPS_PER_PROCESS_BOUNDS="1,1,1",
            TPU_PROCESS_BOUNDS="1,1,1",
            TPU_PROCESS_ADDRESSES=f"localhost:{port}",
            TPU_PROCESS_PORT=str(port),
            CLOUD_TPU_TASK_ID="0",
        )
    return Layout(XlaDevice(), Group())


def _process_per_chip(shard: bool, group: Group) -> Layout:
    if shard or xr.is_spmd():
        raise ConfigError(
            "parallel.shard on XLA needs SPMD, which runs one process on each host: "
            "leave parallel.processes at 1, and do not use torchrun"
        )
    if not _on_tpu():
        return ReplicasOverHost(XlaDevice(), group)

    place = cluster.rank_info(os.environ)
    local_rank, local_size = place.local_rank, place.local_size
    if local_size != private.tpu_chips():
        raise ConfigError(
            f"{local_size} processes cannot share this host's {private.tpu_chips()} chips. "
            "Start one for each chip, or run the plain command, without torchrun, for SPMD."
        )
    if _take_tpu(f"chip {local_rank} as a replica"):
        if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
            os.environ.pop("TPU_PROCESS_ADDRESSES", None)
            os.environ.pop("CLOUD_TPU_TASK_ID", None)
        private.become_replica(local_rank, local_size)
    if xr.addressable_runtime_device_count() > 1:
        raise ConfigError("TPU v2 and v3 have two devices on a chip: use parallel.processes=1")
    if xr.world_size() > group.size:
        raise ConfigError(
            f"this TPU has {xr.world_size()} chips, but only {group.size} processes were "
            "started together. On a pod, use torchrun or parallel.processes=1 on every host."
        )
    if xr.world_size() == group.size:
        return ReplicasInGraph(XlaDevice(), group)
    return ReplicasOverHost(XlaDevice(), group)


def _take_tpu(wanted: str, strict: bool = True) -> bool:
    """Claim the TPU, or refuse if it is open in another layout. True if it is not open yet."""
    global _opened_as
    fresh = not private.runtime_is_open()
    if not fresh and _opened_as != wanted and (strict or _opened_as is not None):
        raise ConfigError(
            f"device: this process has already opened the TPU for {_opened_as or 'other work'}, "
            f"and cannot change to {wanted}. {_RESTART}"
        )
    _opened_as = wanted
    return fresh


def _on_tpu() -> bool:
    return bool(xr.device_type() == "TPU")


class ReplicasInGraph(Replicated):
    """Processes that XLA knows as its replicas, so that they meet inside the graph."""

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        """All must reduce the same tensors. Which ones have a gradient is known on the host."""
        used = self.group.all_max([parameter.grad is not None for parameter in parameters])
        for parameter, is_used in zip(parameters, used, strict=True):
            if is_used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if grads:
            xm.all_reduce(xm.REDUCE_SUM, grads, scale=1 / self.replicas)

    def all_mean(self, tensor: Tensor) -> Tensor:
        return xm.all_reduce(xm.REDUCE_SUM, tensor, scale=1 / self.replicas)

    def _all_sum(self, tensor: Tensor) -> Tensor:
        return xm.all_reduce(xm.REDUCE_SUM, tensor)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        device = self.device.torch_device
        # Every replica must run the same graph, so which one is first is data, not a branch.
        (first,) = xm.send_cpu_data_to_device([torch.tensor(self.replica == 0)], device)
        mine = torch.where(first, tensor, torch.zeros_like(tensor))
        summable = mine.int() if mine.dtype is torch.bool else mine
        return xm.all_reduce(xm.REDUCE_SUM, summable).to(tensor.dtype)


class ReplicasOverHost(Replicated):
    """Processes that XLA sees as unrelated, as on its CPU device. They meet over the host group."""

    def reduce_gradients(self, parameters: Sequence[Tensor]) -> None:
        self.device.sync()
        with private.our_own_reads():
            super().reduce_gradients(parameters)

    def all_mean(self, tensor: Tensor) -> Tensor:
        return super().all_mean(self._on_host(tensor)).to(tensor.device)

    def _all_sum(self, tensor: Tensor) -> Tensor:
        on_host = tensor if tensor.is_cpu else self._on_host(tensor)
        return super()._all_sum(on_host).to(tensor.device)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        return super()._broadcast(self._on_host(tensor)).to(tensor.device)

    def _on_host(self, tensor: Tensor) -> Tensor:
        self.device.sync()
        with private.our_own_reads():
            return tensor.cpu()
