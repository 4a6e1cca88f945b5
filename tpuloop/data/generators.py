"""The random generators that a dataset, a stream or a collate function has of its own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tpuloop import values
from tpuloop.data.seeding import generator_seed, seed_entropy
from tpuloop.guard import Guard
from tpuloop.search import Found, Search, Slot, roots
from tpuloop.state import State

States = dict[str, Any]  # of generators, by their paths


def search_data(named: dict[str, Any], generators: bool = True) -> Search:
    """Data may hold the engine, as a method or a lambda does, and use little of it."""

    def is_the_loops(found: Found) -> bool:
        obj = found.value
        return isinstance(obj, State) or isinstance(values.dict_of(obj).get("state"), State)

    search = Search(
        roots(named), by_name=is_the_loops, skip=lambda v: not generators and values.is_generator(v)
    )
    for path, value, _ in search.found.values():
        if isinstance(value, State):  # whose counters are properties
            counters = sorted(search.names & {"epoch", "samples"})
            search.slots += [Slot(f"{path}.{name}", value, name) for name in counters]
    return search


class OwnGenerators:
    """Those that `owner` leads to. One that a `tracked` object saves is left alone."""

    def __init__(self, owner: Any, tracked: Mapping[str, Any] | None = None) -> None:
        self._owner, self._tracked = owner, tracked or {}
        self._numbers: dict[str, int | None] = {}  # for seeds, by path. None for a tracked one
        self._first_paths: dict[str, str] = {}  # by the checksum of the state as it was built
        self._guard: Guard | None = None
        self.found: dict[str, Any] = {}
        self.built: States = {}
        self.refresh()

    def refresh(self) -> bool:
        """Search again if the owner has changed. Returns whether it has a new generator."""
        if self._guard and self._guard.holds():
            return False
        search, known = search_data({"data": self._owner}), len(self.built)
        self._guard, every = Guard(search, contents=False), dict[str, Any]()
        for path, value, _ in search.found.values():
            if values.is_generator(value):
                while path in every:  # closures have the same names
                    path += "'"
                every[path] = value
        for path, generator in every.items():
            if path not in self._numbers:
                self._numbers[path] = self._number(path, generator)
        self.found = {k: v for k, v in every.items() if self._numbers[k] is not None}
        return len(self.built) > known

    def seed(self, key: int) -> None:
        seed_entropy(key)
        for path, generator in self.found.items():
            _seed(generator, generator_seed(key, self._numbers[path] or 0))

    def states(self) -> States:
        return {path: values.generator_state(each) for path, each in self.found.items()}

    def set_states(self, states: States) -> None:
        for path in states.keys() & self.found.keys():
            values.set_generator_state(self.found[path], states[path])

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Leaves them as they were, as a worker would, since hooks may draw from them too."""
        self.refresh()
        before = self.states()
        try:
            yield
        finally:
            self.set_states(before)

    def _number(self, path: str, generator: Any) -> int | None:
        """Those that are built alike share one, so that an image and its mask stay paired."""
        state, saved = values.generator_state(generator), self._saved()
        _seed(generator, int(values.digest(state), 16) >> 32)
        is_tracked = self._saved() != saved
        values.set_generator_state(generator, state)
        if is_tracked:
            return None
        self.built[path] = state
        return int(values.digest(self._first_paths.setdefault(values.digest(state), path)), 16)

    def _saved(self) -> str:
        return values.digest([obj.state_dict() for obj in self._tracked.values()])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None, "found": {}}  # a fresh process has other globals


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        type(generator.bit_generator).__init__(generator.bit_generator, seed)  # spawn() too
    else:
        generator.seed(seed)
