"""Find a run's training text in other text, by the hashes of a fixed number of its passages."""

import numpy as np
from numpy.typing import NDArray

from adactflow.data.row_record import RowHashes
from adactflow.data.text.shuffling import MULTIPLIER
from adactflow.data.text.token_cache import TokenFile

PASSAGE_COUNT = 256
PASSAGE_LENGTH = 64  # in tokens; a power of two
SEARCH_BLOCK_LENGTH = 2**18


def hash_sample_passages(tokens: TokenFile) -> RowHashes:
    """Return the distinct hashes of evenly spaced passages."""
    last_start = max(tokens.token_count + 1 - PASSAGE_LENGTH, 0)
    starts = np.linspace(0, last_start, PASSAGE_COUNT).astype(np.int64)
    return np.unique(_hash_passages(tokens.read_windows(starts, PASSAGE_LENGTH)))


def measure_overlap(passage_hashes: RowHashes, tokens: TokenFile) -> float:
    """Return the fraction of the passages that occur at any position in `tokens`."""
    is_found = np.zeros(len(passage_hashes), bool)
    for start in range(0, tokens.token_count, SEARCH_BLOCK_LENGTH):
        block = tokens.read_windows(np.array([start]), SEARCH_BLOCK_LENGTH + PASSAGE_LENGTH - 1)
        is_found |= np.isin(passage_hashes, _hash_passages(block))
    return float(is_found.mean())


def _hash_passages(windows: NDArray[np.int64]) -> RowHashes:
    """Hash each passage of each row, by doubling the length that a hash covers."""
    hashes, length = windows.view(np.uint64), 1
    while length < PASSAGE_LENGTH:
        mixed = hashes[:, :-length] * MULTIPLIER
        hashes = (mixed ^ (mixed >> 32)) * MULTIPLIER + hashes[:, length:]
        length *= 2
    return hashes.view(np.int64)
