"""Randomness is derived from the run's seed and a few counters, so none of it needs saving.

These numbers are part of the checkpoint format: other numbers would resume old runs differently.
"""

import contextlib
import enum
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tpuloop import values
from tpuloop.search import Found, Guard, Search, Slot, roots
from tpuloop.state import State
from tpuloop.values import is_users

States = dict[str, Any]  # of generators, by their paths

_MASK = 2**64 - 1
_STEPS_AT_ONCE = 256
_DEVICE = 3  # the number of the device's generator, after the host's three
_entropy = [0, 0]  # a key, and the count of the seeds that were made from it


class Purpose(enum.IntEnum):
    ORDER = 1
    SAMPLE = 2
    COLLATE = 3
    MICRO_BATCH = 4
    AFTER_STEP = 5
    BETWEEN_STEPS = 6
    EVAL_SAMPLE = 7
    EVAL_COLLATE = 8
    EVAL_BATCH = 9
    SUMMARIZE = 10
    BUILD_TRAIN_DATA = 11
    BUILD_EVAL_DATA = 12
    BUILD_COLLATE = 13
    BUILD_MODEL = 14
    BUILD_OPTIMIZER = 15
    BUILD_SCHEDULER = 16
    SETUP = 17
    INITIALIZE = 18
    PREPARE = 19


class HostGenerator(NamedTuple):
    """One of the host's global generators."""

    seed: Callable[[int], object]
    draw: Callable[[], object]


def _draw_from_torch() -> object:
    """Its state tells as much as a number would, and takes a fraction of the time."""
    return torch.default_generator.get_state().numpy().tobytes()


_HOST_GENERATORS = (
    HostGenerator(torch.default_generator.manual_seed, _draw_from_torch),
    HostGenerator(np.random.seed, np.random.random),
    HostGenerator(random.seed, random.random),
)


def derive(key: Any, *counters: Any) -> Any:
    """Hash integers, or uint64 arrays of them, to 64 bits with SplitMix64's mixer."""
    for counter in counters:
        key = ((key ^ (key >> 32)) * 0xD6E8FEB86659FD93 + 0x9E3779B97F4A7C15 & _MASK) ^ counter
        key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
        key = (key ^ (key >> 27)) * 0x94D049BB133111EB & _MASK
        key = key ^ (key >> 31)
    return key


def generator_seed(key: Any, generator: int) -> Any:
    """Each generator gets its own seed: torch and NumPy draw the same numbers from the same one."""
    return derive(key, generator) >> 32


def device_seed(seed: int, purpose: Purpose, *counters: int) -> int:
    return _seeds(seed, purpose, *counters)[_DEVICE]


def seed_host(seed: int, purpose: Purpose, *counters: int) -> int:
    """Seed torch, NumPy and `random`. Returns the seed for the device's own generator."""
    seeds = _seeds(seed, purpose, *counters)
    for generator, own in zip(_HOST_GENERATORS, seeds, strict=False):
        generator.seed(own)
    seed_entropy(key_of(seeds))
    return seeds[_DEVICE]


def key_of(seeds: Sequence[int]) -> int:
    """From the seeds of the global generators, a key for any other."""
    return seeds[0] << 32 | seeds[1]


def seed_entropy(key: int) -> None:
    _entropy[:] = key, 0


@contextlib.contextmanager
def seeded_entropy() -> Iterator[None]:
    """In here, a generator that is made with no seed follows the run's, and not the system's."""
    numpys: Any = np.random.bit_generator
    draw, seed = numpys.randbits, random.Random.seed

    def next_seed(_bits: int = 0) -> int:
        _entropy[1] += 1
        return int(derive(_entropy[0], _DEVICE + _entropy[1]))

    def seed_if_users(generator: random.Random, a: Any = None, version: int = 2) -> None:
        caller = sys._getframe(1)
        if caller.f_globals is vars(random):  # the constructor
            caller = caller.f_back or caller
        # Libraries name their temporary files and caches with these, which must stay unique.
        is_unseeded = a is None and is_users(caller.f_globals.get("__name__"))
        seed(generator, next_seed() if is_unseeded else a, version)

    numpys.randbits, random.Random.seed = next_seed, seed_if_users  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        numpys.randbits, random.Random.seed = draw, seed  # type: ignore[method-assign]


