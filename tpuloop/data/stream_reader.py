"""Read a stream from any place in it: by its own state if it has one, or else by reading again."""

import copy
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from tqdm import tqdm

from tpuloop.data.seeding import Purpose, seed_host
from tpuloop.data.source import DataError, failure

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


class Position(NamedTuple):
    """A place in a stream. It travels with each batch, so what is saved is what was trained."""

    epoch: int = 0
    offset: int = 0  # samples read in this epoch
    state: Any = None  # the stream's own


class Reader:
    """Goes through a stream, epoch after epoch, seeding each sample by its place."""

    def __init__(self, dataset: Any, seed: int, purpose: Purpose, rank: int) -> None:
        self._dataset, self._node = dataset, _node(dataset)
        self._seeding = seed, purpose, rank
        self._stateful = why_read_again(dataset) is None
        self._first_state = _first_state(dataset) if self._stateful and not self._node else None
        self._samples: Iterator[Any] = iter(())
        self.epoch = self.offset = 0

    def seek(self, position: Position, show_progress: bool = False) -> None:
        if self._stateful and position.state is not None:
            self._open(position.epoch, position.state)
            self.offset = position.offset
            return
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
        owner = self._node or self._dataset
        state = copy.deepcopy(owner.state_dict()) if self._stateful else None
        return Position(self.epoch, self.offset, state)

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
        self.offset += sample is not _END
        return sample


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
