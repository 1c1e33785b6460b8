"""Cross-validate the default tabular model and untuned gradient boosting on the same folds."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import adactflow
from adactflow.data import Table
from benchmarks.timing import ResultTable, print_table

DATA_DIRECTORY = Path(os.environ.get("TABLES", Path(__file__).parents[2] / "shared/data/tables"))
FOLD_COUNT = 10


class DatasetFile(NamedTuple):
    file_name: str
    target: str
    evaluated_fold_count: int = FOLD_COUNT


class FoldResult(NamedTuple):
    """An error is the percentage misclassified, or the MSE summed over the targets."""

    error: float
    boosting_error: float
    seconds: float


DATASETS = {
    "concrete": DatasetFile("Concrete_Data.xls", "-1"),
    "wine": DatasetFile("winequality-white.csv", "quality"),
    "twod": DatasetFile("twod.csv", "t1,t2,t3,t4,t5,t6,t7"),
    "gongtrn": DatasetFile("gongtrn.csv", "class"),
    "california": DatasetFile("california_housing.csv", "median_house_value"),
    "covertype": DatasetFile("covertype_100k.csv.gz", "Cover_Type", evaluated_fold_count=2),
    "auto-mpg": DatasetFile("auto-mpg.csv", "mpg"),
    "energy": DatasetFile("ENB2012_data.xlsx", "Y1,Y2"),
    "superconductors": DatasetFile("superconduct_subset500.csv", "critical_temp"),
}
SKLEARN_LOADERS = {
    "diabetes": datasets.load_diabetes,
    "breast-cancer": datasets.load_breast_cancer,
    "digits": datasets.load_digits,
}


def compute_boosting_error(data: Table) -> float:
    x_train, y_train = data.splits["train"]
    x_test, y_test = data.splits["test"]
    if data.description.classes is not None:
        classifier = HistGradientBoostingClassifier(random_state=0).fit(x_train, y_train)
        return 100 - 100 * classifier.score(x_test, y_test)
    predictions = [
        HistGradientBoostingRegressor(random_state=0).fit(x_train, column).predict(x_test)
        for column in y_train.T
    ]
    return ((np.stack(predictions, 1) - y_test) ** 2).sum(1).mean()


def evaluate_fold(path: Path, target: str, fold_index: int, run_directory: Path) -> FoldResult:
    data = Table(str(path), target, val_fraction=0, fold=(fold_index, FOLD_COUNT))
    trainer = {"default_root_dir": run_directory}
    run = adactflow.fit("table", data=data, trainer=trainer, verbose=False)
    if "test_accuracy" in run.metrics:
        error = 100 - 100 * run.metrics["test_accuracy"]
    else:
        error = run.metrics["test_mse"] * data.description.outputs
    return FoldResult(error, compute_boosting_error(data), run.seconds)


def cross_validate(names: list[str], temporary_directory: Path) -> ResultTable:
    yield ["table", "default", "boosting", "folds won", "seconds a fold"]
    for name in names:
        if name in DATASETS:
            dataset = DATASETS[name]
            path = DATA_DIRECTORY / dataset.file_name
        else:
            dataset = DatasetFile(name, target="-1")
            path = temporary_directory / name
            np.savetxt(path, np.column_stack(SKLEARN_LOADERS[name](return_X_y=True)), delimiter=",")
        results = [
            evaluate_fold(path, dataset.target, fold_index, temporary_directory)
            for fold_index in range(dataset.evaluated_fold_count)
        ]
        mean = FoldResult(*np.mean(results, 0))
        win_count = sum(result.error < result.boosting_error for result in results)
        yield [
            name,
            f"{mean.error:.4g}",
            f"{mean.boosting_error:.4g}",
            f"{win_count} of {len(results)}",
            f"{mean.seconds:.1f}",
        ]


def main() -> None:
    names = [*DATASETS, *SKLEARN_LOADERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print_table(cross_validate(arguments.names, Path(directory)))


if __name__ == "__main__":
    main()
