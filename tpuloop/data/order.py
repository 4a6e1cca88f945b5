"""The order of the training data: an endless stream in which a position is just a number."""

import numpy as np
from numpy.typing import NDArray

from tpuloop.data.seeding import Purpose, derive

_ROUNDS = 8
_LEAST_HALF_BITS = 3  # a Feistel network on fewer bits reaches too few permutations

Positions = NDArray[np.uint64]


def sample_indices(positions: Positions, length: int, seed: int, shuffle: bool) -> Positions:
    """The dataset index at each position. Every epoch is another permutation of `range(length)`."""
    epochs, indices = np.divmod(positions, np.uint64(length))
    if not shuffle:
        return indices
    keys = derive(derive(seed, int(Purpose.ORDER)), epochs)
    half_bits = max(_LEAST_HALF_BITS, ((length - 1).bit_length() + 1) // 2)

    # The network permutes a power of four. Applying it again to whatever falls outside the
    # dataset ("cycle walking") leaves a permutation of the dataset alone.
    outside = np.arange(len(indices))
    while len(outside):
        indices[outside] = _feistel(indices[outside], keys[outside], half_bits)
        outside = outside[indices[outside] >= length]
    return indices


def _feistel(values: Positions, keys: Positions, half_bits: int) -> Positions:
    mask = (1 << half_bits) - 1
    left, right = values >> half_bits, values & mask
    for round_number in range(_ROUNDS):
        left, right = right, left ^ (derive(keys, right * _ROUNDS + round_number) & mask)
    return ((left << half_bits) | right).astype(np.uint64, copy=False)
