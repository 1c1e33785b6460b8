"""The data module for image files."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adactflow import distributed
from adactflow.data.batches import Batch, Indices
from adactflow.data.images import copies
from adactflow.data.images.decoding import ImageDecoder, LazyImageArray, fit_value_scales
from adactflow.data.images.discovery import ImageIndex, build_image_index
from adactflow.data.images.keypoints import are_pixel_coordinates, find_coordinate_order
from adactflow.data.images.reading import read_image, read_image_size
from adactflow.data.images.streaming import RandomTransform, stream_batches
from adactflow.data.images.transforms import TransformConfig
from adactflow.data.in_memory import InMemory, Rows, Source
from adactflow.data.metadata import Description, compute_description
from adactflow.data.row_record import RowHashes, hash_rows
from adactflow.data.targets import TaskType
from adactflow.errors import UsageError, check_count, format_list
from adactflow.progress import ProgressLine

MIN_DEFAULT_IMAGE_SIZE = 16
MAX_DEFAULT_IMAGE_SIZE = 64
MAX_IMAGE_SIZE = 1024
SAMPLE_IMAGE_COUNT = 512
DECODE_CHUNK_SIZE = 512
# A dataset that needs more memory than this is decoded one batch at a time, by loader workers.
MAX_MEMORY_BYTES = 2**31
MAX_DEFAULT_WORKER_COUNT = 16


class Images(InMemory):
    """Image files: one directory per class, or a CSV file of paths and targets.

    Args:
        path: A directory of class directories, or of train, val and test directories of those; a
            CSV file; or a directory with train.csv and optionally val.csv and test.csv.
        target: The CSV columns to predict. By default all but the paths.
        task: By default classification for text and for integers that look like labels, and
            multilabel for several columns of 0 or 1.
        image_size: The side length, or the height and width, to which images are resized. By
            default a pretrained backbone's input size, or else the images' typical size up to 64.
        augment: Shift the training images at random. By default on for classes and keypoints, and
            off for other regression targets.
        num_workers: The processes or threads per rank that decode images. By default the rank's
            share of the cores, up to 16. With 0, the training process decodes them.
        stretch: Stretch images with another aspect ratio, instead of padding them.
        crop_scale: Train on random resized crops, whose area is in this range of fractions of the
            image's, such as [0.08, 1]. They replace the shifts.
        crop_pct: Evaluate and predict on a center crop, whose side is this fraction of the image's
            shorter side. By default 0.875 with `crop_scale`, and otherwise nothing is cropped.
        rand_augment: Train with RandAugment, in timm's syntax, such as rand-m9-mstd0.5-inc1.
        flip: Whether to flip training images horizontally. By default, `augment` includes flips
            where the model shows that they change no target.
        split_copies: Allow copies of an image to fall in different splits, as most benchmarks do.
        nested_classes: Take the subdirectories of `path` as the classes, even if they look like
            splits.

    Example:
        >>> data = Images("photos/", image_size=32)
    """

    def __init__(
        self,
        path: str,
        target: str | int | list[str | int] | None = None,
        task: TaskType | None = None,
        image_size: int | tuple[int, int] | None = None,
        augment: bool | None = None,
        num_workers: int | None = None,
        stretch: bool = False,
        crop_scale: tuple[float, float] | None = None,
        crop_pct: float | None = None,
        rand_augment: str | None = None,
        flip: bool | None = None,
        split_copies: bool = False,
        nested_classes: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.image_size = (image_size, image_size) if isinstance(image_size, int) else image_size
        for length in self.image_size or ():
            check_count("image_size", length)
            if length > MAX_IMAGE_SIZE:
                raise UsageError(f"image_size must be at most {MAX_IMAGE_SIZE}, got {length}.")
        if num_workers is not None:
            check_count("num_workers", num_workers, 0)
        self.transforms = TransformConfig(crop_scale, crop_pct, rand_augment)
        if stretch:
            self.transforms.check_unset("stretch", "crop_scale", "crop_pct")
        self.path = Path(path).expanduser()
        self.target = target
        self.task = task
        self.num_workers = num_workers
        self.stretch = stretch
        self.flip = flip
        self.split_copies = split_copies
        self.nested_classes = nested_classes
        self._requested_augment = augment

    @property
    def worker_count(self) -> int:
        if self.num_workers is not None:
            return self.num_workers
        # PyTorch's thread count is no guide, since torchrun sets it to 1.
        local_rank_count = 1 if self.trainer is None else self.trainer.num_devices
        return min(distributed.count_cores_per_rank(local_rank_count), MAX_DEFAULT_WORKER_COUNT)

    @property
    def _augments_batches(self) -> bool:
        return self.augment and self.transforms.crop_scale is None  # Crops replace the shifts.

    def read(self) -> Source:
        trained_on = self.requirements.trained_on
        is_older_run = bool(
            trained_on and not (trained_on.keeps_copies_together or self.split_copies)
        )
        index = build_image_index(
            self.path, self.target, self.task, trained_on, self.nested_classes, is_older_run
        )
        decoder = self._decoder = self._create_decoder(index.splits["train"].inputs)
        keypoint_index = _convert_to_keypoints(index, decoder, trained_on)
        self._has_keypoints = keypoint_index is not None
        splits, classes, self._target_names, notes = keypoint_index or index
        if self._has_keypoints:
            self.transforms.check_unset("keypoints")
        if not decoder.is_8_bit:
            self.transforms.check_unset("images of more than 8 bits", "rand_augment")

        self.augment = classes is not None or self._has_keypoints
        if self._requested_augment is not None:
            self.augment = self._requested_augment
        self.notes = [f"Targets: {format_list(self._target_names)}."] if self._target_names else []
        self.notes += notes
        image_count = sum(len(rows.targets) for rows in splits.values())
        self._is_lazy = image_count * decoder.allocate_array(1).nbytes > MAX_MEMORY_BYTES
        self._is_lazy |= self.transforms.is_random
        paths_by_split = {split: rows.inputs for split, rows in splits.items()}
        if not self._is_lazy:
            for split, (paths, targets) in splits.items():
                images = _decode_all_images(paths, decoder, max(self.worker_count, 1))
                splits[split] = Rows(images, targets)
        hashes = None if self.split_copies else self._hash_images(paths_by_split, splits)
        return Source(splits["train"], splits.get("test"), classes, splits.get("val"), hashes)

    def _hash_images(
        self, paths_by_split: dict[str, NDArray[Any]], splits: dict[str, Rows]
    ) -> copies.ImageHashes:
        array_hashes = None
        if not self._is_lazy:
            array_hashes = np.concatenate([copies.hash_arrays(r.inputs) for r in splits.values()])
        paths = np.concatenate(list(paths_by_split.values()))
        hashes = copies.hash_files(paths, max(self.worker_count, 1), array_hashes)
        ends = np.cumsum([len(rows.targets) for rows in splits.values()])
        return dict(zip(splits, np.split(hashes, ends[:-1]), strict=True))

    def _create_decoder(self, train_paths: NDArray[Any]) -> ImageDecoder:
        trained_on, image_format = self.requirements.trained_on, self.requirements.image_format
        if trained_on is not None and trained_on.takes_image_files:
            self.transforms.check_matches(trained_on)
            return ImageDecoder.from_description(trained_on)
        paths = train_paths[:: 1 + len(train_paths) // SAMPLE_IMAGE_COUNT]
        height, width = self.image_size or image_format.size or _choose_size(_read_sizes(paths))
        scales = fit_value_scales(read_image(path, min_size=1)[0] for path in paths)
        # A dataset stays 8-bit if only some of its images were saved with 16 bits.
        is_8_bit = scales.keys() in (set(), {"uint8", "uint16"})
        return ImageDecoder(
            (height, width),
            not self.stretch,
            image_format.interpolation,
            scales,
            is_8_bit,
            crop_pct=self.transforms.center_crop_pct,
        )

    def preprocess_splits(
        self, splits: dict[str, Rows], train_group_ids: Indices
    ) -> tuple[dict[str, Rows], dict[str, Any]]:
        if self._is_lazy:
            for split, (paths, targets) in splits.items():
                splits[split] = Rows(LazyImageArray(paths, self._decoder), targets)  # type: ignore[arg-type]
        return splits, {
            "target_names": self._target_names,
            "keypoints": self._has_keypoints,
            "keeps_copies_together": not self.split_copies,
            "keeps_proportions": self._decoder.keeps_proportions,
            "interpolation": self._decoder.interpolation,
            "value_scales": self._decoder.value_scales,
            "crop_pct": self._decoder.crop_pct,
        }

    def describe_rows(
        self, rows: Rows, classes: list[Any] | None, description_fields: Mapping[str, Any]
    ) -> Description:
        if not self._is_lazy:
            return super().describe_rows(rows, classes, description_fields)
        sample = rows.inputs[:: 1 + len(rows.targets) // SAMPLE_IMAGE_COUNT]
        return compute_description(sample, rows.targets, classes, **description_fields)

    def compute_row_hashes(self, rows: Rows, description_fields: Mapping[str, Any]) -> RowHashes:
        if not self._is_lazy:
            return super().compute_row_hashes(rows, description_fields)
        # Decoding every image would take as long as an epoch, so the name and size identify a file.
        names = (os.fsencode(path.rpartition(os.sep)[2]) for path in rows.inputs)
        keys = list(zip(map(zlib.crc32, names), map(os.path.getsize, rows.inputs), strict=True))
        return hash_rows(np.array(keys), rows.targets)

    def compute_digest(self) -> str:
        lazy_arrays: list[Any] = [rows.inputs for rows in self.splits.values() if self._is_lazy]
        change_times = [Path(p).stat().st_ctime_ns for array in lazy_arrays for p in array.sources]
        return hashlib.sha256(f"{super().compute_digest()}{change_times}".encode()).hexdigest()

    def load_all_training_rows(self) -> Batch:
        self.transforms.check_unset("a full-batch optimizer", "crop_scale", "rand_augment")
        if self._is_lazy:
            raise UsageError(
                "These images do not fit in memory, which a full-batch optimizer requires. Use "
                "adam, or lower data.image_size."
            )
        return super().load_all_training_rows()

    def _load_on_host(
        self, rows: Rows, batch_indices: list[Indices], shuffle_seed: int | None = None
    ) -> Iterable[Batch]:
        if not self._is_lazy:
            return super()._load_on_host(rows, batch_indices)
        transform = None
        if shuffle_seed is not None and self.transforms.is_random:
            transform = RandomTransform(self.transforms, self.description, shuffle_seed)
        images: Any = rows.inputs
        return stream_batches(images, rows.targets, batch_indices, self.worker_count, transform)


def _read_sizes(paths: NDArray[Any]) -> NDArray[Any]:
    return np.array([read_image_size(path) for path in paths])


def _choose_size(sizes: NDArray[Any]) -> list[int]:
    """Return the median aspect ratio at the largest image's size, within the default bounds."""
    if (sizes == sizes[0]).all() and sizes.max() <= MAX_DEFAULT_IMAGE_SIZE:
        return sizes[0].tolist()
    proportions = np.median(sizes / sizes.max(1, keepdims=True), 0)
    long_side = min(sizes.max(), MAX_DEFAULT_IMAGE_SIZE)
    size = np.rint(long_side * proportions / proportions.max())
    # A thinner image could not pass through the pooling layers.
    return size.clip(min=min(long_side, MIN_DEFAULT_IMAGE_SIZE)).astype(int).tolist()


