"""Checkpoints of each released format still open. Add files to `stored`; never regenerate them."""

import shutil
from pathlib import Path

import pytest
import torch

import adactflow
from adactflow.checkpoints import Checkpoint, read_checkpoint
from tests.commands import get_checkpoint_path, read_csv_rows

STORED_DIRECTORY = Path(__file__).parent / "stored"

pytestmark = pytest.mark.usefixtures("no_figures")


def read_last_epoch(run):
    return read_checkpoint(get_checkpoint_path(run, "last")).trainer_state["epoch"]


def test_format_1_scores_and_resumes(cli):
    path = STORED_DIRECTORY / "format1.ckpt"
    scores = cli("test --ckpt_path", path).scores
    assert scores["test_accuracy"] == pytest.approx(336 / 359, abs=1e-5)
    run = cli("fit -c", path.with_suffix(".yaml"), "--ckpt_path", path, "--trainer.max_epochs 21")
    assert read_last_epoch(run) == 20
    assert run.scores["test_accuracy"] > 0.92


@pytest.mark.parametrize("version", [2, 3, 5])
def test_later_format_scores_and_resumes(cli, version):
    path = STORED_DIRECTORY / f"format{version}.ckpt"
    shutil.copy(STORED_DIRECTORY / "format2.csv", ".")
    assert cli("test --ckpt_path", path).scores["test_mse"] == pytest.approx(38.616, rel=1e-4)
    config_path = STORED_DIRECTORY / "format2.yaml"
    run = cli("fit --config", config_path, "--ckpt_path", path, "--trainer.max_epochs 3")
    assert read_last_epoch(run) == 2
    legacy_options = read_checkpoint(get_checkpoint_path(run, "last")).metadata.legacy
    assert legacy_options == read_checkpoint(path).metadata.legacy


def test_format_6_gives_stored_predictions():
    table_path = STORED_DIRECTORY / "format6.csv"
    predictions = adactflow.load(STORED_DIRECTORY / "format6.ckpt").predict(table_path)
    expected = [float(row["old_prediction"]) for row in read_csv_rows(table_path)]
    assert predictions["prediction"] == pytest.approx(expected, abs=1e-4)


def test_format_7_language_model_predicts_and_scores_with_its_stored_tokenizer(tmp_path):
    path, text_path = STORED_DIRECTORY / "format7_text.ckpt", tmp_path / "new.txt"
    assert adactflow.load(path).predict("The quick", 20, 0) == " brown fox jumps over"
    text_path.write_text("The lazy fox jumps over the brown dog.")
    scores = adactflow.evaluate(path, data={"path": text_path}, verbose=False)
    assert scores["test_bits_per_byte"] == pytest.approx(7.14538, rel=1e-4)


def test_format_5_is_rewritten_without_row_hashes_and_data_path():
    checkpoint = read_checkpoint(STORED_DIRECTORY / "format5.ckpt")
    assert checkpoint.metadata.rows
    assert "format2.csv" not in repr(checkpoint.to_dict()["adactflow"])
    assert Checkpoint.from_dict(checkpoint.to_dict()).metadata.rows is None


@pytest.mark.parametrize("has_keypoints", [False, True])
def test_format_2_drops_selection_score_only_for_keypoints(has_keypoints):
    stored = torch.load(STORED_DIRECTORY / "format2.ckpt", weights_only=True)
    stored["adactflow"]["description"]["keypoints"] = has_keypoints
    expected = None if has_keypoints else stored["adactflow"]["selection"]
    assert Checkpoint.from_dict(stored).metadata.selection_score == expected
