"""Dataset metadata: the shapes, labels and training statistics that a model needs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from adactflow import distributed
from adactflow.data.targets import TaskType
from adactflow.errors import UsageError

# Statistics are computed in chunks of about this many values, which bounds the float64 copy.
STATISTICS_CHUNK_SIZE = 2**20
# Float32 rounds away the variation of a column whose mean is more standard deviations from 0.
MAX_FLOAT32_MEAN_TO_STD_RATIO = 1e3
# Outliers move a column's mean and deviation by at most these multiples of its typical spread.
MAX_CENTER_SHIFT, MAX_STD_RATIO = 100, 1e20
SPREAD_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class Description:
    """Dataset metadata. Checkpoints store the fields by name, so all are plain values."""

    input_shape: list[int]
    input_mean: list[float]  # per feature, or per channel of an image
    input_std: list[float]
    pixels: bool  # whether the inputs are 8-bit images
    classes: list[Any] | None  # the user's labels by class index; None for regression
    target_mean: list[float]
    target_std: list[float]
    rows: int = 0  # the number of training rows
    indicators: list[int] = field(default_factory=list)  # features with at most two values
    input_names: list[str] = field(default_factory=list)
    target_names: list[str] = field(default_factory=list)
    columns: list[dict[str, Any]] = field(default_factory=list)  # a table's column schemas
    decimal: str | None = None  # a table's decimal separator
    keypoints: bool = False  # whether the targets are (x, y) pairs, as fractions of the input size
    keeps_copies_together: bool = False  # whether copies of a row are in one split
    class_shares: list[float] = field(default_factory=list)  # fractions of the training rows
    keeps_proportions: bool = True  # whether images are padded rather than stretched
    interpolation: str = "bilinear"  # the name of a Pillow resampling filter
    value_scales: dict[str, float] = field(default_factory=dict)  # by dtype, above 8 bits
    multilabel: bool = False  # whether a row has a 0 or 1 for each class, instead of one class
    non_negative_targets: list[bool] | None = None  # for each target, in the training rows
    crop_pct: float | None = None  # the fraction of an image's side that a center crop keeps
    vocabulary_size: int = 0  # of a text's tokenizer; `input_shape` is then [context length]
    tokenizer: dict[str, Any] | None = field(default=None, repr=False)  # None for bytes
    text_digest: str = ""  # identifies the training text
    # The training rows' `statistics`, if the means and deviations above are those of `init_from`.
    training_statistics: list[list[float]] | None = None

    @property
    def is_text(self) -> bool:
        return self.vocabulary_size > 0

    @property
    def takes_image_files(self) -> bool:
        return bool(self.pixels or self.value_scales) and self.input_shape[0] in (1, 3)

    @property
    def outputs(self) -> int:
        """The number of network outputs: one per token, class or target."""
        if self.is_text:
            return self.vocabulary_size
        return len(self.target_mean if self.classes is None else self.classes)

    @property
    def task(self) -> TaskType:
        if self.classes is None:
            return "regression"
        return "multilabel" if self.multilabel else "classification"

    @property
    def statistics(self) -> list[list[float]]:
        """The means and standard deviations that identify the training rows."""
        scaling = [self.input_mean, self.input_std, self.target_mean, self.target_std]
        return self.training_statistics or scaling

    @property
    def input_dtype(self) -> type:
        """The smallest floating-point type that represents the inputs accurately."""
        return np.float64 if needs_float64(self.input_mean, self.input_std) else np.float32

    def is_compatible_with(self, other: "Description") -> bool:
        """Return whether a model trained on this data can run on the data of `other`."""
        names = "input_shape", "pixels", "outputs", "classes", "input_names", "keypoints", "task"
        return all(getattr(self, name) == getattr(other, name) for name in (*names, "is_text"))

    def has_same_statistics(self, other: "Description") -> bool:
        pairs = zip(self.statistics, other.statistics, strict=True)
        return all(len(a) == len(b) and np.allclose(a, b, rtol=1e-9, atol=1e-12) for a, b in pairs)

    def __str__(self) -> str:
        shape = "x".join(map(str, self.input_shape))
        if self.is_text:
            unit = f"tokens of {self.tokenizer['name']}" if self.tokenizer else "bytes"
            return f"language modeling with a context of {shape} {unit}"
        if self.keypoints:
            return f"regression of {self.outputs // 2} keypoint(s) on {shape} inputs"
        if self.classes is None:
            return f"regression of {self.outputs} target(s) on {shape} inputs"
        if self.multilabel:
            return f"multi-label classification of {shape} inputs with {self.outputs} labels"
        return f"classification of {shape} inputs into {self.outputs} classes"


def compute_description(
    inputs: NDArray[Any], targets: NDArray[Any], classes: list[Any] | None, **fields: Any
) -> Description:
    """Describe training rows with features or channels on axis 1. `fields` sets further fields."""
    input_mean, input_std = _compute_mean_and_std(inputs)
    target_mean: list[float] = []
    target_std: list[float] = []
    class_fractions: list[float] = []
    if classes is not None:
        class_fractions = (_count_classes(targets, len(classes)) / len(targets)).tolist()
    else:
        # Keypoint targets end with the image's width and height, which are not predicted.
        predicted_targets = targets[:, :-2] if fields.get("keypoints") else targets
        target_mean, target_std = _compute_mean_and_std(predicted_targets)
        if not fields.get("keypoints"):
            fields["non_negative_targets"] = (targets.min(0) >= 0).tolist()
    fields.setdefault("rows", len(targets))
    fields.setdefault("multilabel", classes is not None and targets.ndim == 2)
    return Description(
        input_shape=list(inputs.shape[1:]),
        input_mean=input_mean,
        input_std=input_std,
        pixels=inputs.ndim == 4 and inputs.dtype == np.uint8,
        classes=classes,
        target_mean=target_mean,
        target_std=target_std,
        indicators=_find_indicator_columns(inputs),
        class_shares=class_fractions,
        **fields,
    )


def compute_canonical_order(description: Description) -> torch.Tensor | None:
    """Return an order of a table's features that is independent of the file's column order."""
    if not description.columns:
        return None
    names = map(str.casefold, description.input_names)
    sort_keys = list(zip(description.input_mean, description.input_std, names, strict=True))
    return torch.tensor(sorted(range(len(sort_keys)), key=sort_keys.__getitem__))


def needs_float64(mean: ArrayLike, std: ArrayLike) -> bool:
    """Return whether any non-constant column has a `mean` too large for its `std` in float32."""
    magnitude, spread = np.abs(mean), np.asarray(std)
    is_varying = spread > 1e-14 * magnitude
    return bool((is_varying & (magnitude > MAX_FLOAT32_MEAN_TO_STD_RATIO * spread)).any())


def measure_class_fractions(
    target_batches: Iterable[torch.Tensor], class_count: int
) -> list[float]:
    """Return the fraction of all ranks' rows in each class. Every rank must call this."""
    class_counts, row_count = np.zeros(class_count), 0
    for targets in target_batches:
        class_counts += _count_classes(targets.cpu().numpy(), class_count)
        row_count += len(targets)
    total_counts = np.sum(distributed.all_gather(class_counts), 0)
    return (total_counts / sum(distributed.all_gather(row_count))).tolist()


