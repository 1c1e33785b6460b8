"""Compare the default tabular model with CatBoost and TabM, untuned and on one thread."""

import argparse
import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype
from scipy.stats import gmean
from sklearn import metrics
from threadpoolctl import threadpool_limits

import adactflow
from adactflow import files
from benchmarks.timing import ResultTable, format_ratios, print_table

# Each table is NAME.csv.gz. Its column "target" is numeric for regression, and text otherwise.
SUITE_DIRECTORY = Path(os.environ.get("SUITE", Path(__file__).parents[2] / "shared/data/suite"))
MAX_ROWS_PER_SPLIT = 5000
MAX_TABM_ROWS = 1500  # TabM takes one to two minutes for 1,000 training rows.


class TrainTestSplit(NamedTuple):
    x_train: pd.DataFrame
    y_train: pd.Series
    x_test: pd.DataFrame
    y_test: pd.Series

    @property
    def is_regression(self) -> bool:
        return is_numeric_dtype(self.y_train)

    @property
    def text_columns(self) -> list[str]:
        return list(self.x_train.select_dtypes(exclude=["number", "bool"]))


class EstimatorResult(NamedTuple):
    error: float  # RMSE; 1 - AUC for two classes; log loss for more
    binary_log_loss: float  # NaN unless there are two classes; AUC ignores calibration
    fit_seconds: float  # of CPU time
    predict_seconds: float

    @property
    def total_seconds(self) -> float:
        return self.fit_seconds + self.predict_seconds


def evaluate_adactflow(split: TrainTestSplit, **options: Any) -> EstimatorResult:
    estimator_class = adactflow.TableRegressor if split.is_regression else adactflow.TableClassifier
    return _evaluate_estimator(estimator_class(**options), split)


def evaluate_catboost(split: TrainTestSplit) -> EstimatorResult:
    from catboost import CatBoostClassifier, CatBoostRegressor

    estimator_class = CatBoostRegressor if split.is_regression else CatBoostClassifier
    estimator = estimator_class(
        cat_features=split.text_columns, thread_count=1, silent=True, allow_writing_files=False
    )
    return _evaluate_estimator(estimator, _fill_missing_text(split))


def evaluate_tabm(split: TrainTestSplit) -> EstimatorResult:
    from benchmarks.tabm_estimator import TabMEstimator

    if len(split.x_train) > MAX_TABM_ROWS:
        return EstimatorResult(np.nan, np.nan, np.nan, np.nan)
    return _evaluate_estimator(TabMEstimator(split.text_columns), _fill_missing_text(split))


PEERS: dict[str, Callable[[TrainTestSplit], EstimatorResult]] = {
    "CatBoost": evaluate_catboost,
    "TabM": evaluate_tabm,
}
BASELINES = {**PEERS, "fixed-curves": lambda split: evaluate_adactflow(split, activation="relu")}


def evaluate_baseline(
    baseline_name: str, table_name: str, cache_directory: Path | None
) -> EstimatorResult:
    """Run a baseline, unless it is a peer whose result is in `cache_directory`."""
    if cache_directory is None or baseline_name not in PEERS:
        return BASELINES[baseline_name](load_split(table_name))
    path = cache_directory / f"{baseline_name}-{table_name}.json"
    if not path.exists():
        files.write_file(path, json.dumps(evaluate_baseline(baseline_name, table_name, None)))
    return EstimatorResult(*json.loads(path.read_text()))


