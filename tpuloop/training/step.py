"""From the losses of micro-batches to one optimizer step, equal to that of one large batch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends import Backend
from tpuloop.backends.compiler import UpdateHooks
from tpuloop.config.schema import Train
from tpuloop.data.seeding import Purpose, device_seed
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import Error
from tpuloop.state import State, parameters_of
from tpuloop.training.scalars import Loss, LossRecord, Scalars, combine, scalar, split_loss
from tpuloop.trees import Packed, pack

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    needs_sync = True

    def __init__(
        self, config: Train, state: State, backend: Backend, watchdog: Watchdog, hooks: UpdateHooks
    ) -> None:
        self._config, self._state, self._watchdog = config, state, watchdog
        self._backend, self._layout = backend, backend.layout
        self.hooks, self.accumulate = hooks, config.accumulate
        self.replicas = backend.layout.replicas
        # A step with a single loss needs no weights: its mean is the whole batch's already.
        self._uses_weights = not hooks.is_default or self.accumulate > 1 or self.replicas > 1
        fp16 = config.precision == "fp16"
        self.scaler = torch.amp.GradScaler(backend.device.type) if fp16 else None
        self.scalars = Scalars([], {})  # of the latest step
        self._rate: dict[str, Any] = {}
        self._step, self._is_open = 0, False  # the count when the latest step began
        self._round, self._has_stepped = 0, False
        self._step_optimizer: Callable[[Optimizer], None] | None = None

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Goes around the update, the scheduler and `after_step`."""
        self._watchdog.phase(Phase.STEP)
        rate = self._state.optimizer.param_groups[0].get("lr", math.nan)
        self._rate = {"lr": rate.clone() if isinstance(rate, Tensor) else rate}
        self._step, self._is_open = self._state.step, True
        yield
        self._is_open = False

    def run(self, micro_batches: list[Packed]) -> None:
        """Call the engine's `update`, which calls `backward` and `optimizer_step` below."""
        batches = [batch.unpack() for batch in micro_batches]
        self.compute(lambda: self.hooks.update(self.micro_batches(batches, self.seed_micro_batch)))

    def after_user_code(self) -> None:
        """Nothing is kept from step to step, so nothing can go stale."""

    def confirm(self) -> None:
        """Every step has run the user's code."""

    def backward(self, result: Loss) -> None:
        if self._has_stepped:
            self._end_round()
        loss, record = split_loss(result, self._round)
        if any((each.weight is None) != (record.weight is None) for each in self._this_round()):
            raise Error("some losses of one optimizer step have a weight, and some have none")
        self.scalars.losses.append(record)
        with self.autocast(enabled=False):
            if record.weight is not None and self._uses_weights:
                loss = loss.float() * record.weight  # optimizer_step divides by their sum
            elif self.accumulate > 1:
                loss = loss / self.accumulate
            self._layout.backward(self.scaler.scale(loss) if self.scaler else loss)

    def optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._state.optimizers.values():
            raise Error("this optimizer's state would not be saved: state.track() it in setup()")
        parameters = parameters_of(optimizer)
        with self.autocast(enabled=False):
            self._layout.reduce_gradients(parameters)  # the all-reduce
            self._divide_by_weight(parameters)
            if self.scaler:
                self.scaler.unscale_(optimizer)
            self.hooks.before_optimizer_step(optimizer)
            if self._config.clip_norm:
                self._layout.clip(parameters, self._config.clip_norm)
            if self.scaler:
                self.scaler.step(optimizer)
            elif self._step_optimizer:
                self._step_optimizer(optimizer)
            else:
                optimizer.step()
        self._has_stepped = True

    def log(self, values: Mapping[str, Any]) -> None:
        if not self._is_open:
            raise Error("log() works during a step: call it from loss, update or after_step")
        self.scalars.logged.update({name: scalar(name, value) for name, value in values.items()})

    def read(self) -> dict[str, float]:
        """The latest step's scalars, over all ranks. This waits for the device."""
        packed = pack(self.scalars._replace(logged=self._rate | self.scalars.logged))
        numbers: list[Any] = [float(each) for each in self._backend.device.read(packed.tensors)]
        everyones = self._backend.group.all_gather(packed.outline.fill(numbers))
        values = combine(everyones, self.accumulate)
        if not math.isfinite(values.get("loss", 0.0)):
            raise Error(
                f"training has diverged: the loss is {values['loss']} at step {self._state.step}. "
                "Earlier checkpoints are untouched. Try a lower learning rate or train.clip_norm."
            )
        return {f"train/{name}": value for name, value in values.items()}

    # The pieces of `run`. A device that compiles the step puts them together itself.

    def compute(
        self, work: Callable[[], Any], step_optimizer: Callable[[Optimizer], None] | None = None
    ) -> Any:
        """Do `work` under autocast, with fresh scalars, and then clear the gradients.

        `step_optimizer` stands in for `optimizer.step()` meanwhile.
        """
        self.scalars, self._round = Scalars([], {}), 0
        self._step_optimizer = step_optimizer
        with self.autocast():
            result = work()
        self._step_optimizer = None
        self._end_round()
        if self.replicas > 1:
            self._layout.share_buffers(self._state.shared_modules())
        return result

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Goes around a `compute` that does not count, also between steps."""
        kept, self._is_open = (self.scalars, self._is_open), True
        yield
        self.scalars, self._is_open = kept

    def micro_batches(self, batches: list[Any], seed: Callable[[int], None]) -> Sequence[Any]:
        return _MicroBatches(batches, self._backend, seed)

    def seed_micro_batch(self, taken: int) -> None:
        """`taken` counts the micro-batches that this step has taken before."""
        self._backend.seed(Purpose.MICRO_BATCH, self._step, taken, self._layout.replica)

    def device_seed(self, taken: int) -> int:
        """What `seed_micro_batch` gives the device."""
        counters = self._step, taken, self._layout.replica
        return device_seed(self._backend.run_seed, Purpose.MICRO_BATCH, *counters)

    def autocast(self, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
        if self._config.precision == "fp32":
            return contextlib.nullcontext()
        # Cached casts would outlive an optimizer step in the middle of an update.
        dtype = _AUTOCAST[self._config.precision]
        return torch.autocast(self._backend.device.type, dtype, enabled, cache_enabled=False)

    def _divide_by_weight(self, parameters: Sequence[Tensor]) -> None:
        weights = [each.weight for each in self._this_round() if each.weight is not None]
        if weights and self._uses_weights:
            zero = torch.zeros((), device=self._backend.device.torch_device)
            total = self._layout.all_mean(sum(weights, zero).float())
            total = torch.where(total > 0, total, 1.0)
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(total)

    def _this_round(self) -> list[LossRecord]:
        return [record for record in self.scalars.losses if record.round == self._round]

    def _end_round(self) -> None:
        """Clear all gradients: no checkpoint holds them, and one loss's must not reach another."""
        for parameter in self._state.parameters:
            parameter.grad = None
        if self.scaler and self._has_stepped:
            self.scaler.update()
        self._round, self._has_stepped = self._round + 1, False


class _MicroBatches(Sequence[Any]):
    """A step's micro-batches. Taking one ends the work on the last, and seeds the generators."""

    def __init__(self, batches: list[Any], backend: Backend, seed: Callable[[int], None]) -> None:
        self._batches, self._backend, self._seed = batches, backend, seed
        self._taken = 0
        self._begin()  # an update may draw random numbers before it takes one

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            raise TypeError("take micro-batches one at a time, so that each is seeded")
        batch = self._batches[number]
        if self._taken:
            if len(self) > 1:
                self._backend.sync()  # or XLA would build one huge graph
            self._begin()
        self._taken += 1
        return batch

    def _begin(self) -> None:
        self._seed(self._taken)
        self._backend.layout.begin_micro_batch()
