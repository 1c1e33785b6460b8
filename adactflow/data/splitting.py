"""Split rows for training, validation and testing: at random, by group, or by time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import KFold, train_test_split

from adactflow.data.batches import Indices
from adactflow.errors import UsageError

# The names of the files and directories that hold a predefined split.
SPLIT_BY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Splitter(NamedTuple):
    """Splits row indices. Rows with the same group or the same time always stay together."""

    seed: int
    labels: NDArray[Any] | None  # the class of each row, for stratification
    groups: NDArray[Any] | None
    times: NDArray[Any] | None

    def split_fold(self, row_count: int, index: int, fold_count: int) -> tuple[Indices, Indices]:
        """Return the training and test rows of a fold. With `times`, only earlier rows train."""
        rows = np.arange(row_count)
        group_ids = self.number_groups(rows)
        group_count = int(group_ids.max()) + 1
        if group_count < (2 * fold_count if group_count == row_count else fold_count + 1):
            raise UsageError(f"{group_count} {self._unit_name} are too few for {fold_count} folds.")
        if self.times is not None:
            blocks = self._compute_earlier_fractions(rows) * (fold_count + 1) // 1
            if not (blocks == index + 1).any():
                raise UsageError(f"Too many rows have the same time for {fold_count} folds.")
            return rows[blocks <= index], rows[blocks == index + 1]
        folds = KFold(fold_count, shuffle=True, random_state=self.seed)
        _, test_groups = list(folds.split(np.arange(group_count)))[index]
        is_test = np.isin(group_ids, test_groups)
        return rows[~is_test], rows[is_test]

    def hold_out(self, rows: Indices, fraction: float) -> tuple[Indices, Indices]:
        """Return the remaining `rows` and a held-out `fraction`, stratified if the labels allow."""
        if fraction == 0:
            return rows, rows[:0]
        group_ids = self.number_groups(rows)
        group_count = int(group_ids.max()) + 1
        held_out_count = max(2 if group_count == len(rows) else 1, round(fraction * group_count))
        remaining_count = group_count - held_out_count
        if remaining_count < 2:
            raise UsageError(
                f"{group_count} {self._unit_name} are too few to hold out {fraction:.0%}."
            )
        if self.times is not None:
            earlier_fractions = self._compute_earlier_fractions(rows)
            is_held_out = earlier_fractions >= min(1 - fraction, earlier_fractions.max())
            return rows[~is_held_out], rows[is_held_out]

        group_labels = None
        if self.labels is not None:
            _, first_indices = np.unique(group_ids, return_index=True)
            group_labels = self.labels[rows[first_indices]]
            _, class_sizes = np.unique(group_labels, return_counts=True)
            if class_sizes.min() < 2 or len(class_sizes) > min(held_out_count, remaining_count):
                group_labels = None
        remaining, held_out = train_test_split(
            np.arange(group_count),
            test_size=held_out_count,
            random_state=self.seed,
            stratify=group_labels,
        )
        if self.groups is None:
            return rows[remaining], rows[held_out]
        group_ranks = np.argsort(np.concatenate([remaining, held_out]))
        shuffled_rows = rows[np.argsort(group_ranks[group_ids], kind="stable")]
        boundary = np.isin(group_ids, remaining).sum()
        return shuffled_rows[:boundary], shuffled_rows[boundary:]

    def number_groups(self, rows: Indices) -> Indices:
        """Number the groups or times of `rows` in order of appearance, or else the rows."""
        keys = self.groups if self.times is None else self.times
        if keys is None:
            return np.arange(len(rows))
        _, first_indices, inverse = np.unique(keys[rows], return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first_indices))[inverse]

    def _compute_earlier_fractions(self, rows: Indices) -> NDArray[np.float64]:
        """Return, for each of `rows`, the fraction of them that has an earlier time."""
        assert self.times is not None
        return np.searchsorted(np.sort(self.times[rows]), self.times[rows]) / len(rows)

    @property
    def _unit_name(self) -> str:
        if self.times is not None:
            return "times"
        return "rows" if self.groups is None else "groups"
