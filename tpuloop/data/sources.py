"""One rank's batches of a map-style dataset. Any process can make any of them from its number."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tpuloop.data.batches import Packed, collate, pack
from tpuloop.data.order import sample_indices
from tpuloop.data.seeding import (
    GENERATORS,
    Purpose,
    SampleSeeder,
    derive,
    generator_seed,
    seed_host,
)
from tpuloop.errors import Error

_BLOCK = 4096  # positions worked out at once, since NumPy is slow on few


class DataError(Error):
    """The user's dataset or collate function raised. Its traceback is in the message."""


@dataclasses.dataclass
class Source:
    """Batches of `size` samples over all ranks, each rank taking a contiguous slice."""

    dataset: Any
    size: int
    seed: int
    collate: Callable[[list[Any]], Any] | None = None
    rank: int = 0
    ranks: int = 1
    _seeder: SampleSeeder = dataclasses.field(default_factory=SampleSeeder, init=False)

    @property
    def rows(self) -> int:
        return self.size // self.ranks

    def __getitem__(self, start: int) -> Packed:
        raise NotImplementedError

    def own_positions(self, start: int) -> range:
        return range(start + self.rank * self.rows, start + (self.rank + 1) * self.rows)

    def fetch(self, indices: Sequence[int], seeds: Sequence[Sequence[int]]) -> list[Any]:
        """The samples, each made after seeding the generators with its own row of `seeds`."""
        return self._seeder.make(self._sample, indices, seeds)

    def _sample(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception:
            raise failure(f"the dataset raised at index {index}") from None

    def join(self, samples: list[Any], indices: Sequence[int], purpose: Purpose, at: int) -> Any:
        try:
            if self.collate is None:
                return collate(samples)
            seed_host(self.seed, purpose, at)
            return self.collate(samples)
        except Exception:
            raise failure(f"could not collate the samples {list(indices)}") from None


@dataclasses.dataclass
class TrainSource(Source):
    """`source[position]` is this rank's part of the micro-batch that starts at that position."""

    shuffle: bool = True

    def __post_init__(self) -> None:
        self.length = len(self.dataset)

    def __getitem__(self, start: int) -> Packed:
        positions = self.own_positions(start)
        indices: list[int] = []
        seeds: list[list[int]] = []
        for first in range(positions.start // _BLOCK * _BLOCK, positions.stop, _BLOCK):
            block = _block(first, self.length, self.seed, self.shuffle)
            part = slice(max(positions.start - first, 0), positions.stop - first)
            indices += block[0][part].tolist()
            seeds += block[1][part].tolist()
        samples = self.fetch(indices, seeds)
        return pack(self.join(samples, indices, Purpose.COLLATE, positions.start))


@dataclasses.dataclass
class EvalSource(Source):
    """`source[index]` is a batch from that index on, and which of its rows are real.

    The last sample is repeated to fill the last batch, so that every batch has the same shape.
    """

    def __getitem__(self, start: int) -> Packed:
        positions, last = self.own_positions(start), len(self.dataset) - 1
        indices = [min(position, last) for position in positions]
        seeds = sample_seeds(self.seed, Purpose.EVAL_SAMPLE, np.array(indices, dtype=np.uint64))
        samples = self.fetch(indices, seeds.tolist())
        batch = self.join(samples, indices, Purpose.EVAL_COLLATE, positions.start)
        return pack((batch, torch.tensor([position <= last for position in positions])))


def sample_seeds(seed: int, purpose: Purpose, positions: np.ndarray) -> np.ndarray:
    """A row for each position, with a seed for each of the host's generators."""
    keys = derive(derive(seed, int(purpose)), positions)
    return np.stack([generator_seed(keys, number) for number in range(len(GENERATORS))], axis=1)


def failure(what: str) -> DataError:
    """The exception being handled, as text, which crosses from a worker unharmed."""
    return DataError(f"{what}\n{traceback.format_exc().rstrip()}")


@functools.lru_cache(maxsize=4)
def _block(first: int, length: int, seed: int, shuffle: bool) -> tuple[np.ndarray, np.ndarray]:
    positions = np.arange(first, first + _BLOCK, dtype=np.uint64)
    seeds = sample_seeds(seed, Purpose.SAMPLE, positions)
    return sample_indices(positions, length, seed, shuffle), seeds
