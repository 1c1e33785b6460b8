"""Open a file or an in-memory table as a header and batches of Arrow arrays."""

import codecs
import contextlib
import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import clevercsv
import numpy as np
import pyarrow as pa
import python_calamine
from pyarrow import csv as arrow_csv

from adactflow.data.compression import DECOMPRESSION_ERRORS, open_decompressed
from adactflow.data.splitting import SPLIT_BY_NAME
from adactflow.data.tabular.errors import TableError
from adactflow.data.tabular.layout import detect_layout
from adactflow.errors import UsageError, make_unknown_choice_error

WORKBOOK_EXTENSIONS = (".xls", ".xlsx", ".xlsm", ".xlsb", ".ods")
DELIMITERS = ",;\t| "
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
HEAD_BYTES, HEAD_ROWS = 2**21, 200  # the start of a file, from which its format is detected
DIALECT_SAMPLE_CHARACTERS = 2**14
CSV_BLOCK_BYTES = 2**21
PARQUET_BATCH_ROWS = 2**15
# A sheet is the default if it is this many times larger than all other sheets together.
MIN_DEFAULT_SHEET_RATIO = 10
PARSER_ERRORS = (csv.Error, pa.ArrowException, python_calamine.CalamineError)


class TableSource(NamedTuple):
    """An opened table of any format."""

    label: str  # names the table in error messages
    header: list[str] | None
    column_count: int
    estimated_row_count: int  # exact, except for a text file
    read_batches: Callable[[], Iterator[list[pa.Array]]]
    is_typed: bool = True  # a typed table has no title, no totals and no numbers stored as text
    delimiter: str | None = None  # of a text file
    notes: tuple[str, ...] = ()  # report skipped rows to the user


def open_table(
    data: Any, expected_names: Collection[str] = (), sheet: str | None = None
) -> TableSource:
    """Open a `Path` by its extension, or an in-memory table.

    `expected_names` identify a file's header row, and the pandas index levels to keep as columns.
    """
    if not isinstance(data, Path):
        return _open_object(data, expected_names)
    with _translate_read_errors(data):
        if data.suffix.lower() in (".parquet", ".pq") or data.is_dir():
            return _open_parquet(data, expected_names)
        if data.suffix.lower() in WORKBOOK_EXTENSIONS:
            return _open_workbook(data, expected_names, sheet)
        return _open_text_file(data, expected_names)


def find_split_files(data: Any) -> dict[str, Any]:
    """Return the table of each split: a directory's train.*, val.* and test.*, or a val.* too."""
    if not isinstance(data, Path) or not data.exists():
        return {"train": data}
    pattern = "*.*" if data.is_dir() else f"val*{''.join(data.suffixes)}"
    paths = data.glob(pattern) if data.is_dir() else [data, *data.parent.glob(pattern)]
    path_by_split: dict[str, Path] = {}
    for path in sorted(paths):
        split = SPLIT_BY_NAME.get(path.name.partition(".")[0].lower())
        if split and path_by_split.setdefault(split, path) != path:
            raise UsageError(f"Both {path_by_split[split]} and {path} exist; keep one.")
    return path_by_split if "train" in path_by_split else {"train": data}


@contextlib.contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not text in one encoding. Save it as CSV in UTF-8, or rename it if it is "
            "an .xlsx or .parquet file."
        ) from error
    except (OSError, *DECOMPRESSION_ERRORS, *PARSER_ERRORS) as error:
        reason = getattr(error, "strerror", None) or str(error)[:200]
        raise UsageError(
            f"Cannot read {path} ({reason}); check the path, or save the file again."
        ) from error


def _open_object(data: Any, expected_names: Collection[str]) -> TableSource:
    """Open a data frame, a mapping of columns, one record, a list of records or an array."""
    if is_record_list(data):
        keys = dict.fromkeys(key for record in data for key in record)
        data = {key: [record.get(key) for record in data] for key in keys}
    elif hasattr(data, "iloc") and data.ndim == 1:  # one row of a pandas frame
        data = data.to_dict()

    header = None
    columns: list[Any] = []
    if isinstance(data, Mapping):
        header = list(map(str, data))
        is_record = not any(map(_is_column, data.values()))
        columns = [[value] if is_record else value for value in data.values()]
    elif hasattr(data, "iloc"):  # by column, as Arrow rejects a frame if one column mixes types
        levels = [n for n in data.index.names if n in expected_names and n not in data.columns]
        if levels:
            data = data.reset_index(levels)
        header = list(map(str, data.columns))
        columns = [column for _, column in data.items()]
    elif hasattr(data, "__arrow_c_stream__"):
        try:
            table = pa.table(data)
        except pa.ArrowInvalid as error:
            raise UsageError(f"Arrow cannot read a column's type ({error}); cast it.") from error
        header = _list_data_columns(table.schema, expected_names)
        columns = table.select(header).columns
    elif isinstance(data, list | tuple | range) or hasattr(data, "__array__"):
        matrix = np.atleast_2d(data if hasattr(data, "__array__") else np.array(data, object))
        columns = list(matrix.T) if matrix.ndim == 2 else []
    arrays = list(map(convert_to_arrow, columns))
    if len(set(map(len, arrays))) != 1:
        raise UsageError(
            f"Cannot read the data, a {type(data).__name__}, as columns of one length; pass a "
            "data frame, a mapping of columns, records or a 2-D array."
        )
    return _wrap_arrays("the data", header, arrays)


