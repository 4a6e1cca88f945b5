"""The numbers that a step reports. They stay on the device until they are logged or saved."""

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tpuloop.backends.base import Backend
from tpuloop.errors import Error
from tpuloop.process import warn_once
from tpuloop.state import State
from tpuloop.values import map_leaves, tensors_in

Loss = Tensor | Mapping[str, Any]
WHOLE_STEP = -1  # in place of the number of a micro-batch
_MOST_SKIPS, _OF_STEPS = 90, 100
_MOST_UNSCORED = 50  # steps at the start of a run
_NAMED_SKIPS = 10  # in a launch; later ones are only counted


class LossRecord(NamedTuple):
    """The scalars of one `backward` call. A round is some of those, and then optimizer steps."""

    round: int
    values: dict[str, Any]
    weight: Any
    share: Any = None  # for a loss with no weight: how much of its batch was scored, if not all

    @property
    def counts(self) -> Any:
        """Its weight or its share, if it has either. With 0, it is a mean of nothing."""
        return self.share if self.weight is None else self.weight


class Scalars(NamedTuple):
    losses: list[LossRecord]
    logged: dict[str, dict[int, Any]]  # through Engine.log: by name, and then by micro-batch
    facts: dict[str, Any]  # the gradient norms, and whether the step was skipped


def scalar(name: str, value: Any) -> Any:
    """A number or a detached tensor of one element, not yet read from the device."""
    if isinstance(value, Tensor) and value.numel() == 1:
        if hasattr(value, "full_tensor"):  # as a norm of shards is
            value = value.full_tensor()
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


def combine(ranks: Sequence[Scalars], accumulate: int, rate: float) -> dict[str, float]:
    """One value for each name, from every rank's scalars as numbers."""
    records = [record for scalars in ranks for record in scalars.losses]
    values: dict[str, float] = {}
    for number in dict.fromkeys(record.round for record in records):  # the sum of their means
        in_round = [record for record in records if record.round == number]
        for name, mean in _means(in_round, accumulate * len(ranks)).items():
            values[name] = values.get(name, 0.0) + mean

    def clash(name: str, loser: float, why: str) -> None:
        if not np.isclose(values[name], loser, atol=0, equal_nan=True):
            warn_once(f"two values are named train/{name}, and {why}. Give yours another name.")

    from_loss, values["lr"] = values.get("lr", rate), rate
    clash("lr", from_loss, "the optimizer's rate replaces the one from loss()")
    for name in dict.fromkeys(name for each in ranks for name in each.logged):
        logged = _mean([pair for each in ranks for pair in _logged(each, name, accumulate)])
        if name == "loss" and records:  # or it could hide that training has diverged
            clash(name, logged, "the step's own loss replaces the one from log()")
            continue
        before, values[name] = values.get(name, logged), logged
        other = "the optimizer's rate" if name == "lr" else "the one from loss()"
        clash(name, before, f"the one from log() replaces {other}")
    return values


def _means(records: list[LossRecord], parts: int) -> dict[str, float]:
    """Of one round. Losses with no weight are each one of the batch's `parts`."""
    shares = [1.0 if record.share is None else record.share for record in records]
    if len(records) != parts and any(0 < share < 1 for share in shares):
        warn_once(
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


def _logged(scalars: Scalars, name: str, accumulate: int) -> list[tuple[float, float]]:
    """One rank's values of a name, each with the weight of its micro-batch's loss."""
    values, losses = scalars.logged.get(name, {}), scalars.losses
    if WHOLE_STEP in values:
        return [(values[WHOLE_STEP], 1.0)]
    counts = dict(enumerate(each.counts for each in losses)) if len(losses) == accumulate else {}
    return [(value, 1.0 if counts.get(n) is None else counts[n]) for n, value in values.items()]


def _mean(pairs: list[tuple[float, float]]) -> float:
    pairs = [pair for pair in pairs if pair[1]] or [(value, 1.0) for value, _ in pairs]
    if len({value for value, _ in pairs}) == 1:
        return pairs[0][0]
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)


class StepRecord(NamedTuple):
    """What tells whether one step went well on one rank."""

    step: int
    position: int  # of its first sample
    losses: list[Any]
    weights: list[Any]  # None for a loss that has none
    facts: dict[str, Any]