def _decode_all_images(
    paths: NDArray[Any], decoder: ImageDecoder, thread_count: int
) -> NDArray[Any]:
    images = decoder.allocate_array(len(paths))
    with ProgressLine() as progress:
        for start in range(0, len(paths), DECODE_CHUNK_SIZE):
            progress.update("Reading images", start / len(paths))
            chunk = slice(start, start + DECODE_CHUNK_SIZE)
            images[chunk] = decoder.decode_images(paths[chunk], thread_count)
    return images


def _convert_to_keypoints(
    index: ImageIndex, decoder: ImageDecoder, trained_on: Description | None
) -> ImageIndex | None:
    """Return `index` with keypoint targets, or None if its targets are not pixel coordinates.

    The targets become (x, y) pairs as fractions of the model's input, followed by that input's
    width and height in the pixels of the original image.
    """
    order = find_coordinate_order(index.target_names) if index.classes is None else None
    if order is None or (trained_on is not None and not trained_on.keypoints):
        return None
    sizes = {split: _read_sizes(rows.inputs) for split, rows in index.splits.items()}
    train_points = index.splits["train"].targets[:, order]
    if trained_on is None and not are_pixel_coordinates(train_points, sizes["train"]):
        return None
    splits = {}
    for split, (paths, targets) in index.splits.items():
        origins, extents = decoder.compute_frames(sizes[split])
        points = targets[:, order].reshape(len(targets), -1, 2)
        fractions = (points - origins[:, None]) / extents[:, None]
        splits[split] = Rows(paths, np.concatenate([fractions.reshape(targets.shape), extents], 1))
    return index._replace(splits=splits, target_names=[index.target_names[i] for i in order])
