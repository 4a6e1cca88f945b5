"""Randomness is derived from the run's seed and a few counters, so none of it needs saving.

These numbers are part of the checkpoint format: other numbers would resume old runs differently.
"""

import enum
import functools
import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_MASK = 2**64 - 1
_STEPS_AT_ONCE = 256
_DEVICE = 3  # the number of the device's generator, after the host's three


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


class Generator(NamedTuple):
    """One of the host's global generators."""

    seed: Callable[[int], object]
    draw: Callable[[], object]
    words: Callable[[int], bytes]  # draws that many of its 32-bit words


def _draw_from_torch() -> object:
    return torch.empty((), dtype=torch.int64, device="cpu").random_().item()


def _words_from_torch(count: int) -> bytes:
    return torch.empty(count, dtype=torch.int32, device="cpu").random_().numpy().tobytes()


GENERATORS = (
    Generator(torch.default_generator.manual_seed, _draw_from_torch, _words_from_torch),
    Generator(np.random.seed, np.random.random, lambda count: np.random.bytes(4 * count)),
    Generator(random.seed, random.random, lambda count: random.randbytes(4 * count)),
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
    for generator, own in zip(GENERATORS, seeds, strict=False):
        generator.seed(own)
    return seeds[_DEVICE]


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


def count_draws(seed: int, purpose: Purpose, *counters: int) -> list[int]:
    """How far each generator has moved since `seed_host` with these arguments, up to a limit."""
    marks = [generator.words(2) for generator in GENERATORS]
    key, counts = derive(seed, int(purpose), *counters), []
    for number, (generator, mark) in enumerate(zip(GENERATORS, marks, strict=True)):
        for limit in (2**8, 2**18):
            generator.seed(generator_seed(key, number))
            if (found := generator.words(limit).find(mark)) >= 0:
                break
        counts.append(found // 4 if found >= 0 else limit)
    return counts


def sample_seeds(seed: int, purpose: Purpose, positions: np.ndarray) -> np.ndarray:
    """A row for each position, with a seed for each of the host's generators."""
    keys = derive(derive(seed, int(purpose)), positions)
    return np.stack([generator_seed(keys, number) for number in range(len(GENERATORS))], axis=1)


class SampleSeeder:
    """Seeds each sample. That costs more than a small sample does, so idle generators are skipped.

    The first batch shows which are in use. An idle one is checked once a batch, and if it has
    moved after all, the batch is made again. So samples are always as if all had been seeded.
    """

    def __init__(self) -> None:
        self._used: dict[int, Generator] | None = None
        self._idle: dict[int, tuple[Generator, object]] = {}  # each with its draw after seed 0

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
            for generator, seed in zip(GENERATORS, row, strict=True):
                generator.seed(seed)
            samples.append(sample(index))
            for number, generator in enumerate(GENERATORS):
                if generator.draw() != _first_draw(generator, row[number]):
                    used.add(number)
        self._used = {number: GENERATORS[number] for number in used}
        self._idle = {n: (g, _first_draw(g, 0)) for n, g in enumerate(GENERATORS) if n not in used}
        return samples


def _first_draw(generator: Generator, seed: int) -> object:
    generator.seed(seed)
    return generator.draw()
