"""Train an ensemble for one round of minibatch steps, with its members sharded over the ranks."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adactflow import distributed
from adactflow.optim.anneal import soap
from adactflow.optim.anneal.parameterization import EnsembleParameterization, EnsembleValues
from adactflow.optim.anneal.schedule import RoundSettings
from adactflow.optim.anneal.validation import FoldedBatch
from adactflow.optim.losses import RowLoss

WEIGHT_LR, CURVE_LR, SCALE_LR = 0.01, 0.02, 0.02
WEIGHT_L2 = 0.4
WEIGHT_L1, CURVE_L1, SCALE_L1 = 0.08, 0.2, 0.12
# SOAP's updates rarely exceed 1, so an L1 penalty near 1 would also erase useful values.
MAX_L1 = 0.3
# The moving average of the values covers about this fraction of the steps so far.
AVERAGING_FRACTION = 0.15
# The input elements that are gathered and transformed at a time.
PREFETCH_ELEMENTS = 2**19

# For each key of `EnsembleValues`: its SOAP state, its "value" and its moving "average".
EnsembleState = dict[str, soap.SoapState]


class UpdateRule(NamedTuple):
    """A learning rate, and decoupled penalties that are multiplied by it."""

    lr: float
    l2: float = 0.0
    l1: float = 0.0
    has_bias_column: bool = True
    l1_center: Tensor | None = None  # the values that the L1 penalty pulls towards, by default 0


class EnsembleMinibatch(NamedTuple):
    grid_positions: Tensor  # (columns, rows)
    whitened_inputs: Tensor  # (columns, rows)
    targets: Tensor
    loss_weights: Tensor  # (members, rows)


class EnsembleBackprop:
    """Forward and backward passes in preallocated buffers, with the rows on the last axis.

    At these sizes, autograd's bookkeeping and allocations would cost as much as the products.

    Args:
        ensemble: The parameterization of the network.
        members: The members to train.
        loss: The loss of each row.
        dropout_masks: Of shape (hidden layers, units, rows). The rows are shuffled, so one set of
            masks serves every minibatch.
    """

    def __init__(
        self,
        ensemble: EnsembleParameterization,
        members: slice,
        loss: RowLoss,
        dropout_masks: Tensor,
    ) -> None:
        self.ensemble = ensemble
        self.members = members
        self.loss = loss
        self.dropout_masks = dropout_masks
        self.member_count = members.stop - members.start
        self.segment_starts = torch.arange(ensemble.segment_count).to(dropout_masks)[:, None]

        def allocate_buffer(*shape: int) -> Tensor:
            return dropout_masks.new_ones(*shape, dropout_masks.shape[2])

        self.basis = allocate_buffer(*ensemble.mean_basis.shape)
        # With the members on axis 1, one product for each column computes all of its curves.
        features = allocate_buffer(len(ensemble.feature_order), self.member_count)
        curve_features = features[: ensemble.curves_per_member]
        self.curve_features = curve_features.view(ensemble.column_count, -1, features.shape[2])
        self.whitened_features = features[ensemble.curves_per_member : -1]
        self.grad_curve_features = allocate_buffer(self.member_count, ensemble.curves_per_member)
        # The last input of each layer stays 1, for the bias.
        hidden_inputs = [allocate_buffer(self.member_count, len(m) + 1) for m in dropout_masks]
        self.layer_inputs = [features.transpose(0, 1), *hidden_inputs]
        widths = [weight.shape[1] for weight in ensemble.network.weights]
        self.preactivations = [allocate_buffer(self.member_count, width) for width in widths]
        self.grad_preactivations = [allocate_buffer(self.member_count, width) for width in widths]

    def compute_gradients(
        self, values: EnsembleValues, minibatch: EnsembleMinibatch
    ) -> tuple[Tensor, EnsembleValues]:
        """Return each member's weighted sum of losses, and its gradients in `values`."""
        masks, grads = self.dropout_masks, self.grad_preactivations
        hidden = masks.shape[1]  # the first layer's further outputs are the bypass
        weights = [values[name] for name in self.ensemble.layer_names]
        unscaled_weight = weights[0]
        weights[0] = unscaled_weight * values["scale"]
        self._compute_features(values["curves"], minibatch)
        for index, weight in enumerate(weights):
            torch.bmm(weight, self.layer_inputs[index], out=self.preactivations[index])
            if index < len(masks):
                activations = self.preactivations[index][:, :hidden].relu_()
                torch.mul(activations, masks[index], out=self.layer_inputs[index + 1][:, :-1])
        outputs = self.preactivations[-1].add_(self.preactivations[0][:, hidden:]).mT
        scale = self.ensemble.target_scale
        outputs.mul_(scale)
        loss_weights = minibatch.loss_weights[self.members]
        losses = (self.loss(outputs, minibatch.targets) * loss_weights).sum(1)

        grad_outputs = self.loss.compute_gradient(outputs, minibatch.targets).mT
        # These are the gradients of the loss of rescaled outputs, so their size suits SOAP.
        gradient_scale = scale ** (1 - self.loss.scale_exponent)
        torch.mul(grad_outputs, gradient_scale * loss_weights[:, None], out=grads[-1])
        grads[0][:, hidden:] = grads[-1]
        for index in reversed(range(len(masks))):
            slopes = self.preactivations[index][:, :hidden].sign_().mul_(masks[index])
            grad_activations = weights[index + 1][..., :-1].mT @ grads[index + 1]
            torch.mul(grad_activations, slopes, out=grads[index][:, :hidden])
        grad_weights = [torch.bmm(g, x.mT) for g, x in zip(grads, self.layer_inputs, strict=True)]
        gradients = dict(zip(self.ensemble.layer_names, grad_weights, strict=True))
        gradients[self.ensemble.layer_names[0]] = grad_weights[0] * values["scale"]
        gradients["scale"] = (grad_weights[0] * unscaled_weight).sum(1, keepdim=True)
        gradients["curves"] = self._compute_curve_gradient(weights[0])
        return losses, gradients

    def _compute_features(self, curve_values: Tensor, minibatch: EnsembleMinibatch) -> None:
        # A curve is the sum of its increments, each times the fraction of its segment that lies
        # below the input.
        ensemble = self.ensemble
        torch.sub(minibatch.grid_positions[:, None], self.segment_starts, out=self.basis)
        self.basis.clamp_(0, 1).sub_(ensemble.mean_basis[..., None])
        increments = ensemble.curves.compute_increments(curve_values, self.members)
        increments = increments.unflatten(1, (-1, ensemble.column_count))
        increments = increments.permute(2, 1, 0, 3).flatten(1, 2) * ensemble.network.gain
        torch.bmm(increments, self.basis, out=self.curve_features)
        self.whitened_features.copy_(minibatch.whitened_inputs[:, None])

    def _compute_curve_gradient(self, first_weight: Tensor) -> Tensor:
        ensemble = self.ensemble
        curve_weights = first_weight[..., : ensemble.curves_per_member]
        torch.bmm(curve_weights.mT, self.grad_preactivations[0], out=self.grad_curve_features)
        # The features are no longer needed, so their buffer takes the transposed gradient.
        scratch = self.curve_features
        transposed = self.grad_curve_features.transpose(0, 1)
        scratch.view(transposed.shape).copy_(transposed)
        grad_increments = torch.bmm(scratch, self.basis.mT).unflatten(1, (-1, self.member_count))
        grad_increments = grad_increments.permute(2, 1, 0, 3).flatten(1, 2) * ensemble.network.gain
        return ensemble.curves.compute_gradient(grad_increments, self.members)


