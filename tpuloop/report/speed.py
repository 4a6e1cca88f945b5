"""Samples and tokens a second, and the share of the chips' peak that the model uses (MFU)."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tpuloop.backends.dry_run import blank
from tpuloop.backends.layout import Layout
from tpuloop.backends.peaks import peak_flops
from tpuloop.report.flops import count_flops
from tpuloop.state import State
from tpuloop.trees import Packed, tensors_in

Shapes = tuple[torch.Size, ...]

_MOST_COUNTS = 8  # batches of further shapes are scaled from the nearest


class Speedometer:
    """It looks only at the shapes of batches, so it reads nothing from the device."""

    def __init__(
        self, state: State, layout: Layout, batch_size: int, say: Callable[[str], None]
    ) -> None:
        self._state, self._layout, self._batch_size, self._say = state, layout, batch_size, say
        self._peak = peak_flops(layout.device.chip) if layout.group.rank == 0 else None
        self._flops: dict[Shapes, int] = {}
        self._counts = collections.Counter[Shapes]()  # of the micro-batches since the last row
        self._batches: dict[Shapes, Any] = {}
        self.start()

    def start(self) -> None:
        self._steps, self._since = 0, time.monotonic()
        self._counts.clear()
        self._batches.clear()

    def count(self, micro_batches: list[Packed]) -> None:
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
            self._say(f"MFU is left out: the model does not run on a batch's shapes alone ({why}).")
        self.start()
        return row

    def _total(self, each: Callable[[Shapes], float]) -> float:
        return self._layout.replicas * sum(self._counts[s] * each(s) for s in self._batches)

    def _flops_of(self, shapes: Shapes) -> float:
        if shapes not in self._flops and len(self._flops) < _MOST_COUNTS:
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
