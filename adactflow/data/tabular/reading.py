"""Read a `TableSource` into memory, and select columns by name or position."""

import collections
import re
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adactflow.data.tabular.layout import detect_footer, normalize_name
from adactflow.data.tabular.parsing import (
    DecimalEvidence,
    FloatArray,
    TextColumn,
    parse_plain_numbers,
)
from adactflow.data.tabular.sources import TableSource
from adactflow.errors import UsageError, make_unknown_choice_error
from adactflow.progress import ProgressLine

MAX_COLUMNS = 10_000
MAX_CELLS = 250_000_000
NUMERIC_TYPE_PREDICATES = (
    pa.types.is_floating,
    pa.types.is_integer,
    pa.types.is_null,
    pa.types.is_decimal,
)

ColumnSelector = str | int | list[str | int]


class RawTable(NamedTuple):
    """A table in memory. Unformatted numbers are already floats; other text is unchanged."""

    label: str
    arrays: dict[int, pa.Array]  # by column position
    row_count: int
    is_typed: bool
    decimal_evidence: DecimalEvidence
    notes: list[str]


class RawColumn(NamedTuple):
    """A reference to one column of a `RawTable`."""

    table: RawTable
    name: str
    position: int

    @property
    def array(self) -> pa.Array:
        return self.table.arrays[self.position]

    @property
    def label(self) -> str:
        return f"{self.name!r} in {self.table.label}"

    @property
    def is_numeric(self) -> bool:
        arrow_type = self.array.type
        return any(predicate(arrow_type) for predicate in NUMERIC_TYPE_PREDICATES)

    @property
    def is_date(self) -> bool:
        arrow_type = self.array.type
        is_period = getattr(arrow_type, "extension_name", None) == "pandas.period"
        return is_period or pa.types.is_timestamp(arrow_type) or pa.types.is_date(arrow_type)

    @property
    def is_duration(self) -> bool:
        """Whether the column has durations or times of day."""
        return pa.types.is_duration(self.array.type) or pa.types.is_time(self.array.type)

    def to_text(self) -> TextColumn:
        return TextColumn.from_arrow(self.label, self.array)

    def to_timestamps(self) -> NDArray[np.datetime64]:
        """Convert a column that `is_date` to local times."""
        array = self.array
        if isinstance(array.type, pa.ExtensionType):
            return array.to_pandas().dt.to_timestamp().to_numpy()
        has_time_zone = getattr(array.type, "tz", None)
        return (pc.local_timestamp(array) if has_time_zone else array).to_numpy(False)

    def to_floats(self) -> FloatArray:
        """Convert a column that `is_numeric` to float64, or one that `is_duration` to seconds."""
        array = self.array
        if pa.types.is_time(array.type):
            array = array.cast("time64[ns]").cast("int64").cast("duration[ns]")
        if pa.types.is_duration(array.type):
            return array.to_numpy(False) / np.timedelta64(1, "s")
        return array.cast(pa.float64(), safe=False).to_numpy(False)


def read_table(
    source: TableSource,
    positions: Collection[int],
    text_positions: Collection[int] = (),
    decimal: str | None = None,
    trained_decimal: str | None = None,
    known_levels: Container[str] = (),
) -> RawTable:
    """Read the columns at `positions`, without any footer.

    Args:
        source: The opened table.
        positions: The columns to read.
        text_positions: The columns that stay text even if they contain only numbers.
        decimal: The decimal separator, if the user declared one.
        trained_decimal: The decimal separator of a model's training data.
        known_levels: The levels and classes of that model, which never label a footer row.
    """
    _check_cell_count(source, source.estimated_row_count)
    evidence = DecimalEvidence(decimal, trained_decimal, source.delimiter)
    chunks: dict[int, list[pa.Array]] = {position: [] for position in positions}
    # Numbers are parsed batch by batch, so that their text is never all in memory.
    numeric_positions = set() if source.is_typed else set(positions) - set(text_positions)
    reread_positions = []  # of columns that turned out to be text after the first batch
    rows_read = 0
    row_count = 0  # excludes trailing empty rows
    with ProgressLine() as progress:
        for batch in source.read_batches():
            progress.update("Reading", min(rows_read / max(source.estimated_row_count, 1), 0.99))
            if rows_read == 0 and source.delimiter:
                evidence = evidence.observe_cells(batch[p] for p in numeric_positions)
            for position, column_chunks in chunks.items():
                chunk = batch[position]
                if position in numeric_positions and chunk.type == pa.string():
                    chunk = parse_plain_numbers(chunk, evidence.separator)
                if chunk is None:
                    chunk = batch[position]
                    column_chunks.clear()
                    numeric_positions.remove(position)
                    if rows_read:
                        reread_positions.append(position)
                column_chunks.append(chunk)
            trimmed_length = len(batch[0]) if source.is_typed else _get_trimmed_length(batch)
            if trimmed_length:
                row_count = rows_read + trimmed_length
            rows_read += len(batch[0])
            _check_cell_count(source, rows_read)
    if row_count == 0:
        raise UsageError(f"{source.label} has no rows of data.")
    if reread_positions:
        chunks |= {position: [] for position in reread_positions}
        for batch in source.read_batches():
            for position in reread_positions:
                chunks[position].append(batch[position])

    arrays = {p: _concatenate_chunks(chunks.pop(p), row_count) for p in sorted(chunks)}
    footer_notes: list[str] = []
    if arrays and not source.is_typed:
        row_count, footer_notes = detect_footer(source.label, list(arrays.values()), known_levels)
        arrays = {position: array[:row_count] for position, array in arrays.items()}
    if source.delimiter:
        evidence = evidence.observe_cells(
            a for p, a in arrays.items() if a.type == pa.string() and p not in text_positions
        )
    notes = [*source.notes, *footer_notes]
    return RawTable(source.label, arrays, row_count, source.is_typed, evidence, notes)


