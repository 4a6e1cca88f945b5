"""`train.compile` on TorchTPU: a graph for the loss, and one for the clipping with the optimizer.

Compiled code does not round as eager code does. So what is compiled follows from the job, and
never from what this launch has seen. A resume depends on that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.backends.base import compile_in_place
from tpuloop.backends.optimizers import Operand, OptimizerStep, unsupported, update_all
from tpuloop.errors import Error
from tpuloop.process import say, say_once
from tpuloop.search import Found, Search, Slot, roots
from tpuloop.state import State, is_overridden, parameters_of
from tpuloop.training.step import Stepper
from tpuloop.values import FlatTree

_OPTIONS: Any = {"backend": "tpu", "dynamic": False}
_CONSTANT = "self.config", "self.state.config", "self.state.total_steps", "self.state.known_steps"


class CompiledUpdate:
    needs_sync = False

    def __init__(self, stepper: Stepper, state: State, device: torch.device) -> None:
        self._stepper, self._device = stepper, device
        self._clip_and_update = torch.compile(_clip_and_update, **_OPTIONS)
        # Shards need a collective for their norm. A user's update may look at clipped gradients.
        self._clips = not (stepper.has_custom_update or stepper.layout.shards or stepper.skipper)
        self._loss: Callable[[Any], Any] | None = None
        if why := _why_not_the_loss(stepper, state):
            say(f"train.compile: the model is compiled, but not the loss, because {why}.")
            for module in state.placed:
                compile_in_place(module, state, **_OPTIONS)
        else:
            self._loss = torch.compile(lambda batch: stepper.engine.loss(batch), **_OPTIONS)

    def run(self, micro_batches: list[FlatTree]) -> None:
        is_default = not is_overridden(self._stepper.engine, "update")
        update = self._update if self._loss and is_default else None
        try:
            self._stepper.run(micro_batches, update, self._step_optimizer, self._clips)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            why = str(error.inner_exception).strip().partition("\n")[0]
            raise Error(
                f"TorchTPU could not compile the step ({why}). Set train.compile=false, or keep "
                "that part out of the graph with torch.compiler.disable."
            ) from error

    def after_user_code(self) -> None:
        """Dynamo's guards notice what hooks have changed."""

    def verify_replay(self) -> None:
        """The guards have confirmed every step."""

    def _update(self, batches: Sequence[Any]) -> None:
        assert self._loss is not None
        for batch in batches:
            self._stepper.engine.backward(self._loss(batch))
        self._stepper.engine.optimizer_step(self._stepper.state.optimizer)

    @torch.no_grad()
    def _step_optimizer(self, optimizer: Optimizer) -> None:
        max_norm = self._stepper.clip_norm if self._clips else None
        parameters = parameters_of(optimizer)
        if why := unsupported([optimizer], self._stepper.loop_hooks):
            say_once(f"train.compile: the optimizer is not compiled, because {why}.")
            if max_norm:
                self._stepper.note_norm(optimizer, nn.utils.clip_grad_norm_(parameters, max_norm))
            optimizer.step()
            return
        step = OptimizerStep(optimizer)
        if operands := step.operands():
            numbers = step.as_tensor().to(self._device, non_blocking=True)
            if not self._stepper.layout.shards:
                norm = self._clip_and_update(list(operands.values()), numbers, max_norm)
                if max_norm:
                    self._stepper.note_norm(optimizer, norm)
            elif any(each.flags["momentum"] and not each.state for each in operands.values()):
                update_all(list(operands.values()), numbers)  # its new state must be sharded too
            else:
                self._clip_and_update(list(map(_own_shards, operands.values())), numbers, None)
        step.keep_new_state(operands)
        step.advance(tuple(operands))


def _clip_and_update(operands: list[Operand], numbers: Tensor, max_norm: float | None) -> Any:
    norm = None
    if max_norm:
        norms = [torch.linalg.vector_norm(each.grad, dtype=torch.float32) for each in operands]
        norm = torch.linalg.vector_norm(torch.stack(norms))
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        operands = [each._replace(grad=each.grad * factor) for each in operands]
    update_all(operands, numbers)
    return norm


def _own_shards(operand: Operand) -> Operand:
    """TorchTPU cannot compile a DTensor whose shards differ in size."""

    def local(tensor: Any) -> Any:
        return tensor.to_local().detach() if hasattr(tensor, "to_local") else tensor

    state = {name: local(value) for name, value in operand.state.items()}
    return operand._replace(
        parameter=local(operand.parameter), grad=local(operand.grad), state=state
    )


def _is_object(found: Found) -> bool:
    return not isinstance(found.value, dict)


def _why_not_the_loss(stepper: Stepper, state: State) -> str | None:
    """Dynamo would compile all of the model again for each new value of a Python number."""
    if stepper.has_custom_update:
        return "the engine has its own update()"
    if stepper.layout.shards:
        return "it is sharded"
    modules = set(map(id, state.submodules))
    engine = {"self": stepper.engine}
    search = Search(roots(engine), ["loss"], _is_object, lambda value: id(value) in modules)
    counters = [
        Slot(f"self.state.{n}", state, n) for n in ("epoch", "samples") if n in search.names
    ]
    for slot in search.slots + counters * (id(state) in search.found):
        may_change = slot.path.startswith("self.") and not slot.path.startswith(_CONSTANT)
        if may_change and isinstance(slot.get(), int | float):
            return f"loss() reads the Python number {slot.path}, which may change"
    return None
