"""The schema of a column, which a checkpoint stores, and decoding a column by its schema."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adactflow.data.batches import Indices
from adactflow.data.tabular import parsing, times
from adactflow.data.tabular.parsing import MISSING_TOKENS, FloatArray, TextColumn
from adactflow.data.tabular.reading import RawColumn, RawTable, find_column, get_column_names
from adactflow.data.tabular.sources import TableSource
from adactflow.data.targets import normalize_spelling
from adactflow.errors import UsageError

DeclaredType = Literal["number", "category", "date", "duration", "drop"]  # the values of `columns`
ColumnType = DeclaredType | Literal["target"]

FIELD_BY_STORED_KEY = {
    "name": "name",
    "position": "position",
    "kind": "column_type",
    "why": "drop_reason",
    "unit": "unit",
    "largest": "max_magnitude",
    "order": "date_order",
    "separators": "date_separators",
    "first_year": "first_year",
    "resolution": "date_resolution",
    "fills": "fill_values",
    "flag": "has_missing_indicator",
    "usable": "usable_fraction",
    "levels": "one_hot_levels",
    "means": "level_effects",
    "words": "word_effects",
}
SPREADSHEET_ERROR = r"^#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|#{2,})$"
# A column without a unit can be a workbook's percentages if its magnitudes are at most this.
MAX_PERCENTAGE_FRACTION = 2.0


@dataclasses.dataclass(frozen=True)
class ColumnSchema:
    """The parameters that decode and encode one column."""

    name: str
    position: int
    column_type: ColumnType
    drop_reason: str = ""

    # Inferred from the whole training table:
    unit: str | None = ""  # None accepts and ignores any unit
    max_magnitude: float = 0.0
    date_order: str | None = None  # "day" or "month": the first field of 02/11/45
    date_separators: str = ""  # those of the dates to which `date_order` applies
    first_year: int = 1969  # of the hundred years that a two-digit year can mean
    date_resolution: str = "m"  # the NumPy time unit to which dates are rounded down

    # Fitted on the training rows:
    usable_fraction: float = 0.0  # of rows whose value is neither missing nor a rare level
    fill_values: dict[str, float] = dataclasses.field(default_factory=dict)  # median by component
    has_missing_indicator: bool = False
    one_hot_levels: list[str] = dataclasses.field(default_factory=list)
    level_effects: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # by target
    word_effects: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Parse one element of `Description.columns`."""
        return cls(**{field: stored[k] for k, field in FIELD_BY_STORED_KEY.items() if k in stored})

    def to_stored(self) -> dict[str, Any]:
        """Return the plain form that `Description.columns` holds, without default values."""
        defaults = vars(ColumnSchema("", -1, ""))  # type: ignore[arg-type]
        fields = FIELD_BY_STORED_KEY.items()
        return {key: vars(self)[name] for key, name in fields if vars(self)[name] != defaults[name]}

    @property
    def is_input(self) -> bool:
        return self.column_type not in ("drop", "target")

    @property
    def known_levels(self) -> list[str]:
        return list(self.level_effects or self.one_hot_levels)

    @property
    def max_fraction(self) -> float:
        """In a column of percentages, a larger number has evidently lost its percent sign."""
        return max(1, 1.5 * self.max_magnitude)

    def has_effects_of(self, other: Self) -> bool:
        pairs = (self.level_effects, other.level_effects), (self.word_effects, other.word_effects)
        return all([*a] == [*b] and np.allclose([*a.values()], [*b.values()]) for a, b in pairs)

    def get_column(self, table: RawTable) -> RawColumn:
        return RawColumn(table, self.name, self.position)


class CategoricalColumn(NamedTuple):
    levels: list[str]  # the empty string stands for a missing value
    codes: NDArray[np.int32]  # each row's index into `levels`

    def count_rows(self) -> NDArray[np.int64]:
        return np.bincount(self.codes, minlength=len(self.levels))

    def remove_unused_levels(self) -> "CategoricalColumn":
        is_used = self.count_rows() > 0
        new_codes = np.cumsum(is_used, dtype=np.int32) - 1
        return CategoricalColumn([*itertools.compress(self.levels, is_used)], new_codes[self.codes])

    def merge_spellings(self) -> Self:
        """Give the rows of levels such as "York." the code of the most frequent spelling."""
        code_by_key: dict[str, int] = {}
        codes = np.empty(len(self.levels), np.int32)
        for code in np.argsort(-self.count_rows(), kind="stable").tolist():
            codes[code] = code_by_key.setdefault(normalize_spelling(self.levels[code]), code)
        return self._replace(codes=codes[self.codes])


# The floats are numbers, seconds or days since 1970, with NaN for a missing value.
DecodedColumn = FloatArray | CategoricalColumn
DecodedTable = Mapping[str, DecodedColumn]  # by column name


def take_rows(column: DecodedColumn, row_indices: Indices | slice) -> DecodedColumn:
    if isinstance(column, CategoricalColumn):
        return CategoricalColumn(column.levels, column.codes[row_indices])
    return column[row_indices]


def concatenate_columns(first: DecodedColumn, second: DecodedColumn) -> DecodedColumn:
    if isinstance(first, CategoricalColumn) and isinstance(second, CategoricalColumn):
        codes = np.concatenate([first.codes, len(first.levels) + second.codes])
        return CategoricalColumn(first.levels + second.levels, codes)
    return np.concatenate([first, second])


