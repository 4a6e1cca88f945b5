"""State that hides in a dataset or a collate function, and what to do when it changes.

Making samples may change it, perhaps in a worker, where no checkpoint sees that. Or a hook may
change it in the training process, where no worker sees that.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from tpuloop.data.watch import MAKING, Slot, Watch, saved_by
from tpuloop.state import Cursor, State

_TRACK = "Give its owner a state_dict() and load_state_dict(), and state.track() that in setup()."


class Note(NamedTuple):
    """What was found while a batch was made. It travels with the batch."""

    kind: Literal["warning", "inexact", "private generator", "needs no workers", "odd batch"]
    text: str
    advice: str = ""


def private_state(slot: Slot) -> Note:
    if slot.kind == "generator":
        advice = "Draw from the global generators of torch, NumPy or random, which are seeded."
        return Note("private generator", f"{slot.path} is a private generator", advice)
    return Note("inexact", f"{slot.path} changes as samples are made, and is not saved", _TRACK)


@dataclasses.dataclass
class Scope:
    """What to watch."""

    roots: dict[str, Any]
    entries: Collection[str] = MAKING
    tracked: list[Any] = dataclasses.field(default_factory=list)  # those that the roots share in
    opaque: Collection[int] = ()

    def within(self, state: State) -> "Scope":
        opaque = set(map(id, [*state.placed, *state.optimizers.values()]))
        keys = {slot.key for slot in Watch(self.roots, self.entries, opaque=opaque).slots}
        entries = [obj for obj in state.entries().values() if not isinstance(obj, Cursor)]
        tracked = [obj for obj in entries if keys & saved_by(obj)]
        return Scope(self.roots, self.entries, tracked, opaque)

    def watch(self, *also_saved: Any) -> Watch:
        saved = set().union(*map(saved_by, [*self.tracked, *also_saved]))
        return Watch(self.roots, self.entries, saved, self.opaque)


class MakingAudit:
    """Looks after each batch, in the process that makes them, at the few slots that matter.

    A `stream` restores its own state, wherever it runs: all of it, if it is `read_again`.
    """

    def __init__(
        self, scope: Scope, in_worker: bool, stream: Any = None, read_again: bool = False
    ) -> None:
        self._scope, self._in_worker = scope, in_worker
        self._stream, self._read_again = stream, read_again
        self._batches = 0
        self._find()

    def after_batch(self) -> list[Note]:
        notes = []
        for slot, _, _ in self._watch.changes():
            if slot.key in self._watch.saved:
                text = f"{slot.path} is tracked, and changes as samples are made"
                notes.append(Note("needs no workers", text))
            else:
                notes.append(private_state(slot))
        self._batches += 1
        if self._batches.bit_count() == 1:  # now and then, since a generator may be made late
            self._find()
        return notes

    def _find(self) -> None:
        watch = self._watch = self._scope.watch()
        streams_own = saved_by(self._stream)
        if self._read_again:
            streams_own = {slot.key for slot in Watch({"": self._stream}).slots}
            streams_own.difference_update(watch.saved)
        watch.keep(lambda slot: slot.key not in streams_own)
        watch.keep(lambda s: self._in_worker if s.key in watch.saved else watch.carries_over(s))


class HookAudit:
    """Looks, in the training process, for what has changed since a step's batch was handed over."""

    def __init__(self, scope: Scope, state: State, is_stream: bool) -> None:
        watch = self._watch = scope.watch()
        self._counters = {(id(state), name) for name in ("step", "epoch", "samples")}
        written = watch.usage.written  # by the data itself, in workers or threads, at any time
        watch.keep(lambda slot: not (slot.kind == "shared" and "value" in written))
        watch.keep(lambda slot: not (is_stream and slot.name in written))
        watch.keep(lambda slot: slot.kind != "generator" or watch.carries_over(slot))
        self.changed: str | None = None  # the path of a slot that workers have an old copy of

    def mark(self) -> None:
        self._watch.mark()

    def look(self) -> list[Note]:
        notes = []
        for slot, old, new in self._watch.changes():
            self.changed = slot.path
            if self._is_lost(slot, old, new):
                text = f"{slot.path} is changed by a hook, and is not saved"
                notes.append(Note("inexact", text, _TRACK))
        return notes

    def _is_lost(self, slot: Slot, old: Any, new: Any) -> bool:
        """A hook or an eval that only reads samples may fill a cache, or open a file."""
        usage = self._watch.usage
        if slot.key in self._watch.saved or slot.key in self._counters:
            return False
        if slot.name in usage.written or (old is None and slot.name not in usage.read):
            return False
        fills = isinstance(old, list) and (old[0] != new[0] or old.count(None) > new.count(None))
        return not fills
