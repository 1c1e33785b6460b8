"""Which rows `evaluate`, and the `test` and `validate` commands, score."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adactflow
from adactflow.data.row_record import RowRecord
from tests.commands import QUICK_RUN_FLAGS, get_checkpoint_path, load_run_model, read_csv_rows

pytestmark = pytest.mark.usefixtures("fast_run")

FIT_TABLE = "fit -c table --data.path houses.csv --data.target price --trainer.max_epochs 2"
SMALL_ENSEMBLE = "--model.backbone_args.members 2 --model.backbone_args.hidden 8"
STORED_DIRECTORY = Path(__file__).parents[1] / "migrations/stored"


def rewrite_csv(source, destination, transform_lines):
    header, *lines = Path(source).read_text().splitlines()
    Path(destination).write_text("\n".join([header, *transform_lines(lines)]))


def alter_rows(lines):
    """Return rows that differ from `lines` in the first column."""
    return [f"1{line}" for line in lines]


def compute_mae(checkpoint_path, csv_path):
    targets = [float(row["price"]) for row in read_csv_rows(csv_path)]
    return np.abs(adactflow.load(checkpoint_path).predict(csv_path)["prediction"] - targets).mean()


def test_every_row_of_other_data_is_scored(cli, table):
    checkpoint_path = get_checkpoint_path(cli(FIT_TABLE, SMALL_ENSEMBLE))
    for row_count, command, split in (
        (1, "test", "test"),
        (50, "validate", "val"),
        (203, "test", "test"),
    ):
        rewrite_csv(table, "holdout.csv", lambda lines, n=row_count: alter_rows(lines[:n]))
        expected = compute_mae(checkpoint_path, "holdout.csv")
        result = cli(command, "--data.path holdout.csv --ckpt_path", checkpoint_path)
        assert f"Rows: {row_count} {split}." in result.out
        assert result.scores[f"{split}_mae"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "flags", [SMALL_ENSEMBLE, "--model.optimizer adam"], ids=["anneal", "adam"]
)
def test_reordered_rows_keep_their_split(cli, table, flags):
    rewrite_csv(table, table, lambda lines: lines + lines[:40])  # adds duplicates
    run = cli(FIT_TABLE, flags, "--model.schedule constant")
    uninterrupted_run = cli(FIT_TABLE, flags, "--model.schedule constant --trainer.max_epochs 3")
    rewrite_csv(table, table, sorted)
    shutil.copy(table, "sorted.csv")
    for command in ("test", "validate", "test --data.path sorted.csv --data.split_seed 5"):
        scores = cli(command, "--ckpt_path", get_checkpoint_path(run)).scores
        assert scores.items() <= run.scores.items()

    resumed_run = cli("fit --trainer.max_epochs 3 --ckpt_path", get_checkpoint_path(run, "last"))
    torch.testing.assert_close(
        load_run_model(resumed_run).state_dict(), load_run_model(uninterrupted_run).state_dict()
    )
    scores = cli("test --ckpt_path", get_checkpoint_path(resumed_run)).scores
    assert scores.items() <= resumed_run.scores.items()


def test_extended_file_is_scored_on_test_rows_and_new_rows(cli, table):
    run = cli(FIT_TABLE, SMALL_ENSEMBLE)
    checkpoint_path = get_checkpoint_path(run)
    rewrite_csv(table, "new.csv", lambda lines: alter_rows(lines[:9]))
    rewrite_csv(table, table, lambda lines: alter_rows(lines[:9]) + lines)
    total_error = 41 * run.scores["test_mae"] + 9 * compute_mae(checkpoint_path, "new.csv")
    scores = adactflow.evaluate(checkpoint_path)
    assert scores["test_mae"] == pytest.approx(total_error / 50, rel=1e-4)
    rewrite_csv(table, "subset.csv", lambda lines: lines[:60])
    output = cli("test --data.path subset.csv --ckpt_path", checkpoint_path).out
    assert "equal training rows" in output


def test_chance_duplicates_do_not_identify_training_data(cli):
    for name, x in zip("ab", np.random.default_rng(0).integers(2, size=(2, 400, 3)), strict=True):
        np.savez(name, x=x, y=x.sum(1) > 1)
    checkpoint_path = get_checkpoint_path(cli("fit -c arrays --data.path a.npz", *QUICK_RUN_FLAGS))
    assert "Rows: 400 test." in cli("test --data.path b.npz --ckpt_path", checkpoint_path).out


def test_arrays_that_lack_a_class_keep_checkpoint_labels(cli, blobs):
    x, y = blobs
    np.savez("train.npz", x, y)
    np.savez("other.npz", x[y > 0] + 0.1, y[y > 0].astype(float))
    run = cli("fit -c arrays --data.path train.npz --trainer.max_epochs 9")
    result = cli("test --data.path other.npz --ckpt_path", get_checkpoint_path(run))
    assert f"Rows: {(y > 0).sum()} test." in result.out
    assert result.scores["test_accuracy"] > 0.95


def test_images_are_identified_by_content_and_may_lack_a_class(cli, photos):
    run = cli("fit -c images --data.path photos --trainer.max_epochs 1")
    for index, image_path in enumerate(sorted(photos.glob("*/*.png"), reverse=True)):
        image_path.rename(image_path.with_name(f"renamed {index:02}.png"))
    assert cli("test --ckpt_path", get_checkpoint_path(run)).scores.items() <= run.scores.items()
    shutil.rmtree(photos / "blue")
    output = cli("test --ckpt_path", get_checkpoint_path(run)).out
    assert "Rows: 5 test.\n15 image(s) are not scored" in output  # of the 20 red ones


def test_checkpoint_without_row_hashes_scores_other_data_but_rejects_reordered_data():
    checkpoint_path = STORED_DIRECTORY / "format3.ckpt"
    training_table = STORED_DIRECTORY / "format2.csv"
    rewrite_csv(training_table, "holdout.csv", lambda lines: alter_rows(lines[:30]))
    scores = adactflow.evaluate(checkpoint_path, data={"path": "holdout.csv"})
    expected = compute_mae(checkpoint_path, "holdout.csv")
    assert scores["test_mae"] == pytest.approx(expected, rel=1e-4)
    rewrite_csv(training_table, training_table.name, sorted)
    with pytest.raises(adactflow.UsageError, match="restore the data"):
        adactflow.evaluate(checkpoint_path)


@given(st.lists(st.integers(-4, 4), min_size=1), st.lists(st.integers(-4, 4), min_size=1))
def test_duplicate_row_hashes_are_matched_one_to_one(recorded, current):
    indices = RowRecord(np.array(recorded), {}).locate_rows(np.array(current))
    matches = [(value, index) for value, index in zip(recorded, indices, strict=True) if index >= 0]
    assert all(current[index] == value for value, index in matches)
    expected_count = sum(min(recorded.count(v), current.count(v)) for v in set(recorded))
    assert len({index for _, index in matches}) == len(matches) == expected_count
