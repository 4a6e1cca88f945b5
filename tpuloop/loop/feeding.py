"""A run's batches, for training and for scoring, from a dataset or a stream."""

import contextlib
import itertools
import math
import pickle
from collections.abc import Generator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpuloop.checkpoint.manifest import Manifest
from tpuloop.data import streams
from tpuloop.data.batches import Packed, map_leaves, pack
from tpuloop.data.loading import load
from tpuloop.data.seeding import Purpose
from tpuloop.data.sources import EvalSource, TrainSource
from tpuloop.data.streams import Position, StreamSource
from tpuloop.errors import ConfigError
from tpuloop.loop.run import Run
from tpuloop.runtime import phases

STREAM = "data.train"  # the name of a stream's position in a checkpoint
_PROBE = 8  # samples that ranks compare, to see whether they have one stream or one each


class EvalBatch(NamedTuple):
    batch: Any
    real: Tensor  # which of its rows are examples, and not padding
    examples: int  # how many of this rank's are
    padded: bool  # whether any rank has padding


def training(run: Run) -> Generator[list[Packed] | None]:
    """The micro-batches of each step that is left, and None when a stream's last epoch is over."""
    config, state, ranks = run.config, run.state, run.ranks
    accumulate, size = config.train.accumulate, config.data.batch_size
    common = run.train_data, size // accumulate, config.seed, run.collate, ranks.rank, ranks.size
    source: TrainSource | StreamSource
    if run.stream is None:
        source, workers = TrainSource(*common, shuffle=config.data.shuffle), run.workers
    else:
        shared, epochs = STREAM not in state._per_rank, config.train.epochs or math.inf
        start = Position(**run.stream.state_dict())
        source, workers = StreamSource(*common, shared, start, epochs), min(run.workers, 1)
    end = min(state.samples + (run.total_steps - state.step) * size, 2**62)

    run.announce_compile("the first steps")
    run.console.begin(state.step, run.known_steps, size)
    run.watchdog.phase(phases.DATA, bounded=run.stream is None)
    starts = range(state.samples, end, source.size)
    with contextlib.closing(load(source, starts, workers, run.backend)) as batches:
        while True:
            step = [next(batches) for _ in range(accumulate)]
            yield step if run.stream is None else _advance(run, run.stream, step)
            run.watchdog.phase(phases.DATA)


def _advance(run: Run, stream: Position, step: list[Packed]) -> list[Packed] | None:
    """The shortest stream ends the epochs for all ranks."""
    position = step[-1].position
    over, epoch = run.ranks.highest([position is None, position.epoch if position else 0])
    if over and (run.state.step == 0 or run.config.train.steps):
        raise ConfigError("data.train is empty, or does not fill one batch")
    if over:
        return None
    stream.load_state_dict(position.state_dict())
    run.next_epoch = epoch
    return step


def track_stream(run: Run, saved: Manifest | None) -> None:
    """Give the training stream a position in State: one for all ranks, or one for each."""
    entry = saved.entries.get(STREAM) if saved and saved.layout == run.backend.layout else None
    shared = not entry.per_rank if entry else is_shared(run, run.train_data)
    run.stream = run.state.track(STREAM, Position(), per_rank=not shared)
    if (run.config.train.epochs or 0) % 1:
        raise ConfigError("train.epochs must be a whole number, since data.train is a stream")
    if why := streams.why_replayed(run.train_data):
        run.console.warn(f"a resume must read data.train again up to its place, because {why}")
    if run.config.data.workers is not None and run.config.data.workers > 1:
        run.console.warn("a stream is read by one worker, so that its order stays the same")


def is_shared(run: Run, stream: Any) -> bool:
    if run.ranks.size == 1:
        return True
    samples = streams.first_samples(stream, run.config.seed, _PROBE)
    mine = pickle.dumps(map_leaves(samples, Tensor, lambda tensor: tensor.tolist()))
    return len(set(run.ranks.gather(mine))) == 1


def scoring(run: Run, dataset: Any) -> Generator[EvalBatch]:
    """Batches of one shape. Every rank gets as many, whatever its share of the examples."""
    ranks = run.ranks
    common = dataset, run.eval_batch_size, run.config.seed, run.collate, ranks.rank, ranks.size
    if streams.is_stream(dataset):
        yield from _score_stream(run, StreamSource(*common, shared=is_shared(run, dataset)))
        return
    source, length = EvalSource(*common), len(dataset)
    starts = range(0, length, source.size)
    with contextlib.closing(load(source, starts, run.workers, run.backend)) as batches:
        for start, packed in zip(starts, batches, strict=True):
            count = max(0, min(source.rows, length - source.own_positions(start).start))
            batch, real = packed.unpack()
            yield EvalBatch(batch, real, count, start + source.size > length)


def _score_stream(run: Run, source: StreamSource) -> Generator[EvalBatch]:
    reader = source.reader(Purpose.EVAL_SAMPLE)
    reader.seek(Position())
    filler = None
    try:
        for start in itertools.count(0, source.size):
            samples = source.own(reader.take(source.wanted, epochs=1))
            count = len(samples)
            any_left, padded = run.ranks.highest([count > 0, count < source.rows])
            if not any_left:
                break
            if padded and filler is None:  # a rank may have no sample of its own to repeat
                filler = next(some for some in run.ranks.gather(samples[-1:]) if some)
            samples += (filler or []) * (source.rows - count)
            positions = source.own_positions(start)
            batch = source.join(samples, positions, Purpose.EVAL_COLLATE, positions.start)
            tensors, outline, _ = pack((batch, torch.arange(source.rows) < count))
            batch, real = outline.fill(run.backend.send(tensors, source.rows))
            yield EvalBatch(batch, real, count, bool(padded))
        if start == 0:
            raise ConfigError("the stream to score is empty")
    finally:
        reader.seek(Position())  # for the next eval
