"""The base class of data modules whose rows can be indexed."""

import abc
import copy
import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch

from adactflow import distributed
from adactflow.data import device_cache
from adactflow.data.batches import Batch, Indices, SeekableLoader, compute_local_shards, load_shards
from adactflow.data.images.augmentation import augment_batch, describe_augmentation
from adactflow.data.images.flips import FlipSelector, FlipState, flip_at_random
from adactflow.data.metadata import Description, compute_description
from adactflow.data.module import SAMPLE_BATCH_COUNT, DataModule, DataRequirements, use_fixed_seed
from adactflow.data.preparation import PreparedData, SplittableData, prepare_splits
from adactflow.data.preparation import Rows as Rows
from adactflow.data.preparation import Source as Source
from adactflow.data.row_record import RowRecord
from adactflow.errors import UsageError, check_count

# The input values per evaluation batch of a full-batch run, which small batches would only slow.
FULL_BATCH_EVALUATION_VALUE_COUNT = 2**18
MIN_EXAMPLE_VALUE_COUNT = 2**12
HOST_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device")
TRANSFER_HOOKS = (*HOST_TRANSFER_HOOKS, "on_after_batch_transfer")


class InMemory(DataModule, SplittableData):
    """A data module that splits and batches the arrays that `read` returns.

    Args:
        batch_size: The number of rows per batch, in total over all ranks.
        val_fraction: The fraction of the training rows held out to select the best checkpoint. By
            default 0.1, or 0 if the optimizer holds out rows itself.
        test_fraction: The fraction of the rows held out for testing, if the data has no test set.
        split_seed: The seed of the splits. It is separate from the run's seed, so that runs with
            different seeds are scored on the same rows.
        fold: [index, folds], to test on that cross-validation fold of the training rows instead.
    """

    def __init__(
        self,
        batch_size: int = 128,
        val_fraction: float | None = None,
        test_fraction: float = 0.2,
        split_seed: int = 0,
        fold: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        check_count("batch_size", batch_size)
        check_count("split_seed", split_seed, 0)
        for name, fraction in (("val_fraction", val_fraction), ("test_fraction", test_fraction)):
            if fraction is not None and not 0 <= fraction < 1:
                raise UsageError(f"{name} must be between 0 and 1, got {fraction}.")
        if fold is not None and not (0 <= fold[0] < fold[1] and fold[1] > 1):
            raise UsageError(f"fold must be [index, folds], such as [0, 5], got {list(fold)}.")
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.split_seed = split_seed
        self.fold = fold
        # Subclasses with images offer these two as arguments.
        self.augment = False
        self.flip: bool | None = None
        self._preloaded_source: Source | None = None
        # By the id of a split's inputs and the device. None marks a split that stays on the host.
        self._device_splits: dict[tuple[int, torch.device], Batch | None] = {}

    @abc.abstractmethod
    def read(self) -> Source:
        """Load the data, as `Source(train=Rows(inputs, targets), test=None, classes=None)`.

        Both classes are in `adactflow.data.in_memory`. For classification, `targets` holds class
        indices and `classes` lists the labels. For regression, it has the shape (rows, targets).
        """

    def preload(self) -> None:
        """Call `read` once for all copies. Their requirements may differ in seed and splits."""
        self._preloaded_source = self._preloaded_source or self.read()

    def copy_for_run(
        self, requirements: DataRequirements, fold: tuple[int, int] | None = None
    ) -> Self:
        """Return a copy with these `requirements`, which shares the preloaded arrays."""
        data = copy.copy(self)
        data.requirements = requirements
        data.fold = fold or self.fold
        data.notes = list(self.notes)
        data._device_splits = {}
        vars(data).pop("prepared", None)
        vars(data).pop("_flip_selector", None)
        return data

    @functools.cached_property
    def prepared(self) -> PreparedData:
        prepared = prepare_splits(self._preloaded_source or self.read(), self)
        self.notes += prepared.notes
        if self._augments_batches and self.requirements.scored_split is None:
            self.notes.append(describe_augmentation(prepared.description))
        return prepared

    @property
    def splits(self) -> dict[str, Rows]:
        """The preprocessed arrays of "train", and of "val" and "test" if those exist."""
        return self.prepared.splits

    @property
    def description(self) -> Description:
        return self.prepared.description

    @property
    def row_record(self) -> RowRecord:
        return self.prepared.row_record

    @property
    def split_sizes(self) -> dict[str, int | None]:
        sizes: dict[str, int | None] = {k: len(rows.targets) for k, rows in self.splits.items()}
        if self.requirements.holds_out_rows and "train" in sizes:
            return {"val": None, **sizes}
        return sizes

    def compute_digest(self) -> str:
        prepared = self.prepared
        arrays = [prepared.row_record.hashes, *prepared.row_record.splits.values()]
        arrays += [*prepared.predefined_split_hashes, prepared.train_group_ids]
        if prepared.train_times is not None:
            arrays.append(prepared.train_times)
        content = b"|".join(array.tobytes() for array in arrays)
        return hashlib.sha256(repr(prepared.description).encode() + content).hexdigest()

    def describe_rows(
        self, rows: Rows, classes: list[Any] | None, description_fields: Mapping[str, Any]
    ) -> Description:
        if not _overrides_any(self, TRANSFER_HOOKS):
            return super().describe_rows(rows, classes, description_fields)
        # The statistics must describe the batches after the subclass's hooks.
        row_count = len(rows.targets)
        order = np.random.default_rng(0).permutation(row_count)
        indices = np.split(order, range(self.batch_size, row_count, self.batch_size))
        with use_fixed_seed():
            raw_batches = self._load_on_host(rows, indices[:SAMPLE_BATCH_COUNT])
            batches = map(self._prepare_batch, raw_batches)
            inputs, targets = (torch.cat(column).numpy() for column in zip(*batches, strict=True))
        return compute_description(inputs, targets, classes, rows=row_count, **description_fields)

    def create_loader(self, split: str) -> SeekableLoader:
        """Return a loader for `split`. Without validation rows, "val" has the training rows."""
        rows = self._get_rows(split)

        def load_epoch(start_index: int) -> Iterable[Batch]:
            seed = self._draw_shuffle_seed() if split == "train" else None
            shards = self.compute_batch_indices(split, seed)[start_index:]
            return load_shards(shards, lambda indices: self._load_for_device(rows, indices, seed))

        return SeekableLoader(load_epoch, len(self.compute_batch_indices(split)))

    def compute_batch_indices(self, split: str, shuffle_seed: int | None = None) -> list[Indices]:
        """Return this rank's row indices in each batch of `split`."""
        batch_size = self.batch_size
        if self.full_batch:
            row_size = math.prod(self.description.input_shape)
            batch_size = max(batch_size, FULL_BATCH_EVALUATION_VALUE_COUNT // row_size)
        row_count = len(self._get_rows(split).targets)
        return compute_local_shards(row_count, batch_size, shuffle_seed, split == "train")

    def load_all_training_rows(self) -> Batch:
        rows = self.splits["train"]
        return _convert_to_batch(rows.take(distributed.get_shard_slice(len(rows.targets))))

    def load_validation_rows(self) -> Batch:
        """Return this rank's shard of all the validation rows, as the model receives them."""
        rows = self.splits["val"]
        local_rows = rows.take(distributed.get_shard_slice(len(rows.targets)))
        return self._load_as_validation(local_rows)

    def get_example_batch(self, split: str) -> Batch:
        rows = self._get_rows(split)
        row_count = len(rows.targets)
        size = max(self.batch_size, MIN_EXAMPLE_VALUE_COUNT // math.prod(rows.inputs.shape[1:]))
        size = min(size, row_count)
        evenly_spaced_rows = rows.take(np.arange(size) * row_count // size)
        return self._load_as_validation(evenly_spaced_rows)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if self.trainer is None or not self.trainer.training or self.full_batch:
            return batch
        if self.flip:
            batch = flip_at_random(batch, self.description, 0.5)
        elif self._flip_selector is not None:
            batch = self._flip_selector.flip_batch(batch, self.trainer)
        return augment_batch(batch, self.description) if self._augments_batches else batch

    def state_dict(self) -> dict[str, Any]:
        return {"flips": self._flip_selector.state._asdict()} if self._flip_selector else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._flip_selector is not None:
            self._flip_selector.set_state(FlipState(**state_dict["flips"]))

    def teardown(self, stage: str) -> None:
        self._device_splits.clear()
        if stage == "fit" and self._flip_selector is not None and self._flip_selector.state.epoch:
            self.notes.append(self._flip_selector.describe_decision())

    @property
    def _augments_batches(self) -> bool:
        return self.augment

    @functools.cached_property
    def _flip_selector(self) -> FlipSelector | None:
        splits = self.splits  # Reading the data can set `augment`.
        if not self.augment or self.flip is not None:
            return None
        return FlipSelector(self.description, splits, self.batch_size, self._load_as_validation)

    def _load_as_validation(self, rows: Rows) -> Batch:
        return self._prepare_batch(_convert_to_batch(rows))

    def _get_rows(self, split: str) -> Rows:
        return self.splits[split if split in self.splits else "train"]

    def _load_on_host(
        self, rows: Rows, batch_indices: list[Indices], shuffle_seed: int | None = None
    ) -> Iterable[Batch]:
        """`shuffle_seed` is the training epoch's, for a subclass that augments while it loads."""
        # Indexing a whole batch at once is fast enough to need no loader workers.
        return (_convert_to_batch(rows.take(indices)) for indices in batch_indices)

    def _load_for_device(
        self, rows: Rows, batch_indices: list[Indices], shuffle_seed: int | None
    ) -> Iterable[Batch]:
        """Index `rows` on the GPU if they fit there and no overridden hook expects CPU tensors."""
        device = self._device
        if not device_cache.has_separate_memory(device) or not isinstance(rows.inputs, np.ndarray):
            return self._load_on_host(rows, batch_indices, shuffle_seed)
        if (key := (id(rows.inputs), device)) not in self._device_splits:
            self._device_splits[key] = None
            if not _overrides_any(self, HOST_TRANSFER_HOOKS):
                self._device_splits[key] = device_cache.upload_if_fits(rows, device)
        if (tensors := self._device_splits[key]) is not None:
            return device_cache.index_on_device(tensors, batch_indices)
        # Only a transfer from pinned memory is asynchronous.
        batches = self._load_on_host(rows, batch_indices, shuffle_seed)
        return (tuple(tensor.pin_memory() for tensor in batch) for batch in batches)


def _convert_to_batch(rows: Rows) -> Batch:
    return torch.as_tensor(rows.inputs), torch.as_tensor(rows.targets)


def _overrides_any(data: InMemory, hook_names: Iterable[str]) -> bool:
    return any(getattr(type(data), name) is not getattr(InMemory, name) for name in hook_names)
