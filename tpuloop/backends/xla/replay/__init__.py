"""`train.compile` on XLA: trace the step a few times, and then replay its graph.

With accumulation there are two graphs: one for a micro-batch, and one for the update.
"""

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import torch_xla
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends.base import Device
from tpuloop.backends.optimizers import OptimizerStep, move_counters, unsupported
from tpuloop.backends.xla import private
from tpuloop.backends.xla.private import on_device, zeros_sharded_like
from tpuloop.backends.xla.replay.cache import GraphCache
from tpuloop.backends.xla.replay.graph import Work
from tpuloop.backends.xla.replay.reads import SideEffects
from tpuloop.distributed.group import Group
from tpuloop.process import warn_once
from tpuloop.schedule import schedulers_in
from tpuloop.state import STEP_HOOKS, State, is_overridden
from tpuloop.training.step import Stepper
from tpuloop.values import FlatTree, flatten

_TRACED = "train.compile: the step will be traced every time, because {}"
_OWN_UPDATE = "it has its own update() together with train.accumulate"


def replayed(
    stepper: Stepper, state: State, device: Device, hosts: Group, outside: list[Tensor]
) -> Any:
    """An update that replays `stepper`'s steps, or `stepper` itself if none can be replayed.

    It keeps `outside` filled with the graphs' inputs that are not in State.
    """
    if stepper.layout.replicas > 1:
        warn_once(
            _TRACED.format("it runs in one process for each chip, and only SPMD can be replayed")
        )
    elif stepper.has_custom_update and stepper.accumulate > 1:
        warn_once(_TRACED.format(_OWN_UPDATE))
    else:
        return ReplayedUpdate(stepper, state, device, hosts, outside)
    return stepper


