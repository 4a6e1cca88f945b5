"""Find the packs and mixtures that a dataset is made of."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from tpuloop.data.mix import Mix
from tpuloop.data.pack import Pack


def parts_of(dataset: Any) -> Iterator[Mix | Pack]:
    """The outermost first."""
    if isinstance(dataset, Mix | Pack):
        yield dataset
    if isinstance(dataset, Pack | Subset):
        yield from parts_of(dataset.dataset)
    elif isinstance(dataset, Mix | ConcatDataset):
        for inner in dataset.datasets:
            yield from parts_of(inner)


def packs_of(dataset: Any) -> list[Pack]:
    return [part for part in parts_of(dataset) if isinstance(part, Pack)]
