"""Conjugate gradients, plain and scaled."""

from torch import Tensor

from adactflow.optim.adact_paper.bypass import NetControlOptimizer
from adactflow.optim.objective import MAX_TRIALS, Direction, Objective, compute_dot, scale_direction
from adactflow.optim.sharded_batch import ShardedBatch

# The gradient costs three forward passes, the curvature three, and the trial of the step one.
FORWARD_PASSES_PER_STEP = 7
INITIAL_SCG_DAMPING = 1e-6
MIN_SCG_DAMPING = 1e-15


class _ConjugateGradients(NetControlOptimizer):
    def _compute_direction(self, gradient: Direction, beta: Tensor | None) -> Direction:
        """Return beta * previous direction - gradient if that descends, or else -gradient."""
        if beta is not None:
            previous = self.memory["direction"]
            direction = {name: beta * previous[name] - value for name, value in gradient.items()}
            if compute_dot(direction, gradient) < 0:
                return direction
        return scale_direction(gradient, -1)

    def _count_multiplies(self, objective: Objective) -> float:
        row_multiplies = FORWARD_PASSES_PER_STEP * self._count_forward_multiplies(objective)
        return objective.batch.row_count * row_multiplies + 5 * self.parameter_count


class CG(_ConjugateGradients):
    """Fletcher-Reeves conjugate gradients, with the optimal learning factor as the step size.

    Args:
        model: Any network.
        loss: "squared_error", or "classification" with class indices as the targets.
        chunk_size: The rows in memory at a time. It affects only rounding.

    Example:
        >>> objective = CG(model).step(x, y)
    """

    def _iterate(self, batch: ShardedBatch) -> dict[str, float]:
        objective = Objective(self.model, self.loss, batch)
        before, gradient = objective.compute_gradient(list(self.trainable_parameters))
        squared_norm = compute_dot(gradient, gradient)
        betas: list[Tensor | None] = [None]  # the last resort is a restart by steepest descent
        if self.memory.get("square"):
            betas.insert(0, squared_norm / self.memory["square"])
        for beta in betas:
            direction = self._compute_direction(gradient, beta)
            (factor,) = objective.compute_optimal_factors(gradient, [direction])
            after, step_fraction = objective.apply_step(scale_direction(direction, factor), before)
            if after < before:
                break
        self.memory.update(square=squared_norm, direction=direction)
        applied_factor = step_fraction * factor.item()
        multiplies = self._count_multiplies(objective)
        return self._finish_iteration(before, after, factor=applied_factor, multiplies=multiplies)


class SCG(_ConjugateGradients):
    """Moller's scaled conjugate gradients, which has a trust region in place of a line search.

    Args:
        model: Any network.
        loss: "squared_error", or "classification" with class indices as the targets.
        chunk_size: The rows in memory at a time. It affects only rounding.

    Example:
        >>> objective = SCG(model).step(x, y)
    """

    def _iterate(self, batch: ShardedBatch) -> dict[str, float]:
        memory = self.memory
        objective = Objective(self.model, self.loss, batch)
        before, gradient = objective.compute_gradient(list(self.trainable_parameters))
        step_count = memory.get("steps", 0)
        is_restart = step_count % self.parameter_count == 0 or not memory["descent"]
        beta = None
        if not is_restart:
            overlap = compute_dot(gradient, memory["gradient"])
            beta = (compute_dot(gradient, gradient) - overlap) / memory["descent"]
        direction = self._compute_direction(gradient, beta)
        descent_rate = -compute_dot(direction, gradient).item()
        squared_norm = compute_dot(direction, direction).item()
        curvature = objective.compute_curvature([direction]).item()

        after = before
        factor = 0.0
        damping = memory.get("scale", INITIAL_SCG_DAMPING)
        max_trials = 2 * MAX_TRIALS if descent_rate > 0 else 0
        for _ in range(max_trials):
            damped_curvature = curvature + damping * squared_norm
            factor = descent_rate / damped_curvature
            step = scale_direction(direction, factor)
            after, step_fraction = objective.apply_step(step, before, max_trials=1)
            # The actual decrease over the decrease that the quadratic model predicts.
            gain_ratio = 2 * damped_curvature * (before - after) / descent_rate**2
            if gain_ratio >= 0.75:
                damping = max(damping / 4, MIN_SCG_DAMPING)
            elif gain_ratio < 0.25:
                damping += damped_curvature * (1 - gain_ratio) / squared_norm
            if step_fraction:
                break
        memory.update(gradient=gradient, direction=direction, descent=descent_rate)
        memory.update(scale=damping, steps=step_count + 1)
        multiplies = self._count_multiplies(objective)
        return self._finish_iteration(before, after, factor=factor, multiplies=multiplies)
