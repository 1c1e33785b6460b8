"""Calibration: compute knots from the inputs that each activation receives."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from adactflow import distributed
from adactflow.activations.batches import iterate_inputs
from adactflow.activations.piecewise import Piecewise
from adactflow.activations.spline import Spline, make_uniform_knots, snap_knot_to_zero
from adactflow.activations.state import has_initial_values, is_reused, record_initial_values
from adactflow.errors import UsageError, check_choice
from adactflow.modules import call_model, preserve_model_state

CALIBRATION_METHODS = ("quantile", "even", "centered")
# Quantiles are estimated from a uniform sample of SAMPLE_SIZE values per activation, or of
# MIN_SAMPLE_ROWS values per channel if that is more.
SAMPLE_SIZE = 2**20
MIN_SAMPLE_ROWS = 2048


def calibrate(model: nn.Module, batches: Tensor | Iterable[Any], method: str = "quantile") -> None:
    """Move the knots of every spline in `model` to cover the inputs that the spline receives.

    The model runs in its current mode, and its other state is unchanged. Reused curves keep their
    knots. Under torch.distributed every rank must call this function, and all ranks get the same
    knots, from all their batches.

    Args:
        model: An activation, or a module that contains some.
        batches: One batch, or an iterable of batches, all of which are read. A batch is a tensor,
            a dict of keyword arguments, or a tuple or list of the model's arguments followed by any
            targets. The number of arguments is that of the `example_input` of `convert`, or else
            the number that `forward` requires.
        method: "quantile" gives each segment an equal fraction of the data, "even" divides
            [min, max] evenly, and "centered" divides [min, 0] and [0, max] evenly.

    Example:
        >>> adactflow.calibrate(model, x, "quantile")
    """
    check_choice("calibration method", method, CALIBRATION_METHODS)
    observers = {
        module: _InputObserver(path or type(module).__name__)
        for path, module in model.named_modules()
        if isinstance(module, Piecewise) and not is_reused(module)
    }
    batch_count = 0
    with preserve_model_state(model), contextlib.ExitStack() as hooks:
        for module, observer in observers.items():
            hooks.enter_context(module.register_forward_hook(observer))
        for inputs in iterate_inputs(model, batches):
            call_model(model, inputs)
            batch_count += 1
    if not any(distributed.all_gather(batch_count)):
        raise UsageError("Calibration got no batches; `batches` must yield at least one.")

    with torch.no_grad():
        new_knots = {}
        for module, observer in observers.items():
            observer.merge_ranks()
            if isinstance(module, Spline) and observer.sample is not None:
                new_knots[module] = observer.compute_knots(module.knots.shape[1], method)
        # Update copies first, so that an error in one spline leaves all of them unchanged.
        for spline, knots in new_knots.items():
            copy.deepcopy(spline).move_knots(knots)
        for spline, knots in new_knots.items():
            had_initial_values = has_initial_values(spline)
            spline.move_knots(knots)
            if had_initial_values:  # `move_knots` may have reinitialized the parameters.
                record_initial_values(spline)


class _InputObserver:
    """A forward hook that records each channel's range, and a reservoir sample of the input rows.

    Each row gets a random key, and the sample consists of the rows with the smallest keys.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.generator = torch.Generator().manual_seed(distributed.get_rank())
        self.sample: Tensor | None = None  # (rows, channels)
        self.keys = torch.empty(0, dtype=torch.float64)
        self.low, self.high = torch.tensor(torch.inf), torch.tensor(-torch.inf)

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        assert isinstance(module, Piecewise)
        x = inputs[0]
        if x.numel() == 0:
            return y
        rows = x if module.channels == 1 else x.movedim(module.channel_dim, -1)
        rows = rows.reshape(-1, module.channels)
        low, high = rows.amin(0).cpu(), rows.amax(0).cpu()
        if not (low.isfinite().all() and high.isfinite().all()):
            raise UsageError(
                f"The input of {self.name} contains NaN or infinity, so nothing was calibrated; "
                "check `batches` and the preceding layers."
            )
        if not isinstance(module, Spline):
            return y
        keys = torch.rand(len(rows), generator=self.generator, dtype=torch.float64)
        self._merge_sample(*_select_smallest_keys(keys, rows), low, high)
        return module.calibration_output(x, y)

    def _merge_sample(self, keys: Tensor, rows: Tensor, low: Tensor, high: Tensor) -> None:
        self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)
        if self.sample is not None:
            keys, rows = torch.cat([self.keys, keys]), torch.cat([self.sample, rows])
        self.keys, self.sample = _select_smallest_keys(keys, rows)

    def merge_ranks(self) -> None:
        """Merge the samples of all ranks in rank order, so that every rank has the same result."""
        rank_states = distributed.all_gather((self.keys, self.sample, self.low, self.high))
        self.sample = None
        for keys, sample, low, high in rank_states:
            if sample is not None:
                self._merge_sample(keys, sample, low, high)

    def compute_knots(self, knot_count: int, method: str) -> Tensor:
        """Return strictly increasing float64 knots of shape (channels, knot_count)."""
        assert self.sample is not None
        low, high = self.low.double()[:, None], self.high.double()[:, None]
        # Pad the range of a nearly constant channel, so that its knots are distinct in float32.
        magnitude = torch.maximum(low.abs(), high.abs()).clamp_min(1e-6)
        min_range = knot_count * (16 * torch.finfo(torch.float32).eps * magnitude)
        padding = torch.where(high - low < min_range, (magnitude / 100).clamp_min(1), 0)
        low, high = low - padding, high + padding
        fractions = make_uniform_knots(knot_count, (0, 1))
        uniform_knots = torch.lerp(low, high, fractions)
        if method == "even" or knot_count == 2:
            return uniform_knots
        if method == "centered":
            enclosing_knots = snap_knot_to_zero(torch.cat([low, (low + high) / 2, high], 1))
            low, _, high = enclosing_knots.split(1, 1)
            left_count = knot_count // 2
            right_count = knot_count - 1 - left_count
            steps = torch.arange(knot_count, dtype=torch.float64, device="cpu") - left_count
            return torch.where(steps < 0, -low * steps / left_count, high * steps / right_count)

        inner_knots = self.sample.double().quantile(fractions[1:-1], 0).T
        # Enforce a minimum spacing: tied values would give segments of zero width, and narrow
        # segments make training unstable.
        inner_range = inner_knots[:, -1:] - inner_knots[:, :1]
        inner_range = torch.where(inner_range > 0, inner_range, high - low)
        offsets = torch.maximum(inner_range / 10, min_range) * fractions
        quantiles = (torch.cat([low, inner_knots, high], 1) - offsets).cummax(1).values + offsets
        return torch.where(padding > 0, uniform_knots, quantiles)


def _select_smallest_keys(keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    max_row_count = max(MIN_SAMPLE_ROWS, SAMPLE_SIZE // rows.shape[1])
    keys, row_indices = keys.topk(min(max_row_count, len(keys)), largest=False, sorted=False)
    return keys, rows[row_indices].cpu()
