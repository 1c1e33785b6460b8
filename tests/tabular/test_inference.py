import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from adactflow import UsageError
from adactflow.data import Arrays, Table
from tests.tabular.helpers import INDICES, TARGETS, describe_table, write_csv, write_workbook

POISSON_COUNTS = np.random.default_rng(0).poisson(4, 600).clip(0, 12)


def infer_type(data, name="x"):
    return next(column["kind"] for column in describe_table(data).columns if column["name"] == name)


def test_mixed_table_gives_expected_features_and_dropped_columns():
    indices = np.arange(100)
    dates = [datetime.date(2020, 1, 1) + datetime.timedelta(5 * index) for index in range(100)]
    path = write_csv(
        y=indices / 7,
        customer_id=indices * 7 % 101,
        row=indices + 1,
        name=[f"person {chr(97 + i % 26)}{chr(97 + i // 26)}" for i in indices],
        dose=indices + 1,
        same=[3] * 100,
        blank=[""] * 100,
        score=[("", "?", "NA")[i % 3] if i % 5 == 0 else i % 9 for i in indices],
        doors=[("2", "4", "5more")[i % 3] for i in indices],
        sold=[f"{date:%d/%m/%Y}" for date in dates],
    )
    data = Table(path, "y")
    assert ", ".join(data.description.input_names) == (
        "customer_id, dose, score, score is missing, doors is 2, doors is 4, doors is 5more, "
        "sold: days since 1970, sold: month, sold: weekday"
    )
    assert data.notes[2] == (
        "Dropped: row (row numbers), name (unrelated to the target), same (constant), "
        "blank (constant)."
    )
    inputs, targets = data.splits["test"]
    test_dates = [dates[round(7 * target)] for target in targets[:, 0]]
    assert inputs[:, -2:].tolist() == [[date.month, date.weekday()] for date in test_dates]


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", [f"{i % 25 * 700:05}" for i in INDICES], "category"),
        ("x", ["1Story"] * 28 + ["2Story"] * 28 + ["SLvl", "1.5Fin"] * 2, "category"),
        ("x", [f"1.{i % 3 + 1}.{i % 4}" for i in INDICES], "category"),
        ("x", [f"3.{i % 2 + 10}.{i % 3 + 10}" for i in INDICES], "category"),
        ("x", ["1.2", "1.2.3", "2.0", "2.1"] * 15, "category"),
        ("x", [f"{i % 5 + 1}{'ABCDEF'[i % 6]}" for i in INDICES], "category"),
        ("x", [f"{i} kg" for i in INDICES], "number"),
        ("x", [f"{i % 28 + 1:02}.03.24" for i in INDICES], "date"),
        ("%", INDICES * 3 % 61, "number"),
        ("sold", 11_000 + 900 * INDICES, "number"),
        ("sold", 45_000 + INDICES, "date"),
    ],
)
def test_column_type_follows_cells_and_heading(name, cells, expected):
    assert infer_type(write_csv(**{name: cells}, other=INDICES % 7, y=TARGETS), name) == expected


@pytest.mark.parametrize("name", ["price_index", "NO", "customer_id", "key"])
def test_distinct_integers_are_a_number_under_any_name(name):
    columns = {name: INDICES * 7 % 61, "y": TARGETS}
    assert infer_type(write_csv(**columns), name) == infer_type(columns, name) == "number"


@pytest.mark.parametrize(
    ("name", "cells"), [("id", INDICES), ("zip", INDICES % 9), ("date", 45_000 + INDICES)]
)
def test_numeric_column_of_frame_is_a_number_under_any_name(name, cells):
    assert infer_type(pd.DataFrame({name: cells, "y": TARGETS}), name) == "number"


def test_leading_zeros_after_first_batch_make_a_category():
    codes = np.repeat(["90210", "10001", "02134"], [150_000, 150_000, 10])
    rows = (f"{code},{index}.5" for index, code in enumerate(codes))
    Path("long.csv").write_text("\n".join(["x,y", *rows]))
    assert infer_type("long.csv") == "category"