def _concatenate_chunks(chunks: list[pa.Array], row_count: int) -> pa.Array:
    array = chunks[0] if len(chunks) == 1 else pa.chunked_array(chunks)
    # Floats stay chunked, because decoding copies them anyway.
    if len(chunks) > 1 and not pa.types.is_floating(array.type):
        array = array.combine_chunks()
    return array if len(array) == row_count else array[:row_count]


def _get_trimmed_length(batch: list[pa.Array]) -> int:
    """Return the number of rows in `batch` without its trailing empty rows."""
    if any(array.null_count == 0 for array in batch):
        return len(batch[0])
    is_filled = np.logical_or.reduce([pc.is_valid(array).to_numpy(False) for array in batch])
    return len(np.trim_zeros(is_filled, "b"))


def _check_cell_count(source: TableSource, row_count: int) -> None:
    if row_count * source.column_count > MAX_CELLS:
        raise UsageError(
            f"{source.label} has about {row_count:,} rows of {source.column_count:,} columns, and "
            f"the limit is {MAX_CELLS:,} cells; use a sample."
        )


def get_column_names(source: TableSource) -> list[str]:
    """Return a unique name for each column. One without a heading is named "column POSITION"."""
    if source.column_count > MAX_COLUMNS:
        raise UsageError(
            f"{source.label} has {source.column_count:,} columns; the limit is {MAX_COLUMNS:,}."
        )
    header = source.header or [""] * source.column_count
    names = [name.strip() or f"column {position}" for position, name in enumerate(header)]
    if len(set(names)) < len(names):
        name, count = collections.Counter(names).most_common(1)[0]
        raise UsageError(f"{source.label} has {count} columns named {name!r}; rename them.")
    return names


def find_column(name: str, names: Sequence[str]) -> int | None:
    """Return the position of `name`, ignoring case and spacing if there is no exact match."""
    if name in names:
        return names.index(name)
    matches = [p for p, other in enumerate(names) if normalize_name(other) == normalize_name(name)]
    return matches[0] if len(matches) == 1 else None


def list_candidate_names(*selectors: ColumnSelector | None) -> list[str]:
    """Return every column name that `selectors` can mean; a name can itself contain commas."""
    items = [item for s in selectors if s is not None for item in _list_selector_items(s)]
    return [name for item in items for name in (item, *item.split(","))]


def select_columns(selector: ColumnSelector, names: Sequence[str]) -> list[int]:
    """Return the positions that `selector` lists by name or position, also separated by commas."""
    positions = []
    for item in _list_selector_items(selector):
        if (position := find_column(item, names)) is not None:
            positions.append(position)
        elif "," in item:
            positions += select_columns(list(item.split(",")), names)
        elif re.fullmatch(r"\s*-?\d+\s*", item):
            if not -len(names) <= int(item) < len(names):
                raise UsageError(f"There is no column {item}; use 0 to {len(names) - 1}.")
            positions.append(int(item) % len(names))
        elif all(name == f"column {index}" for index, name in enumerate(names)):
            raise UsageError(f"The table has no header to find {item!r} in; use its position.")
        else:
            raise make_unknown_choice_error("column", item, names)
    return list(dict.fromkeys(positions))


def _list_selector_items(selector: ColumnSelector) -> list[str]:
    return list(map(str, selector)) if isinstance(selector, list) else [str(selector)]
