import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from adactflow.experiments.statistics import (
    ScoredTestRows,
    compute_paired_difference,
    compute_row_aucs,
)


def make_runs(scores_by_run):
    return {
        key: ScoredTestRows(np.array(scores, float), np.arange(len(scores)))
        for key, scores in scores_by_run.items()
    }


def compute_scipy_margin(values):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return (high - low) / 2


def test_interval_over_folds_is_corrected_t_interval():
    differences = np.array([0.5, 0.1, 0.4, -0.2, 0.7])
    scores = {(f, seed): [differences[f] + seed - 0.5] * 9 for f in range(5) for seed in (0, 1)}
    baseline = make_runs(dict.fromkeys(scores, [0] * 9))
    expected_margin = compute_scipy_margin(differences) * (1 + 5 / 4) ** 0.5
    assert compute_paired_difference(make_runs(scores), baseline, 5) == pytest.approx(
        (0.3, expected_margin)
    )


def test_interval_of_one_fold_combines_seeds_and_test_rows():
    row_effects = np.random.default_rng(0).normal(size=40)
    seed_effects = np.array([0.1, 0.3, -0.4])
    scores = {(0, seed): row_effects + effect for seed, effect in enumerate(seed_effects)}
    baseline = make_runs(dict.fromkeys(scores, [0] * 40))
    expected = np.hypot(compute_scipy_margin(row_effects), compute_scipy_margin(seed_effects))
    difference = compute_paired_difference(make_runs(scores), baseline, 1)
    assert difference.margin == pytest.approx(expected)


def test_interval_without_rows_is_t_interval_over_seeds_and_needs_variation():
    def compute_difference(scores):
        runs, baseline = (
            {(0, seed): ScoredTestRows(np.array([v]), None) for seed, v in enumerate(values)}
            for values in (scores, [0.0] * 3)
        )
        return compute_paired_difference(runs, baseline, 1)

    expected_margin = compute_scipy_margin([0.1, 0.2, 0.6])
    assert compute_difference([0.1, 0.2, 0.6]) == pytest.approx((0.3, expected_margin))
    assert not compute_difference([0.1, 0.1, 0.1]).is_significant


def test_row_aucs_match_sklearn_auc_and_delong_variance():
    generator = np.random.default_rng(0)
    is_positive = generator.random(2000) < 0.1
    scores = (generator.normal(size=2000) + is_positive).round(1)  # with ties
    row_aucs = compute_row_aucs(scores, is_positive)
    assert row_aucs.mean() == pytest.approx(roc_auc_score(is_positive, scores))
    wins = (1 + np.sign(scores[is_positive, None] - scores[~is_positive])) / 2
    expected = sum(wins.mean(axis).var() / len(wins.mean(axis)) for axis in (0, 1))
    assert row_aucs.var() / len(scores) == pytest.approx(expected)


@pytest.mark.parametrize("fold_count", [1, 3])
@pytest.mark.parametrize("row_count", [3, 12, 60])
def test_false_positive_rate_for_equal_deterministic_models(fold_count, row_count):
    generator = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(200):
        runs, baseline = (
            make_runs({(f, seed): scores[f] for f in range(fold_count) for seed in (0, 1)})
            for scores in 100 * (generator.random((2, fold_count, row_count)) < 0.7)
        )
        difference = compute_paired_difference(runs, baseline, fold_count, binary_range=100)
        false_positive_count += difference.is_significant
    assert false_positive_count <= 14
