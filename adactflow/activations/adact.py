"""AdAct: linear interpolation between trainable values at fixed hinges."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from adactflow.activations import fixed_functions
from adactflow.activations.fixed_functions import ActivationFn, evaluate_function, is_relu_like
from adactflow.activations.piecewise import TableOperands
from adactflow.activations.spline import Spline, make_uniform_knots, snap_knot_to_zero
from adactflow.errors import UsageError, check_choice, check_count
from adactflow.migrations.activations import has_base_mismatch
from adactflow.ops import piecewise
from adactflow.ops.tables import stack_terms
from adactflow.ops.torch_internals import get_tensor_attributes


class AdAct(Spline):
    """A learnable piecewise-linear activation. Its hinges are the knots between the segments.

    It learns an offset from its initial values, so weight decay pulls it towards those values.

    Args:
        channels: The number of input channels.
        hinges: The number of hinges, spaced evenly over `span`, or their positions.
        init: The initial function, or its name, sampled at the hinges. If it is ReLU-like and
            `hinges` is a number, the nearest hinge moves to 0, so the initial curve is exact.
        span: The positions of the first and last hinge, if `hinges` is a number.
        tails: Beyond the hinges, "linear" extrapolates the end segments and "clamp" is constant.
        channel_dim: The channel axis of the input.
        base: Instead of `init`, a fixed function, or its name, to which the curve is added.
        shared: Learn one curve for all the channels.

    Example:
        >>> y = adactflow.AdAct(8, hinges=17, base="gelu")(torch.randn(32, 8))
    """

    start: Tensor
    offset: Tensor
    free_arguments = (*Spline.free_arguments, "hinges")  # `refine` changes the number of hinges.

    def __init__(
        self,
        channels: int,
        hinges: int | Sequence[float] | Tensor = 9,
        init: str | ActivationFn = "relu",
        span: Sequence[float] = (-4, 4),
        tails: str = "linear",
        channel_dim: int = 1,
        base: str | ActivationFn | None = None,
        shared: bool = False,
    ) -> None:
        check_choice("tails", tails, ("linear", "clamp"))
        if base is not None and init != "relu":
            raise UsageError(f"Set only one of init and base, got init={init!r}, base={base!r}.")
        init = fixed_functions.resolve_function("init", init) if base is None else torch.zeros_like
        relu_like = is_relu_like(init)
        if isinstance(hinges, list | tuple) or getattr(hinges, "ndim", 0) > 0:
            knots = torch.as_tensor(hinges, dtype=torch.float64, device="cpu")
        else:
            check_count("hinges", hinges, 2)
            knots = make_uniform_knots(int(hinges), span)  # type: ignore[arg-type]
            knots = snap_knot_to_zero(knots) if relu_like else knots
        super().__init__(1 if shared else channels, knots, channel_dim, base)
        self.init = init
        self.relu_like = relu_like
        self.tails = tails
        self.register_buffer("start", self._evaluate_init(self.knots))
        self.offset = nn.Parameter(torch.zeros(self.knots.shape))

    @staticmethod
    def arguments_to_match(function: ActivationFn, arguments: dict[str, Any]) -> dict[str, Any]:
        """Extend `arguments` so that `convert` initializes AdAct to equal `function` exactly."""
        if "init" in arguments or "base" in arguments:
            return arguments
        name = "init" if is_relu_like(function) else "base"
        return {**arguments, name: fixed_functions.find_function_name(function) or function}

    @property
    def hinges(self) -> Tensor:
        """The hinge positions, of shape (channels, hinges)."""
        return self.knots

    @property
    def heights(self) -> Tensor:
        """The values of the curves at their hinges, without the base."""
        return self.start + self.offset

    def coefficients(self) -> Tensor:
        return self.tables()[1]

    def tables(self) -> tuple[Tensor, Tensor]:
        return self._compute_tables(self.heights)

    def _get_operands(self) -> TableOperands:
        if type(self) is AdAct and self.tails == "linear":  # A subclass may override `tables`.
            knots, start, offset = get_tensor_attributes(self, ("knots", "start"), ("offset",))
            return knots, offset, start, None
        return super()._get_operands()

    def _compute_tables(self, knot_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the operator's tables for the linear interpolation of `knot_values`."""
        if self.tails == "linear":
            return self.knots, knot_values
        slopes = knot_values.diff() / self.knots.diff()
        # An input equal to the last hinge belongs to the last segment, not to the constant tail.
        last_knot = self.knots[:, -1:]
        epsilon = torch.finfo(last_knot.dtype).eps
        tail_knot = last_knot + (last_knot.abs() * epsilon).clamp_min(1e-30)
        knots = torch.cat([self.knots[:, :1], self.knots[:, :-1], tail_knot, tail_knot], 1)
        left_values = torch.cat([knot_values[:, :1], knot_values], 1)
        return knots, stack_terms(left_values, nn.functional.pad(slopes, (1, 1)))

    def _evaluate_init(self, knots: Tensor) -> Tensor:
        knot_values = evaluate_function(self.init, knots)
        if not knot_values.isfinite().all():
            position = knots[~knot_values.isfinite()][0].item()
            raise UsageError(f"init is not finite at the hinge {position:g}; change one of them.")
        return knot_values

    def move_knots(self, knots: Tensor) -> None:
        knots = snap_knot_to_zero(knots) if self.relu_like else knots
        knots = knots.to(self.knots)
        resampled_offset = piecewise(knots, *self._compute_tables(self.offset.to(knots.dtype)), 0)
        self.start.copy_(self._evaluate_init(knots))
        super().move_knots(knots)
        self.offset.copy_(resampled_offset)

    def calibration_output(self, x: Tensor, y: Tensor) -> Tensor:
        # The new hinges will cover `x`, so remove the current interpolation error of `init`.
        interpolated_init = piecewise(x, *self._compute_tables(self.start), self.channel_dim)
        return y + (evaluate_function(self.init, x) - interpolated_init)

    @torch.no_grad()
    def refine(self, hinges: int, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Subdivide the segments until there are `hinges` hinges, without changing the function.

        Every segment gets about the same number of new hinges, so hinges at quantiles stay near
        quantiles. `offset` becomes a new parameter, and replaces the old one in `optimizer`, whose
        state for it is reset.
        """
        segment_count = self.knots.shape[1] - 1
        check_count("hinges", hinges, segment_count + 1)
        if hinges == segment_count + 1:
            return
        # In the refined grid, the existing hinges have `old_indices`. Every hinge of that grid lies
        # at a fraction of an existing segment.
        indices = torch.arange(hinges, device=self.knots.device)
        old_indices = indices[: segment_count + 1] * (hinges - 1) // segment_count
        segments = torch.bucketize(indices, old_indices, right=True).clamp(max=segment_count) - 1
        steps = (indices - old_indices[segments]).to(self.knots.dtype)
        fractions = steps / old_indices.diff()[segments]

        def interpolate_table(table: Tensor) -> Tensor:
            left, right = table[:, segments].to(fractions), table[:, segments + 1].to(fractions)
            return torch.lerp(left, right, fractions).to(table.dtype).contiguous()

        knots = interpolate_table(self.knots)
        if not (knots.diff() > 0).all():
            raise UsageError(f"hinges={hinges} gives equal positions in {knots.dtype}; use fewer.")
        old_offset = self.offset
        self.knots = knots
        self.start = interpolate_table(self.start)
        self._replace_offset(interpolate_table(old_offset))
        if optimizer is not None:
            optimizer.state.pop(old_offset, None)
            for group in optimizer.param_groups:
                parameters = group["params"]
                parameters[:] = [self.offset if p is old_offset else p for p in parameters]

    @torch.no_grad()
    def set_hinges(self, knots: Tensor, heights: Tensor) -> None:
        """Interpolate `heights` at `knots`, both of shape (channels, n) for any n of at least 2.

        `offset` becomes a new parameter.
        """
        self.knots = knots.to(self.knots, copy=True, memory_format=torch.contiguous_format)
        self.start = self._evaluate_init(self.knots)
        self._replace_offset((heights.to(self.start) - self.start).to(self.offset).contiguous())

    def _replace_offset(self, values: Tensor) -> None:
        if isinstance(self.offset, nn.Parameter):  # In a fixed, reused curve it is a buffer.
            values = nn.Parameter(values, self.offset.requires_grad)
        self.offset = values

    def _resize_hinges(self, hinge_count: int) -> None:
        """Match a module with the same arguments, whose hinges were refined or simplified."""
        if hinge_count >= self.knots.shape[1]:
            self.refine(hinge_count)
            return
        knots = make_uniform_knots(hinge_count, self.knots[0, [0, -1]].tolist())
        knots = snap_knot_to_zero(knots) if self.relu_like else knots
        knots = knots.to(self.knots).expand(self.channels, -1)
        self.set_hinges(knots, self._evaluate_init(knots))

    def _create_new_instance(self) -> Self:
        instance = super()._create_new_instance()
        instance._resize_hinges(self.knots.shape[1])
        return instance

    def _prepare_to_load(self, state: dict[str, Any], stored_settings: dict[str, Any]) -> str:
        """Also take the hinge count of a saved module that had the same arguments."""
        mismatch = super()._prepare_to_load(state, stored_settings)
        start = state.get("start")
        if mismatch or not isinstance(start, Tensor) or start.is_meta or start.ndim != 2:
            return mismatch
        if not stored_settings and has_base_mismatch(start, self.base is not None, self.relu_like):
            return "only one of the state dict and the model has a base"
        stored_hinges = stored_settings.get("hinges")
        is_same_argument = "hinges" in self._settings and self._settings["hinges"] == stored_hinges
        hinge_count = start.shape[1]
        if is_same_argument and len(start) == self.channels and hinge_count != self.knots.shape[1]:
            # Keep the Parameter object, since an optimizer may already hold it.
            parameter = self.offset
            self._resize_hinges(hinge_count)
            parameter.data = self.offset.data
            parameter.grad = None
            self.offset = parameter
        return ""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, hinges={self.knots.shape[1]}, tails={self.tails!r}"


def refine(
    model: nn.Module,
    hinges: int,
    optimizer: torch.optim.Optimizer | None = None,
    copies: Iterable[nn.Module] = (),
) -> None:
    """Increase the number of hinges of every AdAct in `model`, without changing its function.

    Args:
        model: An AdAct, or a module that contains some.
        hinges: The new number of hinges. No AdAct may currently have more.
        optimizer: An optimizer in which to replace the old parameters. Their state is reset.
        copies: Copies that must keep the shapes of `model`, such as the `AveragedModel` of an EMA.
            The function of each copy is also unchanged.

    Example:
        >>> adactflow.refine(model, hinges=17)
    """
    activations = [m for root in (model, *copies) for m in root.modules() if isinstance(m, AdAct)]
    if not activations:
        raise UsageError(f"model, a {type(model).__name__}, has no AdAct; convert it first.")
    # Refine copies first, so that an error in one activation leaves all of them unchanged.
    for activation in activations:
        copy.deepcopy(activation).refine(hinges)
    for activation in activations:
        activation.refine(hinges, optimizer)
