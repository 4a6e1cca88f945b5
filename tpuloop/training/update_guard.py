"""Warn when a user's `update` reaches past `backward` and `optimizer_step`.

Between those two calls, `.grad` may be a weighted sum, scaled for fp16, or one rank's share.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpuloop.backends.layout import Layout
from tpuloop.config.schema import Train
from tpuloop.state import State
from tpuloop.training.gradient_watch import GradientWatch
from tpuloop.training.scalars import LossRecord
from tpuloop.training.weighting import Weighting


class UpdateGuard:
    """`losses` gives those since the last optimizer step."""

    def __init__(
        self,
        config: Train,
        state: State,
        layout: Layout,
        weighting: Weighting,
        losses: Callable[[], list[LossRecord]],
        warn: Callable[[str], None],
    ) -> None:
        self._config, self._state, self._layout = config, state, layout
        self._weighting, self._losses, self._warn = weighting, losses, warn
        self._is_scaled = config.precision == "fp16"
        self._watch = GradientWatch(self._before_users_look)
        self._has_looked = self._is_our_step = False

    def watching(self) -> AbstractContextManager[object]:
        """Goes around the whole update."""
        return register_optimizer_step_pre_hook(self.before_any_step)

    def pause(self) -> None:
        """The user's code has called tpuloop's."""
        self._watch.stop()

    def resume(self, finished: Collection[Tensor]) -> None:
        """The user's code goes on. The `finished` parameters have their true gradients."""
        self._is_our_step = False
        self._watch.remember(self._state.parameters)
        is_local = self._layout.replicas > 1 and not self._layout.shards  # shards come reduced
        if is_local or self._is_scaled or self._is_weighted():
            self._watch.start([p for p in self._state.parameters if p not in finished])

    def allow_step(self) -> None:
        """Until `resume`, an optimizer's step is tpuloop's own."""
        self._is_our_step = True

    def check(self, parameters: Sequence[Tensor]) -> None:
        """Warn if the user's code has run a backward pass of its own."""
        has_looked, self._has_looked = self._has_looked, False
        if has_looked:
            return
        if (self._is_scaled or self._is_weighted()) and self._watch.changed(parameters):
            self._warn(
                "update() makes gradients without self.backward(), but they may be divided by the "
                "other losses' weights or by fp16's scale. Give every loss to self.backward()."
            )

    def _is_weighted(self) -> bool:
        return self._weighting.applies(self._losses())

    def _before_users_look(self) -> None:
        """Divide early, to the same bits, if that is all that the gradients lack."""
        losses, self._has_looked = self._losses(), True
        is_whole = self._layout.replicas == 1 and len(losses) >= self._config.accumulate
        if is_whole and not self._is_scaled:
            self._weighting.divide(self._state.parameters, losses, losses[0].weight is None)
        else:
            self._warn(
                "update() uses .grad before optimizer_step(), where it is not yet the step's "
                "gradient: it may be one rank's, times the losses' weights, or scaled for fp16. "
                "Move that code to before_optimizer_step(), or set train.clip_norm."
            )

    def before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        shared = [v for k, v in self._state.optimizers.items() if k not in self._state.per_rank]
        if self._is_our_step or optimizer not in shared:
            return
        is_unfinished = self._layout.replicas > 1 or self._is_scaled or self._is_weighted()
        if is_unfinished or self._config.clip_norm:
            self._warn(
                "update() calls optimizer.step() itself, so the gradients may not be averaged "
                "over ranks and weights, unscaled, or clipped by train.clip_norm. Call "
                "self.optimizer_step(optimizer)."
            )
