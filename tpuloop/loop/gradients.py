"""From the losses of micro-batches to one optimizer step, equal to that of one large batch."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tpuloop.backends import Backend
from tpuloop.config import Train
from tpuloop.errors import Error

Loss = Tensor | Mapping[str, Any]

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class MicroBatches(Sequence[Any]):
    """A step's micro-batches. Taking one ends the work on the last, and seeds the generators."""

    def __init__(self, batches: list[Any], backend: Backend, seed: Callable[[int], None]) -> None:
        self._batches, self._backend, self._seed = batches, backend, seed
        self._taken = 0
        seed(0)
        backend.begin_micro_batch()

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
                self._backend.cut()  # or XLA would build one huge graph
            self._seed(self._taken)
            self._backend.begin_micro_batch()
        self._taken += 1
        return batch


class Record(NamedTuple):
    """The scalars of one `backward` call. A round is some of those, and then optimizer steps."""

    round: int
    values: dict[str, Any]
    weight: Any


class Gradients:
    def __init__(self, backend: Backend, config: Train, one_loss: bool) -> None:
        """`one_loss` promises one `backward` call for each micro-batch."""
        self._backend, self._config = backend, config
        self._weighs = not one_loss or config.accumulate > 1 or backend.replicas > 1
        self.scaler = None
        if config.precision == "fp16":
            self.scaler = torch.amp.GradScaler(backend.device.type)
        self.stepper: Callable[[Optimizer], None] | None = None  # in place of optimizer.step()
        self.records: list[Record] = []
        self._round, self._stepped = 0, False
        self.manage([], [])

    def manage(self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._modules, self.optimizers = modules, optimizers
        owned: list[Tensor] = [parameter for module in modules for parameter in module.parameters()]
        owned += [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        self.parameters = list({id(parameter): parameter for parameter in owned}.values())

    def autocast(self, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
        if self._config.precision == "fp32":
            return contextlib.nullcontext()
        # Cached casts would outlive an optimizer step in the middle of an update.
        dtype = _AUTOCAST[self._config.precision]
        return torch.autocast(self._backend.device.type, dtype, enabled, cache_enabled=False)

    def begin_step(self) -> None:
        self.records, self._round = [], 0

    def backward(self, result: Loss) -> None:
        if self._stepped:
            self._end_round()
        loss, values, weight = _unpack(result)
        if any((each.weight is None) != (weight is None) for each in self._this_round()):
            raise Error("some losses of one optimizer step have a weight, and some have none")
        self.records.append(Record(self._round, values, weight))
        with self.autocast(enabled=False):
            if weight is not None and self._weighs:
                loss = loss.float() * weight
            elif self._config.accumulate > 1:
                loss = loss / self._config.accumulate
            self._backend.backward(self.scaler.scale(loss) if self.scaler else loss)

    def step(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            raise Error("this optimizer's state would not be saved: state.track() it in setup()")
        parameters = parameters_of(optimizer)
        with self.autocast(enabled=False):
            self._backend.reduce_gradients(parameters)
            self._divide_by_weight(parameters)
            if self.scaler:
                self.scaler.unscale_(optimizer)
            if self._config.clip_norm:
                self._backend.clip(parameters, self._config.clip_norm)
            if self.scaler:
                self.scaler.step(optimizer)
            elif self.stepper:
                self.stepper(optimizer)
            else:
                optimizer.step()
        self._stepped = True

    def end_step(self) -> None:
        self._end_round()
        if self._backend.replicas > 1:
            self._backend.share_buffers(_saved_buffers(self._modules))

    def _divide_by_weight(self, parameters: Sequence[Tensor]) -> None:
        weights = [each.weight for each in self._this_round() if each.weight is not None]
        if weights and self._weighs:
            total = torch.zeros((), device=self._backend.device)
            total = self._backend.average(sum(weights, total).float())
            total = torch.where(total > 0, total, 1.0)
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(total)

    def _this_round(self) -> list[Record]:
        return [record for record in self.records if record.round == self._round]

    def _end_round(self) -> None:
        """Gradients are in no checkpoint, and a generator's must not reach its critic's step."""
        for parameter in self.parameters:
            parameter.grad = None
        if self.scaler and self._stepped:
            self.scaler.update()
        self._round, self._stepped = self._round + 1, False


def combine(ranks: Sequence[Sequence[Record]], accumulate: int) -> dict[str, float]:
    """A step's value of each scalar, from every rank's records: each round's mean, summed."""
    sums: dict[tuple[int, str], float] = collections.defaultdict(float)
    weights: dict[tuple[int, str], float] = collections.defaultdict(float)
    for record in (record for records in ranks for record in records):
        for name, value in record.values.items():
            key = record.round, name
            if record.weight is None:
                sums[key] += value
                weights[key] = accumulate * len(ranks)
            else:
                sums[key] += value * record.weight if record.weight else 0.0  # a mean of nothing
                weights[key] += record.weight
    totals: dict[str, float] = collections.defaultdict(float)
    for key, total in sums.items():
        totals[key[1]] += total / (weights[key] or 1)
    return dict(totals)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def scalar(name: str, value: Any) -> Any:
    """A number or a detached tensor of one element, not yet read from the device."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()) if value.dim() else value.detach()
    if isinstance(value, Tensor):
        raise Error(f"{name} should be one number, but it has the shape {list(value.shape)}")
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise Error(f"{name} should be a number or a tensor, not {value!r}")
    return float(value)


def _unpack(result: Loss) -> tuple[Tensor, dict[str, Any], Any]:
    given = result if isinstance(result, Mapping) else {"loss": result}
    loss = given.get("loss")
    if not isinstance(loss, Tensor):
        raise Error(f'a loss should be a tensor, or a mapping with one as "loss", not {result!r}')
    values = {name: scalar(name, value) for name, value in given.items()}
    return loss, values, values.pop("weight", None)


def _saved_buffers(modules: Sequence[nn.Module]) -> list[Tensor]:
    buffers = {
        id(buffer): buffer
        for module in modules
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if name not in owner._non_persistent_buffers_set
    }
    return list(buffers.values())
