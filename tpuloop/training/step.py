"""From the losses of micro-batches to one optimizer step, equal to that of one large batch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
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
from tpuloop.process import NO_CONTEXT
from tpuloop.state import State, parameters_of
from tpuloop.training.health import Health, Vitals
from tpuloop.training.scalars import Loss, LossRecord, Scalars, combine, scalar, split_loss
from tpuloop.training.skip import Skipper
from tpuloop.training.update_guard import UpdateGuard
from tpuloop.training.weighting import Weighting
from tpuloop.trees import Packed, pack

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MIXED = "some losses of one optimizer step have a weight, and some have none"
_NO_OPTIMIZER = -1  # in place of an optimizer's number, at the end of an update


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
        self.scalars = Scalars([], {}, {})  # of the latest step
        self.skipper = config.skip and Skipper(config.skip == "spikes", state, backend.layout)
        self._selects = False
        self._health, self._unread = Health(state, fp16, samples, warn), list[Vitals]()
        self._rate: Any = math.nan
        self._step, self._is_open = 0, False  # the count when the latest step began
        self._round, self._has_stepped = 0, False
        self._step_optimizer: Callable[[Optimizer], None] | None = None
        self._scored: dict[Tensor, Tensor] = {}  # by default loss, until its `backward`
        self._finished: set[Tensor] = set()  # the parameters that this round has stepped
        self._guard: UpdateGuard | None = None
        if not hooks.is_default:
            parts = self._layout, self._weighting, self._this_round, warn
            self._guard = UpdateGuard(config, state, *parts)
        self.own_hooks = [self._guard.before_any_step] if self._guard else []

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

        with self._guard.watching() if self._guard else NO_CONTEXT:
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
        if self._guard:
            self._guard.pause()
        if self._has_stepped:
            self._end_round()
        loss, record = split_loss(result, self._round)
        if any((each.weight is None) != (record.weight is None) for each in self._this_round()):
            raise Error(_MIXED)
        means = [loss] if loss in self._scored else list(self._scored)  # or it is made of them
        scored = [self._scored.pop(mean) for mean in means]
        if record.weight is None and scored:
            record = record._replace(share=self._weighting.share(scored))
        self.scalars.losses.append(record)
        if self._guard:
            self._guard.check(self._state.parameters)
        with self.autocast(enabled=False):
            self._weighting.backward(loss, record, self._state.parameters, self.scaler)
        if self._guard:
            self._guard.resume(self._finished)

    def optimizer_step(self, optimizer: Optimizer) -> None:
        if self._guard:
            self._guard.pause()
        optimizers = list(self._state.optimizers.values())
        if optimizer not in optimizers:
            raise Error("this optimizer's state would not be saved: state.track() it in setup()")
        parameters = parameters_of(optimizer)
        if self._guard:
            self._guard.check(list(set(parameters) & set(self._state.parameters)))
        with self.autocast(enabled=False):
            is_weighted, by_share = self._agree(optimizers.index(optimizer))
            self._layout.reduce_gradients(parameters)  # the all-reduce
            if is_weighted:
                self._weighting.divide(parameters, self._this_round(), by_share)
            if self.scaler:
                self._unscale(self.scaler, optimizer)
            self.hooks.before_optimizer_step(optimizer)
            goes_ahead = self._clip_and_judge(optimizer, parameters)
            if self._guard:
                self._guard.allow_step()
            if not goes_ahead:
                optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers check it
            elif self.scaler:
                self.scaler.step(optimizer)
            elif self._step_optimizer:
                self._step_optimizer(optimizer)
            else:
                optimizer.step()
        self._has_stepped = True
        if self._guard:
            self._finished.update(parameters)
            self._guard.resume(self._finished)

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
        self.scalars, self._round, self._scored = Scalars([], {}, {}), 0, {}
        self._step_optimizer, self._selects = step_optimizer, selects
        try:
            with self.autocast():
                result = work()
        finally:
            if self._guard:
                self._guard.pause()
        self._step_optimizer, self._scored = None, {}
        if not self.hooks.is_default:
            self._agree(_NO_OPTIMIZER)
        self._end_round()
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
        return _MicroBatches(batches, self._backend, seed)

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

    def _clip_and_judge(self, optimizer: Optimizer, parameters: list[Tensor]) -> bool:
        """Returns whether to go on to the optimizer's step."""
        if self._stand_in_clips or not (self.clip_norm or self.skipper):
            return True
        norms = [self._layout.grad_norm(parameters)]
        self.note_norm(optimizer, norms[0])
        if self.clip_norm:
            self._layout.clip(parameters, self.clip_norm, norms[0])
        if not self.skipper:
            return True
        if not self._has_stepped:  # optimizers that share a backward pass all step, or none does
            others = [each for each in self._state.optimizers.values() if each is not optimizer]
            norms += [self._layout.grad_norm(parameters_of(each)) for each in others]
        goes_ahead = self.skipper.judge(self._name_of(optimizer), norms, self._this_round())
        facts, read = self.scalars.facts, self._backend.device.read_flag
        facts["skipped"] = (~goes_ahead).float() if self._selects else not read(goes_ahead)
        return self._selects or not facts["skipped"]

    def _name_of(self, optimizer: Optimizer) -> str:
        return next(name for name, each in self._state.optimizers.items() if each is optimizer)

    def _agree(self, optimizer: int) -> tuple[bool, bool]:
        """Whether any rank has weighted its losses, and if by shares. A rank may have no loss."""
        records = self._this_round()
        is_weighted = self._weighting.applies(records)
        some_have = any(record.weight is not None for record in records)
        some_lack = any(record.weight is None for record in records)
        if self.replicas == 1:
            return is_weighted, some_lack
        self._layout.end_passes()
        *flags, last, minus_first = self._backend.group.all_max(
            [is_weighted, some_have, some_lack, optimizer, -optimizer]
        )
        if last != -minus_first:
            raise Error(
                "the ranks do not make the same calls to optimizer_step(). All must, since it "
                "averages their gradients: make the choice alike on all ranks."
            )
        is_weighted, some_have, some_lack = map(bool, flags)
        if some_have and some_lack:
            raise Error(_MIXED)
        return is_weighted, some_lack

    def _unscale(self, scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
        for parameter in parameters_of(optimizer):
            if parameter in self._finished and parameter.grad is not None:  # by another optimizer
                parameter.grad = scaler.scale(parameter.grad)
        scaler.unscale_(optimizer)

    def _this_round(self) -> list[LossRecord]:
        return [record for record in self.scalars.losses if record.round == self._round]

    def _end_round(self) -> None:
        """Clear all gradients: no checkpoint holds them, and one loss's must not reach another."""
        for parameter in self._state.parameters:
            parameter.grad = None
        if self.scaler and self._has_stepped:
            self.scaler.update()
        self._round, self._has_stepped = self._round + 1, False
        self._finished = set()
        self._weighting.reset()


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
