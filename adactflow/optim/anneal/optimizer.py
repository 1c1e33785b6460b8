"""The default optimizer for tables: SOAP on an ensemble, with a plateau schedule."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from adactflow.backbones.committee import Committee
from adactflow.errors import UsageError
from adactflow.migrations.optimizers import upgrade_anneal_memory
from adactflow.optim.anneal import training, validation
from adactflow.optim.anneal.parameterization import EnsembleParameterization, parameterize_curves
from adactflow.optim.anneal.schedule import PlateauSchedule
from adactflow.optim.base import SelfValidating
from adactflow.optim.curves import space_knots_evenly
from adactflow.optim.losses import RowLoss, compute_weighted_mean
from adactflow.optim.objective import Objective, require_finite
from adactflow.optim.sharded_batch import ShardedBatch
from adactflow.threads import use_one_thread

CENTRING_SAMPLE_SIZE = 1024
TREND_SAMPLE_SIZE = 1024
# The operators of a smaller ensemble are too short to share between threads.
MIN_PARALLEL_WEIGHT_COUNT = 2_000_000
ORDER_CHECK_SAMPLE_SIZE, ORDER_CHECK_TOLERANCE = 256, 1e-5


class Anneal(SelfValidating):
    """Trains a `Committee` ensemble. A step is a round of minibatches, and then a validation.

    Each pair of members holds out a different fold of the rows. The held-out loss controls the
    learning rate, the penalties and early stopping, which restores the best round's weights and
    sets `finished`. Every step must get the same rows in the same order.

    Args:
        model: A `Committee`.
        loss: "squared_error", "classification" with class indices as the targets, or a `RowLoss`.
        chunk_size: The rows that are scored at a time. It affects only rounding.

    Example:
        >>> objective = Anneal(Committee([4], outputs=2)).step(x, y)
    """

    backbone = "committee"
    dtype = torch.float32

    def __init__(
        self, model: nn.Module, loss: str | RowLoss = "squared_error", chunk_size: int | None = None
    ) -> None:
        if loss == "output_reset":
            raise UsageError(f"anneal needs loss squared_error or cross_entropy, got {loss!r}.")
        if not isinstance(model, Committee):
            raise UsageError(
                f"anneal trains the committee backbone, got a {type(model).__name__}; "
                "use that backbone, or another optimizer."
            )
        if not all(weight.requires_grad for weight in model.weights):
            raise UsageError("anneal trains every layer; unfreeze them, or use another optimizer.")
        parameterize_curves(model)  # raises if the members share their curves
        self.network = model
        super().__init__(model, loss, model.batch_rows if chunk_size is None else chunk_size)

    def step(self, *args: Any, **kwargs: Any) -> float:  # type: ignore[override]
        is_small = self._weight_count < MIN_PARALLEL_WEIGHT_COUNT
        with use_one_thread() if is_small else contextlib.nullcontext():
            return super().step(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Upgrade a pickle, or a state dict, which `load_state_dict` also passes here."""
        super().__setstate__(state)
        upgrade_anneal_memory(self.memory)

    @staticmethod
    def predict_held_out(
        model: nn.Module, inputs: Tensor, keys: Tensor, training_rows: int
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(model, Committee)
        is_held_out = validation.compute_held_out_mask(model.members, keys, training_rows)
        row_mask = is_held_out.any(0)
        with use_one_thread():
            pair = validation.compute_pair_outputs(
                model, inputs[row_mask], is_held_out[:, row_mask]
            )
        return (pair[0] + pair[1]) / 2, row_mask

    @torch.no_grad()
    def restore_best(self) -> float:
        """Load the best round's weights into the network, and return their held-out loss."""
        best = self.memory["best"]
        parameters = self.trainable_parameters.values()
        for parameter, best_value in zip(parameters, best["weights"], strict=True):
            parameter.copy_(best_value)
        self.network.trend.slopes[:] = best["slopes"]
        self.memory["temperature"] = best["temperature"]
        return best["score"]

    @property
    def _weight_count(self) -> int:
        return sum(weight.numel() for weight in self.network.weights)

    @property
    def _is_warm_start(self) -> bool:
        """Whether the network was already trained before the first step."""
        return "first_loss" in self.memory

    def _initialize_model(self, batch: ShardedBatch) -> None:
        # This checks every row, whereas a round might not sample one that is not finite.
        (probe,) = batch.compute_means(lambda c: [(c.inputs * 0).sum() + (c.targets * 0.0).sum()])
        require_finite(probe.item())
        sample = self._sample_whole_range(batch, self.network.sample_size)
        if not self.network.has_initial_weights():
            self.network.extend_range(sample)
            self.memory["first_loss"] = Objective(self.network, self.loss, batch).compute_value()
            return
        self.network.adapt(sample)
        limit = batch.prototype.new_full((self.network.curve_count,), self.network.input_bound)
        space_knots_evenly(self.network.activation, -limit, limit)

    @staticmethod
    def _sample_whole_range(batch: ShardedBatch, size: int) -> Tensor:
        """Return a sample of the inputs that includes each feature's minimum and maximum."""
        sample = batch.sample_inputs(size)
        if len(sample) == batch.row_count:
            return sample
        return torch.cat([sample, batch.gather_extreme_inputs()])

    def _iterate(self, batch: ShardedBatch) -> dict[str, float]:
        memory = self.memory
        self._check_row_order(batch)
        if self.finished:
            return memory["report"]
        folds = self._create_folds(batch)
        if "search" not in memory:  # the stored name of the `EnsembleState`
            self._initialize_state(folds)
        ensemble = self._build_parameterization(batch)
        schedule = PlateauSchedule(*memory["schedule"])
        settings = schedule.plan_round()
        memory["search"], training_loss = training.train_round(
            memory["search"], settings, ensemble, self.loss, folds, self._report_progress
        )
        ensemble.write_values({name: entry["average"] for name, entry in memory["search"].items()})
        if folds.validation is not None:  # Its rows can lie beyond the training range.
            self._fit_trend(batch)
        score = self._calibrate_network(folds)
        require_finite(training_loss + score.loss)
        schedule = schedule.record_round(settings, self._convert_to_variance(score.loss))
        memory.update(schedule=tuple(schedule), finished=schedule.is_finished)
        memory["report"] = {
            "objective": training_loss,
            "learning_rate": settings.lr_multiplier * training.WEIGHT_LR,
            "penalty": settings.penalty_multiplier,
            "held_out_loss": self._select_weights(score, batch),
            "multiplies": 3.0 * len(settings.steps) * settings.batch_size * self._weight_count,
        }
        return memory["report"]

    def _on_chunk_end(self, pass_count: float) -> None:
        """Report no progress: the minibatches take most of the time, and report it themselves."""

    def _check_row_order(self, batch: ShardedBatch) -> None:
        """Reject shuffled rows, which would change folds and leak training rows into the score."""
        sample = batch.sample_inputs(ORDER_CHECK_SAMPLE_SIZE).cpu().double()
        # Checkpoints store the digest, so it must not reveal a row. `tanh` bounds its rounding.
        digest = (sample.flatten().tanh() @ torch.arange(sample.numel()).double().cos()).item()
        expected = self.memory.setdefault("digest", require_finite(digest))
        if abs(digest - expected) > ORDER_CHECK_TOLERANCE * sample.numel() ** 0.5:
            raise UsageError(
                "anneal holds rows out by their index, so every step needs the same inputs in the "
                "same order. Do not shuffle them, and create a new optimizer for new rows."
            )

    def _create_folds(self, batch: ShardedBatch) -> validation.FoldedBatch:
        validation_rows = None
        if self.validation is not None:
            inputs, targets, weights = self.validation
            validation_batch = ShardedBatch(inputs, targets, batch.prototype, self.chunk_size)
            validation_rows = validation.FoldedBatch(validation_batch, weights=weights)
        return validation.FoldedBatch(batch, self.keys, self.weights, validation_rows)

    def _build_parameterization(self, batch: ShardedBatch) -> EnsembleParameterization:
        sample = batch.sample_inputs(CENTRING_SAMPLE_SIZE)
        return EnsembleParameterization(self.network, sample, target_scale=self.memory["unit"])

    def _initialize_state(self, folds: validation.FoldedBatch) -> None:
        batch = folds.batch
        baseline, baseline_loss, target_scale = self._fit_constant_baseline(folds)
        if self._is_warm_start:
            self._save_best(self._calibrate_network(folds))
        else:
            last_layer = self.network.weights[-1]
            # Rounded, because the last bits depend on summation order.
            last_layer[..., -1] = (baseline / target_scale).round(decimals=2)
            last_layer *= target_scale
        schedule = PlateauSchedule(
            folds.count_effective_rows(),
            self.network.members,
            self._convert_to_variance(baseline_loss),
            len(baseline),
        )
        self.memory.update(unit=target_scale, schedule=tuple(schedule))
        self.memory["search"] = training.create_ensemble_state(self._build_parameterization(batch))

    def _fit_constant_baseline(self, folds: validation.FoldedBatch) -> tuple[Tensor, float, float]:
        """Return the best constant outputs, their loss, and the scale of the targets about them."""
        indices = folds.batch.sample_indices(self.network.sample_size)
        targets = folds.batch.gather_rows(folds.batch.targets, indices)
        weights = folds.batch.gather_rows(folds.weights, indices).double()
        shape = len(indices), self.network.weights[-1].shape[1]
        encoded_targets = self.loss.encode_targets(weights[:, None].expand(shape), targets)
        constant = self.loss.fit_constant(encoded_targets, weights)
        loss = compute_weighted_mean(self.loss(constant.expand(shape), targets), weights).item()
        if self.loss.scale_exponent:
            scale = require_finite(self.loss.estimate_scale(encoded_targets, constant, weights))
            if scale > 1e-6 * constant.norm():
                # A power of 2, so that dividing by it is exact.
                return constant, loss, 2.0 ** round(math.log2(scale))
        return constant, loss, 1.0

    def _convert_to_variance(self, loss: float) -> float:
        """Return `loss` in the targets' squared units, for which the schedule is designed."""
        return loss**2 if self.loss.scale_exponent == 1 else loss

    def _calibrate_network(self, folds: validation.FoldedBatch) -> validation.HeldOutScore:
        """Score the network on the held-out rows, and add the fitted offset to its outputs."""
        score = validation.score_held_out_rows(self.network, self.loss, folds)
        self.network.weights[-1][..., -1] += score.offset
        return score

    def _select_weights(self, score: validation.HeldOutScore, batch: ShardedBatch) -> float:
        """Save the round's weights if they are the best. Return the network's held-out loss.

        After a warm start, the network takes only weights with a lower held-out loss and no higher
        training loss. Until a round has such weights, training continues in the optimizer's state.
        """
        memory = self.memory
        memory["temperature"] = score.temperature
        is_best = "best" not in memory or score.loss < memory["best"]["score"]
        if is_best and self._is_warm_start:
            training_loss = Objective(self.network, self.loss, batch).compute_value()
            is_best = training_loss <= memory["first_loss"]
        if is_best:
            if self.validation is None:  # Otherwise the trend was fitted before scoring.
                self._fit_trend(batch)
            self._save_best(score)
        return self.restore_best() if self._is_warm_start or self.finished else score.loss

    def _fit_trend(self, batch: ShardedBatch) -> None:
        noise_fraction = PlateauSchedule(*self.memory["schedule"]).estimate_noise_fraction()
        self.network.fit_trend(self._sample_whole_range(batch, TREND_SAMPLE_SIZE), noise_fraction)

    def _save_best(self, score: validation.HeldOutScore) -> None:
        weights = [parameter.clone() for parameter in self.trainable_parameters.values()]
        self.memory["best"] = {
            "score": score.loss,
            "weights": weights,
            "slopes": self.network.trend.slopes.clone(),
            "temperature": score.temperature,
        }
