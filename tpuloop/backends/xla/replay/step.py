"""The step as one replayed graph, or with accumulation as two: a micro-batch, and the update."""

import functools
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends.compiler import Stepper, Update
from tpuloop.backends.device import Say
from tpuloop.backends.xla.replay.cache import GraphCache
from tpuloop.backends.xla.replay.graph import Work
from tpuloop.backends.xla.replay.optimizers import OptimizerStep, unsupported
from tpuloop.backends.xla.replay.side_effects import SideEffects
from tpuloop.state import State
from tpuloop.trees import Packed, pack


def replayed(stepper: Stepper, state: State, device: torch.device, warn: Say) -> Update:
    """An update that replays `stepper`'s steps, or `stepper` itself if they cannot be replayed."""

    def refuse(why: str) -> None:
        warn(f"train.compile: the step will be traced every time, because {why}")

    if stepper.replicas > 1:
        refuse("it runs in one process for each chip, and only SPMD can be replayed")
    elif not stepper.hooks.is_default and stepper.accumulate > 1:
        refuse("it has its own update() together with train.accumulate")
    elif why := unsupported(state.optimizers.values()):
        refuse(why)
    else:
        return ReplayedUpdate(stepper, state, device, refuse)
    return stepper


class ReplayedUpdate:
    needs_sync = False

    def __init__(self, stepper: Stepper, state: State, device: torch.device, refuse: Say) -> None:
        self._stepper, self._state, self._device = stepper, state, device
        self._optimizers = list(state.optimizers.values())
        self._cache = GraphCache(device, refuse)
        self._effects = SideEffects(state, stepper.seed_micro_batch, self._cache.objections)
        self._sums: dict[Tensor, Tensor] = {}  # of gradients, over a step's micro-batches

    def run(self, micro_batches: list[Packed]) -> None:
        if len(micro_batches) == 1:
            self._stepper.scalars, _ = self._run("step", self._whole_step, micro_batches[0])
        else:
            self._stepper.scalars = self._accumulate(micro_batches)

    def after_user_code(self) -> None:
        pass

    def confirm(self) -> None:
        pass

    def _whole_step(self, batch: Any) -> None:
        self._stepper.hooks.update(self._stepper.micro_batches([batch], self._effects.seed))

    def _accumulate(self, micro_batches: list[Packed]) -> Any:
        trained = [parameter for parameter in self._state.parameters if parameter.requires_grad]
        if fresh := [parameter for parameter in trained if parameter not in self._sums]:
            self._sums |= {parameter: torch.zeros_like(parameter) for parameter in fresh}
            torch_xla.sync()

        losses, logged, used = list[Any](), dict[str, Any](), set[int]()
        for taken, batch in enumerate(micro_batches):
            add = functools.partial(self._add_to_sums, taken)
            scalars, with_gradients = self._run("micro-batch", add, batch, taken)
            losses += scalars.losses
            logged |= scalars.logged
            used |= with_gradients
        weights = pack([record._replace(values={}) for record in losses])
        step = functools.partial(self._step_from_sums, sorted(used))
        self._run(("update", *sorted(used)), step, weights)
        return scalars._replace(losses=losses, logged=logged)

    def _add_to_sums(self, taken: int, batch: Any) -> frozenset[int]:
        """Returns the numbers of the parameters that got a gradient."""
        self._effects.seed(taken)
        self._stepper.hooks.micro_batch(batch)
        used = set()
        for number, (parameter, total) in enumerate(self._sums.items()):
            if parameter.grad is not None:
                total.add_(parameter.grad)
                used.add(number)
        return frozenset(used)

    def _step_from_sums(self, used: list[int], weights: Any) -> None:
        sums = list(self._sums.items())
        for parameter, total in (sums[number] for number in used):
            parameter.grad = total.clone()
            total.zero_()
        self._stepper.scalars.losses.extend(weights)
        self._stepper.hooks.optimizer_step()
        self._stepper.scalars.losses.clear()

    def _run(
        self, kind: Hashable, body: Callable[[Any], Any], given: Packed, taken: int | None = None
    ) -> tuple[Any, Any]:
        """Trace or replay `body(given)`. Returns its scalars and its result.

        `taken` is the number of a micro-batch, for a body that steps no optimizer.
        """
        stepper = self._stepper
        coming = [OptimizerStep(each) for each in self._optimizers] if taken is None else []
        tensors, modes = self._tensors_and_modes(coming)
        count, traced = len(given.tensors), False

        def trace(inputs: list[Tensor]) -> tuple[list[Tensor], Any]:
            nonlocal traced
            traced = True
            batch, numbers = given.outline.fill(inputs[:count]), inputs[count:]
            stepped: list[tuple[int, tuple[int, ...]]] = []
            step_optimizer = functools.partial(self._step_optimizer, coming, numbers, stepped)
            with self._effects.watching():
                result = stepper.compute(lambda: body(batch), step_optimizer)
            results = pack((stepper.scalars, result))
            stepper.scalars = None  # or its tensors would look like ones that the step has kept
            return results.tensors, (results.outline, stepped)

        work = Work(
            key=(kind, modes, _describe(given), *(each.key for each in coming)),
            trace=trace,
            state=tensors,
            inputs=given.tensors + [torch.tensor(each.numbers) for each in coming],
            seed=lambda number: stepper.device_seed((taken or 0) + number),
        )
        step = self._state.step + 1
        is_last = step == self._state.total_steps
        results, (outline, stepped) = self._cache.run(work, step, check=is_last)
        if not traced:
            for number, parameters in stepped:
                coming[number].advance(parameters)
        return outline.fill(results)

    def _step_optimizer(
        self,
        expected: list[OptimizerStep],
        numbers: list[Tensor],
        stepped: list[tuple[int, tuple[int, ...]]],
        optimizer: Optimizer,
    ) -> None:
        """Stands in for `optimizer.step()` while tracing, and notes in `stepped` what it did."""
        number, step = self._optimizers.index(optimizer), OptimizerStep(optimizer)
        if (step.numbers, step.key) == (expected[number].numbers, expected[number].key):
            parameters = step.apply(numbers[number])
        else:
            self._cache.objections.append("it steps an optimizer twice, or changes its settings")
            parameters = step.apply(torch.tensor(step.numbers).to(self._device))
        step.advance(parameters)
        stepped.append((number, parameters))
        made_state = len(OptimizerStep(optimizer).tensors) > len(step.tensors)
        self._cache.one_off |= made_state

    def _tensors_and_modes(self, coming: list[OptimizerStep]) -> tuple[list[Tensor], Hashable]:
        """Every tensor that the step may use or change, and the switches that change the step."""
        tensors = [tensor for tensor in self._state.tensors() if not tensor.is_cpu]
        modes = [t.requires_grad for t in tensors] + [m.training for m in self._state.submodules]
        tensors += self._sums.values()
        for step in coming:
            tensors += step.tensors
        return tensors, (bytes(modes), len(tensors))


def _describe(batch: Packed) -> Hashable:
    """A batch's shapes, and all of it that is not a tensor, since a step may depend on that."""
    shapes = tuple([(tensor.shape, tensor.dtype) for tensor in batch.tensors])
    try:
        return shapes, pickle.dumps(batch.outline.tree)
    except (pickle.PicklingError, TypeError, AttributeError):
        return object()  # equal to no other
