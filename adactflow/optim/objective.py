"""The objective of a network on a batch: its value, gradient and Gauss-Newton curvature."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from adactflow.errors import Diverged
from adactflow.optim.losses import RowLoss
from adactflow.optim.sharded_batch import BatchChunk, ShardedBatch
from adactflow.optim.solvers import solve_damped

# A vector in parameter space, by parameter name. It is 0 for the parameters that it omits.
Direction = Mapping[str, Tensor]
ParameterFunction = Callable[[Mapping[str, Tensor]], Tensor]

MAX_TRIALS = 12  # of backtracking


class BacktrackResult(NamedTuple):
    value: float  # of the objective afterwards
    step_fraction: float  # 0 if the step was rejected


class Objective:
    """The mean loss over the rows of all ranks, plus an optional penalty.

    `penalty` maps parameters to residuals whose sum of squares is the penalty for the whole batch.
    In training mode, only `compute_gradient` advances running statistics and the random state. The
    other passes replay the random state that the constructor saw.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: RowLoss,
        batch: ShardedBatch,
        penalty: ParameterFunction | None = None,
    ) -> None:
        self.model = model
        self.loss = loss
        self.batch = batch
        self.penalty = penalty
        self.parameters = dict(model.named_parameters())
        self._cpu_rng_state = torch.get_rng_state() if model.training else None
        self._cuda_rng_states = {}
        device = batch.prototype.device
        if model.training and device.type == "cuda":
            self._cuda_rng_states[device] = torch.cuda.get_rng_state(device)

    @torch.no_grad()
    def compute_value(self) -> float:
        (mean_loss,) = self.batch.compute_means(
            lambda chunk: [self.loss(self._replay_forward(chunk.inputs), chunk.targets).sum()]
        )
        return self._add_penalty(mean_loss)

    def compute_gradient(self, names: Sequence[str]) -> tuple[float, dict[str, Tensor]]:
        """Return the objective, which must be finite, and its gradient in the named parameters."""
        parameters = [self.parameters[name] for name in names]

        def compute_partials(scalar: Tensor) -> Sequence[Tensor]:
            return torch.autograd.grad(scalar, parameters, materialize_grads=True)

        def sum_chunk(chunk: BatchChunk) -> list[Tensor]:
            total_loss = self.loss(self.model(chunk.inputs), chunk.targets).sum()
            return [total_loss, *compute_partials(total_loss)]

        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            mean_loss, *partials = self.batch.compute_means(sum_chunk)
            gradient = dict(zip(names, partials, strict=True))
            if self.penalty is not None:
                penalty_partials = compute_partials(self.penalty(self.parameters).square().sum())
                for name, partial in zip(names, penalty_partials, strict=True):
                    gradient[name] += partial / self.batch.row_count
        return require_finite(self._add_penalty(mean_loss)), gradient

    @torch.no_grad()
    def compute_curvature(self, directions: Sequence[Direction]) -> Tensor:
        """Return the Gauss-Newton Hessian in the learning factors of `directions`."""

        def sum_chunk(chunk: BatchChunk) -> list[Tensor]:
            forward = functools.partial(self._replay_forward, chunk.inputs)
            jvps = [self._compute_jvp(forward, direction) for direction in directions]
            roots = torch.stack([self.loss.apply_hessian_root(*jvp, chunk.targets) for jvp in jvps])
            roots = roots.flatten(1).double()
            return [roots @ roots.T]

        (hessian,) = self.batch.compute_means(sum_chunk)
        if self.penalty is not None:
            tangents = torch.stack([self._compute_jvp(self.penalty, d)[1] for d in directions])
            tangents = tangents.double()
            hessian += 2 * tangents @ tangents.T / self.batch.row_count
        return hessian

    def compute_optimal_factors(
        self, gradient: Direction, directions: Sequence[Direction], damping: float = 0.0
    ) -> Tensor:
        """Return the factors that minimise the quadratic model: OLF for one direction, or MOLF."""
        descent_rates = torch.stack([-compute_dot(direction, gradient) for direction in directions])
        return solve_damped(self.compute_curvature(directions), descent_rates, damping)

    @torch.no_grad()
    def apply_step(
        self, step: Direction, max_value: float, max_trials: int = MAX_TRIALS
    ) -> BacktrackResult:
        """Add `step` to the parameters, halving it until the objective is at most `max_value`.

        If no trial succeeds, restore the parameters and report `max_value`.
        """
        initial_values = {name: self.parameters[name].clone() for name in step}
        for trial in range(max_trials):
            for name, change in step.items():
                self.parameters[name].copy_(initial_values[name] + change / 2**trial)
            value = self.compute_value()
            if value <= max_value:
                return BacktrackResult(value, 1 / 2**trial)
        for name, initial_value in initial_values.items():
            self.parameters[name].copy_(initial_value)
        return BacktrackResult(max_value, 0.0)

    @torch.no_grad()
    def count_forward_multiplies(self) -> int:
        """Count the multiplies in the matrix products and convolutions for one row."""
        inputs = self.batch.sample_inputs(2)
        with FlopCounterMode(display=False) as counter:
            self._replay_forward(inputs)
        return counter.get_total_flops() // (2 * len(inputs))

    def _add_penalty(self, mean_loss: Tensor) -> float:
        if self.penalty is None:
            return mean_loss.item()
        total_penalty = self.penalty(self.parameters).detach().square().sum()
        return (mean_loss + total_penalty / self.batch.row_count).item()

    def _replay_forward(self, inputs: Tensor, parameters: Direction | None = None) -> Tensor:
        """Run the model with the first pass's dropout masks, without updating its buffers."""
        overrides = dict(parameters or {})
        with contextlib.ExitStack() as stack:
            if self._cpu_rng_state is not None:
                stack.enter_context(torch.random.fork_rng(list(self._cuda_rng_states)))
                torch.set_rng_state(self._cpu_rng_state)
                for device, rng_state in self._cuda_rng_states.items():
                    torch.cuda.set_rng_state(rng_state, device)
                overrides |= {name: buffer.clone() for name, buffer in self.model.named_buffers()}
            # Fused attention has no forward-mode derivative.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if overrides:
                return torch.func.functional_call(self.model, overrides, inputs)
            return self.model(inputs)

    def _compute_jvp(
        self, function: ParameterFunction, direction: Direction
    ) -> tuple[Tensor, Tensor]:
        """Return the value of `function` at the parameters and its derivative along `direction`."""
        with forward_ad.dual_level():
            duals: dict[str, Tensor] = dict(self.parameters)
            for name, change in direction.items():
                duals[name] = forward_ad.make_dual(duals[name], change.to(duals[name]))
            value, tangent = forward_ad.unpack_dual(function(duals))
            return value, torch.zeros_like(value) if tangent is None else tangent


def compute_dot(direction: Direction, other: Direction) -> Tensor:
    """Return the inner product over the parameters that `direction` names."""
    return torch.stack([(value * other[name]).sum() for name, value in direction.items()]).sum()


def scale_direction(direction: Direction, factor: Tensor | float) -> dict[str, Tensor]:
    return {name: factor * value for name, value in direction.items()}


def require_finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise Diverged("the loss is not finite")
    return loss
