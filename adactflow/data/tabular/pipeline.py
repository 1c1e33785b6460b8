"""The steps from an opened table to features, shared by `Table`, the estimators and `Predictor`.

1. `read_training_table` infers the schemas; `read_new_table` applies those of a trained model.
2. `decode_inputs` parses the input columns.
3. `copies.find_copies` groups the rows that must be held out together.
4. `encode_splits` fits the encoder on the training rows, and encodes every split.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adactflow.data.batches import Indices
from adactflow.data.metadata import needs_float64
from adactflow.data.tabular.effects import TrainingTargets
from adactflow.data.tabular.encoder import TableEncoder, fit_schemas
from adactflow.data.tabular.inference import infer_schemas
from adactflow.data.tabular.parsing import FloatArray
from adactflow.data.tabular.reading import RawTable, get_column_names, read_table, select_columns
from adactflow.data.tabular.schema import (
    CategoricalColumn,
    ColumnSchema,
    DeclaredType,
    DecodedColumn,
    DecodedTable,
    decode_column,
    decode_floats,
    take_rows,
)
from adactflow.data.tabular.sources import TableSource
from adactflow.errors import check_choice

SAMPLE_SIZE = 1000
MAX_FLOAT32_MAGNITUDE = 1e30

# Decoded columns as plain data. A category is a tuple (levels, codes).
TrainingSample = dict[str, FloatArray | tuple[list[str], NDArray[np.int32]]]


def parse_declared_types(columns: Mapping[Any, Any], source: TableSource) -> dict[int, Any]:
    """Return the types in the `columns` option by position."""
    for column_type in columns.values():
        check_choice("column type", column_type, get_args(DeclaredType))
    names = get_column_names(source)
    return {p: columns[selector] for selector in columns for p in select_columns(selector, names)}


def read_training_table(
    source: TableSource,
    types: Mapping[int, Any],
    decimal: str | None = None,
    target_positions: Collection[int] = (),
    extra_positions: Collection[int] = (),
) -> tuple[RawTable, list[ColumnSchema]]:
    """Read `source` and infer its schemas. Dropped columns at `extra_positions` are read too."""
    text_positions = {position for position in types if types[position] != "number"}
    types = {**types, **dict.fromkeys(target_positions, "target")}
    positions = {p for p in range(source.column_count) if types.get(p) != "drop"}
    table = read_table(source, {*positions, *extra_positions}, text_positions, decimal)
    return table, infer_schemas(source, table, types)


def read_new_table(
    source: TableSource,
    schemas: Sequence[ColumnSchema],
    classes: list[Any] | None,
    trained_decimal: str | None,
    decimal: str | None,
    extra_positions: Collection[int] = (),
) -> RawTable:
    """Read the columns of the matched `schemas`, and as text those at `extra_positions`."""
    numeric_types = ("number",) if classes and isinstance(classes[0], str) else ("number", "target")
    positions = {*(schema.position for schema in schemas), *extra_positions}
    text_positions = positions - {s.position for s in schemas if s.column_type in numeric_types}
    known_levels: set[str] = set()
    if not source.is_typed:
        known_levels.update(map(str, classes or ()), *(schema.known_levels for schema in schemas))
    return read_table(source, positions, text_positions, decimal, trained_decimal, known_levels)


def decode_inputs(schemas: Sequence[ColumnSchema], table: RawTable) -> DecodedTable:
    """Decode the input columns for training, and empty `table` meanwhile to bound the memory."""
    decoded: dict[str, DecodedColumn] = {}
    for schema in schemas:
        if schema.column_type == "number":
            decoded[schema.name] = _downcast_floats(decode_floats(schema, table))
        elif schema.is_input:
            decoded[schema.name] = decode_column(schema, table)
        table.arrays.pop(schema.position, None)
    pa.default_memory_pool().release_unused()
    return decoded


def _downcast_floats(values: FloatArray) -> FloatArray:
    """Return `values` as float32, unless their range or their offset needs float64."""
    is_missing = np.isnan(values)
    present = values[~is_missing] if is_missing.any() else values
    if len(present) == 0 or max(present.max(), -present.min()) >= MAX_FLOAT32_MAGNITUDE:
        return values
    std = present.std()
    return values if std == 0 or needs_float64(present.mean(), std) else values.astype(np.float32)


def encode_splits(
    schemas: Sequence[ColumnSchema],
    table: DecodedTable,
    row_indices: Mapping[str, Indices],
    training: TrainingTargets | None,
    is_fitted: bool = False,
) -> tuple[TableEncoder, dict[str, FloatArray]]:
    """Fit the encoder on the split "train", and return it with each split's features.

    Args:
        schemas: The schemas of `table`, from `read_training_table` or `match_columns`.
        table: The result of `decode_inputs`.
        row_indices: The rows of each split.
        training: The targets of the split "train", or None if there is no such split.
        is_fitted: Whether `schemas` are a trained model's, and so must not change.
    """
    out_of_fold: dict[str, FloatArray] = {}
    if training and not is_fitted:
        schemas, out_of_fold = fit_schemas(schemas, table, row_indices["train"], training)
    elif training and any(schema.level_effects or schema.word_effects for schema in schemas):
        # Effects that were fitted on other rows do not leak the targets of these.
        unfitted = [ColumnSchema(s.name, s.position, s.column_type) for s in schemas]
        refitted, values = fit_schemas(unfitted, table, row_indices["train"], training)
        out_of_fold = values if all(map(ColumnSchema.has_effects_of, schemas, refitted)) else {}
    encoder = TableEncoder(schemas)
    sample = encoder.encode(table, slice(SAMPLE_SIZE), np.float64)
    dtype = np.float64 if needs_float64(sample.mean(0), sample.std(0)) else np.float32
    features = {split: encoder.encode(table, rows, dtype) for split, rows in row_indices.items()}
    for name, column_features in out_of_fold.items():
        stop = encoder.feature_slices[name].stop
        features["train"][:, stop - column_features.shape[1] : stop] = column_features
    return encoder, features


def sample_training_rows(table: DecodedTable, row_indices: Indices) -> TrainingSample:
    """Return a random sample of the rows at `row_indices`, for `Explanation`."""
    sampled_indices = np.random.default_rng(0).permutation(row_indices)[:SAMPLE_SIZE]
    sample = {name: take_rows(column, sampled_indices) for name, column in table.items()}
    return {
        name: (column.levels, column.codes) if isinstance(column, CategoricalColumn) else column
        for name, column in sample.items()
    }
