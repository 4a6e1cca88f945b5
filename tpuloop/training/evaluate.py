"""Score every example exactly once, and leave training as it was."""

import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tpuloop.backends import Backend
from tpuloop.backends.layout import OutOfStep
from tpuloop.data.feed import EvalBatch, Feed
from tpuloop.data.seeding import Purpose
from tpuloop.distributed.watchdog import Phase
from tpuloop.errors import ConfigError, Error, SharedFailure, describe
from tpuloop.state import State
from tpuloop.training import scores
from tpuloop.training.scores import Values
from tpuloop.trees import pack

T = TypeVar("T")
Autocast = Callable[[], contextlib.AbstractContextManager[Any]]


class Evaluator:
    """Scores one dataset. Every rank must take part."""

    def __init__(
        self, feed: Feed, score: Callable[[EvalBatch], Any], backend: Backend, autocast: Autocast
    ) -> None:
        self._feed, self._score, self._backend, self._autocast = feed, score, backend, autocast

    def run(
        self,
        state: State,
        name: str | None,
        summarize: Callable[[Values], Any],
        interrupted: Callable[[], bool],
    ) -> dict[str, Any] | None:
        """The set's values for metrics.jsonl, or None if interrupted. Raises SharedFailure."""
        prefix = "eval/" if name is None else f"eval/{name}/"
        with _eval_mode(state.modules()):
            values = self._collect(interrupted)
            if not values:
                return None
            self._backend.seed(Purpose.SUMMARIZE)
            metrics = self._together(lambda: scores.as_row(summarize(values), prefix))
        examples = len(next(iter(values.values())))
        if metrics.get(f"{prefix}examples", examples) != examples:
            self._feed.options.warn(
                f"{prefix}examples is the count of examples, and replaces your metric of that "
                "name. Give yours another name."
            )
        metrics[f"{prefix}examples"] = examples
        self._backend.sync()
        return self._backend.group.broadcast(metrics)  # so that all ranks judge the same numbers

    def collect(self, state: State, interrupted: Callable[[], bool] = lambda: False) -> Values:
        """All scores, on the CPU, unpadded, in order and on every rank. Empty if interrupted."""
        try:
            with _eval_mode(state.modules()):
                return self._collect(interrupted)
        except SharedFailure as failure:
            error = failure.error
        raise error

    def _collect(self, interrupted: Callable[[], bool]) -> Values:
        backend, watchdog = self._backend, self._feed.options.watchdog
        watchdog.phase(Phase.EVAL)
        scored: list[Values] = []
        batches = self._feed.eval_batches(backend.to_device)
        with contextlib.closing(batches), torch.no_grad():
            while batch := self._together(lambda: next(batches, None)):
                watchdog.beat()
                if interrupted():
                    return {}
                backend.seed(Purpose.EVAL_BATCH, len(scored), backend.layout.replica)
                # Apart, since under SPMD a host cannot read its rows unless all hosts do.
                values = self._together(functools.partial(self._score_batch, batch))
                values = self._together(functools.partial(self._read, values))
                scored.append({name: rows[: batch.examples] for name, rows in values.items()})

        everyones = [scored]
        if backend.group.size > 1:  # pickled first, so that no rank fails inside the collective
            sent = self._together(lambda: pickle.dumps(scored))
            everyones = [pickle.loads(each) for each in backend.group.all_gather(sent)]
        ordered = [piece for pieces in zip(*everyones, strict=True) for piece in pieces]
        return self._together(lambda: scores.joined(ordered))

    def _score_batch(self, batch: EvalBatch) -> Values:
        layout, rows = self._backend.layout, len(batch.real)
        packed = pack(batch.contents)
        layout.check_batch(packed)
        layout.begin_micro_batch()
        with self._autocast():
            result = self._score(batch)
        try:
            return scores.checked(result, rows, rows * layout.replicas // layout.group.size)
        except Error:
            given = {len(tensor) for tensor in packed.tensors if tensor.dim()}
            if self._feed.options.collate is None or len(given) != 1 or rows in given:
                raise
        raise Error(
            f"the collate function made {given.pop()} rows of {rows} samples of {self._feed.name}, "
            "but an eval scores each sample once. Take bad samples out of the eval set, or set "
            "data.eval_collate to a function that gives a row for each."
        )

    def _read(self, values: Values) -> Values:
        """This rank's rows, on the CPU."""
        backend = self._backend
        backend.sync()
        own_rows = backend.layout.own_rows
        values = {name: own_rows(v) if isinstance(v, Tensor) else v for name, v in values.items()}
        packed = pack({name: rows for name, rows in values.items() if pack(rows).tensors})
        copies = backend.device.read(packed.tensors)
        halves = torch.bfloat16, torch.float16
        return values | packed.outline.fill([t.float() if t.dtype in halves else t for t in copies])

    def _together(self, work: Callable[[], T]) -> T:
        """This rank's result of `work`. If it raises on any rank, all raise SharedFailure."""
        group, layout = self._backend.group, self._backend.layout
        own = None
        try:
            result = work()
        except Exception as error:
            own = error
        layout.end_passes()
        if not group.all_max([own is not None])[0]:
            return result

        layout.release()
        # A rank that is only out of step may be so because of another's error.
        report = None if own is None else (isinstance(own, OutOfStep), group.rank, *describe(own))
        out_of_step, rank, status, text = min(each for each in group.all_gather(report) if each)
        if own is not None and isinstance(own, OutOfStep) == out_of_step:
            raise SharedFailure(own)
        kind = ConfigError if status == ConfigError.status else Error
        raise SharedFailure(kind(f"the eval failed on rank {rank}: {text}"))


def means(values: Values) -> dict[str, float]:
    """The mean of each numeric value, by "weight" if there is one."""
    weights = values.get("weight")
    each = {name: scores.mean(rows, weights) for name, rows in values.items() if name != "weight"}
    if math.isnan(each.get("accuracy") or 0):  # the default metrics could not tell it
        del each["accuracy"]
    return {name: mean for name, mean in each.items() if mean is not None}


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
