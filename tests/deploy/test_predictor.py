import errno
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import adactflow
from adactflow import TableClassifier, TableRegressor, UsageError
from adactflow.data import Digits, Table
from tests.commands import QUICK_RUN_FLAGS, get_checkpoint_path, read_csv_rows
from tests.helpers import write_houses_csv

pytestmark = pytest.mark.xdist_group("predictor")

SMALL_MODEL = {"members": 2, "hidden": 8}


@pytest.fixture(scope="module")
def training_path(tmp_path_factory):
    return write_houses_csv(tmp_path_factory.mktemp("training"))


@pytest.fixture(scope="module")
def run(training_path):
    return adactflow.fit(
        "table",
        data={"path": str(training_path), "target": "price"},
        model={"backbone_args": SMALL_MODEL},
        trainer={"max_epochs": 3, "default_root_dir": str(training_path.parent / "runs")},
    )


@pytest.fixture(scope="module")
def predictor(run):
    return adactflow.load(run.checkpoint)


def predict_csv(cli, checkpoint_path, text):
    """Run the `predict` command on a CSV file that contains `text`, and return the output rows."""
    Path("new.csv").write_text(text)
    cli("predict --data.path new.csv --output out/predictions.csv --ckpt_path", checkpoint_path)
    return read_csv_rows("out/predictions.csv")


def read_directory_files():
    return {path: path.read_bytes() for path in Path().glob("*.*")}


def test_predict_command_matches_predictor_and_test_score(cli, run, predictor, table):
    rows = predict_csv(cli, run.checkpoint, table.read_text())
    predictions = np.array([float(row["prediction"]) for row in rows])
    assert predictor.predict(table)["prediction"].tolist() == predictions.tolist()
    prices = pd.read_csv(table).price.to_numpy()
    is_test = np.isin(prices, Table(table, "price").splits["test"].targets)
    test_mae = np.abs(predictions - prices)[is_test].mean()
    assert test_mae == pytest.approx(run.metrics["test_mae"], rel=1e-4)


def test_prediction_is_independent_of_table_format(predictor, table):
    expected = predictor.predict(table)["prediction"][:1]
    size, age, town, _, grade = table.read_text().splitlines()[1].split(",")
    reordered, headerless = table.with_name("reordered.csv"), table.with_name("headerless.csv")
    reordered.write_text(
        f"note;GRADE;Town;age;size\nx;{grade};{town};{age};{size}".replace(".", ",")
    )
    headerless.write_text(f"{size},{age},{town},{grade}\n")
    columns = {"size": [float(size)], "age": [float(age)], "town": [town], "grade": [grade]}
    for data in (reordered, headerless, columns):
        assert predictor.predict(data)["prediction"] == pytest.approx(expected, rel=1e-5)


def test_missing_and_unseen_values_give_same_prediction(predictor, table):
    path = table.with_name("new.csv")
    path.write_text("size,age,town,grade\n,?,Paris,\nNA,NA,NA,NA\n1e9,0,york,dear\n")
    predictions = predictor.predict(path)["prediction"]
    assert predictions[0] == predictions[1]
    assert 0 < predictions[0] < pd.read_csv(table).price.max()


def test_missing_and_unseen_values_are_reported(cli, run, predictor, table):
    frame = pd.read_csv(table)
    frame.loc[3:, "town"] = "Paris"
    frame.loc[:4, "age"] = None
    frame.to_csv("new.csv", index=False)
    result = cli("predict --data.path new.csv --ckpt_path", run.checkpoint)
    assert "age (5 missing), town (200 unseen)" in result.out
    with pytest.warns(UserWarning, match=r"203 rows.* training: town \(200 unseen\)\.$"):
        predictor.predict(frame)


def test_errors_suggest_only_options_of_called_interface(cli, run, predictor):
    Path("new.csv").write_text('size,age,town,grade\n"1,250",30,York,dear\n')
    result = cli("predict --data.path new.csv --ckpt_path", run.checkpoint, status=2)
    assert "set `--data.decimal` to" in result.err
    with pytest.raises(UsageError, match="set `decimal` to"):
        predictor.predict("new.csv")
    with pytest.raises(UsageError, match=r"not a number; correct it or leave it empty\.$"):
        predictor.predict({"size": "big", "age": 30, "town": "York", "grade": "dear"})