class ReplayedUpdate:
    """Whose optimizer arithmetic a step uses, torch's or replay's, follows from the job as it is at
    that step, and never from what this launch has seen. A resume depends on that.
    """

    def __init__(
        self, stepper: Stepper, state: State, device: Device, hosts: Group, outside: list[Tensor]
    ) -> None:
        self._stepper, self._state, self._device, self._hosts = stepper, state, device, hosts
        self._engine = stepper.engine
        self._effects = SideEffects(stepper.engine, state, stepper.seed_micro_batch)
        self._cache = GraphCache(device.torch_device, hosts, self._effects, self._say_traced)
        self._sums: dict[Tensor, Tensor] = {}  # of gradients, over a step's micro-batches
        self._outside, self._has_warned = outside, False
        # With one, the graph selects the old values or the new.
        self._skipper: Any = stepper.skipper
        self._user_code_ran = True  # since the last step
        self._scheduler_is_users = False
        self._tensors: list[Tensor] | None = None  # State's, until Python may have replaced one
        self.needs_sync = False  # true while the stepper takes the steps

    def run(self, micro_batches: list[FlatTree]) -> None:
        self._after_scheduler()
        if self._user_code_ran:
            self._review()
        if self.needs_sync:
            self._stepper.run(micro_batches)
        elif len(micro_batches) == 1:
            self._stepper.scalars, _ = self._run("step", self._whole_step, micro_batches[0])
        else:
            self._stepper.scalars = self._accumulate(micro_batches)
        self._outside[:] = self._cache.outside()
        if not self.needs_sync:
            self._device.note_idle()
        if self._state.step + 1 == self._state.total_steps:
            self._cache.confirm()  # for the other kinds of batch, before any hook

    def after_user_code(self) -> None:
        self._user_code_ran = True
        self._cache.mark_stale()

    def verify_replay(self) -> None:
        self._after_scheduler()
        self._cache.confirm()
        if self._user_code_ran:  # a launch that resumes from here would trace the next step too
            self._cache.check_all_next()

    def _after_scheduler(self) -> None:
        """Do what the loop does after a hook, if the scheduler is user code."""
        if self._scheduler_is_users and not self._user_code_ran:
            self._state.refresh()
            if not self._device.is_idle():
                self._device.sync(self._state.tensors)
            self.after_user_code()

    def _review(self) -> None:
        """Look at the parts of the job that a trace does not run."""
        stepper, self._user_code_ran, self._tensors = self._stepper, False, None
        is_users = not all(map(_is_known, schedulers_in(self._state.scheduler)))
        self._scheduler_is_users = any(self._hosts.all_max([is_users]))
        why = unsupported(self._state.optimizers.values())
        if stepper.accumulate > 1 and is_overridden(self._engine, "update"):
            why = _OWN_UPDATE
        why = self._hosts.first_reason(why)
        self.needs_sync = why is not None
        if why:
            self._cache.confirm()
            self._say_traced(why)
        if self._skipper:
            for optimizer in self._state.optimizers.values():
                move_counters(optimizer, self._to_host if why else self._to_device)

    def _to_device(self, tensors: list[Tensor]) -> list[Tensor]:
        return on_device(tensors, self._device.torch_device)

    def _to_host(self, tensors: list[Tensor]) -> list[Tensor]:
        with private.our_own_reads():
            return self._device.read(tensors)

    def _say_traced(self, why: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_once(_TRACED.format(why))

    def _whole_step(self, batch: Any) -> None:
        with self._stepper.skippable():
            self._stepper.update(self._stepper.micro_batches([batch], self._effects.seed))

    def _accumulate(self, micro_batches: list[FlatTree]) -> Any:
        trained = [parameter for parameter in self._state.parameters if parameter.requires_grad]
        if fresh := [parameter for parameter in trained if parameter not in self._sums]:
            self._sums |= {parameter: zeros_sharded_like(parameter) for parameter in fresh}
            torch_xla.sync()

        buffers: list[Tensor] = []
        if self._skipper and self._skipper.has_buffers():
            _, buffers = self._run(
                "buffers", lambda _: self._skipper.copy_buffers(), flatten(None), 0
            )

        losses, logged, used = list[Any](), collections.defaultdict[str, Any](dict), set[int]()
        for taken, batch in enumerate(micro_batches):
            add = functools.partial(self._add_to_sums, taken)
            scalars, with_gradients = self._run("micro-batch", add, batch, taken)
            losses += scalars.losses
            for name, values in scalars.logged.items():  # one graph serves all micro-batches
                logged[name][taken] = values[0]
            used |= with_gradients
        needed = ["loss"] if self._skipper else []
        records = [e._replace(values={k: e.values[k] for k in needed}) for e in losses]
        step = functools.partial(self._step_from_sums, sorted(used))
        scalars, _ = self._run(("update", *sorted(used)), step, flatten((records, buffers)))
        return scalars._replace(losses=losses, logged={**logged, **scalars.logged})

    def _add_to_sums(self, taken: int, batch: Any) -> frozenset[int]:
        """Returns the numbers of the parameters that got a gradient."""
        self._effects.seed(taken)
        self._engine.backward(self._engine.loss(batch))
        used = set()
        for number, (parameter, total) in enumerate(self._sums.items()):
            if parameter.grad is not None:
                total.add_(parameter.grad)
                used.add(number)
        return frozenset(used)

    def _step_from_sums(self, used: list[int], given: Any) -> None:
        (records, buffers), sums = given, list(self._sums.items())
        for parameter, total in (sums[number] for number in used):
            parameter.grad = total.clone()
            total.zero_()
        self._stepper.gradients.losses += records
        with self._stepper.skippable(buffers):
            self._engine.optimizer_step(self._state.optimizer)

    def _run(
        self, kind: Hashable, body: Callable[[Any], Any], given: FlatTree, taken: int | None = None
    ) -> tuple[Any, Any]:
        """Trace or replay `body(given)`. Returns its scalars and its result.

        `taken` is the number of a micro-batch, for a body that steps no optimizer.
        """
        stepper = self._stepper
        optimizers = self._state.optimizers.values() if taken is None else ()
        coming = [self._coming_step(each) for each in optimizers]
        tensors, modes = self._tensors_and_modes(coming)
        count, traced = len(given.tensors), False

        def trace(inputs: list[Tensor], dry_run: bool) -> tuple[list[Tensor], Any]:
            nonlocal traced
            traced, self._tensors = True, None
            batch, numbers = given.outline.fill(inputs[:count]), inputs[count:]
            stepped: list[tuple[int, tuple[int, ...]]] = []

            def step_optimizer(optimizer: Optimizer) -> None:
                number = [each.optimizer for each in coming].index(optimizer)
                step = self._apply_step if dry_run else self._step_optimizer
                with self._effects.reads.paused():
                    stepped.append((number, tuple(step(coming[number], numbers[number]))))

            with stepper.dry_run() if dry_run else contextlib.nullcontext():
                result = stepper.compute(lambda: body(batch), step_optimizer, skips_on_device=True)
                results = flatten((stepper.scalars, result))
                del stepper.scalars  # or its tensors would look like ones that the step has kept
            return results.tensors, (results.outline, stepped)

        work = Work(
            key=(kind, modes, _describe(given), *(each.key for each in coming)),
            trace=trace,
            state=tensors,
            inputs=given.tensors + [each.as_tensor() for each in coming],
            seed=lambda number: stepper.device_seed((taken or 0) + number),
        )
        step = self._state.step + 1
        is_last = step == self._state.total_steps
        results, (outline, stepped) = self._cache.run(work, step, check=is_last)
        if not traced:
            for number, parameters in stepped:
                coming[number].advance(parameters)
        return outline.fill(results)

    def _coming_step(self, optimizer: Optimizer) -> OptimizerStep:
        """Hooks of the step may thaw a parameter in mid-step, or give a frozen one a gradient."""
        has_hooks = is_overridden(self._engine, *STEP_HOOKS)
        return OptimizerStep(optimizer, bool(self._skipper), has_hooks)

    def _apply_step(self, step: OptimizerStep, numbers: Tensor) -> dict[int, Any]:
        return step.apply(numbers, self._skipper and self._skipper.goes_ahead)

    def _step_optimizer(self, expected: OptimizerStep, numbers: Tensor) -> tuple[int, ...]:
        """Stands in for `optimizer.step()` while tracing. Returns which parameters took part."""
        optimizer = expected.optimizer
        if why := unsupported([optimizer]):  # the step itself has brought that about
            self._effects.obstacles.append(why)
            self._say_traced(why)
            if not self._skipper or self._device.read_flag(self._skipper.goes_ahead):
                optimizer.step()
            return ()
        step = self._coming_step(optimizer)
        if (step.numbers, step.key) != (expected.numbers, expected.key):
            self._effects.obstacles.append("it steps an optimizer twice, or changes its settings")
            numbers = step.as_tensor().to(self._device.torch_device)
        operands = self._apply_step(step, numbers)
        parameters = tuple(operands)
        step.keep_new_state(operands)
        step.advance(parameters)
        self._cache.one_off |= len(self._coming_step(optimizer).tensors) > len(step.tensors)
        return parameters

    def _tensors_and_modes(self, coming: list[OptimizerStep]) -> tuple[list[Tensor], Hashable]:
        """Every tensor that the step may use or change, and the switches that change the step."""
        if self._tensors is None:
            self._tensors = [tensor for tensor in self._state.tensors() if not tensor.is_cpu]
            if self._state.tracked:  # a state_dict() may compute tensors, which no step can use
                lasting = set(map(id, self._state.tensors()))
                self._tensors = [tensor for tensor in self._tensors if id(tensor) in lasting]
        tensors = self._tensors.copy()
        modes = [t.requires_grad for t in tensors] + [m.training for m in self._state.submodules]
        tensors += self._sums.values()
        for step in coming:
            tensors += step.tensors
        return tensors, (bytes(modes), len(tensors))


def _is_known(scheduler: Any) -> bool:
    """Whether stepping it changes nothing but itself and the optimizer's settings."""
    package = type(scheduler).__module__.split(".")[0]
    return package in ("torch", "tpuloop") and "step" not in getattr(scheduler, "__dict__", {})


def _describe(batch: FlatTree) -> Hashable:
    """A batch's shapes, and all of it that is not a tensor, since a step may depend on that."""
    shapes = tuple([(tensor.shape, tensor.dtype) for tensor in batch.tensors])
    try:
        return shapes, batch.outline.key()
    except (pickle.PicklingError, TypeError, AttributeError):
        return object()  # equal to no other
