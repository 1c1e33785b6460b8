"""Flip training images horizontally, where the model in training shows that flips are harmless.

Training starts without flips. An output (a class, a label or a regression target) allows them once
it is verified, and until it is rejected:

- It is verified if the model predicts it for flipped training images, which it has never seen. A
  model that has not yet learned to tell b from d fails this, as does one that has.
- It is rejected if the model's error on the validation images is higher when they are flipped.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor

from adactflow import distributed
from adactflow.data.batches import Batch, Indices
from adactflow.data.images.keypoints import find_flip_indices, parse_joint_names
from adactflow.data.metadata import Description
from adactflow.data.preparation import Rows
from adactflow.errors import format_list
from adactflow.modules import preserve_model_state

# Flips gain little in the first epochs. While few images are flipped, the model still learns an
# orientation that matters, which the validation rows then reveal.
PROBABILITY_PER_EPOCH, MAX_PROBABILITY = 0.1, 0.5
# The rest of training has no flips, and can learn an orientation that neither check revealed.
STOP_FRACTION = 0.75
MIN_Z_SCORE = 3.0
MIN_ERROR_RATIO = 1.05  # In a large validation set, even a negligible difference is significant.
SAMPLE_ROW_COUNT = 1000
MIN_SAMPLE_ROWS_PER_CLASS = 20
MIN_CLASS_ROW_COUNT = 5  # A smaller class is never flipped, and does not block the others.


class FlipState(NamedTuple):
    """The latest decision. Checkpoints store these field names."""

    epoch: int  # at whose start it was made
    verified: list[int]  # output indices
    rejected: list[int]

    @property
    def allowed(self) -> list[int]:
        return sorted(set(self.verified) - set(self.rejected))


@dataclasses.dataclass
class FlipSelector:
    """Decides which rows may be flipped, at the start of epochs 1, 2, 3, 4, 6, 8, 12 and so on."""

    description: Description
    splits: dict[str, Rows]
    batch_size: int
    load_batch: Callable[[Rows], Batch]  # returns rows as the model receives them in validation
    state: FlipState = dataclasses.field(default_factory=lambda: FlipState(0, [], []))
    _is_allowed: Tensor | None = None  # `state.allowed` as a mask on the batches' device

    def set_state(self, state: FlipState) -> None:
        self.state, self._is_allowed = state, None

    def flip_batch(self, batch: Batch, trainer: Trainer) -> Batch:
        """Flip some of a training `batch`. All ranks must call this, since it may run the model."""
        # A limit that is unset counts as -1, which makes its progress negative.
        epoch_progress = trainer.current_epoch / (trainer.max_epochs or -1)
        step_progress = trainer.global_step / (trainer.max_steps or -1)
        if max(epoch_progress, step_progress) >= STOP_FRACTION or not self._can_decide(trainer):
            return batch
        ignored_bit_count = max(trainer.current_epoch.bit_length() - 2, 0)
        decision_epoch = trainer.current_epoch >> ignored_bit_count << ignored_bit_count
        if decision_epoch != self.state.epoch:
            self.set_state(self._decide(decision_epoch, trainer))
        if not self.state.allowed:
            return batch
        probability = min(PROBABILITY_PER_EPOCH * trainer.current_epoch, MAX_PROBABILITY)
        is_allowed = self._find_allowed_rows(batch[1])
        return flip_at_random(batch, self.description, probability * is_allowed)

    def describe_decision(self) -> str:
        classes, allowed = self.description.classes, set(self.state.allowed)
        if len(allowed) == self.description.outputs:
            return "Training images were flipped."
        if classes is None or not allowed:
            return "Training images were not flipped, as that may change targets (data.flip)."
        names = format_list([str(name) for i, name in enumerate(classes) if i not in allowed])
        return f"Training images were flipped, except those of {names} (data.flip)."

    def _can_decide(self, trainer: Trainer) -> bool:
        """The outputs of a user's own module, and joints without sides, have no known meaning."""
        has_sides = not self.description.keypoints or _find_joint_order(self.description)
        return bool(has_sides) and hasattr(trainer.lightning_module, "compute_predictions")

    def _find_allowed_rows(self, targets: Tensor) -> Tensor:
        if self._is_allowed is None:
            is_allowed = np.isin(np.arange(self.description.outputs), self.state.allowed)
            self._is_allowed = torch.from_numpy(is_allowed).to(targets.device)
        if self.description.task == "classification":
            return self._is_allowed[targets.long()]
        if self.description.multilabel:
            return (self._is_allowed | (targets == 0)).all(1)
        return self._is_allowed.all()

    def _decide(self, epoch: int, trainer: Trainer) -> FlipState:
        if epoch == 0:
            return FlipState(0, [], [])
        generator = np.random.default_rng(epoch)
        is_verified, is_rejected = torch.zeros(2, self.description.outputs, dtype=torch.bool)
        is_verified[self.state.verified] = is_rejected[self.state.rejected] = True
        if not (is_verified | is_rejected).all():
            is_verified |= self._verify_outputs(~is_verified, generator, trainer)
        if (is_verified & ~is_rejected).any() and "val" in self.splits:
            is_rejected |= self._find_harmed_outputs(generator, trainer)
        return FlipState(epoch, *(m.nonzero()[:, 0].tolist() for m in (is_verified, is_rejected)))

    def _verify_outputs(
        self, is_pending: Tensor, generator: np.random.Generator, trainer: Trainer
    ) -> Tensor:
        """Return whether each output is predicted better than chance for flipped training rows."""
        rows = self.splits["train"]
        if self.description.task != "classification":
            indices = generator.permutation(len(rows.targets))[:SAMPLE_ROW_COUNT]
            correlations = _compute_correlations(*self._predict(rows, indices, 1.0, trainer))
            return self._pool_joints(correlations) * math.sqrt(len(indices)) > MIN_Z_SCORE

        # A verified class has been separated from all others, so only pending ones are compared.
        class_sizes = np.bincount(rows.targets, minlength=len(is_pending))
        classes = np.flatnonzero(is_pending.numpy() & (class_sizes >= MIN_CLASS_ROW_COUNT))
        is_verified = torch.zeros_like(is_pending)
        if len(classes):
            size = max(SAMPLE_ROW_COUNT // len(classes), MIN_SAMPLE_ROWS_PER_CLASS)
            groups = [generator.permutation(np.flatnonzero(rows.targets == c)) for c in classes]
            groups = [group[:size] for group in groups]
            probabilities, _ = self._predict(rows, np.concatenate(groups), 1.0, trainer)
            logits = probabilities[:, classes].clamp_min(1e-30).log()
            separations = _compute_separations(logits.split(list(map(len, groups))))
            is_verified[classes] = separations.amin(1) > MIN_Z_SCORE
        return is_verified

    def _find_harmed_outputs(self, generator: np.random.Generator, trainer: Trainer) -> Tensor:
        """Return whether each output's error is significantly higher on flipped validation rows."""
        rows = self.splits["val"]
        indices = generator.permutation(len(rows.targets))[:SAMPLE_ROW_COUNT]
        errors, flipped_errors = (
            self._pool_joints(torch.sub(*self._predict(rows, indices, probability, trainer)).abs())
            for probability in (0.0, 1.0)
        )
        # If orientation is irrelevant, each difference has a random sign, whatever the model.
        differences = flipped_errors - errors
        is_significant = differences.sum(0) > MIN_Z_SCORE * differences.norm(dim=0)
        return is_significant & (flipped_errors.sum(0) > MIN_ERROR_RATIO * errors.sum(0))

    def _pool_joints(self, values: Tensor) -> Tensor:
        """Average keypoints' values over the last axis, since a flip moves them all together."""
        return values.mean(-1, keepdim=True) if self.description.keypoints else values

    def _predict(
        self, rows: Rows, indices: Indices, flip_probability: float, trainer: Trainer
    ) -> tuple[Tensor, Tensor]:
        """Return the predictions and the targets of `rows` at `indices`, as (rows, outputs)."""
        task: Any = trainer.lightning_module
        # A sharded network runs only if every rank calls it, so the ranks get equally many rows.
        rank_count = distributed.get_world_size()
        padded_indices = np.resize(indices, len(indices) + -len(indices) % rank_count)
        shard = padded_indices[distributed.get_shard_slice(len(padded_indices))]
        chunk_size = max(self.batch_size // rank_count, 1)
        pairs = []
        with preserve_model_state(task), trainer.precision_plugin.forward_context():
            task.eval()
            for chunk in np.split(shard, range(chunk_size, len(shard), chunk_size)):
                batch = self.load_batch(rows.take(chunk))
                images, targets = flip_at_random(batch, self.description, flip_probability)
                predictions = task.compute_predictions(task(images.to(task.device)).float())
                if self.description.task == "classification":
                    targets = F.one_hot(targets.long(), self.description.outputs)
                targets = targets[:, : self.description.outputs]  # without an image's size
                pairs.append(torch.stack([predictions.cpu().view_as(targets), targets], 1).float())
        predictions, targets = torch.cat(distributed.all_gather(torch.cat(pairs))).unbind(1)
        return predictions[: len(indices)], targets[: len(indices)]


def flip_at_random(batch: Batch, description: Description, probability: Tensor | float) -> Batch:
    """Flip each image with its `probability`. Keypoints move with it, and swap left and right."""
    images, targets = batch
    is_flipped = torch.rand(len(images), device=images.device) < probability
    images = torch.where(is_flipped[:, None, None, None], images.flip(3), images)
    if not description.keypoints:
        return images, targets
    # Unlike indexing with a list, these calls do not synchronize with the device.
    points = [(1 - xy[:, :1], xy[:, 1:]) for xy in targets[:, :-2].split(2, 1)]
    order = _find_joint_order(description) or range(len(points))
    flipped_targets = torch.cat(
        [*(c for index in order for c in points[index]), targets[:, -2:]], 1
    )
    return images, torch.where(is_flipped[:, None], flipped_targets, targets)


def _find_joint_order(description: Description) -> list[int] | None:
    return find_flip_indices(parse_joint_names(description.target_names))


def _compute_correlations(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the correlation of each column of `predictions` with that of `targets`."""
    return F.cosine_similarity(predictions - predictions.mean(0), targets - targets.mean(0), 0)


def _compute_separations(logits_by_class: tuple[Tensor, ...]) -> Tensor:
    """Return Welch's statistic for each pair of classes, on the difference of their two logits.

    Unlike an accuracy, it is not raised by a model that favors one class for all images.
    """
    margins = [logits[:, [index]] - logits for index, logits in enumerate(logits_by_class)]
    means = torch.stack([margin.mean(0) for margin in margins])
    variances = torch.stack([margin.var(0) / len(margin) for margin in margins])
    standard_errors = (variances + variances.T).sqrt().clamp_min(1e-4)
    return ((means + means.T) / standard_errors).fill_diagonal_(math.inf)
