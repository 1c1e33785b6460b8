import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning.pytorch import Callback, LightningDataModule
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from torch import as_tensor
from torch.utils.data import DataLoader, TensorDataset

import adactflow
from adactflow.data import Table
from adactflow.data.images import module as images
from tests.commands import QUICK_RUN_FLAGS, read_csv_rows
from tests.experiments.reports import parse_table

pytestmark = pytest.mark.usefixtures("no_figures")

COMPARE_HOUSES = (
    "compare --config table --data.path houses.csv --data.target price --trainer.max_epochs 2"
)


class KillProcess(Callback):
    def on_train_start(self, *_):
        os._exit(1)


class StartProcess(Callback):
    def on_train_start(self, *_):
        """Start a process as a DataLoader with workers does."""
        process = multiprocessing.Process(target=int, daemon=True)
        process.start()
        process.join()


class NpzDataModule(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*map(as_tensor, np.load("rows.npz").values())), 32)

    test_dataloader = train_dataloader


def test_three_test_images_give_no_verdict(cli, photos):
    flags = "--data.test_fraction 0.07 --activations adact,null --folds 1 --seeds 2 --jobs 1"
    output = cli("compare -c images --data.path photos", flags, *QUICK_RUN_FLAGS).out
    assert "the baseline is null" in output
    assert "too few runs or test rows" in output


def test_default_baseline_is_unconverted_and_single_variant_has_none(cli, table):
    flags = "--folds 2 --jobs 1 --output comparison"
    assert "the baseline is unconverted" in cli(COMPARE_HOUSES, flags).out
    converted, _, unconverted, _ = read_csv_rows("comparison/results.csv")
    assert int(converted["parameters"]) > int(unconverted["parameters"])

    output = cli(COMPARE_HOUSES, flags, "--activations adact").out
    assert "of which 2 are done" in output
    assert "baseline" not in output + Path("comparison/report.md").read_text()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_changed_image_with_same_size_and_mtime_invalidates_results(
    cli, photos, monkeypatch, is_streamed
):
    if is_streamed:
        monkeypatch.setattr(images, "MAX_MEMORY_BYTES", 0)
    lines = ["image,color"]
    for path in sorted(photos.glob("*/*.png")):
        Image.open(path).resize((16, 16)).save(path.with_suffix(".bmp"))
        lines.append(f"{path.with_suffix('.bmp')},{path.parent.name}")
    Path("list.csv").write_text("\n".join(lines))
    command = "compare -c images --data.path list.csv --activations relu --folds 1 --output out"
    cli(command, *QUICK_RUN_FLAGS)
    assert "of which 1 are done" in cli(command, *QUICK_RUN_FLAGS).out

    changed_path = photos / "blue/03.bmp"
    original_stat = changed_path.stat()
    Image.new("RGB", (16, 16)).save(changed_path)
    os.utime(changed_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert "of which 0 are done" in cli(command, *QUICK_RUN_FLAGS).out


def test_changed_file_of_custom_data_module_invalidates_results(cli, blobs):
    inputs, labels = blobs
    command = f"compare --data {__name__}.NpzDataModule --activations relu --output comparison"
    np.savez("rows.npz", inputs, labels)
    cli(command, *QUICK_RUN_FLAGS)
    assert "1 runs, of which 1 are done" in cli(command, *QUICK_RUN_FLAGS).out
    np.savez("rows.npz", inputs, labels[::-1])
    assert "of which 0 are done" in cli(command, *QUICK_RUN_FLAGS).out


def test_folds_match_sklearn_kfold(table):
    prices = np.array([float(row["price"]) for row in read_csv_rows(table)])
    splits = KFold(3, shuffle=True, random_state=0).split(prices)
    for fold_index, (_, test_indices) in enumerate(splits):
        test_targets = Table(str(table), "price", fold=(fold_index, 3)).splits["test"].targets
        assert test_targets[:, 0].tolist() == prices[test_indices].tolist()


def test_grid_writes_report_and_reuses_unchanged_runs(cli, table):
    flags = "--optimizers adact --activations adact,relu --hinges 3,9 --folds 2 --jobs 1"
    assert "6 runs, of which 0 are done" in cli(COMPARE_HOUSES, flags).out
    (directory,) = Path("runs").iterdir()
    results = read_csv_rows(directory / "results.csv")
    assert [row["variant"] for row in results[::2]] == [
        "adact, adact, 3 hinges",
        "adact, adact, 9 hinges",
        "relu, adact",
    ]
    report = (directory / "report.md").read_text()
    mean_error = float(parse_table(report)["adact, adact, 3 hinges"]["test_mse"].split()[0])
    assert mean_error == pytest.approx(np.mean([float(r["test_mse"]) for r in results[:2]]), 1e-3)
    assert "the baseline is relu" in report

    # A run's checkpoint stores its fold, so scoring it selects the same test rows.
    scores = cli(
        "test --ckpt_path", directory / results[1]["folder"] / "checkpoints/best.ckpt"
    ).scores
    assert scores["test_mse"] == pytest.approx(float(results[1]["test_mse"]), rel=1e-4)

    assert "12 runs, of which 6 are done" in cli(COMPARE_HOUSES, flags, "--seeds 2").out
    assert [
        row for row in read_csv_rows(directory / "results.csv") if row["seed"] == "0"
    ] == results

    table.write_text(table.read_text().replace("York", "Bath"))
    flags = "--optimizers adact --activations relu --folds 2 --jobs 1 --output"
    assert "of which 0 are done" in cli(COMPARE_HOUSES, flags, directory).out
    assert read_csv_rows(directory / "results.csv")[0]["parameters"] != results[-1]["parameters"]


def test_parallel_jobs_record_failures_and_escape_variant_names(cli, table):
    Path("variants.yaml").write_text(
        "variants:\n"
        f"  plain: --trainer.callbacks+={__name__}.StartProcess\n"
        "  <b>|same: --data.test_fraction 0.3\n"
        "  diverging: --model.optimizer_args.lr 1e30 --data.batch_size 16\n"
        f"  crashing: --trainer.callbacks+={__name__}.KillProcess\n"
    )
    flags = "--config variants.yaml --model.optimizer sgd --folds 2 --jobs 2 --output comparison"
    assert "4 run(s) failed" in cli(COMPARE_HOUSES, flags).out
    errors = {row["variant"]: row["error"] for row in read_csv_rows("comparison/results.csv")}
    assert "diverged" in errors["diverging"]
    assert "died" in errors["crashing"]
    assert errors["plain"] == ""
    report_lines = Path("comparison/report.md").read_text().splitlines()
    (line,) = (line for line in report_lines if "|same" in line and line.startswith("|"))
    assert line.startswith(r"| \<b\>\|same")
    assert "+0 (+0 to +0)" in line
    assert "within noise" in line


def test_imbalanced_classes_are_compared_by_auc_beside_constant_predictor(tmp_path):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1000, 2)).astype(np.float32)
    y = generator.random(1000) < 1 / (1 + np.exp(4.6 - 1.5 * x[:, 0]))
    settings = {
        "data": {"path": {"x": x[:600], "y": y[:600], "x_test": x[600:], "y_test": y[600:]}},
        "trainer": {"max_epochs": 1},
        "activations": ["relu"],
        "folds": 1,
        "output": tmp_path,
    }
    comparison = adactflow.compare("arrays", **settings)
    run_directory = tmp_path / comparison.results[0]["folder"]
    predictions = adactflow.load(run_directory / "checkpoints/best.ckpt").predict(x[600:])
    expected_auc = roc_auc_score(y[600:], predictions["probability_True"])
    table = parse_table(comparison.table)
    assert float(table["relu"]["test_auc"]) == pytest.approx(expected_auc, abs=1e-4)
    assert float(table["constant predictor"]["test_auc"]) == 0.5
    assert np.load(run_directory / "test_rows.npz")["auc"].mean() == pytest.approx(expected_auc)

    table = parse_table(adactflow.compare("arrays", metric="accuracy", **settings).table)
    majority_accuracy = f"{100 * np.mean(~y[600:]):.2f}"
    assert [row["test_accuracy, %"] for row in table.values()] == [majority_accuracy] * 2
    assert "No better than the constant predictor: relu." in (tmp_path / "report.md").read_text()


