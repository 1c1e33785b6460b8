"""Splits by duplicate rows, by group and by time, and the folds of a self-validating optimizer."""

import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import adactflow
from adactflow.data import Table
from adactflow.data.module import DataRequirements
from adactflow.optim import Anneal
from adactflow.optim.anneal.validation import compute_held_out_mask
from adactflow.optim.fold_keys import compute_fold_keys
from tests.tasks.training import run_fit

SMALL_COMMITTEE = {"backbone_args": {"members": 4, "hidden": 16}}


@pytest.fixture
def visits():
    """Five nearly equal rows for each of 120 patients, whose labels are random."""
    generator = np.random.default_rng(0)
    patients = generator.permutation(np.repeat(np.arange(120), 5))
    x = generator.normal(size=(120, 6))[patients] + generator.normal(0, 0.01, (600, 6))
    frame = pd.DataFrame(x).add_prefix("x").assign(patient=[f"p{p}" for p in patients])
    return frame.assign(y=generator.choice(["ill", "well"], 120)[patients])


@pytest.fixture
def sales():
    days = np.random.default_rng(0).integers(200, size=640)
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).strftime("%d/%m/%Y")
    return pd.DataFrame({"date": dates, "day": days, "y": np.arange(640) / 7})


@pytest.mark.parametrize("fold", [None, (1, 4)])
@pytest.mark.parametrize("grouping", ["column", "duplicates"])
def test_each_group_is_in_one_split(visits, grouping, fold):
    options = {"group": "patient"}
    if grouping == "duplicates":
        visits = visits.groupby("patient").transform("first").assign(patient=visits.patient)
        options = {"columns": {"patient": "drop"}}
    splits = Table(visits.assign(id=range(600)), "y", fold=fold, **options).row_record.splits
    assert sorted(np.concatenate(list(splits.values()))) == list(range(600))
    assert sum(visits.patient[rows].nunique() for rows in splits.values()) == 120
    assert len(splits["test"]) == (150 if fold else 120)


def test_split_copies_allows_duplicates_in_different_splits(table):
    frame = pd.read_csv(table)
    splits = Table(pd.concat([frame, frame]), "price", split_copies=True).row_record.splits
    assert set(splits["train"] % len(frame)) & set(splits["test"] % len(frame))


def test_copies_with_conflicting_targets_stay_in_one_split(table):
    frame = pd.read_csv(table).drop(columns="grade")
    copies = frame.assign(price=frame.price + (frame.index < 20))
    splits = Table(pd.concat([frame, copies]), "price").row_record.splits
    assert not set(splits["train"] % len(frame)) & set(splits["test"] % len(frame))


def generate_sparse_flags(generator):
    flags = pd.DataFrame(generator.random((3000, 12)) < 0.08).add_prefix("flag")
    return flags.assign(y=generator.random(3000) < 0.08 + 0.2 * flags.iloc[:, :6].sum(axis=1))


def generate_repeated_measurements(generator):
    products = pd.DataFrame(generator.normal(size=(100, 5))).add_prefix("x")
    return products.iloc[np.arange(3000) % 100].assign(y=generator.random(3000) < 0.3)


def generate_lookup_table(generator):
    shops = generator.integers(200, size=3000)
    return pd.DataFrame({"shop": [f"s{shop}" for shop in shops], "y": shops % 2})


@pytest.mark.parametrize(
    "generate", [generate_sparse_flags, generate_repeated_measurements, generate_lookup_table]
)
def test_rows_that_are_not_copies_are_split_like_independent_rows(generate):
    frame = generate(np.random.default_rng(0))
    actual, expected = (Table(frame, "y", split_copies=flag).row_record for flag in (False, True))
    np.testing.assert_equal(actual.splits, expected.splits)


def test_files_beside_training_file_are_the_other_splits(tmp_path, table):
    frame = pd.read_csv(table).drop(columns="price")
    frame[:100].to_csv(tmp_path / "train.csv", index=False)
    frame[100:160].iloc[:, ::-1].to_csv(tmp_path / "val.csv", index=False, sep=";")
    frame[160:].to_csv(tmp_path / "test.csv", index=False)
    data = Table(tmp_path, "grade")
    assert data.split_sizes == {"train": 100, "val": 60, "test": 43}
    for split, rows in (("val", frame[100:160]), ("test", frame[160:])):
        expected = np.c_[rows[["size", "age"]], pd.get_dummies(rows.town)].astype(np.float32)
        np.testing.assert_equal(data.splits[split].inputs, expected)
        np.testing.assert_equal(data.splits[split].targets, rows.grade == "dear")

    expected_sizes = {"train": 80, "val": 60, "test": 20}
    assert Table(tmp_path / "train.csv", "grade").split_sizes == expected_sizes
    frame[160:].drop(columns="grade").to_csv(tmp_path / "test.csv", index=False)
    assert Table(tmp_path, "grade").split_sizes == expected_sizes


