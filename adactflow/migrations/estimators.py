"""Open the pickled estimators, predictors and explanations of releases up to 0.8."""

from typing import Any

from sklearn.base import RegressorMixin

RENAMED_ESTIMATOR_ATTRIBUTES = {"_sample": "_training_sample", "_is_flat": "_has_1d_target"}


class PlainTuple:
    """Unpickles a named tuple as a plain one."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


class DiscardedState:
    """Receives the state of an object that `Predictor` now rebuilds from its module."""


PICKLED_NAMES: dict[str, object] = {
    "adactflow.data.labels.Labels": DiscardedState,
    "adactflow.data.tables.encoder.Encoder": DiscardedState,
    "adactflow.data.tables.schema.Levels": PlainTuple,
}


def upgrade_estimator_state(state: dict[str, Any], estimator_class: type) -> dict[str, Any]:
    """Return an estimator's pickled `state` with the current attributes."""
    state = {RENAMED_ESTIMATOR_ATTRIBUTES.get(name, name): value for name, value in state.items()}
    if "_training_sample" in state:
        state["_explanation"] = {"sample": state.pop("_training_sample")}
    if issubclass(estimator_class, RegressorMixin):
        return {"loss": "squared_error", "quantile": None} | state
    return state


def upgrade_explanation_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Explanation` for its pickled `state`, which used to hold rows."""
    if "_sample" in state:
        return {"predictor": state["_predictor"], "sample": state["_sample"]}
    return state
