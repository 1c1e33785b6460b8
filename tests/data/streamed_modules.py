"""LightningDataModules with streams and custom samplers. Each row's first input is its index."""

import collections
import itertools
import random

import torch
from lightning.pytorch import Callback, LightningDataModule
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

from adactflow import distributed

ROW_COUNT = 92
BATCH_SIZE = 12
X = torch.randn(ROW_COUNT, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
X[:, 0] = torch.arange(ROW_COUNT)
Y = (X[:, 1] > 0).long() + (X[:, 0] >= 88)  # Class 2 occurs only in the last rows, on one rank.


class RowStream(IterableDataset):
    def __init__(self, get_indices, shuffle=False):
        self.get_indices = get_indices
        self.shuffle = shuffle

    def __iter__(self):
        indices = self.get_indices()
        for index in random.sample(indices, len(indices)) if self.shuffle else indices:
            yield {"image": X[index], "label": Y[index], "name": f"row {index}"}


class Common(LightningDataModule):
    """A stream that yields all the rows on every rank."""

    def get_indices(self):
        return range(ROW_COUNT)

    def create_loader(self, is_training):
        return DataLoader(RowStream(self.get_indices, is_training), BATCH_SIZE)

    def train_dataloader(self):
        return self.create_loader(is_training=True)

    def val_dataloader(self):
        return self.create_loader(is_training=False)

    def test_dataloader(self):
        return self.create_loader(is_training=False)


class Uneven(Common):
    """A stream that gives three ranks 0, 25 and 67 rows."""

    def get_indices(self):
        if distributed.get_world_size() == 1:
            return range(ROW_COUNT)
        return (range(0), range(25), range(25, ROW_COUNT))[distributed.get_rank()]


class Endless(Common):
    def train_dataloader(self):
        stream = RowStream(lambda: (random.randrange(ROW_COUNT) for _ in itertools.count()))
        return DataLoader(stream, BATCH_SIZE)


class GeneratorLoader(Common):
    def create_loader(self, is_training):
        return (batch for batch in super().create_loader(is_training))


class OverstatedLength(Common):
    """A stream whose `len` includes rows that it filters out."""

    class SizedStream(RowStream):
        def __len__(self):
            return 2 * ROW_COUNT

    def create_loader(self, is_training):
        return DataLoader(self.SizedStream(self.get_indices, is_training), BATCH_SIZE)


class EvenRowsSampler(Common):
    num_classes = 3

    def create_loader(self, is_training):
        sampler = SubsetRandomSampler(range(0, ROW_COUNT, 2)) if is_training else None
        return DataLoader(TensorDataset(X, Y), BATCH_SIZE, sampler=sampler)


class Padded(Common):
    """Uses DistributedSampler, which pads the ranks' shards with repeated rows."""

    def create_loader(self, is_training):
        dataset = TensorDataset(X, Y)
        rank_count, rank = distributed.get_world_size(), distributed.get_rank()
        sampler = DistributedSampler(dataset, rank_count, rank, shuffle=is_training)
        return DataLoader(dataset, BATCH_SIZE, sampler=sampler)


class PerRankDataset(Common):
    """Each of three ranks puts different rows in a plain DataLoader."""

    def create_loader(self, is_training):
        indices = torch.tensor_split(torch.arange(ROW_COUNT), [10, 40])[distributed.get_rank()]
        return DataLoader(TensorDataset(X[indices], Y[indices]), BATCH_SIZE, shuffle=is_training)


class RowRecorder(Callback):
    """Records the indices of the rows that this rank trains on, by epoch."""

    def __init__(self):
        self.epochs = collections.defaultdict(list)

    def on_train_batch_start(self, trainer, task, batch, batch_index):
        self.epochs[trainer.current_epoch] += batch[0][:, 0].long().tolist()
