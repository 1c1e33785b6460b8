"""Infer the task type from the targets, encode them, and match labels across files."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from adactflow.errors import UsageError, format_list

TaskType = Literal["classification", "multilabel", "regression"]

MAX_CLASS_COUNT = 10_000
# These patterns match the result of `normalize_column_name`.
LABEL_NAME_PATTERN = re.compile(
    r"(.* )?(class|label|categor(y|ie)|type|digit|code|id|cluster|group)e?s?( .*)?"
)
QUANTITY_NAME_PATTERN = re.compile(
    r"(n|num|number|no) .*|"
    r"(.* )?(count|visit|age|year|day|score|rating|quantity|total|price)s?( .*)?"
)
MIN_ROWS_PER_CLASS = 2
# Integers with more distinct values than this are classes only if their counts are balanced.
MAX_UNBALANCED_CLASS_COUNT = 10
MAX_BALANCED_COUNT_RATIO = 1.2
# This many evenly spaced integers are a rating, unless they count up from 0 or 1.
MIN_RATING_LEVEL_COUNT = 5

BOOLEAN_SYNONYMS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d{1,3})?")
TRAILING_PERIOD_PATTERN = re.compile(r"(?<=\w)\.$")


def normalize_column_name(name: str) -> str:
    """Return lower-case words: `customerID` and `Customer_id` both give "customer id"."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", separated.lower()))


def normalize_label(label: Any) -> str:
    """Return one key for York and YORK, for 02134, 2134 and 2134.0, and for true, yes and 1."""
    text = unicodedata.normalize("NFC", str(label)).casefold()
    if text.isdecimal():  # It may have more digits than a float holds.
        return text.lstrip("0") or "0"
    if NUMBER_PATTERN.fullmatch(text):
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else repr(value)
    return BOOLEAN_SYNONYMS.get(text, text)


def normalize_spelling(label: str) -> str:
    """Return `label` without full-width letters and without a period after its last word."""
    return TRAILING_PERIOD_PATTERN.sub("", unicodedata.normalize("NFKC", label))


class LabelIndex:
    """Looks up classes or category levels, even after a spreadsheet has reformatted them."""

    def __init__(self, labels: Iterable[Any]) -> None:
        self.index_by_label = {str(label): index for index, label in enumerate(labels)}
        self.index_by_normalized_label: dict[str, int] = {}
        for label, index in self.index_by_label.items():
            key = normalize_label(normalize_spelling(label))
            is_ambiguous = key in self.index_by_normalized_label
            self.index_by_normalized_label[key] = -1 if is_ambiguous else index

    def find_index(self, label: Any) -> int:
        """Return the index of the exact match, or of the only normalized match, or else -1."""
        index = self.index_by_label.get(str(label))
        if index is None:
            key = normalize_label(normalize_spelling(str(label)))
            return self.index_by_normalized_label.get(key, -1)
        return index


