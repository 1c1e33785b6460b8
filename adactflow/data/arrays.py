"""The data module for NumPy arrays and .npz files."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from adactflow.data.batches import Indices
from adactflow.data.images.copies import hash_arrays
from adactflow.data.in_memory import InMemory, Rows, Source
from adactflow.data.targets import TaskType, encode_targets
from adactflow.errors import UsageError

DEFAULT_INPUT_NAMES = ("x", "inputs", "images", "features", "data", "arr_0")
DEFAULT_TARGET_NAMES = ("y", "targets", "labels", "target", "label", "arr_1")
TRAIN_KEY_TEMPLATES = ("{}", "{}_train", "train_{}")
TEST_KEY_TEMPLATES = ("{}_test", "test_{}")
IMAGE_CHANNEL_COUNTS = (1, 3, 4)


class Arrays(InMemory):
    """Inputs and targets from .npz files.

    Args:
        path: A file, or a directory with train.npz and optionally test.npz. Within one file, names
            such as x_train and x_test mark the splits. From Python, also a mapping of arrays.
        inputs: The name of the input array, if it is not a common one such as x or images.
        target: The name of the target array, if it is not a common one such as y or labels.
        task: By default classification for text and for integers that look like labels, and
            multilabel for several columns of 0 or 1.
        augment: Shift the training images at random.
        flip: Whether to flip training images horizontally. By default, `augment` includes flips
            where the model shows that they change no target.
        split_copies: Allow copies of an image to fall in different splits, as most benchmarks do.

    Example:
        >>> data = Arrays({"x": x, "y": y})
    """

    def __init__(
        self,
        path: str | Mapping[str, Any],
        inputs: str | None = None,
        target: str | None = None,
        task: TaskType | None = None,
        augment: bool = False,
        flip: bool | None = None,
        split_copies: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.arrays = path if isinstance(path, Mapping) else None
        self.path = Path("the arrays" if isinstance(path, Mapping) else path).expanduser()
        self.input_names = (inputs,) if inputs else DEFAULT_INPUT_NAMES
        self.target_names = (target,) if target else DEFAULT_TARGET_NAMES
        self.task = task
        self.augment = augment
        self.flip = flip
        self.split_copies = split_copies

    def read(self) -> Source:
        paths = [self.path]
        if self.arrays is None and self.path.is_dir():
            paths = [self.path / "train.npz", *self.path.glob("test.npz")]
        named_splits = [named_split for path in paths for named_split in self._read_file(path)]
        train, *tests = splits = [rows for _, rows in named_splits]
        if len(tests) > 1:
            raise UsageError(f"{self.path} has {len(tests)} test sets. Keep only one.")
        for test in tests:
            _check_splits_match(train, test, self.path)
        has_images = train.inputs.ndim == 4
        if (self.augment or self.flip) and not has_images:
            name = "augment" if self.augment else "flip"
            raise UsageError(f"data.{name} is true, but there are no images in {self.path}.")

        target_name, _ = named_splits[-1]
        could_be_indices = train.targets.dtype.kind in "iu" and train.targets.min() <= 1
        if has_images and could_be_indices and self.target_names is DEFAULT_TARGET_NAMES:
            target_name = "label"  # Next to images, integers named `y` are class labels.
        task, classes = self.task, None
        if trained_on := self.requirements.trained_on:
            task, classes = trained_on.task, trained_on.classes
        targets, classes = encode_targets([r.targets for r in splits], task, classes, target_name)
        test_rows = Rows(tests[0].inputs, targets[1]) if tests else None
        hashes = None
        if has_images and not self.split_copies:
            named_rows = zip(("train", "test"), splits, strict=False)
            hashes = {split: hash_arrays(rows.inputs) for split, rows in named_rows}
        return Source(Rows(train.inputs, targets[0]), test_rows, classes, image_hashes=hashes)

    def preprocess_splits(
        self, splits: dict[str, Rows], train_group_ids: Indices
    ) -> tuple[dict[str, Rows], dict[str, Any]]:
        has_images = next(iter(splits.values())).inputs.ndim == 4
        return splits, {"keeps_copies_together": has_images and not self.split_copies}

    def _read_file(self, path: Path) -> list[tuple[str, Rows]]:
        """Return the target array's name and the rows, for training and for any test split."""
        splits: list[tuple[str, Rows]] = []
        context = _open_npz(path) if self.arrays is None else contextlib.nullcontext(self.arrays)
        with context as arrays:
            for templates in (TRAIN_KEY_TEMPLATES, TEST_KEY_TEMPLATES):
                input_keys = _find_keys(list(arrays), self.input_names, templates)
                target_keys = _find_keys(list(arrays), self.target_names, templates)
                if splits and not (input_keys or target_keys):
                    break
                if len(input_keys) != 1 or len(target_keys) != 1:
                    raise UsageError(
                        f"Cannot identify the inputs and targets among the arrays of {path} "
                        f"({', '.join(arrays)}). Name them with data.inputs and data.target."
                    )
                inputs = normalize_inputs(np.asarray(arrays[input_keys[0]]), path)
                targets = np.asarray(arrays[target_keys[0]])
                _check_targets(targets, len(inputs), path)
                splits.append((target_keys[0], Rows(inputs, targets)))
        return splits


