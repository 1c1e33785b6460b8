"""Compare an exported model with its checkpoint, on a sample of the user's data."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adactflow.data.metadata import Description
from adactflow.deploy.predictor import MAX_BATCH_ELEMENTS
from adactflow.errors import UsageError

MAX_CALIBRATION_ROWS = 256
MAX_COMPARISON_ROWS = 512


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How closely an export follows its checkpoint, on rows that did not calibrate it.

    A row's error is the largest among its outputs, in probability or in standard deviations of the
    target.

    Attributes:
        row_count: The number of rows that were compared.
        same_predictions: The fraction of rows with the same class or labels; None for regression.
        mean_error: The mean of the rows' errors.
        max_error: The largest of the rows' errors.
    """

    row_count: int
    same_predictions: float | None
    mean_error: float
    max_error: float

    def __str__(self) -> str:
        text = f"Agreement with the float checkpoint on {self.row_count:,} held-out rows:"
        errors = f"{self.mean_error:.2g} on average, and at most {self.max_error:.2g}"
        if self.same_predictions is None:
            return f"{text} the error in standard deviations of the target is {errors}."
        return f"{text} {self.same_predictions:.1%}. The error in probability is {errors}."


class DataSample(NamedTuple):
    """Batches of the exported model's inputs, from disjoint rows."""

    calibration: list[Tensor]
    comparison: list[Tensor]


def draw_sample(samples: Any, description: Description, needs_calibration: bool) -> DataSample:
    """Draw rows at random, since files are often sorted by class."""
    row_count = len(samples)
    if row_count < 1 + needs_calibration:
        raise UsageError(
            f"The data has too few rows ({row_count}) to calibrate the export and then test it."
        )
    indices = np.random.default_rng(0).permutation(row_count)
    calibration_count = min(row_count // 2, MAX_CALIBRATION_ROWS) if needs_calibration else 0
    batch_size = max(MAX_BATCH_ELEMENTS // math.prod(description.input_shape), 1)

    def load_batches(row_indices: NDArray[np.int64]) -> list[Tensor]:
        starts = range(0, len(row_indices), batch_size)
        batches = (samples[row_indices[start : start + batch_size]] for start in starts)
        return [torch.tensor(batch.astype(description.input_dtype)) for batch in batches]

    return DataSample(
        load_batches(indices[:calibration_count]),
        load_batches(indices[calibration_count:][:MAX_COMPARISON_ROWS]),
    )


def measure_agreement(
    actual: NDArray[Any], expected: NDArray[Any], description: Description
) -> Agreement:
    errors = (np.abs(actual - expected) / np.array(description.target_std or [1.0])).max(1)
    same_predictions = None
    if description.multilabel:
        same_predictions = float(((actual > 0.5) == (expected > 0.5)).all(1).mean())
    elif description.classes is not None:
        same_predictions = float((actual.argmax(1) == expected.argmax(1)).mean())
    return Agreement(len(errors), same_predictions, float(errors.mean()), float(errors.max()))
