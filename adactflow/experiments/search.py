"""Give every variant the same learning rates, and choose among them on validation rows."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from adactflow.errors import UsageError
from adactflow.experiments.metrics import Metric
from adactflow.experiments.records import TrialResult
from adactflow.plugins import registry
from adactflow.run.config.schema import RunConfig, UserModelConfig


def assign_learning_rates(
    configs: Mapping[str, RunConfig[Any]], grid: Sequence[float]
) -> dict[str, Sequence[float | None]]:
    """Return each variant's rates: `grid`, or only None if its optimizer has no learning rate."""
    searched_names = {name for name in configs if grid and _has_learning_rate(configs[name])}
    if grid and not searched_names:
        raise UsageError(
            "learning_rates is set, but no variant's optimizer takes lr; remove it, or set "
            "model.optimizer to one such as adamw."
        )
    return {name: grid if name in searched_names else [None] for name in configs}


def replace_learning_rate(config: RunConfig[Any], learning_rate: float) -> RunConfig[Any]:
    changes: dict[str, Any] = {"lr": learning_rate}
    if not isinstance(config.model, UserModelConfig):
        changes = {"optimizer_args": config.model.optimizer_args | changes}
    return dataclasses.replace(config, model=dataclasses.replace(config.model, **changes))


def select_learning_rates(
    results: Sequence[TrialResult], metrics: Sequence[Metric]
) -> list[TrialResult]:
    """Return the best result for each variant, fold and seed. Later `metrics` break ties.

    Each of them chooses separately, since one run's validation rows may be another's test rows.
    """
    assert all(metric.split == "val" for metric in metrics)

    def compute_cost(result: TrialResult, metric: Metric) -> float:
        if (score := metric.get_score(result)) is None:
            return math.inf
        return score if metric.mode == "min" else -score

    def compute_sort_key(result: TrialResult) -> list[float]:
        return [result.record is None, *(compute_cost(result, metric) for metric in metrics)]

    candidates: dict[tuple[str, int, int], list[TrialResult]] = {}
    for result in results:
        candidates.setdefault((result.variant, result.fold, result.seed), []).append(result)
    return [min(group, key=compute_sort_key) for group in candidates.values()]


def _has_learning_rate(config: RunConfig[Any]) -> bool:
    if isinstance(config.model, UserModelConfig):
        return True
    return "lr" in registry.get_user_parameters("optimizer", config.model.load_plugin("optimizer"))
