"""The default model against known truths, linear models and boosting, on generated tables."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance

from adactflow import TableClassifier, TableRegressor

TEST_ROW_COUNT = 3000
FAST = {"members": 4, "max_iter": 8}


def generate_linear_table(seed):
    """Return inputs with random distributions and units, a linear score, and a training size."""
    generator = np.random.default_rng(seed)
    row_count = int(generator.choice([200, 500, 1000]))
    size = row_count + TEST_ROW_COUNT
    samplers = [
        lambda: generator.normal(size=size),
        lambda: generator.uniform(size=size),
        lambda: generator.lognormal(0, 0.7, size),
        lambda: generator.poisson(2, size),
        lambda: generator.random(size) < 0.1,
    ]
    column_count = generator.integers(3, 12)
    x = np.stack([samplers[i]() for i in generator.integers(5, size=column_count)], 1).astype(float)
    x = (x - x.mean(0)) / x.std(0)
    x[:, 1] += x[:, 0]
    score = x @ (generator.normal(size=column_count) * (np.arange(column_count) % 3 < 2))
    units = 10.0 ** generator.integers(-4, 6, column_count)
    return x, units, score / score.std(), row_count, generator


@pytest.mark.parametrize("seed", range(3))
def test_regressor_is_close_to_linear_regression_on_linear_data(seed):
    x, units, score, n, generator = generate_linear_table(seed)
    y = 100 + score + generator.choice([0.2, 1]) * generator.normal(size=len(x))
    expected = LinearRegression().fit(x[:n], y[:n]).score(x[n:], y[n:])
    actual = TableRegressor().fit(x[:n] * units, y[:n]).score(x[n:] * units, y[n:])
    assert actual > expected - 0.04


@pytest.mark.parametrize("seed", range(3, 6))
def test_classifier_is_close_to_logistic_regression_on_linear_data(seed):
    x, units, score, n, generator = generate_linear_table(seed)
    y = generator.random(len(x)) < special.expit(2 * score - generator.choice([0, 2]))
    expected = log_loss(y[n:], LogisticRegression().fit(x[:n], y[:n]).predict_proba(x[n:]))
    model = TableClassifier().fit(x[:n] * units, y[:n])
    assert log_loss(y[n:], model.predict_proba(x[n:] * units)) < expected + 0.04


@pytest.mark.parametrize("outlier", [1e12, -1e25])
def test_outlier_does_not_erase_its_column(outlier):
    x = np.random.default_rng(0).normal(size=(1000, 2))
    y = x @ [3, 1]
    x[7, 0] = outlier
    assert TableRegressor(**FAST).fit(x[:500], y[:500]).score(x[500:], y[500:]) > 0.98


def test_largest_rows_of_skewed_column_are_not_clamped():
    x = np.random.default_rng(0).lognormal(0, 1.5, (600, 1))
    assert (x.max() - x.mean()) / x.std() > 10
    largest = np.sort(x, 0)[-3:]
    predictions = TableRegressor(**FAST).fit(x, 1.2 * x[:, 0]).predict(largest)
    np.testing.assert_allclose(predictions, 1.2 * largest[:, 0], rtol=0.1)


def test_steady_trend_continues_for_bounded_distance():
    generator = np.random.default_rng(0)
    time, load = generator.uniform(size=(2, 600))
    y = 10 * time + 5 * np.minimum(load, 0.5) + generator.normal(0, 0.1, 600)
    model = TableRegressor(**FAST).fit(np.c_[time, 7 * time, load], y - 50)
    rows = [[1.5, 10.5, 0.8], [-1, -7, 0.8], [0.5, 3.5, 2]]
    np.testing.assert_allclose(model.predict(rows) + 50, [17.5, -7.5, 7.5], atol=1)
    assert np.abs(model.predict([[1e20, 1e20, -1e20], [-1e9, 1e9, 0]]) + 50).max() < 40


def test_only_non_negative_target_is_bounded_below():
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = np.maximum(x[:, 0], 0)
    predictions = TableRegressor(members=2, max_iter=2).fit(x, np.c_[y, y - 1]).predict(x)
    assert predictions[:, 0].min() == 0
    assert predictions[:, 1].min() < -1


@pytest.mark.parametrize("quantile", [0.1, 0.9])
def test_quantile_covers_as_stated_and_beats_boosting(quantile):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1500 + TEST_ROW_COUNT, 4))
    y = 2 * x[:, 0] + (0.3 + np.abs(x[:, 1])) * generator.normal(size=len(x))
    actual, boosted = (
        model.set_params(loss="quantile", quantile=quantile)
        .fit(x[:1500], y[:1500])
        .predict(x[1500:])
        for model in (
            TableRegressor(members=8, hidden=16, max_iter=6),
            HistGradientBoostingRegressor(),
        )
    )
    assert np.mean(y[1500:] <= actual) == pytest.approx(quantile, abs=0.03)
    losses = [mean_pinball_loss(y[1500:], p, alpha=quantile) for p in (actual, boosted)]
    assert losses[0] < losses[1]


def test_poisson_is_unbiased_and_beats_boosting():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1000 + TEST_ROW_COUNT, 4))
    y = generator.poisson(np.exp(0.8 * x[:, 0] + np.sin(2 * x[:, 1])))
    actual, boosted = (
        model.set_params(loss="poisson").fit(x[:1000], y[:1000]).predict(x[1000:])
        for model in (TableRegressor(**FAST), HistGradientBoostingRegressor())
    )
    assert actual.mean() == pytest.approx(y[1000:].mean(), rel=0.08)
    assert mean_poisson_deviance(y[1000:], actual) < mean_poisson_deviance(y[1000:], boosted)


def test_poisson_fits_targets_that_vary_little_about_their_mean():
    x = np.random.default_rng(0).uniform(-1, 1, (600, 2))
    y = 500 + 5 * np.sin(3 * x[:, 0]) * x[:, 1]
    model = TableRegressor(loss="poisson", **FAST).fit(x[:400], y[:400])
    assert model.score(x[400:], y[400:]) > 0.97


@pytest.mark.parametrize("form", ["counts", "fractions", "repeats"])
def test_frequency_table_gives_rates_of_its_cells(form):
    cells = pd.DataFrame({"a": list("ppqqrr") * 2, "b": list("uv") * 6})
    labels = np.repeat([0, 1], 6)
    counts = np.array([270, 20, 40, 160, 150, 10, 30, 180, 160, 40, 150, 90])
    model = TableClassifier(**FAST)
    if form == "repeats":
        model.fit(cells.loc[cells.index.repeat(counts)], labels.repeat(counts))
    else:
        model.fit(cells, labels, counts if form == "counts" else counts / counts.sum())
    expected = counts[6:] / (counts[:6] + counts[6:])
    np.testing.assert_allclose(model.predict_proba(cells[:6])[:, 1], expected, atol=0.1)


def test_rows_of_negligible_weight_have_negligible_effect():
    x = np.random.default_rng(0).normal(size=(3000, 3))
    is_current = np.arange(3000) < 300
    y = np.where(is_current, x[:, 0] * x[:, 1], 100 * x[:, 2])
    model = TableRegressor(**FAST).fit(x, y, np.where(is_current, 1, 1e-12))
    assert model.score(x[300:], x[300:, 0] * x[300:, 1]) > 0.8


def test_validation_set_calibrates_quantile_and_decides_when_to_stop():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(600, 2))
    y = x[:, 0] + generator.normal(size=600)
    model = TableRegressor(loss="quantile", quantile=0.8, members=2, max_iter=3)
    model.fit(x[:300], y[:300], X_val=x[300:], y_val=y[300:] + 5)
    assert np.mean(y[300:] + 5 <= model.predict(x[300:])) == pytest.approx(0.8, abs=0.01)

    labels = x[:, 0] > 0
    weights = np.where(np.arange(600) < 300, 1, 1e-6)
    noisy_labels = np.where(weights == 1, generator.random(600) < 0.5, labels)
    clean, noisy = (
        TableClassifier(members=2, max_iter=3).fit(x, labels, X_val=x, **arguments)
        for arguments in ({"y_val": labels}, {"y_val": noisy_labels, "sample_weight_val": weights})
    )
    assert noisy.predict_proba(x).max(1).mean() < 0.65 < 0.9 < clean.predict_proba(x).max(1).mean()
