"""From the losses of micro-batches to one optimizer step, equal to that of one large batch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpuloop.backends.base import Backend
from tpuloop.config.schema import Train
from tpuloop.data.seeding import Purpose, device_seed
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import Error
from tpuloop.process import NO_CONTEXT, warn_once
from tpuloop.state import State, is_overridden, parameters_of
from tpuloop.training.gradients import Gradients
from tpuloop.training.scalars import (
    WHOLE_STEP,
    Loss,
    LossMonitor,
    Scalars,
    combine,
    scalar,
    split_loss,
)
from tpuloop.values import FlatTree

if TYPE_CHECKING:
    from tpuloop.training.skip import Skipper


class Stepper:
    """`run` calls the engine's `update`, which calls `backward` and `optimizer_step` here.

    With `train.compile`, a device wraps it in an object that has the same `run`, `needs_sync`,
    `after_user_code` and `verify_replay`.
    """

    needs_sync = True  # whether `run` leaves traced work behind

    def __init__(
        self,
        engine: Any,
        backend: Backend,
        watchdog: Watchdog,
        name_samples: Callable[[int, int], str],
    ) -> None:
        config: Train = engine.config.train
        self.engine, self._backend, self._watchdog = engine, backend, watchdog
        self.state: State = engine.state
        self.layout, self.accumulate, self.clip_norm = (
            backend.layout,
            config.accumulate,
            config.clip_norm,
        )
        self.has_custom_update = is_overridden(engine, "update")
        self.loop_hooks = [self._before_any_step] if self.has_custom_update else []
        self.gradients = Gradients(self.state, self.layout, config, self.has_custom_update)
        self.scalars = Scalars([], {}, {})  # of the latest step
        self.skipper: Skipper | None = None
        if config.skip:
            from tpuloop.training import skip

            self.skipper = skip.Skipper(config.skip == "spikes", self.state, self.layout)
        self._monitor = LossMonitor(self.state, config.precision == "fp16", name_samples)
        self._rate: Any = math.nan
        self._step, self._is_open = 0, False  # the count when the latest step began
        self._batches: _MicroBatches | None = None  # during an update
        self._logs_for = WHOLE_STEP  # the micro-batch to which a logged value belongs
        self._logged_ahead: dict[str, dict[int, Any]] = {}  # by `prepare`, for the coming step
        self._label_masks: dict[Tensor, Tensor] = {}  # by default loss, until its `backward`
        self._is_our_step = False
        # A compiler's replacement for `optimizer.step()`, and what else that does:
        self._step_optimizer: Callable[[Optimizer], None] | None = None
        self._replacement_clips = self._skips_on_device = False

    @contextlib.contextmanager
    def step_scope(self) -> Iterator[None]:
        """Goes around the update, the scheduler and `after_step`."""
        self._watchdog.phase(Phase.STEP)
        rate = self.state.optimizer.param_groups[0].get("lr", math.nan)
        self._rate = rate.clone() if isinstance(rate, Tensor) else rate
        self._step, self._is_open, position = self.state.step, True, self.state.samples
        yield
        self._is_open = False
        if self._logged_ahead:
            self.scalars = self.scalars._replace(logged=self._logged_ahead | self.scalars.logged)
            self._logged_ahead = {}
        self._monitor.add(self._step + 1, position, self.scalars)

    def run(
        self,
        micro_batches: list[FlatTree],
        update: Callable[[Sequence[Any]], None] | None = None,
        step_optimizer: Callable[[Optimizer], None] | None = None,
        clips: bool = False,
    ) -> None:
        """A compiler may replace `update`, and `optimizer.step()` with one that also `clips`."""
        batches = [batch.unflatten() for batch in micro_batches]
        self._replacement_clips = clips

        def work() -> None:
            with self.skippable():
                (update or self.update)(self.micro_batches(batches, self.seed_micro_batch))

        with register_optimizer_step_pre_hook(*self.loop_hooks) if self.loop_hooks else NO_CONTEXT:
            self.compute(work, step_optimizer)

    def after_user_code(self) -> None:
        """A replayed step looks for changes here. This one runs the hooks afresh each time."""

    def verify_replay(self) -> None:
        """A replayed step checks itself here, before a save. This one has nothing to check."""

    # What the engine's hooks call

    def backward(self, result: Loss) -> None:
        gradients = self.gradients
        gradients.resume_accumulation()
        loss, record = split_loss(result, gradients.round)
        # A loss that is not one of the default means is made of them.
        means = [loss] if loss in self._label_masks else list(self._label_masks)
        scored = [self._label_masks.pop(mean) for mean in means]
        if record.weight is None and scored:
            record = record._replace(share=gradients.share(scored))
        self.scalars.losses.append(record)
        with self._backend.autocast(enabled=False):
            gradients.backward(loss, record)
            if self.has_custom_update and self._batches:
                gradients.after_micro_batch(self._batches.is_at_end)

    def optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self.state.optimizers.values():
            raise Error("this optimizer's state would not be saved: state.track() it in setup()")
        self.gradients.warn_if_modified()
        self._logs_for = WHOLE_STEP
        with self._backend.autocast(enabled=False):
            self.gradients.finish_for(optimizer)
            self.engine.before_optimizer_step(optimizer)
            self._is_our_step = True
            if self._is_skipped(optimizer, self._clip(optimizer)):
                optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers check it
            elif self.gradients.scaler:
                self.gradients.scaler.step(optimizer)
            elif self._step_optimizer:
                self._step_optimizer(optimizer)
            else:
                optimizer.step()
        self._is_our_step, self.gradients.has_stepped = False, True

    def log(self, values: Mapping[str, Any]) -> None:
        if not self._is_open:
            raise Error(
                "log() works during a step: call it from prepare, loss, update or after_step"
            )
        for name, value in values.items():
            self.scalars.logged.setdefault(name, {})[self._logs_for] = scalar(name, value)

    def record_label_mask(self, mean: Tensor, scored: Tensor) -> None:
        """The default loss is a bare mean. This says which labels of its batch it is a mean of."""
        if self._is_open and torch.is_grad_enabled():
            self._label_masks[mean] = scored

    # Reading the step's numbers

    def read(self) -> dict[str, float]:
        """The latest step's scalars, over all ranks. Raises if any step so far has diverged."""
        scalars, rates = zip(
            *self._monitor.read((self.scalars, self._rate), self._backend), strict=True
        )
        values = combine(scalars, self.accumulate, rates[0])
        counts = {"skipped": self.state.progress.skipped} if self.skipper else {}
        values |= {k: v for k, v in (scalars[0].facts | counts).items() if k not in values}
        return {f"train/{name}": value for name, value in values.items()}

    def drain_losses(self, syncs: bool) -> None:
        """Bound the unread scalars when logs are rare, since each one slows XLA's syncs."""
        if len(self._monitor.unread) >= (100 if syncs else 1000):
            self.read()

    # The pieces of `run`. A device that compiles the step puts them together itself.

    def update(self, batches: Sequence[Any]) -> None:
        self.engine.update(batches)
        if is_overridden(self.engine, "update", "before_optimizer_step"):
            self.state.refresh()  # so that the gradients of any new parameters are cleared

    def compute(
        self,
        work: Callable[[], Any],
        step_optimizer: Callable[[Optimizer], None] | None = None,
        skips_on_device: bool = False,
    ) -> Any:
        """Do `work` under autocast, with fresh scalars, and then clear the gradients.

        `step_optimizer` replaces `optimizer.step()` meanwhile. With `skips_on_device`, it is
        called for a skipped step too, and has the device keep the old values.
        """
        self.scalars, self.gradients.round, self._logs_for = Scalars([], {}, {}), 0, 0
        self._step_optimizer, self._skips_on_device = step_optimizer, skips_on_device
        with self._backend.autocast():
            result = work()
        self._step_optimizer, self._label_masks, self._batches = None, {}, None
        self._logs_for = WHOLE_STEP
        self.gradients.end_update()
        if self.layout.replicas > 1:
            self.layout.share_buffers(self.state.shared_modules())
        return result

    def micro_batches(self, batches: list[Any], seed: Callable[[int], None]) -> Sequence[Any]:
        def begin(taken: int) -> None:
            if taken and len(batches) > 1:
                self._backend.sync()  # or XLA would build one huge graph
            self._logs_for = taken
            seed(taken)
            self.layout.begin_micro_batch()

        self._batches = _MicroBatches(batches, begin)
        return self._batches

    def seed_micro_batch(self, taken: int) -> None:
        """`taken` counts the micro-batches that this step has taken before."""
        self._backend.seed(Purpose.MICRO_BATCH, self._step, taken, self.layout.replica)

    def device_seed(self, taken: int) -> int:
        """What `seed_micro_batch` gives the device."""
        counters = self._step, taken, self.layout.replica
        return device_seed(self._backend.run_seed, Purpose.MICRO_BATCH, *counters)

    def skippable(self, buffers: list[Tensor] | None = None) -> AbstractContextManager[None]:
        """Goes around an update. If that is skipped, the buffers become those given, or as now."""
        if not self.skipper:
            return NO_CONTEXT
        return self.skipper.guarding(buffers, self._skips_on_device, self.scalars.facts)

    def note_norm(self, optimizer: Optimizer, norm: Tensor) -> None:
        suffix = "" if optimizer is self.state.optimizer else f"_{self.state.name_of(optimizer)}"
        self.scalars.facts[f"grad_norm{suffix}"] = norm

    @contextlib.contextmanager
    def dry_run(self) -> Iterator[None]:
        """Goes around a `compute` that does not count, also between steps."""
        kept, self._is_open = (self.scalars, self._is_open), True
        yield
        self.scalars, self._is_open = kept

    @contextlib.contextmanager
    def logging_ahead(self, taken: int) -> Iterator[None]:
        """What is logged in here belongs to that micro-batch of the coming step."""
        with self.dry_run():
            self.scalars, self._logs_for = Scalars([], self._logged_ahead, {}), taken
            yield
        self._logs_for = WHOLE_STEP

    def _clip(self, optimizer: Optimizer) -> Tensor | None:
        """Returns the gradients' norm, if anything needs it."""
        if self._replacement_clips or not (self.clip_norm or self.skipper):
            return None
        parameters = parameters_of(optimizer)
        norm = self.layout.grad_norm(parameters)
        self.note_norm(optimizer, norm)
        if self.clip_norm:
            self.layout.clip(parameters, self.clip_norm, norm)
        return norm

    def _is_skipped(self, optimizer: Optimizer, norm: Tensor | None) -> bool:
        if norm is None or not self.skipper:
            return False
        norms = [norm]
        if not self.gradients.has_stepped:  # those that share a backward all step, or none does
            others = [each for each in self.state.optimizers.values() if each is not optimizer]
            norms += [self.layout.grad_norm(parameters_of(each)) for each in others]
        goes_ahead = self.skipper.judge(self.state.name_of(optimizer), norms, self.gradients.losses)
        facts, read = self.scalars.facts, self._backend.device.read_flag
        facts["skipped"] = (~goes_ahead).float() if self._skips_on_device else not read(goes_ahead)
        return not self._skips_on_device and facts["skipped"]

    def _before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        """A call of torch's own `optimizer.step()` in `update` gets true, clipped gradients too."""
        state, scaler = self.state, self.gradients.scaler
        shared = [each for name, each in state.optimizers.items() if name not in state.per_rank]
        if self._is_our_step or optimizer not in shared:
            return
        if scaler or self.skipper:
            warn_once(
                "update() calls optimizer.step() itself, which neither fp16's scaler nor "
                "train.skip can hold back. Call self.optimizer_step(optimizer)."
            )
        if not scaler:
            with self._backend.autocast(enabled=False):
                self.gradients.finish_for(optimizer)
                self._clip(optimizer)


class _MicroBatches(Sequence[Any]):
    """A step's micro-batches. Taking one calls `begin` with the count of those taken before."""

    def __init__(self, batches: list[Any], begin: Callable[[int], None]) -> None:
        self._batches, self._begin = batches, begin
        self._taken, self.is_at_end = 0, False
        begin(0)  # an update may draw random numbers before it takes one

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            raise TypeError("take micro-batches one at a time, so that each is seeded")
        batch = self._batches[number]
        if self._taken:
            self._begin(self._taken)
        self._taken += 1
        self.is_at_end = number in (-1, len(self) - 1) or self._taken % len(self) == 0
        return batch
