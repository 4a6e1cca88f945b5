import collections
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuloop.data.order import sample_indices
from tpuloop.data.seeding import Purpose, sample_seeds, seed_host

pytestmark = pytest.mark.core

EDGES = sorted({2**k + d for k in range(15) for d in (-1, 0, 1)} - {0})


def epoch(length, number=0, seed=0):
    positions = np.arange(number * length, (number + 1) * length, dtype=np.uint64)
    return sample_indices(positions, length, seed, True).astype(np.int64)


@pytest.mark.parametrize("length", EDGES)
def test_an_epoch_is_a_permutation_around_powers_of_two(length):
    assert sorted(epoch(length, number=3)) == list(range(length))


@settings(deadline=None, database=None, max_examples=60)
@given(st.integers(1, 3000), st.integers(0, 10**9), st.integers(0, 2**64 - 1))
def test_an_epoch_is_a_permutation_at_any_size(length, number, seed):
    assert sorted(epoch(length, number, seed)) == list(range(length))


@settings(deadline=None, database=None, derandomize=True, max_examples=30)
@given(st.integers(2000, 5000), st.integers(0, 1000), st.integers(0, 2**32))
def test_the_order_is_mixed_and_differs_by_epoch_and_seed(length, number, seed):
    order = epoch(length, number, seed)
    others = [np.arange(length), np.roll(order, 1), epoch(length, number + 1, seed)]
    for other in [*others, epoch(length, number, seed + 1)]:
        assert abs(np.corrcoef(order, other)[0, 1]) < 5 / length**0.5
        assert (order == other).sum() < 10
    gaps = len(set(np.diff(order) % length)) / length
    assert gaps == pytest.approx(1 - 1 / np.e, abs=0.04)  # as for a uniform shuffle


def test_every_order_of_a_tiny_dataset_is_about_equally_likely():
    orders = sample_indices(np.arange(4 * 4800, dtype=np.uint64), 4, 0, True).reshape(-1, 4)
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 50  # chi-squared, p = 0.001


def test_the_generators_do_not_share_their_numbers():
    seed_host(0, Purpose.SETUP)
    firsts = [torch.rand(()).item(), np.random.random(), random.random()]
    assert len({round(value, 4) for value in firsts}) == 3


def test_order_and_seeds_are_those_of_format_1():
    """If this fails, old runs would resume with other data. Do not update the numbers."""
    far = np.array([0, 1, 10**12], dtype=np.uint64)
    assert epoch(10, 1, seed=7).tolist() == [1, 6, 9, 3, 2, 0, 5, 4, 7, 8]
    assert sample_indices(far, 10**9, 0, True).tolist() == [434900924, 801583624, 816388209]
    assert sample_seeds(7, Purpose.SAMPLE, far).tolist() == [
        [1229066923, 3103103078, 1823679079],
        [796787126, 3868698551, 3914696791],
        [1075244294, 836476999, 2070542872],
    ]
    assert [seed_host(7, purpose, 5, 1) for purpose in Purpose][:17] == [
        126365014,
        233950611,
        636440865,
        3780300008,
        4101444956,
        4276866154,
        1568779315,
        2213380664,
        1526223763,
        216869296,
        2798898018,
        2778534474,
        4197633852,
        3572901419,
        303749426,
        304963339,
        2098572520,
    ]
