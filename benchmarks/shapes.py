"""Plot the sine and Rosenbrock studies from the output directories of `compare`."""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import optimize

import adactflow
from adactflow.deploy.predictor import Predictor
from adactflow.plotting import figures

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs/images"
ACTIVATION_COLORS = {
    "sigmoid": figures.ORANGE,
    "tanh": figures.GREEN,
    "relu": figures.BLUE,
    "leaky_relu": figures.GREY,
}
# Templates of the variant names in experiments/shapes.yaml, which take an activation's name.
FIXED_VARIANT = "{}"
WIDE_VARIANT = "{}, 10 units"
ADACT_VARIANT = "adact from {}"

PredictorsByVariant = dict[str, list[Predictor]]  # one predictor for each seed


def load_predictors(comparison_directory: Path) -> PredictorsByVariant:
    predictors: PredictorsByVariant = {}
    with (comparison_directory / "results.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            checkpoint_path = comparison_directory / row["folder"] / "checkpoints/best.ckpt"
            predictors.setdefault(row["variant"], []).append(adactflow.load(checkpoint_path))
    return predictors


@torch.no_grad()
def plot_sine_study(predictors: PredictorsByVariant) -> Figure:
    figure, (*prediction_axes, curve_axes) = figures.create_panel_grid(4)
    x = np.linspace(0, 4 * np.pi, 400)
    titles = {
        FIXED_VARIANT: "1 fixed unit",
        WIDE_VARIANT: "10 fixed units",
        ADACT_VARIANT: "1 AdAct unit",
    }
    for axes, (variant, title) in zip(prediction_axes, titles.items(), strict=True):
        axes.plot(x, np.sin(x), color="0.88", linewidth=5, label="the sine")
        for activation, color in ACTIVATION_COLORS.items():
            y = predictors[variant.format(activation)][0].predict(x[:, None])["prediction"]
            axes.plot(x, y, color=color, linewidth=1, label=activation)
        axes.set_ylim(-1.3, 1.3)
        figures.set_labels(axes, title, "x", "prediction" if axes is prediction_axes[0] else "")
    for activation, color in ACTIVATION_COLORS.items():
        modules = predictors[ADACT_VARIANT.format(activation)][0].module.modules()
        (adact,) = (module for module in modules if isinstance(module, adactflow.AdAct))
        knot_values = adact.heights[0] / adact.heights.abs().max()
        curve_axes.plot(adact.hinges[0], knot_values, ".-", color=color, linewidth=1, markersize=3)
    figures.set_labels(curve_axes, "its curve, scaled", "the unit's input")
    figures.add_legend(figure, prediction_axes[0])
    return figure


def plot_rosenbrock_study(predictors: PredictorsByVariant) -> Figure:
    figure, all_axes = figures.create_panel_grid(len(ACTIVATION_COLORS))
    points = np.random.default_rng(1).uniform(-2, 2, (150, 2))
    targets = optimize.rosen(points.T)
    styles = {
        FIXED_VARIANT: {"label": "4 fixed units", "color": figures.ORANGE},
        WIDE_VARIANT: {"label": "10 fixed units", "color": figures.GREY},
        ADACT_VARIANT: {"label": "4 AdAct units", "color": figures.BLUE},
    }
    for axes, activation in zip(all_axes, ACTIVATION_COLORS, strict=True):
        axes.axline((0, 0), slope=1, color="0.8", linewidth=1)
        for variant, style in styles.items():
            y = [p.predict(points)["prediction"] for p in predictors[variant.format(activation)]]
            axes.plot(np.tile(targets, len(y)), np.concatenate(y), ".", markersize=2.5, **style)
        figures.set_labels(
            axes, activation, "true value", "prediction" if axes is all_axes[0] else ""
        )
    figures.add_legend(figure, all_axes[0])
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sine_directory", type=Path)
    parser.add_argument("rosenbrock_directory", type=Path)
    arguments = parser.parse_args()
    sine_figure = plot_sine_study(load_predictors(arguments.sine_directory))
    figures.save_figure(sine_figure, IMAGE_DIRECTORY / "sine.png")
    rosenbrock_figure = plot_rosenbrock_study(load_predictors(arguments.rosenbrock_directory))
    figures.save_figure(rosenbrock_figure, IMAGE_DIRECTORY / "rosenbrock.png")


if __name__ == "__main__":
    main()
