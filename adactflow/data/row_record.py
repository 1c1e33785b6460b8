"""Find a run's rows by their hashes, so that a checkpoint is never scored on training rows."""

import hashlib
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from adactflow.data.batches import Indices

RowHashes = NDArray[np.int64]

# A dataset with this fraction of a run's training rows is that run's dataset, edited or extended.
MIN_SAME_DATASET_FRACTION = 0.9
HASH_CHUNK_SIZE = 2**22  # in input values


class RowRecord(NamedTuple):
    """The rows from which a run took its splits, and the split of each."""

    hashes: RowHashes  # in the rows' original order
    splits: dict[str, Indices]  # indices into `hashes`

    def to_checkpoint(self) -> dict[str, Any]:
        splits = {name: torch.tensor(rows, dtype=torch.int32) for name, rows in self.splits.items()}
        return {"hashes": torch.tensor(self.hashes), "splits": splits}

    @classmethod
    def from_checkpoint(cls, entry: dict[str, Any]) -> Self:
        splits = {name: rows.long().numpy() for name, rows in entry["splits"].items()}
        return cls(entry["hashes"].numpy(), splits)

    def locate_rows(self, hashes: RowHashes) -> Indices:
        """Return each recorded row's index in `hashes`, or -1. Duplicates are paired in order."""
        recorded_order = np.argsort(self.hashes, kind="stable")
        current_order = np.argsort(hashes, kind="stable")
        recorded, current = self.hashes[recorded_order], hashes[current_order]
        occurrence = np.arange(len(recorded)) - np.searchsorted(recorded, recorded)
        matches = np.searchsorted(current, recorded) + occurrence
        has_match = matches < np.searchsorted(current, recorded, side="right")
        locations = np.full(len(recorded), -1)
        locations[recorded_order[has_match]] = current_order[matches[has_match]]
        return locations

    def count_training_rows(self, locations: Indices) -> int:
        """Return how many recorded training rows `locate_rows` found."""
        return int((locations[self.splits["train"]] >= 0).sum())

    def split_for_scoring(
        self, locations: Indices, row_count: int, split: str
    ) -> tuple[dict[str, Indices], str | None]:
        """Split a dataset of `row_count` rows, given the result of `locate_rows` for it.

        Returns:
            The row indices by split, with no training row in `split` if this is the run's dataset,
            and a note for the user if the dataset differs from the recorded one.
        """
        new_rows = np.setdiff1d(np.arange(row_count), locations)
        if len(new_rows) == 0 and len(locations) == row_count:
            return {name: locations[rows] for name, rows in self.splits.items()}, None
        if self._is_same_dataset(locations):
            recorded_rows = locations[self.splits.get(split, np.arange(0))]
            recorded_rows = recorded_rows[recorded_rows >= 0]
            note = (
                f"This is the run's own data, changed. Scoring its {len(recorded_rows):,} {split} "
                f"row(s) and {len(new_rows):,} new one(s), but no training rows."
            )
            return {split: np.concatenate([recorded_rows, new_rows])}, note
        note = "This is not the run's data, so all rows are scored"
        if overlap_count := self.count_training_rows(locations):
            note += f", although {overlap_count:,} of them equal training rows"
        return {split: np.arange(row_count)}, f"{note}."

    def _is_same_dataset(self, locations: Indices) -> bool:
        # Only unique rows are evidence, since data with few distinct rows matches by chance.
        _, inverse, counts = np.unique(self.hashes, return_inverse=True, return_counts=True)
        train_rows = self.splits["train"]
        unique_rows = train_rows[counts[inverse[train_rows]] == 1]
        if 2 * len(unique_rows) <= len(train_rows):
            return False
        return (locations[unique_rows] >= 0).mean() >= MIN_SAME_DATASET_FRACTION


def hash_rows(inputs: NDArray[Any], targets: NDArray[Any]) -> RowHashes:
    """Return a 64-bit hash of each row. Floats hash equally in any precision that holds them."""
    digests = bytearray()
    chunk_size = max(HASH_CHUNK_SIZE // inputs[0].size, 1)
    input_dtype = np.float64 if inputs.dtype.kind == "f" else inputs.dtype
    for start in range(0, len(targets), chunk_size):
        chunk = slice(start, start + chunk_size)
        arrays = (
            np.ascontiguousarray(inputs[chunk], input_dtype),
            np.ascontiguousarray(targets[chunk], np.float64),
        )
        row_bytes = np.hstack([array.reshape(len(array), -1).view(np.uint8) for array in arrays])
        for row in np.ascontiguousarray(row_bytes):
            digests += hashlib.blake2b(row.data, digest_size=8).digest()
    return np.frombuffer(digests, "<i8")
