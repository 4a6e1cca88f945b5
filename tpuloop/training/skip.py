"""`train.skip`: decide, on the device and alike on all ranks, whether a step may change weights."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends.base import Layout
from tpuloop.state import SKIP_NORMS, State, saved_buffers
from tpuloop.training.scalars import LossRecord

_WINDOW, _FEWEST, _DEVIATIONS = 128, 64, 6
_LEAST_DEVIATION = 0.01  # of the mean, or rounding would be a spike among equal norms


class Skipper:
    def __init__(self, spikes: bool, state: State, layout: Layout) -> None:
        self._spikes, self._state, self._layout = spikes, state, layout
        self._norms: dict[str, Tensor] = {}  # each optimizer's latest, with -1 for none yet
        self.goes_ahead: Tensor | None = None  # in the current step, once it has been judged

    def track(self) -> None:
        """After `setup`, when the optimizers are known."""
        if self._spikes:
            names = [k for k, v in self._state.entries().items() if isinstance(v, Optimizer)]
            device = self._layout.device.torch_device
            self._norms = {name: torch.full([_WINDOW], -1.0).to(device) for name in names}
            self._state.track(SKIP_NORMS, self)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._norms)

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        for name in self._norms.keys() & saved.keys():
            self._norms[name] = saved[name].to(self._norms[name].device)

    def judge(self, name: str, norms: Sequence[Tensor], losses: Sequence[LossRecord]) -> Tensor:
        """Whether the optimizer `name` may step. `norms` has its own, and then any others."""
        finite = torch.stack([norm.float() for norm in norms]).isfinite().all()
        for record in losses:
            is_empty = record.counts is not None and record.counts == 0  # which does no harm
            finite = finite & (record.values["loss"].isfinite() | is_empty)
        if self._layout.replicas > 1:
            finite = self._layout.all_mean((~finite).float()) == 0
        good = finite & self._is_usual(name, norms[0].float(), finite) if self._spikes else finite
        self.goes_ahead = good if self.goes_ahead is None else good & self.goes_ahead
        return self.goes_ahead

    def _is_usual(self, name: str, norm: Tensor, finite: Tensor) -> Tensor:
        """A spike is remembered as the limit: it hides no later one, and a lasting rise passes."""
        recent = self._norms[name]
        known = (recent >= 0).float()
        count = known.sum().clamp(min=1)
        mean = (recent * known).sum() / count
        deviation = (((recent - mean) * known).square().sum() / count).sqrt()
        limit = mean + _DEVIATIONS * torch.maximum(deviation, _LEAST_DEVIATION * mean)
        limit = torch.where((count >= _FEWEST) & (mean > 0), limit, math.inf)
        moved_on = torch.cat([recent[1:], torch.minimum(norm, limit)[None]])
        recent.copy_(torch.where(finite, moved_on, recent))
        return norm <= limit

    @contextlib.contextmanager
    def guarding(
        self, buffers: list[Tensor] | None, skips_on_device: bool, facts: Mapping[str, Any]
    ) -> Iterator[None]:
        """Puts the buffers back after a skipped update. `skips_on_device` reads no flag."""
        buffers = self.copy_buffers() if buffers is None else buffers
        self.goes_ahead = None
        yield
        goes_ahead, self.goes_ahead = self.goes_ahead, None
        if skips_on_device and goes_ahead is not None:
            self._restore_buffers(buffers, goes_ahead)
        elif facts.get("skipped"):
            self._restore_buffers(buffers)

    def has_buffers(self) -> bool:
        return bool(saved_buffers(self._state.submodules))

    def copy_buffers(self) -> list[Tensor]:
        return [
            table[name].detach().clone() for table, name in saved_buffers(self._state.submodules)
        ]

    @torch.no_grad()
    def _restore_buffers(self, copies: list[Tensor], goes_ahead: Tensor | None = None) -> None:
        """Put the copies back. With a flag, the device does so only if that is false."""
        for (table, name), copy in zip(saved_buffers(self._state.submodules), copies, strict=False):
            if table[name].shape != copy.shape:
                table[name] = copy if goes_ahead is None else table[name]
            elif goes_ahead is None:
                table[name].copy_(copy)
            else:
                table[name].copy_(torch.where(goes_ahead, table[name], copy.to(table[name].dtype)))