def test_misspelt_metric_stops_after_first_run_and_keeps_it(cli, table):
    flags = "--model.optimizer adam --activations relu --folds 2 --jobs 1 --output out --metric"
    error = cli(COMPARE_HOUSES, flags, "test_mea", status=2).err
    assert "'test_mea'" in error
    assert "test_mae" in error
    assert len(list(Path("out/runs").iterdir())) == 1
    output = cli(COMPARE_HOUSES, flags, "train_loss").out
    assert "2 runs, of which 1 are done" in output
    result = read_csv_rows("out/results.csv")[0]
    logged_rows = read_csv_rows(Path("out", result["folder"], "metrics.csv"))
    assert result["train_loss"] == [r["train_loss"] for r in logged_rows if r["train_loss"]][-1]


def test_search_trains_at_each_rate_and_reports_the_best_on_validation_rows(cli, table):
    flags = "--optimizers sgd,cg --model.activation relu --folds 1 --jobs 1 --output out"
    output = cli(COMPARE_HOUSES, flags, "--learning_rates 1e30,1e-6,0.05").out
    too_small, best, diverged, unsearched = read_csv_rows("out/search.csv")
    assert float(best["val_mse"]) < float(too_small["val_mse"])
    assert (diverged["status"], unsearched["learning_rate"]) == ("failed", "")
    assert read_csv_rows("out/results.csv") == [best, unsearched]
    config = yaml.safe_load(Path("out", best["folder"], "config.yaml").read_text())
    assert config["model"]["optimizer_args"]["lr"] == 0.05
    assert parse_table(output)["sgd"]["learning rate"] == "0.05"
    assert "edge" not in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--activations adact --baseline none", "add null"),
        ("--activations adact,rleu", "did you mean relu"),
        ("--activations adact --baseline gelu", "Unknown baseline"),
        ("--activations adact --folds 0", "at least 1"),
        ("--activations adact --folds 150", "too few"),
        ("--activations adact --data.target prise", "did you mean price"),
        ("--activations adact --ckpt_path best.ckpt", "set init_from"),
        ("--metric_mode high", "metric_mode"),
        ("--learning_rates 0.1", "two or more positive numbers"),
        ("--learning_rates 0.1,fast", "two or more positive numbers"),
        ("--learning_rates 0.1,0.2 --model.optimizer lm", "no variant's optimizer takes lr"),
        ("--placements nowhere --folds 1 --jobs 1", "Every run failed"),
    ],
)
def test_invalid_option_exits_with_usage_error(cli, table, flags, message):
    assert message in cli(COMPARE_HOUSES, flags, *QUICK_RUN_FLAGS, status=2).err
