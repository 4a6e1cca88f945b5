"""Read a stream epoch after epoch, and find a saved place in it again."""

import copy
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from tpuloop import values
from tpuloop.data import seeding
from tpuloop.data.generators import OwnGenerators, States
from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.data.source import DataError, failure
from tpuloop.guard import Guard
from tpuloop.search import Search, roots

_END = object()
_first_states: dict[int, Any] = {}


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


@dataclasses.dataclass
class Position:
    """A place in a stream. It travels with each batch, so what is saved is what was trained."""

    epoch: int = 0
    offset: int = 0  # samples read in this epoch
    state: Any = None  # the stream's own, if it can go straight back to that
    generators: States = dataclasses.field(default_factory=dict)
    opening: tuple[Any, States] | None = None  # those two at the start of the epoch
    first_sample: str = ""  # a checksum of the batch's first sample, and of the draws for it

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Position":
        if saved.get("read_again"):  # how 0.2 marked a state from the start of the epoch
            return cls(saved["epoch"], saved["offset"], opening=(saved["state"], {}))
        return cls(**saved)

    def as_saved(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "first_sample"}


class Reader:
    """Goes through a stream, epoch after epoch, seeding each sample by its place.

    The stream's own generators run on from sample to sample, so a position has their states.
    It calls `beat` for every sample, to show that it has not stalled.
    """

    def __init__(
        self,
        dataset: Any,
        generators: OwnGenerators,
        seeds: tuple[int, Purpose, int],
        beat: Callable[[], None],
    ) -> None:
        """`seeds` has the run's seed, the purpose and the rank."""
        self._dataset, self._node, self._generators = dataset, _node(dataset), generators
        self._seeding, self._beat = seeds, beat
        self._stateful = why_read_again(dataset) is None
        self._first_state = _first_state(dataset) if self._stateful and not self._node else None
        self._samples: Iterator[Any] = iter(())
        self._opening: tuple[Any, States] | None = None
        self._taken: list[Any] = []  # a sample that seeking has read, and `take` has not given yet
        self._checksum, self._draws = "", list[object]()  # after the latest batch's first sample
        self.epoch = self.offset = 0

    def seek(self, position: Position, first_sample: str = "", show_progress: bool = False) -> None:
        """`first_sample` is the checksum that the next sample had in an earlier launch."""
        self._taken = []
        if self._stateful and position.state is not None and self._jump(position, first_sample):
            return
        first = self._first_state if position.epoch == 0 else None
        self._open(position.epoch, *(position.opening or (first, self._generators.built)))
        quiet = not (show_progress and position.offset)
        skipped = range(position.offset)
        for _ in tqdm(skipped, "Replaying the stream", disable=quiet, file=sys.stdout):
            if self._next() is _END:
                raise DataError(f"the stream now ends before sample {position.offset} of the epoch")

    def _jump(self, position: Position, first_sample: str) -> bool:
        """Load the stream's state, unless it draws its order at the top of `__iter__`.

        That code now runs with a later sample, and would draw other numbers than it did.
        """
        as_built = Guard(Search(roots({"": self._dataset}), skip=_is_a_librarys))
        self._load(position)
        if position.opening is None:
            return True
        self._taken = [self._first()]
        if self._checksum == first_sample or not self._has_drawn(position):
            return True
        # See whether the sample after this one is the same if the stream starts there.
        following, self._taken = self.position(), []
        self._first()
        going_on = self._checksum
        as_built.put_back()
        self._load(following)
        self._first()
        as_built.put_back()
        if self._checksum != going_on:
            return False
        self._load(position)
        return True

    def _load(self, position: Position) -> None:
        at_start = position.opening[1] if position.opening else {}
        self._open(position.epoch, position.state, at_start, position.generators)
        self.offset, self._opening = position.offset, position.opening

    def _has_drawn(self, position: Position) -> bool:
        """Whether the sample after `position`, which was the last read, used any generator."""
        own = values.digest(self._generators.states()) != values.digest(position.generators)
        drawn = seeding.have_drawn(self._draws, *self._seeding, position.epoch, position.offset)
        return own or any(drawn) or seeding.entropy_was_used()

    def _first(self) -> Any:
        """The next sample, whose checksum is noted."""
        if self._taken:
            return self._taken.pop()
        sample, self._draws = self._next(), seeding.next_draws()
        self._generators.refresh()
        self._checksum = values.digest((sample, self._draws, self._generators.states()))
        return sample

    def take(self, count: int, epochs: float) -> list[Any]:
        """`count` samples, or fewer if the last of `epochs` ends first."""
        samples: list[Any] = []
        rewound, read = False, self._first
        while len(samples) < count and self.epoch < epochs:
            sample, read = read(), self._next
            if sample is not _END:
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
        self._generators.refresh()
        now = self._state(), self._generators.states()
        return Position(self.epoch, self.offset, *now, self._opening, self._checksum)

    def _state(self) -> Any:
        return copy.deepcopy((self._node or self._dataset).state_dict()) if self._stateful else None

    def _open(
        self, epoch: int, state: Any, at_start: States | None = None, now: States | None = None
    ) -> None:
        """The generators get the states `at_start` before `set_epoch`, and `now` after it."""
        self.epoch, self.offset, own = epoch, 0, self._generators
        seed_host(*self._seeding, epoch)
        own.refresh()
        own.set_states(at_start or {})
        at_start = own.states()
        try:
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            if self._node:
                self._node.reset(copy.deepcopy(state))
            elif state is not None:
                self._dataset.load_state_dict(copy.deepcopy(state))
            own.refresh()
            own.set_states(now or {})
            if hasattr(self._dataset, "_ex_iterable"):  # Hugging Face's start each epoch afresh
                self._opening = self._first_state, at_start
            elif self._seeding[1] is Purpose.SAMPLE:
                self._opening = self._state() if state is None else state, at_start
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
        self.offset += sample is not _END
        return sample


def _is_a_librarys(value: Any) -> bool:
    """A library's stream starts afresh by itself, and its threads must not be disturbed."""
    is_plain = isinstance(value, (*values.CONTAINERS, np.ndarray, Tensor))
    return not (is_plain or values.is_users(type(value).__module__))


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
