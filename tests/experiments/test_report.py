"""Compose reports from constructed results, without training."""

import html
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from adactflow.checkpoints.monitoring import MonitoredMetric
from adactflow.errors import UsageError
from adactflow.experiments import documents
from adactflow.experiments.metrics import MetricRequest, list_default_metrics
from adactflow.experiments.records import RunRecord, TrialResult
from adactflow.experiments.report import ResultSet, compose_report
from adactflow.experiments.table import select_format
from tests.experiments.reports import parse_table

SPECIAL_NAME = r"[$\x$] 5% & <b>__a__|b--c #1 ~^{β}"


def create_result(variant="relu", seed=0, rate=None, val=(), test=(), step_seconds=0.002):
    metrics = {"train": {"train_loss": 1.0}, "val": dict(val), "test": dict(test)}
    costs = {"parameters": 1200, "seconds": 3.0, "step_seconds": step_seconds}
    record = RunRecord(str(seed), metrics, {}, ["loss"], costs)
    return TrialResult(variant, 0, seed, rate, record)


def create_result_set(results, metric=None, mode=None, grid=(), monitor=("val_loss",)):
    return ResultSet(results, MetricRequest(metric, mode, MonitoredMetric(*monitor)), grid)


def compose(directory, result_set):
    report = compose_report(directory, result_set, "relu", 1, "Summary.")
    return report, parse_table(documents.format_markdown_table(report.table))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("test_dice", {}, "better"),
        ("test_dice_loss", {}, "worse"),
        ("test_dice", {"mode": "min"}, "worse"),
        ("test_dice", {"monitor": ("val/dice", "min")}, "worse"),
        ("test_quality", {}, "higher"),
    ],
)
def test_verdict_on_higher_score_follows_direction(tmp_path, name, options, expected):
    results = [
        create_result(variant, seed, test={name: 0.5 + gain * (1 + seed / 100)})
        for variant, gain in (("relu", 0), ("adact", 0.2))
        for seed in range(3)
    ]
    _, table = compose(tmp_path, create_result_set(results, name, **options))
    assert table["adact"]["verdict"] == expected


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        (None, "valid_loss"),
        ("iou", "test/IoU"),
        ("val/IoU", "val/IoU"),
        ("train_loss",) * 2,
        ("test_f1", "test_f1_epoch"),
    ],
)
def test_metric_is_found_by_exact_or_unqualified_name(requested, expected):
    result = create_result(
        val={"valid_loss": 1, "val/IoU": 1}, test={"test/IoU": 1, "test_f1_epoch": 1}
    )
    assert create_result_set([result], requested).metric.name == expected


def test_default_metric_of_module_without_validation_loss_is_not_training_loss():
    run = SimpleNamespace(module=object(), metrics={"val_count": 8, "val_dice": 0.5})
    assert list_default_metrics(run, monitor=None) == ["dice"]


def test_search_ignores_test_scores_and_other_seeds_and_reports_edge(tmp_path):
    grid = [0.001, 0.01, 0.1]
    validation_dice_by_seed = [[0.1, 0.9, 0.5], [0.1, 0.2, 0.3], [0.7, 0.7, float("nan")]]
    results = [
        create_result(
            "relu", seed, rate, {"val_dice": dice, "val_loss": 1 - rate}, {"test_dice": 1 - rate}
        )
        for seed, scores in enumerate(validation_dice_by_seed)
        for rate, dice in zip(grid, scores, strict=True)
    ]
    result_set = create_result_set(results, "test_dice", grid=grid)
    assert [result.learning_rate for result in result_set.selected_results] == [0.01, 0.1, 0.01]
    report, table = compose(tmp_path, result_set)
    assert table["relu"]["learning rate"] == "0.01 (2 of 3); 0.1 (1 of 3, edge)"
    (warning,) = report.warnings
    assert "largest learning rate, 0.1, in 1 of 3" in warning


def test_search_without_validation_scores_raises_usage_error():
    results = [create_result(rate=0.1, test={"test_loss": 1})]
    with pytest.raises(UsageError, match="needs a validation score"):
        _ = create_result_set(results, grid=[0.1, 1]).selected_results