def _count_classes(targets: NDArray[Any], class_count: int) -> NDArray[Any]:
    """Count class indices, or add up a column for each class."""
    if targets.ndim == 2:
        return targets.sum(0, dtype=np.float64)
    if not 0 <= targets.min() <= targets.max() < class_count:
        raise UsageError(
            f"The class indices range from {targets.min()} to {targets.max()}. Number the "
            f"{class_count} classes from 0, or use float targets for regression."
        )
    return np.bincount(targets, minlength=class_count)


def _find_indicator_columns(inputs: NDArray[Any]) -> list[int]:
    def has_two_values_at_most(values: NDArray[Any]) -> NDArray[np.bool_]:
        return ((values == values.min(0)) | (values == values.max(0))).all(0)

    if inputs.ndim != 2:
        return []
    candidates = np.flatnonzero(has_two_values_at_most(inputs[:1000]))
    return [int(column) for column in candidates if has_two_values_at_most(inputs[:, column])]


def _compute_mean_and_std(values: NDArray[Any]) -> tuple[list[float], list[float]]:
    """Return both for each index of axis 1. A constant gets a standard deviation of 1."""
    reduced_axes = (0, *range(2, values.ndim))
    count = values.size // values.shape[1]
    # Subtracting the first value avoids cancellation, and gives a constant exactly zero variance.
    first_index = (slice(1), slice(None)) + (slice(1),) * (values.ndim - 2)
    origin = values[first_index].astype(np.float64)
    sums, square_sums = np.zeros((2, values.shape[1]))
    for chunk in np.array_split(values, min(len(values), 1 + values.size // STATISTICS_CHUNK_SIZE)):
        shifted = np.subtract(chunk, origin, order="C")
        sums += shifted.sum(reduced_axes)
        square_sums += np.square(shifted, out=shifted).sum(reduced_axes)
    std = np.sqrt(np.maximum(square_sums / count - (sums / count) ** 2, 0))
    mean = origin.ravel() + sums / count
    if values.ndim == 2:
        mean, std = _limit_outlier_influence(values, mean, std)
    return mean.tolist(), np.where(std > 0, std, 1).tolist()


def _limit_outlier_influence(
    values: NDArray[Any], mean: NDArray[Any], std: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Keep a cell such as 1e12 from making its column's other values equal in float32."""
    sample = values[:: 1 + len(values) // SPREAD_SAMPLE_SIZE].astype(np.float64)
    median = np.median(sample, 0)
    distances = np.sort(np.abs(sample - median), 0)
    # The spread is the median of the nonzero distances, so that a sparse column has one too.
    middle_indices = (np.count_nonzero(distances == 0, 0) + len(sample) - 1) // 2
    spread = distances[middle_indices, np.arange(len(median))]
    spread[spread == 0] = np.inf
    max_shift = MAX_CENTER_SHIFT * spread
    return mean.clip(median - max_shift, median + max_shift), np.fmin(std, MAX_STD_RATIO * spread)
