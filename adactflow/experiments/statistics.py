"""Paired differences, with confidence intervals that cover folds, seeds and test rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

CONFIDENCE_LEVEL = 0.95
# With fewer test rows, the estimate of their variance is too uncertain for an interval.
MIN_TEST_ROWS = 10
MIN_RELATIVE_MARGIN = 1e-9  # a smaller margin is rounding error


class ScoredTestRows(NamedTuple):
    """The score of each test row of one run. Their mean is the run's score."""

    scores: NDArray[np.float64]
    # Equal targets show that two runs were tested on the same rows. None if the rows are unknown,
    # in which case `scores` holds only the run's score.
    targets: NDArray[Any] | None


class PairedDifference(NamedTuple):
    mean: float
    margin: float  # half the interval's width; infinite if there are too few runs or rows

    @property
    def is_significant(self) -> bool:
        return abs(self.mean) > self.margin


RunsByFoldAndSeed = Mapping[tuple[int, int], ScoredTestRows]
RunPair = tuple[ScoredTestRows, ScoredTestRows]  # of a variant and of the baseline


def compute_paired_difference(
    runs: RunsByFoldAndSeed, baseline: RunsByFoldAndSeed, fold_count: int, binary_range: float = 0
) -> PairedDifference | None:
    """Return the mean score of `runs` minus that of `baseline`, or None if no runs pair up.

    Args:
        runs: The runs of a variant.
        baseline: The runs of the baseline.
        fold_count: The number of folds that the rows were split into.
        binary_range: If each row is either correct or incorrect, the difference of those scores.
    """
    pairs_by_fold: dict[int, list[RunPair]] = {}
    for fold, seed in sorted(runs.keys() & baseline.keys()):
        pairs_by_fold.setdefault(fold, []).append((runs[fold, seed], baseline[fold, seed]))
    if not pairs_by_fold:
        return None
    folds = list(pairs_by_fold.values())
    differences = [[a.scores.mean() - b.scores.mean() for a, b in pairs] for pairs in folds]
    # Seeds share their fold's rows, so each fold is one sample. With one fold, each seed is.
    samples = np.array(differences[0] if fold_count == 1 else [np.mean(d) for d in differences])
    row_count = sum(min(len(run.scores) for run in pairs[0]) for pairs in folds)
    has_rows = all(run.targets is not None for pairs in folds for run in pairs[0])
    mean = float(samples.mean())
    if len(samples) < 2 or (has_rows and row_count < MIN_TEST_ROWS):
        return PairedDifference(mean, math.inf)

    row_margin = 0.0
    if has_rows:
        row_variance = _compute_row_variance(folds, row_count, binary_range)
        row_margin = _compute_t_quantile(row_count) * math.sqrt(row_variance / row_count)
    # Nadeau and Bengio's correction for the training rows that the folds share.
    correction = 1 / (fold_count - 1) if fold_count > 1 else 0
    variance_of_mean = samples.var(ddof=1) * (1 / len(samples) + correction)
    sample_margin = _compute_t_quantile(len(samples)) * math.sqrt(variance_of_mean)
    # Seeds keep the test rows, so the variances add. Folds vary them, but can agree by chance.
    margin = (math.hypot if fold_count == 1 else max)(sample_margin, row_margin)
    if margin < MIN_RELATIVE_MARGIN * abs(mean):  # runs that ignore the seed are a single sample
        return PairedDifference(mean, math.inf)
    return PairedDifference(mean, margin)


def compute_row_aucs(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return a value for each row, whose mean is the AUC and whose standard error is DeLong's."""
    ranks = stats.rankdata(scores)
    row_aucs = np.empty(len(scores))
    for is_member in (is_positive, ~is_positive):
        # For each row of one class, the fraction of the other class that scores lower.
        fractions = (ranks[is_member] - stats.rankdata(scores[is_member])) / np.sum(~is_member)
        placements = fractions if is_member is is_positive else 1 - fractions
        auc = placements.mean()
        row_aucs[is_member] = auc + (placements - auc) / is_member.mean()
    return row_aucs


def _compute_row_variance(
    folds: Sequence[Sequence[RunPair]], row_count: int, binary_range: float
) -> float:
    """Return the variance of one test row's difference in score."""
    if all(map(_has_same_test_rows, folds)):
        differences = [np.mean([a.scores - b.scores for a, b in pairs], 0) for pairs in folds]
        if binary_range:
            # One win and one loss keep the variance positive when all the rows agree.
            differences.append(np.array([binary_range, -binary_range]))
        return np.concatenate(differences).var(ddof=1)
    variances = [a.scores.var() + b.scores.var() for pairs in folds for a, b in pairs]
    return float(np.mean(variances)) + 2 * binary_range**2 / row_count


def _has_same_test_rows(pairs: Sequence[RunPair]) -> bool:
    targets: list[Any] = [run.targets for pair in pairs for run in pair]
    return all(np.array_equal(values, targets[0]) for values in targets)


def _compute_t_quantile(sample_count: int) -> float:
    return stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, sample_count - 1)