def test_run_without_finite_score_is_excluded_and_listed(tmp_path):
    losses = 0.25, float("nan")
    results = [create_result(seed=seed, test={"test_loss": v}) for seed, v in enumerate(losses)]
    report, table = compose(tmp_path, create_result_set(results))
    assert (table["relu"]["runs"], table["relu"]["test_loss"]) == ("1", "0.2500")
    assert "seed 1. It logged no finite test_loss" in report.paragraphs[-1]


def test_logged_metric_does_not_overwrite_column_of_same_name():
    result = create_result(val={"val_loss": 1, "seconds": 7.0})
    row = create_result_set([result]).create_row(result)
    assert (row["seconds"], row["logged_seconds"]) == (3.0, 7.0)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.5, 12.0], ["0.5000", "12.0000"]),
        ([123456.7, 0], ["123457", "0"]),
        ([1e-9, 0.5], ["1.000e-09", "5.000e-01"]),
    ],
)
def test_select_format_gives_one_precision(values, expected):
    assert [format(value, select_format(values, 4)) for value in values] == expected


@pytest.fixture(scope="module")
def written_report(tmp_path_factory):
    """Write a report on two seeds, whose runs log the training loss twice in each epoch."""
    directory = tmp_path_factory.mktemp("report")
    for seed in (0, 1):
        rows = [f"{step // 2},{step},{4 - step + seed}," for step in range(4)] + ["1,3,,0.5"]
        (directory / str(seed)).mkdir()
        (directory / f"{seed}/metrics.csv").write_text(
            "\n".join(["epoch,step,train_loss,loss", *rows])
        )
    results = [
        create_result(name, seed, None, {"val_loss": 0.5}, {"test_loss": loss + seed / 8}, seconds)
        for name, loss, seconds in (("relu", 12.0, 0.1234), (SPECIAL_NAME, 0.5, 0.00123))
        for seed in (0, 1)
    ]
    report, _ = compose(directory, create_result_set(results))
    documents.write_documents(report, directory)
    return report, directory


def test_markdown_has_one_precision_per_column_and_renders_names_as_text(written_report):
    text = (written_report[1] / "report.md").read_text()
    rows = parse_table(text).values()
    assert [row["test_loss"] for row in rows] == ["12.0625 +/- 0.0884", "0.5625 +/- 0.0884"]
    assert [row["ms per step"] for row in rows] == ["123.4", "1.2"]
    cells = re.findall("<td>(.*)</td>", MarkdownIt("js-default", {"html": True}).render(text))
    assert html.escape(SPECIAL_NAME) in cells


def test_curves_show_mean_over_runs_by_epoch_for_every_variant(written_report):
    report, directory = written_report
    figure = report.figures[1].figure
    training_axes, validation_axes = figure.axes
    expected = [[0.5, 4.5], [1, 3.5], [1.5, 2.5], [2, 1.5]]
    assert [line.get_xydata().tolist() for line in training_axes.lines[2::3]] == [expected] * 2
    assert validation_axes.lines[-1].get_xydata().tolist() == [[2, 0.5]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["relu", SPECIAL_NAME]
    for name in ("report.png", "curves.png"):
        assert Image.open(directory / name).format == "PNG"
    assert b"/Count 3" in (directory / "report.pdf").read_bytes()  # the number of pages


def test_latex_table_escapes_names(written_report):
    expected = (
        r"{[}\$\textbackslash{}x\${]} 5\% \& \textless{}b\textgreater{}\_\_a\_\_\textbar{}b-{}-c "
        r"\#1 \textasciitilde{}\textasciicircum{}\{β\} & 2 & 0.5000 & 0.5625 $\pm$ 0.0884 & $-$"
    )
    assert expected in (written_report[1] / "table.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(written_report):
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "-jobname=check", "report.tex"]
    result = subprocess.run(command, cwd=written_report[1], capture_output=True)
    assert result.returncode == 0, result.stdout[-2000:]
