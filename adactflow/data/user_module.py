"""Adapt a user's LightningDataModule to the interface that `fit` needs."""

import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from adactflow import distributed
from adactflow.data import user_loader
from adactflow.data.batches import Batch, LazyLoader, is_empty_batch, unpack_batch
from adactflow.data.metadata import Description, compute_description, measure_class_fractions
from adactflow.data.module import SAMPLE_BATCH_COUNT, DataModule, DataRequirements, use_fixed_seed
from adactflow.data.targets import TaskType, is_indicator_matrix, is_one_hot
from adactflow.data.user_loader import UserLoader
from adactflow.errors import UsageError
from adactflow.migrations.data import has_statistics_before_hooks
from adactflow.progress import ProgressLine

MAX_FULL_BATCH_BYTES = 2**32
# The limit on batches searched for classes, in a stream that the Trainer limits and may be endless.
MAX_CLASS_SEARCH_BATCHES = 1000
ENDLESS_STREAM_HINT = " (an endless stream needs trainer.limit_train_batches)"


class TransferredBatch(NamedTuple):
    """A batch to which the user's transfer hooks have already been applied."""

    inputs: Tensor
    targets: Tensor


class UserDataModule(DataModule):
    """Wraps `module`, whose batches must be (inputs, targets) after its transfer hooks.

    Integer targets are class indices, starting at 0. Several columns of 0 or 1 are labels, unless
    the module's `task` attribute says otherwise.
    """

    trainer: Trainer

    def __init__(
        self, module: LightningDataModule, requirements: DataRequirements, trainer: Trainer
    ) -> None:
        super().__init__(requirements)
        self.module = module
        self.name = type(module).__name__
        self.trainer = module.trainer = trainer  # The user's hooks may read it.
        self._epoch_batch_limit: int | None = None  # only for a loader of unknown length
        self._assumed_class_count: int | None = None  # set if not all targets were searched
        self._example_batches: dict[str, Batch] = {}
        if not is_overridden("train_dataloader", module):
            raise UsageError(f"{self.name} has no train_dataloader method.")

    def prepare_data(self) -> None:
        self.module.prepare_data()

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self._should_skip_hooks(batch):
            return batch
        return self.module.on_before_batch_transfer(batch, dataloader_idx)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if self._should_skip_hooks(batch):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        return self.module.transfer_batch_to_device(batch, device, dataloader_idx)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Batch:
        if self._should_skip_hooks(batch):
            return batch
        return self._normalize_batch(self.module.on_after_batch_transfer(batch, dataloader_idx))

    def _should_skip_hooks(self, batch: Any) -> bool:
        # A full batch is concatenated from batches to which the hooks were applied.
        is_full_batch = self.full_batch and self.trainer.training
        return is_empty_batch(batch) or is_full_batch or isinstance(batch, TransferredBatch)

    @functools.cached_property
    def _loaders(self) -> dict[str, UserLoader]:
        loaders = {}
        with use_fixed_seed():
            for stage, splits in (("fit", ("train", "val")), ("test", ("test",))):
                available = [s for s in splits if is_overridden(f"{s}_dataloader", self.module)]
                if available:
                    self.module.setup(stage)
                for split in available:
                    method = getattr(self.module, f"{split}_dataloader")
                    loaders[split] = UserLoader(method, split == "train", self._prepare_batch)
        limit = self.trainer.limit_train_batches
        if not loaders["train"].has_exact_length and isinstance(limit, int) and limit > 0:
            # Lightning would take the limit as the epoch's length, and would not validate after a
            # shorter epoch. The limit is therefore applied here instead.
            self._epoch_batch_limit = limit
            self.trainer.limit_train_batches = 1.0
        return loaders

    @property
    def split_sizes(self) -> dict[str, int | None]:
        return {split: loader.row_count for split, loader in self._loaders.items()}

    @functools.cached_property
    def description(self) -> Description:
        loader = self._loaders["train"]
        if not loader.is_replicated:
            self.notes.append("Each rank has its own training rows, and its loader's batch size.")
        with use_fixed_seed():
            description = self._describe_batches(loader.load_unsharded())
            if description.classes is None or not self.requirements.counts_all_labels:
                return description
            targets = (batch[1] for batch in self._limit_search(loader.load_unsharded()))
            class_fractions = measure_class_fractions(targets, description.outputs)
            return dataclasses.replace(description, class_shares=class_fractions)

    def has_training_rows_of(self, other: Description) -> bool:
        loader = self._loaders["train"]
        if not (loader.has_plain_sampler and loader.is_replicated):
            return True  # The first batches of a stream or a custom sampler prove nothing.
        return super().has_training_rows_of(other) or has_statistics_before_hooks(
            other, lambda: self._describe_batches(map(self._normalize_batch, loader.loader))
        )

    def _describe_batches(self, batches: Iterator[Batch]) -> Description:
        first_batches = _gather_first_batches(self._loaders["train"], batches, SAMPLE_BATCH_COUNT)
        inputs, targets = self._concatenate_batches(first_batches)
        task = self._infer_task(targets)
        classes = None
        if targets.ndim == 1:
            declared_count = getattr(self.module, "num_classes", None)
            classes = list(range(declared_count or self._count_classes(targets, batches)))
        elif task != "regression":
            classes = list(range(targets.shape[1]))
        return compute_description(
            inputs.numpy(),
            targets.numpy(),
            classes,
            rows=self.split_sizes["train"] or len(targets),
            multilabel=task == "multilabel",
        )

    def _infer_task(self, targets: Tensor) -> TaskType:
        if targets.ndim == 1:
            return "classification"
        if self.requirements.trained_on is not None:
            return self.requirements.trained_on.task
        if (declared_task := getattr(self.module, "task", None)) in ("multilabel", "regression"):
            return declared_task
        if not is_indicator_matrix(targets.numpy()):
            return "regression"
        return "classification" if is_one_hot(targets.numpy()) else "multilabel"

    def _limit_search(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        is_limited = self._epoch_batch_limit or self.trainer.max_steps > 0
        can_be_endless = self._loaders["train"].is_stream and is_limited
        return itertools.islice(batches, MAX_CLASS_SEARCH_BATCHES if can_be_endless else None)

    def _count_classes(self, first_targets: Tensor, remaining_batches: Iterator[Batch]) -> int:
        loader, trained_on = self._loaders["train"], self.requirements.trained_on
        if not loader.has_plain_sampler and trained_on is not None and trained_on.classes:
            self._assumed_class_count = len(trained_on.classes)
            return self._assumed_class_count
        hint = ENDLESS_STREAM_HINT if loader.is_stream else ""
        max_index = int(first_targets.max())
        with ProgressLine() as progress:
            for batch_index, (_, targets) in enumerate(self._limit_search(remaining_batches)):
                max_index = max(max_index, int(targets.max()))
                if progress.is_due:
                    progress.show(f"No num_classes, so reading batch {batch_index:,}{hint}")
        class_count = 1 + max(distributed.all_gather(max_index))
        self._assumed_class_count = None if loader.has_plain_sampler else class_count
        return class_count

    def count_epoch_batches(self) -> int | None:
        if self._loaders["train"].has_exact_length:
            return None
        # The count stops at the Trainer's limits, since a stream may be endless.
        trainer = self.trainer
        limits = [] if self._epoch_batch_limit is None else [self._epoch_batch_limit]
        if trainer.max_steps > 0:
            steps_per_epoch = math.ceil(trainer.max_steps / max(trainer.max_epochs or 1, 1))
            limits.append(steps_per_epoch * trainer.accumulate_grad_batches)

        def show_count(count: int) -> None:
            if progress.is_due and trainer.is_global_zero:
                progress.show(f"Counting batches for the schedule: {count:,}{ENDLESS_STREAM_HINT}")

        with ProgressLine() as progress:
            return self._loaders["train"].count_batches(min(limits, default=None), show_count)

    def compute_digest(self) -> str:
        if any(loader.is_stream for loader in self._loaders.values()):
            return os.urandom(16).hex()  # A stream may be endless, so it counts as changed.
        digest = hashlib.sha256()
        with use_fixed_seed():
            for split, loader in self._loaders.items():
                for tensor in itertools.chain.from_iterable(loader.load_unsharded()):
                    digest.update(
                        f"{split}{tensor.shape}".encode() + user_loader.serialize_tensor(tensor)
                    )
        return digest.hexdigest()

    def create_loader(self, split: str) -> LazyLoader:
        loader = self._loaders[split]
        if loader.has_exact_length:
            return loader.create_sized_loader(self._get_epoch, self._draw_shuffle_seed)
        if split == "train":
            return LazyLoader(self._stream_training_batches, None, loader.loader)
        return LazyLoader(functools.partial(self._stream_evaluation_batches, loader), None)

    def _stream_training_batches(self) -> Iterator[Batch]:
        zero_row_batch = tuple(t[:0].to(self._device) for t in self.get_example_batch("train"))
        batches = self._loaders["train"].stream_local_batches(
            self._get_epoch(), self._draw_shuffle_seed(), self._apply_transfer_hooks
        )
        batches = user_loader.balance_batches(batches, zero_row_batch)
        batch = None
        for batch in itertools.islice(batches, self._epoch_batch_limit):
            yield TransferredBatch(*batch)
        if batch is None:
            raise UsageError(
                f"The train loader of {self.name} yielded too few rows for an epoch. It must "
                "restart on each iteration, and have at least two rows per rank."
            )

    def _stream_evaluation_batches(self, loader: UserLoader) -> Iterator[Batch]:
        batches = loader.stream_local_batches(0, self.requirements.seed, self._apply_transfer_hooks)
        for batch in user_loader.pad_with_empty_batches(batches, self._device):
            yield TransferredBatch(*batch) if batch else ()

    def load_first_batches(self, count: int) -> Iterator[Batch]:
        with self._use_validation_stage():  # A stream's hooks run while it is read.
            return iter(list(super().load_first_batches(count)))

    def load_all_training_rows(self) -> Batch:
        loader = self._loaders["train"]
        zero_row_batch = tuple(tensor[:0] for tensor in self.get_example_batch("train"))
        with use_fixed_seed():
            batches = itertools.chain([zero_row_batch], loader.load_unsharded())
            rows = self._concatenate_batches(batches)
        return user_loader.take_local_shard(rows) if loader.is_replicated else rows

    def get_example_batch(self, split: str) -> Batch:
        split = split if split in self._loaders else "train"
        loader = self._loaders[split]
        # With the cache, one rank can repeat the call without a collective.
        if split not in self._example_batches:
            with use_fixed_seed():
                batches = _gather_first_batches(loader, loader.load_unsharded(), 1)
            self._example_batches[split] = self._concatenate_batches(batches, split)
        return self._example_batches[split]

    def _concatenate_batches(self, batches: Iterable[Batch], split: str = "train") -> Batch:
        loaded_batches = []
        byte_count = 0
        for batch in batches:
            loaded_batches.append(batch)
            byte_count += batch[0].nbytes
            if byte_count > MAX_FULL_BATCH_BYTES:
                raise UsageError(
                    f"The batches of {self.name} exceed {MAX_FULL_BATCH_BYTES:,} bytes together. "
                    "Make them smaller, and use a minibatch optimizer such as adam."
                )
        if not loaded_batches:
            raise UsageError(f"The {split} loader of {self.name} is empty.")
        return tuple(torch.cat(tensors) for tensors in zip(*loaded_batches, strict=True))

    def _normalize_batch(self, batch: Any) -> Batch:
        """Return the inputs, and the targets as (rows, targets) floats or as class indices."""
        inputs, targets = unpack_batch(batch, f"Each batch of {self.name}")
        if targets.is_floating_point():
            return inputs, targets.reshape(len(targets), -1)
        if targets.numel() != len(targets):
            if targets.ndim == 2 and ((targets == 0) | (targets == 1)).all():
                return inputs, targets.float()
            raise UsageError(
                f"The targets of {self.name} must be floats, one class index per row, or a 0 or 1 "
                f"per label, got {targets.dtype} of shape {tuple(targets.shape)}."
            )
        if self._assumed_class_count and (targets >= self._assumed_class_count).any():
            raise UsageError(
                f"{self.name} yielded the class index {int(targets.max())}, but the model has "
                f"{self._assumed_class_count} classes. Set the module's num_classes attribute."
            )
        return inputs, targets.flatten().long()


def _gather_first_batches(loader: UserLoader, batches: Iterator[Batch], count: int) -> list[Batch]:
    """Return about `count` batches, equal on all ranks. Every rank with other rows adds some."""
    if loader.is_replicated:
        return list(itertools.islice(batches, count))
    local_batches = list(itertools.islice(batches, math.ceil(count / distributed.get_world_size())))
    batch_counts = distributed.all_gather(len(local_batches))
    ranks = [rank for rank, batch_count in enumerate(batch_counts) if batch_count][:count]
    return [b for rank in ranks for b in distributed.broadcast_object(local_batches, rank)]
