"""Time the second-order optimizers until they reach the test error of other libraries."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import make_friedman1
from sklearn.neural_network import MLPRegressor
from torch import Tensor, nn

from adactflow import AdAct
from adactflow.backbones.bypass import Bypass
from adactflow.backbones.committee import Committee
from adactflow.data import Table
from adactflow.optim import LM, AdActAlgorithm, Anneal, FullBatch
from benchmarks.tables import DATA_DIRECTORY, DATASETS, FOLD_COUNT
from benchmarks.timing import ResultTable, time_call

EVALUATED_FOLD_COUNT = 3
LM_HIDDEN_UNITS = 30
MAX_STEPS = 100
MAX_STEPS_WITHOUT_IMPROVEMENT = 9


class FoldTensors(NamedTuple):
    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor


class ProgressPoint(NamedTuple):
    test_mse: float
    seconds: float  # of training, from the start


def load_standardized_fold(name: str, fold_index: int) -> FoldTensors:
    dataset = DATASETS[name]
    path = str(DATA_DIRECTORY / dataset.file_name)
    data = Table(path, dataset.target, val_fraction=0, fold=(fold_index, FOLD_COUNT))
    x_train, y_train = data.splits["train"]
    x_test, y_test = data.splits["test"]

    def standardize(values: np.ndarray, reference: np.ndarray) -> Tensor:
        return torch.tensor((values - reference.mean(0)) / reference.std(0)).float()

    return FoldTensors(
        standardize(x_train, x_train),
        standardize(y_train, y_train),
        standardize(x_test, x_train),
        standardize(y_test, y_train),
    )


def train_mlp_regressor(fold: FoldTensors) -> ProgressPoint:
    model = MLPRegressor(random_state=0)
    seconds = time_call(lambda: model.fit(fold.x_train.numpy(), fold.y_train.squeeze(1).numpy()))
    predictions = model.predict(fold.x_test).reshape(fold.y_test.shape)
    return ProgressPoint(float(np.mean((predictions - fold.y_test.numpy()) ** 2)), seconds)


def train_library_lm(fold: FoldTensors) -> ProgressPoint:
    """Return the best point of torch-levenberg-marquardt (in the `benchmark` extra), full batch."""
    import torch_levenberg_marquardt as library

    model = nn.Sequential(
        nn.Linear(fold.x_train.shape[1], LM_HIDDEN_UNITS),
        nn.Tanh(),
        nn.Linear(LM_HIDDEN_UNITS, fold.y_train.shape[1]),
    )
    trainer = library.training.LevenbergMarquardtModule(model, library.loss.MSELoss())
    history: list[ProgressPoint] = []
    seconds = 0.0
    for step_index in range(MAX_STEPS):
        seconds += time_call(lambda: trainer.training_step(fold.x_train, fold.y_train))
        test_mse = (model(fold.x_test) - fold.y_test).square().mean().item()
        history.append(ProgressPoint(test_mse, seconds))
        if step_index - history.index(min(history)) >= MAX_STEPS_WITHOUT_IMPROVEMENT:
            break
    return min(history)


def build_anneal(x: Tensor, y: Tensor) -> FullBatch:
    model = Committee(x.shape[1:], y.shape[1], len(x))
    model.activation = AdAct(model.curve_count, 65)
    return Anneal(model)


def build_lm(x: Tensor, y: Tensor) -> FullBatch:
    return LM(Bypass(x.shape[1:], y.shape[1], LM_HIDDEN_UNITS))


def build_adact_algorithm(x: Tensor, y: Tensor) -> FullBatch:
    model = Bypass(x.shape[1:], y.shape[1])
    model.activation = AdAct(model.hidden.out_features, 17, "tanh")
    return AdActAlgorithm(model.double())


OPTIMIZER_FACTORIES = {"`anneal`": build_anneal, "`lm`": build_lm, "`adact`": build_adact_algorithm}
BASELINES = {"MLPRegressor": train_mlp_regressor, "torch-levenberg-marquardt": train_library_lm}


def iterate_training(optimizer: FullBatch, fold: FoldTensors) -> Iterator[ProgressPoint]:
    parameter = next(optimizer.model.parameters())
    x_train, y_train, x_test, y_test = (tensor.to(parameter) for tensor in fold)
    seconds = 0.0
    for _ in range(MAX_STEPS):
        seconds += time_call(lambda: optimizer.step(x_train, y_train))
        yield ProgressPoint((optimizer.model(x_test) - y_test).square().mean().item(), seconds)
        if optimizer.finished:
            return


def time_until_errors(points: Iterator[ProgressPoint], target_errors: np.ndarray) -> np.ndarray:
    """Return the seconds at which each target error is first reached, or infinity."""
    seconds = np.full(len(target_errors), np.inf)
    for point in points:
        seconds[np.isinf(seconds) & (point.test_mse <= target_errors)] = point.seconds
        if np.isfinite(seconds).all():
            break
    return seconds


def measure_time_to_error(device: str) -> ResultTable:
    yield ["table", "baseline", "its seconds", *OPTIMIZER_FACTORIES]
    fold = load_standardized_fold("concrete", 0)
    for build_optimizer in OPTIMIZER_FACTORIES.values():  # loads the kernels
        next(iterate_training(build_optimizer(fold.x_train, fold.y_train), fold))

    for name in ("concrete", "wine", "twod"):
        folds = [load_standardized_fold(name, index) for index in range(EVALUATED_FOLD_COUNT)]
        # Both have the shape (fold, baseline).
        baseline_errors, baseline_seconds = np.transpose(
            [[train(fold) for fold in folds] for train in BASELINES.values()]
        )
        columns = []
        for build_optimizer in OPTIMIZER_FACTORIES.values():
            seconds = []
            for fold, target_errors in zip(folds, baseline_errors, strict=True):
                points = iterate_training(build_optimizer(fold.x_train, fold.y_train), fold)
                seconds.append(time_until_errors(points, target_errors))
            ratios = np.median(seconds / baseline_seconds, 0)
            columns.append([f"{ratio:.2f}" if ratio < np.inf else "never" for ratio in ratios])
        for index, baseline in enumerate(BASELINES):
            median_seconds = np.median(baseline_seconds[:, index])
            yield [name, baseline, f"{median_seconds:.2f}", *(cells[index] for cells in columns)]


def measure_iteration_time(device: str) -> ResultTable:
    yield ["rows", "`adact`, microseconds a row"]
    for row_count in (10_000, 100_000, 1_000_000):
        arrays = make_friedman1(row_count, random_state=0)
        x, y = (torch.tensor(array).reshape(row_count, -1) for array in arrays)
        optimizer = build_adact_algorithm(x, y)
        optimizer.step(x[:1000], y[:1000])  # warmup
        seconds = time_call(functools.partial(optimizer.step, x, y))
        yield [f"{row_count:,}", f"{seconds / row_count * 1e6:.1f}"]
