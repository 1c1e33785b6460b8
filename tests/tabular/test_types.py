"""Every pandas, polars and Arrow type keeps its meaning, or is an error."""

import datetime
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from adactflow import UsageError
from tests.tabular.helpers import INDICES, TARGETS, describe_table, encode_new_data

SECONDS = 1380 * INDICES
TIMES = [datetime.time(second // 3600, second // 60 % 60) for second in SECONDS]
DURATIONS = pd.to_timedelta(9 * SECONDS - 5000, "s")
QUARTERS = pd.period_range("2001Q1", periods=60, freq="Q")
WEEKS = pd.period_range("2024-01-01", periods=60, freq="W")
BIRTHDAYS = pd.to_datetime([f"{1943 + index}-03-25" for index in INDICES])
SENSOR_TIMES = pd.Timestamp("2024-05-01") + pd.to_timedelta(250 * INDICES, "ms")
TOKYO_MORNING = datetime.datetime(1970, 1, 2, 6, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo"))


def count_days(timestamps):
    return (timestamps - pd.Timestamp(0)) / pd.Timedelta(days=1)


CELLS_AND_VALUES = {
    "sparse": (pd.arrays.SparseArray(INDICES % 3), INDICES % 3),
    "big-endian": ((INDICES % 3).astype(">f8"), INDICES % 3),
    "distinct digits": ((37 * INDICES).astype(str), 37 * INDICES),
    "time": (TIMES, SECONDS),
    "polars time": (pl.Series(TIMES), SECONDS),
    "Arrow time": (pa.array(TIMES, pa.time32("s")), SECONDS),
    "12-hour text": ([f"{time:%I:%M %p}" for time in TIMES], SECONDS),
    "duration": (DURATIONS, 9 * SECONDS - 5000),
    "pandas duration text": (DURATIONS.astype(str), 9 * SECONDS - 5000),
    "Python duration text": (list(map(str, DURATIONS.to_pytimedelta())), 9 * SECONDS - 5000),
    "ISO duration text": ([f"PT{time.hour}H{time.minute}M" for time in TIMES], SECONDS),
    "quarter": (QUARTERS, count_days(QUARTERS.to_timestamp())),
    "quarter text": (QUARTERS.astype(str), count_days(QUARTERS.to_timestamp())),
    "week text": (WEEKS.astype(str), count_days(WEEKS.to_timestamp())),
    "two-digit year": (BIRTHDAYS.strftime("%d/%m/%y"), count_days(BIRTHDAYS)),
    "milliseconds": (SENSOR_TIMES, count_days(SENSOR_TIMES)),
    "milliseconds text": (SENSOR_TIMES.astype(str), count_days(SENSOR_TIMES)),
    "date and zoned time": ([datetime.date(1970, 1, 1), TOKYO_MORNING] * 30, [0, 1.25] * 30),
    "polars enum": (pl.Series(["a", "b"] * 30, dtype=pl.Enum(["b", "a"])), [1, 0] * 30),
    "pandas cut": (pd.cut(INDICES, [-1, 9, 99]), INDICES < 10),
}


@pytest.mark.parametrize("name", CELLS_AND_VALUES)
def test_first_feature_is_value_of_cell_in_any_batch(name):
    cells, expected = CELLS_AND_VALUES[name]
    description = describe_table({"x": cells, "y": TARGETS})
    features = encode_new_data(description, {"x": cells})
    np.testing.assert_allclose(features[:, 0], expected, rtol=0, atol=1e-8)
    np.testing.assert_equal(encode_new_data(description, {"x": cells[1:2]}), features[1:2])


@pytest.mark.parametrize(
    "columns",
    [
        {"x": 1j * INDICES, "y": TARGETS},
        {"x": pd.interval_range(0, 60), "y": TARGETS},
        {"x": [[index] for index in INDICES], "y": TARGETS},
        pl.DataFrame({"x": pl.Series(INDICES, dtype=pl.Int128), "y": TARGETS}),
    ],
)
def test_type_without_features_raises_usage_error(columns):
    with pytest.raises(UsageError, match=r"complex numbers|type"):
        describe_table(columns)
