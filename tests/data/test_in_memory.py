"""Splitting, statistics and batching in `InMemory`, and its interface for subclasses."""

import numpy as np
import pytest
import torch

from adactflow.data import Arrays, Digits, InMemory, device_cache
from adactflow.data.in_memory import Rows, Source


def test_subclass_needs_only_read():
    class Parity(InMemory):
        def read(self):
            numbers = np.arange(100)
            return Source(Rows(numbers[:, None] / 2, numbers % 2), None, ["even", "odd"])

    data = Parity(batch_size=50)
    assert data.split_sizes == {"train": 72, "val": 8, "test": 20}
    assert data.description.classes == ["even", "odd"]
    assert [len(targets) for _, targets in data.train_dataloader()] == [50, 22]


def test_splits_are_disjoint_stratified_and_depend_only_on_split_seed():
    arrays = {"x": np.arange(500.0), "y": np.arange(500) % 5 == 0}
    splits = Arrays(arrays).splits
    all_inputs = np.concatenate([rows.inputs[:, 0] for rows in splits.values()])
    assert sorted(all_inputs) == list(range(500))
    assert [len(rows.targets) for rows in splits.values()] == [360, 40, 100]
    assert {rows.targets.mean() for rows in splits.values()} == {0.2}
    torch.manual_seed(1)
    np.testing.assert_equal(Arrays(arrays).splits, splits)
    reseeded_splits = Arrays(arrays, split_seed=1).splits
    assert not np.array_equal(reseeded_splits["val"].inputs, splits["val"].inputs)


def test_statistics_are_exact_and_use_only_training_rows():
    x = np.stack([np.random.default_rng(0).normal(1e8, 2, 200), np.full(200, 0.1)], 1)
    data = Arrays({"x": x, "y": x[:, 0] * 3})
    inputs, targets = data.splits["train"]
    assert data.description.input_mean == pytest.approx(inputs.mean(0), rel=1e-14)
    assert data.description.input_std == pytest.approx([inputs[:, 0].std(), 1])
    assert data.description.target_std == pytest.approx([targets.std()])


def test_statistics_include_subclass_transfer_hook(blobs):
    class Shifted(Arrays):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 100, batch[1]

    arrays = {"x": blobs[0], "y": blobs[1]}
    expected = np.add(Arrays(arrays).description.input_mean, 100)
    assert Shifted(arrays).description.input_mean == pytest.approx(expected)


@pytest.mark.parametrize(("batch_size", "expected_count"), [(100, 1294), (1293, 1293)])
def test_train_loader_drops_only_a_single_row_batch(batch_size, expected_count):
    loader = Digits(batch_size).train_dataloader()
    assert sum(len(targets) for _, targets in loader) == expected_count


def test_train_loader_reshuffles_without_trainer():
    loader = Digits().train_dataloader()
    assert not torch.equal(next(iter(loader))[1], next(iter(loader))[1])


def test_index_on_device_matches_numpy_indexing(device, monkeypatch):
    monkeypatch.setattr(device_cache, "UPLOAD_CHUNK_BYTES", 1000)
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(50, 6, 5, 3), dtype=np.uint8).transpose(0, 3, 1, 2)
    arrays = images, np.arange(50)[::-1]
    batch_indices = np.split(generator.permutation(50), [16, 32, 48])
    tensors = tuple(device_cache.upload_array(array, torch.device(device)) for array in arrays)
    batches = device_cache.index_on_device(tensors, batch_indices)
    for indices, batch in zip(batch_indices, batches, strict=True):
        for array, tensor in zip(arrays, batch, strict=True):
            np.testing.assert_array_equal(tensor.cpu(), array[indices])