def encode_targets(
    split_targets: list[NDArray[Any]],
    task: TaskType | None,
    classes: list[Any] | None = None,
    name: str = "",
) -> tuple[list[NDArray[Any]], list[Any] | None]:
    """Encode the targets of several splits consistently.

    Args:
        split_targets: The raw targets of each split.
        task: The task type, or None to infer it from the values and from `name`.
        classes: A trained model's class labels, whose order is then kept.
        name: The name of the target column or array.

    Returns:
        Class indices or (rows, targets) floats for each split, and the class labels or None. With
        "multilabel", the floats are 0 or 1, and each of their columns is a class.
    """
    targets = np.concatenate([values.reshape(len(values), -1) for values in split_targets])
    if task in (None, "classification") and is_indicator_matrix(targets):
        if is_one_hot(targets):
            targets = targets.argmax(1, keepdims=True)
        elif classes is None:
            task = "multilabel"
    if task is None:
        task = "classification" if _is_class_column(targets, name) else "regression"
    boundaries = np.cumsum([len(values) for values in split_targets[:-1]], dtype=int)
    if task == "regression":
        if targets.dtype.kind not in "biuf":
            raise UsageError(f"Regression needs numeric targets, got dtype {targets.dtype}.")
        return np.split(targets.astype(np.float64), boundaries), None
    if task == "multilabel":
        check_binary_targets(targets)
        classes = list(range(targets.shape[1])) if classes is None else classes
        if len(classes) != targets.shape[1]:
            raise UsageError(f"The targets have {targets.shape[1]} labels, not {len(classes)}.")
        return np.split(targets.astype(np.float32), boundaries), classes

    if targets.shape[1] != 1:
        raise UsageError(f"Classification needs one label per row, got {targets.shape[1]}.")
    labels = targets[:, 0].astype(str) if targets.dtype.kind == "S" else targets[:, 0]
    if labels.dtype.kind == "f" and np.abs(labels).max() < 2**53 and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if classes is not None:
        return np.split(encode_labels(labels, classes), boundaries), classes
    distinct_labels, indices = np.unique(labels, return_inverse=True)
    if not 2 <= len(distinct_labels) <= MAX_CLASS_COUNT:
        raise UsageError(
            f"Classification needs 2 to {MAX_CLASS_COUNT} classes, but the targets have "
            f"{len(distinct_labels)}. Check them, or set data.task to regression."
        )
    return np.split(indices.astype(np.int64), boundaries), distinct_labels.tolist()


def encode_labels(labels: NDArray[Any], classes: list[Any]) -> NDArray[np.int64]:
    """Return the index in `classes` of each of the `labels`."""
    distinct_labels, inverse = np.unique(labels, return_inverse=True)
    indices = list(map(LabelIndex(classes).find_index, distinct_labels.tolist()))
    if -1 in indices:
        raise UsageError(
            f"The class {distinct_labels.tolist()[indices.index(-1)]!r} is not among the training "
            f"classes ({format_list(list(map(str, classes)))}). Rename or remove it."
        )
    return np.array(indices, np.int64)[inverse]


def is_indicator_matrix(targets: NDArray[Any]) -> bool:
    """Return whether `targets`, of shape (rows, columns), have several columns of 0 or 1."""
    is_numeric_matrix = targets.shape[1] > 1 and targets.dtype.kind in "biuf"
    return is_numeric_matrix and bool(np.isin(targets, (0, 1)).all())


def is_one_hot(indicators: NDArray[Any]) -> bool:
    return bool((indicators.sum(1) == 1).all())


def check_binary_targets(targets: NDArray[Any]) -> None:
    invalid = targets[~np.isin(targets, (0, 1))] if targets.dtype.kind in "biuf" else targets
    if invalid.size:
        raise UsageError(f"Multi-label targets must be 0 or 1, got {invalid.flat[0].item()!r}.")


def _is_class_column(targets: NDArray[Any], name: str) -> bool:
    """Apply the heuristic that the data guide documents, which is the same for every format."""
    if targets.shape[1] != 1:
        return False
    if targets.dtype.kind in "bSU":
        return True
    values, counts = np.unique(targets, return_counts=True)
    if (values != values.round()).any() or len(targets) < MIN_ROWS_PER_CLASS * len(values):
        return False
    if len(values) == 2 or LABEL_NAME_PATTERN.fullmatch(normalize_column_name(name)):
        return True
    if QUANTITY_NAME_PATTERN.fullmatch(normalize_column_name(name)):
        return False
    spacings = np.unique(np.diff(values))
    is_enumeration = values[0] in (0, 1) and spacings.tolist() == [1]
    if len(values) <= MAX_UNBALANCED_CLASS_COUNT:
        is_rating = len(spacings) == 1 and len(values) >= MIN_RATING_LEVEL_COUNT
        return is_enumeration or not is_rating
    return bool(is_enumeration and counts.max() <= MAX_BALANCED_COUNT_RATIO * counts.min())
