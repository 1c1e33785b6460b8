"""The scikit-learn regressor. Pickles name this module."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from adactflow.checkpoints import ModelConfig
from adactflow.errors import UsageError
from adactflow.estimators.base import TableEstimator, select_samples, select_validation_samples


class TableRegressor(RegressorMixin, TableEstimator):
    """The default model for tables, as a scikit-learn regressor. It needs no tuning or scaling.

    Args:
        columns: Types by column name or position, which replace the inferred ones: "number",
            "category", "date" or "drop".
        activation: The plugin name of the activation that is applied to the inputs.
        hidden: The width of the hidden layers. The default depends on the size of the data.
        members: The number of networks in the ensemble. The default depends on the data's size.
        max_iter: The maximum number of iterations, each of which is a series of minibatches and
            one validation. Early stopping ends training within thirty.
        random_state: The seed of the initial weights.
        loss: "squared_error"; "quantile"; or "poisson", for the mean of counts.
        quantile: The quantile to predict with that loss, between 0 and 1.

    Example:
        >>> regressor = adactflow.TableRegressor().fit(x.numpy(), y.numpy())
        >>> predictions = regressor.predict(x.numpy())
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
        loss: str = "squared_error",
        quantile: float | None = None,
    ) -> None:
        super().__init__(
            columns=columns,
            activation=activation,
            hidden=hidden,
            members=members,
            max_iter=max_iter,
            random_state=random_state,
        )
        self.loss = loss
        self.quantile = quantile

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
            y: One target, or a column for each of several.
            sample_weight: The weight of each row. A weight of 2 stands for two such rows.
            groups: A group for each row, such as a patient ID. Early stopping then holds out
                whole groups.
            X_val: Rows for early stopping and calibration. Then none of `X` is held out.
            y_val: Their targets.
            sample_weight_val: Their weights.

        Returns:
            This estimator.
        """
        train = select_samples(X, y, sample_weight, _convert_targets, groups=groups)
        validation = select_validation_samples(X_val, y_val, sample_weight_val, _convert_targets)
        if validation is not None and validation.targets.shape[1] != train.targets.shape[1]:
            raise UsageError(
                f"y_val has {validation.targets.shape[1]} targets, but y has "
                f"{train.targets.shape[1]}."
            )
        self._fit_model(train, validation, y)
        self._has_1d_target = np.asarray(y).ndim == 1
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """Predict the targets.

        Args:
            X: As in `fit`, or one record. Columns are matched by name; extra ones are ignored.

        Returns:
            A row for each row of `X`, with as many dimensions as `y` had.
        """
        outputs = self._predict_outputs(X)
        return outputs[:, 0] if self._has_1d_target else outputs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def _build_model_config(self) -> ModelConfig:
        quantile = None if self.quantile is None else float(self.quantile)
        config = super()._build_model_config()
        return dataclasses.replace(config, loss=str(self.loss), quantile=quantile)


def _convert_targets(y: Any, name: str) -> NDArray[np.float64]:
    values = check_array(y, dtype=np.float64, ensure_2d=False, input_name=name)
    return values.reshape(len(values), -1)
