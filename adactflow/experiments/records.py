"""What a comparison measures and stores of each run."""

import dataclasses
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from scipy.special import softmax

from adactflow import files
from adactflow.experiments.statistics import compute_row_aucs
from adactflow.plotting.metrics_file import read_metrics
from adactflow.tasks.model import EvaluationResult

ROW_SCORES_FILE = "test_rows.npz"
# Timing a step on a GPU synchronizes with it, so later steps are not timed.
MAX_TIMED_STEPS = 200

Split = Literal["train", "val", "test"]
TrainingCurve = dict[float, float]  # a metric's values, by the number of completed epochs


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The content of a run's result.json."""

    directory: str  # relative to the comparison's output directory
    # By the loop that logged them. Those of "train" are the last epoch's, and others the best's.
    metrics: dict[Split, dict[str, float]]
    constant_metrics: dict[str, float]
    default_metrics: list[str]  # to compare if `metric` is not set, in order of preference
    # "parameters", "seconds", "epochs", and if they are known "step_seconds" and "multiplies".
    costs: dict[str, float]
    source_hashes: dict[str, str] = dataclasses.field(default_factory=dict)  # of a user's files


@dataclasses.dataclass(frozen=True)
class TrialResult:
    """The `record` of a trial that succeeded, or the `error` of one that failed."""

    variant: str
    fold: int
    seed: int
    learning_rate: float | None  # set only in a search
    record: RunRecord | None = None
    error: str | None = None

    @property
    def label(self) -> str:
        label = f"{self.variant}, fold {self.fold}, seed {self.seed}"
        return label if self.learning_rate is None else f"{label}, lr {self.learning_rate:g}"


class StepTimer(Callback):
    """Times the forward pass, backward pass and update of each of the first training batches."""

    def __init__(self) -> None:
        self.durations: list[float] = []
        self.epoch_count = 0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if len(self.durations) < MAX_TIMED_STEPS:
            self.start_time = _read_synchronized_clock(pl_module.device)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.epoch_count = trainer.current_epoch + 1
        if len(self.durations) < MAX_TIMED_STEPS:
            self.durations.append(_read_synchronized_clock(pl_module.device) - self.start_time)

    def compute_costs(self) -> dict[str, float]:
        costs: dict[str, float] = {"epochs": self.epoch_count}
        if durations := self.durations[1:]:  # the first step includes any compilation
            costs["step_seconds"] = statistics.median(durations)
        return costs


def _read_synchronized_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def write_row_scores(run_directory: Path, evaluation: EvaluationResult) -> None:
    """Store each test row's target and scores, for the confidence intervals."""
    arrays: dict[str, Any] = {k: v.double().numpy() for k, v in evaluation.row_scores.items()}
    logits, targets = arrays.pop("logits", None), arrays["target"]
    if logits is not None and "auc" in evaluation.metrics and targets.ndim == 1:
        probabilities = softmax(logits, axis=1)
        classes = np.unique(targets).astype(int)
        row_aucs = [
            compute_row_aucs(probabilities[:, index], targets == index) for index in classes
        ]
        arrays["auc"] = np.mean(row_aucs, axis=0)
    with files.open_atomically(run_directory / ROW_SCORES_FILE) as file:
        np.savez(file, **arrays)


def read_logged_values(
    run_directory: Path, validation_names: Iterable[str]
) -> dict[str, dict[int, list[float]]]:
    """Return the values that a run logged in training, by name and then by epoch.

    Validation metrics get their `validation_names`, to which `fit` may have added a prefix. The
    activations' `outside/` diagnostics are left out.
    """
    values: dict[str, dict[int, list[float]]] = {}
    path = run_directory / "metrics.csv"
    if not path.exists():  # the module logs nothing
        return values
    for name, logged in read_metrics(path).items():
        for epoch, _, value in logged:
            if epoch is not None:
                values.setdefault(name, {}).setdefault(epoch, []).append(value)
    for name in validation_names:
        if name not in values and (logged_name := name.removeprefix("val_")) in values:
            values[name] = values.pop(logged_name)
    return values


def create_training_curve(values_by_epoch: dict[int, list[float]]) -> TrainingCurve:
    """Space the values of each epoch evenly, with the last at the epoch's end."""
    return {
        epoch + position / len(values): value
        for epoch, values in values_by_epoch.items()
        for position, value in enumerate(values, 1)
    }
