"""OWO: the weights of the last layer, by orthogonal least squares."""

import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.errors import UsageError
from adactflow.optim.adact_paper.bypass import NetControlOptimizer
from adactflow.optim.base import DEFAULT_CHUNK_SIZE, check_least_squares_loss
from adactflow.optim.losses import RowLoss
from adactflow.optim.objective import Objective, require_finite
from adactflow.optim.sharded_batch import BatchChunk, ShardedBatch
from adactflow.optim.solvers import solve_orthogonal_least_squares

MAX_OUTPUT_LAYER_INPUTS = 8192


class OWO(NetControlOptimizer):
    """Output weight optimisation, which solves for the last linear layer and trains no other.

    Args:
        model: Any network that ends in a linear layer.
        loss: "squared_error", or "classification" with class indices as the targets.
        chunk_size: The rows in memory at a time. It affects only rounding.

    Example:
        >>> objective = OWO(model).step(x, y)
    """

    classification_loss = "output_reset"
    is_paper_preset = False

    def __init__(
        self,
        model: nn.Module,
        loss: str | RowLoss = "squared_error",
        chunk_size: int = DEFAULT_CHUNK_SIZE,
    ) -> None:
        check_least_squares_loss(self, loss)
        super().__init__(model, loss, chunk_size)
        paths = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
        if not paths:
            raise UsageError(f"OWO needs a linear last layer; {type(model).__name__} has none.")
        self.output_layer_path = paths[-1]
        check_output_layer_size(_get_linear_layer(model, self.output_layer_path))

    def _iterate(self, batch: ShardedBatch) -> dict[str, float]:
        objective = Objective(self.model, self.loss, batch)
        before = require_finite(objective.compute_value())
        after = solve_output_weights(objective, self.output_layer_path, before)
        layer = _get_linear_layer(self.model, self.output_layer_path)
        pass_multiplies = 3 * batch.row_count * self._count_forward_multiplies(objective)
        multiplies = pass_multiplies + count_owo_multiplies(layer, batch.row_count)
        return self._finish_iteration(before, after, multiplies=multiplies)


def check_output_layer_size(layer: nn.Linear) -> None:
    if layer.in_features > MAX_OUTPUT_LAYER_INPUTS:
        raise UsageError(
            f"OWO solves for at most {MAX_OUTPUT_LAYER_INPUTS:,} inputs to the last layer, which "
            f"has {layer.in_features:,}; use a narrower layer, or the cg optimizer."
        )


def solve_output_weights(
    objective: Objective, layer_path: str, current_value: float, ridge: Tensor | None = None
) -> float:
    """Solve for the layer at `layer_path`, with a `ridge` for each input. Return the objective."""
    layer = _get_linear_layer(objective.model, layer_path)
    # The bias column comes first, so that the solver drops a constant input and keeps the bias.
    bias_count = int(layer.bias is not None)
    layer_calls: list[tuple[Tensor, Tensor]] = []

    def sum_chunk(chunk: BatchChunk) -> list[Tensor]:
        outputs = objective.model(chunk.inputs)
        features, layer_outputs = layer_calls.pop()
        if layer_outputs is not outputs:
            raise UsageError(
                f"OWO needs the model to return the output of its last linear layer, "
                f"{layer_path!r}, unchanged; use another optimizer."
            )
        basis = F.pad(features.double(), (bias_count, 0), value=1.0)
        encoded_targets = objective.loss.encode_targets(outputs, chunk.targets).double()
        return [basis.T @ basis, basis.T @ encoded_targets]

    with layer.register_forward_hook(lambda _, args, output: layer_calls.append((args[0], output))):
        gram, correlations = objective.batch.compute_means(sum_chunk)
    if ridge is not None:
        gram.diagonal()[bias_count:] += ridge / objective.batch.row_count
    solution = solve_orthogonal_least_squares(gram, correlations).T
    prefix = f"{layer_path}." if layer_path else ""
    step = {f"{prefix}weight": solution[:, bias_count:] - layer.weight}
    if layer.bias is not None:
        step[f"{prefix}bias"] = solution[:, 0] - layer.bias
    return objective.apply_step(step, current_value).value


def count_owo_multiplies(layer: nn.Linear, row_count: int) -> float:
    """Count the multiplies to form and solve the normal equations, without the forward pass."""
    basis_size = layer.in_features + 1
    to_form = row_count * basis_size * ((basis_size + 1) / 2 + layer.out_features)
    per_entry = layer.out_features + (2 * basis_size + 1) / 6 + 3 / 2
    return to_form + basis_size * (basis_size + 1) * per_entry


def _get_linear_layer(model: nn.Module, path: str) -> nn.Linear:
    layer = model.get_submodule(path)
    assert isinstance(layer, nn.Linear)
    return layer
