"""Levenberg-Marquardt, with its Gauss-Newton Hessian for any network and for `Bypass`."""

import torch
from torch import Tensor, nn

from adactflow.backbones.bypass import Bypass
from adactflow.errors import UsageError
from adactflow.optim.adact_paper import bypass
from adactflow.optim.base import DEFAULT_CHUNK_SIZE
from adactflow.optim.losses import RowLoss, SquaredError
from adactflow.optim.objective import MAX_TRIALS, Direction, Objective
from adactflow.optim.sharded_batch import BatchChunk, ShardedBatch
from adactflow.optim.solvers import solve_damped

# At this size the Hessian takes 200 MB, and the solver makes a few copies of it.
MAX_PARAMETER_COUNT = 5000
MAX_JACOBIAN_ELEMENTS = 2**21
BYPASS_LAYER_PARAMETERS = ("hidden.weight", "hidden.bias", "output.weight", "output.bias")
# Up to this value of outputs * parameters per neuron, one large matrix product is faster than
# one product for each neuron.
MAX_DENSE_NEURON_SIZE = 40
INITIAL_LM_DAMPING = 1.0
MIN_LM_DAMPING = 1e-12
DAMPING_MULTIPLIER = 4.0


class LM(bypass.NetControlOptimizer):
    """Levenberg-Marquardt: the Gauss-Newton step in all the weights, damped until it descends.

    Args:
        model: Any network of up to 5,000 weights.
        loss: "squared_error", or "classification" with class indices as the targets.
        chunk_size: The rows in memory at a time. It affects only rounding.

    Example:
        >>> objective = LM(model).step(x, y)
    """

    def __init__(
        self,
        model: nn.Module,
        loss: str | RowLoss = "squared_error",
        chunk_size: int = DEFAULT_CHUNK_SIZE,
    ) -> None:
        super().__init__(model, loss, chunk_size)
        if self.parameter_count > MAX_PARAMETER_COUNT:
            raise UsageError(
                f"lm takes at most {MAX_PARAMETER_COUNT:,} weights, and the model has "
                f"{self.parameter_count:,}; use {self._describe_max_size()}, or the scg optimizer."
            )

    def _describe_max_size(self) -> str:
        if self.bypass_network is not None:
            hidden, output = self.bypass_network.hidden, self.bypass_network.output
            bypass_count = output.out_features * (hidden.in_features + 1)
            available_count = MAX_PARAMETER_COUNT - bypass_count
            hidden_count = self.parameter_count - bypass_count
            max_units = hidden.out_features * available_count // hidden_count
            if max_units > 0:
                return f"at most {max_units} hidden units"
        return f"a network {self.parameter_count / MAX_PARAMETER_COUNT:.1f} times smaller"

    def _iterate(self, batch: ShardedBatch) -> dict[str, float]:
        objective = Objective(self.model, self.loss, batch)
        before, gradient = objective.compute_gradient(list(self.trainable_parameters))
        negative_gradient = -torch.cat([value.flatten() for value in gradient.values()])
        sizes = [value.numel() for value in gradient.values()]
        hessian, hessian_multiplies = self._compute_hessian(objective)
        identity = torch.eye(self.parameter_count).to(hessian)

        damping = self.memory.get("damping", INITIAL_LM_DAMPING)
        for _ in range(2 * MAX_TRIALS):
            changes = solve_damped(hessian + damping * identity, negative_gradient).split(sizes)
            step = {n: c.view_as(gradient[n]) for n, c in zip(gradient, changes, strict=True)}
            after, step_fraction = objective.apply_step(step, before, max_trials=1)
            if step_fraction:
                damping = max(damping / DAMPING_MULTIPLIER, MIN_LM_DAMPING)
                break
            damping *= DAMPING_MULTIPLIER
        self.memory["damping"] = damping
        row_multiplies = 4 * self._count_forward_multiplies(objective) + hessian_multiplies
        multiplies = batch.row_count * row_multiplies + self.parameter_count**3 / 6
        return self._finish_iteration(before, after, damping=damping, multiplies=multiplies)

    def _compute_hessian(self, objective: Objective) -> tuple[Tensor, float]:
        """Return the Gauss-Newton Hessian by the fastest method, and its multiplies per row."""
        network, batch, size = self.bypass_network, objective.batch, self.parameter_count
        forward_multiplies = self._count_forward_multiplies(objective)
        output_count = self.model(batch.sample_inputs(1)).shape[-1]
        if network is not None and tuple(self.trainable_parameters) == BYPASS_LAYER_PARAMETERS:
            unit_count = network.hidden.out_features
            if isinstance(self.loss, SquaredError):
                width = network.hidden.weight.numel() + unit_count + network.output.in_features + 1
                hessian = compute_bypass_squared_error_hessian(network, batch)
                return hessian, forward_multiplies + width**2 / 2
            neuron_count = unit_count + output_count
            if output_count * size > MAX_DENSE_NEURON_SIZE * neuron_count:
                chunk_size = MAX_JACOBIAN_ELEMENTS // max(size, neuron_count * output_count)
                hessian = compute_bypass_block_hessian(network, self.loss, batch, chunk_size)
                multiplies = (size**2 + neuron_count * size + output_count * neuron_count**2) / 2
                return hessian, forward_multiplies + multiplies
        chunk_size = MAX_JACOBIAN_ELEMENTS // (output_count * size)
        hessian = compute_general_hessian(objective, self.trainable_parameters, chunk_size)
        return hessian, (1 + 2 * output_count) * forward_multiplies + output_count * size**2 / 2


