"""Read a table's target columns as class labels or as regression targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adactflow.data.batches import Indices
from adactflow.data.tabular.inference import infer_column_type
from adactflow.data.tabular.parsing import MISSING_TOKENS, FloatArray, Mask, TextColumn
from adactflow.data.tabular.reading import RawColumn, RawTable
from adactflow.data.tabular.schema import ColumnSchema, decode_categories, decode_floats
from adactflow.data.targets import BOOLEAN_SYNONYMS, TaskType, encode_targets, is_indicator_matrix
from adactflow.errors import UsageError

MAX_ORDINAL_CLASSES = 20  # for labels that start with a number, such as "2 stars"
MAX_ROWS_WITH_UNIQUE_LABELS = 20
# In a larger fraction of the rows, "NA" can be a class, such as North America.
MAX_MISSING_TOKEN_FRACTION = 0.1
UNAMBIGUOUS_MISSING_TOKENS = ("", "?", "#n/a")


class TableTargets(NamedTuple):
    row_indices: list[Indices]  # for each table, the rows that have all targets
    values: list[NDArray[Any]]  # for each table, class indices or an array of (rows, targets)
    classes: list[Any] | None


def read_targets(
    tables: Sequence[RawTable],
    schemas_by_table: Sequence[Sequence[ColumnSchema]],
    task: TaskType | None,
    classes: list[Any] | None = None,
    is_na_a_class: bool = False,
) -> TableTargets:
    """Read the same targets from each of `tables`. `classes` are those of a trained model."""
    names = [schema.name for schema in schemas_by_table[0]]
    row_indices, raw_targets = [], []
    for table, schemas in zip(tables, schemas_by_table, strict=True):
        column = schemas[0].get_column(table)
        is_one_label = len(schemas) == 1 and task in (None, "classification")
        if is_one_label and _has_text_labels(column, task):
            labels, is_missing = _read_labels(column, task, classes, is_na_a_class)
            values = labels[:, None]
        else:
            values = np.stack([_read_numeric_target(schema, table) for schema in schemas], 1)
            is_missing = np.isnan(values).any(1)
        if is_missing.all():
            raise UsageError(f"No row of {table.label} has a value for {', '.join(names)}.")
        row_indices.append(np.flatnonzero(~is_missing))
        raw_targets.append(values[row_indices[-1]])

    first_column = schemas_by_table[0][0].get_column(tables[0])
    if task is None and len(names) > 1:
        task = "multilabel" if all(map(is_indicator_matrix, raw_targets)) else "regression"
    elif task is None and pa.types.is_dictionary(first_column.array.type):
        task = "classification"
    values_by_table, classes = encode_targets(raw_targets, task, classes, names[0])
    is_multilabel = classes is not None and values_by_table[0].ndim == 2
    return TableTargets(row_indices, values_by_table, list(names) if is_multilabel else classes)


def _has_text_labels(column: RawColumn, task: TaskType | None) -> bool:
    arrow_type = column.array.type
    is_dictionary = pa.types.is_dictionary(arrow_type)
    if column.is_numeric or (is_dictionary and pa.types.is_integer(arrow_type.value_type)):
        return False
    text = column.to_text()
    if len(text.values) <= MAX_ORDINAL_CLASSES and text.is_match(r"^\d+ ?[^\W\d]+$").any():
        return True
    column_type = infer_column_type(column)
    return column_type == "category" or (column_type == "date" and task is not None)


def _read_labels(
    column: RawColumn, task: TaskType | None, classes: list[Any] | None, is_na_a_class: bool
) -> tuple[NDArray[Any], Mask]:
    """Return each row's label, and whether it is missing."""
    decoded = decode_categories(column.label, column.array, UNAMBIGUOUS_MISSING_TOKENS)
    levels, codes = decoded if classes else decoded.merge_spellings().remove_unused_levels()
    if task is None and MAX_ROWS_WITH_UNIQUE_LABELS < len(codes) < 2 * len(levels):
        raise UsageError(
            f"Most values of the target {column.name!r} occur only once, so they cannot be learned "
            "as classes; check `data.target`."
        )
    labels = np.array(levels)
    is_missing = np.array([level.lower() in MISSING_TOKENS for level in levels])
    if classes is not None:
        is_missing &= ~np.isin(labels, list(map(str, classes)))
    elif is_na_a_class or column.table.is_typed or _is_uppercase_code_set(labels[~is_missing]):
        is_missing = labels == ""
    else:
        is_ambiguous = is_missing & (labels != "")
        if is_ambiguous[codes].mean() > MAX_MISSING_TOKEN_FRACTION:
            problem = "which could be a class or a missing value; empty those cells"
            text = TextColumn(column.label, pa.array(levels), codes)
            text.raise_if_any(is_ambiguous, problem, "columns")
    if classes is None and set(np.char.lower(labels[~is_missing])) == {"true", "false"}:
        labels = np.char.lower(labels) == "true"
    return labels[codes], is_missing[codes]


def _is_uppercase_code_set(labels: NDArray[Any]) -> bool:
    """Return whether `labels` are codes such as EU and APAC, among which NA is one more."""
    is_code = np.char.isupper(labels) & (np.char.str_len(labels) > 1)
    return bool(is_code.all()) and not set(labels) & {"TRUE", "FALSE", "YES", "NO"}


def _read_numeric_target(schema: ColumnSchema, table: RawTable) -> FloatArray:
    column = schema.get_column(table)
    if column.is_numeric or column.to_text().is_match(r"\d").any():
        return decode_floats(schema, table)
    levels, codes = decode_categories(column.label, column.array, MISSING_TOKENS)
    numbers = [BOOLEAN_SYNONYMS.get(level.lower(), "") if level else "nan" for level in levels]
    if not all(numbers):
        raise UsageError(
            f"The target {schema.name!r} is text other than yes and no or true and false, so it "
            "must be the only target and the task must be classification."
        )
    return np.array(numbers, np.float64)[codes]
