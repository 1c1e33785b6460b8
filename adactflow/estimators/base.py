"""The base class of `TableRegressor` and `TableClassifier`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted

from adactflow.checkpoints import (
    Checkpoint,
    CheckpointMetadata,
    ModelConfig,
    StoredData,
    write_checkpoint,
)
from adactflow.data.tabular.errors import suggest_options
from adactflow.data.tabular.pipeline import sample_training_rows
from adactflow.data.tabular.reading import get_column_names
from adactflow.data.tabular.schema import decode_categories
from adactflow.data.tabular.sources import convert_to_arrow, is_record_list, open_table
from adactflow.deploy.explanation import Explanation
from adactflow.deploy.inputs import decode_table
from adactflow.deploy.predictor import Predictor
from adactflow.errors import UsageError, check_count
from adactflow.estimators.training import (
    WeightedSamples,
    build_table_task,
    encode_samples,
    ignore_caller_context,
    train_task,
)
from adactflow.migrations.estimators import upgrade_estimator_state
from adactflow.run.config import sources
from adactflow.tasks.factory import restore_task


class TableEstimator(BaseEstimator):
    """Holds the fitted model as a checkpoint. The subclasses document the arguments."""

    def __init__(
        self,
        *,
        columns: Mapping[str | int, str] | None = None,
        activation: str = "adact",
        hidden: int | None = None,
        members: int | None = None,
        max_iter: int = 100,
        random_state: Any = 0,
    ) -> None:
        self.columns = columns
        self.activation = activation
        self.hidden = hidden
        self.members = members
        self.max_iter = max_iter
        self.random_state = random_state

    @property
    def feature_importances_(self) -> NDArray[np.float64]:
        """Each column's permutation importance. They sum to 1."""
        return self.explain().importances

    def explain(self, X: Any = None) -> Explanation:
        """Return the columns' importances and effects.

        Args:
            X: The rows to compute them on. The default is a sample of the training rows. A pickle
                holds none of those, but keeps the importances and the main columns' effects.
        """
        check_is_fitted(self)
        if X is None:
            return self._explanation
        source = open_table(self._validate_new_table(X), list(self._explanation.columns))
        table, _ = decode_table(source, self._predictor.description, self._predictor.encoder)
        sample = sample_training_rows(table, np.arange(source.estimated_row_count))
        return Explanation(self._predictor, sample)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint for `adactflow.load` and the command line.

        Args:
            path: The file to write, such as "model.ckpt".
        """
        check_is_fitted(self)
        write_checkpoint(self._checkpoint, os.fspath(path))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_checkpoint" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds only plain data, so that it names no internal class.
        state = dict(super().__getstate__())
        if self.__sklearn_is_fitted__():
            state["_checkpoint"] = self._checkpoint.to_dict()
            state["_explanation"] = self._explanation.summarize()
            del state["_predictor"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_estimator_state(state, type(self)))
        if self.__sklearn_is_fitted__():
            self._checkpoint = Checkpoint.from_dict(vars(self)["_checkpoint"], "The pickle")
            self._predictor = Predictor(restore_task(self._checkpoint))
            self._explanation = Explanation(self._predictor, **vars(self)["_explanation"])

    def _fit_model(
        self,
        train: WeightedSamples,
        validation: WeightedSamples | None,
        y: Any,
        classes: list[Any] | None = None,
        class_weights: NDArray[np.float64] | None = None,
    ) -> None:
        """Train, and set the fitted attributes only if that succeeds. `y` names the targets."""
        check_count("max_iter", self.max_iter)
        config = self._build_model_config()
        source = open_table(train.table)
        if validation is not None:
            _check_column_count("X_val", validation.table, source.column_count, self)
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        target_count = 1 if classes else train.targets.shape[1]
        target_names = _choose_target_names(y, target_count, get_column_names(source))
        with ignore_caller_context(), suggest_options("columns"):
            train = train._replace(table=source)
            data = encode_samples(train, validation, self.columns or {}, target_names, classes)
            task = build_table_task(config, data.description, int(seed))
            iteration_count = train_task(task, data, class_weights, self.max_iter)
            predictor = Predictor(task)
        stored_data = StoredData("Table", {"path": "<DataFrame>", "target": target_names})
        metadata = CheckpointMetadata(config, data.description, stored_data)

        self._checkpoint = Checkpoint(metadata, task.state_dict())
        self._predictor = predictor
        self._explanation = Explanation(predictor, data.training_sample)
        self.n_iter_ = iteration_count
        self.n_features_in_ = source.column_count
        self.__dict__.pop("feature_names_in_", None)
        if source.header is not None:
            self.feature_names_in_ = np.array(source.header, object)

    def _build_model_config(self) -> ModelConfig:
        """Return the model of the shipped `table` config, with this estimator's arguments."""
        defaults = sources.read_config("table").get_section("model")
        is_default_activation = self.activation == defaults["activation"]
        sizes = {"hidden": self.hidden, "members": self.members}
        # A parameter search can pass NumPy scalars, which a checkpoint cannot hold.
        sizes = {k: int(v) if isinstance(v, np.integer) else v for k, v in sizes.items()}
        return ModelConfig(
            backbone=defaults["backbone"],
            backbone_args=sizes,
            activation=None if self.activation is None else str(self.activation),
            activation_args=defaults["activation_args"] if is_default_activation else {},
            optimizer=defaults["optimizer"],
        )

    def _validate_new_table(self, X: Any) -> Any:
        X = _validate_table(X, min_row_count=1)
        _check_column_count("X", X, self.n_features_in_, self)
        return X

    def _predict_outputs(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        with ignore_caller_context():
            return self._predictor.predict_outputs(self._validate_new_table(X))


def select_samples(
    X: Any,
    y: Any,
    sample_weight: Any,
    convert_targets: Callable[[Any, str], NDArray[Any]],
    suffix: str = "",
    groups: Any = None,
) -> WeightedSamples:
    """Check the arguments whose names end in `suffix`, and return the rows that have a weight.

    `convert_targets` takes `y` and its name, and returns an array.
    """
    if y is None:
        raise UsageError(f"fit requires y{suffix} to be passed, but the target y{suffix} is None.")
    if X is None:
        raise UsageError(f"fit requires X{suffix} to be passed with y{suffix}.")
    table = _validate_table(X, min_row_count=2)
    # scikit-learn's checks cannot read every form of table, so they get an array of its size.
    row_placeholder = np.empty(open_table(table).estimated_row_count)
    targets = convert_targets(y, f"y{suffix}")
    check_consistent_length(row_placeholder, targets, groups)
    weights = _check_sample_weight(sample_weight, row_placeholder, ensure_non_negative=True)
    row_indices = np.flatnonzero(weights)
    if len(row_indices) < 2:
        raise UsageError(f"sample_weight{suffix} must be above zero for at least two rows.")
    if groups is not None:
        groups = decode_categories("groups", convert_to_arrow(groups), [""]).codes[row_indices]
        if len(np.unique(groups)) < 2:
            raise UsageError("groups has only one value, so no group can be held out; omit it.")
    return WeightedSamples(table, row_indices, targets[row_indices], weights[row_indices], groups)


def select_validation_samples(
    X: Any, y: Any, sample_weight: Any, convert_targets: Callable[[Any, str], NDArray[Any]]
) -> WeightedSamples | None:
    if X is None and y is None and sample_weight is None:
        return None
    return select_samples(X, y, sample_weight, convert_targets, "_val")


def _check_column_count(name: str, table: Any, expected: int, estimator: TableEstimator) -> None:
    if isinstance(table, np.ndarray) and table.shape[1] != expected:
        raise UsageError(
            f"{name} has {table.shape[1]} features, but {type(estimator).__name__} is expecting "
            f"{expected} features as input."
        )


def _validate_table(X: Any, min_row_count: int) -> Any:
    """Return a table with column names as it is, and apply scikit-learn's checks to any other."""
    is_frame = hasattr(X, "__arrow_c_stream__") or hasattr(X, "iloc")
    if is_frame or is_record_list(X) or (isinstance(X, Mapping) and not sparse.issparse(X)):
        return X
    if isinstance(X, list | tuple):
        X = np.array(X, object)  # otherwise, one text cell would turn every cell into text
    return check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=min_row_count)


def _choose_target_names(y: Any, target_count: int, input_names: list[str]) -> list[str]:
    """Return the names that `y` has, or generated ones if they are absent or name inputs."""
    names = [str(name) for name in getattr(y, "columns", [getattr(y, "name", None)]) if name]
    if len(set(names) - set(input_names)) == target_count:
        return names
    stem = "target_" if any(name.startswith("target") for name in input_names) else "target"
    return [stem] if target_count == 1 else [f"{stem} {index}" for index in range(target_count)]
