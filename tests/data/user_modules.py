"""LightningDataModules with map-style datasets, as users write them."""

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset, random_split


class Rings(LightningDataModule):
    """400 points, classified by their distance from the origin, of which `held_out` validate."""

    def __init__(self, held_out: int = 33):
        super().__init__()
        self.held_out = held_out

    def setup(self, stage):
        x = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))
        dataset = TensorDataset(x, (x.norm(dim=1) > 1.2).long())
        self.train_set, self.val_set = random_split(dataset, [400 - self.held_out, self.held_out])

    def train_dataloader(self):
        return DataLoader(self.train_set, 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, 16)


class RingsWithHooks(Rings):
    """Its loaders yield dicts of scaled inputs and shifted labels, which its hooks restore."""

    def setup(self, stage):
        super().setup(stage)
        self.train_set = [{"x": x * 256, "y": y + 5} for x, y in self.train_set]
        self.val_set = [{"x": x * 256, "y": y + 5} for x, y in self.val_set]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "y": batch["y"] - 5}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert self.trainer.training or self.trainer.evaluating or self.trainer.sanity_checking
        return batch["x"] / 256, batch["y"]


class FromFile(LightningDataModule):
    """Trains and tests on rows.npz in the working directory."""

    def train_dataloader(self):
        return DataLoader(TensorDataset(*map(torch.tensor, np.load("rows.npz").values())), 32)

    def test_dataloader(self):
        return self.train_dataloader()
