"""Make batches on the host, perhaps in a worker. Indexed data needs only a batch's position."""

import dataclasses
import functools
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from tpuloop.data.order import sample_indices
from tpuloop.data.seeding import (
    OwnGenerators,
    Purpose,
    SampleSeeder,
    derive,
    have_drawn,
    key_of,
    next_draws,
    sample_seeds,
    seed_host,
    seeded_entropy,
)
from tpuloop.errors import Error
from tpuloop.values import FlatTree, digest, fields_of, flatten, rebuild

Collate = Callable[[list[Any]], Any]
# Which short batches at the end of an eval are filled up with copies, to keep their shape. "pairs"
# leaves mappings short, since their model's loss would mix the copies in.
Padding = Literal["all", "pairs", "none"]

UNSCORED = -100  # the label that torch and Transformers leave out of a loss
# Fields that are 0 for the tokens that are not scored, as Transformers and TRL name them.
LOSS_MASKS = "assistant_masks", "assistant_mask", "completion_mask", "loss_mask"
_BLOCK = 4096  # positions worked out at once, since NumPy is slow on few


class Note(NamedTuple):
    """What was found while a batch was made. It travels with the batch."""

    kind: Literal["warning", "needs no workers", "odd batch"]
    text: str


RANDOM_EVAL = Note(
    "warning",
    "the eval's collate function draws random numbers. If it augments, as MixUp does, the scores "
    "are not those of the real examples: set data.eval_collate to `default`, or to a plain one.",
)


class DataError(Error):
    """The user's dataset or collate function raised. Its traceback is in the message."""


class CannotPickle(Error):
    """Workers with a pickled copy would not make the batches that the training process makes."""


@dataclasses.dataclass
class Source:
    """Batches of `size` samples over all ranks, each rank taking a contiguous slice."""

    dataset: Any
    size: int
    seed: int
    collate: Collate | None
    generators: OwnGenerators  # the dataset's
    collates_generators: OwnGenerators
    rank: int = 0
    ranks: int = 1
    # In a worker: its copies of the tracked objects that the data holds, by name.
    tracked: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[Note] = dataclasses.field(default_factory=list)  # on the batch that is being made
    padding: Padding = "all"
    most_workers: ClassVar[int] = sys.maxsize

    @property
    def rows(self) -> int:
        return self.size // self.ranks

    def __getitem__(self, start: int) -> FlatTree:
        """This rank's rows of the batch that begins at the position `start`."""
        return self.noted(lambda: self.make(start))

    def make(self, start: int) -> FlatTree:
        raise NotImplementedError

    def noted(self, make: Callable[[], FlatTree]) -> FlatTree:
        """The batch, with what was found while it was made."""
        began = time.perf_counter()
        before = {name: digest(obj.state_dict()) for name, obj in self.tracked.items()}
        with seeded_entropy():
            flat = make()
        for name, obj in self.tracked.items():
            if digest(obj.state_dict()) != before[name]:
                text = f"the tracked {name} changes as samples are made"
                self.notes.append(Note("needs no workers", text))
        notes, self.notes = tuple(self.notes), []
        return FlatTree(*flat[:3], notes, time.perf_counter() - began)

    def own_positions(self, start: int) -> range:
        return range(start + self.rank * self.rows, start + (self.rank + 1) * self.rows)

    def eval_batch(
        self, samples: list[Any], indices: Sequence[int], real: int, at: int
    ) -> FlatTree:
        """A batch, and which of its rows are examples: the first `real` samples are.

        A rank with no example still gets a batch, since the others may need its shards.
        """
        rows = len(samples)
        if self.padding != "none" or real in (0, rows):
            batch = self.join(samples, indices, Purpose.EVAL_COLLATE, at)
            if self.padding == "all" or real in (0, rows) or not isinstance(batch, Mapping):
                return flatten((batch, torch.arange(rows) < real))
        return self.eval_batch(samples[:real], indices[:real], real, at)

    def join(self, samples: list[Any], indices: Sequence[int], purpose: Purpose, at: int) -> Any:
        """Collate samples, with the generators seeded by the position `at`."""
        unlike: list[Any] = []
        try:
            if self.collate is None:
                batch = collate(samples, unlike)
            else:
                batch = self._collate_seeded(self.collate, samples, purpose, at)
        except Exception:
            what = f"could not collate the samples {list(indices)}"
            if odd := odd_one(samples, indices):
                what += f": {odd}. Make them alike, or use a data.collate that takes them"
            raise failure(what) from None

        # The user's loss may be ready for such batches. If it is not, its error gets this text.
        if unlike and (odd := odd_one(samples, indices)):
            self.notes.append(Note("odd batch", f"{odd}, so they were not stacked"))
        elif batch is None:
            text = f"the collate function returned None for the samples {list(indices)}"
            self.notes.append(Note("odd batch", text))
        return batch

    def _collate_seeded(self, join: Collate, samples: list[Any], purpose: Purpose, at: int) -> Any:
        own = self.collates_generators
        with own.borrowed():
            seed_host(self.seed, purpose, at)
            own.seed(derive(self.seed, int(purpose), at))
            seeded = purpose is Purpose.EVAL_COLLATE and digest(own.states())
            batch = join(samples)
            if seeded and (
                seeded != digest(own.states())
                or any(have_drawn(next_draws(), self.seed, purpose, at))
            ):
                self.notes.append(RANDOM_EVAL)
        return batch


