"""A run's outputs: its directory, config.yaml, its figures, and its messages to the user."""

import itertools
import shlex
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from adactflow import distributed, files
from adactflow.activations.inspection import InputHistogram
from adactflow.activations.parameters import parameter_groups
from adactflow.backbones.base import DataDependentBackbone
from adactflow.checkpoints.monitoring import infer_mode
from adactflow.data.module import DataModule
from adactflow.errors import UsageError
from adactflow.run.callbacks.checkpointing import LAST_CHECKPOINT_PATH
from adactflow.run.cluster import launchers
from adactflow.run.config.schema import RunConfig, UserModelConfig
from adactflow.run.result import Run
from adactflow.tasks.base import SupervisedModule
from adactflow.tasks.language_model import LanguageModel


def create_run_directory(root: str | Path) -> Path:
    """Create a directory in `root` named by the time, with a suffix if that name is taken."""
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    directory = Path(root, timestamp)
    try:
        Path(root).mkdir(parents=True, exist_ok=True)
        for suffix in itertools.count(2):
            try:
                directory.mkdir()
                break
            except FileExistsError:
                directory = Path(root, f"{timestamp}-{suffix}")
    except OSError as error:
        raise UsageError(
            f"Cannot create a run directory in {root} ({error.strerror}); "
            "set trainer.default_root_dir."
        ) from error
    return directory


def initialize_run_directory(root: str | Path, settings: dict[str, Any]) -> tuple[Path, CSVLogger]:
    """Create one directory for all ranks, with config.yaml. Return it and metrics.csv's logger."""
    is_writer = distributed.get_rank() == 0
    with distributed.propagate_usage_errors():
        directory = create_run_directory(root) if is_writer else Path()
    directory = distributed.broadcast_object(directory)
    logger = CSVLogger(directory, name="", version="", flush_logs_every_n_steps=1)
    _ = logger.experiment  # create it now, since it warns if the directory is not empty
    settings = {**settings, "trainer": launchers.remove_launcher_settings(settings["trainer"])}
    with distributed.propagate_usage_errors():
        if is_writer:
            text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
            files.write_file(directory / "config.yaml", text)
    return directory, logger


@torch.no_grad()
def save_figures(
    run: Run, input_histograms: dict[str, InputHistogram], data: DataModule
) -> list[Path]:
    """Save the figures that apply to `run` into its directory, and return their paths."""
    from adactflow.plotting import curves, figures, summaries  # Matplotlib is slow to import

    task, description = run.module, run.module.description
    assert description is not None
    figure_by_name = {}
    if (metrics_path := run.folder / "metrics.csv").exists():
        figure_by_name["learning.png"] = summaries.plot_learning_curves(metrics_path)
    if description.columns:
        figure_by_name["columns.png"] = run.explain().plot()
    evaluation = task.evaluations.get("test") or task.evaluations.get("val")
    if description.classes is not None and evaluation:
        targets = evaluation.row_scores["target"].numpy()
        predictions = evaluation.row_scores["guess"].numpy()
        split_name = "test" if "test" in task.evaluations else "validation"
        figure_by_name["confusion.png"] = summaries.plot_confusion_matrix(
            targets, predictions, description.classes, split_name
        )
    if input_histograms:
        figure_by_name["activations.png"] = curves.plot_activations(task.network, input_histograms)
        # Activations on a table's input columns are not hidden units; columns.png shows them.
        is_regression = description.classes is None and not description.is_text
        if is_regression and not isinstance(task.network, DataDependentBackbone):
            batch = data.get_example_batch("val")
            target_name = next(iter(description.target_names), "target")
            figure_by_name["units.png"] = curves.plot_unit_fits(
                task.network, task.prepare_inputs(batch[0]), batch[1][:, 0], target_name
            )
    return [figures.save_figure(f, run.folder / name) for name, f in figure_by_name.items() if f]


def save_module_figures(run: Run, input_histograms: dict[str, InputHistogram]) -> list[Path]:
    """Save the figures that apply to any LightningModule, and return their paths."""
    from adactflow.plotting import curves, figures, logged_metrics  # Matplotlib is slow to import

    figure_by_name = {}
    if (metrics_path := run.folder / "metrics.csv").exists():
        figure_by_name["learning.png"] = logged_metrics.plot_logged_metrics(metrics_path)
    if input_histograms:
        figure_by_name["activations.png"] = curves.plot_activations(run.module, input_histograms)
    return [figures.save_figure(f, run.folder / name) for name, f in figure_by_name.items() if f]


