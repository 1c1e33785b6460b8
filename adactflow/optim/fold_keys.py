"""Assign training rows to the folds of a `SelfValidating` optimizer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from adactflow.optim.anneal.validation import KEY_RANGE, spread_keys


def compute_fold_keys(
    group_ids: NDArray[np.int64], times: NDArray[Any] | None = None
) -> NDArray[np.int64]:
    """Return a key for each row. The optimizer holds out the rows with the lowest keys.

    Rows with equal `group_ids` get equal keys. With `times`, the latest rows get the lowest keys.
    """
    if times is None:
        return spread_keys(group_ids)
    later_counts = len(times) - np.searchsorted(np.sort(times), times, side="right")
    return later_counts * KEY_RANGE // len(times)
