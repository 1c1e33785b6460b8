"""Locate the data in a text file or workbook: below title and header, above totals and notes."""

import collections
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from adactflow.data.tabular.parsing import (
    MISSING_TOKENS,
    NUMERIC_MISSING_TOKENS,
    parse_plain_numbers,
)
from adactflow.errors import UsageError

NUMBER_LIKE = re.compile(r"[^\w]*\d[\d\W]*([eE][-+]?\d+)?( ?[^\d\s]{1,3})?")
MIN_HEADER_YEAR = 1900

TOTAL_LABEL = re.compile(
    r"(grand |overall )?(totals?|sum|average|mean|median|summe|gesamt\w*|totale|totaal|somme)\W*",
    re.IGNORECASE,
)
SUBTOTAL_LABEL = r"^(sub-?totals?\b.*|.+ total)$"
FOOTNOTE = re.compile(
    r"[*\N{DAGGER}`]+\s*\D.*|```|(source|note)s?\b.*|(\S+\s+){2,}\S+", re.IGNORECASE
)
MAX_FOOTER_ROWS = 12
# With fewer rows above it, a row can equal their sum by chance.
MIN_SUMMED_ROWS = 10

TextRow = Sequence[str]


class TableLayout(NamedTuple):
    header: list[str] | None
    first_data_index: int
    column_count: int
    notes: tuple[str, ...] = ()  # report skipped rows to the user


def normalize_name(name: str) -> str:
    """Return a key that compares column names regardless of case and spacing."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def detect_layout(
    label: str, rows: Sequence[TextRow], expected_names: Collection[str]
) -> TableLayout:
    """Detect the layout from a table's first `rows`. A row with an expected name is the header."""
    if any(map(_count_filled_cells, rows)):
        layout = _detect_header(rows, expected_names)
        if layout.first_data_index < len(rows):
            return layout
    raise UsageError(f"{label} has no rows of data.")