def _wrap_arrays(label: str, header: list[str] | None, arrays: list[pa.Array]) -> TableSource:
    return TableSource(label, header, len(arrays), len(arrays[0]), lambda: iter([arrays]))


def is_record_list(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and isinstance(data[0], Mapping)


def _is_column(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | bytes)


def _list_data_columns(schema: pa.Schema, expected_names: Collection[str]) -> list[str]:
    """Return the column names, without pandas index levels that are not in `expected_names`."""
    index_names = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in schema.names if name in expected_names or name not in index_names]


def convert_to_arrow(column: Any) -> pa.Array:
    """Convert one column to an Arrow array. A column of mixed types becomes text."""
    if not _is_column(column):
        raise UsageError(f"The data mixes columns with scalars, such as {column!r}; pass either.")
    if hasattr(column, "__arrow_c_stream__") and not hasattr(column, "iloc"):
        column = pa.chunked_array(column)
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        dtype = getattr(column, "dtype", None)
        if hasattr(getattr(dtype, "categories", None), "left"):  # the intervals of `pandas.cut`
            column = column.map(str, na_action="ignore")
        if hasattr(dtype, "fill_value"):  # sparse
            column = np.asarray(column)
        elif isinstance(dtype, np.dtype) and dtype.kind in "iuf":
            is_supported = dtype.isnative and dtype.itemsize <= 8
            column = column if is_supported else column.astype(np.float64)
        try:
            array = pa.array(column, from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError):
            array = None
        # Arrow would give Python's dates the time zone and the resolution of the first one.
        has_objects = dtype is None or dtype == np.object_
        if array is None or (has_objects and str(array.type).startswith(("date", "timestamp"))):
            array = pa.array(list(map(_format_cell, column)), pa.string())
        column = array
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _format_cell(cell: Any) -> str | None:
    if isinstance(cell, Mapping | list | set):
        # scikit-learn's estimator checks require this type of error and this wording.
        raise TypeError(
            f"Each cell of the argument must be a string, a number or a date, not {cell!r}."
        )
    if isinstance(cell, complex | np.complexfloating):
        raise UsageError(f"The data has complex numbers, such as {cell}; pass their parts.")
    if isinstance(cell, float | np.floating):
        # A fourth decimal shows the parser that the point is not a thousands separator.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", str(cell)).removesuffix(".0")
    return None if cell is None else str(cell)


def _open_parquet(path: Path, expected_names: Collection[str]) -> TableSource:
    from pyarrow import dataset  # slow to import

    files = dataset.dataset(path.resolve(strict=True), format="parquet", partitioning="hive")
    if len({tuple(sorted(file.physical_schema.names)) for file in files.get_fragments()}) != 1:
        raise UsageError(f"{path} must contain only Parquet files with the same columns.")
    names = _list_data_columns(files.schema, expected_names)
    # Only the pandas metadata records that a numeric column is categorical.
    fields = (files.schema.pandas_metadata or {}).get("columns", ())
    categorical = {field["field_name"] for field in fields if field["pandas_type"] == "categorical"}

    def read_batches() -> Iterator[list[pa.Array]]:
        # Reading one file at a time keeps the row order and bounds the memory.
        with _translate_read_errors(path):
            for file in files.get_fragments():
                for batch in file.to_batches(
                    files.schema, columns=names, batch_size=PARQUET_BATCH_ROWS, batch_readahead=1
                ):
                    yield [
                        batch[name].dictionary_encode() if name in categorical else batch[name]
                        for name in names
                    ]

    return TableSource(str(path), names, len(names), files.count_rows(), read_batches)


