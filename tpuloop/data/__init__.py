"""Which sample comes next, with which randomness, and how it reaches the device."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
)

from tpuloop.errors import BadArgument, ConfigError, some


class Composed(Dataset[Any]):
    """A dataset that describes itself, and may be made of others: Pack, Mix and Chats."""

    datasets: list[Any]


def is_stream(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not indexable)


def length_of(name: str, dataset: Any) -> int | None:
    """None for a stream. Refuses what can be indexed or iterated, but does not give samples."""
    kind = type(dataset).__name__
    is_loader = isinstance(dataset, DataLoader) and dataset.batch_sampler is not None
    # With batches of one, a collate function of its own may well give the sample back.
    if is_loader and (dataset.batch_size != 1 or dataset.collate_fn is default_collate):
        raise ConfigError(
            f"{name} is a {kind}, whose batches would be batched again. Give its dataset, and set "
            "data.batch_size, data.collate and data.workers. To keep its sampler, build it with "
            "batch_size=None."
        )
    if isinstance(dataset, dict) and 0 not in dataset:
        raise ConfigError(
            f"{name} is a {kind} with the keys {some(dataset)}, not a dataset. Pick one split, "
            "as with `split: train`. For columns of tensors, use torch's StackDataset."
        )
    if isinstance(dataset, str):
        raise ConfigError(f"{name} is the text {dataset!r:.60}, not a dataset. Load it first.")
    if is_stream(dataset):
        return None
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise BadArgument(f"{name} should be a dataset or a stream, not {kind}")
    if len(dataset) == 0:
        raise BadArgument(f"{name} is empty: {kind} has no samples")
    return len(dataset)


def indexed_length(name: str, dataset: Any) -> int:
    """The length of a dataset that goes into another."""
    if (length := length_of(name, dataset)) is None:
        kind = type(dataset).__name__
        raise BadArgument(f"{name} should have a length and samples by index, but it is a {kind}")
    return length


def parts_of(dataset: Any) -> Iterator[Composed]:
    """Those in a dataset, the outermost first."""
    if isinstance(dataset, Composed):
        yield dataset
    if isinstance(dataset, Subset):
        yield from parts_of(dataset.dataset)
    elif isinstance(dataset, Composed | ConcatDataset):
        for inner in dataset.datasets:
            yield from parts_of(inner)


def is_chats(dataset: Any) -> bool:
    """Without importing Chats, which needs Transformers."""
    return isinstance(dataset, Composed) and hasattr(dataset, "token_counts")


def chats_of(dataset: Any) -> list[Any]:
    return list(filter(is_chats, parts_of(dataset)))


def packs_of(dataset: Any) -> list[Any]:
    return [part for part in parts_of(dataset) if hasattr(part, "check_lengths")]
