"""A pod's hosts run one program, and XLA takes that on trust. This is where it is checked."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch_xla.runtime as xr
import xxhash
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tpuloop.backends.device import Monitor
from tpuloop.backends.xla import counters, private
from tpuloop.checkpoint.slices import raw
from tpuloop.distributed.group import Group
from tpuloop.errors import ConfigError
from tpuloop.trees import Packed, fields_of, pack

_ABSENT = "missing", ""


def first_reason(hosts: Group, own: str | None) -> str | None:
    """The reason of the first host that has one, on all hosts."""
    if not hosts.all_max([own is not None])[0]:
        return None
    reasons = hosts.all_gather(own)
    rank, reason = next((n, each) for n, each in enumerate(reasons) if each is not None)
    return reason if None not in reasons else f"on rank {rank} {reason}"


# Batches


def check_batch(hosts: Group, batch: Packed) -> None:
    """Hosts may differ in their rows. All else goes into the program as if it were equal."""
    own = _describe(batch)
    digest = xxhash.xxh32_intdigest(repr(sorted(own.items())).encode()) // 2
    highest, minus_lowest = hosts.all_max([digest, -digest])
    if highest == -minus_lowest:
        return
    first, *others = hosts.all_gather(own)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            (form, value), (their_form, their_value) = (
                each.get(name, _ABSENT) for each in (first, other)
            )
            if form != their_form:
                raise ConfigError(
                    f"{name} is {form} on rank 0, but {their_form} on rank {rank}. A pod's hosts "
                    "run one program, so their batches need the same fields and shapes: pad to "
                    "one length, as tpuloop.PadCollate does."
                )
            if value != their_value:
                raise ConfigError(
                    f"{name} differs between rank 0 and rank {rank}, but it has no row for each "
                    "sample, so XLA would take it to be equal on all of a pod's hosts. Make it a "
                    "tensor with a row for each sample, or work it out from the batch in loss()."
                )


def checked(hosts: Group, monitor: Monitor, step: int, batches: list[Packed]) -> Any:
    """A monitor that checks the step's batches first."""
    for batch in batches:
        check_batch(hosts, batch)
    return monitor(step, batches)


def _describe(batch: Packed) -> dict[str, tuple[str, str]]:
    """Each field's form, and its value unless that is split over the hosts."""
    split = [tensor for tensor in batch.tensors if private.is_sharded(tensor)]
    whole = [tensor for tensor in batch.tensors if not private.is_sharded(tensor)]
    with counters.our_own_reads():
        copies = dict(zip(whole, private.fetch(whole), strict=True))
    share = xr.addressable_runtime_device_count() / xr.global_runtime_device_count()
    rows = round(len(split[0]) * share) if split else None

    described = {}
    for name, value in _fields(batch.unpack(), "batch", rows):
        if isinstance(value, Tensor):
            data = raw(copies[value].contiguous()) if value in copies else b""
            form = f"a {value.dtype} tensor of the shape {list(value.shape)}"
            described[name] = form, xxhash.xxh64_hexdigest(data)
        elif isinstance(value, np.ndarray | np.generic):
            described[name] = "a plain value", repr(value.tolist())
        elif isinstance(value, numbers.Number | str | None):
            described[name] = "a plain value", repr(value)
    return described


def _fields(value: Any, name: str, rows: int | None) -> Iterator[tuple[str, Any]]:
    """The leaves of a batch, but for what stays on the host with an item for each of its rows."""
    is_sequence = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    if is_sequence and len(value) == rows and not pack(value).tensors:
        return
    inner = fields_of(value)
    if inner is None:
        yield name, value
        return
    for key, item in inner.items():
        access = f".{key}" if dataclasses.is_dataclass(value) else f"[{key!r}]"
        yield from _fields(item, name + access, rows)


# Hooks that run on one host


@contextlib.contextmanager
def on_one_host(hook: str) -> Iterator[None]:
    """Reading a tensor that is sharded, or not computed yet, runs a program on every host."""

    def check(tensors: list[Tensor]) -> None:
        on_device = [tensor for tensor in tensors if tensor.device.type == "xla"]
        if any(map(private.is_sharded, on_device)) or any(private.are_pending(on_device)):
            raise ConfigError(
                f"{hook} reads a tensor that is sharded or has yet to be computed. That takes all "
                "of a pod's hosts, and this hook runs on rank 0 alone. Write only such files as a "
                "config or a tokenizer there, and get the weights with `tpuloop export`."
            )

    class Guard(TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            given = [*args, *(kwargs or {}).values()]
            if _goes_to_host(getattr(function, "__name__", ""), given):
                check([each for each in given if isinstance(each, Tensor)])
            return function(*args, **(kwargs or {}))

    with Guard(), private.before_each_fetch(check):
        yield


def _goes_to_host(method: str, given: list[Any]) -> bool:
    if method == "copy_":
        return bool(given[0].is_cpu)
    if method == "to":
        places = [each.device if isinstance(each, Tensor) else each for each in given[1:]]
        return any(str(place) == "cpu" for place in places if isinstance(place, str | torch.device))
    return method in counters.READING_METHODS
