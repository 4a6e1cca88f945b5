"""Make the gradients of several losses those of one large batch.

Each loss's gradients are multiplied by its weight as they are added up. They are divided by the
sum of the weights once all are known. Nothing here reads from an accelerator.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from tpuloop.backends.layout import Layout
from tpuloop.process import NO_CONTEXT
from tpuloop.training.scalars import LossRecord


class Weighting:
    def __init__(self, layout: Layout, accumulate: int, is_default_update: bool) -> None:
        self._layout, self._accumulate = layout, accumulate
        self._device = layout.device.torch_device
        self._is_split = accumulate > 1 or layout.replicas > 1
        # A step with a single loss needs no weights: its mean is the whole batch's already.
        self._uses_weights = self._is_split or not is_default_update
        self._divisors: dict[Tensor, Tensor] = {}  # of the parameters divided in this round

    def share(self, masks: list[Tensor]) -> Tensor | None:
        """How much of a batch was scored. Unlike a count, a share of 1 changes no bit."""
        if all(mask.is_cpu and mask.all() for mask in masks):
            return None
        scored = torch.cat(masks) if len(masks) > 1 else masks[0]
        return scored.sum() / len(scored) if self._is_split else scored.any()

    def applies(self, records: Sequence[LossRecord]) -> bool:
        return any(self._factor(record) is not None for record in records)

    def backward(
        self,
        loss: Tensor,
        record: LossRecord,
        parameters: Sequence[Tensor],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        factor = self._factor(record)
        if record.weight is None and self._accumulate > 1:
            loss = loss / self._accumulate
        changes: list[Callable[[Tensor], Tensor]] = []
        if factor is not None and scaler:  # the loss times its tokens would overflow fp16
            parts = 1 if record.weight is None else self._accumulate
            loss = loss / parts
            changes.append(lambda grad: grad * (factor * parts))
        elif factor is not None:
            loss = loss.float() * factor
        if (count := factor if record.weight is None else record.weight) is not None:
            is_empty = torch.as_tensor(count == 0)
            if not is_empty.is_cpu or is_empty:
                changes.append(functools.partial(_zero_if, is_empty.to(self._device)))
        with _hooked(self._layout.leaves(parameters), changes) if changes else NO_CONTEXT:
            self._layout.backward(scaler.scale(loss) if scaler else loss)

    def divide(
        self, parameters: Sequence[Tensor], records: Sequence[LossRecord], by_share: bool
    ) -> None:
        """Every replica must call this, even one with no `records`."""
        factors = [1.0 if factor is None else factor for factor in map(self._factor, records)]
        zero = torch.zeros((), device=self._device)
        total = self._layout.all_mean(sum(factors, zero).float())  # type: ignore[union-attr]
        if by_share:  # each loss was divided by train.accumulate already
            total = total / self._layout.all_mean(zero + len(records))
        total = torch.where(total > 0, total, 1.0)
        for parameter in parameters:
            if parameter.grad is not None and parameter not in self._divisors:
                parameter.grad.div_(total)
                self._divisors[parameter] = total

    def undivide(self) -> None:
        """So that more losses can be added."""
        for parameter, divisor in self._divisors.items():
            if parameter.grad is not None:
                parameter.grad.mul_(divisor)
        self.reset()

    def reset(self) -> None:
        self._divisors = {}

    def _factor(self, record: LossRecord) -> Any:
        """What a loss's gradients are multiplied by, if anything."""
        if record.weight is None:
            return record.share if self._is_split else None
        return record.weight if self._uses_weights else None


@contextmanager
def _hooked(leaves: Sequence[Tensor], changes: list[Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Change one backward pass's gradients before they are added to `.grad`."""

    def hook(grad: Tensor | None) -> Tensor | None:
        for change in changes:
            grad = None if grad is None else change(grad)
        return grad

    with ExitStack() as stack:
        for leaf in leaves:
            if leaf.requires_grad:
                stack.enter_context(leaf.register_hook(hook))
        yield


def _zero_if(is_empty: Tensor, grad: Tensor) -> Tensor:
    """A mean of nothing may have NaN gradients, and a factor of 0 would leave them so."""
    if grad.is_sparse:
        grad = grad.coalesce()
        grad.values().masked_fill_(is_empty, 0)
        return grad
    return grad.masked_fill(is_empty, 0)
