"""Hash a table's rows, and find those that are copies of one observation."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adactflow.data.batches import Indices
from adactflow.data.row_record import RowHashes
from adactflow.data.tabular.parsing import Mask
from adactflow.data.tabular.schema import CategoricalColumn, DecodedColumn, take_rows
from adactflow.data.targets import normalize_label

# The constants of MurmurHash3's finalizer. Runs store the hashes, so they cannot change.
HASH_MULTIPLIER, HASH_SHIFT = np.uint64(0xFF51AFD7ED558CCD), np.uint64(33)
# Chance explains a combination of inputs if independent columns would give this much of its count.
MIN_EXPECTED_FRACTION = 0.6
# Holding out a larger fraction of the rows as one group would distort both splits.
MAX_GROUP_FRACTION = 0.05
# If fewer of the rows with equal inputs have equal targets, they are repeated measurements.
MIN_AGREEING_FRACTION = 0.8


class Copies(NamedTuple):
    group_ids: Indices | None  # equal for copies; None if there are none
    is_identifiable: Mask  # whether another row with the same inputs would be a copy


def update_hashes(hashes: RowHashes, column: DecodedColumn) -> RowHashes:
    if isinstance(column, CategoricalColumn):
        keys = (normalize_label(level).encode() for level in column.levels)
        digests = b"".join(hashlib.blake2b(key, digest_size=8).digest() for key in keys)
        words = np.frombuffer(digests, "<u8")[column.codes]
    else:
        values = np.add(column, 0.0, dtype=np.float64)  # copies, and turns -0.0 into 0.0
        values[np.isnan(values)] = np.inf  # NaN has many bit patterns
        words = values.view(np.uint64)
    words ^= hashes.view(np.uint64)
    for _ in range(2):
        words ^= words >> HASH_SHIFT
        words *= HASH_MULTIPLIER
    return words.view(np.int64)


def find_copies(
    columns: Iterable[DecodedColumn], row_indices: Indices, targets: NDArray[Any]
) -> Copies:
    """Group the rows whose inputs are equal more often than chance explains.

    A row's group never depends on its own target. Otherwise, rows with equal inputs would be in
    different splits only if their targets differ, which biases both the model and its score.
    """
    row_count = len(row_indices)
    hashes = np.zeros(row_count, np.int64)
    expected_counts = np.full(row_count, float(row_count))
    has_serial_number = False
    for column in columns:
        column = take_rows(column, row_indices)
        values = column.codes if isinstance(column, CategoricalColumn) else column
        # Copies can differ in a serial number or a name.
        if all(not (v % 1).any() and len(np.unique(v)) == len(v) for v in (values[:999], values)):
            has_serial_number = True
            continue
        hashes = update_hashes(hashes, column)
        if expected_counts.max() >= MIN_EXPECTED_FRACTION:
            _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
            expected_counts *= counts[inverse] / row_count
    _, first_indices, inverse, counts = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    is_improbable = expected_counts < MIN_EXPECTED_FRACTION * counts[inverse]
    is_copy = is_improbable & (counts[inverse] > 1)
    differs = (targets != targets[first_indices[inverse]]).reshape(row_count, -1).any(1)
    agrees = np.bincount(inverse, differs)[inverse] == 0
    is_copy &= (is_copy & agrees).sum() >= MIN_AGREEING_FRACTION * is_copy.sum()
    is_copy &= counts[inverse] <= max(2, MAX_GROUP_FRACTION * row_count)
    group_ids = np.where(is_copy, first_indices[inverse], np.arange(row_count))
    is_identifiable = is_copy | (is_improbable & (counts[inverse] == 1)) | has_serial_number
    return Copies(group_ids if is_copy.any() else None, is_identifiable)
