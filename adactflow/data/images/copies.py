"""Find the images that are exact copies, so that none is both trained on and scored."""

import collections
import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from adactflow.data.images import reading
from adactflow.data.row_record import RowHashes
from adactflow.progress import ProgressLine

# Fewer images cannot fill three splits. Such data is synthetic, with one color for each class.
MIN_DISTINCT_IMAGE_COUNT = 10
JPEG_DRAFT_SIZE = 32  # JPEG files are compared with each other at a reduced size, down to this.
CHUNK_SIZE = 512

ImageHashes = dict[str, RowHashes]  # by split; equal for copies, whatever their targets


def hash_arrays(images: NDArray[Any]) -> RowHashes:
    """Return a hash of each image's values, whatever their memory layout and precision."""
    dtype = np.float32 if images.dtype.kind == "f" else images.dtype
    # This order of axes is contiguous for decoded files.
    digests = [_hash_values(image.transpose(1, 2, 0).astype(dtype, copy=False)) for image in images]
    return np.array(digests, np.int64)


def hash_files(
    paths: NDArray[Any], thread_count: int, array_hashes: RowHashes | None = None
) -> RowHashes:
    """Return hashes that are equal for the files in `paths` that decode to the same pixels.

    The `array_hashes` of the model's inputs, if those are in memory, serve for most files. However,
    a large JPEG is decoded at a reduced size, so its input differs from that of a copy as PNG.
    """
    if array_hashes is not None and len(set(map(reading.has_jpeg_signature, paths))) == 1:
        return array_hashes
    indices_by_size = collections.defaultdict(list)
    for index, path in enumerate(paths):
        indices_by_size[reading.read_image_size(path)].append(index)
    # An image whose size is unique has no copy, so it needs no decoding.
    hashes = np.arange(len(paths)) if array_hashes is None else array_hashes.copy()
    min_size_by_index: dict[int, int | None] = {}
    for indices in indices_by_size.values():
        is_mixed = len(set(map(reading.has_jpeg_signature, paths[indices]))) > 1
        if is_mixed or (array_hashes is None and len(indices) > 1):
            min_size_by_index |= dict.fromkeys(indices, None if is_mixed else JPEG_DRAFT_SIZE)
    indices, min_sizes = list(min_size_by_index), list(min_size_by_index.values())
    with ProgressLine() as progress, ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(indices), CHUNK_SIZE):
            progress.update("Comparing images", start / len(indices))
            chunk = slice(start, start + CHUNK_SIZE)
            chunk_paths = paths[indices[chunk]]
            hashes[indices[chunk]] = list(pool.map(_hash_file, chunk_paths, min_sizes[chunk]))
    return hashes


def count_distinct_images(hashes: ImageHashes) -> int:
    return len(np.unique(np.concatenate(list(hashes.values()))))


def find_leaked_images(hashes: ImageHashes) -> dict[str, NDArray[np.bool_]]:
    """Return a mask for each predefined split, of its images that an earlier split has too."""
    splits = [split for split in ("train", "val", "test") if split in hashes]
    return {
        split: np.isin(hashes[split], np.concatenate([hashes[name] for name in splits[:index]]))
        for index, split in enumerate(splits)
        if index
    }


def describe_copies(hashes: RowHashes, targets: NDArray[Any]) -> list[str]:
    """Return a note on the copies among the rows that are to be split, if there are any."""
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    if not (copy_count := len(hashes) - len(first_indices)):
        return []
    note = (
        f"{copy_count:,} image(s) are exact copies of others, and stay in the same split as them."
    )
    differs = (targets != targets[first_indices[inverse]]).reshape(len(targets), -1).any(1)
    if differs.any():
        note += f" {differs.sum():,} of those copies have conflicting targets."
    return [note]


def describe_leaks(is_leaked: Mapping[str, NDArray[np.bool_]]) -> list[str]:
    return [
        f"{mask.sum():,} of the {len(mask):,} {split} images are exact copies of "
        f"{'training or validation' if split == 'test' and 'val' in is_leaked else 'training'} "
        "images, and are not scored."
        for split, mask in is_leaked.items()
        if mask.any()
    ]


def _hash_file(path: str, min_size: int | None) -> int:
    image, _ = reading.read_image(path, min_size)
    return _hash_values(
        np.asarray(image.convert("RGBA") if isinstance(image, Image.Image) else image)
    )


def _hash_values(values: NDArray[Any]) -> int:
    digest = hashlib.sha1(str(values.shape).encode(), usedforsecurity=False)
    digest.update(np.ascontiguousarray(values).data)
    return int.from_bytes(digest.digest()[:8], signed=True)
