"""Collect each variant's scores, and its difference from the baseline."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adactflow.experiments.metrics import Metric
from adactflow.experiments.records import ROW_SCORES_FILE, RunRecord, TrialResult
from adactflow.experiments.statistics import (
    PairedDifference,
    ScoredTestRows,
    compute_paired_difference,
)

PERCENT = 100


class VariantScores(NamedTuple):
    name: str
    results: list[TrialResult]  # of the runs that have a score
    scores: list[float]
    difference: PairedDifference | None

    @property
    def records(self) -> list[RunRecord]:
        return [result.record for result in self.results if result.record]


@dataclasses.dataclass(frozen=True)
class ComparedScores:
    """The scores of a comparison, multiplied by `scale`."""

    metric: Metric
    scale: int
    baseline: str
    variants: list[VariantScores]
    constant_scores: list[float]  # of the constant predictor, on the baseline's test rows
    has_row_scores: bool  # whether the intervals include the sampling error of the test rows

    def format_label(self, metric_name: str) -> str:
        return f"{metric_name}, %" if self.scale == PERCENT else metric_name


def compare_scores(
    output_directory: Path,
    results: Sequence[TrialResult],
    metric: Metric,
    baseline: str,
    fold_count: int,
) -> ComparedScores:
    """Summarize `results`, which have one entry for each variant, fold and seed."""
    runs: dict[str, dict[tuple[int, int], ScoredTestRows]] = {r.variant: {} for r in results}
    has_row_scores = True
    for result in results:
        if result.record and (score := metric.get_score(result)) is not None:
            path = output_directory / result.record.directory / ROW_SCORES_FILE
            rows, is_per_row = _load_test_rows(path, metric, score)
            runs[result.variant][result.fold, result.seed] = rows
            has_row_scores &= is_per_row

    # A user's module has no row scores, and may log its accuracy in any unit.
    is_accuracy = has_row_scores and metric.name == "test_accuracy"
    scale = PERCENT if is_accuracy else 1
    variants = []
    for name, variant_runs in runs.items():
        baseline_runs = {} if name == baseline else runs[baseline]
        difference = compute_paired_difference(variant_runs, baseline_runs, fold_count, is_accuracy)
        if difference is not None:
            difference = PairedDifference(scale * difference.mean, scale * difference.margin)
        scored = [r for r in results if r.variant == name and (r.fold, r.seed) in variant_runs]
        scores = [scale * float(rows.scores.mean()) for rows in variant_runs.values()]
        variants.append(VariantScores(name, scored, scores, difference))

    (baseline_records,) = (variant.records for variant in variants if variant.name == baseline)
    constant_scores = [
        scale * record.constant_metrics[metric.name]
        for record in baseline_records
        if metric.name in record.constant_metrics
    ]
    return ComparedScores(metric, scale, baseline, variants, constant_scores, has_row_scores)


def _load_test_rows(path: Path, metric: Metric, score: float) -> tuple[ScoredTestRows, bool]:
    """Return scores whose mean is `score`, and whether they are those of the individual rows."""
    if metric.split != "test" or not path.exists():
        return ScoredTestRows(np.array([score]), None), False
    with np.load(path) as arrays:
        name, targets = metric.name.removeprefix("test_"), arrays["target"]
        if name == "rmse" and score > 0:  # the square root, linearized at the mean
            return ScoredTestRows((score + arrays["mse"] / score) / 2, targets), True
        if name in arrays and math.isclose(arrays[name].mean(), score, rel_tol=1e-4):
            return ScoredTestRows(arrays[name], targets), True
    return ScoredTestRows(np.full(len(targets), score), targets), False
