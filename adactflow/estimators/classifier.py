"""The scikit-learn classifier. Pickles name this module."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from adactflow.data.targets import MAX_CLASS_COUNT
from adactflow.errors import UsageError
from adactflow.estimators.base import TableEstimator, select_samples, select_validation_samples


class TableClassifier(ClassifierMixin, TableEstimator):
    """The default model for tables, as a scikit-learn classifier with calibrated probabilities.

    Args:
        columns: Types by column name or position, which replace the inferred ones: "number",
            "category", "date" or "drop".
        activation: The plugin name of the activation that is applied to the inputs.
        hidden: The width of the hidden layers. The default depends on the size of the data.
        members: The number of networks in the ensemble. The default depends on the data's size.
        max_iter: The maximum number of iterations, each of which is a series of minibatches and
            one validation. Early stopping ends training within thirty.
        random_state: The seed of the initial weights.
        class_weight: Weights by label, or "balanced". They also shift the probabilities.

    Example:
        >>> classifier = adactflow.TableClassifier().fit(x.numpy(), x[:, 0].numpy() > 0)
        >>> probabilities = classifier.predict_proba(x.numpy())
    """

    def __init__(
        self,
        *,
        columns: Mapping[str | int, str] | None = None,
        activation: str = "adact",
        hidden: int | None = None,
        members: int | None = None,
        max_iter: int = 100,
        random_state: Any = 0,
        class_weight: Mapping[Any, float] | str | None = None,
    ) -> None:
        super().__init__(
            columns=columns,
            activation=activation,
            hidden=hidden,
            members=members,
            max_iter=max_iter,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train on all the rows.

        Args:
            X: A pandas or polars frame, a mapping of columns, records or an array. It can contain
                text, dates and missing values.
            y: A label for each row, of any one type.
            sample_weight: The weight of each row. A weight of 2 stands for two such rows.
            groups: A group for each row, such as a patient ID. Early stopping then holds out
                whole groups.
            X_val: Rows for early stopping and calibration. Then none of `X` is held out.
            y_val: Their labels.
            sample_weight_val: Their weights.

        Returns:
            This estimator.
        """
        train = select_samples(X, y, sample_weight, _convert_labels, groups=groups)
        validation = select_validation_samples(X_val, y_val, sample_weight_val, _convert_labels)
        labels, class_indices = np.unique(train.targets, return_inverse=True)
        if len(labels) < 2:
            raise UsageError("y has only one class in the rows with a weight; it needs two.")
        if len(labels) > MAX_CLASS_COUNT:
            raise UsageError(
                f"y has {len(labels):,} classes, and the limit is {MAX_CLASS_COUNT:,}. For a "
                "numeric target, use TableRegressor."
            )
        class_weights = compute_class_weight(
            self.class_weight, classes=labels, y=train.targets, sample_weight=train.weights
        )
        if class_weights.min() < 0 or not 0 < class_weights.max() < np.inf:
            raise UsageError(f"class_weight must be positive and finite, got {self.class_weight}.")
        if validation is not None:
            validation = validation._replace(targets=_find_classes(validation.targets, labels))
        # A checkpoint can hold only plain values, so labels such as dates are stored as text.
        classes = [c if isinstance(c, str | int | float) else str(c) for c in labels.tolist()]
        train = train._replace(targets=class_indices)
        self._fit_model(train, validation, y, classes, class_weights)
        self.classes_ = labels
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Predict each class's probability.

        Args:
            X: As in `fit`, or one record. Columns are matched by name; extra ones are ignored.

        Returns:
            A row for each row of `X`, with a column for each of `classes_`.
        """
        probabilities = self._predict_outputs(X)
        # The network computes in float32, and scikit-learn expects a sum of 1 in float64.
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the most probable class.

        Args:
            X: As in `predict_proba`.

        Returns:
            A label for each row, of the type that `y` had.
        """
        class_indices = self._predict_outputs(X).argmax(1)
        return self.classes_[class_indices]


def _convert_labels(y: Any, name: str) -> NDArray[Any]:
    labels = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name=name), warn=True)
    check_classification_targets(labels)
    return labels


def _find_classes(validation_labels: NDArray[Any], classes: NDArray[Any]) -> NDArray[np.int64]:
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    try:
        return np.array([index_by_label[label] for label in validation_labels.tolist()])
    except KeyError as error:
        raise UsageError(f"y_val has the class {error.args[0]!r}, which y lacks.") from None
