"""Score every example exactly once, in batches of one shape, and leave training as it was."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tpuloop.backends import Backend
from tpuloop.data.feed import EvalBatch, Feed
from tpuloop.data.seeding import Purpose
from tpuloop.distributed.watchdog import Phase
from tpuloop.errors import Error
from tpuloop.state import State

Values = dict[str, Any]  # a CPU tensor, or a list, with a row for each example
Autocast = Callable[[], contextlib.AbstractContextManager[Any]]


class EvalFailure(Exception):
    """All ranks have left an eval together because of `error`, so they can still save."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Evaluator:
    """Scores one dataset. Every rank must take part."""

    def __init__(
        self, feed: Feed, score: Callable[[EvalBatch], Any], backend: Backend, autocast: Autocast
    ) -> None:
        self._feed, self._score, self._backend, self._autocast = feed, score, backend, autocast

    def run(
        self, state: State, summarize: Callable[[Values], Any], interrupted: Callable[[], bool]
    ) -> dict[str, float] | None:
        """A row for metrics.jsonl, or None if the eval was interrupted."""
        values = self.collect(state, interrupted)
        if not values:
            return None
        self._backend.seed(Purpose.SUMMARIZE)
        metrics = {f"eval/{name}": float(value) for name, value in summarize(values).items()}
        metrics["eval/examples"] = len(next(iter(values.values())))
        self._backend.sync()
        return self._backend.group.broadcast(metrics)  # so that all ranks judge the same numbers

    def collect(self, state: State, interrupted: Callable[[], bool] = lambda: False) -> Values:
        """All scores, on the CPU, unpadded, in order and on every rank. Empty if interrupted."""
        backend, watchdog = self._backend, self._feed.options.watchdog
        watchdog.phase(Phase.EVAL)
        scored: list[Values] = []
        batches = self._feed.eval_batches(backend.to_device)
        with contextlib.closing(batches), _eval_mode(state.modules()), torch.no_grad():
            for number, batch in enumerate(batches):
                watchdog.beat()
                if interrupted():
                    return {}
                backend.seed(Purpose.EVAL_BATCH, number, backend.layout.replica)
                scored.append(self._score_batch(batch))

        by_batch = zip(*backend.group.all_gather(scored), strict=True)
        ordered = [piece for pieces in by_batch for piece in pieces]
        return {name: _joined(name, ordered) for name in ordered[0]}

    def _score_batch(self, batch: EvalBatch) -> Values:
        backend = self._backend
        own_rows = self._feed.options.eval_batch_size // backend.group.size
        backend.layout.begin_micro_batch()
        with self._autocast():
            values = _checked(self._score(batch), len(batch.real), own_rows)
        backend.sync()

        names = [name for name, value in values.items() if isinstance(value, Tensor)]
        copies = backend.device.read([values[name] for name in names])
        for name, copy in zip(names, copies, strict=True):
            is_half = copy.dtype in (torch.bfloat16, torch.float16)
            values[name] = backend.layout.own_rows(copy.float() if is_half else copy)
        return {name: value[: batch.examples] for name, value in values.items()}


def means(values: Values) -> dict[str, float]:
    """The mean of each numeric value, by "weight" if there is one."""
    weight = values["weight"].double() if "weight" in values else None
    summary = {}
    for name, rows in values.items():
        if name != "weight" and isinstance(rows, Tensor):
            each = rows.double().reshape(len(rows), -1).mean(1)
            if weight is not None:
                # A row with no weight may well be a mean of nothing.
                each = torch.where(weight != 0, each * weight, 0.0) / weight.mean()
            summary[name] = each.mean().item()
    return summary


@contextlib.contextmanager
def _eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """A submodule that was left in eval mode on purpose must not come back in training mode."""
    modes = [(inner, inner.training) for module in modules for inner in module.modules()]
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for inner, training in modes:  # outermost first, since train() also sets the children
            inner.train(training)


def _checked(result: Any, rows: int, own_rows: int) -> Values:
    result = {"output": result} if isinstance(result, Tensor) else result
    if not isinstance(result, Mapping) or not result:
        raise Error("metrics() should return a mapping: {name: a value or a row for each example}")
    values = {}
    for name, value in result.items():
        value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        if isinstance(value, Tensor):
            fits, found = value.shape[:1] == (rows,), f"has the shape {list(value.shape)}"
        else:
            fits = isinstance(value, list | tuple) and len(value) == own_rows
            found = "" if fits else f"is {value!r:.60}"
        if not fits:
            raise Error(
                f"the metric {name!r} needs a value or a row for each of the batch's {rows} "
                f'examples, so that padding can be dropped, but it {found}. Use reduction="none".'
            )
        values[name] = value
    return values


def _joined(name: str, pieces: list[Values]) -> Any:
    if any(piece.keys() != pieces[0].keys() for piece in pieces):
        raise Error("metrics() must return the same names for every batch")
    parts = [piece[name] for piece in pieces]
    if all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    return [row for part in parts for row in part]
