"""Calls to torch_xla's private API, and to its counters."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla import _XLAC
from torch_xla._internal import pjrt, tpu

from tpuloop.checkpoint.slices import HostSlice
from tpuloop.errors import some

_HOST_READ = "aten::_local_scalar_dense"  # .item()
_own_transfers = 0

# What this file calls in `_XLAC`. A release is used if it has these, whatever its number.
FOR_TRAINING = """
_xla_runtime_is_initialized _xla_get_spmd_config_is_locked _xla_get_runtime_devices
_xla_tensors_from_aten _xla_get_cpu_tensors _get_xla_tensor_debug_info _get_xla_sharding_spec
_xla_mark_sharding _get_xla_op_sharding _xla_wait_device_ops _get_local_shards
_get_local_shard_replica_and_indices _global_tensor_from_cpu_shards
_check_tensor_need_materialization _replace_xla_tensor _xla_computation_cache_is_initialized
"""
FOR_REPLAY = """
_xla_get_tensor_id _run_cached_graph _get_tensors_handle _get_tensors_xla_device_data_node
_get_seed_info_id _set_buffer_donation _xla_get_enable_alias_with_buffer_donor_config
_xla_set_enable_alias_with_buffer_donor_config _get_graph_hash _xla_warm_up_cache
"""


def lacking(names: str) -> str:
    return some(name for name in names.split() if not hasattr(_XLAC, name))


# The runtime


def runtime_is_open() -> bool:
    return bool(_XLAC._xla_runtime_is_initialized())


def has_made_tensors() -> bool:
    """After the first tensor, a process cannot change between SPMD and single devices."""
    return bool(_XLAC._xla_get_spmd_config_is_locked())


def tpu_chips() -> int:
    return int(tpu.num_available_chips())


def become_replica(local_rank: int, local_size: int) -> None:
    """What torch_xla's own launcher does in each process. On a TPU it asks the metadata server."""
    pjrt.initialize_multiprocess(local_rank, local_size)


def first_host_address() -> str:
    """That of a pod's process 0. On a TPU it may ask the metadata server."""
    return str(tpu.discover_master_worker_ip())


def local_ordinals() -> list[int]:
    """The global numbers of this process's devices, in the order of its shards."""
    return [int(name.rpartition(":")[2]) for name in _XLAC._xla_get_runtime_devices()]


def has_compile_cache() -> bool:
    return bool(_XLAC._xla_computation_cache_is_initialized())


def has_step_closures() -> bool:
    """Those of `xm.add_step_closure`, which wait for a sync."""
    context = vars(xm._get_device_context())
    return bool(context.get("step_closures") or context.get("async_step_closures"))


def close_loader(loader: Any) -> None:
    """End an MpDeviceLoader's threads."""
    if loader._parallel_loader is not None:
        loader._parallel_loader.close()


# Tensors and their shards


def send(tensors: list[Tensor], device: str) -> list[Tensor]:
    """Host tensors, all at once, and each to a buffer of its own."""
    return _XLAC._xla_tensors_from_aten(tensors, [device] * len(tensors), None) if tensors else []


def fetch(tensors: list[Tensor]) -> list[Tensor]:
    """Host copies. Those of unsharded tensors come in one transfer.

    XLA would gather a sharded tensor on the devices, with a program that it compiles every time.
    """
    joined = {
        number: join_local_shards(tensor)
        for number, tensor in enumerate(tensors)
        if is_sharded(tensor) and xr.process_count() == 1 and not is_pending(tensor)
    }
    rest = [tensor for number, tensor in enumerate(tensors) if number not in joined]
    copies = iter(_XLAC._xla_get_cpu_tensors(rest) if rest else [])
    return [joined[n] if n in joined else next(copies).detach() for n in range(len(tensors))]


def plain_copies(tensors: list[Tensor]) -> list[Tensor]:
    """Those that `copy_` has pointed at another tensor's memory since the last sync."""
    copies = []
    for tensor, pending in zip(tensors, are_pending(tensors), strict=True):
        text = "" if pending else _XLAC._get_xla_tensor_debug_info(tensor)
        if "XLAData: None" in text and "xla::device_data" in text:
            copies.append(tensor)
    return copies


def sharding_of(tensor: Tensor) -> str:
    """In XLA's notation, such as {devices=[2,1]0,1}."""
    return _XLAC._get_xla_sharding_spec(tensor)


def is_sharded(tensor: Tensor) -> bool:
    return "devices=" in sharding_of(tensor)


def mark_sharding(tensor: Tensor, sharding: Any) -> None:
    """The public call imports JAX where that is installed, and in 2.8 warns where it is not."""
    _XLAC._xla_mark_sharding(tensor, sharding)


def zeros_sharded_like(tensor: Tensor) -> Tensor:
    """XLA would give every chip the whole of a plain `zeros_like`."""
    zeros = torch.zeros_like(tensor)
    if is_sharded(tensor):
        mark_sharding(zeros, _XLAC._get_xla_op_sharding(tensor))
    return zeros


def local_shards(tensor: Tensor) -> list[HostSlice]:
    """Each shard of which this process has the first copy, without its padding."""
    _XLAC._xla_wait_device_ops([])  # or it fails on a tensor that is still being computed
    (shards,) = _XLAC._get_local_shards([tensor])
    (places,) = _XLAC._get_local_shard_replica_and_indices([tensor])
    slices = []
    for (data, _), (replica, spans) in zip(shards, places, strict=True):
        data = data[tuple(slice(span.stop - span.start) for span in spans)]
        if replica == 0 and data.numel():
            slices.append(HostSlice(tuple(span.start for span in spans), data.contiguous()))
    return slices


