"""Compose a comparison's report, and write its CSV files."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adactflow import files
from adactflow.errors import format_list
from adactflow.experiments import metrics, plots, records
from adactflow.experiments.documents import Report, ReportFigure
from adactflow.experiments.metrics import Metric, MetricRequest
from adactflow.experiments.records import RunRecord, TrainingCurve, TrialResult
from adactflow.experiments.scores import ComparedScores, compare_scores
from adactflow.experiments.search import select_learning_rates
from adactflow.experiments.table import build_table

DIRECTION_BY_MODE = {
    "max": "higher is better",
    "min": "lower is better",
    None: "its direction is unknown without metric_mode",
}
SCORES_NOTE = (
    "Scores are the mean and standard deviation over the runs. The time per step is the median "
    "over training batches, without data loading, validation or the first batch. Seconds are the "
    "whole training time, with any compilation. Both were measured while any other runs were in "
    "progress. The training curves show each run and their mean."
)


@dataclasses.dataclass(frozen=True)
class ResultSet:
    """The trials that have finished. The metrics are defined once one of them has succeeded."""

    results: Sequence[TrialResult]
    request: MetricRequest
    grid: Sequence[float]  # the learning rates of a search, in ascending order

    @functools.cached_property
    def records(self) -> list[RunRecord]:
        return [result.record for result in self.results if result.record]

    @functools.cached_property
    def metric(self) -> Metric:
        return self.request.resolve_compared_metric(self.records)

    @functools.cached_property
    def search_metrics(self) -> list[Metric]:
        return self.request.resolve_search_metrics(self.metric, self.records)

    @functools.cached_property
    def selected_results(self) -> Sequence[TrialResult]:
        """One result for each variant, fold and seed."""
        if self.grid and self.records:
            return select_learning_rates(self.results, self.search_metrics)
        return self.results

    def create_row(self, result: TrialResult) -> dict[str, Any]:
        """Return `result` as a row of a CSV file."""
        row: dict[str, Any] = {"variant": result.variant, "fold": result.fold, "seed": result.seed}
        if result.learning_rate is not None:
            row["learning_rate"] = result.learning_rate
        if (record := result.record) is None:
            return {**row, "status": "failed", "error": result.error}
        row["status"] = "ok"
        last_columns = {**record.costs, "folder": record.directory}
        scores, name = record.metrics["val"] | record.metrics["test"], self.metric.name
        if name in record.metrics["train"]:
            scores[name] = record.metrics["train"][name]
        if name in record.constant_metrics:
            scores[f"constant_{name}"] = record.constant_metrics[name]
        reserved_names = {*row, *last_columns, "error"}
        scores = {f"logged_{k}" if k in reserved_names else k: v for k, v in scores.items()}
        return row | scores | last_columns


def write_results(output_directory: Path, result_set: ResultSet) -> None:
    results_by_file = {"results.csv": result_set.selected_results}
    if result_set.grid:
        results_by_file["search.csv"] = result_set.results
    for file_name, results in results_by_file.items():
        rows = [result_set.create_row(result) for result in results]
        names = [*dict.fromkeys(name for row in rows for name in row if name != "error"), "error"]
        cells = ([row.get(name, "") for name in names] for row in rows)
        files.write_csv(output_directory / file_name, names, cells)


def compose_report(
    output_directory: Path, result_set: ResultSet, baseline: str, fold_count: int, summary: str
) -> Report:
    metric = result_set.metric
    validation_metric = metrics.find_validation_metric(metric, result_set.records)
    results = result_set.selected_results
    scores = compare_scores(output_directory, results, metric, baseline, fold_count)

    figures = [ReportFigure(plots.plot_scores(scores), "Scores", "report.png", "scores.pdf")]
    if curves := _collect_training_curves(output_directory, scores, validation_metric):
        figure = plots.plot_training_curves(curves)
        figures.append(ReportFigure(figure, "Training curves", "curves.png", "curves.pdf"))
    method = [SCORES_NOTE]
    if result_set.grid:
        method.append(_describe_search(result_set, scores))
    if len(scores.variants) > 1:
        method.append(_describe_intervals(fold_count, scores.has_row_scores))
    return Report(
        summary=f"{summary} The metric is {metric.name}; {DIRECTION_BY_MODE[metric.mode]}.",
        table=build_table(scores, validation_metric, result_set.grid),
        warnings=_list_warnings(result_set, scores),
        method=method + _list_excluded_runs(result_set),
        figures=figures,
    )


def _collect_training_curves(
    output_directory: Path, scores: ComparedScores, validation_metric: Metric | None
) -> dict[str, dict[str, list[TrainingCurve]]]:
    """Return the curves of both losses and of the compared metric, by name and by variant."""
    logs = {
        variant.name: [
            records.read_logged_values(output_directory / record.directory, record.metrics["val"])
            for record in variant.records
        ]
        for variant in scores.variants
    }
    all_records = [record for variant in scores.variants for record in variant.records]
    training_names = [name for record in all_records for name in record.metrics["train"]]
    validation_names = [name for record in all_records for name in record.metrics["val"]]
    names = [
        metrics.find_name(training_names, "loss"),
        metrics.find_name(validation_names, "loss"),
        (validation_metric or scores.metric).name,
    ]
    return {
        name: {
            variant: [records.create_training_curve(log[name]) for log in run_logs if name in log]
            for variant, run_logs in logs.items()
        }
        for name in names
        if name and any(name in log for run_logs in logs.values() for log in run_logs)
    }


def _list_warnings(result_set: ResultSet, scores: ComparedScores) -> list[str]:
    """Return the reasons to distrust the table."""
    metric, grid, warnings = scores.metric, result_set.grid, []
    if metric.split == "val":
        warnings.append(
            f"The scores are optimistic: {metric.name} is measured on the validation rows, which "
            f"also chose the best epoch{' and the learning rate' if grid else ''}."
        )
    elif metric.split == "train":
        warnings.append(f"The scores are not held out: {metric.name} is logged in training.")
    for variant in scores.variants if grid else ():
        rates = [result.learning_rate for result in variant.results]
        for edge, rate in (("smallest", grid[0]), ("largest", grid[-1])):
            if rate in rates:
                warnings.append(
                    f"At the edge of the grid: {variant.name} chose the {edge} learning rate, "
                    f"{rate:g}, in {rates.count(rate)} of {len(rates)} run(s). Extend "
                    "learning_rates past it."
                )
    if scores.constant_scores and metric.mode is not None:
        sign = 1 if metric.mode == "max" else -1
        constant_score = np.mean(scores.constant_scores)
        names = [
            variant.name
            for variant in scores.variants
            if variant.scores
            and (
                sign * (np.mean(variant.scores) - constant_score) < 0
                or np.isclose(np.mean(variant.scores), constant_score, rtol=1e-9, atol=0)
            )
        ]
        if names:
            warnings.append(f"No better than the constant predictor: {'; '.join(names)}.")
    return warnings


def _list_excluded_runs(result_set: ResultSet) -> list[str]:
    metric = result_set.metric
    return [
        f"Excluded run: {result.label}. {result.error or f'It logged no finite {metric.name}.'}"
        for result in result_set.results
        if metric.get_score(result) is None
    ]


def _describe_search(result_set: ResultSet, scores: ComparedScores) -> str:
    rates = ", ".join(f"{rate:g}" for rate in result_set.grid)
    text = (
        f"The learning rates were {rates}. Each variant, fold and seed uses the one with its best "
        f"{result_set.search_metrics[0].name}, and search.csv lists them all."
    )
    if names := [result.variant for result in result_set.results if result.learning_rate is None]:
        text += f" These variants' optimizers have no learning rate: {format_list(names)}."
    return text


def _describe_intervals(fold_count: int, has_row_scores: bool) -> str:
    if fold_count > 1:
        interval = (
            "It is the corrected resampled t interval of Nadeau and Bengio, which allows for the "
            "folds' shared training rows"
            f"{', or the sampling error of the test rows if that is wider' * has_row_scores}. "
            "Seeds are averaged within each fold."
        )
    elif has_row_scores:
        interval = "It covers the variation over seeds and over test rows, for one training set."
    else:
        interval = "It covers only the variation over seeds, and not the sampling of the rows."
    return (
        "The difference is from the baseline on the same rows with the same seed, with its 95% "
        f"confidence interval. {interval} The intervals are not corrected for multiple "
        "comparisons: of twenty equivalent variants, expect one to appear different."
    )