def match_columns(
    schemas: Sequence[ColumnSchema], source: TableSource, include_targets: bool
) -> list[ColumnSchema]:
    """Return the input schemas, and optionally the targets', with their positions in `source`."""
    names = get_column_names(source)
    non_targets = [schema for schema in schemas if schema.column_type != "target"]
    required = [s for s in schemas if s.is_input or (include_targets and s.column_type == "target")]
    positions: Mapping[str, int | None]
    if source.header is None or all(s.name == f"column {s.position}" for s in non_targets):
        # Without names, only a file that is laid out like the training file can have targets.
        has_targets = len(names) == len(schemas) and (source.header or not source.is_typed)
        if has_targets and source.header:
            has_targets = all(names[s.position] == s.name for s in schemas if s not in non_targets)
        expected = schemas if include_targets or has_targets else non_targets
        if len(names) != len(expected):
            raise UsageError(
                f"{source.label} has {len(names)} columns and no names to match, but the model "
                f"expects {len(expected)}."
            )
        positions = {schema.name: position for position, schema in enumerate(expected)}
    else:
        positions = {schema.name: find_column(schema.name, names) for schema in required}

    matched = []
    for schema in required:
        position = positions[schema.name]
        if position is None:
            absent = ", ".join(repr(name) for name in positions if positions[name] is None)
            raise UsageError(f"{source.label} has no column {absent}; add or rename it.")
        is_moved = position != schema.position  # a needless copy would slow one-row predictions
        matched.append(dataclasses.replace(schema, position=position) if is_moved else schema)
    return matched


def decode_column(schema: ColumnSchema, table: RawTable) -> DecodedColumn:
    if schema.column_type == "category":
        column = schema.get_column(table)
        return decode_categories(column.label, column.array)
    return decode_floats(schema, table)


def decode_floats(schema: ColumnSchema, table: RawTable) -> FloatArray:
    """Decode dates as days since 1970, durations as seconds, and any other column as numbers."""
    column = schema.get_column(table)
    if schema.column_type == "date" and column.is_date:
        return times.convert_to_days(column.to_timestamps(), schema.date_resolution)
    if schema.column_type == "date":
        date_format = schema.date_order, schema.date_separators, schema.first_year
        timestamps = times.resolve_dates(text := column.to_text(), *date_format)
        return times.convert_to_days(timestamps, schema.date_resolution)[text.codes]
    if column.is_numeric or column.is_duration:
        values = column.to_floats()
    elif schema.column_type == "duration":
        text = column.to_text()
        seconds = times.parse_durations(text)
        is_invalid = np.isnan(seconds) & ~text.is_in(parsing.NUMERIC_MISSING_TOKENS)
        text.raise_if_any(is_invalid, "which is not a time; write it as 23:59:59", "columns")
        return seconds[text.codes]
    else:
        values = _decode_formatted_numbers(schema, column)
    if (is_infinite := np.isinf(values)).any():
        raise UsageError(
            f"Row {is_infinite.argmax() + 1} of {column.label} is infinite; correct it or leave "
            "it empty."
        )
    if schema.unit == "%" and column.is_numeric:
        _check_fractions(schema, column.to_text(), values)
    return values


def _decode_formatted_numbers(schema: ColumnSchema, column: RawColumn) -> FloatArray:
    text = column.to_text()
    cells = pc.replace_substring_regex(text.values, "(?i)^true$", "1")
    text = text._replace(values=pc.replace_substring_regex(cells, "(?i)^false$", "0"))
    parsed = parsing.parse_numbers(text)
    values = parsing.resolve_numbers(text, parsed, column.table.decimal_evidence)
    if schema.unit is None:
        return values[text.codes]

    allowed_units = ["", schema.unit]
    if not schema.unit:
        # A workbook's cells have no currency or percent signs, but its CSV export has.
        currencies = (unit for unit in parsed.units if unit and unit in parsing.CURRENCY_SYMBOLS)
        allowed_units.append(next(currencies, ""))
        if schema.max_magnitude <= MAX_PERCENTAGE_FRACTION:
            allowed_units.append("%")
    has_other_unit = parsed.is_number & ~np.isin(parsed.units, np.array(allowed_units, object))
    expected = f"are in {schema.unit}" if schema.unit else "have no unit"
    text.raise_if_any(has_other_unit, f"but the column's other values {expected}; use one unit")
    if schema.unit == "%":
        _check_fractions(schema, text, np.where(parsed.units == "", values, 0)[text.codes])
    return np.where(parsed.units == "%", values / 100, values)[text.codes]


def _check_fractions(schema: ColumnSchema, text: TextColumn, unitless_values: FloatArray) -> None:
    is_too_large = np.bincount(text.codes, np.abs(unitless_values) > schema.max_fraction) > 0
    text.raise_if_any(is_too_large, "but the column is in %; write 29% or 0.29, not 29")


def decode_categories(
    label: str, array: pa.Array, missing_tokens: Sequence[str] = MISSING_TOKENS
) -> CategoricalColumn:
    """Decode `array` as levels in Unicode normal form, merging `missing_tokens` into ""."""
    if len(array) == 1 and array.type == pa.string():  # the fast path for one-row predictions
        cells = [(array[0].as_py() or "").strip()]
        codes = np.zeros(1, np.int32)
    else:
        text = TextColumn.from_arrow(label, array)
        cells, codes = text.values.to_pylist(), text.codes
    for index, cell in enumerate(cells):
        if cell.startswith("#") and re.match(SPREADSHEET_ERROR, cell):
            problem = "which is a spreadsheet error; correct it or leave it empty"
            is_error = np.arange(len(cells)) == index
            TextColumn(label, pa.array(cells), codes).raise_if_any(is_error, problem)
    cells = ["" if c.lower() in missing_tokens else unicodedata.normalize("NFC", c) for c in cells]
    code_by_level = {level: code for code, level in enumerate(dict.fromkeys(cells))}
    if len(code_by_level) < len(cells):
        codes = np.array([code_by_level[cell] for cell in cells], np.int32)[codes]
    return CategoricalColumn(list(code_by_level), codes)
