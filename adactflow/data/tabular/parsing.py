"""Parse numbers from text cells. Each distinct value of a column is parsed once."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from adactflow.data.tabular.errors import TableError, TableOption

FloatArray = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]

MISSING_TOKENS = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat")
# The additional tokens apply only to numbers and dates, because they can be real categories.
NUMERIC_MISSING_TOKENS = (*MISSING_TOKENS, "none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}")

OTHER_SEPARATOR = {".": ",", ",": "."}
GROUPING_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
MINUS_SIGNS = "-\N{MINUS SIGN}"
CURRENCY_SYMBOLS = "$€£¥₹₩₽"
FORMATTED_NUMBER = (
    rf"^(?P<prefix>[{MINUS_SIGNS}+({CURRENCY_SYMBOLS}\s]*)"
    rf"(?P<digits>[\d.,{GROUPING_SPACES}]*\d[.,]?(?:[eE][-+]?\d+)?)"
    r"\s*(?P<unit>[^\d()-]{0,8})\)?(?P<suffix>-?)$"
)
# Matches a number in which the separator {0} cannot be a thousands separator; {1} is the other.
UNAMBIGUOUS_DECIMAL = (
    r"^[^\w.,]*(\d*[{0}](\d\d?|\d{{4,}})|(0|\d{{4,}}|\d+([{1}]\d{{3}})+)[{0}]\d+)\D*$"
)
DECIMAL_SAMPLE_SIZE = 1000


class TextColumn(NamedTuple):
    """A dictionary-encoded column. Masks and parsed arrays have one element per distinct value."""

    label: str  # names the column and its table in error messages
    values: pa.Array  # distinct and trimmed; a null cell is the empty string
    codes: NDArray[np.int32]  # each row's index into `values`

    @classmethod
    def from_arrow(cls, label: str, array: pa.Array) -> Self:
        try:
            if isinstance(array, pa.ChunkedArray):
                array = array.combine_chunks()
            if pa.types.is_dictionary(array.type):  # Arrow cannot cast polars' dictionaries
                array = array.dictionary.cast(pa.string()).take(array.indices)
            encoded = array.cast(pa.string()).fill_null("").dictionary_encode()
        except pa.ArrowException as error:
            message = f"{label} has type {array.type}; convert it to numbers, text or dates."
            raise TableError(message, "columns") from error
        return cls(label, pc.utf8_trim_whitespace(encoded.dictionary), encoded.indices.to_numpy())

    def count_rows(self) -> NDArray[np.int64]:
        return np.bincount(self.codes, minlength=len(self.values))

    def is_in(self, lowercase_tokens: tuple[str, ...]) -> Mask:
        return pc.is_in(pc.utf8_lower(self.values), pa.array(lowercase_tokens)).to_numpy(False)

    def is_match(self, pattern: str) -> Mask:
        return pc.match_substring_regex(self.values, pattern).to_numpy(False)

    def raise_if_any(
        self, is_invalid: Mask, problem: str, option: TableOption | None = None
    ) -> None:
        """Raise a `TableError` that names the first row whose value `is_invalid`, if any."""
        if is_invalid.any() and (is_invalid_row := is_invalid[self.codes]).any():
            row_index = int(is_invalid_row.argmax())
            cell = self.values[self.codes[row_index]].as_py()
            message = f"Row {row_index + 1} of {self.label} is {cell[:60]!r}, {problem}."
            raise TableError(message, option)


class DecimalEvidence(NamedTuple):
    """The evidence for a table's decimal separator, which matters only for cells like 1,250."""

    declared: str | None = None  # by the `decimal` option
    trained: str | None = None  # the separator of the model's training data
    delimiter: str | None = None  # between the file's cells
    observed: frozenset[str] = frozenset()  # in unambiguous cells

    def observe_cells(self, arrays: Iterable[pa.Array]) -> Self:
        """Return a copy that includes the separators in the first cells of the text `arrays`."""
        sample = pa.chunked_array([array[:DECIMAL_SAMPLE_SIZE] for array in arrays], pa.string())
        observed = set(self.observed)
        for separator, other in OTHER_SEPARATOR.items():
            pattern = UNAMBIGUOUS_DECIMAL.format(separator, other)
            if pc.any(pc.match_substring_regex(sample, pattern)).as_py():
                observed.add(separator)
        return self._replace(observed=frozenset(observed))

    @property
    def separator(self) -> str | None:
        """The decimal separator, or None if the evidence is absent or contradictory."""
        if self.declared:
            return self.declared
        if self.observed:
            candidates = {*self.observed, self.trained} - {None}
            return candidates.pop() if len(candidates) == 1 else None
        # A file with a delimiter other than the comma can have decimal commas.
        if self.trained == "," or self.delimiter in (",", None):
            return self.trained or "."
        return None


class ParsedNumbers(NamedTuple):
    """The distinct values of a `TextColumn`, parsed with each of the two decimal separators."""

    by_separator: dict[str, FloatArray]  # NaN where the value is invalid with that separator
    units: NDArray[np.object_]  # a currency symbol, a suffix or ""
    is_missing: Mask

    @property
    def is_number(self) -> Mask:
        return ~(np.isnan(self.by_separator["."]) & np.isnan(self.by_separator[","]))