class LossMonitor:
    """Looks at every step's loss, a few steps late, so that no step waits for the device.

    All steps are looked at before a save, so where a run stops does not depend on any interval.
    `samples` names those of the step that begins at a position, up to a limit.
    """

    def __init__(self, state: State, is_scaled: bool, samples: Callable[[int, int], str]) -> None:
        self._state, self._is_scaled, self._samples = state, is_scaled, samples
        self.unread: list[StepRecord] = []
        self._named = 0  # skipped steps
        self._previous: StepRecord | None = None

    def add(self, step: int, position: int, scalars: Scalars) -> None:
        losses = [each.values["loss"] for each in scalars.losses]
        losses = losses or list(scalars.logged.get("loss", {0: 0}).values())
        weights = [each.counts for each in scalars.losses] or [None] * len(losses)
        self.unread.append(StepRecord(step, position, losses, weights, scalars.facts))

    def read(self, other: Any, backend: Backend) -> list[Any]:
        """Check the steps so far. Returns each rank's `other`, read in the same transfer."""
        unread, self.unread = self.unread, []
        held = (v for each in unread for v in (*each.losses, *each.weights, *each.facts.values()))
        tensors = tensors_in(other) + [value for value in held if isinstance(value, Tensor)]
        numbers = dict(zip(map(id, tensors), backend.device.read_numbers(tensors), strict=True))

        def read(values: Iterable[Any]) -> list[Any]:
            return [numbers.get(id(value), value) for value in values]

        records = [
            StepRecord(
                *each[:2],
                read(each.losses),
                read(each.weights),
                dict(zip(each.facts, read(each.facts.values()), strict=True)),
            )
            for each in unread
        ]
        own = map_leaves(other, Tensor, lambda tensor: numbers[id(tensor)]), records
        others, everyones = zip(*backend.group.all_gather(own), strict=True)
        for ranks in zip(*everyones, strict=True):
            self._check(ranks)
        return list(others)

    def _check(self, ranks: Sequence[StepRecord]) -> None:
        """Count a skipped step, and refuse a bad one that was not skipped."""
        record = ranks[0]
        pairs = [pair for each in ranks for pair in zip(each.losses, each.weights, strict=True)]
        losses = [loss * (weight or 1) for loss, weight in pairs if weight != 0]
        bad_loss, bad_norm = (
            _not_finite("loss", losses),
            _not_finite("gradient norm", record.facts.values()),
        )
        if record.facts.get("skipped"):
            self._count_skip(record, bad_loss or bad_norm or "the gradient norm is a spike")
        elif why := bad_loss or (not self._is_scaled and bad_norm):  # fp16's scaler skips those
            raise Error(self._diverged(record, why))
        self._previous = record
        if not losses:
            self._count_unscored(record.step)

    def _count_unscored(self, step: int) -> None:
        if self._state.progress.unscored == step - 1:
            self._state.progress.unscored = step
            if step >= min(_MOST_UNSCORED, self._state.total_steps):
                raise Error(
                    f"the run trains on nothing: up to step {step}, every label is -100, or every "
                    "loss has the weight 0. Look at the labels of one sample. A response marker "
                    "that never matches, or a length that cuts all answers off, has this effect."
                )

    def _diverged(self, record: StepRecord, why: str) -> str:
        text = f"training has diverged: {why} at step {record.step}, "
        text += f"on {self._samples(record.position, 256)}."
        if self._previous and not record.facts:
            earlier = self._samples(self._previous.position, 256)
            text += (
                f" Gradients are not measured, so the cause may be the step before, on {earlier}."
            )
        return (
            f"{text} Earlier checkpoints are untouched. To go on past bad steps, launch again with "
            "train.skip=nonfinite. Or try a lower learning rate, or train.clip_norm."
        )

    def _count_skip(self, record: StepRecord, why: str) -> None:
        progress, step = self._state.progress, record.step
        recent = [each for each in progress.recent_skips if each > step - _OF_STEPS] + [step]
        progress.skipped, progress.recent_skips = progress.skipped + 1, recent
        if len(recent) >= _MOST_SKIPS:
            raise Error(
                f"train.skip has skipped {len(recent)} of the steps from {recent[0]} to {step}, so "
                f"the run stops: in the last, {why}. Earlier checkpoints are untouched. Mend the "
                "data, or go back with `tpuloop rewind` and a lower learning rate."
            )
        self._named += 1
        if self._named <= _NAMED_SKIPS:
            last = " From here on, train/skipped counts them." * (self._named == _NAMED_SKIPS)
            samples = self._samples(record.position, 16)
            warn_once(f"step {step} is skipped: {why}, on {samples}.{last}")


def _not_finite(what: str, values: Iterable[float]) -> str | None:
    return next((f"the {what} is {value}" for value in values if not math.isfinite(value)), None)
