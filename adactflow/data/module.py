"""The base class of the data modules that `fit` trains on."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import RunningStage

from adactflow.data.batches import Batch, LazyLoader
from adactflow.data.metadata import Description
from adactflow.data.row_record import RowRecord
from adactflow.lightning_internals import get_processed_epoch_count
from adactflow.plugins.protocols import ImageFormat

# The number of batches that give the statistics, when those cannot come from whole arrays.
SAMPLE_BATCH_COUNT = 32


@contextlib.contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Seed torch temporarily, so that `random_split` and shuffling agree across ranks and runs."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


class DataRequirements(NamedTuple):
    """What a run requires of its data module. The defaults suit a new model under any Trainer."""

    seed: int = 0  # for shuffling the training rows
    holds_out_rows: bool = False  # whether the optimizer validates on training rows itself
    image_format: ImageFormat = ImageFormat()  # which the backbone expects
    trained_on: Description | None = None  # from a checkpoint, whose preprocessing is reused
    trained_rows: RowRecord | None = None  # from the same checkpoint
    scored_split: Literal["val", "test"] | None = None  # set if the run only scores the checkpoint
    counts_all_labels: bool = False  # whether class fractions from a sample are not enough
    tokenizer: str | None = None  # of a pretrained backbone


class DataModule(LightningDataModule, abc.ABC):
    """A data module that describes its data, and shards batches over ranks without padding."""

    def __init__(self, requirements: DataRequirements | None = None) -> None:
        super().__init__()
        self.requirements = requirements or DataRequirements()
        self.notes: list[str] = []  # messages that tell the user how the data was processed
        self.column_sample: dict[str, Any] = {}  # some training values of each table column
        self._shuffle_count = 0

    @property
    @abc.abstractmethod
    def description(self) -> Description:
        """The dataset's metadata, computed from the training rows only."""

    @property
    @abc.abstractmethod
    def split_sizes(self) -> dict[str, int | None]:
        """The row count of each split that exists, or None where it is unknown."""

    @property
    def row_record(self) -> RowRecord | None:
        """The hash and the split of each row, if the rows can be identified."""
        return None

    @abc.abstractmethod
    def create_loader(self, split: str) -> Iterable[Batch]:
        """Return a loader of this rank's shard of each batch. Training rows are shuffled."""

    @abc.abstractmethod
    def load_all_training_rows(self) -> Batch:
        """Return this rank's shard of all the training rows, in a fixed order."""

    @abc.abstractmethod
    def get_example_batch(self, split: str) -> Batch:
        """Return one batch as the model receives it, the same on every rank and in every call."""

    @abc.abstractmethod
    def compute_digest(self) -> str:
        """Return a hash that changes whenever the data changes."""

    def count_epoch_batches(self) -> int | None:
        """Return the number of batches per epoch, or None if the loader's `len` gives it."""
        return None

    def has_training_rows_of(self, other: Description) -> bool:
        return self.description.has_same_statistics(other)

    def train_dataloader(self) -> Iterable[Batch]:
        if self.full_batch:
            return LazyLoader(functools.cache(lambda: [self.load_all_training_rows()]), 1)
        return self.create_loader("train")

    def val_dataloader(self) -> Iterable[Batch]:
        return self.create_loader("val") if "val" in self.split_sizes else []

    def test_dataloader(self) -> Iterable[Batch]:
        return self.create_loader("test") if "test" in self.split_sizes else []

    @property
    def full_batch(self) -> bool:
        """Whether the Trainer's module takes all the training rows in each step."""
        module = None if self.trainer is None else self.trainer.lightning_module
        return getattr(module, "full_batch", False)

    def load_first_batches(self, count: int) -> Iterator[Batch]:
        """Return this rank's first `count` training batches, without augmentation."""
        return map(self._prepare_batch, itertools.islice(self.create_loader("train"), count))

    def _get_epoch(self) -> int:
        if self.trainer is None:
            return self._shuffle_count
        return get_processed_epoch_count(self.trainer)

    def _draw_shuffle_seed(self) -> int:
        # The seed depends only on the epoch, so that a resumed run equals an uninterrupted one.
        seed_sequence = np.random.SeedSequence([self.requirements.seed, self._get_epoch()])
        self._shuffle_count += 1
        return int(seed_sequence.generate_state(1)[0])

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device

    def _apply_transfer_hooks(self, batch: Any) -> Batch:
        batch = self.on_before_batch_transfer(batch, 0)
        batch = self.transfer_batch_to_device(batch, self._device, 0)
        return self.on_after_batch_transfer(batch, 0)

    def _prepare_batch(self, batch: Any) -> Batch:
        """Return `batch` as the model receives it in validation, but on the CPU."""
        with self._use_validation_stage():
            return tuple(tensor.detach().cpu() for tensor in self._apply_transfer_hooks(batch))

    @contextlib.contextmanager
    def _use_validation_stage(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.trainer is not None:
                stack.callback(setattr, self.trainer.state, "stage", self.trainer.state.stage)
                self.trainer.state.stage = RunningStage.VALIDATING
            yield