def join_local_shards(tensor: Tensor) -> Tensor:
    """A host tensor of the whole shape. What other processes hold of it is left unset."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for start, data in local_shards(tensor):
        spans = (slice(first, first + size) for first, size in zip(start, data.shape, strict=True))
        whole[tuple(spans)] = data
    return whole


def from_shards(shards: list[Tensor], sharding: Any, shape: Sequence[int]) -> Tensor:
    return _XLAC._global_tensor_from_cpu_shards(shards, sharding, list(shape))


def are_pending(tensors: list[Tensor]) -> list[bool]:
    """Whether each has been traced, and not computed yet."""
    return _XLAC._check_tensor_need_materialization(tensors)


def is_pending(tensor: Tensor) -> bool:
    return are_pending([tensor])[0]


def overwrite(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=False):
        _XLAC._replace_xla_tensor(tensor, value)
        # Without these, views such as state_dict()'s would go on showing the old values.
        torch._functionalize_commit_update(tensor)
        torch._functionalize_sync(tensor)
    if any(pending := are_pending(tensors)):
        for tensor, value, waits in zip(tensors, values, pending, strict=False):
            if waits and not tensor._is_view():  # its `.data` was set to a view of another
                tensor.data = value


# Capturing a graph and running it again, as torch_xla's own Dynamo bridge does


def tensor_id(tensor: Tensor) -> int:
    return _XLAC._xla_get_tensor_id(tensor)


def run_graph(name: bytes, inputs: list[Tensor]) -> list[Tensor]:
    return _XLAC._run_cached_graph(name, inputs)


def buffers(tensors: list[Tensor]) -> list[int]:
    """What identifies each tensor's memory. Ids would not do: under SPMD, looking changes them."""
    _XLAC._xla_wait_device_ops([])
    return _XLAC._get_tensors_handle(tensors)


def _device_data(tensors: list[Tensor]) -> tuple[list[int], list[Tensor]]:
    _XLAC._xla_wait_device_ops([])  # or it crashes on a tensor that is still being computed
    return _XLAC._get_tensors_xla_device_data_node(tensors)


def graph_inputs(outputs: list[Tensor]) -> list[tuple[int | None, Tensor]]:
    """The device data that `outputs` are computed from, with its buffer, or None for a seed."""
    ids, values = _device_data(outputs)
    seed = _XLAC._get_seed_info_id()
    found = zip(ids, buffers(values), values, strict=True)
    return [(None if id_ == seed else buffer, value) for id_, buffer, value in found]


def twin(tensor: Tensor) -> Tensor:
    """Another tensor in the same memory, which does not follow changes to the first."""
    _, (value,) = _device_data([tensor])
    return value


def graph_hash(outputs: list[Tensor], donated: list[Tensor], compile_it: bool) -> bytes:
    """Name the graph. It will write its outputs into the `donated` inputs' memory."""
    for tensor in donated:
        _XLAC._set_buffer_donation(tensor, True)
    before = _XLAC._xla_get_enable_alias_with_buffer_donor_config()
    _XLAC._xla_set_enable_alias_with_buffer_donor_config(True)
    try:
        name = _XLAC._get_graph_hash(outputs)
        if compile_it:
            _XLAC._xla_warm_up_cache(outputs, [])
        return name
    finally:
        _XLAC._xla_set_enable_alias_with_buffer_donor_config(before)
        for tensor in donated:
            _XLAC._set_buffer_donation(tensor, False)


def on_device(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Send those that are on the host, all at once, and each to a buffer of its own."""
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    sent = iter(send(on_host, str(device)))
    return [next(sent) if tensor.is_cpu else tensor for tensor in tensors]


# What XLA has done so far


class Counts(NamedTuple):
    compile_s: float
    reads: int
    syncs: int
    on_host: dict[str, int]  # operations that XLA lacks

    def fallbacks_since(self, before: "Counts") -> list[str]:
        return [name for name, count in self.on_host.items() if count > before.on_host.get(name, 0)]


def compiles() -> int:
    return metrics.counter_value("UncachedCompile") or 0


def activity() -> int:
    """Any operation makes a tensor, or changes one in place, or copies into one."""
    names = "CreateXlaTensor", "xla::_propagate_xla_data", "xla::_copy_from"
    return sum([metrics.counter_value(name) or 0 for name in names])


def read_counts() -> Counts:
    names = metrics.counter_names()
    on_host = {name: metrics.counter_value(name) for name in names if name.startswith("aten::")}
    _, nanoseconds, *_ = metrics.metric_data("CompileTime") or (0, 0)
    reads = _transfers() + on_host.pop(_HOST_READ, 0)
    return Counts(nanoseconds / 1e9, reads, metrics.counter_value("MarkStep") or 0, on_host)


@contextlib.contextmanager
def our_own_reads() -> Iterator[None]:
    """Transfers in here are tpuloop's, and no fault of the user's step."""
    global _own_transfers
    before = _transfers()
    yield
    _own_transfers += _transfers() - before


def _transfers() -> int:
    count, *_ = metrics.metric_data("TransferFromDeviceTime") or (0,)
    return count - _own_transfers