def loss_masks(sample: Mapping[str, Any]) -> list[Any]:
    return [sample[name] for name in LOSS_MASKS if sample.get(name) is not None]


def failure(what: str) -> DataError:
    """The exception being handled, as text: not every exception can be sent from a worker."""
    return DataError(f"{what}\n{traceback.format_exc().rstrip()}")


def odd_one(samples: Sequence[Any], indices: Sequence[int], path: str = "") -> str | None:
    """The first sample, or field of one, whose type or shape is not like the others'."""
    kinds = [_kind(sample) for sample in samples]
    usual = max(kinds, key=lambda kind: (kind != "None", kinds.count(kind)))
    for index, kind in zip(indices, kinds, strict=True):
        if kind != usual:
            other = indices[kinds.index(usual)]
            return f"sample {index}{path} is {kind}, but sample {other}{path} is {usual}"
    if usual == "None" and not path:
        return f"the samples {list(indices)} are all None"
    rows = [fields_of(sample) or {} for sample in samples]
    inner = (odd_one([row[name] for row in rows], indices, f"{path}[{name!r}]") for name in rows[0])
    return next(filter(None, inner), None)


def _kind(value: Any) -> str:
    name, fields = type(value).__name__, fields_of(value)
    if isinstance(value, Tensor | np.ndarray):
        return f"of type {name} with the shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"of type {name} with {len(value)} items"
    if fields is not None:
        return f"of type {name} with the fields {sorted(fields, key=str)}"
    if isinstance(value, int | float | np.number):
        return "a number"
    return "None" if value is None else f"of type {name}"


def collate(samples: Sequence[Any], unlike: list[Any] | None = None) -> Any:
    """Like torch's default, but tuples stay tuples, and what cannot be stacked becomes a list.

    Such a list is also added to `unlike`, if its items differ in type, or one is None.
    """
    first, unlike = samples[0], [] if unlike is None else unlike
    kinds = set(map(type, samples))
    if type(None) in kinds:
        unlike.append(samples)
        return list(samples)
    if (
        kinds == {Tensor}
        and not get_worker_info()
        and first.layout is torch.strided
        and not first.is_nested
    ):
        return torch.stack(list(samples))  # as below, but quicker
    if isinstance(first, Tensor | int | float) or _is_numpy_number(first):
        return default_collate(list(samples))
    if kinds == {tuple} and len(set(map(len, samples))) == 1:  # the usual case, made quick
        return tuple([collate(column, unlike) for column in zip(*samples, strict=True)])
    fields = fields_of(first)
    if fields is None or (isinstance(first, list) and all(isinstance(x, str) for x in first)):
        if len(kinds) > 1:
            unlike.append(samples)
        return list(samples)
    rows = [fields_of(sample) for sample in samples]
    if any(row is None or row.keys() != fields.keys() for row in rows):
        raise ValueError(
            "the samples of a batch differ in their fields or their lengths: "
            "make them alike, or set data.collate"
        )
    columns = {name: collate([row[name] for row in rows if row], unlike) for name in fields}
    return rebuild(first, columns)


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


@dataclasses.dataclass
class TrainSource(Source):
    shuffle: bool = True

    def __post_init__(self) -> None:
        self.length = len(self.dataset)
        self._seeder = SampleSeeder()

    def __getitem__(self, start: int) -> FlatTree:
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

    def make(self, start: int) -> FlatTree:
        positions = self.own_positions(start)
        indices: list[int] = []
        seeds: list[list[int]] = []
        for first in range(positions.start // _BLOCK * _BLOCK, positions.stop, _BLOCK):
            block_indices, block_seeds = _block(first, self.length, self.seed, self.shuffle)
            part = slice(max(positions.start - first, 0), positions.stop - first)
            indices += block_indices[part].tolist()
            seeds += block_seeds[part].tolist()
        if self.collate is None and (batch := _gathered(self.dataset, indices)):
            return flatten(batch)
        samples = self._samples(indices, seeds)
        return flatten(self.join(samples, indices, Purpose.COLLATE, positions.start))


class EvalSource(TrainSource):
    """Gives a batch, and which of its rows are real: the last sample may fill the last batch."""

    def make(self, start: int) -> FlatTree:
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
        rows = torch.from_numpy(np.array(indices))  # quicker than torch.tensor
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