def read_npz_inputs(path: Path) -> NDArray[Any]:
    """Return the inputs of a file that need not have targets, preferring its test inputs."""
    with _open_npz(path) as arrays:
        for templates in (TEST_KEY_TEMPLATES, TRAIN_KEY_TEMPLATES):
            keys = arrays.files
            if len(keys) > 1:
                keys = _find_keys(keys, DEFAULT_INPUT_NAMES, templates)
            if len(keys) == 1:
                return normalize_inputs(arrays[keys[0]], path)
        raise UsageError(f"Cannot identify the inputs among the arrays of {path}. Name them x.")


def normalize_inputs(inputs: NDArray[Any], origin: object) -> NDArray[Any]:
    """Validate `inputs`, and move features or channels to axis 1. Errors name `origin`."""
    if inputs.dtype.kind not in "biuf":
        raise UsageError(f"The inputs in {origin} must be real numbers, got dtype {inputs.dtype}.")
    if not 1 <= inputs.ndim <= 4 or inputs.size == 0:
        raise UsageError(
            f"The inputs in {origin} have shape {inputs.shape}, but need one row for each sample, "
            "of features or an image."
        )
    _check_finite(inputs, f"the inputs in {origin}")
    if inputs.dtype != np.uint8:
        inputs = inputs.astype(np.promote_types(inputs.dtype, np.float32), copy=False)
    if inputs.ndim in (1, 3):
        return inputs[:, None]
    return move_channels_first(inputs) if inputs.ndim == 4 else inputs


def move_channels_first(images: NDArray[Any]) -> NDArray[Any]:
    """Return NCHW `images` unchanged, and NHWC ones as NCHW."""
    is_nhwc = images.shape[3] in IMAGE_CHANNEL_COUNTS and images.shape[3] <= images.shape[1]
    return images.transpose(0, 3, 1, 2) if is_nhwc else images


def _find_keys(keys: list[str], names: tuple[str, ...], templates: tuple[str, ...]) -> list[str]:
    candidates = {template.format(name).lower() for name in names for template in templates}
    return [key for key in keys if key.lower() in candidates]


@contextlib.contextmanager
def _open_npz(path: Path) -> Iterator[NpzFile]:
    """Open `path`. Arrays are read on access, so read errors in the block are translated too."""
    try:
        with path.open("rb") as stream:
            yield NpzFile(stream)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"Cannot read {path} ({error}). Save it with numpy.savez, as arrays of numbers or text "
            "(convert objects with astype)."
        ) from error


def _check_targets(targets: NDArray[Any], row_count: int, path: Path) -> None:
    if targets.dtype.kind not in "biufSU":
        raise UsageError(
            f"The targets in {path} must be real numbers or text, got {targets.dtype}."
        )
    if targets.size == 0 or targets.shape[:1] != (row_count,):
        raise UsageError(
            f"The targets in {path} have shape {targets.shape}, but need one row for each of the "
            f"{row_count} inputs."
        )
    _check_finite(targets, f"the targets in {path}")


def _check_finite(array: NDArray[Any], label: str) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        row_index = np.isfinite(array).reshape(len(array), -1).all(1).argmin()
        raise UsageError(f"Row {row_index} of {label} is NaN or infinite. Fill or drop it.")


def _check_splits_match(train: Rows, test: Rows, path: Path) -> None:
    train_shape, test_shape = ((r.inputs.shape[1:], r.targets[0].size) for r in (train, test))
    if train_shape != test_shape:
        raise UsageError(f"The train and test rows in {path} differ in shape.")
    if (train.inputs.dtype == np.uint8) != (test.inputs.dtype == np.uint8):
        raise UsageError(f"Only one split in {path} is uint8. Save both on one scale.")
