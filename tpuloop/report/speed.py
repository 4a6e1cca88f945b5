"""Samples and tokens a second, and the share of the chips' peak that the model uses (MFU)."""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tpuloop.backends.base import Layout
from tpuloop.process import say
from tpuloop.state import State
from tpuloop.values import FlatTree, blank, tensors_in

Shapes = tuple[torch.Size, ...]

_MOST_COUNTS = 8  # batches of further shapes are scaled from the nearest
# TFLOP/s of dense 16-bit products for each device, as on Google's TPU pages, and in the tables of
# torchtitan or Lightning. NVIDIA's headline figures count sparsity. The first match counts.
_PEAKS = {
    "TPU v4": 275,
    "TPU v5e": 197,
    "TPU v5p": 459,
    "TPU v6e": 918,
    "TPU v7": 2307 / 2,  # a chip is two devices
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "L4": 121,
    "T4": 65,
}


class Speedometer:
    """It looks only at the shapes of batches, so it reads nothing from the device."""

    def __init__(self, state: State, layout: Layout, batch_size: int) -> None:
        self._state, self._layout, self._batch_size = state, layout, batch_size
        self._peak = peak_flops(layout.device.chip) if layout.group.rank == 0 else None
        self._flops: dict[Shapes, int] = {}
        self._counts = collections.Counter[Shapes]()  # of the micro-batches since the last row
        self._batches: dict[Shapes, Any] = {}
        self.start()

    def start(self) -> None:
        self._steps, self._since = 0, time.monotonic()
        self._counts.clear()
        self._batches.clear()

    def count(self, micro_batches: list[FlatTree]) -> None:
        self._steps += 1
        for batch in micro_batches:
            shapes = tuple([tensor.shape for tensor in batch.tensors if not tensor.is_nested])
            self._counts[shapes] += 1
            if shapes not in self._batches and len(shapes) == len(batch.tensors):
                self._batches[shapes] = batch.outline.fill(list(map(blank, batch.tensors)))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._since += time.monotonic() - began

    def row(self) -> dict[str, float]:
        """Over the steps since the last row. Empty if this launch has taken none since."""
        rate = 1 / max(time.monotonic() - self._since, 1e-9)
        row = {"speed/samples_per_s": self._steps * self._batch_size * rate} if self._steps else {}
        if tokens := self._total(lambda shapes: _tokens(self._batches[shapes])):
            row["speed/tokens_per_s"] = tokens * rate
        try:
            if self._peak and (flops := self._total(self._flops_of)):
                row["speed/mfu"] = flops * rate / (self._peak * self._layout.chips)
        except Exception as error:
            self._peak, why = None, str(error).partition("\n")[0]
            say(f"MFU is left out: the model does not run on a batch's shapes alone ({why}).")
        self.start()
        return row

    def _total(self, each: Callable[[Shapes], float]) -> float:
        return self._layout.replicas * sum(self._counts[s] * each(s) for s in self._batches)

    def _flops_of(self, shapes: Shapes) -> float:
        if shapes not in self._flops and len(self._flops) < _MOST_COUNTS:
            from tpuloop.backends.flops import count_flops

            self._flops[shapes] = count_flops(self._state.model, self._batches[shapes])
        nearest = min(self._flops, key=lambda known: abs(_size(known) - _size(shapes)))
        return self._flops.get(shapes) or self._flops[nearest] * _size(shapes) / _size(nearest)


def _size(shapes: Shapes) -> int:
    return max(1, sum(shape.numel() for shape in shapes))


def _tokens(batch: Any) -> int:
    """The places of `input_ids`, or of a first field that is a matrix of token numbers."""
    named = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if isinstance(named, Tensor):
        return named.numel()
    first = tensors_in(batch)[:1]
    return sum(t.numel() for t in first if t.dim() == 2 and t.dtype in (torch.int32, torch.int64))


def peak_flops(chip: str) -> float | None:
    """None if the chip is not known."""
    found = (peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", chip))
    return next((peak * 1e12 for peak in found), None)
