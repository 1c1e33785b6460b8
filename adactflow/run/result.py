"""The result of `fit`."""

import dataclasses
from pathlib import Path
from typing import Any

from adactflow.deploy.explanation import Explanation
from adactflow.deploy.predictor import Predictor, create_predictor
from adactflow.errors import UsageError
from adactflow.tasks.base import SupervisedModule


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        metrics: The best epoch's scores, such as "val_loss", "test_accuracy" or "test_rmse".
        constant_metrics: The scores of always predicting the training rows' mean or majority class.
        folder: The directory with the run's config, metrics, checkpoints and figures.
        checkpoint: The best epoch's file, or None if checkpoints were turned off.
        seconds: The duration of training.
        module: The `Classifier` or `Regressor`, whose `network` takes standardised inputs, the
            `LanguageModel`, or your own LightningModule. It has the best epoch's weights, on the
            CPU and in evaluation mode.

    Example:
        >>> run = adactflow.fit("table", data={"path": table, "target": "price"})
        >>> error, prices = run.metrics["test_rmse"], run.predict(table)["prediction"]
    """

    metrics: dict[str, float]
    constant_metrics: dict[str, float] = dataclasses.field(repr=False)
    folder: Path
    checkpoint: Path | None = dataclasses.field(repr=False)
    seconds: float = dataclasses.field(repr=False)
    module: Any = dataclasses.field(repr=False)
    _sample: dict[str, Any] | Explanation = dataclasses.field(
        repr=False
    )  # training rows, for `explain`
    _val_names: frozenset[str] = dataclasses.field(repr=False)  # of the validation's `metrics`

    def __getstate__(self) -> dict[str, Any]:
        """Replace the training rows by their `Explanation`, whose pickle has only aggregates."""
        return vars(self) | {"_sample": self._sample and self.explain()}

    def predict(self, data: Any, **options: Any) -> Any:
        """Predict for new data, as `Predictor.predict` or `TextPredictor.predict` does.

        Args:
            data: A file or a directory, a data frame or mapping of columns, an array, or images.
                For a language model, a prompt.
            **options: A table's `decimal` separator or `sheet`, or a language model's
                `max_new_tokens`, `temperature` and `seed`.

        Returns:
            Columns by name: "prediction", and for classes "probability_LABEL". For a language
            model, the prompt's continuation.
        """
        return self._create_predictor().predict(data, **options)

    def explain(self) -> Explanation:
        """Return a table's column importances and effects, which `columns.png` shows."""
        if isinstance(self._sample, Explanation):
            return self._sample
        return Explanation(self._create_predictor(), self._sample)

    def _create_predictor(self) -> Predictor:
        if not isinstance(self.module, SupervisedModule):
            raise UsageError(
                f"Only {type(self.module).__name__} knows its inputs; call run.module, or pass it "
                "to Trainer.predict."
            )
        return create_predictor(self.module)
