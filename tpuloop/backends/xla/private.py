"""Calls to torch_xla's private API, and the release that they fit. Replay has its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla import _XLAC
from torch_xla._internal import pjrt, tpu

from tpuloop.checkpoint.slices import HostSlice

SUPPORTED = "2.9."


# The runtime


def runtime_is_open() -> bool:
    return bool(_XLAC._xla_runtime_is_initialized())


def has_made_tensors() -> bool:
    """After the first tensor, a process cannot change between SPMD and single devices."""
    return bool(_XLAC._xla_get_spmd_config_is_locked())


def has_libtpu() -> bool:
    return bool(torch_xla._found_libtpu)


def tpu_chips() -> int:
    return int(tpu.num_available_chips())


def become_replica(local_rank: int, local_size: int) -> None:
    """What torch_xla's own launcher does in each process. On a TPU it asks the metadata server."""
    pjrt.initialize_multiprocess(local_rank, local_size)


def local_ordinals() -> list[int]:
    """The global numbers of this process's devices, in the order of its shards."""
    return [int(name.rpartition(":")[2]) for name in _XLAC._xla_get_runtime_devices()]


def has_compile_cache() -> bool:
    return bool(_XLAC._xla_computation_cache_is_initialized())


def close_loader(loader: Any) -> None:
    """End an MpDeviceLoader's threads."""
    if loader._parallel_loader is not None:
        loader._parallel_loader.close()


# Tensors and their shards


def fetch(tensors: list[Tensor]) -> list[Tensor]:
    """Host copies, in one transfer."""
    return [copy.detach() for copy in _XLAC._xla_get_cpu_tensors(tensors)] if tensors else []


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


def local_shards(tensor: Tensor) -> list[HostSlice]:
    """Each shard of which this process has the first copy, without its padding."""
    (shards,) = _XLAC._get_local_shards([tensor])
    (places,) = _XLAC._get_local_shard_replica_and_indices([tensor])
    slices = []
    for (data, _), (replica, spans) in zip(shards, places, strict=True):
        data = data[tuple(slice(span.stop - span.start) for span in spans)]
        if replica == 0 and data.numel():
            slices.append(HostSlice(tuple(span.start for span in spans), data.contiguous()))
    return slices


def from_shards(shards: list[Tensor], sharding: Any, shape: Sequence[int]) -> Tensor:
    return _XLAC._global_tensor_from_cpu_shards(shards, sharding, list(shape))


def are_pending(tensors: list[Tensor]) -> list[bool]:
    """Whether each has been traced, and not computed yet."""
    return _XLAC._check_tensor_need_materialization(tensors)


def overwrite(tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=False):
        _XLAC._replace_xla_tensor(tensor, value)
        # Without these, views such as state_dict()'s would go on showing the old values.
        torch._functionalize_commit_update(tensor)
        torch._functionalize_sync(tensor)
