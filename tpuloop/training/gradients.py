"""Make the sum of a step's backward passes the gradient of one large batch.

Each loss's gradients are multiplied by its weight as they are added up. To finish them is to
average them over the ranks, divide them by the sum of the weights, and take out fp16's scale.

The default update finishes them in `optimizer_step`. A user's may look at `.grad` before then, so
there they are finished after the last micro-batch, and that is undone if another pass follows.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends.base import Layout, gradients, local_values
from tpuloop.config.schema import Train
from tpuloop.errors import Error
from tpuloop.process import NO_CONTEXT, warn_once
from tpuloop.state import State, parameters_of
from tpuloop.training.scalars import LossRecord

_MIXED = "some losses of one optimizer step have a weight, and some have none"


class _Agreement(NamedTuple):
    """Each says whether that holds on any rank, since a rank may have no loss."""

    wants_finish: bool
    is_weighted: bool
    has_weights: bool
    lacks_weights: bool
    is_edited: bool  # the optimizer's gradients, since they were finished


class Gradients:
    """A round is some backward passes, and then optimizer steps. A GAN's update has two."""

    def __init__(
        self, state: State, layout: Layout, config: Train, has_custom_update: bool
    ) -> None:
        self._state, self._layout, self._accumulate = state, layout, config.accumulate
        self._device, self._has_custom_update = layout.device.torch_device, has_custom_update
        self._is_split = config.accumulate > 1 or layout.replicas > 1
        self.scaler = (
            torch.amp.GradScaler(layout.device.type) if config.precision == "fp16" else None
        )
        self.round, self.has_stepped = 0, False
        self.losses: list[LossRecord] = []  # of this round
        self._finished: dict[Tensor, None] = {}  # the parameters whose gradients are true
        self._divisors: dict[Tensor, Tensor] = {}
        # On the CPU: each gradient before it was finished, and after. Undoing then changes no bit.
        self._copies: dict[Tensor, tuple[Tensor | None, Tensor]] = {}
        self._versions: list[tuple[int, int]] = []  # of the gradients, as the last pass left them

    # Adding gradients up

    def share(self, masks: list[Tensor]) -> Tensor | None:
        """How much of a batch was scored. Unlike a count, a share of 1 changes no bit."""
        if all(mask.is_cpu and mask.all() for mask in masks):
            return None
        scored = torch.cat(masks) if len(masks) > 1 else masks[0]
        return scored.sum() / len(scored) if self._is_split else scored.any()

    def backward(self, loss: Tensor, record: LossRecord) -> None:
        if self.losses and (self.losses[0].weight is None) != (record.weight is None):
            raise Error(_MIXED)
        self.losses.append(record)
        self.warn_if_modified()
        factor, scaler = self._factor(record), self.scaler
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
        with (
            _hooked(self._layout.leaves(self._state.parameters), changes) if changes else NO_CONTEXT
        ):
            self._layout.backward(scaler.scale(loss) if scaler else loss)

    def _factor(self, record: LossRecord) -> Any:
        """What a loss's gradients are multiplied by, if anything. A step's only loss needs none."""
        if record.weight is None:
            return record.share if self._is_split else None
        return record.weight if self._is_split or self._has_custom_update else None

    def _is_weighted(self) -> bool:
        return any(self._factor(record) is not None for record in self.losses)

    # Finishing them

    def finish_for(self, optimizer: Optimizer) -> None:
        """Before its step. Under fp16 the scaler has then looked at the gradients."""
        agreed, parameters = self._meet(optimizer), parameters_of(optimizer)
        if agreed.is_edited or any(p.requires_grad and p not in self._finished for p in parameters):
            self._layout.reduce_gradients(parameters)  # the all-reduce
        self._layout.release()  # gathered weights would go stale at the optimizer's step
        if agreed.is_weighted:
            self._divide([p for p in parameters if p not in self._finished], agreed.lacks_weights)
        if self.scaler:
            self._rescale([each for each in parameters if each in self._finished])
            self.scaler.unscale_(optimizer)
        for parameter in parameters:
            self._finished[parameter] = None
            self._copies.pop(parameter, None)

    def end_update(self) -> None:
        if self._has_custom_update and self._layout.replicas > 1:
            self._meet(None)
        self._end_round()

    def _end_round(self) -> None:
        """Clear all gradients: no checkpoint holds them, and one loss's must not reach another."""
        for parameter in self._state.parameters:
            parameter.grad = None
        if self.scaler and self.has_stepped:
            self.scaler.update()
        self.round, self.has_stepped, self.losses, self._versions = self.round + 1, False, [], []
        self._finished, self._divisors, self._copies = {}, {}, {}

    def _divide(self, parameters: Sequence[Tensor], by_share: bool) -> None:
        """Every replica must call this, even one with no loss. Nothing is read from the device."""
        factors = [1.0 if factor is None else factor for factor in map(self._factor, self.losses)]
        zero = torch.zeros((), device=self._device)
        total = self._layout.all_mean(sum(factors, zero).float())  # type: ignore[union-attr]
        if by_share:  # each loss was divided by train.accumulate already
            total = total / self._layout.all_mean(zero + len(factors))
        total = torch.where(total > 0, total, 1.0)
        for parameter in parameters:
            if parameter.grad is not None and parameter not in self._divisors:
                parameter.grad.div_(total)
                self._divisors[parameter] = total

    def _meet(self, optimizer: Optimizer | None) -> _Agreement:
        """Wait for all ranks to come to this optimizer's step, or to the end of the update."""
        while True:
            agreed, used = self._agree(optimizer, wants_finish=False)
            if not agreed.wants_finish:
                return agreed
            self.resume_accumulation()  # another rank has made more backward passes than this one
            self._finish_all(agreed, used)

    def _agree(
        self, optimizer: Optimizer | None, wants_finish: bool
    ) -> tuple[_Agreement, list[int]]:
        """Also returns, for each of `_groups`, whether any rank has gradients for it."""
        has_weights = [each.weight is not None for each in self.losses]
        flags = [wants_finish, self._is_weighted(), any(has_weights), not all(has_weights)]
        if self._layout.replicas == 1:
            return _Agreement(*[*flags, bool(self._finished)]), []
        self._layout.end_passes()
        own = parameters_of(optimizer) if optimizer and self._finished else []
        flags.append(not all(self._is_unedited(each) for each in own if each in self._finished))
        number = [None, *self._state.optimizers.values()].index(optimizer)
        used = [bool(gradients(each)) for each in self._groups()]
        last, minus_first, *rest = self._layout.group.all_max([number, -number, *flags, *used])
        agreed = _Agreement(*map(bool, rest[: len(flags)]))
        if last != -minus_first and not agreed.wants_finish:
            raise Error(
                "the ranks do not make the same calls to optimizer_step(). All must, since it "
                "averages their gradients: make the choice alike on all ranks."
            )
        if agreed.has_weights and agreed.lacks_weights:
            raise Error(_MIXED)
        return agreed, rest[len(flags) :]

    # The rest serves an update of the user's

    def after_micro_batch(self, is_last: bool) -> None:
        if is_last:
            self._finish_all(*self._agree(None, wants_finish=True))
        else:
            self._versions = self._current_versions()

    def resume_accumulation(self) -> None:
        """Before a backward pass: undo the finishing, so that more gradients can be added.

        The all-reduce can stay, because averaging equal values changes nothing.
        """
        if self.has_stepped or (self._finished and self._are_cleared()):
            self._end_round()
        unedited = {p: raw for p, (raw, _) in self._copies.items() if self._is_unedited(p)}
        for parameter, divisor in self._divisors.items():
            if parameter.grad is not None:
                parameter.grad.mul_(divisor)
        self._rescale(self._finished)
        for parameter, raw in unedited.items():
            parameter.grad = raw
        if self._finished:
            self._versions = self._current_versions()
        self._finished, self._divisors, self._copies = {}, {}, {}

    def warn_if_modified(self) -> None:
        """Warn if something other than `backward` has changed gradients that are not finished."""
        is_open = self._has_custom_update and not self._finished
        if (
            is_open
            and (self.scaler or self._is_weighted())
            and self._current_versions() not in ([], self._versions)
        ):
            warn_once(
                "update() makes or changes gradients before the last micro-batch's "
                "self.backward(), so they will be divided by the losses' weights or by fp16's "
                "scale. Give every loss to self.backward()."
            )

    def _groups(self) -> list[list[Tensor]]:
        """Each optimizer's parameters are reduced together, and then those of none."""
        state, groups = self._state, []
        left = dict.fromkeys(state.parameters)
        for name, optimizer in state.optimizers.items():
            own = [each for each in parameters_of(optimizer) if left.pop(each, True) is None]
            groups += [own] * (name not in state.per_rank)
        return [*groups, list(left)]

    def _finish_all(self, agreed: _Agreement, used: list[int]) -> None:
        groups, layout = self._groups(), self._layout
        if layout.replicas > 1:
            groups = [group for group, is_used in zip(groups, used, strict=True) if is_used]
        self._finished = dict.fromkeys(each for group in groups for each in group)
        parameters = list(self._finished)
        copies = layout.device.type == "cpu" and (agreed.is_weighted or layout.replicas > 1)
        raw = {p: None if p.grad is None else p.grad.clone() for p in parameters if copies}
        for group in groups:
            layout.reduce_gradients(group)
        if agreed.is_weighted:
            self._divide(parameters, agreed.lacks_weights)
        if self.scaler:
            scale = self.scaler.scale(torch.ones((), device=self._device))
            for grad in gradients(parameters):
                grad.div_(scale)
        self._versions = self._current_versions()
        self._copies = {p: (raw[p], p.grad.clone()) for p in raw if p.grad is not None}

    def _current_versions(self) -> list[tuple[int, int]]:
        """They differ once a gradient has been replaced or changed."""
        return [(id(grad), grad._version) for grad in gradients(self._state.parameters)]

    def _are_cleared(self) -> bool:
        """Whether the user has dropped the finished gradients. Zeros matter only with weights."""
        parameters = list(self._finished)
        if not gradients(parameters):
            return True
        is_same = self._current_versions() == self._versions
        if not self._is_weighted() or (is_same and all(map(self._is_unedited, self._copies))):
            return False
        return self._layout.device.read_flag(self._layout.grad_norm(parameters) == 0)

    def _rescale(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if self.scaler and parameter.grad is not None:
                parameter.grad = self.scaler.scale(parameter.grad)

    def _is_unedited(self, parameter: Tensor) -> bool:
        if parameter.grad is None or parameter not in self._copies:
            return parameter.grad is None and parameter not in self._copies
        pair = parameter.grad, self._copies[parameter][1]
        now, then = (g.coalesce().values() if g.is_sparse else local_values(g) for g in pair)
        return torch.equal(now, then)


@contextlib.contextmanager
def _hooked(leaves: Sequence[Tensor], changes: list[Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """Change one backward pass's gradients before they are added to `.grad`."""

    def hook(grad: Tensor | None) -> Tensor | None:
        for change in changes:
            grad = None if grad is None else change(grad)
        return grad

    with contextlib.ExitStack() as stack:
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
