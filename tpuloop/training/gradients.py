"""Turn what backward passes have added up into the step's true gradients.

The default update does that in `optimizer_step`. A user's may look at `.grad` before then, so there
it is done after the last micro-batch, and undone if another backward pass follows.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends.layout import Layout, gradients
from tpuloop.errors import Error
from tpuloop.state import State, parameters_of
from tpuloop.training.scalars import LossRecord
from tpuloop.training.weighting import Weighting

MIXED = "some losses of one optimizer step have a weight, and some have none"


class _Agreement(NamedTuple):
    """Each says whether that holds on any rank, since a rank may have no loss."""

    wants_finish: bool
    is_weighted: bool
    has_weights: bool
    lacks_weights: bool
    is_edited: bool  # the optimizer's gradients, since they were finished


class Gradients:
    """`losses` gives those of this round: some backward passes, and then optimizer steps."""

    def __init__(
        self,
        state: State,
        layout: Layout,
        weighting: Weighting,
        scaler: torch.amp.GradScaler | None,
        losses: Callable[[], list[LossRecord]],
    ) -> None:
        self._state, self._layout, self._weighting = state, layout, weighting
        self._scaler, self._losses = scaler, losses
        self.round, self.has_stepped = 0, False
        self.finished: dict[Tensor, None] = {}  # the parameters whose gradients are true
        # On the CPU: each gradient before it was finished, and after. Undoing then changes no bit.
        self._copies: dict[Tensor, tuple[Tensor | None, Tensor]] = {}
        self._versions: list[tuple[int, int]] = []  # of the gradients, as they were finished

    def reopen(self) -> None:
        """Before a backward pass."""
        if self.has_stepped or (self.finished and self._are_cleared()):
            self.end_round()
        self._undo()

    def finish(self) -> None:
        """After the last micro-batch's backward pass."""
        self._finish(*self._agree(None, wants_finish=True))

    def finish_for(self, optimizer: Optimizer) -> None:
        """Before its step. Under fp16 the scaler has then looked at the gradients."""
        agreed = self.meet(optimizer)
        parameters = parameters_of(optimizer)
        if agreed.is_edited or any(p.requires_grad and p not in self.finished for p in parameters):
            self._layout.reduce_gradients(parameters)  # the all-reduce
        self._layout.release()  # gathered weights would go stale at the optimizer's step
        if agreed.is_weighted:
            fresh = [each for each in parameters if each not in self.finished]
            self._weighting.divide(fresh, self._losses(), agreed.lacks_weights)
        if self._scaler:
            self._rescale([each for each in parameters if each in self.finished])
            self._scaler.unscale_(optimizer)
        for parameter in parameters:
            self.finished[parameter] = None
            self._copies.pop(parameter, None)

    def meet(self, optimizer: Optimizer | None) -> _Agreement:
        """Wait for all ranks to come to this optimizer's step, or to the end of the update."""
        while True:
            agreed, used = self._agree(optimizer, wants_finish=False)
            if not agreed.wants_finish:
                return agreed
            self.reopen()  # another rank has made more backward passes than this one
            self._finish(agreed, used)

    def end_round(self) -> None:
        """Clear all gradients: no checkpoint holds them, and one loss's must not reach another."""
        for parameter in self._state.parameters:
            parameter.grad = None
        if self._scaler and self.has_stepped:
            self._scaler.update()
        self.round, self.has_stepped = self.round + 1, False
        self.finished, self._copies = {}, {}
        self._weighting.reset()

    def _agree(
        self, optimizer: Optimizer | None, wants_finish: bool
    ) -> tuple[_Agreement, list[int]]:
        """Also returns, for each of `_groups`, whether any rank has gradients for it."""
        losses = self._losses()
        has_weights = [each.weight is not None for each in losses]
        flags = [wants_finish, self._weighting.applies(losses), any(has_weights)]
        flags.append(not all(has_weights))
        if self._layout.replicas == 1:
            return _Agreement(*[*flags, bool(self.finished)]), []
        self._layout.end_passes()
        own = parameters_of(optimizer) if optimizer and self.finished else []
        flags.append(not all(self._is_unedited(each) for each in own if each in self.finished))
        number = [None, *self._state.optimizers.values()].index(optimizer)
        used = [_any_gradient(each) for each in self._groups()]
        last, minus_first, *rest = self._layout.group.all_max([number, -number, *flags, *used])
        agreed = _Agreement(*map(bool, rest[: len(flags)]))
        if last != -minus_first and not agreed.wants_finish:
            raise Error(
                "the ranks do not make the same calls to optimizer_step(). All must, since it "
                "averages their gradients: make the choice alike on all ranks."
            )
        if agreed.has_weights and agreed.lacks_weights:
            raise Error(MIXED)
        return agreed, rest[len(flags) :]

    def _groups(self) -> list[list[Tensor]]:
        """Each optimizer's parameters are reduced together, and then those of none."""
        state, groups = self._state, []
        left = dict.fromkeys(state.parameters)
        for name, optimizer in state.optimizers.items():
            own = [each for each in parameters_of(optimizer) if left.pop(each, True) is None]
            groups += [own] * (name not in state.per_rank)
        return [*groups, list(left)]

    def _finish(self, agreed: _Agreement, used: list[int]) -> None:
        groups, layout = self._groups(), self._layout
        if layout.replicas > 1:
            groups = [group for group, is_used in zip(groups, used, strict=True) if is_used]
        self.finished = dict.fromkeys(each for group in groups for each in group)
        parameters = list(self.finished)
        copies = layout.device.type == "cpu" and (agreed.is_weighted or layout.replicas > 1)
        raw = {p: None if p.grad is None else p.grad.clone() for p in parameters if copies}
        for group in groups:
            layout.reduce_gradients(group)
        if agreed.is_weighted:
            self._weighting.divide(parameters, self._losses(), agreed.lacks_weights)
        if self._scaler:
            scale = self._scaler.scale(torch.ones((), device=layout.device.torch_device))
            for grad in (p.grad for p in parameters if p.grad is not None):
                grad.div_(scale)
        self._versions = versions(parameters)
        self._copies = {p: (raw[p], p.grad.clone()) for p in raw if p.grad is not None}

    def _are_cleared(self) -> bool:
        """Whether the user has dropped the finished gradients. Zeros matter only with weights."""
        parameters = list(self.finished)
        if not _any_gradient(parameters):
            return True
        is_edited = versions(parameters) != self._versions or not all(
            map(self._is_unedited, self._copies)
        )
        if not (is_edited and self._weighting.applies(self._losses())):
            return False
        return self._layout.device.read_flag(self._layout.grad_norm(parameters) == 0)

    def _undo(self) -> None:
        """A mean over the ranks may stay as it is: the mean of its copies is the same."""
        unedited = {p: raw for p, (raw, _) in self._copies.items() if self._is_unedited(p)}
        self._weighting.undivide()
        self._rescale(list(self.finished))
        for parameter, raw in unedited.items():
            parameter.grad = raw
        self.finished, self._copies = {}, {}

    def _rescale(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters if self._scaler else ():
            if self._scaler and parameter.grad is not None:
                parameter.grad = self._scaler.scale(parameter.grad)

    def _is_unedited(self, parameter: Tensor) -> bool:
        if parameter.grad is None or parameter not in self._copies:
            return parameter.grad is None and parameter not in self._copies
        now, then = (_values(each) for each in (parameter.grad, self._copies[parameter][1]))
        return torch.equal(now, then)


def versions(parameters: Sequence[Tensor]) -> list[tuple[int, int]]:
    """They differ once a gradient has been replaced or changed."""
    return [(id(grad), grad._version) for grad in gradients(parameters)]


def _any_gradient(parameters: Sequence[Tensor]) -> bool:
    return any(parameter.grad is not None for parameter in parameters)


def _values(grad: Tensor) -> Tensor:
    """Those that this rank holds."""
    return grad.coalesce().values() if grad.is_sparse else getattr(grad, "_local_tensor", grad)
