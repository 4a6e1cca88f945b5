"""Put samples together into batches, on the host and perhaps in a worker process."""

import dataclasses
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.errors import Error
from tpuloop.trees import Packed, fields_of, rebuild

Collate = Callable[[list[Any]], Any]


class DataError(Error):
    """The user's dataset or collate function raised. Its traceback is in the message."""


@dataclasses.dataclass
class Source:
    """Batches of `size` samples over all ranks, each rank taking a contiguous slice."""

    dataset: Any
    size: int
    seed: int
    collate: Collate | None = None
    rank: int = 0
    ranks: int = 1
    most_workers: ClassVar[int] = sys.maxsize

    @property
    def rows(self) -> int:
        return self.size // self.ranks

    def __getitem__(self, start: int) -> Packed:
        """This rank's rows of the batch that begins at the position `start`."""
        raise NotImplementedError

    def own_positions(self, start: int) -> range:
        return range(start + self.rank * self.rows, start + (self.rank + 1) * self.rows)

    def join(self, samples: list[Any], indices: Sequence[int], purpose: Purpose, at: int) -> Any:
        """Collate samples, with the generators seeded by the position `at`."""
        try:
            if self.collate is None:
                return collate(samples)
            seed_host(self.seed, purpose, at)
            return self.collate(samples)
        except Exception:
            raise failure(f"could not collate the samples {list(indices)}") from None


def failure(what: str) -> DataError:
    """The exception being handled, as text: not every exception can be sent from a worker."""
    return DataError(f"{what}\n{traceback.format_exc().rstrip()}")


def collate(samples: Sequence[Any]) -> Any:
    """Like torch's default, but tuples stay tuples, and what cannot be stacked becomes a list."""
    first = samples[0]
    if any(sample is None for sample in samples):
        return list(samples)
    if isinstance(first, Tensor | int | float) or _is_numpy_number(first):
        return default_collate(list(samples))
    fields = fields_of(first)
    if fields is None or (isinstance(first, list) and all(isinstance(x, str) for x in first)):
        return list(samples)
    rows = [fields_of(sample) for sample in samples]
    if any(row is None or row.keys() != fields.keys() for row in rows):
        raise ValueError(
            "the samples of a batch differ in their fields or their lengths: "
            "make them alike, or set data.collate"
        )
    return rebuild(first, {name: collate([row[name] for row in rows if row]) for name in fields})


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
