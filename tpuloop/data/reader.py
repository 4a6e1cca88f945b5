"""Read a stream epoch after epoch, and find a saved place in it again."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from tqdm import tqdm

from tpuloop.data.audit import Note
from tpuloop.data.seeding import Purpose, count_draws, seed_host
from tpuloop.data.source import DataError, failure
from tpuloop.trees import fields_of

_END = object()
_first_states: dict[int, Any] = {}
_WEIGHED = 32  # samples whose random draws are counted, to see whether an epoch's first stands out
_LEAST_SEED = 2**20  # a number that jumps by more is taken for a seed, and not for a position
_SHUFFLES = Note(
    "warning",
    "a resume must read data.train again up to its place, because it draws random numbers as an "
    "epoch starts, and its state_dict() leaves them out. To avoid that, shuffle with a generator "
    "that is seeded by the number that set_epoch() gets.",
)


def why_read_again(dataset: Any) -> str | None:
    """Why a resume has to read the stream again up to its place, if it has to."""
    if not all(hasattr(dataset, name) for name in ("state_dict", "load_state_dict")):
        return None if _node(dataset) else "it has no state_dict() and load_state_dict()"
    inner: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    while inner:  # the stages of a Hugging Face stream
        stage = inner.pop()
        if "BufferShuffled" in type(stage).__name__:
            return "its state_dict() leaves out the samples in its shuffle buffer"
        inner += getattr(stage, "ex_iterables", [])
        inner += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return None


class Position(NamedTuple):
    """A place in a stream. It travels with each batch, so what is saved is what was trained."""

    epoch: int = 0
    offset: int = 0  # samples read in this epoch
    state: Any = None  # the stream's own
    read_again: bool = False  # `state` is from the start of the epoch, since later ones fall short

    def as_saved(self) -> dict[str, Any]:
        return {k: v for k, v in self._asdict().items() if k != "read_again" or v}


class Opening:
    """Finds out whether a stream shuffles at the top of `__iter__`, from how much it draws.

    A resume in the middle of the epoch would run that code again, under another sample's seed.
    """

    def __init__(self, state: Any) -> None:
        self.state = state  # the stream's, before the epoch
        self._counts: list[list[int]] = []  # for each sample, and each generator

    def weigh(self, counts: list[int]) -> None:
        self._counts.append(counts)

    @property
    def stands_out(self) -> bool:
        """Whether the first sample drew more than the others, by more than those differ."""
        columns = zip(*self._counts, strict=True)
        return any(first > 2 * max(rest or [0]) - min(rest or [0]) for first, *rest in columns)


class Reader:
    """Goes through a stream, epoch after epoch, seeding each sample by its place.

    It calls `beat` for every sample, to show that it has not stalled.
    """

    def __init__(
        self, dataset: Any, seed: int, purpose: Purpose, rank: int, beat: Callable[[], None]
    ) -> None:
        self._beat, self._saves = beat, purpose is Purpose.SAMPLE
        self._opening: Opening | None = None  # while it seems that this epoch began with a shuffle
        self._dataset, self._node = dataset, _node(dataset)
        self._seeding = seed, purpose, rank
        self._stateful = why_read_again(dataset) is None
        self._first_state = _first_state(dataset) if self._stateful and not self._node else None
        self._samples: Iterator[Any] = iter(())
        self._notes: list[Note] = []
        self.epoch = self.offset = 0

    def seek(self, position: Position, show_progress: bool = False) -> None:
        if self._stateful and position.state is not None:
            self._open(position.epoch, position.state)
            if not position.read_again:
                self.offset, self._opening = position.offset, None
                return
        else:
            self._open(position.epoch, self._first_state if position.epoch == 0 else None)
        quiet = not (show_progress and position.offset)
        skipped = range(position.offset)
        for _ in tqdm(skipped, "Replaying the stream", disable=quiet, file=sys.stdout):
            if self._next() is _END:
                raise DataError(f"the stream now ends before sample {position.offset} of the epoch")

    def take(self, count: int, epochs: float) -> list[Any]:
        """`count` samples, or fewer if the last of `epochs` ends first."""
        samples: list[Any] = []
        rewound = False
        while len(samples) < count and self.epoch < epochs:
            if (sample := self._next()) is not _END:
                samples.append(sample)
            elif self.offset and self.epoch + 1 >= epochs:
                break
            elif self.offset:
                self._open(self.epoch + 1, None)
                rewound = False
            elif self._first_state is not None and not rewound:  # it does not start again by itself
                self._open(self.epoch, self._first_state)
                rewound = True
            elif self.epoch:
                raise DataError("the stream gave nothing after its first epoch: it cannot restart")
            else:
                break
        return samples

    def position(self) -> Position:
        if self._opening:
            return Position(self.epoch, self.offset, self._opening.state, read_again=True)
        return Position(self.epoch, self.offset, self._state() if self._stateful else None)

    def take_notes(self) -> list[Note]:
        notes, self._notes = self._notes, []
        return notes

    def _state(self) -> Any:
        return copy.deepcopy((self._node or self._dataset).state_dict())

    def _open(self, epoch: int, state: Any) -> None:
        self.epoch, self.offset = epoch, 0
        seed_host(*self._seeding, epoch)
        try:
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            if self._node:
                self._node.reset(copy.deepcopy(state))
            elif state is not None:
                self._dataset.load_state_dict(copy.deepcopy(state))
            if self._stateful and self._saves:
                self._opening = Opening(self._state() if state is None else state)
            self._samples = iter(self._node or self._dataset)
        except Exception:
            raise failure(f"the stream raised at the start of epoch {epoch}") from None

    def _next(self) -> Any:
        seed_host(*self._seeding, self.epoch, self.offset)
        try:
            sample = next(self._samples, _END)
        except Exception:
            raise failure(
                f"the stream raised at sample {self.offset} of epoch {self.epoch}"
            ) from None
        self._beat()
        if self._opening and self.offset <= _WEIGHED:
            self._weigh(self._opening, sample is _END)
        self.offset += sample is not _END
        return sample

    def _weigh(self, opening: Opening, ended: bool) -> None:
        if not ended:
            opening.weigh(count_draws(*self._seeding, self.epoch, self.offset))
        if not opening.stands_out or (not self.offset and _keeps(opening.state, self._state())):
            self._opening = None
        elif ended or self.offset == _WEIGHED:
            self._notes.append(_SHUFFLES)


def _keeps(before: Any, after: Any) -> bool:
    """Whether a stream's state took in an order or a seed, and did more than count."""
    if isinstance(after, Tensor | np.ndarray):
        after = after.tolist()
        before = before.tolist() if isinstance(before, Tensor | np.ndarray) else before
    if isinstance(after, int):
        return abs(after - (before if isinstance(before, int) else 0)) > _LEAST_SEED
    old, new = fields_of(before) or {}, fields_of(after) or {}
    if isinstance(after, list) and sum(repr(old.get(k)) != repr(new[k]) for k in new) > 2:
        return True
    return any(_keeps(old.get(name), item) for name, item in new.items())


def _first_state(dataset: Any) -> Any:
    """A stream's state when it was first seen. Asking again would give where it was last read."""
    if id(dataset) not in _first_states:
        _first_states[id(dataset)] = copy.deepcopy(dataset.state_dict())
        weakref.finalize(dataset, _first_states.pop, id(dataset))
    return _first_states[id(dataset)]


def _node(dataset: Any) -> Any:
    """The torchdata node that `dataset` is, or that it loads."""
    node = getattr(dataset, "root", dataset)
    return node if hasattr(node, "reset") and hasattr(node, "get_state") else None
