"""Find the metric to compare among those that the runs logged, and its direction."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence

from adactflow.checkpoints.monitoring import Mode, MonitoredMetric, infer_mode
from adactflow.errors import UsageError
from adactflow.experiments.records import RunRecord, Split, TrialResult
from adactflow.run.result import Run
from adactflow.tasks.base import SupervisedModule

SPLITS_BY_PREFERENCE: tuple[Split, ...] = ("test", "val", "train")
# Words that say when a metric was logged. Lightning appends "_epoch" to the mean of a step metric.
QUALIFIER_WORDS = {"train", "training", "val", "valid", "validation", "eval", "test", "epoch"}
# If the largest class exceeds the smallest by more than this, accuracy is not the default.
MAX_BALANCED_CLASS_RATIO = 3


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str  # as it was logged
    split: Split
    mode: Mode | None  # None if the direction is unknown

    def get_score(self, result: TrialResult) -> float | None:
        """Return None if the run failed, or did not log a finite value."""
        metrics = result.record.metrics[self.split] if result.record else {}
        score = metrics.get(self.name, math.nan)
        return score if math.isfinite(score) else None


@dataclasses.dataclass(frozen=True)
class MetricRequest:
    """The options `metric` and `metric_mode`, and the metric that selects the best epoch."""

    name: str | None
    mode: Mode | None
    monitor: MonitoredMetric

    def resolve_compared_metric(self, records: Sequence[RunRecord]) -> Metric:
        """Return the metric that `name` refers to in `records`, or by default one that all have."""
        for name in [self.name] if self.name else records[0].default_metrics:
            matches = [match for record in records if (match := _find_metric(record, name))]
            if len(matches) == len(records) or (self.name and matches):
                logged_name, split = matches[0]
                return Metric(logged_name, split, self.mode or self._infer_mode(logged_name))
        names = [name for split in SPLITS_BY_PREFERENCE for name in records[0].metrics[split]]
        problem = f"metric is {self.name!r}" if self.name else f"The default metric is {name!r}"
        raise UsageError(
            f"{problem}, which was not logged; set metric to one of: {', '.join(names) or 'none'}."
        )

    def resolve_search_metrics(
        self, compared: Metric, records: Sequence[RunRecord]
    ) -> list[Metric]:
        """Return the validation counterpart of `compared`, and the monitored metric for ties."""
        monitored = Metric(self.monitor.name, "val", self.monitor.mode)
        candidates = (find_validation_metric(metric, records) for metric in (compared, monitored))
        if metrics := [metric for metric in candidates if metric and metric.mode]:
            return metrics
        raise UsageError(
            f"learning_rates needs a validation score, but no validation loop logged "
            f"{self.monitor.name!r}; add validation rows, or set model.monitor."
        )

    def _infer_mode(self, name: str) -> Mode | None:
        is_monitored = strip_qualifiers(name) == strip_qualifiers(self.monitor.name)
        return self.monitor.mode if is_monitored else infer_mode(name)


def list_default_metrics(run: Run, monitor: str | None) -> list[str]:
    """Return the names of the metrics that suit `run`, in order of preference."""
    module = run.module
    if monitor is not None:
        return [strip_qualifiers(monitor), monitor]
    if not isinstance(module, SupervisedModule):
        names = [strip_qualifiers(name) for name in run.metrics if infer_mode(name)]
        return sorted(names, key=lambda name: name != "loss") or ["loss"]
    assert module.description is not None
    shares = [share for share in module.description.class_shares if share]
    name = module.primary_metric
    if name == "accuracy" and shares and max(shares) > MAX_BALANCED_CLASS_RATIO * min(shares):
        name = "auc"  # which is not logged if the test rows have only one class
    return ["mse" if name == "rmse" else name, "loss"]


def find_validation_metric(metric: Metric, records: Sequence[RunRecord]) -> Metric | None:
    """Return the same quantity as `metric`, as the validation loop logged it."""
    names = [name for record in records for name in record.metrics["val"]]
    name = metric.name if metric.name in names else find_name(names, strip_qualifiers(metric.name))
    return None if name is None else Metric(name, "val", metric.mode)


def strip_qualifiers(name: str) -> str:
    """Return "dice" for any of test_dice, valid/Dice and dice_val_epoch."""
    words = re.findall(r"[^\W_]+", name.lower())
    return "_".join(word for word in words if word not in QUALIFIER_WORDS)


def find_name(names: Iterable[str], unqualified_name: str) -> str | None:
    return next((name for name in names if strip_qualifiers(name) == unqualified_name), None)


def _find_metric(record: RunRecord, name: str) -> tuple[str, Split] | None:
    """Match `name` exactly, or else as the unqualified name of a metric."""
    for split in SPLITS_BY_PREFERENCE:
        names = record.metrics[split]
        for logged_name in (name, f"{name}_epoch", find_name(names, name)):
            if logged_name is not None and logged_name in names:
                return logged_name, split
    return None
