"""A random permutation that is computed for any index, and so needs no memory."""

import numpy as np

from adactflow.data.batches import Indices

ROUND_COUNT = 6
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio


def permute_indices(indices: Indices, count: int, seed: int) -> Indices:
    """Return the entries at `indices` of the permutation of `range(count)` that `seed` selects.

    A Feistel network permutes the integers of an even number of bits. It is applied again to each
    result that is `count` or more, which is known as cycle walking.
    """
    half_bit_count = max(((count - 1).bit_length() + 1) // 2, 1)
    round_keys = np.random.SeedSequence(seed).generate_state(ROUND_COUNT, np.uint64)
    values = indices.astype(np.uint64)
    is_pending = np.ones(len(values), bool)
    while is_pending.any():
        left, right = np.divmod(values[is_pending], np.uint64(1 << half_bit_count))
        for key in round_keys:
            mixed = (right + key) * MULTIPLIER
            mixed = (mixed ^ (mixed >> 32)) * MULTIPLIER
            left, right = right, left ^ (mixed >> (64 - half_bit_count))
        values[is_pending] = (left << half_bit_count) | right
        is_pending = values >= count
    return values.astype(np.int64)
