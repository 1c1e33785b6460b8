"""Turn the arrays that a data module reads into preprocessed splits with their metadata."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adactflow.data.batches import Indices
from adactflow.data.images import copies
from adactflow.data.metadata import Description, compute_description
from adactflow.data.module import DataRequirements
from adactflow.data.row_record import RowHashes, RowRecord, hash_rows
from adactflow.data.splitting import Splitter
from adactflow.errors import UsageError
from adactflow.migrations.data import locate_repeated_rows

DEFAULT_VAL_FRACTION = 0.1


class Rows(NamedTuple):
    """The arrays of one split."""

    inputs: NDArray[Any]  # with features or channels on axis 1
    targets: NDArray[Any]  # class indices, or floats of shape (rows, targets)

    def take(self, indices: Indices | slice) -> "Rows":
        return Rows(self.inputs[indices], self.targets[indices])


class Source(NamedTuple):
    """A dataset as `InMemory.read` returns it. A split that is None is taken from `train`."""

    train: Rows
    test: Rows | None
    classes: list[Any] | None  # the labels by class index; None for regression
    val: Rows | None = None
    image_hashes: copies.ImageHashes | None = None  # if copies must stay in one split

    def take_training_rows(self, indices: Indices) -> "Source":
        hashes = self.image_hashes
        hashes = hashes and hashes | {"train": hashes["train"][indices]}
        return self._replace(train=self.train.take(indices), image_hashes=hashes)


class PreparedData(NamedTuple):
    splits: dict[str, Rows]
    description: Description
    row_record: RowRecord
    predefined_split_hashes: list[RowHashes]  # of `Source.val` and `Source.test`
    train_group_ids: Indices
    train_times: NDArray[Any] | None
    notes: list[str]  # on copies, and on how the rows relate to a checkpoint's


class SplittableData:
    """The settings and the overridable steps that `prepare_splits` takes from a data module."""

    requirements: DataRequirements
    val_fraction: float | None
    test_fraction: float
    split_seed: int
    fold: tuple[int, int] | None

    def get_groups(self, rows: Rows) -> NDArray[Any] | None:
        """Return a value for each row, if rows with equal values must stay in one split."""
        return None

    def get_times(self, rows: Rows) -> NDArray[Any] | None:
        """Return a time for each row, if later rows must validate and test."""
        return None

    def preprocess_splits(
        self, splits: dict[str, Rows], train_group_ids: Indices
    ) -> tuple[dict[str, Rows], dict[str, Any]]:
        """Return the preprocessed `splits`, and further fields for their `Description`."""
        return splits, {}

    def compute_row_hashes(self, rows: Rows, description_fields: Mapping[str, Any]) -> RowHashes:
        """Hash unprocessed `rows`. `description_fields` is empty before preprocessing."""
        return hash_rows(rows.inputs, rows.targets)

    def describe_rows(
        self, rows: Rows, classes: list[Any] | None, description_fields: Mapping[str, Any]
    ) -> Description:
        return compute_description(rows.inputs, rows.targets, classes, **description_fields)


def prepare_splits(source: Source, data: SplittableData) -> PreparedData:
    """Split, preprocess and describe `source`, keeping a checkpoint's rows in their splits."""
    trained_on, scored_split = data.requirements.trained_on, data.requirements.scored_split
    indices, note = None, None
    if data.requirements.trained_rows is not None:
        source, indices, note = _match_checkpoint_rows(source, data.requirements.trained_rows, data)
    source, notes = _separate_copies(source, data)
    if trained_on is not None and scored_split is not None and indices is None:
        indices = _reproduce_split(source, data, trained_on)
        if indices is None:
            indices = {scored_split: np.arange(len(source.train.targets))}
            note = (
                "All rows are scored. Without its run's splits.pt, a checkpoint cannot identify "
                "its own."
            )
    splitter = _create_splitter(source, data)
    if indices is None:
        indices = _split_source(source, splitter, data)
    indices = {split: rows for split, rows in indices.items() if len(rows)}

    predefined = {} if source.val is None else {"val": source.val}
    is_tested_on_fold = data.fold is not None and "train" in indices
    if source.test is not None and not is_tested_on_fold:
        predefined["test"] = source.test
    splits = {split: source.train.take(rows) for split, rows in indices.items()} | predefined
    if not splits:
        raise UsageError("The checkpoint was trained on all of these rows, so none can be scored.")
    note = None if scored_split in predefined else note
    if scored_split in splits and source.image_hashes is not None:
        splits[scored_split], removal_note = _remove_trained_images(splits[scored_split], data)
        note = removal_note or note

    train_indices = indices.get("train", np.arange(0))
    train_group_ids = splitter.number_groups(train_indices)
    splits = {split: splits[split] for split in ("train", "val", "test") if split in splits}
    splits, fields = data.preprocess_splits(splits, train_group_ids)
    return PreparedData(
        splits,
        data.describe_rows(next(iter(splits.values())), source.classes, fields),
        RowRecord(data.compute_row_hashes(source.train, fields), indices),
        [data.compute_row_hashes(rows, fields) for rows in predefined.values()],
        train_group_ids,
        train_times=None if splitter.times is None else splitter.times[train_indices],
        notes=[*notes, note] if note else notes,
    )


