"""The numbers that a step reports. They stay on the device until they are logged or saved."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tpuloop.errors import Error

Loss = Tensor | Mapping[str, Any]


class LossRecord(NamedTuple):
    """The scalars of one `backward` call. A round is some of those, and then optimizer steps."""

    round: int
    values: dict[str, Any]
    weight: Any
    share: Any = None  # for a loss with no weight: how much of its batch was scored, if not all
    logged: Any = None  # the values that Engine.log got since the loss before, if any

    @property
    def counts(self) -> Any:
        """Its weight or its share, if it has either. With 0, it is a mean of nothing."""
        return self.share if self.weight is None else self.weight


class Scalars(NamedTuple):
    losses: list[LossRecord]
    logged: dict[str, Any]  # through Engine.log, since the last loss
    facts: dict[str, Any]  # the gradient norms, and whether the step was skipped
    set_aside: list[dict[str, Any]]  # what was logged for micro-batches before the first backward


def scalar(name: str, value: Any) -> Any:
    """A number or a detached tensor of one element, not yet read from the device."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = (
            value.full_tensor() if hasattr(value, "full_tensor") else value
        )  # as a norm of shards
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


def combine(
    ranks: Sequence[Scalars], accumulate: int, rate: float, warn: Callable[[str], None]
) -> dict[str, float]:
    """One value for each name, from every rank's scalars as numbers."""
    records = [record for scalars in ranks for record in scalars.losses]
    values: dict[str, float] = {}
    for number in dict.fromkeys(record.round for record in records):  # the sum of their means
        in_round = [record for record in records if record.round == number]
        for name, mean in _means(in_round, accumulate * len(ranks), warn).items():
            values[name] = values.get(name, 0.0) + mean

    def clash(name: str, loser: float, why: str) -> None:
        if not np.isclose(values[name], loser, atol=0, equal_nan=True):
            warn(f"two values are named train/{name}, and {why}. Give yours another name.")

    from_loss, values["lr"] = values.get("lr", rate), rate
    clash("lr", from_loss, "the optimizer's rate replaces the one from loss()")
    tables = [*(record.logged or {} for record in records), *(each.logged for each in ranks)]
    tables += [table for each in ranks for table in each.set_aside]
    for name in dict.fromkeys(name for table in tables for name in table):
        logged = _mean([pair for scalars in ranks for pair in _logged(scalars, name)])
        if name == "loss" and records:  # or it could hide that training has diverged
            clash(name, logged, "the step's own loss replaces the one from log()")
            continue
        before, values[name] = values.get(name, logged), logged
        other = "the optimizer's rate" if name == "lr" else "the one from loss()"
        clash(name, before, f"the one from log() replaces {other}")
    return values


def _means(records: list[LossRecord], parts: int, warn: Callable[[str], None]) -> dict[str, float]:
    """Of one round. Losses with no weight are each one of the batch's `parts`."""
    shares = [1.0 if record.share is None else record.share for record in records]
    if len(records) != parts and any(0 < share < 1 for share in shares):
        warn(
            "some labels are -100, and update() does not call backward() once for each "
            "micro-batch, so the step may not equal one large batch. Add up each micro-batch's "
            'losses, and give backward() {"loss": the sum, "weight": the count of scored labels}.'
        )
    sums: dict[str, float] = collections.defaultdict(float)
    totals: dict[str, float] = collections.defaultdict(float)
    for record, share in zip(records, shares, strict=True):
        weight = share if record.weight is None else record.weight
        for name, value in record.values.items():
            sums[name] += value * weight if weight else 0.0  # a mean of nothing
            if record.weight is None:
                totals[name] = parts * sum(shares) / len(shares)
            else:
                totals[name] += weight
    return {name: total / (totals[name] or 1) for name, total in sums.items()}


def _logged(scalars: Scalars, name: str) -> list[tuple[float, float]]:
    """One rank's values of a name, each with the weight of its loss."""
    losses = [each for each in scalars.losses if name in (each.logged or ())]
    values = [each.logged[name] for each in losses]
    if early := [table[name] for table in scalars.set_aside if name in table]:
        values = [*early, scalars.logged[name]] if name in scalars.logged else early
        if len(values) != len(losses := scalars.losses):
            return [(value, 1 / len(values)) for value in values]
    elif name in scalars.logged:  # it was logged after each backward, or once for the whole step
        values, losses = [*values, scalars.logged[name]], scalars.losses
        if len(values) != len(losses) or len(values) == 1:
            return [(values[-1], 1.0)]
    weights = [1.0 if each.counts is None else each.counts for each in losses]
    return list(zip(values, weights, strict=True))


def _mean(pairs: list[tuple[float, float]]) -> float:
    pairs = [pair for pair in pairs if pair[1]] or [(value, 1.0) for value, _ in pairs]
    if len({value for value, _ in pairs}) == 1:
        return pairs[0][0]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
