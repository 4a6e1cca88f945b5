"""Score every example exactly once, in batches of one shape, and leave training as it was."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tpuloop.data.seeding import Purpose
from tpuloop.errors import Error
from tpuloop.loop import feeding, plan
from tpuloop.loop.run import Run
from tpuloop.report.console import in_words
from tpuloop.runtime import phases
from tpuloop.schedule import watches_metric

Values = dict[str, Any]  # a CPU tensor, or a list, with a row for each example
Score = Callable[[Any], Mapping[str, Any]]


def evaluate(run: Run, score: Score, summarize: Callable[[Values], Mapping[str, Any]]) -> None:
    """Run the periodic eval if one is pending, or else the closing one. A signal abandons it."""
    state, progress = run.state, run.progress
    run.watchdog.phase(phases.EVAL)
    run.count_compiles("training")
    values = collect(run, run.eval_data, score, run.requests.interrupted)
    run.count_compiles("eval")
    if values is None:
        return
    run.seed(Purpose.SUMMARIZE)
    summary = {f"eval/{name}": float(value) for name, value in summarize(values).items()}
    summary["eval/examples"] = len(next(iter(values.values())))
    run.backend.cut()
    state.metrics = run.ranks.first(summary)  # all ranks judge the same numbers

    periodic = progress.eval_pending
    progress.metrics, progress.evaluated_step = dict(state.metrics), state.step
    progress.eval_pending = False
    plan.judge(progress, run.config.eval, state.step, periodic)
    if periodic and watches_metric(state.scheduler):
        state.scheduler.step(state.metrics[str(run.config.eval.best)])
    run.record(state.metrics)
    best = " (best so far)" if progress.best and progress.best.step == state.step else ""
    run.console.say(f"eval at step {state.step}: {in_words(state.metrics)}{best}")


def collect(
    run: Run, dataset: Any, score: Score, interrupted: Callable[[], bool] = lambda: False
) -> Values | None:
    """`score`'s values for a whole dataset: on the CPU, unpadded, in order, and on every rank."""
    backend, rows = run.backend, run.eval_batch_size // run.ranks.size
    run.announce_compile("the eval")
    pieces: list[Values] = []
    batches = feeding.scoring(run, dataset)
    with contextlib.closing(batches), _eval_mode(run.modules()), torch.no_grad():
        for number, (batch, real, count, padded) in enumerate(batches):
            run.watchdog.phase(phases.EVAL)
            if interrupted():
                return None
            run.padding = real, padded
            run.seed(Purpose.EVAL_BATCH, number, backend.replica)
            backend.begin_micro_batch()
            with run.gradients.autocast():
                values = _checked(score(batch), len(real), rows)
            backend.cut()
            pieces.append({name: value[:count] for name, value in _on_host(values, run).items()})

    ordered = [piece for batch in zip(*run.ranks.gather(pieces), strict=True) for piece in batch]
    return {name: _joined(name, ordered) for name in ordered[0]}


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
        for inner, training in modes:  # outermost first, so each has the last word on itself
            inner.train(training)


def _checked(result: Any, rows: int, own_rows: int) -> Values:
    result = {"output": result} if isinstance(result, Tensor) else result
    if not isinstance(result, Mapping) or not result:
        raise Error("metrics() should return a mapping: {name: a value or a row for each example}")
    values = {}
    for name, value in result.items():
        value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        is_tensor = isinstance(value, Tensor)
        fits = value.shape[:1] == (rows,) if is_tensor else _is_list_of(value, own_rows)
        if not fits:
            found = f"has the shape {list(value.shape)}" if is_tensor else f"is {value!r:.60}"
            raise Error(
                f"the metric {name!r} needs a value or a row for each of the batch's {rows} "
                f'examples, so that padding can be dropped, but it {found}. Use reduction="none".'
            )
        values[name] = value
    return values


def _is_list_of(value: Any, length: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == length


def _on_host(values: Values, run: Run) -> Values:
    names = [name for name, value in values.items() if isinstance(value, Tensor)]
    copies = run.backend.read([values[name] for name in names])
    widened = (t.float() if t.dtype in (torch.bfloat16, torch.float16) else t for t in copies)
    return values | dict(zip(names, map(run.backend.own_rows, widened), strict=True))


def _joined(name: str, pieces: list[Values]) -> Any:
    if any(piece.keys() != pieces[0].keys() for piece in pieces):
        raise Error("metrics() must return the same names for every batch")
    parts = [piece[name] for piece in pieces]
    if all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    return [row for part in parts for row in part]