def create_ensemble_state(ensemble: EnsembleParameterization) -> EnsembleState:
    state = {}
    for name, value in ensemble.read_values().items():
        soap_state = soap.create_state(value, is_matrix=name in ensemble.layer_names)
        state[name] = {"value": value, "average": value, **soap_state}
    return state


def train_round(
    state: EnsembleState,
    settings: RoundSettings,
    ensemble: EnsembleParameterization,
    loss: RowLoss,
    folds: FoldedBatch,
    on_progress: Callable[[float], None],
) -> tuple[EnsembleState, float]:
    """Return the state after the round and the mean minibatch loss. `state` is not modified."""
    prototype = folds.batch.prototype
    local_members = distributed.get_shard_slice(ensemble.network.members)
    local_state = _map_state(state, lambda tensor: tensor[local_members].to(prototype, copy=True))
    values = {name: entry["value"] for name, entry in local_state.items()}
    rules = _build_update_rules(ensemble, local_members)
    dropout_masks = _draw_dropout_masks(settings, ensemble).to(prototype)
    backprop = EnsembleBackprop(ensemble, local_members, loss, dropout_masks)
    total_losses = prototype.new_zeros(backprop.member_count)
    total_weight = prototype.new_zeros(())
    minibatches = _iterate_minibatches(settings, ensemble, folds)
    for step, minibatch in zip(settings.steps, minibatches, strict=True):
        if backprop.member_count:  # there may be more ranks than members
            losses, gradients = backprop.compute_gradients(values, minibatch)
            total_losses += losses
            for name, entry in local_state.items():
                _apply_update(entry, gradients[name], rules[name], settings, step)
        total_weight += minibatch.loss_weights.sum()
        on_progress((step - settings.steps.start) / len(settings.steps))

    def gather_members(local_shard: Tensor) -> Tensor:
        padded = local_shard.new_zeros(ensemble.network.members, *local_shard.shape[1:])
        padded[local_members] = local_shard
        return distributed.all_reduce_sum([padded])[0]

    mean_loss = (gather_members(total_losses).sum() / total_weight).item()
    return _map_state(local_state, gather_members), mean_loss


