"""Explain a table model by each column's permutation importance and partial dependence."""

import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from adactflow.data.tabular.pipeline import TrainingSample
from adactflow.data.tabular.schema import CategoricalColumn, DecodedColumn
from adactflow.deploy.predictor import Predictor, get_output_names
from adactflow.errors import UsageError, check_choice
from adactflow.migrations.estimators import upgrade_explanation_state
from adactflow.threads import use_one_thread

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TOTAL_IMPORTANCE_ROWS = 20_000  # predictions for all columns together
MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_ROWS = 16, 500  # for each column
EFFECT_ROWS = 100
MAX_STORED_EFFECTS = 32
MAX_EFFECT_POINTS, MAX_EFFECT_LEVELS = 17, 12


class Effect(NamedTuple):
    """A column's partial dependence: the mean prediction with the column set to each value.

    Attributes:
        values: Numbers in the column's original units, dates, or its most frequent levels.
            Free text has none.
        predictions: Targets in their original units, or class probabilities, with shape
            (values, outputs).
        shares: The fraction of the training rows that is nearest to each value.
    """

    values: NDArray[Any]
    predictions: NDArray[np.float64]
    shares: NDArray[np.float64]


class Explanation:
    """A table model's behaviour on a sample of its training rows. It does not show causation.

    Attributes:
        columns: The names of the table's columns in order, without the targets.

    Example:
        >>> explanation = run.explain()
        >>> ranked = explanation.columns[explanation.importances.argsort()[::-1]]
        >>> values, predictions, shares = explanation.effect(ranked[0])
    """

    def __init__(
        self,
        predictor: Predictor,
        sample: TrainingSample | None = None,
        importances: NDArray[np.float64] | None = None,
        effects: Mapping[str, tuple[Any, ...]] | None = None,
    ) -> None:
        """Take either the `sample` to compute on, or the results that `summarize` returned."""
        if not predictor.description.columns:
            raise UsageError("Only a model that was trained on a table has columns to explain.")
        self._predictor = predictor
        self._encoder = predictor.encoder
        schemas = predictor.encoder.schemas
        self.columns = np.array([s.name for s in schemas if s.column_type != "target"])
        self._table = {
            name: CategoricalColumn(*column) if isinstance(column, tuple) else column
            for name, column in (sample or {}).items()
        }
        self._effects = {name: Effect(*effect) for name, effect in (effects or {}).items()}
        if importances is not None:
            self.importances = importances

    def __getstate__(self) -> dict[str, Any]:
        return {"predictor": self._predictor, **self.summarize()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Explanation.__init__(self, **upgrade_explanation_state(state))

    def summarize(self) -> dict[str, Any]:
        """Return the importances and the main columns' effects as plain data, without any row."""
        names = self._rank_columns()[:MAX_STORED_EFFECTS]
        effects = {name: tuple(self.effect(name)) for name in names}
        return {"importances": self.importances, "effects": effects}

    @functools.cached_property
    def _features(self) -> NDArray[Any]:
        return self._encoder.encode(
            self._table, slice(None), self._predictor.description.input_dtype
        )

    @functools.cached_property
    def importances(self) -> NDArray[np.float64]:
        """For each column, the change in the predictions when it is shuffled. They sum to 1."""
        row_count = TOTAL_IMPORTANCE_ROWS // len(self._encoder.input_schemas)
        features = self._features[: np.clip(row_count, MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_ROWS)]
        baseline = self._predict_outputs(features)
        scale = self._predictor.description.target_std or 1
        changes = dict.fromkeys(self.columns, 0.0)
        for name, feature_slice in self._encoder.feature_slices.items():
            shuffled = features.copy()
            # The sample is in random order, so shifting a column by one row shuffles it.
            shuffled[:, feature_slice] = np.roll(features[:, feature_slice], 1, 0)
            difference = (self._predict_outputs(shuffled) - baseline) / scale
            changes[name] = np.sqrt(np.square(difference).mean())
        return np.array(list(changes.values())) / (sum(changes.values()) or 1)

    def effect(self, column: str) -> Effect:
        """Compute a column's partial dependence, from its 1st to its 99th percentile.

        Args:
            column: The name of a column that the model uses.

        Returns:
            The values, the mean prediction at each, and the distribution of the training rows.
        """
        check_choice("column", column, self._encoder.input_schemas)
        if column in self._effects:
            return self._effects[column]
        if not self._table:
            raise UsageError(
                f"A pickle keeps the effects of only {MAX_STORED_EFFECTS} columns, and not that of "
                f"{column!r}. Pass some rows to the estimator's explain(X)."
            )
        schema = self._encoder.input_schemas[column]
        grid, fractions = _build_grid(self._table[column], schema.known_levels)
        if isinstance(grid, CategoricalColumn):
            values = np.array([grid.levels[code] for code in grid.codes], str)
        elif schema.column_type == "date":
            values = np.round(grid * (24 * 60)).astype("datetime64[m]")
        else:
            values = grid
        features = np.repeat(self._features[None, :EFFECT_ROWS], len(values), 0)
        grid_features = np.transpose(self._encoder.encode_column(column, grid))
        features[:, :, self._encoder.feature_slices[column]] = grid_features[:, None]
        outputs = self._predict_outputs(features.reshape(-1, features.shape[2]))
        predictions = outputs.reshape(*features.shape[:2], outputs.shape[1]).mean(1)
        self._effects[column] = Effect(values, predictions, fractions)
        return self._effects[column]

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot the importances, and the effects of the most important columns.

        Args:
            path: A .png, .pdf or .svg file to save the figure to.

        Returns:
            The Matplotlib figure.
        """
        from adactflow.plotting import figures
        from adactflow.plotting.summaries import (
            MAX_EFFECT_PANELS,  # Matplotlib is slow to import
            plot_column_effects,
        )

        importances = dict(zip(self.columns.tolist(), self.importances, strict=True))
        ranked_names = self._rank_columns()
        effects = {name: self.effect(name) for name in ranked_names[:MAX_EFFECT_PANELS]}
        description = self._predictor.description
        is_classifier = description.classes is not None
        figure = plot_column_effects(
            {name: importances[name] for name in ranked_names},
            {name: effect for name, effect in effects.items() if len(effect.values)},
            get_output_names(description) if is_classifier else description.target_names,
            is_classifier,
        )
        if path is not None:
            figures.save_figure(figure, os.fspath(path))
        return figure

    def _rank_columns(self) -> list[str]:
        """Return the names of the columns that the model uses, the most important first."""
        importances = dict(zip(self.columns.tolist(), self.importances, strict=True))
        return sorted(self._encoder.input_schemas, key=lambda name: -importances[name])

    def _predict_outputs(self, features: NDArray[Any]) -> NDArray[np.float64]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), use_one_thread():
            return self._predictor.module(torch.tensor(features)).double().numpy()


def _build_grid(
    column: DecodedColumn, known_levels: list[str]
) -> tuple[DecodedColumn, NDArray[np.float64]]:
    """Return the values at which to compute an effect, and the fraction of rows nearest each."""
    if isinstance(column, CategoricalColumn):
        # Any other level, such as a name or a sentence, could identify its row.
        counts = column.count_rows() * np.isin(column.levels, ["", *known_levels])
        level_count = min(MAX_EFFECT_LEVELS, int(np.count_nonzero(counts)))
        codes = np.argsort(-counts, kind="stable")[:level_count].astype(np.int32)
        return CategoricalColumn(column.levels, codes), counts[codes] / len(column.codes)
    present = column[~np.isnan(column)].astype(np.float64)
    grid = np.unique(present)
    if len(grid) > MAX_EFFECT_POINTS:
        low, high = np.quantile(present, [0.01, 0.99])
        grid = np.unique(np.linspace(low, high, MAX_EFFECT_POINTS))
    nearest_indices = np.searchsorted((grid[1:] + grid[:-1]) / 2, present)
    return grid, np.bincount(nearest_indices, minlength=len(grid)) / len(column)