def test_pickled_predictor_and_explanation_name_no_table_internals(run, predictor, table):
    explanation = run.explain()
    content = pickle.dumps((predictor, explanation))
    assert b"adactflow.data.tabular" not in content
    loaded_predictor, loaded_explanation = pickle.loads(content)
    np.testing.assert_equal(loaded_predictor.predict(table), predictor.predict(table))
    np.testing.assert_equal(loaded_explanation.importances, explanation.importances)


def test_classifier_output_has_probabilities_and_escapes_formulas(cli, table):
    frame = pd.read_csv(table).replace("dear", "=1+1")
    classifier = TableClassifier(max_iter=2, **SMALL_MODEL)
    classifier.fit(frame.drop(columns="grade"), frame.grade).save("model.ckpt")
    rows = predict_csv(cli, Path("model.ckpt"), table.read_text())
    assert list(rows[0]) == ["prediction", "probability_=1+1", "probability_cheap"]
    for row in rows:
        formula, cheap = float(row["probability_=1+1"]), float(row["probability_cheap"])
        assert formula + cheap == pytest.approx(1)
        assert row["prediction"] == ("'=1+1" if formula > cheap else "cheap")


def test_multiple_targets_give_one_column_each(tmp_path, table):
    frame = pd.read_csv(table)
    regressor = TableRegressor(max_iter=1, **SMALL_MODEL)
    regressor.fit(frame[["size", "town"]], frame[["price", "age"]]).save(tmp_path / "model.ckpt")
    columns = adactflow.load(tmp_path / "model.ckpt").predict(table)
    assert list(columns) == ["prediction_price", "prediction_age"]


def test_format_1_checkpoint_predicts_npz_file(cli):
    inputs, targets = Digits().splits["test"]
    np.savez("new.npz", inputs[:, 0])
    checkpoint_path = Path(__file__).parents[1] / "migrations/stored/format1.ckpt"
    cli("predict --data.path new.npz --ckpt_path", checkpoint_path)
    assert (pd.read_csv("predictions.csv").prediction == targets).sum() == 336


def test_failed_predict_command_leaves_files_unchanged(cli, run, table, monkeypatch):
    Path("predictions.csv").write_text("old")
    Path("incomplete.csv").write_text("age,town,grade\n30,York,dear\n")
    Path("invalid.csv").write_text("size,age,town,grade\nbig,30,York,dear\n")
    expected_files = read_directory_files()
    command = "predict --ckpt_path", run.checkpoint, "--data.path"
    assert "no column 'size'" in cli(*command, "incomplete.csv", status=2).err
    assert "'big'" in cli(*command, "invalid.csv", status=2).err
    assert "overwrite" in cli(*command, table, "--output", table, status=2).err

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert "No space left" in cli(*command, table, status=2).err
    assert read_directory_files() == expected_files


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_replaced_output_file_keeps_its_permissions(cli, run, table, mode):
    output_path = Path("predictions.csv")
    output_path.write_text("old")
    output_path.chmod(mode)
    cli("predict --data.path", table, "--ckpt_path", run.checkpoint)
    assert len(read_csv_rows(output_path)) == 203
    assert output_path.stat().st_mode & 0o777 == mode


def test_output_path_of_training_table_or_run_file_raises_usage_error(cli, run, training_path):
    shutil.copy(training_path, "new.csv")
    shutil.copy(training_path, "moved.csv")
    Path("link.csv").symlink_to(training_path)
    command = "predict --data.path new.csv --ckpt_path", run.checkpoint, "--output"
    for path in (training_path, Path("link.csv"), Path("moved.csv"), run.folder / "metrics.csv"):
        content = path.read_bytes()
        assert "would overwrite" in cli(*command, path, status=2).err
        assert path.read_bytes() == content


def test_output_path_inside_training_directory_raises_usage_error(cli, photos):
    lines = (f"{p.parent.name}/{p.name},{p.parent.name}" for p in sorted(photos.glob("*/*.png")))
    (photos / "train.csv").write_text("\n".join(["file,colour", *lines]))
    flags = "--data.image_size 8 --model.backbone_args.blocks 1 --model.activation relu"
    run = cli("fit -c images --data.path photos", flags, *QUICK_RUN_FLAGS)
    checkpoint_path = get_checkpoint_path(run)
    command = "predict --data.path photos/red --ckpt_path", checkpoint_path, "--output"
    assert "overwrite" in cli(*command, "photos/train.csv", status=2).err
    result = cli("plot --output photos/red/00.png --ckpt_path", checkpoint_path, status=2)
    assert "overwrite" in result.err
    (photos / "predictions.csv").write_text("old")
    cli(*command, "photos/predictions.csv")
    assert len(read_csv_rows("photos/predictions.csv")) == 20
