"""Score every example exactly once, and leave training as it was."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tpuloop.backends.base import Backend
from tpuloop.data.feed import EvalBatch, Feed
from tpuloop.data.seeding import Purpose
from tpuloop.distributed.watchdog import Phase, Watchdog
from tpuloop.errors import Error
from tpuloop.process import NO_CONTEXT, warn_once
from tpuloop.state import is_overridden
from tpuloop.values import flatten, map_leaves, tensors_in

T = TypeVar("T")
Values = dict[str, Any]  # a CPU tensor, or a list, with a row for each example

_LONGEST_LIST = 10_000  # numbers, in one value of a row


@contextlib.contextmanager
def eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """A submodule that was left in eval mode on purpose must not come back in training mode."""
    modes = [(inner, inner.training) for module in modules for inner in module.modules()]
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for inner, training in modes:  # outermost first, since train() also sets the children
            inner.train(training)


class Evaluator:
    """Every rank must take part. An error on one is raised on all, so that they can still save."""

    def __init__(self, engine: Any, backend: Backend, watchdog: Watchdog) -> None:
        self._engine, self._backend, self._watchdog = engine, backend, watchdog
        self.batch: EvalBatch | None = None  # while one is scored

    def score_sets(
        self, feeds: Mapping[str | None, Feed], interrupted: Callable[[], bool] = lambda: False
    ) -> dict[str, Any] | None:
        """A row of metrics.jsonl, or None if it was interrupted."""
        row: dict[str, Any] = {}
        for name, feed in feeds.items():
            prefix = "eval/" if name is None else f"eval/{name}/"
            with self._eval_mode(name):
                if not (values := self._collect(feed, None, interrupted)):
                    return None
                self._backend.seed(Purpose.SUMMARIZE)
                metrics = self._together(self._summarize, values, prefix)
            examples = len(next(iter(values.values())))
            if metrics.get(f"{prefix}examples", examples) != examples:
                warn_once(
                    f"{prefix}examples is the count of examples, and replaces your metric of that "
                    "name. Give yours another name."
                )
            metrics[f"{prefix}examples"] = examples
            self._backend.sync()
            # So that all ranks judge the same numbers.
            row |= self._backend.group.broadcast(metrics)
        return row

    def predict(self, feed: Feed, fn: Callable[[Any], Any] | None) -> Values:
        with self._eval_mode(None):
            return self._collect(feed, fn, lambda: False)

    @contextlib.contextmanager
    def _eval_mode(self, name: str | None) -> Iterator[None]:
        if name is not None:  # with a single set, a subclass may use `eval_name` for its own ends
            self._engine.eval_name = name
        try:
            with eval_mode(self._engine.state.modules()):
                yield
        finally:
            if name is not None:
                del self._engine.eval_name

    def _collect(
        self, feed: Feed, fn: Callable[[Any], Any] | None, interrupted: Callable[[], bool]
    ) -> Values:
        """All scores, on the CPU, unpadded, in order and on every rank. Empty if interrupted."""
        backend = self._backend
        backend.device.announce_compile("the eval")
        self._watchdog.phase(Phase.EVAL)
        is_own = fn is not None or is_overridden(self._engine, "metrics")
        batches = feed.eval_batches("all" if backend.is_pod else "none" if is_own else "pairs")
        scored: list[Values] = []
        with contextlib.closing(batches), torch.no_grad():
            while batch := self._together(next, batches, None):
                self._watchdog.beat()
                if interrupted():
                    return {}
                backend.seed(Purpose.EVAL_BATCH, len(scored), backend.layout.replica)
                # Apart, since under SPMD a host cannot read its rows unless all hosts do.
                values = self._together(self._score, feed, batch, fn or self._metrics, is_own)
                values = self._together(self._read, values)
                scored.append({name: rows[: batch.examples] for name, rows in values.items()})

        everyones = [scored]
        if backend.group.size > 1:  # pickled first, so that no rank fails inside the collective
            sent = self._together(pickle.dumps, scored)
            everyones = [pickle.loads(each) for each in backend.group.all_gather(sent)]
        ordered = [piece for pieces in zip(*everyones, strict=True) for piece in pieces]
        return self._together(_joined, ordered)

    def _score(
        self, feed: Feed, batch: EvalBatch, fn: Callable[[Any], Any], is_own: bool
    ) -> Values:
        layout, rows = self._backend.layout, len(batch.real)
        flat = flatten(batch.contents)
        layout.check_batch(flat)
        layout.begin_micro_batch()
        self.batch = batch
        try:
            with (
                self._backend.autocast(),
                feed.annotating_errors(),
                layout.quick_reads() if is_own else NO_CONTEXT,
            ):
                result = fn(batch.contents)
        finally:
            self.batch = None
        try:
            return _checked(result, rows, rows * layout.replicas // layout.group.size)
        except Error:
            given = {len(tensor) for tensor in flat.tensors if tensor.dim()}
            if feed.collate is None or len(given) != 1 or rows in given:
                raise
        raise Error(
            f"the collate function made {given.pop()} rows of {rows} samples of {feed.name}, "
            "but an eval scores each sample once. Take bad samples out of the eval set, or set "
            "data.eval_collate to a function that gives a row for each."
        )

    def _metrics(self, batch: Any) -> Mapping[str, Any]:
        engine = self._engine
        values = engine.metrics(batch)
        if is_overridden(engine, "loss") and not is_overridden(engine, "metrics"):
            warn_once(
                f"{type(engine).__name__} has its own loss() but the default metrics(), whose loss "
                "may be another, and is reported as eval/default_loss. Override metrics() too."
            )
            return {"default_loss" if k == "loss" else k: v for k, v in values.items()}
        return values

    def _read(self, values: Values) -> Values:
        """This rank's rows, on the CPU."""
        backend = self._backend
        backend.sync()
        own_rows = backend.layout.own_rows
        values = {name: own_rows(v) if isinstance(v, Tensor) else v for name, v in values.items()}
        flat = flatten({name: rows for name, rows in values.items() if tensors_in(rows)})
        copies = backend.device.read(flat.tensors)
        halves = torch.bfloat16, torch.float16
        return values | flat.outline.fill([t.float() if t.dtype in halves else t for t in copies])

    def _summarize(self, values: Values, prefix: str) -> dict[str, Any]:
        summary, row = self._engine.summarize(values), {}
        if not hasattr(summary, "items"):
            raise Error(f"summarize() should return {{name: number}}, not {summary!r:.60}")
        for name, value in summary.items():
            try:
                row[f"{prefix}{name}"] = str(value) if isinstance(value, str) else _logged(value)
            except (TypeError, ValueError, RuntimeError):
                raise Error(
                    f"summarize() should return a text, a number or a tensor of up to "
                    f"{_LONGEST_LIST:,} numbers for each name, but {name!r} is {value!r:.60}"
                ) from None
        return row

    def _together(self, work: Callable[..., T], *arguments: Any) -> T:
        """This rank's result of `work`. If it raises on any rank, all raise."""
        own = None
        try:
            result = work(*arguments)
        except Exception as error:
            own = error
        self._backend.layout.end_passes()
        self._backend.group.raise_together("the eval", own)
        return result


