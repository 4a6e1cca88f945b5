"""The seam between the loop and a device that compiles the whole step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from tpuloop.trees import Packed


class Update(Protocol):
    """Takes one optimizer step."""

    needs_sync: bool  # whether `run` leaves traced work behind

    def run(self, micro_batches: list[Packed]) -> None: ...

    def after_user_code(self) -> None:
        """User code has run since the last step, and may have changed what the next one does."""

    def confirm(self) -> None:
        """Before a save: raise unless the steps so far were what the user's code says."""


class UpdateHooks(NamedTuple):
    """An engine's `update`. The default is `backward(loss(batch))` for each, then the step."""

    update: Callable[[Sequence[Any]], None]
    is_default: bool  # at the launch
    still_default: Callable[[], bool]  # now
    is_plain: Callable[[], bool]  # whether all hooks inside the step are the default ones
    loss: Callable[[Any], Any]
    backward: Callable[[Any], None]
    optimizer_step: Callable[[], None]
    before_optimizer_step: Callable[[Optimizer], None]
    owner: Any  # the engine. It is only looked at, to notice changes to what its hooks read


class Stepper(Update, Protocol):
    """The pieces of a step, for a compiler to trace. training/step.py explains them."""

    hooks: UpdateHooks
    accumulate: int
    clip_norm: float | None
    replicas: int
    shards: bool
    own_hooks: list[Any]  # that it puts on all optimizers
    scalars: Any
    skipper: Any  # None without train.skip

    def run(
        self,
        micro_batches: list[Packed],
        update: Callable[[Sequence[Any]], None] | None = None,
        step_optimizer: Callable[[Optimizer], None] | None = None,
        clips: bool = False,
    ) -> None: ...

    def compute(
        self,
        work: Callable[[], Any],
        step_optimizer: Callable[[Optimizer], None] | None = None,
        selects: bool = False,
    ) -> Any: ...

    def skippable(self, buffers: list[Tensor] | None = None) -> AbstractContextManager[None]: ...

    def note_norm(self, optimizer: Optimizer, norm: Tensor) -> None: ...

    def rehearsal(self) -> AbstractContextManager[None]: ...

    def micro_batches(self, batches: list[Any], seed: Callable[[int], None]) -> Sequence[Any]: ...

    def seed_micro_batch(self, taken: int) -> None: ...

    def device_seed(self, taken: int) -> int: ...