def host_states() -> bytes:
    """Changes whenever one of the host's generators draws a number."""
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _seeds(seed: int, purpose: Purpose, *counters: int) -> list[int]:
    """One for each generator."""
    if purpose in (Purpose.MICRO_BATCH, Purpose.AFTER_STEP, Purpose.BETWEEN_STEPS):
        block, place = divmod(counters[0], _STEPS_AT_ONCE)
        return _seeds_of_steps(seed, purpose, block, *counters[1:])[place]
    key = derive(seed, int(purpose), *counters)
    return [int(generator_seed(key, number)) for number in range(_DEVICE + 1)]


@functools.lru_cache(maxsize=128)
def _seeds_of_steps(seed: int, purpose: Purpose, block: int, *rest: int) -> list[list[int]]:
    """Each step needs a few, and NumPy makes many in the time that Python takes for ten."""
    steps = np.arange(block * _STEPS_AT_ONCE, (block + 1) * _STEPS_AT_ONCE, dtype=np.uint64)
    keys = derive(derive(seed, int(purpose)), steps, *rest)
    return np.stack([generator_seed(keys, n) for n in range(_DEVICE + 1)], axis=1).tolist()


def next_draws() -> list[object]:
    """One number from each of the host's generators, which tells how far it has moved."""
    return [generator.draw() for generator in _HOST_GENERATORS]


def have_drawn(draws: list[object], seed: int, purpose: Purpose, *counters: int) -> list[bool]:
    """Whether each generator had moved by `draws`, since `seed_host` with these arguments."""
    firsts = map(_first_draw, _HOST_GENERATORS, _seeds(seed, purpose, *counters))
    return [first != draw for first, draw in zip(firsts, draws, strict=True)]


def entropy_was_used() -> bool:
    return _entropy[1] > 0


def sample_seeds(seed: int, purpose: Purpose, positions: np.ndarray) -> np.ndarray:
    """A row for each position, with a seed for each of the host's generators."""
    keys = derive(derive(seed, int(purpose)), positions)
    return np.stack(
        [generator_seed(keys, number) for number in range(len(_HOST_GENERATORS))], axis=1
    )


class SampleSeeder:
    """Seeds each sample. That costs more than a small sample does, so idle generators are skipped.

    The first batch shows which are in use. An idle one is checked once a batch, and if it has
    moved after all, the batch is made again. So samples are always as if all had been seeded.
    """

    def __init__(self) -> None:
        self._used: dict[int, HostGenerator] | None = None
        self._idle: dict[int, tuple[HostGenerator, object]] = {}  # each with its draw after seed 0

    def make(
        self, sample: Callable[[int], Any], indices: Sequence[int], seeds: Sequence[Sequence[int]]
    ) -> list[Any]:
        if self._used is None:
            return self._make_watching(sample, indices, seeds)
        while True:
            for generator, _ in self._idle.values():
                generator.seed(0)
            samples = []
            for index, row in zip(indices, seeds, strict=True):
                for number, generator in self._used.items():
                    generator.seed(row[number])
                samples.append(sample(index))
            moved = [n for n, (each, first) in self._idle.items() if each.draw() != first]
            if not moved:
                return samples
            self._used |= {number: self._idle.pop(number)[0] for number in moved}

    def _make_watching(
        self, sample: Callable[[int], Any], indices: Sequence[int], seeds: Sequence[Sequence[int]]
    ) -> list[Any]:
        samples, used = [], set()
        for index, row in zip(indices, seeds, strict=True):
            for generator, seed in zip(_HOST_GENERATORS, row, strict=True):
                generator.seed(seed)
            samples.append(sample(index))
            for number, generator in enumerate(_HOST_GENERATORS):
                if generator.draw() != _first_draw(generator, row[number]):
                    used.add(number)
        self._used = {number: _HOST_GENERATORS[number] for number in used}
        self._idle = {
            n: (g, _first_draw(g, 0)) for n, g in enumerate(_HOST_GENERATORS) if n not in used
        }
        return samples


def _first_draw(generator: HostGenerator, seed: int) -> object:
    generator.seed(seed)
    return generator.draw()


class OwnGenerators:
    """The random generators that a dataset or a collate function, the `owner`, has of its own.

    One that a `tracked` object saves is left alone.
    """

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