def collect_metrics(
    task: SupervisedModule, of_constant_predictor: bool = False
) -> dict[str, float]:
    """Return the latest scores of `task`, under names such as "val_loss"."""
    metrics = {}
    for split, evaluation in task.evaluations.items():
        scores = evaluation.constant_metrics if of_constant_predictor else evaluation.metrics
        metrics.update({f"{split}_{name}": value for name, value in scores.items()})
    return metrics


def format_introduction(config: RunConfig, data: DataModule, task: SupervisedModule) -> str:
    """Describe the data and the model that are about to be trained or scored."""
    task_line = f"Task: {task.description}."
    split_sizes = [
        f"{size:,} {split}" for split, size in data.split_sizes.items() if size is not None
    ]
    if split_sizes:
        unit = "Sequences" if data.description.is_text else "Rows"
        task_line += f" {unit}: {', '.join(split_sizes)}."
    model_line = format_model(config.model.backbone_name, config.model.activation, task)
    return "\n".join([*config.notes, task_line, *data.notes, model_line])


def format_model(name: str, activation: str | None, model: nn.Module) -> str:
    counts = {
        group["name"]: sum(p.numel() for p in group["params"] if not nn.parameter.is_lazy(p))
        for group in parameter_groups(model)
    }
    return (
        f"Model: {name} with {activation or 'its own activations'}. Trainable parameters: "
        f"{counts.get('weights', 0):,} in weights, {counts.get('curves', 0):,} in curves."
    )


def format_metrics(metrics: dict[str, float]) -> str:
    width = max(15, *map(len, metrics)) + 1 if metrics else 0
    return "\n".join(f"  {name:<{width}}{value:.5g}" for name, value in metrics.items())


def format_scores(task: SupervisedModule) -> str:
    """List the scores of `task`, and compare them with those of a constant predictor."""
    metrics = collect_metrics(task)
    baseline = collect_metrics(task, of_constant_predictor=True)
    lines = [format_metrics(metrics)]
    compared_names = [
        name for name in baseline if name.endswith(("_loss", f"_{task.primary_metric}"))
    ]
    if compared_names:
        scores = ", ".join(f"{name} {baseline[name]:.5g}" for name in compared_names)
        lines.append(f"A constant predictor scores: {scores}.")
    sign = 1 if infer_mode(task.primary_metric) == "max" else -1
    gains = [sign * (metrics[n] - baseline[n]) for n in compared_names if not n.endswith("_loss")]
    if gains and all(gain <= 0 for gain in gains):
        lines.append(f"The model's {task.primary_metric} is no better than that.")
    return "\n".join(lines)


def format_conclusion(config: RunConfig[Any], run: Run) -> str:
    """Give the run's duration, scores and directory, and suggest the next commands."""
    lines = [f"\nTrained in {run.seconds:.1f} s."]
    if run.metrics:
        lines[0] += f" {run.checkpoint.name if run.checkpoint else 'The last epoch'} scores:"
        is_user_run = isinstance(config.model, UserModelConfig)
        lines.append(format_metrics(run.metrics) if is_user_run else format_scores(run.module))
    lines.append(f"Run folder: {run.folder}")
    if run.checkpoint and not config.python_objects:
        # A language model's baseline is its own fixed activation, which is seldom ReLU.
        baseline = "null" if isinstance(run.module, LanguageModel) else "relu"
        if (config.model.activation or "null") == baseline:
            baseline = "adact"
        label = "its own activations" if baseline == "null" else baseline
        lines += [
            f"Next, score it again, or compare it with {label}:",
            f"  {_format_command('test', run.folder, '--ckpt_path', run.checkpoint)}",
            f"  {_format_command('fit', run.folder, '--model.activation', baseline)}",
        ]
    return "\n".join(lines)


def format_resume_hint(config: RunConfig[Any], directory: Path) -> str:
    """Say how to resume: with an argument of `fit` if the run has objects, or with a command."""
    last_path = directory / LAST_CHECKPOINT_PATH
    if not config.python_objects:
        flags = ("--ckpt_path", last_path) if last_path.exists() else ()
        return f"Stopped. To resume: {_format_command('fit', directory, *flags)}"
    if last_path.exists():
        return f"Stopped. To resume, add ckpt_path={str(last_path)!r}."
    return "Stopped."


def _format_command(command: str, directory: Path, *flags: object) -> str:
    words = ["adactflow", command, "--config", directory / "config.yaml", *flags]
    return shlex.join(map(str, words))
