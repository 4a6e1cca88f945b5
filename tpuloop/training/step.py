"""From the losses of micro-batches to one optimizer step, equal to that of one large batch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tpuloop.backends import Backend
from tpuloop.backends.compiler import UpdateHooks
from tpuloop.config.schema import Train
from tpuloop.data.seeding import Purpose, device_seed
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import Error
from tpuloop.process import NO_CONTEXT
from tpuloop.state import State, parameters_of
from tpuloop.training.gradients import MIXED, Gradients, versions
from tpuloop.training.health import Health, Vitals
from tpuloop.training.scalars import Loss, LossRecord, Scalars, combine, scalar, split_loss
from tpuloop.training.skip import Skipper
from tpuloop.training.weighting import Weighting
from tpuloop.trees import Packed, pack

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Stepper:
    """`samples` names those of a bad step, for `Health`. `warn` says each text once."""

    needs_sync = True

    def __init__(
        self,
        config: Train,
        state: State,
        backend: Backend,
        watchdog: Watchdog,
        hooks: UpdateHooks,
        samples: Callable[[int, int], str],
        warn: Callable[[str], None],
    ) -> None:
        self._config, self._state, self._watchdog = config, state, watchdog
        self._backend, self._layout, self._warn = backend, backend.layout, warn
        self.hooks, self.accumulate = hooks, config.accumulate
        self.replicas, self.shards = backend.layout.replicas, backend.layout.shards
        self.clip_norm, self._stand_in_clips = config.clip_norm, False
        self._weighting = Weighting(backend.layout, config.accumulate, hooks.is_default)
        fp16 = config.precision == "fp16"
        self.scaler = torch.amp.GradScaler(backend.device.type) if fp16 else None
        self.scalars = Scalars([], {}, {}, [])  # of the latest step
        self.skipper = config.skip and Skipper(config.skip == "spikes", state, backend.layout)
        self._selects = False
        self._health, self._unread = Health(state, fp16, samples, warn), list[Vitals]()
        self._rate: Any = math.nan
        self._step, self._is_open = 0, False  # the count when the latest step began
        self._step_optimizer: Callable[[Optimizer], None] | None = None
        self._scored: dict[Tensor, Tensor] = {}  # by default loss, until its `backward`
        parts = backend.layout, self._weighting, self.scaler
        self._gradients = Gradients(state, *parts, self._this_round)
        self._batches: _MicroBatches | None = None  # of an update of the user's
        self._versions: list[Any] = []  # of its gradients, as the last backward left them
        self._is_our_step = False
        self.own_hooks = [] if hooks.is_default else [self._before_any_step]

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Goes around the update, the scheduler and `after_step`."""
        self._watchdog.phase(Phase.STEP)
        rate = self._state.optimizer.param_groups[0].get("lr", math.nan)
        self._rate = rate.clone() if isinstance(rate, Tensor) else rate
        self._step, self._is_open = self._state.step, True
        position = self._state.samples
        yield
        self._is_open = False
        self._unread.append(Vitals.of(self._step + 1, position, self.scalars))

    def run(
        self,
        micro_batches: list[Packed],
        update: Callable[[Sequence[Any]], None] | None = None,
        step_optimizer: Callable[[Optimizer], None] | None = None,
        clips: bool = False,
    ) -> None:
        """Call the engine's `update`, which calls `backward` and `optimizer_step` below.

        A compiler may give stand-ins for that and for `optimizer.step()`, which `clips` or not.
        """
        batches = [batch.unpack() for batch in micro_batches]
        call, self._stand_in_clips = update or self.hooks.update, clips

        def work() -> None:
            with self.skippable():
                call(self.micro_batches(batches, self.seed_micro_batch))

        with register_optimizer_step_pre_hook(*self.own_hooks) if self.own_hooks else NO_CONTEXT:
            self.compute(work, step_optimizer)

    def after_user_code(self) -> None:
        """A replayed step looks for changes here. This one runs the hooks afresh each time."""

    def confirm(self) -> None:
        """A replayed step checks itself here, before a save. This one has nothing to check."""

    def note_scored(self, mean: Tensor, scored: Tensor) -> None:
        """The default loss is a bare mean. This says which labels of its batch it is a mean of."""
        if self._is_open and torch.is_grad_enabled():
            self._scored[mean] = scored

    def backward(self, result: Loss) -> None:
        gradients, logged = self._gradients, self.scalars.logged
        is_foreign = self._has_foreign_gradients()
        gradients.reopen()
        loss, record = split_loss(result, gradients.round)
        if any((each.weight is None) != (record.weight is None) for each in self._this_round()):
            raise Error(MIXED)
        means = [loss] if loss in self._scored else list(self._scored)  # or it is made of them
        scored = [self._scored.pop(mean) for mean in means]
        if record.weight is None and scored:
            record = record._replace(share=self._weighting.share(scored))
        if logged and not self.scalars.set_aside:
            record = record._replace(logged=dict(logged))
            logged.clear()
        self.scalars.losses.append(record)
        if is_foreign:
            self._warn_of_foreign_gradients()
        with self.autocast(enabled=False):
            self._weighting.backward(loss, record, self._state.parameters, self.scaler)
            if self._batches and self._batches.is_at_end:
                gradients.finish()
            elif self._batches:
                self._versions = versions(self._state.parameters)

    def optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._state.optimizers.values():
            raise Error("this optimizer's state would not be saved: state.track() it in setup()")
        if self._has_foreign_gradients():
            self._warn_of_foreign_gradients()
        with self.autocast(enabled=False):
            self._gradients.finish_for(optimizer)
            self.hooks.before_optimizer_step(optimizer)
            self._is_our_step = True
            if not self._clip_and_judge(optimizer):
                optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers check it
            elif self.scaler:
                self.scaler.step(optimizer)
            elif self._step_optimizer:
                self._step_optimizer(optimizer)
            else:
                optimizer.step()
        self._is_our_step, self._gradients.has_stepped = False, True

    def log(self, values: Mapping[str, Any]) -> None:
        if not self._is_open:
            raise Error("log() works during a step: call it from loss, update or after_step")
        self.scalars.logged.update({name: scalar(name, value) for name, value in values.items()})

    def read(self) -> dict[str, float]:
        """The latest step's scalars, over all ranks. Raises if any step so far has diverged."""
        packed, unread, self._unread = pack((self.scalars, self._rate)), self._unread, []
        tensors = packed.tensors + [tensor for vitals in unread for tensor in vitals.tensors()]
        numbers: Any = iter(self._backend.device.read_numbers(tensors))
        latest = packed.outline.fill([next(numbers) for _ in packed.tensors])
        own = *latest, [each.filled(numbers) for each in unread]
        scalars, rates, vitals = zip(*self._backend.group.all_gather(own), strict=True)
        for ranks in zip(*vitals, strict=True):
            self._health.check(ranks)
        values = combine(scalars, self.accumulate, rates[0], self._warn)
        counts = {"skipped": self._state.progress.skipped} if self.skipper else {}
        values |= {k: v for k, v in (scalars[0].facts | counts).items() if k not in values}
        return {f"train/{name}": value for name, value in values.items()}

    def catch_up(self, syncs: bool) -> None:
        """Read, if logs are so rare that the steps' scalars pile up. XLA's syncs look at each."""
        if len(self._unread) >= (100 if syncs else 1000):
            self.read()

    # The pieces of `run`. A device that compiles the step puts them together itself.

    def compute(
        self,
        work: Callable[[], Any],
        step_optimizer: Callable[[Optimizer], None] | None = None,
        selects: bool = False,
    ) -> Any:
        """Do `work` under autocast, with fresh scalars, and then clear the gradients.

        `step_optimizer` stands in for `optimizer.step()` meanwhile. If it `selects`, it gets a
        step that is to be skipped too, and has the device keep the old values.
        """
        self.scalars, self._gradients.round, self._scored = Scalars([], {}, {}, []), 0, {}
        self._step_optimizer, self._selects = step_optimizer, selects
        with self.autocast():
            result = work()
        self._step_optimizer, self._scored, self._batches, self._versions = None, {}, None, []
        if not self.hooks.is_default and self.replicas > 1:
            self._gradients.meet(None)
        self._gradients.end_round()
        if self.replicas > 1:
            self._layout.share_buffers(self._state.shared_modules())
        return result

    def skippable(self, buffers: list[Tensor] | None = None) -> AbstractContextManager[None]:
        """Goes around an update. If that is skipped, the buffers become those given, or as now."""
        if not self.skipper:
            return NO_CONTEXT
        return self.skipper.guarding(buffers, self._selects, self.scalars.facts)

    def note_norm(self, optimizer: Optimizer, norm: Tensor) -> None:
        suffix = "" if optimizer is self._state.optimizer else f"_{self._name_of(optimizer)}"
        self.scalars.facts[f"grad_norm{suffix}"] = norm

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Goes around a `compute` that does not count, also between steps."""
        kept, self._is_open = (self.scalars, self._is_open), True
        yield
        self.scalars, self._is_open = kept

    def micro_batches(self, batches: list[Any], seed: Callable[[int], None]) -> Sequence[Any]:
        def begin(taken: int) -> None:
            scalars = self.scalars
            if len(scalars.losses) == 0 < taken and scalars.logged:
                scalars.set_aside.append(dict(scalars.logged))
                scalars.logged.clear()
            seed(taken)

        seeded = _MicroBatches(batches, self._backend, begin)
        self._batches = None if self.hooks.is_default else seeded
        return seeded

    def seed_micro_batch(self, taken: int) -> None:
        """`taken` counts the micro-batches that this step has taken before."""
        self._backend.seed(Purpose.MICRO_BATCH, self._step, taken, self._layout.replica)

    def device_seed(self, taken: int) -> int:
        """What `seed_micro_batch` gives the device."""
        counters = self._step, taken, self._layout.replica
        return device_seed(self._backend.run_seed, Purpose.MICRO_BATCH, *counters)

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self._config.precision == "fp32":
            return NO_CONTEXT
        # Cached casts would outlive an optimizer step in the middle of an update.
        dtype = _AUTOCAST[self._config.precision]
        return torch.autocast(self._backend.device.type, dtype, enabled, cache_enabled=False)

    def _clip(self, optimizer: Optimizer) -> Tensor | None:
        """Returns the gradients' norm, if anything needs it."""
        if self._stand_in_clips or not (self.clip_norm or self.skipper):
            return None
        parameters = parameters_of(optimizer)
        norm = self._layout.grad_norm(parameters)
        self.note_norm(optimizer, norm)
        if self.clip_norm:
            self._layout.clip(parameters, self.clip_norm, norm)
        return norm

    def _clip_and_judge(self, optimizer: Optimizer) -> bool:
        """Returns whether to go on to the optimizer's step."""
        norm = self._clip(optimizer)
        if norm is None or not self.skipper:
            return True
        norms = [norm]
        if not self._gradients.has_stepped:  # those that share a backward all step, or none does
            others = [each for each in self._state.optimizers.values() if each is not optimizer]
            norms += [self._layout.grad_norm(parameters_of(each)) for each in others]
        goes_ahead = self.skipper.judge(self._name_of(optimizer), norms, self._this_round())
        facts, read = self.scalars.facts, self._backend.device.read_flag
        facts["skipped"] = (~goes_ahead).float() if self._selects else not read(goes_ahead)
        return self._selects or not facts["skipped"]

    def _name_of(self, optimizer: Optimizer) -> str:
        return next(name for name, each in self._state.optimizers.items() if each is optimizer)

    def _this_round(self) -> list[LossRecord]:
        return [record for record in self.scalars.losses if record.round == self._gradients.round]

    # An update of the user's that calls torch's own backward() or step()

    def _has_foreign_gradients(self) -> bool:
        """Whether something else has added to gradients that are not finished."""
        if not self._batches or self._gradients.finished:
            return False
        return versions(self._state.parameters) not in ([], self._versions)

    def _warn_of_foreign_gradients(self) -> None:
        if self.scaler or self._weighting.applies(self._this_round()):
            self._warn(
                "update() makes or changes gradients before the last micro-batch's "
                "self.backward(), so they will be divided by the losses' weights or by fp16's "
                "scale. Give every loss to self.backward()."
            )

    def _before_any_step(self, optimizer: Optimizer, *_: object) -> None:
        """Give a step that goes around `optimizer_step` the true, clipped gradients too."""
        state = self._state
        shared = [each for name, each in state.optimizers.items() if name not in state.per_rank]
        if self._is_our_step or optimizer not in shared:
            return
        if self.scaler or self.skipper:
            self._warn(
                "update() calls optimizer.step() itself, which neither fp16's scaler nor "
                "train.skip can hold back. Call self.optimizer_step(optimizer)."
            )
        if not self.scaler:
            with self.autocast(enabled=False):
                self._gradients.finish_for(optimizer)
                self._clip(optimizer)


class _MicroBatches(Sequence[Any]):
    """A step's micro-batches. Taking one ends the work on the last, and seeds the generators."""

    def __init__(self, batches: list[Any], backend: Backend, seed: Callable[[int], None]) -> None:
        self._batches, self._backend, self._seed = batches, backend, seed
        self._taken, self.is_at_end = 0, False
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
        self.is_at_end = number in (-1, len(self) - 1) or self._taken % len(self) == 0
        return batch

    def _begin(self) -> None:
        self._seed(self._taken)
        self._backend.layout.begin_micro_batch()