def parse_plain_numbers(cells: pa.Array, separator: str | None) -> pa.Array | None:
    """Cast text `cells` to floats. This is the fast path for unformatted numbers.

    Return None if a cell needs `parse_numbers`, or has a leading zero as a postal code does.
    """
    if separator != "." and pc.any(pc.match_substring(cells, ".")).as_py():
        return None
    if separator == ",":
        cells = pc.replace_substring(cells, ",", ".")
    values = _cast_to_float(cells)
    if values is None:
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING_TOKENS)), None, cells)
        values = _cast_to_float(cells)
    # Codes are integers, so a fractional first value makes the search for them unnecessary.
    if values is None or (len(values) and (values[0].as_py() or 0) % 1):
        return values
    has_leading_zero = pc.starts_with(cells, "0")
    if has_leading_zero.true_count == 0:
        return values
    return None if pc.and_(has_leading_zero, pc.greater_equal(values, 1)).true_count else values


def _cast_to_float(cells: pa.Array) -> pa.Array | None:
    try:
        return pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        return None


def measure_magnitude(values: FloatArray) -> float:
    """Return the largest absolute value, rounded so that a stored schema reveals no cell."""
    return float(f"{np.fmax.reduce(np.abs(values), initial=0):.2g}")


def parse_numbers(text: TextColumn) -> ParsedNumbers:
    """Parse numbers that can have thousands separators, units and accounting-style signs."""
    is_full_width = text.is_match("[\uff10-\uff19]")
    cells = pc.if_else(is_full_width, pc.utf8_normalize(text.values, "NFKC"), text.values)
    prefix, digits, unit, suffix = pc.extract_regex(cells, FORMATTED_NUMBER).flatten()
    affixes = pc.binary_join_element_wise(prefix, suffix, "")
    has_minus = pc.match_substring_regex(affixes, f"[{MINUS_SIGNS}(]")
    is_negative = has_minus.fill_null(False).to_numpy(False)
    by_separator = {}
    for separator, other in OTHER_SEPARATOR.items():
        grouping = f"[{other}{GROUPING_SPACES}]"
        integer = rf"\d*|[1-9]\d{{0,2}}({grouping}\d{{2}})*({grouping}\d{{3}})+"
        is_valid = pc.match_substring_regex(digits, rf"^({integer})([{separator}]\d*)?([eE].*)?$")
        ungrouped = pc.replace_substring_regex(pc.if_else(is_valid, digits, None), grouping, "")
        values = pc.replace_substring(ungrouped, ",", ".").cast(pa.float64()).to_numpy(False)
        by_separator[separator] = np.where(is_negative, -values, values)
    currency = pc.utf8_trim(prefix, f"{MINUS_SIGNS}+({GROUPING_SPACES}\t")
    units = pc.binary_join_element_wise(currency, pc.utf8_trim(unit, GROUPING_SPACES), "")
    is_missing = text.is_in(NUMERIC_MISSING_TOKENS)
    return ParsedNumbers(by_separator, units.fill_null("").to_numpy(False), is_missing)


def resolve_numbers(
    text: TextColumn, parsed: ParsedNumbers, evidence: DecimalEvidence
) -> FloatArray:
    """Return one number per value, without its unit, or NaN if the value is missing.

    Raise if a value is not a number, or if `evidence` leaves its decimal separator ambiguous.
    """
    problem = "which is not a number; correct it or leave it empty"
    text.raise_if_any(~(parsed.is_number | parsed.is_missing), problem, "columns")
    with_point, with_comma = parsed.by_separator["."], parsed.by_separator[","]
    values = np.where(np.isnan(with_point), with_comma, with_point)

    requires = {
        separator: np.isnan(parsed.by_separator[other]) & parsed.is_number
        for separator, other in OTHER_SEPARATOR.items()
    }
    observed = frozenset(separator for separator in requires if requires[separator].any())
    problem = "whose decimal separator differs from that of the other values; correct it"
    if evidence.declared:
        text.raise_if_any(requires[OTHER_SEPARATOR[evidence.declared]], problem)
    elif len(observed) == 2 and not evidence.trained:
        text.raise_if_any(min(requires.values(), key=np.sum), problem)

    is_ambiguous = np.abs(with_point - with_comma) > 0
    if not is_ambiguous.any():
        return values
    # In training, the column's cells override the evidence from other columns.
    if evidence.trained or not observed:
        observed |= evidence.observed
    evidence = evidence._replace(observed=observed)
    if evidence.declared or observed:
        separator = evidence.separator
    else:
        separator = _guess_decimal_separator(parsed, evidence)
    if separator is None:
        small, large = sorted((with_point[is_ambiguous][0], with_comma[is_ambiguous][0]), key=abs)
        problem = f"which could be {large:g} or {small:g}; write it unambiguously"
        text.raise_if_any(is_ambiguous, problem, "decimal")
    return np.where(is_ambiguous, parsed.by_separator[separator or "."], values)


def _guess_decimal_separator(parsed: ParsedNumbers, evidence: DecimalEvidence) -> str | None:
    """Return the likely separator of a table that has no unambiguous cell, or None."""
    with_point, with_comma = parsed.by_separator["."], parsed.by_separator[","]
    separator = evidence.separator
    if separator is None:
        # In a column that also has 691, the cell 1.044 probably means 1044.
        has_hundreds = (np.abs(with_point[with_point == with_comma]) >= 100).any()
        if has_hundreds or (evidence.delimiter == ";" and evidence.trained != "."):
            return None
        separator = "."
    # A guess must never turn a cell's only separator into a thousands separator.
    guessed = np.abs(parsed.by_separator[separator])
    alternative = np.abs(parsed.by_separator[OTHER_SEPARATOR[separator]])
    return None if (guessed > alternative).any() else separator
