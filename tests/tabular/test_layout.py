from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from adactflow import UsageError
from adactflow.data import Table
from adactflow.data.tabular.layout import detect_layout
from tests.tabular.helpers import (
    INDICES,
    TARGETS,
    assert_same_splits,
    describe_table,
    encode_new_data,
    write_csv,
)


@pytest.fixture
def lines(table):
    """The lines of clean.csv, a table whose first column is text."""
    frame = pd.read_csv(table).rename(columns={"price": "y"})
    frame[["town", "size", "age", "y"]].to_csv("clean.csv", index=False)
    return Path("clean.csv").read_text().splitlines()


def write_lines(lines):
    Path("edited.csv").write_text("\n".join(lines) + "\n")
    return "edited.csv"


def format_total_row(label):
    totals = pd.read_csv("clean.csv").iloc[:, 1:].sum()
    return ",".join([label, *(f"{total:.2f}" for total in totals)])


NON_DATA_ROWS = {
    "totals": lambda lines: [*lines, format_total_row("Total")],
    "totals in Finnish": lambda lines: [*lines, ",,,", format_total_row("Yhteensa")],
    "averages": lambda lines: [*lines, "Average:,1,2,3"],
    "units": lambda lines: [lines[0], ",m2,years,GBP", *lines[1:]],
    "units in brackets": lambda lines: [lines[0], "(name),(m2),(yr),($)", *lines[1:]],
    "notes": lambda lines: [
        *lines,
        format_total_row("Sum"),
        "",
        "* estimated,,,",
        "Source: ONS,,,",
    ],
}


@pytest.mark.parametrize("variant", NON_DATA_ROWS)
def test_non_data_rows_are_skipped_and_reported(lines, variant):
    path = write_lines(NON_DATA_ROWS[variant](lines))
    edited, clean = Table(path, "y"), Table("clean.csv", "y")
    assert_same_splits(edited, clean)
    assert any(note.startswith("Skipped below") for note in edited.notes)
    expected = encode_new_data(clean.description, "clean.csv")
    np.testing.assert_equal(encode_new_data(clean.description, path), expected)


def test_subtotal_row_raises_usage_error(lines):
    path = write_lines([*lines[:9], "Bath Total,1,2,3", *lines[9:], format_total_row("Total")])
    with pytest.raises(UsageError, match="delete subtotals"):
        describe_table(path)


def test_repeated_level_named_total_is_data(lines):
    path = write_lines([line.replace("York", "Total") for line in lines[:40]])
    assert len(encode_new_data(describe_table("clean.csv"), path)) == 39


def test_trained_level_named_average_is_data():
    description = describe_table({"x": INDICES, "grade": ["Good", "Average"] * 30, "y": TARGETS})
    path = write_csv(x=[1, 2], grade=["Good", "Average"])
    assert len(encode_new_data(description, path)) == 2


def test_last_row_with_one_coincidental_sum_is_data():
    path = write_csv(x=[1, 0] * 10 + [10], y=[0.5] * 21)
    assert len(Table(path, "y").read().train.targets) == 21


@pytest.mark.parametrize("empty_line", ["", ",,,"])
def test_empty_row_gets_features_unless_it_is_last(lines, empty_line):
    description = describe_table("clean.csv")
    path = write_lines([*lines[:5], empty_line, *lines[5:], empty_line])
    features = encode_new_data(description, path)
    np.testing.assert_equal(np.delete(features, 4, 0), encode_new_data(description, "clean.csv"))


def test_short_row_that_starts_with_hash_is_not_a_comment(lines):
    path = write_lines([*lines[:5], "#7,1,2", *lines[5:]])
    with pytest.raises(UsageError, match="has 3 cells, not 4"):
        encode_new_data(describe_table("clean.csv"), path)


@pytest.mark.parametrize("first_heading", ["name", ""])
def test_text_only_table_keeps_rows_above_an_empty_row(first_heading):
    header = [first_heading, "colour", "class"]
    rows = [header, ["ant", "red", "insect"], ["", "", ""]]
    rows += [["bee", "gold", "insect"], ["cat", "grey", "mammal"]]
    layout = detect_layout("animals.csv", rows, expected_names=())
    assert (layout.header, layout.first_data_index) == (header, 1)
