"""Unpack batches, divide rows into batches, and shard each batch over the ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from adactflow import distributed
from adactflow.errors import UsageError, format_list

# (inputs, targets), or () on a rank whose shard of the last batch is empty.
Batch = tuple[Tensor, ...]
Indices = NDArray[np.int64]

# The keys under which a mapping batch may hold its inputs and its targets.
INPUT_KEYS = ("x", "input", "inputs", "image", "images", "img", "pixel_values", "features", "data")
TARGET_KEYS = ("y", "target", "targets", "label", "labels", "cls")


def unpack_batch(batch: Any, label: str = "Each batch") -> tuple[Tensor, Tensor]:
    """Return the inputs and the targets of a pair or a mapping. `label` names it in errors."""
    if isinstance(batch, Mapping):
        batch = _find_tensor(batch, INPUT_KEYS, label), _find_tensor(batch, TARGET_KEYS, label)
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if not (is_pair and all(isinstance(item, Tensor) and item.ndim > 0 for item in batch)):
        raise UsageError(f"{label} must be two tensors, (inputs, targets), or a dict of them.")
    return batch[0], batch[1]


def get_batch_inputs(batch: Any) -> Tensor:
    """Return the inputs of a prediction batch, which need not have targets."""
    if isinstance(batch, Mapping):
        return _find_tensor(batch, INPUT_KEYS, "Each batch")
    return batch if isinstance(batch, Tensor) else batch[0]


def is_empty_batch(batch: Any) -> bool:
    return isinstance(batch, tuple) and not batch


def _find_tensor(batch: Mapping[Any, Any], names: tuple[str, ...], label: str) -> Tensor:
    keys = [key for key in batch if str(key).lower() in names and isinstance(batch[key], Tensor)]
    if len(keys) != 1:
        raise UsageError(
            f"{label} has the keys {format_list(list(map(str, batch)))}, but exactly one must be a "
            f"tensor named {' or '.join(names)}. Rename them, or return (inputs, targets) from "
            "on_after_batch_transfer."
        )
    return batch[keys[0]]


class LazyLoader:
    """A data loader that calls `load_batches` only when its first batch is requested.

    Lightning calls `iter` before the epoch starts and is seeded. Shuffling at that time would make
    a resumed run differ from an uninterrupted one.
    """

    def __init__(
        self, load_batches: Callable[[], Iterable[Any]], length: int | None, source: Any = None
    ) -> None:
        self.load_batches = load_batches
        self.length = length
        self.source = source  # a user's loader, whose generators a checkpoint stores

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The number of batches is unknown.")
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        yield from self.load_batches()


class SeekableLoader(LazyLoader):
    """A lazy loader that can start at any batch, without reading the earlier ones.

    `load_batches_from(index)` returns this rank's shard of each batch from `index` on. The rows of
    a whole batch must depend only on the seed, the epoch and the batch's index.
    """

    def __init__(self, load_batches_from: Callable[[int], Iterable[Any]], length: int) -> None:
        super().__init__(self._load_remaining_batches, length)
        self.load_batches_from = load_batches_from
        self.start_index = 0  # applies to the next iteration only

    def _load_remaining_batches(self) -> Iterable[Any]:
        start_index, self.start_index = self.start_index, 0
        return self.load_batches_from(start_index)


def compute_local_shards(
    row_count: int, batch_size: int, shuffle_seed: int | None, is_training: bool
) -> list[Indices]:
    """Return this rank's row indices in each batch, unshuffled if `shuffle_seed` is None.

    All ranks get the same number of batches, and no row is repeated as padding. In training, a last
    batch that is too small to shard is dropped.
    """
    order = np.arange(row_count)
    if shuffle_seed is not None:
        np.random.default_rng(shuffle_seed).shuffle(order)
    batches = np.split(order, range(batch_size, row_count, batch_size))
    if is_training:
        rank_count = distributed.get_world_size()
        # BatchNorm cannot train on a single row.
        min_batch_size = min(2, batch_size) * rank_count
        if len(batches[0]) < min_batch_size:
            raise UsageError(
                f"{rank_count} ranks cannot share batches of {len(batches[0])} rows. "
                "Raise data.batch_size, which is the total over all ranks."
            )
        batches = [batch for batch in batches if len(batch) >= min_batch_size]
    return [batch[distributed.get_shard_slice(len(batch))] for batch in batches]


def load_shards(
    shards: list[Indices], load_batches: Callable[[list[Indices]], Iterable[Batch]]
) -> Iterator[Batch]:
    """Yield a batch for each shard. `load_batches` receives only the shards that have rows."""
    batches = iter(load_batches([shard for shard in shards if len(shard)]))
    for shard in shards:
        yield next(batches) if len(shard) else ()
