"""Each cell is parsed as its author meant it, in training and in prediction, or is an error."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adactflow import UsageError
from adactflow.data import Table
from adactflow.data.tabular import parsing, times
from adactflow.data.tabular.parsing import DecimalEvidence, TextColumn
from tests.tabular.helpers import (
    INDICES,
    TARGETS,
    assert_same_splits,
    describe_table,
    encode_new_data,
    write_csv,
    write_workbook,
)

NUMBERS = [str(index / 4) for index in INDICES]
DATES = [datetime.date(2022, 1, 1) + datetime.timedelta(5 * index) for index in range(60)]
AMBIGUOUS_NUMBERS = [f"{index + 1},250" for index in INDICES]


def describe_column(cells):
    """Return the description of a CSV file whose only input column, "x", has `cells`."""
    return describe_table(write_csv(x=cells, y=TARGETS))


def parse_cells(description, *cells, delimiter=",", decimal=None):
    """Return the first feature that a model with `description` gets for each of `cells`."""
    path = write_csv("new.csv", delimiter, x=cells, unused=[0] * len(cells))
    return encode_new_data(description, path, decimal)[:, 0].tolist()


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_formatted_numbers_round_trip(cents, separators):
    expected = [amount / 100 for amount in cents]
    cells = [f"{value:,.2f}".translate(str.maketrans(",.", separators)) for value in expected]
    text = TextColumn.from_arrow("x", pa.array(cells))
    values = parsing.resolve_numbers(text, parsing.parse_numbers(text), DecimalEvidence())
    assert values[text.codes].tolist() == expected


@given(
    st.datetimes(datetime.datetime(1971, 1, 1), datetime.datetime(2060, 1, 1)),
    st.sampled_from(
        ["%Y-%m-%dT%H:%M:00Z", "%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%b %d, %Y %H:%M"]
    ),
)
def test_formatted_dates_round_trip(timestamp, date_format):
    text = TextColumn.from_arrow("x", pa.array([timestamp.strftime(date_format)]))
    expected = np.datetime64(timestamp, "m")
    assert any(parsed[0] == expected for parsed in times.parse_dates(text).values())


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*NUMBERS[:6], "1O.5", *NUMBERS[7:]], "Row 7 of 'x' .* is '1O.5'.*`data.columns`"),
        (["unknown"] * 30 + NUMBERS[30:], "Row 1 of 'x'"),
        ([*NUMBERS[:59], "2,5"], "Row 60 of 'x' .* decimal separator"),
        ([*NUMBERS[:59], "inf"], "Row 60 .* is infinite"),
        ([*NUMBERS[:59], "#DIV/0!"], "Row 60 .*'#DIV/0!'"),
        (["a", "b", "#REF!"] * 20, "a spreadsheet error"),
        ([f"{'$¥'[i % 2]}{i}" for i in INDICES], r"'¥1', but .* are in \$"),
        ([f"{i} kg" for i in range(59)] + ["5 lb"], "are in kg"),
        ([f"0{i % 9 + 1}/03/2024" for i in INDICES], "the day or the month"),
        ([*DATES[:59], "soon"], "not a date"),
        (["59:30", "1:02:10"] * 30, "hours or minutes"),
        ([f"25/03/{index * 5 // 3:02}" for index in INDICES], "two centuries"),
    ],
)
def test_invalid_training_cell_raises_usage_error(cells, message):
    with pytest.raises(UsageError, match=message):
        describe_column(cells)


def test_workbook_error_cell_raises_usage_error():
    with pytest.raises(UsageError, match=r"Row 1 .*'#DIV/0!'"):
        describe_table(write_workbook(x=["#DIV/0!", *range(59)], y=TARGETS))


@pytest.mark.parametrize(
    ("delimiter", "cells", "message"),
    [(",", AMBIGUOUS_NUMBERS, "1250 or 1.25"), (";", ["691", "1.044"] * 30, "1044 or 1.044")],
)
def test_ambiguous_decimal_separator_raises_usage_error(delimiter, cells, message):
    with pytest.raises(UsageError, match=f"could be {message}.*`data.decimal`"):
        describe_table(write_csv(delimiter=delimiter, x=cells, y=INDICES))


def test_decimal_option_or_another_column_resolves_ambiguous_separator():
    declared = Table(write_csv(x=AMBIGUOUS_NUMBERS, y=INDICES), "y", decimal=",")
    assert declared.splits["train"].inputs.max() < 61
    observed = Table(write_csv(x=AMBIGUOUS_NUMBERS, y=TARGETS), "y")
    assert observed.splits["train"].inputs.min() > 1000


def test_new_number_uses_training_decimal_separator_or_raises_usage_error():
    commas = describe_table(write_csv(delimiter=";", x=[f"{i},25" for i in INDICES], y=INDICES))
    points = describe_column(INDICES + 0.25)
    assert parse_cells(commas, "100.125", "7,5", delimiter=";") == [100125, 7.5]
    assert parse_cells(commas, "100,125", delimiter=";") == [100.125]
    assert parse_cells(points, "100.125") == [100.125]
    assert parse_cells(commas, "7.5", "1,234.5") == [7.5, 1234.5]
    assert parse_cells(commas, "100.125", decimal=".") == [100.125]
    for description, cells in (
        (commas, ["100.125"]),
        (commas, ["100.125", "7.5"]),
        (points, ["1,250", "7,5"]),
    ):
        with pytest.raises(UsageError, match="write it unambiguously"):
            parse_cells(description, *cells)


def test_new_date_uses_training_order_or_raises_usage_error():
    month_first = describe_column([f"{date:%m/%d/%Y}" for date in DATES])
    iso = describe_column(DATES)
    days = (datetime.date(2022, 2, 11) - datetime.date(1970, 1, 1)).days
    assert parse_cells(iso, "2022-02-11") == [days]
    spellings = "02/11/2022", "2022-02-11", "11 Feb 2022", "44603"
    assert parse_cells(month_first, *spellings) == [days] * 4
    assert parse_cells(iso, "25/02/2022", "02/25/2022") == [days + 14] * 2
    for description, cells in (
        (month_first, ["02/11/2022", "25/11/2022"]),
        (month_first, ["02.11.2022"]),
        (iso, ["02/11/2022", "25/11/2022"]),
    ):
        with pytest.raises(UsageError, match="the day or the month"):
            parse_cells(description, *cells)


def test_serial_dates_give_same_splits_as_iso_dates():
    serials = write_csv("serials.csv", sale_date=44562 + 5 * INDICES, y=TARGETS)
    assert_same_splits(Table(serials, "y"), Table(write_csv(x=DATES, y=TARGETS), "y"))


def test_percentage_is_parsed_as_fraction():
    fractions = describe_table(write_workbook(x=INDICES / 100, y=TARGETS))
    percentages = describe_column([f"{index}%" for index in INDICES])
    for description in (fractions, percentages):
        assert parse_cells(description, "29%", "0.29") == pytest.approx([0.29, 0.29])
    for description, cell in ((percentages, "29"), (describe_column(INDICES + 0.5), "29%")):
        with pytest.raises(UsageError, match=f"Row 1 of 'x' .* is '{cell}'"):
            parse_cells(description, cell)


def test_unit_must_match_training_unit():
    kilograms = describe_column([f"{index} kg" for index in INDICES])
    unitless = describe_column(INDICES + 0.5)
    assert parse_cells(kilograms, "5 kg", "5") == [5, 5]
    assert parse_cells(unitless, "$5", "5") == [5, 5]
    for description, cell in ((kilograms, "5 lb"), (unitless, "5k")):
        with pytest.raises(UsageError, match="one unit"):
            parse_cells(description, cell)


def test_full_width_digits_are_a_number():
    description = describe_column(["\uff11\uff0e\uff15", "\uff12"] * 30)
    assert parse_cells(description, "\uff13\uff0e\uff15", "4") == [3.5, 4]


def test_booleans_are_parsed_as_numbers_in_numeric_column():
    assert parse_cells(describe_column(INDICES % 2), "TRUE", "false") == [1, 0]


def test_large_offset_keeps_distinct_values():
    data = Table(write_csv(x=1e12 + INDICES % 10 / 2, y=TARGETS), "y")
    assert len(np.unique(data.splits["train"].inputs)) == 10
