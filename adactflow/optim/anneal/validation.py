"""Assign rows to the folds that ensemble members hold out, and score the ensemble on them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adactflow import distributed
from adactflow.backbones.committee import Committee
from adactflow.optim.losses import RowLoss
from adactflow.optim.sharded_batch import ShardedBatch

KEY_RANGE = 2**32
MIN_FOLD_COUNT = 16
TARGET_ROWS_PER_FOLD = 6000


def spread_keys(indices: Any) -> Any:
    """Hash an array or tensor of integers to fold keys, evenly whatever their period.

    This is Fibonacci hashing.
    """
    return indices % 2**31 * 0x9E3779B9 % KEY_RANGE


def compute_held_out_mask(member_count: int, keys: Tensor, row_count: int) -> Tensor:
    """Return which members hold out each key, as (members, keys). Members 2i, 2i+1 have fold i."""
    fold_count = max(MIN_FOLD_COUNT, (member_count + 1) // 2, row_count // TARGET_ROWS_PER_FOLD)
    member_folds = torch.arange(member_count, device=keys.device)[:, None] // 2
    return keys * fold_count // KEY_RANGE == member_folds


class FoldedBatch:
    """A batch with a fold key and a weight for each local row.

    With `validation`, which is scored in place of the folds, no member holds out any row.
    """

    def __init__(
        self,
        batch: ShardedBatch,
        keys: Tensor | None = None,
        weights: Tensor | None = None,
        validation: "FoldedBatch | None" = None,
    ) -> None:
        if keys is None:
            keys = spread_keys(batch.first_row_index + torch.arange(len(batch.inputs)))
        if weights is None:
            weights = torch.ones(len(batch.inputs))
        self.batch = batch
        self.keys = keys.to(batch.prototype.device)
        self.weights = weights.to(batch.prototype)
        self.validation = validation

    @functools.cached_property
    def global_weights(self) -> Tensor:
        """The weights of the rows of all ranks, on the CPU."""
        indices = torch.arange(self.batch.row_count)
        return self.batch.gather_rows(self.weights, indices).cpu().double()

    def count_effective_rows(self) -> int:
        """Return the number of equally weighted rows whose mean would have the same variance."""
        return round((self.global_weights.sum() ** 2 / self.global_weights.square().sum()).item())

    def draw_epoch(self, generator: torch.Generator) -> Tensor:
        """Return shuffled row indices, in which each row repeats in proportion to its weight."""
        row_count, weights = self.batch.row_count, self.global_weights
        order = torch.randperm(row_count, generator=generator)
        if weights.min() == weights.max():
            return order
        # This is systematic resampling. Without `order`, it would alias with periodic weights.
        bounds = weights[order].cumsum(0)
        phase = torch.rand((), generator=generator, dtype=torch.float64)
        points = (torch.randperm(row_count, generator=generator) + phase) * (bounds[-1] / row_count)
        return order[torch.searchsorted(bounds[:-1], points, right=True)]

    def gather_training_mask(self, member_count: int, global_indices: Tensor) -> Tensor:
        """Return whether each member trains on each of these rows, as (members, rows)."""
        keys = self.batch.gather_rows(self.keys, global_indices)
        is_held_out = compute_held_out_mask(member_count, keys, self.batch.row_count)
        return ~is_held_out | (self.validation is not None)


class HeldOutScore(NamedTuple):
    """The loss after calibration, which adds `offset` to the outputs and then divides them."""

    loss: float
    temperature: float
    offset: Tensor


def compute_pair_outputs(network: Committee, inputs: Tensor, is_held_out: Tensor) -> Tensor:
    """Return the outputs of the pair of members that holds out each row, as (2, rows, outputs)."""
    first_member = is_held_out.int().argmax(0)
    last_member = first_member + is_held_out.sum(0) - 1  # the same one, if it has no partner
    row_indices = torch.arange(len(inputs), device=inputs.device)
    return network.forward_members(inputs)[torch.stack([first_member, last_member]), row_indices]


def score_held_out_rows(network: Committee, loss: RowLoss, folds: FoldedBatch) -> HeldOutScore:
    """Estimate the loss of the whole ensemble on new rows.

    The loss of a pair's mean output is below its members' mean loss by a quarter of their squared
    disagreement, and that of the whole ensemble is lower in proportion. Selecting by a single
    member's loss would favour too much regularisation.
    """
    if (validation := folds.validation) is not None:
        chunks = [(network(c.inputs), c.targets) for c in validation.batch.iterate_chunks()]
        outputs, targets = map(torch.cat, zip(*chunks, strict=True))
        return _calibrate_outputs(outputs, targets, validation.weights, loss)
    batch = folds.batch
    is_held_out = compute_held_out_mask(network.members, folds.keys, batch.row_count)
    is_scored = is_held_out.any(0)
    is_held_out = is_held_out[:, is_scored]
    weights = folds.weights[is_scored]
    is_scored = is_scored.to(batch.inputs.device)
    scored_batch = ShardedBatch(
        batch.inputs[is_scored], batch.targets[is_scored], batch.prototype, batch.chunk_size
    )
    output_chunks, target_chunks = [], []
    for chunk in scored_batch.iterate_chunks():
        chunk_mask = is_held_out[:, chunk.local_rows]
        output_chunks.append(compute_pair_outputs(network, chunk.inputs, chunk_mask))
        target_chunks.append(chunk.targets)
    pair, targets = torch.cat(output_chunks, 1), torch.cat(target_chunks)
    # Calibrate the pair's mean. The extrapolation to all members below is a second-order
    # approximation, which is invalid for large logits.
    score = _calibrate_outputs((pair[0] + pair[1]) / 2, targets, weights, loss)
    member_losses = loss((pair + score.offset) / score.temperature, targets).mean(0)
    pair_gain = _compute_global_mean(member_losses, weights) - score.loss
    return score._replace(loss=score.loss - pair_gain * max(1 - 2 / network.members, 0))


def _calibrate_outputs(
    outputs: Tensor, targets: Tensor, weights: Tensor, loss: RowLoss
) -> HeldOutScore:
    offset = loss.fit_offset(outputs, targets, weights)
    temperature = loss.fit_temperature(outputs + offset, targets, weights)
    losses = loss((outputs + offset) / temperature, targets)
    return HeldOutScore(_compute_global_mean(losses, weights), temperature, offset)


def _compute_global_mean(values: Tensor, weights: Tensor) -> float:
    local_sums = [(weights * values).double().sum(), weights.double().sum()]
    total, total_weight = distributed.all_reduce_sum(local_sums)
    return (total / total_weight).item()
