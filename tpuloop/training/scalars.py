"""The numbers that a step reports. They stay on the device until they are logged or saved."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tpuloop.errors import Error

Loss = Tensor | Mapping[str, Any]


class LossRecord(NamedTuple):
    """The scalars of one `backward` call. A round is some of those, and then optimizer steps."""

    round: int
    values: dict[str, Any]
    weight: Any


class Scalars(NamedTuple):
    losses: list[LossRecord]
    logged: dict[str, Any]  # through Engine.log


def scalar(name: str, value: Any) -> Any:
    """A number or a detached tensor of one element, not yet read from the device."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()) if value.dim() else value.detach()
    if isinstance(value, Tensor):
        raise Error(f"{name} should be one number, but it has the shape {list(value.shape)}")
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise Error(f"{name} should be a number or a tensor, not {value!r}")
    return float(value)


def split_loss(result: Loss, round_number: int) -> tuple[Tensor, LossRecord]:
    """From what `Engine.loss` returns: the tensor to differentiate, and what to report."""
    given = result if isinstance(result, Mapping) else {"loss": result}
    loss = given.get("loss")
    if not isinstance(loss, Tensor):
        raise Error(f'a loss should be a tensor, or a mapping with one as "loss", not {result!r}')
    values = {name: scalar(name, value) for name, value in given.items()}
    weight = values.pop("weight", None)
    return loss, LossRecord(round_number, values, weight)


def combine(ranks: Sequence[Scalars], accumulate: int) -> dict[str, float]:
    """One value for each name, from every rank's scalars as numbers."""
    sums: dict[tuple[int, str], float] = collections.defaultdict(float)
    weights: dict[tuple[int, str], float] = collections.defaultdict(float)
    for record in (record for scalars in ranks for record in scalars.losses):
        for name, value in record.values.items():
            key = record.round, name
            if record.weight is None:
                sums[key] += value
                weights[key] = accumulate * len(ranks)
            else:
                sums[key] += value * record.weight if record.weight else 0.0  # a mean of nothing
                weights[key] += record.weight

    values: dict[str, float] = {}
    for (number, name), total in sums.items():  # the sum of each round's mean
        values[name] = values.get(name, 0.0) + total / (weights[number, name] or 1)
    for name in dict.fromkeys(name for scalars in ranks for name in scalars.logged):
        each = [scalars.logged[name] for scalars in ranks if name in scalars.logged]
        values[name] = each[0] if len(set(each)) == 1 else sum(each) / len(each)
    return values