def _fill_missing_text(split: TrainTestSplit) -> TrainTestSplit:
    """The peers reject missing values in text columns."""

    def fill_frame(frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(
            **{name: frame[name].fillna("missing").astype(object) for name in split.text_columns}
        )

    return split._replace(x_train=fill_frame(split.x_train), x_test=fill_frame(split.x_test))


def _evaluate_estimator(estimator: Any, split: TrainTestSplit) -> EstimatorResult:
    torch.set_num_threads(1)
    with threadpool_limits(1):
        start_time = time.process_time()
        estimator.fit(split.x_train, split.y_train)
        fit_end_time = time.process_time()
        predict = estimator.predict if split.is_regression else estimator.predict_proba
        predictions = predict(split.x_test)
        seconds = fit_end_time - start_time, time.process_time() - fit_end_time
    if split.is_regression:
        rmse = metrics.root_mean_squared_error(split.y_test, predictions)
        return EstimatorResult(rmse, np.nan, *seconds)
    classes = pd.Index(estimator.classes_)
    likelihoods = predictions[np.arange(len(predictions)), classes.get_indexer(split.y_test)]
    log_loss = -np.log(likelihoods.clip(1e-7)).mean(dtype=np.float64)
    if len(classes) > 2:
        return EstimatorResult(log_loss, np.nan, *seconds)
    auc = metrics.roc_auc_score(split.y_test == classes[1], predictions[:, 1])
    return EstimatorResult(1 - auc, log_loss, *seconds)


def split_table(table: pd.DataFrame, test_size: int, train_size: int) -> TrainTestSplit:
    """Test on the first rows, except those whose class does not occur in the training rows."""
    test = table[:test_size]
    train = table[test_size : test_size + train_size].reset_index(drop=True)
    if not is_numeric_dtype(table.target):
        test = test[test.target.isin(train.target.unique())]
    test = test.reset_index(drop=True)
    return TrainTestSplit(
        train.drop(columns="target"), train.target, test.drop(columns="target"), test.target
    )


def load_split(name: str) -> TrainTestSplit:
    path = SUITE_DIRECTORY / f"{name}.csv.gz"
    table = pd.read_csv(path, low_memory=False, keep_default_na=False, na_values=[""])
    shuffled = table.sample(frac=1, random_state=0)
    return split_table(shuffled, min(len(table) // 4, MAX_ROWS_PER_SPLIT), MAX_ROWS_PER_SPLIT)


def compare_with_baselines(
    names: list[str], baseline_names: list[str], cache_directory: Path | None
) -> ResultTable:
    labels = [f"{metric} over {name}" for name in baseline_names for metric in ("error", "time")]
    yield ["table", "error", "seconds", *labels]
    evaluate_adactflow(load_split(names[0]), max_iter=1)  # loads the kernels
    error_ratios, time_ratios, log_loss_ratios = [], [], []  # by table, then by baseline
    for name in names:
        result = evaluate_adactflow(load_split(name))
        baselines = [evaluate_baseline(b, name, cache_directory) for b in baseline_names]
        error_ratios.append([result.error / b.error for b in baselines])
        time_ratios.append([result.total_seconds / b.total_seconds for b in baselines])
        log_loss_ratios.append([result.binary_log_loss / b.binary_log_loss for b in baselines])
        cells = format_ratios(_interleave(error_ratios[-1], time_ratios[-1]))
        cells = ["" if cell == "nan" else cell for cell in cells]
        yield [name, f"{result.error:.4g}", f"{result.total_seconds:.1f}", *cells]

    table_counts = np.isfinite(error_ratios).sum(0)
    win_counts = np.less(error_ratios, 1).sum(0)
    summaries = {
        "tables won": _interleave(
            [f"{wins} of {count}" for wins, count in zip(win_counts, table_counts, strict=True)],
            np.less(time_ratios, 1).sum(0),
        ),
        "geometric mean; median time": _interleave(
            gmean(error_ratios, nan_policy="omit").round(3), np.nanmedian(time_ratios, 0).round(2)
        ),
        "log loss of two classes": _interleave(
            gmean(log_loss_ratios, nan_policy="omit").round(3), [""] * len(baseline_names)
        ),
    }
    for label, cells in summaries.items():
        yield [f"**{label}**", "", "", *map(str, cells)]


def _interleave(first: Any, second: Any) -> list[Any]:
    return list(itertools.chain.from_iterable(zip(first, second, strict=True)))


def main() -> None:
    names = sorted(path.name.removesuffix(".csv.gz") for path in SUITE_DIRECTORY.glob("*.csv.gz"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=names, default=names)
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--cache", type=Path, help="a directory that keeps the peers' results")
    arguments = parser.parse_args()
    print_table(compare_with_baselines(arguments.names, arguments.baselines, arguments.cache))


if __name__ == "__main__":
    main()
