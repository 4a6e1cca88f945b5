"""`train.compile` on XLA: the step as one graph, or with accumulation as two, replayed."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tpuloop.backends.graphs import Work
from tpuloop.backends.replay import Replay
from tpuloop.data.batches import Packed, pack
from tpuloop.loop import optimizer_math
from tpuloop.loop.gradients import MicroBatches, Record
from tpuloop.loop.lookout import Lookout
from tpuloop.loop.optimizer_math import Plan
from tpuloop.loop.run import Run

if TYPE_CHECKING:
    from tpuloop.engine import Engine


def obstacle(engine: Engine, run: Run) -> str | None:
    """A reason not to try, that is known before the first step."""
    if run.backend.replicas > 1:
        return "it runs in one process for each chip, and only SPMD can be replayed"
    if engine._overrides("update") and run.config.train.accumulate > 1:
        return "it has its own update() together with train.accumulate"
    return next(filter(None, map(optimizer_math.unsupported, run.gradients.optimizers)), None)


class ReplayedUpdate:
    leaves_work = False

    def __init__(self, engine: Engine, run: Run, on_refusal: Callable[[str], None]) -> None:
        self._engine, self._run, self._gradients = engine, run, run.gradients
        self._replay = Replay(run.backend.device, on_refusal)
        self._lookout = Lookout(run, self._replay.objections)
        self._sums: dict[Tensor, Tensor] = {}  # of gradients, over a step's micro-batches

    def __call__(self, batches: list[Packed]) -> None:
        if len(batches) == 1:
            self._whole_step(batches[0])
        else:
            self._accumulated_step(batches)

    def _whole_step(self, batch: Packed) -> None:
        def update(filled: Any) -> None:
            self._engine.update(MicroBatches([filled], self._run.backend, self._lookout.seed))

        self._gradients.records, self._run.logged, _ = self._do("step", update, batch)

    def _accumulated_step(self, batches: list[Packed]) -> None:
        trained = [parameter for parameter in self._gradients.parameters if parameter.requires_grad]
        if fresh := [parameter for parameter in trained if parameter not in self._sums]:
            self._sums |= {parameter: torch.zeros_like(parameter) for parameter in fresh}
            self._run.backend.cut()
        sums = list(self._sums.items())
        records: list[Record] = []
        logged: dict[str, Any] = {}
        used: set[int] = set()

        def add(filled: Any) -> frozenset[int]:
            self._lookout.seed(taken)
            self._engine.backward(self._engine.loss(filled))
            touched = [number for number, (p, _) in enumerate(sums) if p.grad is not None]
            for parameter, total in (sums[number] for number in touched):
                total.add_(parameter.grad)  # type: ignore[arg-type]
            return frozenset(touched)

        def step(weights: list[Any]) -> None:
            self._gradients.records = [Record(0, {}, weight) for weight in weights]
            for parameter, total in (sums[number] for number in sorted(used)):
                parameter.grad = total.clone()
                total.zero_()
            self._engine.optimizer_step(self._run.state.optimizer)
            self._gradients.records = []

        for taken, batch in enumerate(batches):
            new_records, new_logs, touched = self._do("micro-batch", add, batch, taken)
            records += new_records
            logged |= new_logs
            used.update(touched)
        weights = pack([record.weight for record in records])
        self._do(("update", *sorted(used)), step, weights)
        self._gradients.records, self._run.logged = records, logged

    def _do(
        self, kind: Hashable, body: Callable[[Any], Any], given: Packed, taken: int | None = None
    ) -> tuple[list[Record], dict[str, Any], Any]:
        """Trace or replay `body(given)`. Returns its records, what it logged, and its result.

        `taken` is the number of a micro-batch, for a body that steps no optimizer.
        """
        run, gradients = self._run, self._gradients
        plans = [Plan(optimizer) for optimizer in gradients.optimizers] if taken is None else []
        state, modes = self._state(plans)
        count, traced = len(given.tensors), False

        def trace(inputs: list[Tensor]) -> tuple[list[Tensor], Any]:
            nonlocal traced
            traced = True
            steps: list[tuple[int, tuple[int, ...]]] = []
            gradients.stepper = functools.partial(self._step, plans, inputs[count:], steps)
            gradients.begin_step()
            run.logged = {}
            with self._lookout.watching(), gradients.autocast():
                result = body(given.outline.fill(inputs[:count]))
            gradients.end_step()
            results = pack((gradients.records, run.logged, result))
            gradients.records, run.logged, gradients.stepper = [], {}, None
            return results.tensors, (results.outline, steps)

        work = Work(
            key=(kind, modes, _describe(given), *(plan.key for plan in plans)),
            trace=trace,
            state=state,
            inputs=given.tensors + [torch.tensor(plan.numbers) for plan in plans],
            seed=lambda number: run.micro_batch_seed((taken or 0) + number),
        )
        step = run.state.step + 1
        tensors, (outline, steps) = self._replay.run(work, step, check=step == run.total_steps)
        if not traced:
            for number, stepped in steps:
                plans[number].advance(stepped)
        return outline.fill(tensors)

    def _step(
        self, plans: list[Plan], numbers: list[Tensor], steps: list[Any], optimizer: Optimizer
    ) -> None:
        """Stands in for `optimizer.step()` while tracing."""
        number, plan = self._gradients.optimizers.index(optimizer), Plan(optimizer)
        if (plan.numbers, plan.key) == (plans[number].numbers, plans[number].key):
            stepped = plan.apply(numbers[number])
        else:
            self._replay.objections.append("it steps an optimizer twice, or changes its settings")
            stepped = plan.apply(torch.tensor(plan.numbers).to(self._run.backend.device))
        plan.advance(stepped)
        steps.append((number, stepped))
        self._replay.one_off |= len(Plan(optimizer).tensors) > len(plan.tensors)  # it made state

    def _state(self, plans: list[Plan]) -> tuple[list[Tensor], Hashable]:
        """Every tensor that the step may use or change, and the switches that change the step."""
        tensors = [tensor for tensor in self._run.tensors() if not tensor.is_cpu]
        modes = [t.requires_grad for t in tensors] + [m.training for m in self._run.submodules]
        tensors += self._sums.values()
        for plan in plans:
            tensors += plan.tensors
        return tensors, (bytes(modes), len(tensors))


def _describe(batch: Packed) -> Hashable:
    """A batch's shapes, and all of it that is not a tensor, since a step may depend on that."""
    shapes = (*[(tensor.shape, tensor.dtype) for tensor in batch.tensors],)
    try:
        return shapes, pickle.dumps(batch.outline.batch)
    except (pickle.PicklingError, TypeError, AttributeError):
        return object()  # equal to no other
