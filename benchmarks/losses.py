"""Compare the quantile and Poisson losses with those of scikit-learn's boosting, both untuned."""

import functools

import numpy as np
from scipy.stats import gmean
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingRegressor

import adactflow
from benchmarks.peers import TrainTestSplit, load_split
from benchmarks.timing import ResultTable, print_table

# The suite's regression tables, except one with more levels than boosting accepts.
TABLE_NAMES = (
    "ames_housing",
    "cps1988_wages",
    "cpu_activity",
    "energy_efficiency",
    "hotel_rates",
    "insurance_expenses",
    "power_plant",
    "used_fiat_500",
)
MAX_TRAINING_ROWS = 2000
QUANTILES = (0.1, 0.9)


def predict_with_both(split: TrainTestSplit, **loss_arguments: object) -> np.ndarray:
    """Return the test predictions of the default model and of boosting, as (2, rows)."""
    x_train, y_train = split.x_train[:MAX_TRAINING_ROWS], split.y_train[:MAX_TRAINING_ROWS]
    as_categories = dict.fromkeys(split.text_columns, "category")
    x_train, x_test = x_train.astype(as_categories), split.x_test.astype(as_categories)
    model_classes = adactflow.TableRegressor, HistGradientBoostingRegressor
    models = [model_class(random_state=0, **loss_arguments) for model_class in model_classes]
    return np.stack([model.fit(x_train, y_train).predict(x_test) for model in models])


def compare_losses() -> ResultTable:
    yield ["table", "pinball ratio", "coverage", "boosting's coverage", "deviance ratio"]
    rows = []
    for name in TABLE_NAMES:
        split = load_split(name)
        y = split.y_test.to_numpy()
        low, high = (predict_with_both(split, loss="quantile", quantile=q) for q in QUANTILES)
        pinball = np.zeros(2)
        for quantile, predictions in zip(QUANTILES, (low, high), strict=True):
            pinball += [metrics.mean_pinball_loss(y, p, alpha=quantile) for p in predictions]
        compute_deviance = functools.partial(metrics.mean_poisson_deviance, y)
        deviance = list(map(compute_deviance, predict_with_both(split, loss="poisson")))
        coverage = ((low <= y) & (y <= high)).mean(1)
        rows.append([pinball[0] / pinball[1], *coverage, deviance[0] / deviance[1]])
        yield [name, *(f"{value:.2f}" for value in rows[-1])]
    yield ["**geometric mean**", *(f"{value:.2f}" for value in gmean(rows))]


if __name__ == "__main__":
    print_table(compare_losses())
