"""Call the engine's `prepare` hook, and put its results where a batch would be."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from tpuloop.backends.base import Backend
from tpuloop.data.seeding import Purpose
from tpuloop.errors import Error
from tpuloop.training.step import Stepper
from tpuloop.values import FlatTree, flatten


def prepared(
    engine: Any, backend: Backend, stepper: Stepper, batch: FlatTree, taken: int
) -> FlatTree:
    """`taken` is the number of this micro-batch in its step."""
    layout = backend.layout
    backend.seed(Purpose.PREPARE, engine.state.step, taken, layout.replica)
    layout.check_batch(batch)
    layout.begin_micro_batch()
    try:
        with (
            stepper.logging_ahead(taken),
            torch.no_grad(),
            backend.autocast(),
            layout.quick_reads(),
        ):
            result = engine.prepare(batch.unflatten())
    finally:
        layout.end_passes()
    if result is None:
        raise Error("prepare() should return the batch that loss() gets, and returned nothing")
    flat = flatten(result)
    if flat.tensors and not any(tensor.numel() for tensor in flat.tensors):
        raise Error("prepare() returned no rows. To train on none, give loss() a weight of 0.")
    backend.sync(engine.state.tensors)
    return flat._replace(tensors=_spread(flat.tensors, backend))


def _spread(tensors: list[Tensor], backend: Backend) -> list[Tensor]:
    """On XLA they go by the host, so that no graph depends on how they were made."""
    layout, device = backend.layout, backend.device
    rows = next((len(tensor) for tensor in tensors if tensor.dim()), 0)
    if backend.is_pod:
        if rows % layout.chips:
            raise Error(f"prepare() returned {rows} rows, which {layout.chips} chips cannot share")
        tensors = [layout.own_rows(t) if t.shape[:1] == (rows,) else t for t in tensors]
        rows //= backend.group.size
    tensors = device.read(tensors) if device.type == "xla" else [t.detach() for t in tensors]
    with contextlib.closing(backend.to_device(iter([tensors]), rows, ahead=False)) as sent:
        return next(sent)