@pytest.mark.parametrize("dtype", ["category", str])
def test_integers_with_categorical_or_string_dtype_are_a_category(dtype):
    frame = pd.DataFrame({"y": TARGETS, "x": pd.Series(INDICES % 15).astype(dtype)})
    frame.to_parquet("table.parquet")
    assert infer_type(frame) == "category"
    assert infer_type("table.parquet") == "category"


@pytest.mark.parametrize("heading", ['"",', "Unnamed: 0,", "...1,", ""])
def test_nonconsecutive_row_numbers_are_dropped(heading):
    rows = (f"{3 * i + i % 2},{i % 7},{TARGETS[i]}" for i in INDICES)
    Path("table.csv").write_text("\n".join([f"{heading}x,y", *rows]))
    assert describe_table("table.csv").input_names == ["x"]


def test_columns_option_overrides_inferred_types():
    path = write_csv(y=TARGETS, x=[1, 2] * 30, z=INDICES / 4)
    description = describe_table(path, columns={"x": "category", "z": "drop"})
    assert description.input_names == ["x is 1", "x is 2"]


@pytest.mark.parametrize(
    ("targets", "task", "classes"),
    [
        (np.arange(70) % 7 + 1, None, [1, 2, 3, 4, 5, 6, 7]),
        (np.arange(70) % 7 + 3, None, None),
        (np.arange(70) % 2 * 2 - 1, None, [-1, 1]),
        (["no", "yes", "?", "yes"] * 20, None, ["no", "yes"]),
        (["007", "010"] * 20, None, ["007", "010"]),
        (["2 stars", "3 stars"] * 20, None, ["2 stars", "3 stars"]),
        (["NA", "EU", "APAC"] * 20, None, ["APAC", "EU", "NA"]),
        (["NA"] + ["low", "high"] * 30, None, ["high", "low"]),
        (np.arange(70) % 3, "regression", None),
        (np.arange(70) % 2 / 2, "classification", [0, 0.5]),
    ],
)
def test_classes_follow_targets_and_task(targets, task, classes):
    path = write_csv(y=targets, x=np.arange(len(targets)) % 9)
    assert describe_table(path, task=task).classes == classes


@pytest.mark.parametrize(
    ("name", "targets", "classes"),
    [
        ("y", POISSON_COUNTS, None),
        ("visits", np.arange(600) % 13, None),
        ("y", np.arange(600) % 10, list(range(10))),
        ("y", np.arange(600) % 30, list(range(30))),
        ("label", POISSON_COUNTS, sorted(set(POISSON_COUNTS.tolist()))),
        ("y", np.arange(600) % 6 * 2, None),
        ("y", POISSON_COUNTS > 3, [False, True]),
    ],
)
def test_inferred_classes_are_equal_in_every_format(name, targets, classes):
    columns = {"x": np.arange(600) / 3, name: targets}
    pd.DataFrame(columns).to_parquet("table.parquet")
    workbook = write_workbook(**{key: values.tolist() for key, values in columns.items()})
    tables = [Table(d, name) for d in (write_csv(**columns), workbook, "table.parquet", columns)]
    for data in (*tables, Arrays(columns, target=name)):
        assert repr(data.description.classes) == repr(classes)  # unlike ==, tells 1 from True


def test_frequent_na_target_requires_declared_category():
    path = write_csv(x=TARGETS, y=["NA", "Europe", "Asia"] * 20)
    with pytest.raises(UsageError, match=r"a class or a missing value.*`data.columns`"):
        describe_table(path)
    assert "NA" in describe_table(path, columns={"y": "category"}).classes


@pytest.mark.parametrize(
    ("targets", "task", "message"),
    [
        (["a", "b"] * 13, "regression", "is text"),
        ([""] * 26, None, "No row"),
        ([f"note {letter}" for letter in "abcdefghijklmnopqrstuvwxyz"], None, "only once"),
    ],
)
def test_unlearnable_target_raises_usage_error(targets, task, message):
    with pytest.raises(UsageError, match=message):
        describe_table(write_csv(y=targets, x=TARGETS[:26]), task=task)
