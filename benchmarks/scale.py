"""Compare the default tabular model with CatBoost on large tables, untuned and on one thread."""

import argparse
from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn import datasets

from benchmarks.peers import TrainTestSplit, evaluate_adactflow, evaluate_catboost, split_table
from benchmarks.tables import DATA_DIRECTORY, DATASETS
from benchmarks.timing import ResultTable, print_table

SEED = 0


def split_arrays(x: np.ndarray, y: np.ndarray, test_size: int) -> TrainTestSplit:
    return split_table(pd.DataFrame(x).add_prefix("x").assign(target=y), test_size, len(x))


def make_smooth_regression(train_size: int, column_count: int, test_size: int) -> TrainTestSplit:
    """Sample Friedman's first function, which uses five columns, with noise of deviation 1."""
    x, y = datasets.make_friedman1(train_size + test_size, column_count, noise=1, random_state=SEED)
    return split_arrays(x, y, test_size)


def make_threshold_classification(train_size: int, test_size: int) -> TrainTestSplit:
    """Sample two noisy classes that depend on thresholds in skewed columns, which favors trees."""
    generator = np.random.default_rng(SEED)
    x = generator.lognormal(size=(train_size + test_size, 10))
    logits = generator.logistic(size=len(x))
    for _ in range(30):
        columns = generator.choice(10, 2, replace=False)
        thresholds = generator.lognormal(size=2)
        logits += generator.normal() * (x[:, columns] > thresholds).all(1)
    return split_arrays(x, np.where(logits > np.median(logits), "yes", "no"), test_size)


def make_multiclass_classification(split_size: int, class_count: int) -> TrainTestSplit:
    x, y = datasets.make_classification(
        2 * split_size,
        n_features=10,
        n_informative=8,
        n_classes=class_count,
        n_clusters_per_class=1,
        class_sep=2,
        random_state=SEED,
    )
    return split_arrays(x, np.char.add("class ", y.astype(str)), split_size)


def load_covertype() -> TrainTestSplit:
    dataset = DATASETS["covertype"]
    table = pd.read_csv(DATA_DIRECTORY / dataset.file_name).sample(frac=1, random_state=SEED)
    labels = "type " + table.pop(dataset.target).astype(str)
    return split_table(table.assign(target=labels), 10_000, len(table))


SPLIT_FACTORIES: dict[str, Callable[[], TrainTestSplit]] = {
    "smooth-5k": lambda: make_smooth_regression(5000, 10, 1_000_000),
    "smooth-100k": lambda: make_smooth_regression(100_000, 10, 1_000_000),
    "steps-100k": lambda: make_threshold_classification(100_000, 100_000),
    "covertype": load_covertype,
    "smooth-1m": lambda: make_smooth_regression(1_000_000, 10, 1_000_000),
    "steps-1m": lambda: make_threshold_classification(1_000_000, 100_000),
    "2000-columns": lambda: make_smooth_regression(1000, 2000, 2000),
    "200-classes": lambda: make_multiclass_classification(6000, 200),
}


def compare_with_catboost(names: list[str]) -> ResultTable:
    header = ["table"]
    for metric in ("error", "seconds to fit", "seconds to predict"):
        header += [metric, "CatBoost's"]
    yield header
    evaluate_adactflow(make_smooth_regression(100, 10, 100))  # loads the kernels
    for name in names:
        split = SPLIT_FACTORIES[name]()
        results = evaluate_adactflow(split), evaluate_catboost(split)
        yield [
            name,
            *(f"{result.error:.4g}" for result in results),
            *(f"{result.fit_seconds:.1f}" for result in results),
            *(f"{result.predict_seconds:.1f}" for result in results),
        ]


def main() -> None:
    names = list(SPLIT_FACTORIES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=names, default=names)
    print_table(compare_with_catboost(parser.parse_args().names))


if __name__ == "__main__":
    main()
