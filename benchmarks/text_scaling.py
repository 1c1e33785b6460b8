"""Plot how the gain of the config `text` depends on the run's length and the model's width.

    python -m benchmarks.text_scaling corpus.txt runs/scaling

It runs `compare` for each size, and reuses the runs that the output directory already has.
"""

import argparse
import collections
import csv
from pathlib import Path

import numpy as np

import adactflow
from adactflow.plotting import figures

WIDTHS = (32, 64)
STEP_COUNTS = (250, 1000, 3000)
BYTES_PER_STEP = 16 * 128
HEAD_WIDTH = 32


def get_comparison_directory(output_directory: Path, width: int, step_count: int) -> Path:
    return output_directory / f"w{width}-{step_count}"


def run_comparisons(corpus_path: Path, output_directory: Path) -> None:
    for width in WIDTHS:
        sizes = {
            "name": "qwen3",
            "hidden_size": width,
            "intermediate_size": 3 * width,
            "num_hidden_layers": 3,
            "num_attention_heads": width // HEAD_WIDTH,
        }
        for step_count in STEP_COUNTS:
            adactflow.compare(
                "text",
                data={"path": corpus_path},
                model={"backbone_args": sizes},
                trainer={"limit_train_batches": step_count, "val_check_interval": 1.0},
                output=get_comparison_directory(output_directory, width, step_count),
            )


def read_gains(directory: Path) -> np.ndarray:
    """Return the percentage by which AdAct lowers the test loss, for each seed."""
    losses = collections.defaultdict(list)
    with (directory / "results.csv").open() as file:
        for row in csv.DictReader(file):
            losses[row["variant"]].append(float(row["test_loss"]))
    return 100 * (1 - np.divide(losses["adact"], losses["unconverted"]))


def plot_gains(output_directory: Path) -> Path:
    figure, (axes,) = figures.create_panel_grid(1, scale=2)
    megabytes = np.multiply(STEP_COUNTS, BYTES_PER_STEP / 1e6)
    for width, color in zip(WIDTHS, figures.PALETTE, strict=False):
        directories = (get_comparison_directory(output_directory, width, n) for n in STEP_COUNTS)
        gains = list(map(read_gains, directories))
        axes.plot(megabytes, list(map(np.mean, gains)), color=color, label=f"width {width}")
        for size, seed_gains in zip(megabytes, gains, strict=True):
            axes.plot([size] * len(seed_gains), seed_gains, ".", color=color)
    axes.axhline(0, color=figures.GREY, linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(megabytes, [f"{size:.1f}" for size in megabytes])
    axes.minorticks_off()
    figures.set_labels(axes, "", "training text, MB", "test loss below SwiGLU's, %")
    figures.add_legend(figure, axes)
    return figures.save_figure(figure, output_directory / "text-scaling.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus_path", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    run_comparisons(arguments.corpus_path, arguments.output_directory)
    print(plot_gains(arguments.output_directory))
