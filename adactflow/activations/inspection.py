"""Evaluate a model's learnable activations as curves, and record the inputs that they receive."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from adactflow.activations.parameters import find_active_activation_modules
from adactflow.activations.piecewise import Piecewise
from adactflow.modules import call_model, iterate_named_tensors, preserve_model_state

MAX_INPUT_NDIM = 5
HISTOGRAM_BINS = 48
HISTOGRAM_SAMPLE_SIZE = 2**15
# The histogram omits this fraction of the values at each end, so that outliers do not widen it.
HISTOGRAM_TAIL_FRACTION = 0.001


@dataclass
class InputHistogram:
    """The distribution of one activation's inputs. Checkpoints store these field names."""

    low: float
    high: float
    counts: list[int]
    outside: float | None  # The fraction beyond the end knots, if the activation has knots.


def find_elementwise_activations(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by path, the activations that are piecewise, or learnable and elementwise."""
    active_modules = set(find_active_activation_modules(model))
    candidates = active_modules.copy()
    activations: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if isinstance(module, Piecewise) and module in active_modules:
            activations[path] = module
        elif module in candidates:
            candidates.difference_update(module.modules())  # Skip the layers inside a plugin.
            points = torch.linspace(-2, 2, 7)
            has_state = list(iterate_named_tensors(module))
            if has_state and evaluate_activation(module, points) is not None:
                activations[path] = module
    return activations


@torch.no_grad()
def evaluate_activation(module: nn.Module, points: Tensor) -> Tensor | None:
    """Return the values at `points` as (channels, points), or None if it is not elementwise."""
    if isinstance(module, Piecewise):
        return module.curves(points.to(module.tables()[0]))
    parameters: list[Tensor] = [*module.parameters()] or [*module.buffers()]  # if it is fixed
    points = points.to(parameters[0])
    # A plugin does not declare its input shape, so try each size in its parameters' shapes.
    channel_counts = sorted({1, *(size for p in parameters for size in p.shape)}, reverse=True)
    with preserve_model_state(module):
        module.eval()
        for ndim, channel_count in itertools.product(range(2, MAX_INPUT_NDIM + 1), channel_counts):
            for channel_dim in range(1, ndim):
                with contextlib.suppress(Exception):  # A plugin can reject a shape with any type.
                    return _evaluate_with_layout(module, points, ndim, channel_dim, channel_count)
    return None


def _evaluate_with_layout(
    module: nn.Module, points: Tensor, ndim: int, channel_dim: int, channel_count: int
) -> Tensor:
    """Return the values at `points`. Raise unless `module` is elementwise for this input layout."""

    def forward_channels_last(x: Tensor) -> Tensor:
        y = module.forward(x.movedim(-1, channel_dim).clone(memory_format=torch.contiguous_format))
        y = y.movedim(channel_dim, -1)
        if y.shape != x.shape:
            raise ValueError(f"The output has shape {y.shape}, but the input has {x.shape}.")
        return y

    spatial_ndim = ndim - 2
    inputs = points.view(-1, *[1] * spatial_ndim, 1).expand(-1, *[1] * spatial_ndim, channel_count)
    values = forward_channels_last(inputs).reshape(len(points), channel_count)
    # An elementwise module gives the same values when the points are arranged at random.
    generator = torch.Generator().manual_seed(0)
    shape = (4, *[3] * spatial_ndim, channel_count)
    point_indices = torch.randint(len(points), shape, generator=generator)
    actual = forward_channels_last(points[point_indices])
    expected = values[point_indices, torch.arange(channel_count)]
    tolerance = torch.finfo(values.dtype).eps ** 0.5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    is_shared_by_channels = (values == values[:, :1]).all()
    return values.T[:1] if is_shared_by_channels else values.T


@contextlib.contextmanager
def hook_activation_inputs(
    model: nn.Module, callback: Callable[[str, nn.Module, Tensor], None]
) -> Iterator[None]:
    """Call `callback(path, activation, x)` before each activation, with `model` in eval mode."""

    def run_callback(path: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        callback(path, module, inputs[0])

    with (
        preserve_model_state(model),
        torch.compiler.set_stance("force_eager"),
        contextlib.ExitStack() as hooks,
    ):
        for path, module in find_elementwise_activations(model.eval()).items():
            hook = functools.partial(run_callback, path)
            hooks.enter_context(module.register_forward_pre_hook(hook))
        yield


def compute_input_histograms(model: nn.Module, example_input: Any) -> dict[str, InputHistogram]:
    """Return a histogram of each activation's inputs, by path, leaving `model` unchanged."""
    histograms: dict[str, InputHistogram] = {}

    def record_histogram(path: str, module: nn.Module, x: Tensor) -> None:
        if histogram := compute_input_histogram(module, x):
            histograms[path] = histogram

    if find_elementwise_activations(model):
        with hook_activation_inputs(model, record_histogram):
            call_model(model, example_input)
    return histograms


def compute_input_histogram(activation: nn.Module, x: Tensor) -> InputHistogram | None:
    """Return the histogram of the input `x` of `activation`, or None if no value is finite."""
    channel_dim = -1
    if isinstance(activation, Piecewise) and activation.channels > 1:
        channel_dim = activation.channel_dim
    rows = x.movedim(channel_dim, -1).reshape(-1, x.shape[channel_dim])
    # A few hundred values per channel show the distribution, at a fraction of the cost.
    odd_stride = 1 + 2 * (rows.numel() // (2 * HISTOGRAM_SAMPLE_SIZE))
    rows = rows[::odd_stride].float()
    sample = rows[rows.isfinite()]
    if not len(sample):
        return None
    low, high = (
        sample.kthvalue(1 + int(quantile * (len(sample) - 1))).values.item()
        for quantile in (HISTOGRAM_TAIL_FRACTION, 1 - HISTOGRAM_TAIL_FRACTION)
    )
    counts = sample.cpu().histc(HISTOGRAM_BINS, low, high).int().tolist()
    outside = None
    if isinstance(activation, Piecewise):
        subsampled_x = rows.view(*[1] * (x.ndim - 2), *rows.shape).movedim(-1, channel_dim)
        outside = activation.outside_share(subsampled_x).item()
    return InputHistogram(low, high, counts, outside)
