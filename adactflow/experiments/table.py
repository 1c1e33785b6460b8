"""The report's table, as plain text with one precision in each column."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from adactflow.experiments.metrics import Metric
from adactflow.experiments.scores import ComparedScores, VariantScores
from adactflow.experiments.statistics import PairedDifference

CONSTANT_PREDICTOR = "constant predictor"
# The significant digits of the smallest value in a column.
SCORE_DIGITS, DIFFERENCE_DIGITS, TIME_DIGITS = 4, 3, 2
MAX_FIXED_POINT_DIGITS = 9  # on either side of the point; longer numbers get an exponent


class Column(NamedTuple):
    header: str
    cells: list[str]
    is_numeric: bool = True


def build_table(
    scores: ComparedScores, validation_metric: Metric | None, grid: Sequence[float]
) -> list[Column]:
    """Return a row for each variant and for the constant predictor, without empty columns."""
    rows = list(scores.variants)
    if scores.constant_scores:
        rows.append(VariantScores(CONSTANT_PREDICTOR, [], scores.constant_scores, None))
    score_spec = select_format([_compute_mean(row.scores) for row in rows], SCORE_DIGITS)

    def format_means(get_values: Callable[[VariantScores], list[float]], spec: str) -> list[str]:
        return [format(np.mean(values), spec) if values else "" for values in map(get_values, rows)]

    def get_costs(name: str, scale: int = 1) -> Callable[[VariantScores], list[float]]:
        return lambda row: [scale * r.costs[name] for r in row.records if name in r.costs]

    def get_validation_scores(row: VariantScores) -> list[float]:
        if validation_metric is None or validation_metric == scores.metric:
            return []
        values = map(validation_metric.get_score, row.results)
        return [scores.scale * value for value in values if value is not None]

    def create_time_column(header: str, name: str, scale: int = 1) -> Column:
        means = [_compute_mean(get_costs(name, scale)(row)) for row in rows]
        spec = select_format(means, TIME_DIGITS)
        return Column(header, format_means(get_costs(name, scale), spec))

    columns = [
        Column("variant", [row.name for row in rows], is_numeric=False),
        Column("runs", [str(len(row.scores)) for row in rows]),
        Column("learning rate", [_format_rates(row, grid) for row in rows], is_numeric=False),
        Column("validation", format_means(get_validation_scores, score_spec)),
        Column(
            scores.format_label(scores.metric.name),
            [_format_scores(row.scores, score_spec) for row in rows],
        ),
        Column("difference", _format_differences([row.difference for row in rows])),
        Column("verdict", [_format_verdict(row, scores) for row in rows], is_numeric=False),
        Column("parameters", format_means(get_costs("parameters"), ",.0f")),
        create_time_column("ms per step", "step_seconds", scale=1000),
        create_time_column("seconds", "seconds"),
        Column("multiplies a step", format_means(get_costs("multiplies"), ".1e")),
    ]
    return [column for column in columns if any(column.cells)]


def select_format(values: Iterable[float], digit_count: int) -> str:
    """Return one format in which every nonzero value has `digit_count` significant digits."""
    exponents = [math.floor(math.log10(abs(v))) for v in values if v and math.isfinite(v)]
    if not exponents:
        return ".0f"
    decimal_count = max(digit_count - 1 - min(exponents), 0)
    if max(decimal_count, max(exponents) + 1) > MAX_FIXED_POINT_DIGITS:
        return f".{digit_count - 1}e"
    return f".{decimal_count}f"


def _compute_mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else math.nan


def _format_scores(scores: Sequence[float], spec: str) -> str:
    if len(scores) < 2:
        return format(scores[0], spec) if scores else ""
    return f"{np.mean(scores):{spec}} +/- {np.std(scores, ddof=1):{spec}}"


def _format_differences(differences: Sequence[PairedDifference | None]) -> list[str]:
    # A difference needs no more precision than its margin has.
    sizes = [d.margin if 0 < d.margin < math.inf else d.mean for d in differences if d]
    spec = "+" + select_format(sizes, DIFFERENCE_DIGITS)

    def format_difference(mean: float, margin: float) -> str:
        if math.isinf(margin):
            return format(mean, spec)
        return f"{mean:{spec}} ({mean - margin:{spec}} to {mean + margin:{spec}})"

    return [format_difference(*difference) if difference else "" for difference in differences]


def _format_verdict(row: VariantScores, scores: ComparedScores) -> str:
    if len(scores.variants) == 1 or row.scores is scores.constant_scores:
        return ""
    if row.name == scores.baseline and row.results:
        return "baseline"
    if row.difference is None:
        return "no pairs: runs failed"
    if math.isinf(row.difference.margin):
        return "too few runs or test rows"
    if not row.difference.is_significant:
        return "within noise"
    is_higher = row.difference.mean > 0
    if scores.metric.mode is None:
        return "higher" if is_higher else "lower"
    return "better" if is_higher == (scores.metric.mode == "max") else "worse"


def _format_rates(row: VariantScores, grid: Sequence[float]) -> str:
    """List the chosen rates, each with its number of runs if they differ."""
    counts = collections.Counter(r.learning_rate for r in row.results if r.learning_rate)
    cells = []
    for rate, count in sorted(counts.items()):
        remarks = [f"{count} of {len(row.results)}"] if len(counts) > 1 else []
        remarks += ["edge"] if rate in (grid[0], grid[-1]) else []
        cells.append(f"{rate:g} ({', '.join(remarks)})" if remarks else f"{rate:g}")
    return "; ".join(cells)
