"""Target encoding: the effects of levels and words in an additive ridge model of the targets.

The model has a term for every column, so that a level's effect excludes what the other columns
explain. It is fitted by backfitting, and each term's penalty is selected on held-out rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.linear_model import Ridge

from adactflow.data.batches import Indices
from adactflow.data.tabular.parsing import FloatArray, Mask

MAX_ENCODED_TARGETS = 16
FOLD_COUNT, SELECTION_FOLD_COUNT = 10, 3
FOLD_SEED = 0x5EED_F01D  # unlike 0, not a seed that may have generated the data
PENALTIES = (1e4, 300.0, 30.0, 10.0, 3.0, 1.0, 0.1)  # in rows of mean weight
SWEEP_COUNT = 3
MIN_Z_SCORE = 2.0  # of the correlation between a term's held-out predictions and the targets


class TrainingTargets(NamedTuple):
    """What the encoder needs of the training rows. Every array has one element per row."""

    targets: NDArray[Any]  # class indices, or an array of (rows, targets)
    group_ids: Indices  # rows with equal IDs are held out together
    weights: FloatArray
    is_identifiable: Mask  # if not, a row's weight counts independent observations

    @classmethod
    def create_unweighted(cls, targets: NDArray[Any], group_ids: Indices) -> Self:
        return cls(targets, group_ids, np.ones(len(targets)), np.ones(len(targets), bool))


class Term(NamedTuple):
    """A column's part of the model: for each level, the sum of the effects of its indicators."""

    codes: NDArray[np.integer[Any]]  # each row's level
    indicators: sparse.csr_array | None = None  # (levels, effects); by default the identity
    effect_names: Sequence[str] = ()

    def sum_by_level(self, residuals: FloatArray, weights: FloatArray) -> FloatArray:
        """Return each level's weight, followed by its weighted sum of each target's residuals."""
        return np.stack([np.bincount(self.codes, weights * v) for v in (1, *residuals.T)], 1)

    def fit(self, level_sums: FloatArray, penalty: float) -> FloatArray:
        """Return the ridge coefficients, with shape (effects, targets)."""
        totals, sums = level_sums[:, :1].clip(0), level_sums[:, 1:]
        if (matrix := self.indicators) is None:
            return sums / (totals + penalty)
        if np.diff(matrix.indptr).max() == 1:  # the normal equations are diagonal
            return matrix.T @ sums / (matrix.T @ totals + penalty)
        ridge = Ridge(penalty, fit_intercept=False, solver="sparse_cg", tol=1e-3)
        ridge.fit(matrix, sums / np.where(totals > 0, totals, np.inf), totals[:, 0])
        return ridge.coef_.reshape(sums.shape[1], -1).T

    def select_penalty(self, level_sums: FloatArray, held_out_sums: FloatArray) -> float:
        """Lower the penalty until the held-out squared error rises."""
        totals, sums = held_out_sums[:, :1], held_out_sums[:, 1:]
        best_error, best_penalty = np.inf, PENALTIES[0]
        for penalty in PENALTIES:
            predictions = self.predict(self.fit(level_sums - held_out_sums, penalty))
            error = np.sum(predictions * (predictions * totals - 2 * sums))  # plus a constant
            if error >= best_error:
                break
            best_error, best_penalty = error, penalty
        return best_penalty

    def predict(self, effects: FloatArray) -> FloatArray:
        """Return the prediction for each level."""
        return effects if self.indicators is None else self.indicators @ effects


class FittedTerm(NamedTuple):
    effects: dict[str, list[float]]  # fitted on all rows
    out_of_fold: FloatArray  # (rows, targets); unlike `effects`, it has no row's own target


def fit_terms[Key](
    terms: Mapping[Key, Term], covariates: list[Term], training: TrainingTargets, selects: bool
) -> dict[Key, FittedTerm]:
    """Fit `terms` beside the `covariates`, and if `selects`, omit those that predict nothing."""
    if not terms:
        return {}
    unit = training.weights.mean()
    weights = training.weights / unit
    # Holding out a row holds out one observation, or all of its copies.
    held_out_weights = np.where(training.is_identifiable, weights, np.minimum(weights, 1 / unit))
    group_count = training.group_ids.max() + 1
    fold_by_group = np.random.default_rng(FOLD_SEED).permutation(group_count) % FOLD_COUNT
    folds = fold_by_group[training.group_ids]
    selection_weights = held_out_weights * (folds < min(SELECTION_FOLD_COUNT, group_count - 1))

    residuals = _standardize_targets(training.targets, weights)
    effects: dict[int, FloatArray] = {}
    penalties: dict[int, float] = {}
    for index, term in [*enumerate([*terms.values(), *covariates])] * SWEEP_COUNT:
        if index in effects:
            residuals += term.predict(effects[index])[term.codes]
        sums = term.sum_by_level(residuals, weights)
        penalties[index] = term.select_penalty(
            sums, term.sum_by_level(residuals, selection_weights)
        )
        effects[index] = term.fit(sums, penalties[index])
        residuals -= term.predict(effects[index])[term.codes]

    indexed_terms = [*enumerate(terms.values())]
    targets = residuals + sum(term.predict(effects[i])[term.codes] for i, term in indexed_terms)
    out_of_fold = np.empty((len(terms), *targets.shape))
    for fold in np.unique(folds):
        fold_weights = weights - held_out_weights * (folds == fold)
        residuals, predictions = targets.copy(), np.zeros_like(out_of_fold)
        for index, term in indexed_terms * min(SWEEP_COUNT, len(terms)):
            residuals += predictions[index]
            fold_effects = term.fit(term.sum_by_level(residuals, fold_weights), penalties[index])
            predictions[index] = term.predict(fold_effects)[term.codes]
            residuals -= predictions[index]
        out_of_fold[:, folds == fold] = predictions[:, folds == fold]

    fitted = {}
    residuals = targets - out_of_fold.sum(0)
    for index, (key, term) in enumerate(terms.items()):
        products = weights * (out_of_fold[index] * (residuals + out_of_fold[index])).sum(1)
        standard_error = np.sqrt(products**2 @ (held_out_weights / weights))
        if not selects or products.sum() > MIN_Z_SCORE * standard_error:
            effects_by_name = dict(zip(term.effect_names, effects[index].tolist(), strict=True))
            fitted[key] = FittedTerm(effects_by_name, out_of_fold[index])
    if len(fitted) < len(terms):
        return fit_terms({key: terms[key] for key in fitted}, covariates, training, selects)
    return fitted


def _standardize_targets(targets: NDArray[Any], weights: FloatArray) -> FloatArray:
    """Return the first targets, or indicators of the most frequent classes, standardized."""
    if targets.ndim == 1:
        classes = np.argsort(-np.bincount(targets, weights), kind="stable")
        targets = targets[:, None] == classes[: 1 if len(classes) == 2 else MAX_ENCODED_TARGETS]
    values = targets[:, :MAX_ENCODED_TARGETS].astype(np.float64)
    values -= np.average(values, 0, weights)
    std = np.sqrt(np.average(values**2, 0, weights))
    return values / np.where(std > 0, std, 1)
