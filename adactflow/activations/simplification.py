"""Reduce trained AdAct curves to fewer hinges, by least squares on the inputs that they receive."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from adactflow.activations.adact import AdAct
from adactflow.activations.batches import iterate_inputs
from adactflow.activations.inspection import hook_activation_inputs
from adactflow.errors import UsageError, check_count
from adactflow.modules import call_model, preserve_model_state

# The number of values that are sampled from each input of an activation, and at least per channel.
SAMPLE_SIZE = 2**18
MIN_SAMPLE_ROWS = 256
# The weight of the error at the hinges, relative to the mean error on the data. It keeps the shape
# of a curve where the data has no inputs.
HINGE_ERROR_WEIGHT = 1e-3


@dataclasses.dataclass(frozen=True)
class SimplificationReport:
    """The errors of `simplify`, each as a root mean square relative to that of the original values.

    Attributes:
        output_error: The error of the floating-point tensors that the model returns.
        curve_errors: The error of each reduced activation that the model called, by module path.

    Example:
        >>> report = adactflow.simplify(model, x, hinges=3)
        >>> worst_path = max(report.curve_errors, key=report.curve_errors.get)
    """

    output_error: float
    curve_errors: dict[str, float]


def simplify(
    model: nn.Module, batches: Tensor | Iterable[Any], hinges: int
) -> SimplificationReport:
    """Reduce every AdAct in `model` to at most `hinges` hinges, in place.

    Each channel keeps its end hinges and the inner ones that matter most for the inputs that it
    receives, with heights that are refitted by least squares. The model runs in evaluation mode.
    The parameters are replaced, so create any optimizer afterwards.

    Args:
        model: An AdAct, or a module that contains some. If an error is raised, it is unchanged.
        batches: Sample data, in any form that `calibrate` takes. It is held in memory.
        hinges: The new number of hinges, including the two at the ends.

    Returns:
        The errors on `batches`.

    Example:
        >>> error = adactflow.simplify(model, x, hinges=4).output_error
    """
    check_count("hinges", hinges, 2)
    activations = {path: m for path, m in model.named_modules() if isinstance(m, AdAct)}
    if not activations:
        raise UsageError(f"The {type(model).__name__} has no AdAct whose hinges could be reduced.")
    inputs = list(iterate_inputs(model, batches))
    if not inputs:
        raise UsageError("`batches` is empty; it must yield at least one batch.")
    moments = {
        path: _BasisMoments(m) for path, m in activations.items() if m.knots.shape[1] > hinges
    }

    def observe_input(path: str, _: nn.Module, x: Tensor) -> None:
        if path not in moments:
            return
        if not x.isfinite().all():
            raise UsageError(f"The input of {path or 'the AdAct'} contains NaN or infinity.")
        moments[path].add_inputs(x)

    with hook_activation_inputs(model, observe_input):
        for batch in inputs:
            call_model(model, batch)
    with torch.no_grad():
        reduced = {path: copy.deepcopy(activations[path]) for path in moments}
        for path, activation in reduced.items():
            activation.set_hinges(*_remove_hinges(activation, moments[path].compute_gram(), hinges))
        report = _measure_errors(model, inputs, reduced)
        for path, activation in reduced.items():
            activations[path].set_hinges(activation.knots, activation.heights)
    return report


class _BasisMoments:
    """Sums the products of the two interpolation weights that an input gives adjacent hinges."""

    def __init__(self, activation: AdAct) -> None:
        self.activation = activation
        self.knots = activation.knots.cpu().double()
        # The products left * left, left * right and right * right, for each channel and segment.
        self.sums = self.knots.new_zeros(3, len(self.knots), self.knots.shape[1] - 1)
        self.row_count = 0
        self.generator = torch.Generator().manual_seed(0)

    def add_inputs(self, x: Tensor) -> None:
        channel_count = len(self.knots)
        x = x if channel_count == 1 else x.movedim(self.activation.channel_dim, -1)
        rows = x.reshape(-1, channel_count)
        total_count = len(rows)
        sample_count = max(SAMPLE_SIZE // channel_count, MIN_SAMPLE_ROWS)
        if total_count > sample_count:
            rows = rows[torch.randint(total_count, (sample_count,), generator=self.generator)]
        sample = rows.cpu().double().T.contiguous()
        segments = torch.searchsorted(self.knots[:, 1:-1].contiguous(), sample)
        right = (sample - self.knots.gather(1, segments)) / self.knots.diff().gather(1, segments)
        right = right.clamp(0, 1) if self.activation.tails == "clamp" else right
        products = torch.stack([(1 - right) ** 2, (1 - right) * right, right**2])
        self.sums.scatter_add_(2, segments.expand_as(products), products * total_count / len(rows))
        self.row_count += total_count

    def compute_gram(self) -> Tensor:
        """Return each channel's G, for which heights changed by d give the squared error d'Gd."""
        left, mixed, right = self.sums / max(self.row_count, 1)
        diagonal = nn.functional.pad(left, (0, 1)) + nn.functional.pad(right, (1, 0))
        diagonal += HINGE_ERROR_WEIGHT / diagonal.shape[1]
        return diagonal.diag_embed() + mixed.diag_embed(1) + mixed.diag_embed(-1)


def _remove_hinges(activation: AdAct, gram: Tensor, hinge_count: int) -> tuple[Tensor, Tensor]:
    """Return the knots and heights that remain after greedily removing inner hinges.

    Removing a hinge constrains its change of slope to zero. As in Optimal Brain Surgeon, each step
    adds the constraint that increases the squared error least, and projects the heights onto it.
    """
    knots, heights = activation.knots.cpu().double(), activation.heights.cpu().double()
    channels = torch.arange(len(knots))
    identity = torch.eye(knots.shape[1], dtype=torch.float64)
    # Maps heights to the change of slope at each inner hinge: (channels, inner hinges, hinges).
    constraints = (identity.diff(dim=0) / knots.diff()[..., None]).diff(dim=1)
    directions = torch.linalg.solve(gram, constraints.mT).mT
    is_kept = torch.ones_like(knots, dtype=torch.bool)
    for _ in range(knots.shape[1] - hinge_count):
        slope_changes = (constraints * heights[:, None]).sum(2)
        variances = (constraints * directions).sum(2)
        costs = torch.where(is_kept[:, 1:-1], slope_changes**2 / variances, torch.inf)
        removed = channels, costs.argmin(1)
        step = directions[removed] / variances[removed][:, None]
        heights = heights - slope_changes[removed][:, None] * step
        directions = directions - (directions @ constraints[removed][..., None]) * step[:, None]
        is_kept[:, 1:-1][removed] = False
    return knots[is_kept].view(-1, hinge_count), heights[is_kept].view(-1, hinge_count)


@dataclasses.dataclass
class _RelativeError:
    squared_error: float = 0.0
    squared_norm: float = 0.0

    def add_values(self, actual: Tensor, expected: Tensor) -> None:
        # A model may mask some of its outputs with infinity.
        actual, expected = (t.float().nan_to_num(posinf=0, neginf=0) for t in (actual, expected))
        self.squared_error += torch.dist(actual, expected).item() ** 2
        self.squared_norm += torch.linalg.vector_norm(expected).item() ** 2

    def compute_ratio(self) -> float:
        return math.sqrt(self.squared_error / (self.squared_norm or 1.0))


def _measure_errors(
    model: nn.Module, inputs: Sequence[Any], reduced: dict[str, AdAct]
) -> SimplificationReport:
    """Compare `model` with a variant that has the `reduced` activations at their paths."""
    output_error = _RelativeError()
    curve_errors: dict[str, _RelativeError] = {}

    def replace_output(path: str, _: nn.Module, args: tuple[Tensor], expected: Tensor) -> Tensor:
        actual = reduced[path].forward(args[0])
        curve_errors.setdefault(path, _RelativeError()).add_values(actual, expected)
        return actual

    with preserve_model_state(model), torch.compiler.set_stance("force_eager"):
        for batch in inputs:
            expected_outputs = tree_leaves(call_model(model.eval(), batch))
            with contextlib.ExitStack() as hooks:
                for path in reduced:
                    hook = functools.partial(replace_output, path)
                    hooks.enter_context(model.get_submodule(path).register_forward_hook(hook))
                outputs = tree_leaves(call_model(model, batch))
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                if isinstance(expected, Tensor) and expected.is_floating_point():
                    output_error.add_values(actual, expected)
    ratios = {path: error.compute_ratio() for path, error in curve_errors.items()}
    return SimplificationReport(output_error.compute_ratio(), ratios)