def _create_splitter(source: Source, data: SplittableData) -> Splitter:
    rows = source.train
    labels = rows.targets if source.classes is not None and rows.targets.ndim == 1 else None
    groups = data.get_groups(rows)
    if groups is None and source.image_hashes is not None:
        hashes = source.image_hashes["train"]
        groups = hashes if len(np.unique(hashes)) < len(hashes) else None
    return Splitter(data.split_seed, labels, groups, data.get_times(rows))


def _separate_copies(source: Source, data: SplittableData) -> tuple[Source, list[str]]:
    """Return `source` without the held-out images that an earlier split has, and notes on copies.

    A predefined split that loses all its images is held out from the training rows instead.
    """
    if (hashes := source.image_hashes) is None:
        return source, []
    distinct_count = copies.count_distinct_images(hashes)
    copy_count = sum(map(len, hashes.values())) - distinct_count
    if not copy_count:
        return source, []
    ungrouped_source, trained_on = source._replace(image_hashes=None), data.requirements.trained_on
    is_too_small = distinct_count < copies.MIN_DISTINCT_IMAGE_COUNT
    if is_too_small or (
        trained_on is not None
        and not trained_on.keeps_copies_together
        and _reproduce_split(ungrouped_source, data, trained_on) is not None
    ):
        reason = (
            f"only {distinct_count} are distinct" if is_too_small else "the run did not group them"
        )
        return ungrouped_source, [
            f"{copy_count:,} image(s) are exact copies of others, and {reason}. They can be in "
            "different splits, which inflates the scores."
        ]
    is_leaked = copies.find_leaked_images(hashes)
    remaining: dict[str, Any] = {
        split: None if mask.all() else getattr(source, split).take(np.flatnonzero(~mask))
        for split, mask in is_leaked.items()
        if mask.any()
    }
    notes = copies.describe_copies(hashes["train"], source.train.targets)
    return source._replace(**remaining), notes + copies.describe_leaks(is_leaked)


def _remove_trained_images(rows: Rows, data: SplittableData) -> tuple[Rows, str | None]:
    """Return the `rows` to score that the checkpoint was not trained on, unless there are none."""
    record = data.requirements.trained_rows
    if record is None or rows.inputs.dtype == object:  # The hash of a path is not that of pixels.
        return rows, None
    is_trained = np.isin(data.compute_row_hashes(rows, {}), record.hashes[record.splits["train"]])
    if is_trained.all() or not is_trained.any():
        return rows, None
    note = (
        f"{is_trained.sum():,} image(s) are not scored, since the checkpoint was trained on them."
    )
    return rows.take(np.flatnonzero(~is_trained)), note


def _split_source(source: Source, splitter: Splitter, data: SplittableData) -> dict[str, Indices]:
    row_count = len(source.train.targets)
    if data.fold is not None:
        train, test = splitter.split_fold(row_count, *data.fold)
    else:
        test_fraction = data.test_fraction if source.test is None else 0
        train, test = splitter.hold_out(np.arange(row_count), test_fraction)
    val_fraction = data.val_fraction
    if val_fraction is None:
        val_fraction = 0 if data.requirements.holds_out_rows else DEFAULT_VAL_FRACTION
    train, val = splitter.hold_out(train, val_fraction if source.val is None else 0)
    return {"train": train, "val": val, "test": test}


def _match_checkpoint_rows(
    source: Source, record: RowRecord, data: SplittableData
) -> tuple[Source, dict[str, Indices] | None, str | None]:
    """Return the source to use, its split indices or None to split it anew, and a note."""
    scored_split = data.requirements.scored_split
    hashes = data.compute_row_hashes(source.train, {})
    if (
        source.image_hashes is not None
        and (repeated := locate_repeated_rows(record, hashes)) is not None
    ):
        source, hashes = source.take_training_rows(repeated), record.hashes
    locations, row_count = record.locate_rows(hashes), len(hashes)
    if scored_split is not None:
        return source, *record.split_for_scoring(locations, row_count, scored_split)
    if len(locations) == row_count and (locations >= 0).all():
        # In their original order, the rows are split as they were for the checkpoint.
        return source.take_training_rows(locations), None, None
    count = record.count_training_rows(locations)
    note = f"The checkpoint was trained on {count:,} of these rows, which may be in any split."
    return source, None, note if count else None


def _reproduce_split(
    source: Source, data: SplittableData, trained_on: Description
) -> dict[str, Indices] | None:
    """Return the split of `source` if it gives the stored statistics, as the run's dataset does."""
    with contextlib.suppress(UsageError):  # Too few rows to split are not the run's dataset.
        splitter = _create_splitter(source, data)
        indices = _split_source(source, splitter, data)
        splits, fields = data.preprocess_splits(
            {"train": source.train.take(indices["train"])}, splitter.number_groups(indices["train"])
        )
        description = data.describe_rows(splits["train"], source.classes, fields)
        if description.has_same_statistics(trained_on):
            return indices
    return None
