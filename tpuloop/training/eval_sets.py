"""Tell one eval set from another, so that a new one is not judged by the old one's best."""

import contextlib
import functools
import math
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpuloop.config.schema import settings
from tpuloop.data import is_stream
from tpuloop.data.batches import EvalSource
from tpuloop.data.feed import Feed
from tpuloop.data.seeding import OwnGenerators
from tpuloop.errors import Error, some
from tpuloop.schedule import forget_best
from tpuloop.state import Progress, State
from tpuloop.training import policy
from tpuloop.values import fields_of

_SAMPLES = 16


class EvalSets:
    """`best` is the metric that `eval.best` names."""

    def __init__(self, feeds: Mapping[str | None, Feed], best: str | None) -> None:
        self._feeds, self._best = feeds, best

    def mark(self, progress: Progress) -> None:
        """Note that the scores are of these sets."""
        progress.eval_set = self._fingerprints.get(None, [])
        progress.eval_sets = {k: v for k, v in self._fingerprints.items() if k is not None}

    def follow(self, state: State) -> list[str]:
        """On a resume, forget the scores of any other set. Returns what to say about that."""
        progress = state.progress
        scored: dict[Any, list[float]] = progress.eval_sets or {None: progress.eval_set}
        if not self._feeds or not any(scored.values()):
            return []
        now = self._fingerprints
        new = [name for name in now if name not in scored or not _is_same(scored[name], now[name])]
        if not new:
            return []
        if not any(name is None or str(self._best).startswith(f"eval/{name}/") for name in new):
            progress.evaluated_step = None
            return [f"  New or changed eval sets: {some(new)}."]
        state.progress, state.metrics = policy.progress_after_new_eval_set(progress), {}
        forget_best(state.scheduler)
        return ["  The eval set has changed, so the best score and patience start afresh."]

    @functools.cached_property
    def _fingerprints(self) -> dict[str | None, list[float]]:
        """A few numbers that depend on the examples. Every rank must ask, and gets rank 0's."""
        group = next(iter(self._feeds.values())).options.group
        own = {k: _measure(k, feed) for k, feed in self._feeds.items() if group.rank == 0}
        return group.broadcast(own)


def _measure(name: str | None, feed: Feed) -> list[float]:
    """A stream is not read: its settings stand in for it."""
    data = feed.options.config.data
    collate = _number(repr(settings(data.eval_collate)))
    if is_stream(feed.dataset):
        node = data.eval if name is None else (data.eval or {}).get(name, data.eval)
        return [_number(repr(settings(node))), collate]
    numbers = [float(len(feed.dataset)), collate]
    with contextlib.suppress(Error):  # the eval itself reports a sample that cannot be read
        samples = _read(feed)
        if _is_same(samples, _read(feed)):  # or they are random, and would tell nothing
            numbers += samples
    return numbers


def _read(feed: Feed) -> list[float]:
    length = len(feed.dataset)
    source = EvalSource(
        feed.dataset, 1, feed.options.config.seed, list, feed.generators, OwnGenerators(None)
    )
    starts = range(0, length, length // _SAMPLES | 1)  # odd, to miss no half of a pattern
    with contextlib.closing(feed.fetch(source, starts, on_host=True)) as samples:
        return [_number(sample.unflatten()[0]) for sample in samples]


def _is_same(first: list[float], second: list[float]) -> bool:
    """To rounding, since another machine may decode or resize an image a little differently."""
    pairs = zip(first, second, strict=False)
    return all(math.isclose(*pair, rel_tol=1e-5, abs_tol=1e-5) for pair in pairs)


def _number(value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        value = torch.tensor(np.array(value, dtype=np.float64))
    if isinstance(value, Tensor) and not value.is_complex() and not value.is_sparse:
        values = value.detach().flatten().double().nan_to_num(0, 0, 0)
        weights = torch.linspace(1, 2, len(values), dtype=torch.float64)  # so that order counts
        return (values @ weights).item() / max(len(values), 1)
    if isinstance(value, int | float):
        return float(value) if math.isfinite(value) else 0.0
    if isinstance(value, str) and not os.path.isabs(value):  # data may move
        return zlib.crc32(value.encode(errors="replace")) % 1000 / 10
    items = list((fields_of(value) or {}).values())
    return sum(_number(item) * (1 + place / len(items)) for place, item in enumerate(items))
