"""Randomness is derived from the run's seed and a few counters, so none of it needs saving.

These numbers are part of the checkpoint format: other numbers would resume old runs differently.
"""

import enum
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_MASK = 2**64 - 1
_DEVICE = 3  # follows the host's generators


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


class Generator(NamedTuple):
    """One of the host's global generators."""

    seed: Callable[[int], object]
    draw: Callable[[], object]


GENERATORS = (
    Generator(torch.default_generator.manual_seed, lambda: torch.randint(2**62, ()).item()),
    Generator(np.random.seed, np.random.random),
    Generator(random.seed, random.random),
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


def seed_host(seed: int, purpose: Purpose, *counters: int) -> int:
    """Seed torch, NumPy and `random`. Returns the seed for the device's own generator."""
    key = derive(seed, int(purpose), *counters)
    for number, generator in enumerate(GENERATORS):
        generator.seed(generator_seed(key, number))
    return int(generator_seed(key, _DEVICE))
