"""Recognize the training data of an older checkpoint."""

import contextlib
from collections.abc import Callable

import numpy as np

from adactflow.data.batches import Indices
from adactflow.data.metadata import Description
from adactflow.data.module import use_fixed_seed
from adactflow.data.row_record import RowHashes, RowRecord
from adactflow.data.splitting import SPLIT_BY_NAME
from adactflow.errors import UsageError


def has_statistics_before_hooks(
    stored: Description, describe_raw_batches: Callable[[], Description]
) -> bool:
    """Return whether `stored` describes the batches before the transfer hooks, as it used to."""
    with use_fixed_seed(), contextlib.suppress(UsageError):
        return describe_raw_batches().has_same_statistics(stored)
    return False


def locate_repeated_rows(record: RowRecord, hashes: RowHashes) -> Indices | None:
    """Return each recorded row's index in `hashes`, if the record only repeats some of its rows.

    Up to release 0.9, an image was listed once for each symbolic link that reached it.
    """
    distinct_hashes, first_indices = np.unique(hashes, return_index=True)
    is_repeated = len(record.hashes) > len(hashes)
    if not is_repeated or not np.array_equal(np.unique(record.hashes), distinct_hashes):
        return None
    return first_indices[np.searchsorted(distinct_hashes, record.hashes)]


def select_exact_split_names[T](directories: dict[str, T]) -> dict[str, T]:
    """Beside a `train` directory, release 0.9 ignored all names but those like `val` and `test`."""
    splits = {name: SPLIT_BY_NAME.get(name.lower()) for name in directories}
    if "train" not in splits.values():
        return directories
    return {name: value for name, value in directories.items() if splits[name]}
