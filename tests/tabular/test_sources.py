import bz2
import csv
import gzip
import io
import lzma
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from adactflow import UsageError
from adactflow.data import Table
from adactflow.data.tabular import reading
from tests.commands import get_shared_data_path
from tests.tabular.helpers import INDICES, TARGETS, assert_same_splits, describe_table


def format_csv(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(rows)
    return text.getvalue()


def use_decimal_commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


def format_prices(rows, template, thousands_separator):
    """Insert thousands separators in the price column, and then apply `template`."""
    header, *body = (list(row) for row in rows)
    for row in body:
        row[3] = template.format(f"{float(row[3]):,.1f}".replace(",", thousands_separator))
    return [header, *body]


CSV_VARIANTS = {
    "semicolons": lambda rows: format_csv(rows, ";"),
    "tabs": lambda rows: format_csv(rows, "\t"),
    "spaces": lambda rows: format_csv(rows, " "),
    "quoted": lambda rows: format_csv(rows, quoting=csv.QUOTE_ALL),
    "padded": lambda rows: format_csv(rows).replace(",", ", "),
    "carriage returns": lambda rows: format_csv(rows, lineterminator="\r"),
    "decimal commas": lambda rows: format_csv(use_decimal_commas(rows), ";"),
    "quoted decimal commas": lambda rows: format_csv(use_decimal_commas(rows)),
    "currency": lambda rows: format_csv(format_prices(rows, "${}", ",")),
    "units": lambda rows: format_csv(format_prices(rows, "{} EUR", " ")),
    "markdown fence": lambda rows: f"```csv\n{format_csv(rows)}```\n",
    "byte order mark": lambda rows: "\ufeff" + format_csv(rows),
    "title": lambda rows: "Houses, sold in 2020\n\n" + format_csv(rows),
    "padded title": lambda rows: "Houses,,,,\nExported,2024-01-01,,,\n,,,,\n" + format_csv(rows),
    "empty rows": lambda rows: format_csv([*rows[:9], [], [""] * 5, [" "], *rows[9:], [""] * 5]),
    "trailing delimiter": lambda rows: format_csv([rows[0], *([*row, ""] for row in rows[1:])]),
    "uppercase header": lambda rows: format_csv([[name.upper() for name in rows[0]], *rows[1:]]),
    "pandas index": lambda rows: format_csv([i or "", *row] for i, row in enumerate(rows)),
    "R row names": lambda rows: format_csv([rows[0], *([i, *r] for i, r in enumerate(rows[1:]))]),
}


@pytest.fixture
def rows(table):
    return list(csv.reader(table.read_text().splitlines()))


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_same_splits(table, rows, variant):
    Path("variant.csv").write_bytes(CSV_VARIANTS[variant](rows).encode())
    assert_same_splits(Table("variant.csv", "price"), Table(table, "price"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8-sig"])
def test_text_encoding_is_detected(encoding):
    columns = {"größe": [f"{i} €" for i in INDICES], "ort": ["Köln", "Málaga"] * 30, "y": TARGETS}
    pd.DataFrame(columns).to_csv("table.txt", sep="\t", index=False, encoding=encoding)
    assert describe_table("table.txt").input_names == ["größe", "ort is Köln", "ort is Málaga"]


def test_every_file_format_gives_same_splits(table, rows):
    # The brackets check that a path is not treated as a glob pattern.
    for extension, module in (("gz", gzip), ("bz2", bz2), ("xz", lzma)):
        Path(f"[1].csv.{extension}").write_bytes(module.compress(table.read_bytes()))
    with zipfile.ZipFile("[1].zip", "w") as archive:
        archive.writestr("__MACOSX/._houses.csv", "metadata")
        archive.write(table, "data/houses.csv")
    frame = pd.read_csv(table)
    frame.to_parquet("[1].parquet")
    frame.set_index(frame.index % 9).to_parquet("unnamed_index.parquet")
    frame.set_index(pd.Index(frame.age, name="key")).to_parquet("named_index.parquet")
    Path("partitioned").mkdir()
    Path("partitioned/_SUCCESS").touch()
    frame[:110].to_parquet("partitioned/part-0.parquet")
    frame[110:].to_parquet("partitioned/part-1.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("data")
    for row in [["Houses"], [], rows[0], *frame.to_numpy().tolist()]:
        sheet.append(row)
    book.save("[1].xlsx")
    Path("no_header.data").write_text(format_csv(rows[1:]))
    Path("numbered_header.txt").write_text(format_csv([range(5), *rows[1:]]))

    expected = Table(table, "price")
    paths = [path for path in Path().iterdir() if not path.samefile(table)]
    assert len(paths) == 11
    for path in paths:
        assert_same_splits(Table(path, -2), expected)


def test_container_with_several_tables_raises_usage_error(table):
    frame = pd.read_csv(table)
    with zipfile.ZipFile("two.zip", "w") as archive:
        archive.write(table, "first.csv")
        archive.write(table, "second.csv")
    Path("partitioned").mkdir()
    frame.to_parquet("partitioned/first.parquet")
    frame[["age"]].to_parquet("partitioned/second.parquet")
    with pd.ExcelWriter("two.xlsx") as writer:
        frame[:50].to_excel(writer, sheet_name="first", index=False)
        frame[:20].to_excel(writer, sheet_name="second", index=False)
    for path, message in (
        ("two.zip", "contains 2 files"),
        ("partitioned", "the same columns"),
        ("two.xlsx", r"several sheets \(first, second\). Select one with `data.sheet`"),
    ):
        with pytest.raises(UsageError, match=message):
            Table(path, -1).read()
    assert len(Table("two.xlsx", -1, sheet="second").read().train.targets) == 20


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        (b"", "a", "no rows"),
        (b"a,b\n", "a", "no rows"),
        (b"a,b\n1,2\n3,4\n", None, "Set `data.target`"),
        (b"size,b\n1,2\n3,4\n", "sise", "did you mean size"),
        (b"a,b\n1,2\n3,4\n", 2, "use 0 to 1"),
        (b"5,2\n3,4\n", "a", "no header"),
        (b"a,a\n1,2\n3,4\n", 0, "2 columns named 'a'"),
        (b"a,b,c\n" + b"1,2,3\n" * 9 + b"4,5\n", "a", "has 2 cells, not 3"),
        (b"a,b\n" + b"1,2\n" * 600_000 + b"3,\xe9\n", "a", "in one encoding"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_csv_or_target_raises_usage_error(content, target, message):
    Path("invalid.csv").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Table("invalid.csv", target).read()


def test_unreadable_file_raises_usage_error(table):
    Path("truncated.csv.gz").write_bytes(gzip.compress(table.read_bytes())[:-99])
    Path("truncated.xlsx").write_bytes(b"PK")
    Path("truncated.parquet").write_bytes(b"PK")
    for path in ("truncated.csv.gz", "truncated.xlsx", "truncated.parquet", "absent.csv", "."):
        with pytest.raises(UsageError, match="Cannot read"):
            Table(path, "price").read()


def test_table_above_cell_limit_raises_usage_error(table, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CELLS", 500)
    with pytest.raises(UsageError, match="the limit is 500 cells"):
        Table(table, "price").read()


@pytest.mark.parametrize(
    ("name", "target", "feature_count", "class_count"),
    [
        ("Concrete_Data.xls", "Concrete compressive strength(MPa, megapascals) ", 8, 0),
        ("winequality-white.csv", "quality", 11, 0),
        ("twod.csv", "t1,t2,t3,t4,t5,t6,t7", 8, 0),
        ("gongtrn.csv", "class", 16, 10),
        ("covertype_100k.csv.gz", "Cover_Type", 54, 7),
        ("superconduct_subset500.csv", "critical_temp", 81, 0),
        ("california_housing.csv", "median_house_value", 14, 0),
        ("auto-mpg.csv", "mpg", 9, 0),
        ("ENB2012_data.xlsx", ["Y1", "Y2"], 8, 0),
    ],
)
def test_public_dataset_has_expected_features_and_classes(name, target, feature_count, class_count):
    description = Table(get_shared_data_path(f"tables/{name}"), target).description
    assert description.input_shape == [feature_count]
    assert len(description.classes or []) == class_count
