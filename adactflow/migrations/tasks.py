"""Open a `Classifier` or `Regressor` that a release up to 0.7 pickled."""

from typing import Any

from torch import nn

from adactflow.data.metadata import Description
from adactflow.optim.config import OptimizerConfig
from adactflow.tasks.classifier import Classifier
from adactflow.tasks.model import EvaluationResult, Standardize
from adactflow.tasks.regressor import KeypointRegressor, Regressor


def _create_legacy_class(task_class: type[nn.Module]) -> type:
    """Return a class whose instances become `task_class` when their old state is unpickled."""

    def restore_state(task: nn.Module, state: dict[str, Any]) -> None:
        state["_batch_scores"] = state.pop("_batches")
        state["_buffers"]["feature_order"] = state["_buffers"].pop("order")
        state["_non_persistent_buffers_set"].add("feature_order")
        task.__class__ = task_class
        task.__setstate__(state)

    return type(task_class.__name__, (task_class,), {"__setstate__": restore_state})


_OLD_PACKAGE = "adactflow.training.modules"
PICKLED_NAMES: dict[str, object] = {
    "adactflow.data.description.Description": Description,
    f"{_OLD_PACKAGE}.base.Evaluation": EvaluationResult,
    f"{_OLD_PACKAGE}.classifier.Classifier": _create_legacy_class(Classifier),
    f"{_OLD_PACKAGE}.keypoints.KeypointRegressor": _create_legacy_class(KeypointRegressor),
    f"{_OLD_PACKAGE}.optimizer_config.OptimizerConfig": OptimizerConfig,
    f"{_OLD_PACKAGE}.regressor.Regressor": _create_legacy_class(Regressor),
    f"{_OLD_PACKAGE}.scaling.Standardize": Standardize,
}