def _build_update_rules(
    ensemble: EnsembleParameterization, members: slice
) -> dict[str, UpdateRule]:
    # With more features, a smaller fraction is relevant, so the others must shrink faster.
    relative_width = len(ensemble.feature_order) / 100
    first_layer, *later_layers = ensemble.layer_names
    rules = dict.fromkeys(later_layers, UpdateRule(WEIGHT_LR, WEIGHT_L2))
    rules[first_layer] = UpdateRule(WEIGHT_LR, WEIGHT_L2, WEIGHT_L1 * relative_width**0.7)
    scale_lr = SCALE_LR * max(relative_width, 1) ** 0.5
    rules["scale"] = UpdateRule(scale_lr, l1=SCALE_L1 * relative_width**0.2)
    initial_curves = ensemble.curves.read_initial_values()
    center = None if initial_curves is None else initial_curves[members]
    rules["curves"] = UpdateRule(CURVE_LR, l1=CURVE_L1, has_bias_column=False, l1_center=center)
    return rules


def _apply_update(
    state: soap.SoapState, gradient: Tensor, rule: UpdateRule, settings: RoundSettings, step: int
) -> None:
    lr = rule.lr * settings.lr_multiplier
    value = state["value"].sub_(soap.compute_update(state, gradient, step), alpha=lr)
    penalised = value[..., :-1] if rule.has_bias_column else value
    if rule.l2:
        penalised.mul_(math.exp(-lr * rule.l2 * settings.penalty_multiplier))
    if rule.l1:
        threshold = lr * min(rule.l1 * settings.penalty_multiplier, MAX_L1)
        if rule.l1_center is None:
            penalised.copy_(F.softshrink(penalised, threshold))
        else:
            penalised.copy_(F.softshrink(penalised - rule.l1_center, threshold) + rule.l1_center)
    state["average"].lerp_(value, min(1 / (AVERAGING_FRACTION * step), 1))


def _draw_dropout_masks(settings: RoundSettings, ensemble: EnsembleParameterization) -> Tensor:
    shape = len(ensemble.layer_names) - 1, ensemble.network.hidden, settings.batch_size
    generator = _create_generator(settings.steps.start)
    is_active = torch.rand(shape, generator=generator, dtype=torch.float64) >= settings.dropout
    return is_active.double() / (1 - settings.dropout)


def _iterate_minibatches(
    settings: RoundSettings, ensemble: EnsembleParameterization, folds: FoldedBatch
) -> Iterator[EnsembleMinibatch]:
    """Yield the same minibatches on every rank. Rounds continue through successive shuffles."""
    batch, size = folds.batch, settings.batch_size
    start = (settings.steps.start - 1) * size
    length = len(settings.steps) * size
    epochs = range(start // batch.row_count, math.ceil((start + length) / batch.row_count))
    shuffles = [folds.draw_epoch(_create_generator(epoch)) for epoch in epochs]
    row_indices = torch.cat(shuffles)[start % batch.row_count :][:length]
    prefetch_count = max(PREFETCH_ELEMENTS // (size * batch.inputs.shape[1:].numel()), 1)
    for indices in row_indices.split(size * prefetch_count):
        positions, whitened = ensemble.transform_inputs(batch.gather_rows(batch.inputs, indices))
        targets = batch.gather_rows(batch.targets, indices)
        weights = folds.gather_training_mask(ensemble.network.members, indices).to(positions) / size
        inputs = positions.split(size, 1), whitened.split(size, 1)
        yield from map(EnsembleMinibatch, *inputs, targets.split(size), weights.split(size, 1))


def _create_generator(seed: int) -> torch.Generator:
    """Return a CPU generator, so that every device gets the same random numbers."""
    return torch.Generator().manual_seed(seed)


def _map_state(state: EnsembleState, function: Callable[[Tensor], Tensor]) -> EnsembleState:
    return {name: {key: function(t) for key, t in entry.items()} for name, entry in state.items()}