def test_run_is_validated_on_validation_file(tmp_path, table):
    frame = pd.read_csv(table)
    frame[:150].to_csv(tmp_path / "train.csv", index=False)
    frame[150:].to_csv(tmp_path / "val.csv", index=False)
    data = {"path": str(tmp_path), "target": "price"}
    run = run_fit(tmp_path, "table", {"max_epochs": 2}, data=data, model=SMALL_COMMITTEE)
    errors = run.predict(frame[150:])["prediction"] - frame.price[150:]
    assert run.metrics["val_mse"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    scores = adactflow.evaluate(run.checkpoint, split="val", verbose=False)
    assert scores.items() <= run.metrics.items()


def test_group_like_column_adds_note(visits):
    data = Table(visits, "y")
    assert data.splits
    assert any("data.group" in note for note in data.notes)


def test_grouped_run_does_not_leak_labels_into_scores(tmp_path, visits):
    visits.to_csv(tmp_path / "visits.csv", index=False)
    data = {"path": str(tmp_path / "visits.csv"), "target": "y", "group": "patient"}
    run = run_fit(tmp_path, "table", {"max_epochs": 3}, data=data, model=SMALL_COMMITTEE)
    assert max(run.metrics["val_accuracy"], run.metrics["test_accuracy"]) < 0.72
    assert run.metrics["test_loss"] < 0.8
    val_metrics = adactflow.evaluate(run.checkpoint, split="val", verbose=False)
    assert val_metrics.items() <= run.metrics.items()

    # New rows need no group column, and are all scored.
    trained = {"trained_on": run.module.description, "scored_split": "test"}
    trained["trained_rows"] = Table(**data).row_record
    new_rows = Table(visits[:50].drop(columns="patient").assign(x0=1), "y", group="patient")
    assert new_rows.copy_for_run(DataRequirements(**trained)).split_sizes == {"test": 50}


def test_fold_keys_survive_subclass_transfer_hook(tmp_path, visits):
    class TableWithHook(Table):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0], batch[1]

    data = TableWithHook(visits, "y", group="patient")
    with mock.patch.object(Anneal, "step", autospec=True, side_effect=Anneal.step) as step:
        run = run_fit(tmp_path, "table", {"max_epochs": 1}, data=data, model=SMALL_COMMITTEE)
    assert step.call_args.kwargs["keys"].unique(return_counts=True)[1].tolist() == [5] * 96
    # Four members hold out two of the 16 folds, so validation scores only those rows.
    assert len(run.module.evaluations["val"].row_scores["loss"]) == pytest.approx(60, abs=10)


@pytest.mark.parametrize("time", ["date", "day"])
@pytest.mark.parametrize("fold", [None, (0, 3), (2, 3)])
def test_time_splits_are_chronological(sales, time, fold):
    splits = Table(sales, "y", time=time, fold=fold).row_record.splits
    train, val, test = (sales.day[splits[name]] for name in ("train", "val", "test"))
    assert train.max() < val.min() <= val.max() < test.min()
    assert len(test) == pytest.approx(160 if fold else 128, abs=8)


def test_fold_keys_hold_out_latest_time_blocks(sales):
    data = Table(sales, "y", time="date").copy_for_run(DataRequirements(holds_out_rows=True))
    days = sales.day[data.row_record.splits["train"]].to_numpy()
    keys = compute_fold_keys(data.prepared.train_group_ids, data.prepared.train_times)
    masks = compute_held_out_mask(12, torch.tensor(keys), len(keys)).numpy()
    blocks = [days[mask] for mask in (*masks[::2], ~masks.any(0))]
    assert all(later.min() > earlier.max() for later, earlier in itertools.pairwise(blocks))


def test_folds_of_preloaded_table_partition_groups(visits):
    data = Table(visits, "y", group="patient")
    data.preload()
    folds = [data.copy_for_run(DataRequirements(), fold=(index, 3)) for index in range(3)]
    test_patients = [set(visits.patient[fold.row_record.splits["test"]]) for fold in folds]
    assert [len(patients) for patients in test_patients] == [40, 40, 40]
    assert len(set.union(*test_patients)) == 120


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "day", "time": "day"}, "not both"),
        ({"group": "dote"}, "did you mean date"),
        ({"group": "constant"}, "1 groups are too few"),
        ({"time": "incomplete"}, "Row 3 .* has no time"),
    ],
)
def test_invalid_group_or_time_raises_usage_error(sales, options, message):
    frame = sales.assign(constant="a", incomplete=sales.day.where(sales.index != 2))
    with pytest.raises(adactflow.UsageError, match=message):
        Table(frame, "y", **options).train_dataloader()
