"""Data with a length and an index. Any process can make any batch from its position alone."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from tpuloop.data.feed import EvalBatch, Feed
from tpuloop.data.order import sample_indices
from tpuloop.data.seeding import Purpose, SampleSeeder, key_of, sample_seeds
from tpuloop.data.source import Source, failure
from tpuloop.data.workers import ToDevice
from tpuloop.errors import some
from tpuloop.state import Cursor, State
from tpuloop.trees import Packed, pack

_BLOCK = 4096  # positions worked out at once, since NumPy is slow on few


class IndexedFeed(Feed):
    def eval_batches(self, to_device: ToDevice) -> Generator[EvalBatch]:
        source = EvalSource(
            *self.source_arguments(self.options.eval_batch_size), padding=self.options.padding
        )
        length = len(self.dataset)
        starts = range(0, length, source.size)
        with contextlib.closing(self.fetch(source, starts, to_device)) as batches:
            for start, packed in zip(starts, batches, strict=True):
                examples = sum(position < length for position in source.own_positions(start))
                self.heed([packed])
                contents, real = packed.unpack()
                yield EvalBatch(contents, real, examples, padded=start + source.size > length)

    def train_source(self, size: int, state: State) -> Source:
        return TrainSource(*self.source_arguments(size), shuffle=self.options.config.data.shuffle)

    def name_samples(self, position: int, most: int) -> str:
        config = self.options.config
        positions = np.arange(position, position + config.data.batch_size, dtype=np.uint64)
        indices = sample_indices(positions, len(self.dataset), config.seed, config.data.shuffle)
        return f"the samples {some(indices.tolist(), most)}"

    def cursor_after(self, state: State, last: Packed) -> Cursor:
        return Cursor(state.samples + self.options.config.data.batch_size)


@dataclasses.dataclass
class TrainSource(Source):
    shuffle: bool = True

    def __post_init__(self) -> None:
        self.length = len(self.dataset)
        self._seeder = SampleSeeder()

    def __getitem__(self, start: int) -> Packed:
        batch = super().__getitem__(start)
        if self.generators.refresh() | bool(self.collate and self.collates_generators.refresh()):
            return super().__getitem__(start)  # it made a generator on first use, which had no seed
        return batch

    def _samples(self, indices: list[int], seeds: list[list[int]]) -> list[Any]:
        def sample(number: int) -> Any:
            self.generators.seed(key_of(seeds[number]))
            try:
                return self.dataset[indices[number]]
            except Exception:
                where = f"index {indices[number]}" + " of an eval" * isinstance(self, EvalSource)
                raise failure(f"the dataset raised at {where}") from None

        with self.generators.borrowed():
            return self._seeder.make(sample, range(len(indices)), seeds)

    def make(self, start: int) -> Packed:
        positions = self.own_positions(start)
        indices: list[int] = []
        seeds: list[list[int]] = []
        for first in range(positions.start // _BLOCK * _BLOCK, positions.stop, _BLOCK):
            block_indices, block_seeds = _block(first, self.length, self.seed, self.shuffle)
            part = slice(max(positions.start - first, 0), positions.stop - first)
            indices += block_indices[part].tolist()
            seeds += block_seeds[part].tolist()
        if self.collate is None and (batch := _gathered(self.dataset, indices)):
            return pack(batch)
        samples = self._samples(indices, seeds)
        return pack(self.join(samples, indices, Purpose.COLLATE, positions.start))


class EvalSource(TrainSource):
    """Gives a batch, and which of its rows are real: the last sample may fill the last batch."""

    def make(self, start: int) -> Packed:
        positions, last = self.own_positions(start), self.length - 1
        indices = [min(position, last) for position in positions]
        seeds = sample_seeds(self.seed, Purpose.EVAL_SAMPLE, np.array(indices, dtype=np.uint64))
        samples = self._samples(indices, seeds.tolist())
        real = sum(position <= last for position in positions)
        return self.eval_batch(samples, indices, real, positions.start)


def _gathered(dataset: Any, indices: list[int]) -> tuple[Tensor, ...]:
    """The batch at one stroke, for torch's datasets that only index tensors. Else empty."""
    try:
        while type(dataset) is Subset:
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
            return ()
        rows = torch.tensor(indices, device="cpu")
        return tuple([tensor.index_select(0, rows) for tensor in dataset.tensors])
    except (LookupError, TypeError, ValueError, RuntimeError):  # the slow way names the sample
        return ()


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return is_dense and tensor.is_contiguous() and not tensor.requires_grad


@functools.lru_cache(maxsize=4)
def _block(first: int, length: int, seed: int, shuffle: bool) -> tuple[np.ndarray, np.ndarray]:
    positions = np.arange(first, first + _BLOCK, dtype=np.uint64)
    seeds = sample_seeds(seed, Purpose.SAMPLE, positions)
    return sample_indices(positions, length, seed, shuffle), seeds
