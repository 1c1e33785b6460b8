"""Files that are meant to be shared hold no training row, rare level, row hash or local path."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import adactflow
from adactflow import files
from adactflow.checkpoints import read_checkpoint
from tests.commands import read_csv_rows
from tests.tasks.training import run_fit

pytestmark = pytest.mark.xdist_group("shared_files")


@pytest.fixture(scope="module")
def staff():
    """Four rows for each of 120 people, and then one row for each of 120 others."""
    generator = np.random.default_rng(0)
    people = np.r_[np.arange(480) % 120, np.arange(120, 240)]
    emails = [f"{'regular' if index < 120 else 'single'}{index}@example.org" for index in people]
    frame = pd.DataFrame(generator.normal(size=(600, 3))).add_prefix("x").assign(email=emails)
    return frame.assign(salary=generator.normal(size=240)[people] + frame.x0)


@pytest.fixture(scope="module")
def run(staff, tmp_path_factory):
    directory = tmp_path_factory.mktemp("confidential")
    staff.to_csv(directory / "staff.csv", index=False)
    data = {"path": str(directory / "staff.csv"), "target": "salary"}
    model = {"backbone_args": {"members": 2, "hidden": 8}}
    return run_fit(directory, "table", {"max_epochs": 1}, data=data, model=model)


def count_stored_rows(content, rows):
    """Count the `rows` of which every value is in `content`, in either precision."""
    return sum(
        all(value.tobytes() in content for value in row.astype(dtype))
        for row in rows
        for dtype in (np.float32, np.float64)
    )


@pytest.mark.parametrize("name", ["best.ckpt", "last.ckpt"])
def test_checkpoint_holds_nothing_of_single_rows(staff, run, name):
    content = run.checkpoint.with_name(name).read_bytes()
    assert b"regular7@" in content
    assert not any(text in content for text in (b"single", b"confidential", b"staff.csv"))
    hashes = read_checkpoint(run.checkpoint).metadata.rows["hashes"].numpy()
    assert not any(row_hash.tobytes() in content for row_hash in hashes)
    rows = staff[["x0", "x1", "x2"]].to_numpy(np.float32)
    standardized = run.module.scale_inputs(torch.tensor(np.pad(rows, ((0, 0), (0, 1)))))[:, :3]
    assert count_stored_rows(content, rows) == 0
    # The quantile transform has a ninth of each column's values, so a few rows match by chance.
    assert count_stored_rows(content, standardized.numpy()) < 5


def test_pickle_holds_no_rows_and_no_level_without_weight(staff):
    inputs, weights = staff.drop(columns="salary"), staff.email != "regular7@example.org"
    model = adactflow.TableRegressor(max_iter=1, members=2, hidden=8)
    content = pickle.dumps(model.fit(inputs, staff.salary, weights))
    assert b"regular8@" in content
    assert not any(text in content for text in (b"single", b"regular7@"))
    assert count_stored_rows(content, inputs[["x0", "x1", "x2"]].to_numpy(np.float32)) == 0


def test_moved_checkpoint_scores_test_rows_of_run_and_all_new_rows(staff, run, tmp_path):
    path = shutil.copy(run.checkpoint, tmp_path)
    assert read_checkpoint(path).metadata.rows is None
    staff.to_csv("staff.csv", index=False)
    scores = adactflow.evaluate(path, data={"path": "staff.csv"}, verbose=False)
    assert scores.items() <= run.metrics.items()

    staff[:50].to_csv("new.csv", index=False)
    errors = run.predict(staff[:50])["prediction"] - staff.salary[:50]
    scores = adactflow.evaluate(path, data={"path": "new.csv"}, verbose=False)
    assert scores["test_mse"] == pytest.approx(np.mean(errors**2), rel=1e-4)


def test_record_of_another_run_is_ignored(run, tmp_path):
    shutil.copytree(run.folder, tmp_path / "run")
    record = torch.load(tmp_path / "run/splits.pt")
    torch.save(record | {"run_id": "other"}, tmp_path / "run/splits.pt")
    assert read_checkpoint(tmp_path / "run/checkpoints/best.ckpt").metadata.rows is None


def test_csv_escapes_only_formulas():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "-cmd|' /C calc'!A0"]
    labels = ["+", "-", "--", "+/-", "=", "-1", "+2.5", "-5%", "A+", "<=50K"]
    files.write_csv("labels.csv", ["label"], [[cell] for cell in formulas + labels])
    expected = [f"'{formula}" for formula in formulas] + labels
    assert [row["label"] for row in read_csv_rows("labels.csv")] == expected