def _detect_header(rows: Sequence[TextRow], expected_names: Collection[str]) -> TableLayout:
    filled_counts = list(map(_count_filled_cells, rows))
    nonempty_indices = [index for index, count in enumerate(filled_counts) if count]
    # The lower half of the rows is assumed to be data, and shows the number and types of columns.
    lower_rows = [rows[index] for index in nonempty_indices[len(nonempty_indices) // 2 :]]
    width = collections.Counter(map(len, lower_rows)).most_common(1)[0][0]
    data_rows = [row for row in lower_rows if len(row) == width]
    numeric_positions = [p for p in range(width) if _is_mostly_numeric([r[p] for r in data_rows])]

    def is_wide(index: int) -> bool:
        return len(rows[index]) >= width - 1 and filled_counts[index] >= min(width, 2)

    def is_data(index: int) -> bool:
        row = rows[index]
        return len(row) == width and _is_mostly_numeric([row[p] for p in numeric_positions])

    def score_header(index: int) -> tuple[int, int, int]:
        # Of two equally full rows, the title is the one above an empty row.
        empty_rows_above = index - nonempty_indices.index(index)
        return filled_counts[index], empty_rows_above, -index

    wide_indices = list(filter(is_wide, nonempty_indices)) or nonempty_indices
    data_index = next(filter(is_data, wide_indices), len(rows))
    keys = {normalize_name(name) for name in expected_names if not NUMBER_LIKE.fullmatch(name)}
    named_indices = [
        i for i in wide_indices if i <= data_index and keys & set(map(normalize_name, rows[i]))
    ]
    # Without numeric columns, nothing shows where the data starts, so no row may be skipped.
    indices_above = [i for i in wide_indices if i < data_index]
    candidates = named_indices or (indices_above if numeric_positions else wide_indices[:1])
    if candidates:
        header_index = max(candidates, key=score_header)
    elif _is_sequential_header(rows[data_index]):
        header_index = data_index
    else:
        return TableLayout(None, data_index, width)
    header_row = rows[header_index]
    if not named_indices and _is_like_data(header_row, rows[header_index + 1 :], numeric_positions):
        return TableLayout(None, header_index, width)

    # Some programs end each data row with a delimiter, and R omits the heading of its row names.
    header = [name.strip() for name in header_row[:width]]
    padding = [""] * (width - len(header))
    has_trailing_delimiter = not any(row[-1].strip() for row in data_rows)
    header = header + padding if has_trailing_delimiter else padding + header
    body_indices = [index for index in nonempty_indices if index > header_index]
    body = [rows[index] for index in body_indices]
    if len(body) > 2 and _is_unit_row(body[0], body[1:], numeric_positions):
        note = f"Skipped below the header: {', '.join(filter(None, body[0]))[:60]!r}."
        return TableLayout(header, body_indices[1], width, (note,))
    return TableLayout(header, body_indices[0] if body else len(rows), width)


def _count_filled_cells(row: TextRow) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_mostly_numeric(cells: TextRow) -> bool:
    present = [cell.strip() for cell in cells if cell.strip().lower() not in MISSING_TOKENS]
    return 2 * sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in present) > len(present)


def _is_in_column(cell: str, rows: Sequence[TextRow], position: int) -> bool:
    return any(position < len(row) and row[position] == cell for row in rows)


def _is_sequential_header(row: TextRow) -> bool:
    """Return whether `row` has consecutive years, or 0, 1, 2 as pandas writes by default."""
    cells = [cell.strip() for cell in row if cell.strip()]
    numeric_cells = [cell for cell in cells if NUMBER_LIKE.fullmatch(cell)]
    if len(numeric_cells) < 3 or not all(cell.isdecimal() for cell in numeric_cells):
        return False
    values = list(map(int, numeric_cells))
    if any(b - a != 1 for a, b in itertools.pairwise(values)):
        return False
    return values[0] >= MIN_HEADER_YEAR or (values[0] == 0 and numeric_cells == cells)


def _is_like_data(row: TextRow, body: Sequence[TextRow], numeric_positions: list[int]) -> bool:
    """Return whether `row`, which has no numbers, is data like the `body` below it."""
    if numeric_positions and len(row) > numeric_positions[-1]:
        return all(row[p].strip().lower() in MISSING_TOKENS for p in numeric_positions)
    return 2 * sum(_is_in_column(cell, body, p) for p, cell in enumerate(row)) > len(row)


def _is_unit_row(row: TextRow, body: Sequence[TextRow], numeric_positions: list[int]) -> bool:
    """Return whether `row` has words in the numeric columns, and no value of the other columns."""
    cells = {position: cell.strip() for position, cell in enumerate(row) if cell.strip()}
    numeric_cells = [cell for p, cell in cells.items() if p in numeric_positions]
    text_cells = {p: cell for p, cell in cells.items() if p not in numeric_positions}
    words = [c for c in numeric_cells if c.lower() not in NUMERIC_MISSING_TOKENS and c[0] != "#"]
    if _is_mostly_numeric(numeric_cells) or any(re.fullmatch(r"[-.,\d]*\d", w) for w in words):
        return False
    if any(_is_in_column(row[position], body, position) for position in text_cells):
        return False
    min_word_count = 2 if set(text_cells.values()) - set(NUMERIC_MISSING_TOKENS) else 1
    return len(words) >= min_word_count


def detect_footer(
    label: str, columns: Sequence[pa.Array], known_levels: Container[str]
) -> tuple[int, list[str]]:
    """Return the number of rows above any totals and footnotes, and a note on the skipped rows.

    `known_levels` are the levels and classes of a trained model, which never label a footer row.
    """
    row_count = len(columns[0])
    skipped: list[str] = []
    for index in range(row_count - 1, max(row_count - MAX_FOOTER_ROWS, 1) - 1, -1):
        cells = {p: c[index].as_py() for p, c in enumerate(columns) if c[index].is_valid}
        # Text that also occurs in an earlier row is an ordinary value of its column.
        new_texts = [
            cell.strip()
            for position, cell in cells.items()
            if isinstance(cell, str) and pc.index(columns[position], cell).as_py() == index
        ]
        new_texts = [text for text in new_texts if text not in known_levels]
        is_single_text = len(cells) == len(new_texts) == 1 and len(columns) > 1
        is_footnote = is_single_text and FOOTNOTE.fullmatch(new_texts[0])
        is_spacer = bool(skipped) and not cells
        # One matching sum can be chance, unless the row also has new text or an empty cell.
        min_sum_count = 1 if new_texts or len(cells) < len(columns) or len(columns) == 1 else 2
        has_total_label = any(map(TOTAL_LABEL.fullmatch, new_texts))
        if has_total_label or _is_sum_row(columns, cells, index, min_sum_count):
            _check_no_subtotals(label, [column[:index] for column in columns])
        elif not (is_footnote or is_spacer):
            break
        if cells:
            skipped.insert(0, repr(", ".join(map(str, cells.values()))[:40]))
        row_count = index
    return row_count, [f"Skipped below the table: {'; '.join(skipped)}."] if skipped else []


def _is_sum_row(
    columns: Sequence[pa.Array], cells: dict[int, Any], row_index: int, min_sum_count: int
) -> bool:
    """Return whether most numeric `cells` are the sums of the positive numbers above them."""
    if row_index < MIN_SUMMED_ROWS:
        return False
    matches = []
    for position in cells:
        values = columns[position][: row_index + 1]
        # Parsing the last cell first avoids parsing all of a text column.
        if values.type == pa.string() and parse_plain_numbers(values[-1:], ".") is not None:
            values = parse_plain_numbers(values, ".")
        if values is None:
            continue
        if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
            last = values[-1].as_py() or 0
            is_sum = math.isclose(pc.sum(values[:-1]).as_py() or 0, last, rel_tol=1e-4)
            matches.append(is_sum and last > 2 * abs(pc.max(values[:-1]).as_py() or 0))
    return sum(matches) >= max(len(matches) / 2, min_sum_count)


def _check_no_subtotals(label: str, columns: Sequence[pa.Array]) -> None:
    for column in columns:
        if column.type == pa.string():
            is_subtotal = pc.match_substring_regex(column, SUBTOTAL_LABEL, ignore_case=True)
            if (index := pc.index(is_subtotal, True).as_py()) >= 0:
                cell = column[index].as_py()
                raise UsageError(f"Row {index + 1} of {label} is {cell!r}; delete subtotals.")
