import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import adactflow
from adactflow.activations.inspection import compute_input_histograms
from adactflow.activations.parameters import mark_learnable_activation
from adactflow.plugins import registry
from tests.commands import QUICK_RUN_FLAGS, get_checkpoint_path, load_run_model, read_logged_values
from tests.helpers import has_state_dict


class RandomSpline(adactflow.Spline):
    """A spline whose parameters are its knot values, which are initialized randomly."""

    def __init__(self, channels):
        super().__init__(channels, torch.linspace(-4, 4, 9))
        self.knot_values = nn.Parameter(torch.randn(1, 9).repeat(channels, 1))

    def coefficients(self):
        return self.knot_values


class Swish(nn.Module):
    """An activation that is not piecewise, and accepts only 4-D inputs."""

    def __init__(self, channels):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(1, channels, 1, 1))

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


def get_lines_by_label(axes):
    return {line.get_label(): line.get_data() for line in axes.lines}


def get_legend_labels(axes):
    _, labels = axes.get_legend_handles_labels()
    return labels


def convert_conv_net(factory, x):
    model = nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU(), nn.Conv2d(5, 2, 1))
    return adactflow.convert(model, factory, x)


def test_plot_shows_start_median_change_and_inputs_without_modifying_model():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), adactflow.AdAct(8))
    nn.init.ones_(model[2].offset)
    original_state = copy.deepcopy(model.state_dict())
    axes, change_axes = adactflow.plot(model, torch.randn(500, 4)).axes
    x, initial_y = get_lines_by_label(axes)["start"]
    _, median_y = get_lines_by_label(axes)["median"]
    _, change = get_lines_by_label(change_axes)["change"]
    np.testing.assert_allclose(initial_y, x.clip(0), atol=1e-5)
    np.testing.assert_allclose(median_y - 1, x.clip(0), atol=1e-5)
    np.testing.assert_allclose(change, 1, atol=1e-5)
    assert "inputs" in get_legend_labels(axes)
    assert model.training
    assert has_state_dict(model, original_state)


def test_plot_shows_random_initial_values_and_magnifies_small_change():
    spline = RandomSpline(3)
    initial_values = spline.knot_values[0].tolist()
    spline.knot_values.data += 0.01
    axes, change_axes = adactflow.plot(spline).axes
    x, initial_y = get_lines_by_label(axes)["start"]
    np.testing.assert_allclose(initial_y, np.interp(x, spline.knots[0], initial_values), atol=1e-5)
    np.testing.assert_allclose(get_lines_by_label(change_axes)["change"][1], 0.01, atol=1e-5)
    assert change_axes.get_ylim()[1] < 0.02


def test_plot_omits_tails_of_inputs_but_not_ends_of_uniform_inputs():
    activation = adactflow.AdAct(1)
    x = torch.cat([torch.randn(5000, 1), 12 * torch.rand(100, 1) - 15])
    low, high = adactflow.plot(activation, x).axes[0].get_xlim()
    assert -2.5 < low < -1.5 < 1.5 < high < 2.5
    uniform_range = (
        adactflow.plot(activation, torch.linspace(0, 9, 4800)[:, None]).axes[0].get_xlim()
    )
    assert uniform_range == pytest.approx((0, 9), abs=0.2)


def test_marking_trained_activation_keeps_initial_values():
    activation = adactflow.AdAct(3)
    nn.init.ones_(activation.offset)
    mark_learnable_activation(activation)
    _, change_axes = adactflow.plot(activation).axes
    np.testing.assert_allclose(get_lines_by_label(change_axes)["change"][1], 1, atol=1e-5)


@pytest.mark.parametrize("has_example_input", [True, False])
def test_plot_shows_elementwise_plugin(has_example_input):
    x = torch.randn(4, 3, 8, 8)
    model = convert_conv_net(Swish, x)
    model[1].beta.data.fill_(2)
    lines = get_lines_by_label(adactflow.plot(model, x if has_example_input else None).axes[0])
    points, initial_y = lines["start"]
    np.testing.assert_allclose(initial_y, points / (1 + np.exp(-points)), atol=1e-5)
    np.testing.assert_allclose(lines["learned"][1], points / (1 + np.exp(-2 * points)), atol=1e-5)


@pytest.mark.parametrize(
    "factory",
    [
        lambda channels: nn.Conv2d(channels, channels, 1),
        lambda channels: nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
    ],
    ids=["mixes_channels", "mixes_pixels"],
)
def test_plot_of_non_elementwise_plugin_raises_usage_error(factory):
    model = convert_conv_net(factory, torch.randn(4, 3, 8, 8))
    with pytest.raises(adactflow.UsageError, match="elementwise"):
        adactflow.plot(model)


@pytest.mark.parametrize("channel_dim", [0, 1, 2, 3, -1, -2])
def test_input_histogram_supports_any_channel_dim(channel_dim):
    x = 4 * torch.randn(3, 4, 5, 6)
    activation = adactflow.AdAct(x.shape[channel_dim], channel_dim=channel_dim)
    histogram = compute_input_histograms(activation, x)[""]
    assert histogram.outside == pytest.approx((x.abs() > 4).float().mean().item())
    assert "inputs" in get_legend_labels(adactflow.plot(activation, x).axes[0])


def test_checkpoint_restores_random_initial_values(cli, monkeypatch):
    load_plugin = registry.load_plugin

    def load_random_spline(plugin_type, name):
        return RandomSpline if plugin_type == "activation" else load_plugin(plugin_type, name)

    monkeypatch.setattr(registry, "load_plugin", load_random_spline)
    run = cli("fit --config digits --model.activation saaf --model.curve_lr 0", *QUICK_RUN_FLAGS)
    change_axes = adactflow.plot(load_run_model(run)).axes[-1]
    _, change = get_lines_by_label(change_axes)["change"]
    assert not change.any()


def test_regression_run_saves_figures_that_plot_command_reproduces(cli, table):
    table.write_text(table.read_text().replace("price", r"$\price$"))  # Invalid as mathtext.
    flags = "--data.target 3 --model.optimizer adam --model.activation_args.span [-0.1,0.1]"
    run = cli("fit --config table --data.path houses.csv", flags, *QUICK_RUN_FLAGS)
    file_names = {path.name for path in run.folder.glob("*.png")}
    assert file_names == {"learning.png", "activations.png", "units.png", "columns.png"}
    assert 0.5 < read_logged_values(run, "outside/2")[0] < 1
    cli("plot --output copy.png --ckpt_path", get_checkpoint_path(run))
    assert Image.open("copy.png").tobytes() == Image.open(run.folder / "activations.png").tobytes()


def test_relu_classifier_saves_confusion_matrix_and_plot_command_fails(cli):
    run = cli("fit --config digits --model.activation relu", *QUICK_RUN_FLAGS)
    assert {path.name for path in run.folder.glob("*.png")} == {"learning.png", "confusion.png"}
    result = cli("plot --ckpt_path", get_checkpoint_path(run), status=2)
    assert "no piecewise activations" in result.err
