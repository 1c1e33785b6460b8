"""Train every variant on the same folds and seeds, and report the differences."""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import nn

from adactflow import progress
from adactflow.checkpoints.monitoring import Mode, MonitoredMetric
from adactflow.data import InMemory, Text
from adactflow.errors import UsageError
from adactflow.experiments import documents, report
from adactflow.experiments.metrics import MetricRequest
from adactflow.experiments.records import TrialResult
from adactflow.experiments.report import ResultSet
from adactflow.experiments.scheduling import run_trials
from adactflow.experiments.search import assign_learning_rates
from adactflow.experiments.trials import Trial, clear_data_cache, create_trial, hash_settings
from adactflow.experiments.variants import (
    parse_comparison,
    parse_learning_rates,
    resolve_variants,
    select_baseline,
)
from adactflow.run.cluster import launchers
from adactflow.run.config.schema import UserModelConfig
from adactflow.run.config.sources import ConfigArgument, ConfigSource, collect_sources
from adactflow.run.isolation import isolate_process_state

DEFAULT_FOLD_COUNT = 5
# For text and for a user's module, which have no folds. A single run would give no interval.
DEFAULT_UNFOLDED_SEED_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A finished comparison. Printing it shows the table.

    Attributes:
        results: The rows of results.csv, one for each variant, fold and seed.
        table: The report's table, in Markdown.
        folder: The directory that holds the report and the runs.

    Example:
        >>> errors = {row["variant"]: row["test_rmse"] for row in comparison.results}
    """

    results: list[dict[str, Any]]
    table: str
    folder: Path

    def __repr__(self) -> str:
        return self.table


def compare(
    config: ConfigArgument = None,
    *,
    data: Mapping[str, Any] | LightningDataModule | None = None,
    model: Mapping[str, Any] | nn.Module | None = None,
    trainer: Mapping[str, Any] | None = None,
    wandb: Mapping[str, Any] | None = None,
    seed_everything: int | None = None,
    init_from: str | os.PathLike[str] | None = None,
    activations: Sequence[str | None] | None = None,
    optimizers: Sequence[str] | None = None,
    placements: Sequence[str] | None = None,
    hinges: Sequence[int] | None = None,
    variants: Mapping[str, str | Mapping[str, Any]] | None = None,
    baseline: str | None = None,
    metric: str | None = None,
    metric_mode: Mode | None = None,
    learning_rates: Sequence[float] | None = None,
    folds: int | None = None,
    seeds: int | None = None,
    jobs: int | None = None,
    output: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Comparison:
    """Train variants on the same folds and seeds, as `adactflow compare` does.

    Every combination of `activations`, `optimizers`, `placements` and `hinges` is a variant. A
    single variant is cross-validated. With no variant, the config's model is compared with the
    unconverted model.

    Args:
        config: As in `fit`.
        data: As in `fit`. Text and a custom data module make their own splits, so have one fold.
        model: As in `fit`. Your own LightningModule has one fold too.
        trainer: As in `fit`.
        wandb: As in `fit`.
        seed_everything: The first seed.
        init_from: A checkpoint whose weights initialize every run.
        activations: Plugin names, or None for the unconverted model.
        optimizers: Plugin names.
        placements: Values of `model.where`.
        hinges: Hinge counts. An activation without hinges runs once.
        variants: More variants by name, each a mapping of config sections or a string of flags.
        baseline: The variant that the others are compared with. The default is the unconverted
            model, else the first variant with ReLU, with another fixed activation, or with any.
        metric: Any logged metric, such as "test_auc". The default suits the task and its classes.
        metric_mode: Whether "min" or "max" is better, if the metric's name does not tell.
        learning_rates: Train every variant at each of these, and compare the runs that score best
            on the validation rows.
        folds: The number of folds of the training rows, by default 5. With 1, the data's test split
            is used.
        seeds: The number of runs on each fold, by default 1, or 3 for text and for your own
            LightningModule.
        jobs: The number of parallel runs. The default is one for each of `trainer.devices`, which
            are all GPUs or else all cores; or 1 if a network, data module or callback is an object.
        output: The output directory, by default one under runs/ that is named after the settings.
            Its finished runs are reused unless their settings, data or plugins have changed.
        verbose: Print each result and the table.

    Returns:
        Each run's scores, and the table of differences from the baseline.

    Raises:
        UsageError: If the settings or the data are invalid, if `metric` is not logged, or if every
            run fails.

    Example:
        >>> data = {"path": table, "target": "price"}
        >>> comparison = adactflow.compare("table", data=data, activations=["adact", None], jobs=1)
    """
    with isolate_process_state(), progress.use_progress_prefix("" if verbose else None):
        sources = collect_sources(
            config,
            data=data,
            model=model,
            trainer=trainer,
            wandb=wandb,
            seed_everything=seed_everything,
            init_from=init_from,
            activations=activations,
            optimizers=optimizers,
            placements=placements,
            hinges=hinges,
            baseline=baseline,
            metric=metric,
            metric_mode=metric_mode,
            learning_rates=learning_rates,
            folds=folds,
            seeds=seeds,
            jobs=jobs,
            output=output,
        )
        try:
            return _run_comparison(sources, variants, verbose)
        finally:
            clear_data_cache()


def _run_comparison(
    sources: list[ConfigSource], python_variants: Mapping[str, Any] | None, verbose: bool
) -> Comparison:
    log = progress.print_message if verbose else lambda _: None
    if (rank_count := launchers.count_started_ranks()) > 1:
        raise UsageError(
            f"compare was launched as {rank_count} ranks, but starts its own processes. Launch it "
            "once, and set trainer.devices or jobs."
        )
    options, base_source = parse_comparison(sources)
    configs = resolve_variants(options, base_source, python_variants)
    baseline = select_baseline(configs, options.baseline)
    monitor = configs[baseline].model.monitored_metric or MonitoredMetric("val_loss")
    request = MetricRequest(options.metric, options.metric_mode, monitor)
    grid = parse_learning_rates(options)
    learning_rates = assign_learning_rates(configs, grid)
    has_user_module = any(isinstance(config.model, UserModelConfig) for config in configs.values())
    has_text = any(isinstance(config.data.module, Text) for config in configs.values())
    seed_count = options.seeds or (
        DEFAULT_UNFOLDED_SEED_COUNT if has_user_module or has_text else 1
    )
    can_fold = not has_user_module and all(
        isinstance(config.data.module, InMemory) for config in configs.values()
    )
    fold_count = options.folds or (DEFAULT_FOLD_COUNT if can_fold else 1)
    if fold_count > 1 and not can_fold:
        raise UsageError(
            f"folds is {fold_count}, but text, a custom data module and a LightningModule use "
            "the data's own splits. Set folds to 1 and raise seeds."
        )
    root_directory = Path(base_source.get_section("trainer")["default_root_dir"] or "runs")
    default_name = f"compare-{hash_settings(base_source.settings, fold_count)}"
    output_directory = Path(options.output or root_directory / default_name)

    first_trials = [
        create_trial(name, config, fold_count, output_directory, verbose)
        for name, config in configs.items()
    ]
    descriptions = [trial.prepare() for trial in first_trials]
    trials = [
        trial.repeat(fold_index, seed_offset, learning_rate)
        for seed_offset in range(seed_count)
        for fold_index in range(fold_count)
        for trial in first_trials
        for learning_rate in learning_rates[trial.variant]
    ]
    summary = f"Task: {descriptions[0]}. {fold_count} fold(s) and {seed_count} seed(s)"
    summary += f"; the baseline is {baseline}." if len(configs) > 1 else "."
    log(summary)

    def save_results(results: Sequence[TrialResult]) -> ResultSet:
        ordered = sorted(
            results,
            key=lambda r: (list(configs).index(r.variant), r.fold, r.seed, r.learning_rate or 0),
        )
        result_set = ResultSet(ordered, request, grid)
        report.write_results(output_directory, result_set)  # raises if the metric is not logged
        return result_set

    result_set = _collect_results(trials, options.jobs, save_results, log)
    errors = [result.error for result in result_set.results if result.error is not None]
    if not result_set.records:
        raise UsageError(f"Every run failed. {errors[0]}")
    content = report.compose_report(output_directory, result_set, baseline, fold_count, summary)
    documents.write_documents(content, output_directory)
    table = documents.format_markdown_table(content.table)
    log("\n".join(["", table, "", *content.warnings]))
    if errors:
        log(f"{len(errors)} run(s) failed; running the comparison again retries them.")
    log(f"Report: {output_directory / 'report.md'}")
    rows = [result_set.create_row(result) for result in result_set.selected_results]
    return Comparison(rows, table, output_directory)


def _collect_results(
    trials: list[Trial],
    job_count: int | None,
    save_results: Callable[[Sequence[TrialResult]], ResultSet],
    log: Callable[[str], None],
) -> ResultSet:
    """Reuse the stored results of `trials`, and run the trials that have none."""
    stored = [trial.read_stored_result() for trial in trials]
    results = [result for result in stored if result is not None]
    pending = [trial for trial, result in zip(trials, stored, strict=True) if result is None]
    log(f"{len(trials)} runs, of which {len(results)} are done, in {trials[0].output_directory}")
    result_set = save_results(results) if results else None
    start_time = time.monotonic()
    with contextlib.closing(run_trials(pending, job_count)) as new_results:
        for count, result in enumerate(new_results, 1):
            results.append(result)
            result_set = save_results(results)
            remaining_time = progress.format_remaining_time(
                time.monotonic() - start_time, count / len(pending)
            )
            outcome = _format_result(result, result_set)
            log(f"[{len(results)}/{len(trials)}, {remaining_time} left] {outcome}")
    assert result_set is not None
    return result_set


def _format_result(result: TrialResult, result_set: ResultSet) -> str:
    if result.record is None:
        return f"{result.label}: failed. {result.error}"
    metric = result_set.search_metrics[0] if result_set.grid else result_set.metric
    score = result.record.metrics[metric.split].get(metric.name, math.nan)
    return f"{result.label}: {metric.name} {score:.5g} in {result.record.costs['seconds']:.1f} s"
