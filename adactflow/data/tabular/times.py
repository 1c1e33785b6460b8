"""Parse dates, times of day and durations from text cells."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adactflow.data.tabular.parsing import NUMERIC_MISSING_TOKENS, FloatArray, TextColumn

Timestamps = NDArray[np.datetime64]

# Every separator in a date is replaced by a hyphen before these formats are applied.
UNAMBIGUOUS_DATE_FORMATS = ("%Y-%m-%d", "%d-%b-%Y", "%b-%d-%Y", "%d-%b-%y", "%Y-%m", "%b-%Y")
DATE_FORMATS_BY_ORDER = {"day": ("%d-%m-%Y", "%d-%m-%y"), "month": ("%m-%d-%Y", "%m-%d-%y")}
CLOCK = (
    r"(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<meridiem>(?i:[ap]m))?"
)
DATE_AND_TIME = rf"^(?P<date>.+?)(?:,?[ T]{CLOCK}[-+:\dA-Z ]*)?$"
DURATION = rf"^(?:(?P<days>-?\d+) days?,? ?)?(?:(?P<sign>[-+]?){CLOCK}(?:Z|[-+]\d\d:?\d\d)?)?$"
ISO_DURATION = r"^P(?:(?P<d>\d+)D)?(?:T(?:(?P<h>\d+)H)?(?:(?P<m>\d+)M)?(?:(?P<s>\d+\.?\d*)S)?)?$"
# strptime would parse decimals, and versions such as 1.2.3 and 3.11.10, as dates.
VERSION_OR_DECIMAL = r"^(\d+\W\d+\W\d|\d\.\d+\.\d\d|\d+\.\d\.\d\d|\d+[.,]\d+)$"
# Without this bound, %Y would parse a two-digit year as one of the first century.
MIN_DATE = np.datetime64("1000")
CENTURY = np.timedelta64(36_525, "D")  # exact for dates from 1901 to 2099
MAX_TWO_DIGIT_YEAR = 2049
# Spreadsheets store a date as the days since this one. The accepted range is 1927 to 2119.
SERIAL_DATE_ORIGIN = np.datetime64("1899-12-30")
MIN_SERIAL_DATE, MAX_SERIAL_DATE = 10_000, 80_000


def convert_to_days(timestamps: Timestamps, resolution: str) -> FloatArray:
    """Return the days since 1970, after rounding down to the NumPy time unit `resolution`."""
    dates = timestamps.astype("datetime64[D]")
    minutes = (timestamps.astype(f"datetime64[{resolution}]") - dates) / np.timedelta64(1, "m")
    return dates.astype(np.int64) + (minutes // 60 + minutes % 60 / 60) / 24


def _cast_field(digits: pa.Array) -> FloatArray:
    """Return 0 for a regex group that is empty, and NaN for a cell that did not match."""
    return pc.utf8_lpad(digits, 1, "0").cast("float64").to_numpy(False)


def _compute_seconds(*clock_fields: pa.Array) -> FloatArray:
    hours, minutes, seconds = map(_cast_field, clock_fields[:3])
    meridiem = pc.utf8_lower(clock_fields[3]).fill_null("").to_numpy(False)
    hours = np.where(meridiem == "", hours, hours % 12 + 12 * (meridiem == "pm"))
    return 3600 * hours + 60 * minutes + seconds


def parse_durations(text: TextColumn) -> FloatArray:
    """Return the seconds of 17:30, 5:30:15 PM, "2 days 01:00:00", PT5M and the like, or NaN."""
    days, sign, *clock_fields = pc.extract_regex(text.values, DURATION).flatten()
    signs = np.where(sign.to_numpy(False) == "-", -1, 1)
    seconds = 86400 * _cast_field(days) + signs * _compute_seconds(*clock_fields)
    iso_fields = list(map(_cast_field, pc.extract_regex(text.values, ISO_DURATION).flatten()))
    seconds = np.fmax(seconds, np.dot([86400, 3600, 60, 1], iso_fields))
    return np.where(text.is_match(r"\d"), seconds, np.nan)


def parse_dates(text: TextColumn, first_year: int = 1969) -> dict[str, Timestamps]:
    """Return the timestamps, or NaT, for each order: "day" first and "month" first."""
    with contextlib.suppress(pa.ArrowInvalid):  # the fast path for ISO 8601
        timestamps = text.values.cast("timestamp[us]").to_numpy(False)
        return dict.fromkeys(DATE_FORMATS_BY_ORDER, timestamps)
    date, *clock_fields = pc.extract_regex(text.values, DATE_AND_TIME).flatten()
    time_of_day = np.round(1e6 * _compute_seconds(*clock_fields)).astype("timedelta64[us]")
    dates = TextColumn.from_arrow(text.label, date)  # many timestamps share a date
    cells = pc.replace_substring_regex(dates.values, r"/\d{4}-\d\d-\d\d$", "")  # a period's end
    cells = pc.replace_substring_regex(cells, "[-/., ]+", "-")
    for quarter in range(4):
        cells = pc.replace_substring_regex(cells, f"-?Q{quarter + 1}$", f"-{3 * quarter + 1}")
    cells = pc.if_else(dates.is_match(VERSION_OR_DECIMAL), None, cells)
    days = np.full(len(cells), "NaT", "datetime64[s]")
    days = _apply_date_formats(cells, UNAMBIGUOUS_DATE_FORMATS, days, first_year)
    return {
        order: _apply_date_formats(cells, formats, days, first_year)[dates.codes] + time_of_day
        for order, formats in DATE_FORMATS_BY_ORDER.items()
    }


def _apply_date_formats(
    cells: pa.Array, formats: tuple[str, ...], days: Timestamps, first_year: int
) -> Timestamps:
    """Return `days` with each NaT replaced using the first of `formats` that matches its cell."""
    days = days.copy()
    for date_format in formats:
        remaining = np.flatnonzero(np.isnat(days))
        parsed = pc.strptime(cells.take(remaining), date_format, "s", error_is_null=True)
        parsed = parsed.to_numpy(False)
        if "%y" in date_format:
            parsed = parsed - np.sign((_extract_years(parsed) - first_year) // 100) * CENTURY
        days[remaining] = np.where(parsed >= MIN_DATE, parsed, days[remaining])
    return days


def _extract_years(timestamps: Timestamps) -> NDArray[np.int64]:
    return timestamps.astype("datetime64[Y]").astype(np.int64) + 1970


def infer_date_format(text: TextColumn) -> tuple[str | None, str, int]:
    """Return the order, separators and first year that disambiguate dates such as 02/11/45."""
    by_order = parse_dates(text)
    # The century changes in the middle of the longest run of years that do not occur.
    timestamps = np.fmax(*by_order.values())
    years = np.unique(_extract_years(timestamps[~np.isnat(timestamps)]) % 100)
    if len(years) == 0:
        return None, "", 1969
    gaps = np.diff(years, append=years[0] + 100)
    if gaps.max() < 3:
        problem = "which could be in either of two centuries; write four-digit years"
        text.raise_if_any(~np.isnat(timestamps) & ~text.is_match(r"\d{4}"), problem)
    last_year = MAX_TWO_DIGIT_YEAR - (MAX_TWO_DIGIT_YEAR - years[gaps.argmax()]) % 100
    first_year = int(np.clip(last_year + gaps.max() // 2 - 99, 1901, 2000))
    orders = [order for order in by_order if _is_order_required(by_order, order)]
    separators = "".join(s for s in "-/." if text.is_match(rf"^\d\d?[{s}]").any())
    return (orders[0], separators, first_year) if len(orders) == 1 else (None, "", first_year)


def _is_order_required(by_order: dict[str, Timestamps], order: str) -> bool:
    """Return whether some date is valid only in `order`, as 25/11/2022 is in "day"."""
    other = by_order["month" if order == "day" else "day"]
    return bool((np.isnat(other) & ~np.isnat(by_order[order])).any())


def resolve_dates(text: TextColumn, order: str | None, separators: str, year: int) -> Timestamps:
    """Return a timestamp for each value, or NaT if it is missing, given `infer_date_format`."""
    by_order = parse_dates(text, year)
    timestamps = np.fmax(*by_order.values())
    if np.isnat(timestamps).any():
        timestamps = np.fmax(timestamps, _parse_serial_dates(text))
        is_invalid = np.isnat(timestamps) & ~text.is_in(NUMERIC_MISSING_TOKENS)
        text.raise_if_any(is_invalid, "which is not a date; write it as 2024-12-31")
    is_unresolved = is_ambiguous = np.fmin(*by_order.values()) < timestamps
    if not is_ambiguous.any():
        return timestamps
    # `order` does not apply if the column shows the opposite order, or to another separator.
    opposite_order = "day" if order == "month" else "month"
    if order and separators and not _is_order_required(by_order, opposite_order):
        is_unresolved = is_ambiguous & ~text.is_match(rf"^\d\d?[{separators}]")
    problem = "which could start with the day or the month; write dates as 2024-12-31"
    text.raise_if_any(is_unresolved, problem)
    return np.where(is_ambiguous, by_order[order or "day"], timestamps)


def _parse_serial_dates(text: TextColumn) -> Timestamps:
    """Return the timestamps of a spreadsheet's serial dates, and NaT for other values."""
    cells = pc.if_else(text.is_match(r"^\d{5}([.,]\d+)?$"), text.values, None)
    serials = pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy(False)
    is_in_range = (serials >= MIN_SERIAL_DATE) & (serials <= MAX_SERIAL_DATE)
    seconds = np.round(np.where(is_in_range, serials, np.nan) * 86400)
    return SERIAL_DATE_ORIGIN + seconds.astype("timedelta64[s]")
