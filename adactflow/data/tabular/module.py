"""The data module for tables."""

import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from adactflow.data.batches import Indices
from adactflow.data.in_memory import InMemory, Rows, Source
from adactflow.data.metadata import Description
from adactflow.data.row_record import RowHashes
from adactflow.data.tabular import copies, pipeline, reading
from adactflow.data.tabular.effects import TrainingTargets
from adactflow.data.tabular.encoder import TableEncoder, summarize_schemas
from adactflow.data.tabular.errors import suggest_options
from adactflow.data.tabular.inference import infer_column_type, infer_schema
from adactflow.data.tabular.reading import RawColumn, RawTable
from adactflow.data.tabular.schema import (
    ColumnSchema,
    DeclaredType,
    concatenate_columns,
    decode_categories,
    decode_floats,
    match_columns,
    take_rows,
)
from adactflow.data.tabular.sources import TableSource, find_split_files, open_table
from adactflow.data.tabular.targets import read_targets
from adactflow.data.targets import TaskType
from adactflow.errors import MAX_LISTED_ITEMS, UsageError, format_list

# A category with this many levels, and at most this mean size, can be groups such as patients.
MIN_GROUP_COUNT, MAX_MEAN_GROUP_SIZE = 20, 20


class Table(InMemory):
    """A CSV or TSV file, optionally compressed, a Parquet file or directory, or a workbook.

    Args:
        path: The file. Beside train.csv, a val.csv is the validation set; a directory can also
            have test.csv. From Python, also a data frame or a mapping of names to columns.
        target: The columns to predict, separated by commas: names, or positions (0 is the first
            and -1 the last).
        task: By default, text and integers that look like labels mean classification, and several
            columns of 0 and 1 mean multilabel.
        columns: Types by column, which replace the inferred ones: number, category, date,
            duration or drop.
        decimal: The decimal separator, if the file's cells are ambiguous.
        sheet: The sheet to read from a workbook that has several.
        group: A column, such as a patient ID, whose rows stay in one split. It is not an input.
        time: A column of dates or numbers. The latest rows are used for validation and testing.
        split_copies: Allow duplicate rows to fall in different splits, as most benchmarks do.

    Example:
        >>> data = Table(table, target="price", batch_size=64)
    """

    def __init__(
        self,
        path: str | Mapping[str, Any],
        target: str | int | list[str | int] | None = None,
        task: TaskType | None = None,
        columns: dict[str, DeclaredType] | None = None,
        decimal: Literal[".", ","] | None = None,
        sheet: str | None = None,
        group: str | int | None = None,
        time: str | int | None = None,
        split_copies: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if group is not None and time is not None:
            raise UsageError(f"Set either group or time, not both; got {group=} and {time=}.")
        self.path: Any = Path(path).expanduser() if isinstance(path, str | os.PathLike) else path
        self.target = target
        self.task = task
        self.columns = columns or {}
        self.decimal = decimal
        self.sheet = sheet
        self.group = group
        self.time = time
        self.split_copies = split_copies

    def read(self) -> Source:
        """Decode the table. The inputs are row indices until `preprocess_splits` encodes them."""
        trained_on = self.requirements.trained_on
        if trained_on is not None and not trained_on.columns:
            raise UsageError("The checkpoint was not trained on a table; use its config.yaml.")
        names = reading.list_candidate_names(self.target, self.group, self.time, [*self.columns])
        names += [column["name"] for column in trained_on.columns] if trained_on else []
        options = ("decimal", "sheet") if trained_on else ("decimal", "sheet", "columns")
        with suggest_options(*options, prefix="data."):
            paths = find_split_files(self.path)
            sources = {split: open_table(path, names, self.sheet) for split, path in paths.items()}
            rows = self._read_main_table(sources.pop("train"), trained_on)
            splits = {split: self._append_table(split, source) for split, source in sources.items()}
        return Source(rows, splits.get("test"), self._classes, splits.get("val"))

    def _read_main_table(self, source: TableSource, trained_on: Description | None) -> Rows:
        group, time = (self._find_split_column(name, source) for name in (self.group, self.time))
        split_positions = [position for position in (group, time) if position is not None]
        if trained_on is None:
            table, rows = self._read_training_table(source, group, split_positions)
        else:
            self._all_schemas = list(map(ColumnSchema.from_stored, trained_on.columns))
            self._target_names, self._classes = trained_on.target_names, trained_on.classes
            self._task, self._decimal = trained_on.task, trained_on.decimal
            self._schemas, table, rows = self._read_new_table(source, split_positions)
        columns = [RawColumn(table, n, p) for p, n in enumerate(reading.get_column_names(source))]
        self._group_ids = None if group is None else _decode_groups(columns[group])
        self._times = None if time is None else _decode_times(columns[time], rows.inputs)
        self._decoded = dict(pipeline.decode_inputs(self._schemas, table))
        self._row_count = table.row_count
        self._read_notes = [f"Target: {format_list(self._target_names)}.", *table.notes]
        if skipped_count := table.row_count - len(rows.inputs):
            self._read_notes.append(f"Skipped {skipped_count:,} row(s) with a missing target.")
        if trained_on and (coverage := TableEncoder(self._schemas).measure_coverage(self._decoded)):
            counts = format_list(list(map(str, coverage)))
            self._read_notes.append(f"Of {table.row_count:,} rows: {counts}.")
        return rows

    def _append_table(self, split: str, source: TableSource) -> Rows | None:
        """Decode a predefined split after the rows so far, unless it is an unlabeled test set."""
        target = reading.find_column(self._target_names[0], reading.get_column_names(source))
        if split == "test" and target is None and source.column_count < len(self._all_schemas):
            return None
        schemas, table, rows = self._read_new_table(source)
        for name, column in pipeline.decode_inputs(schemas, table).items():
            self._decoded[name] = concatenate_columns(self._decoded[name], column)
        self._read_notes += [f"The {split} rows are those of {source.label}.", *table.notes]
        offset, self._row_count = self._row_count, self._row_count + table.row_count
        return Rows(offset + rows.inputs, rows.targets)

    def _read_training_table(
        self, source: TableSource, group_position: int | None, extra_positions: Collection[int]
    ) -> tuple[RawTable, Rows]:
        names = reading.get_column_names(source)
        if self.target is None:
            raise UsageError(
                "Set `data.target` to the column to predict. The last columns are "
                f"{', '.join(names[-MAX_LISTED_ITEMS:])}."
            )
        positions = reading.select_columns(self.target, names)
        types = pipeline.parse_declared_types(self.columns, source)
        if group_position is not None:
            types.setdefault(group_position, "drop")
        table, schemas = pipeline.read_training_table(
            source, types, self.decimal, positions, extra_positions
        )
        self._all_schemas = self._schemas = schemas
        self._target_names = [names[position] for position in positions]
        default_decimal = None if source.delimiter == ";" else "."
        self._decimal = table.decimal_evidence.separator or default_decimal
        is_na_a_class = types.get(positions[0]) == "category"
        (indices,), (values,), self._classes = read_targets(
            [table], [[schemas[p] for p in positions]], self.task, None, is_na_a_class
        )
        task: TaskType = "multilabel" if values.ndim == 2 else "classification"
        self._task = task if self._classes else "regression"
        return table, Rows(indices, values)

    def _read_new_table(
        self, source: TableSource, extra_positions: Collection[int] = ()
    ) -> tuple[list[ColumnSchema], RawTable, Rows]:
        """Read a labeled table by the training table's schemas, and return their matched copies."""
        schemas = match_columns(self._all_schemas, source, include_targets=True)
        table = pipeline.read_new_table(
            source, schemas, self._classes, self._decimal, self.decimal, extra_positions
        )
        targets = [s for name in self._target_names for s in schemas if s.name == name]
        (indices,), (values,), _ = read_targets([table], [targets], self._task, self._classes)
        return schemas, table, Rows(indices, values)

    def _find_split_column(self, selector: str | int | None, source: TableSource) -> int | None:
        """Return the position of the `group` or `time` column, which scoring does not require."""
        if selector is None:
            return None
        names = reading.get_column_names(source)
        is_optional = self.requirements.scored_split and isinstance(selector, str)
        if is_optional and reading.find_column(str(selector), names) is None:
            return None
        return reading.select_columns(selector, names)[0]

    def compute_row_hashes(self, rows: Rows, description_fields: Mapping[str, Any]) -> RowHashes:
        schemas = self._schemas
        if "columns" in description_fields:  # fitting can have dropped further columns
            schemas = list(map(ColumnSchema.from_stored, description_fields["columns"]))
        hashes = np.zeros(len(rows.inputs), np.int64)
        inputs = (take_rows(self._decoded[s.name], rows.inputs) for s in schemas if s.is_input)
        for column in itertools.chain(inputs, rows.targets.reshape(len(hashes), -1).T):
            hashes = copies.update_hashes(hashes, column)
        return hashes

    def get_groups(self, rows: Rows) -> NDArray[Any] | None:
        """Return the `group` column, or else IDs that keep copies of a row in one split."""
        if self._group_ids is not None:
            return self._group_ids[rows.inputs]
        trained_on = self.requirements.trained_on
        groups_copies = trained_on.keeps_copies_together if trained_on else not self.split_copies
        if self._times is not None or not groups_copies:
            return None
        return copies.find_copies(self._decoded.values(), *rows).group_ids

    def get_times(self, rows: Rows) -> NDArray[Any] | None:
        return None if self._times is None else self._times[rows.inputs]

    def preprocess_splits(
        self, splits: dict[str, Rows], train_group_ids: Indices
    ) -> tuple[dict[str, Rows], dict[str, Any]]:
        """Replace each split's row indices by features."""
        train = splits.get("train")
        encoder, features = pipeline.encode_splits(
            self._schemas,
            self._decoded,
            {split: rows.inputs for split, rows in splits.items()},
            train and TrainingTargets.create_unweighted(train.targets, train_group_ids),
            is_fitted=self.requirements.trained_on is not None,
        )
        self.notes = list(self._read_notes)
        for heading, names in summarize_schemas(encoder.schemas).items():
            self.notes.append(f"{heading}: {format_list(names)}.")
        self.column_sample = {}
        if train is not None:
            self.column_sample = pipeline.sample_training_rows(self._decoded, train.inputs)
            if self.group is None and (names := _find_group_like_columns(encoder, train)):
                self.notes.append(
                    f"The scores assume that new rows share values of {format_list(names)} with "
                    "these rows. If they do not, as with new patients, set data.group."
                )
        encoded_splits = {split: Rows(features[split], splits[split].targets) for split in splits}
        return encoded_splits, {
            "input_names": encoder.feature_names,
            "target_names": self._target_names,
            "columns": [schema.to_stored() for schema in encoder.schemas],
            "decimal": self._decimal,
            "keeps_copies_together": not self.split_copies,
        }


def _decode_groups(column: RawColumn) -> NDArray[Any]:
    """Return each row's group ID. A row with a missing value is a group by itself."""
    levels, codes = decode_categories(column.label, column.array)
    unique_ids = len(levels) + np.arange(len(codes))
    return np.where(np.array(levels)[codes] == "", unique_ids, codes)


def _decode_times(column: RawColumn, row_indices: Indices) -> NDArray[Any]:
    """Return each row's time, which the rows at `row_indices` must have."""
    column_type = infer_column_type(column)
    schema = infer_schema(column, "number" if column_type == "category" else column_type)
    times = decode_floats(schema, column.table)
    if (is_missing := np.isnan(times[row_indices])).any():
        row_number = row_indices[is_missing.argmax()] + 1
        raise UsageError(f"Row {row_number} of {column.label} has no time; fill it in.")
    return times


def _find_group_like_columns(encoder: TableEncoder, train: Rows) -> list[str]:
    min_level_count = max(MIN_GROUP_COUNT, len(train.inputs) / MAX_MEAN_GROUP_SIZE)
    schemas = encoder.input_schemas.values()
    return [schema.name for schema in schemas if len(schema.known_levels) >= min_level_count]