def compute_general_hessian(objective: Objective, parameters: Direction, chunk_size: int) -> Tensor:
    """Return the Gauss-Newton Hessian of the mean loss in the flattened `parameters`."""
    detached = {name: parameter.detach() for name, parameter in parameters.items()}
    size = sum(value.numel() for value in detached.values())

    def forward_row(values: dict[str, Tensor], row: Tensor) -> tuple[Tensor, Tensor]:
        outputs = torch.func.functional_call(objective.model, values, row[None])[0]
        return outputs, outputs  # jacrev differentiates the first and returns the second

    def sum_chunk(chunk: BatchChunk) -> list[Tensor]:
        if len(chunk.inputs) == 0:
            return [chunk.inputs.new_zeros(size, size)]
        compute_jacobians = torch.vmap(torch.func.jacrev(forward_row, has_aux=True), (None, 0))
        blocks, outputs = compute_jacobians(detached, chunk.inputs)
        jacobian = torch.cat([block.reshape(*outputs.shape, -1) for block in blocks.values()], -1)
        roots = objective.loss.apply_hessian_root(outputs, jacobian.movedim(-1, 0), chunk.targets)
        roots = roots.flatten(1).double()
        return [roots @ roots.T]

    return objective.batch.compute_means(sum_chunk, max(chunk_size, 1))[0]


def compute_bypass_squared_error_hessian(network: Bypass, batch: ShardedBatch) -> Tensor:
    """Return the Hessian from one Gram matrix: all outputs' Jacobians scale the same columns."""
    input_count, unit_count = network.hidden.in_features, network.hidden.out_features
    output_count, basis_size = network.output.weight.shape

    def sum_chunk(chunk: BatchChunk) -> list[Tensor]:
        augmented = bypass.append_bias_column(chunk.inputs)
        inputs, ones = augmented.tensor_split([-1], 1)
        activations, slopes = bypass.compute_activations_and_slopes(network, augmented)
        products = (slopes[:, :, None] * inputs[:, None]).flatten(1)
        columns = torch.cat([products, slopes, inputs, activations, ones], 1)
        return [columns.T @ columns]

    (gram,) = batch.compute_means(sum_chunk)
    # The derivative of output i in parameter j is coefficients[i, j] times column[column_index[j]].
    output_weights = bypass.get_hidden_output_weights(network).double()
    identity = torch.eye(output_count).to(gram)
    hidden_blocks = [output_weights.repeat_interleave(input_count, 1), output_weights]
    output_blocks = [identity.repeat_interleave(basis_size, 1), identity]
    coefficients = torch.cat(hidden_blocks + output_blocks, 1)
    indices = torch.arange(len(gram), device=gram.device)
    hidden, basis, constant = indices.tensor_split([unit_count * (input_count + 1), -1])
    column_index = torch.cat([hidden, basis.repeat(output_count), constant.repeat(output_count)])
    return 2 * (coefficients.T @ coefficients) * gram[column_index][:, column_index]


def compute_bypass_block_hessian(
    network: Bypass, loss: RowLoss, batch: ShardedBatch, chunk_size: int
) -> Tensor:
    """Return the Hessian for any loss. Two neurons' block is a row-weighted product of inputs."""
    input_count, unit_count = network.hidden.in_features, network.hidden.out_features
    output_count = network.output.out_features
    output_weights = bypass.get_hidden_output_weights(network)
    fan_ins = [input_count + 1] * unit_count + [input_count + unit_count + 1] * output_count
    size = sum(fan_ins)

    def sum_chunk(chunk: BatchChunk) -> list[Tensor]:
        inputs = bypass.append_bias_column(chunk.inputs)
        activations, slopes = bypass.compute_activations_and_slopes(network, inputs)
        basis = torch.cat([inputs[:, :-1], activations, inputs[:, -1:]], 1)
        # The outputs' derivatives in each neuron's pre-activation, as (neurons, rows, outputs).
        identity = torch.eye(output_count).to(inputs)[:, None].expand(-1, len(inputs), -1)
        tangents = torch.cat([slopes.T[:, :, None] * output_weights.T[:, None], identity])
        roots = loss.apply_hessian_root(network.output(basis[:, :-1]), tangents, chunk.targets)
        upper = inputs.new_zeros(size, size)
        for neuron, block_row in enumerate(upper.split(fan_ins)):
            row_weights = torch.einsum("nro,ro->rn", roots[neuron:], roots[neuron])[..., None]
            hidden_scale, output_scale = row_weights.tensor_split([max(unit_count - neuron, 0)], 1)
            weighted_inputs = hidden_scale * inputs[:, None], output_scale * basis[:, None]
            neuron_inputs = inputs if neuron < unit_count else basis
            blocks = [neuron_inputs.T @ weighted.flatten(1) for weighted in weighted_inputs]
            block_row[:, sum(fan_ins[:neuron]) :] = torch.cat(blocks, 1)
        return [upper]

    (upper,) = batch.compute_means(sum_chunk, max(chunk_size, 1))
    # In `upper` each neuron's bias follows its weights; in the model a layer's biases come last.
    indices = torch.arange(size, device=upper.device)
    hidden, output = indices.tensor_split([unit_count * (input_count + 1)])
    layers = hidden.view(unit_count, -1), output.view(output_count, -1)
    order = torch.cat([p.flatten() for layer in layers for p in layer.tensor_split([-1], 1)])
    return (upper.triu() + upper.triu(1).T)[order][:, order]
