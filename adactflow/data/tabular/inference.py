"""Infer each column's type and format from the training table."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from adactflow.data.tabular import parsing, times
from adactflow.data.tabular.parsing import TextColumn
from adactflow.data.tabular.reading import RawColumn, RawTable, get_column_names
from adactflow.data.tabular.schema import ColumnSchema, ColumnType
from adactflow.data.tabular.sources import TableSource
from adactflow.data.targets import normalize_column_name

# A text file has no types, so these patterns on a heading's lowercase words can imply one.
ROW_NUMBER_NAME = re.compile(r"(.* )?id|index|row")
CODE_NAME = re.compile(r".+ id|(.* )?(zip|zip ?code|post ?code|postal code|plz)")
DATE_NAME = re.compile(
    r"(.* )?(date|datum|datetime|timestamp)( .*)?|.*ed (at|on)|day|when|start|end|due|dob|born|"
    r"sold|created|updated|opened|closed|listed|ordered|shipped|hired|joined"
)
# The exact headings that R, readr and pandas give to row numbers.
ROW_NUMBER_HEADING = re.compile(r"|Unnamed: \d+|\.\.\.1|[Rr]ow[._ ]?names")
# A numeric column with a date's name has serial dates if all of them are from 1950 to 2050.
MIN_INFERRED_SERIAL_DATE, MAX_INFERRED_SERIAL_DATE = 18_264, 54_789
# Numbers that are mixed with text, such as 2, 4 and "more", are categories up to this count.
MAX_NUMERIC_LEVELS = 12
MAX_DISTINCT_UNITS = 3
# Within these limits, text among numbers or dates is an error and does not make a category.
MAX_INVALID_FRACTION, MAX_INVALID_VALUES = 0.1, 5
TYPE_SAMPLE_SIZE = 1000


def infer_schemas(
    source: TableSource, table: RawTable, declared_types: Mapping[int, ColumnType]
) -> list[ColumnSchema]:
    """Return an unfitted schema for each column. `declared_types` replace the inferred ones."""
    schemas = []
    for position, name in enumerate(get_column_names(source)):
        column = RawColumn(table, name, position)
        if position in declared_types:
            schemas.append(infer_schema(column, declared_types[position], "as asked"))
        else:
            heading = source.header[position] if source.header and not source.is_typed else None
            schemas.append(infer_schema(column, infer_column_type(column, heading), "row numbers"))
    return schemas


def infer_schema(column: RawColumn, column_type: ColumnType, drop_reason: str = "") -> ColumnSchema:
    """Return the schema of a column of known type, with the format of its dates or numbers."""
    name, position = column.name, column.position
    if column_type == "drop":
        return ColumnSchema(name, position, "drop", drop_reason)
    if column_type == "date":
        schema = ColumnSchema(name, position, "date", date_resolution="us")
        if column.is_date:
            return schema
        order, separators, year = times.infer_date_format(column.to_text())
        return replace(schema, date_order=order, date_separators=separators, first_year=year)
    if column_type == "duration" and not (column.is_duration or column.is_numeric):
        text = column.to_text()
        is_ambiguous = text.is_match(r"^\d+:\d+$") & text.is_match(":.*:").any()
        text.raise_if_any(is_ambiguous, "which could be hours or minutes; write it as 0:05:30")
    is_number = column_type == "number" and column.is_numeric
    if column_type in ("category", "duration") or column.is_duration or is_number:
        return ColumnSchema(name, position, column_type)

    if column.is_numeric:
        unit = ""
        values = column.to_floats()
    else:
        parsed = parsing.parse_numbers(column.to_text())
        unit = next(filter(None, parsed.units[parsed.is_number]), "")
        values = np.fmin(*parsed.by_separator.values())
    max_magnitude = parsing.measure_magnitude(values / 100 if unit == "%" else values)
    return ColumnSchema(name, position, column_type, unit=unit, max_magnitude=max_magnitude)


def infer_column_type(column: RawColumn, heading: str | None = None) -> ColumnType:
    """Infer the type from the column's Arrow type, its cells, and an untyped file's `heading`."""
    if column.is_date or column.is_duration:
        return "date" if column.is_date else "duration"
    if pa.types.is_dictionary(column.array.type) or pa.types.is_boolean(column.array.type):
        return "category"
    if not column.is_numeric:
        return _infer_text_type(column.to_text(), column.table.is_typed)
    if heading is None:
        return "number"

    words, values = normalize_column_name(heading), column.to_floats()
    values = values[np.isfinite(values)]
    is_serial_date = (values >= MIN_INFERRED_SERIAL_DATE) & (values <= MAX_INFERRED_SERIAL_DATE)
    if DATE_NAME.fullmatch(words) and len(values) and is_serial_date.all():
        return "date"
    if len(values) < 3 or (values % 1).any():
        return "number"
    is_index = column.position == 0 and ROW_NUMBER_HEADING.fullmatch(heading)
    if is_index or (ROW_NUMBER_NAME.fullmatch(words) and (np.diff(values) == 1).all()):
        return "drop"
    is_code = CODE_NAME.fullmatch(words) and 2 * len(np.unique(values)) <= len(values)
    return "category" if is_code else "number"


def _infer_text_type(text: TextColumn, is_typed: bool) -> ColumnType:
    """Infer "number" or "date" despite a few invalid cells, so that decoding reports those."""
    row_counts = np.where(text.is_in(parsing.NUMERIC_MISSING_TOKENS), 0, text.count_rows())
    sample = TextColumn(text.label, text.values[:TYPE_SAMPLE_SIZE], text.codes[:0])
    if not row_counts.any() or not sample.is_match(r"\p{Nd}").any():
        return "category"
    sample_counts = row_counts[:TYPE_SAMPLE_SIZE]
    is_date = ~np.isnat(np.fmax(*times.parse_dates(sample).values()))
    has_versions = (sample.is_match(r"^\d+(\.\d+)+$") & ~is_date).any()
    if _is_mostly(is_date, sample_counts) and not has_versions:
        return "date"
    is_duration = ~np.isnan(times.parse_durations(sample))
    if _is_mostly(is_duration, sample_counts) and sample.is_match(":|^P").any():
        return "duration"
    if not parsing.parse_numbers(sample).is_number.any():
        return "category"
    return "number" if _is_mostly_quantities(text, row_counts, is_typed) else "category"


def _is_mostly(is_valid: parsing.Mask, row_counts: NDArray[np.int64]) -> bool:
    return bool(row_counts[is_valid].sum() > (1 - MAX_INVALID_FRACTION) * row_counts.sum())


def _is_mostly_quantities(text: TextColumn, row_counts: NDArray[np.int64], is_typed: bool) -> bool:
    """Return whether the numbers in `text` are quantities, and not codes or ordinal levels."""
    parsed = parsing.parse_numbers(text)
    is_invalid = ~parsed.is_number & (row_counts > 0)
    has_few_numbers = parsed.is_number.sum() <= MAX_NUMERIC_LEVELS
    suffixes = set(parsed.units[parsed.is_number])
    units = suffixes - {""}

    has_leading_zeros = text.is_match(r"^0\d+(-\d+)?$").any()
    if has_leading_zeros or (is_invalid & text.is_match(r"^\d+(\.\d+){2,}$")).any():
        return False  # codes or version numbers
    if units - {*parsing.CURRENCY_SYMBOLS, "%"}:
        is_irregular = len(suffixes) > 1 or is_invalid.any()
        if len(units) > MAX_DISTINCT_UNITS or (has_few_numbers and is_irregular):
            return False  # codes such as 1A, or levels such as 2Story
    # Repeated digits that a frame holds as text are codes, unless a token such as "?" is the cause.
    is_code = text.is_match(r"^\d*$").all() and 2 * len(text.values) <= len(text.codes)
    if is_typed and (is_code or (has_few_numbers and not units)):
        return False
    has_few_invalid = not has_few_numbers and is_invalid.sum() <= MAX_INVALID_VALUES
    return _is_mostly(parsed.is_number, row_counts) or bool(has_few_invalid)