def _checked(result: Any, rows: int, own_rows: int) -> Values:
    """One batch's. Under SPMD, a tensor has all hosts' `rows`, and a list this host's."""
    result = {"output": result} if isinstance(result, Tensor) else result
    if not isinstance(result, Mapping) or not result:
        raise Error("metrics() should return a mapping: {name: a value or a row for each example}")
    values = {}
    for name, value in result.items():
        if isinstance(value, np.ndarray):
            is_numeric = value.dtype.kind in "biufc"
            value = torch.from_numpy(value.copy()) if is_numeric else value.tolist()
        if isinstance(value, Tensor):
            fits, found = value.shape[:1] == (rows,), f"has the shape {list(value.shape)}"
        else:
            fits = isinstance(value, list | tuple) and len(value) == own_rows
            found = "" if fits else f"is {value!r:.60}"
        if not fits:
            raise Error(
                f"the metric {name!r} needs a value or a row for each of the batch's {rows} "
                f'examples, but it {found}. Use reduction="none".'
            )
        values[name] = value
    return values


def _joined(pieces: list[Values]) -> Values:
    """Rows whose shape varies from batch to batch become a list."""
    if any(piece.keys() != pieces[0].keys() for piece in pieces):
        raise Error("metrics() must return the same names for every batch")
    values: Values = {}
    for name in pieces[0]:
        parts = [piece[name] for piece in pieces]
        if all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
            values[name] = torch.cat(parts)
        else:
            values[name] = [row for part in parts for row in part]
    return values


def _logged(value: Any) -> Any:
    """One number, or lists of them. Strict JSON has no NaN or infinity, so there those are None."""
    table = np.array(map_leaves(value, Tensor, Tensor.tolist))
    if table.size == 1 or not table.ndim:
        return float(table.item())
    if table.size > _LONGEST_LIST or table.dtype.kind not in "biuf":
        raise ValueError
    return np.where(np.isfinite(table), table, np.array(None)).tolist()
