"""Public and synthetic datasets that need no files from the user."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize
from sklearn.datasets import load_digits
from torchvision import datasets

from adactflow.data.in_memory import InMemory, Rows, Source
from adactflow.errors import UsageError


class Digits(InMemory):
    """The 1,797 handwritten 8x8 digits that come with scikit-learn."""

    def read(self) -> Source:
        digits = load_digits()
        rows = Rows(digits.images[:, None].astype(np.float32), digits.target.astype(np.int64))
        return Source(rows, test=None, classes=digits.target_names.tolist())


class CIFAR10(InMemory):
    """CIFAR-10, through torchvision.

    Args:
        path: The directory that contains the dataset, or to download it to.
        augment: Shift the training images at random, and flip those whose class that preserves.
    """

    def __init__(self, path: str = "data", augment: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.path = path
        self.augment = augment

    def prepare_data(self) -> None:
        if not Path(self.path, datasets.CIFAR10.base_folder).exists():
            self._open_dataset(train=False)

    def read(self) -> Source:
        train, test = self._open_dataset(train=True), self._open_dataset(train=False)
        train_rows, test_rows = (
            Rows(dataset.data.transpose(0, 3, 1, 2), np.array(dataset.targets, np.int64))
            for dataset in (train, test)
        )
        return Source(train_rows, test_rows, train.classes)

    def _open_dataset(self, train: bool) -> Any:
        try:
            return datasets.CIFAR10(self.path, train, download=True)
        except (OSError, RuntimeError) as error:
            raise UsageError(
                f"CIFAR-10 is not in {self.path} and could not be downloaded ({error}). Check the "
                "connection, or put cifar-10-python.tar.gz there."
            ) from error


class Sine(InMemory):
    """The AdAct paper's sine: 5,000 training rows on [0, 4 pi], and 100 test rows on [0, 2 pi]."""

    def read(self) -> Source:
        generator = np.random.default_rng(self.split_seed)
        train_x = generator.uniform(0, 4 * np.pi, (5000, 1))
        test_x = generator.uniform(0, 2 * np.pi, (100, 1))
        return Source(Rows(train_x, np.sin(train_x)), Rows(test_x, np.sin(test_x)), classes=None)


class Rosenbrock(InMemory):
    """(1 - x)^2 + 100 (y - x^2)^2 for x and y from -2 to 2: 5,000 training and 1,000 test rows."""

    def read(self) -> Source:
        generator = np.random.default_rng(self.split_seed)
        points = [generator.uniform(-2, 2, (row_count, 2)) for row_count in (5000, 1000)]
        train, test = (Rows(x, optimize.rosen(x.T)[:, None]) for x in points)
        return Source(train, test, classes=None)