def _open_workbook(path: Path, expected_names: Collection[str], sheet: str | None) -> TableSource:
    with path.open("rb") as file:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    sheets = {n: book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names}
    if sheet is None:
        sizes = {name: content.height * content.width for name, content in sheets.items()}
        sheet = max(sizes, key=sizes.__getitem__)
        if sizes[sheet] < MIN_DEFAULT_SHEET_RATIO * (sum(sizes.values()) - sizes[sheet]):
            raise TableError(f"{path} has several sheets ({', '.join(sheets)}).", "sheet")
    if sheet not in sheets:
        raise make_unknown_choice_error("sheet", sheet, sheets)
    rows = sheets[sheet].to_python(preserve_errors=True, empty_as_none=True)
    head_rows = [[_format_cell(cell) or "" for cell in row] for row in rows[:HEAD_ROWS]]
    layout = detect_layout(str(path), head_rows, expected_names)
    body = rows[layout.first_data_index :]
    arrays = [convert_to_arrow([row[p] for row in body]) for p in range(layout.column_count)]
    source = _wrap_arrays(str(path), layout.header, arrays)
    return source._replace(is_typed=False, notes=layout.notes)


def _open_text_file(path: Path, expected_names: Collection[str]) -> TableSource:
    lines, encoding = _read_head_lines(path)
    delimiter, quote = _detect_dialect(lines)
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=quote, skipinitialspace=delimiter != " "
    )
    head_rows = []
    line_offsets = [0]  # of each row; a quoted cell can span lines
    for row in reader:
        head_rows.append(row)
        line_offsets.append(reader.line_num)
    layout = detect_layout(str(path), head_rows, expected_names)
    body = head_rows[layout.first_data_index :]
    is_double_spaced = layout.column_count > 1 and len(body) > 3 and not any(body[1::2])
    arrow_names = list(map(str, range(layout.column_count)))
    invalid_rows = []

    def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
        is_comment = row.text.startswith(("# ", "```")) and (
            row.actual_columns == 1 or delimiter == " "
        )
        if is_comment or not row.text.strip(DELIMITERS):
            return "skip"
        invalid_rows.append(row)
        return "error"

    read_options = arrow_csv.ReadOptions(
        use_threads=False,  # Arrow's read-ahead would hold much of the file in memory
        block_size=CSV_BLOCK_BYTES,
        skip_rows=line_offsets[layout.first_data_index],
        column_names=arrow_names,
        encoding=encoding,
    )
    parse_options = arrow_csv.ParseOptions(
        delimiter=delimiter,
        quote_char=quote,
        newlines_in_values=True,
        ignore_empty_lines=is_double_spaced,
        invalid_row_handler=handle_invalid_row,
    )
    convert_options = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(arrow_names, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
    )

    def read_batches() -> Iterator[list[pa.Array]]:
        with _translate_read_errors(path), open_decompressed(path) as stream:
            try:
                batches = arrow_csv.open_csv(stream, read_options, parse_options, convert_options)
                yield from _prefetch_batches(iter(batches))
            except pa.ArrowInvalid as error:
                if invalid_rows:
                    row = invalid_rows[0]
                    raise UsageError(
                        f"A row of {path} has {row.actual_columns} cells, not "
                        f"{layout.column_count}: {row.text[:60]!r}; correct or delete it."
                    ) from error
                if "UTF8" in str(error):
                    raise UnicodeError from error
                raise

    row_count = path.stat().st_size * len(lines) // len("".join(lines).encode(encoding))
    source = TableSource(str(path), layout.header, layout.column_count, row_count, read_batches)
    return source._replace(is_typed=False, delimiter=delimiter, notes=layout.notes)


def _read_head_lines(path: Path) -> tuple[list[str], str]:
    """Return the first complete lines of a text file, and its encoding."""
    with open_decompressed(path) as stream:
        head = stream.read(HEAD_BYTES)
    encoding = chardet.detect(head, include_encodings=ENCODINGS, max_bytes=HEAD_BYTES)["encoding"]
    if encoding is None or encoding in ("ascii", "UTF-8-SIG"):
        encoding = "utf-8"
    text = codecs.getincrementaldecoder(encoding)().decode(head).removeprefix("\ufeff")
    if "\0" in text:  # a binary file
        raise UnicodeError
    lines = io.StringIO(text, newline="").readlines()
    if len(head) == HEAD_BYTES:
        lines = lines[:-1]  # the last line can be truncated
    return lines[:HEAD_ROWS], encoding


def _detect_dialect(lines: list[str]) -> tuple[str, str]:
    """Return the delimiter and the quote character of the last `lines`, which have no title."""
    lines = [line.rstrip("\r\n") for line in lines if line.strip()]
    line_count = max(8, len(lines) * DIALECT_SAMPLE_CHARACTERS // (sum(map(len, lines)) + 1))
    sample = "\n".join(lines[-line_count:])
    dialect = clevercsv.Detector().detect(sample, delimiters=list(DELIMITERS))
    if dialect is None:
        return ",", '"'
    return dialect.delimiter or ",", "'" if dialect.quotechar == "'" else '"'


def _prefetch_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[list[pa.Array]]:
    """Yield each batch's columns while a thread parses the next batch."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, batches, None)
        while (batch := future.result()) is not None:
            future = executor.submit(next, batches, None)
            yield batch.columns
