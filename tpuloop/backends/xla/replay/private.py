"""Private calls that capture a graph and run it again, as torch_xla's own Dynamo bridge does."""

import torch
from torch import Tensor
from torch_xla import _XLAC

from tpuloop.backends.xla.private import send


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
