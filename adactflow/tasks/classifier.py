"""The LightningModule for classification."""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from adactflow import distributed
from adactflow.data.metadata import Description, measure_class_fractions
from adactflow.errors import UsageError
from adactflow.modules import preserve_model_state
from adactflow.optim.config import ClassWeight, convert_class_weight
from adactflow.optim.losses import RowLoss
from adactflow.plugins.protocols import PluginFactory
from adactflow.tasks.base import SupervisedModule
from adactflow.tasks.classification_metrics import MAX_RANKED_CLASS_COUNT
from adactflow.tasks.label_formats import LabelFormat, MultiLabel, SingleLabel, parse_class_weights
from adactflow.tasks.mixing import mix_images
from adactflow.tasks.model import EvaluationResult, PerRowScores
from adactflow.tasks.training_data import iterate_training_batches

LOSS_TIE_BREAK_WEIGHT = 1e-5
MIXING_SETTING_NAMES = ("mixup_alpha", "cutmix_alpha")


class Classifier(SupervisedModule):
    """A LightningModule that trains any network to classify, with any of the optimizers.

    It logs `train_loss`, and with the prefixes `val_` and `test_` the `loss` (cross-entropy),
    `accuracy`, `balanced_accuracy`, `macro_f1` and, for up to 100 classes, `auc` and
    `average_precision`. With `multilabel`, it also logs `exact_match` and `micro_f1`.
    `Trainer.predict` returns class probabilities.

    Args:
        network: Maps a batch to one logit per class. It is trained in place, and is not converted.
        optimizer: A name from `adactflow plugins`, such as "adamw", "olf" or "lm". A full-batch
            optimizer takes one step per epoch, on the rows of the first epoch's batches.
        optimizer_args: The optimizer's arguments, such as `{"lr": 0.01}`.
        curve_lr: The learning rate of the learnable activations. By default the optimizer's.
        schedule: The learning-rate schedule: "constant", "cosine" or "one_cycle".
        penalties: The weights of the activations' penalties by name, such as "smoothness".
        description: The `description` of an `adactflow.data` module, to standardize the inputs.
        head_lr: The learning rate of the last layer. By default the optimizer's.
        class_weight: "balanced", a weight for each class, or with a `description` weights by label.
            With `multilabel`, they weight each label's positive rows.
        label_smoothing: The fraction of each target that is spread evenly over the classes.
        multilabel: The targets have a 0 or 1 for each class, instead of one class index. A
            `description` of such data implies this.
        mixup_alpha: The parameter of Mixup's beta distribution, for batches of training images.
            With 0, Mixup is off.
        cutmix_alpha: The same for CutMix. With both, each batch gets one of them at random.

    Example:
        >>> rows = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
        >>> module = adactflow.Classifier(model, optimizer="olf")
        >>> trainer = lightning.Trainer(max_epochs=2)
        >>> trainer.fit(module, torch.utils.data.DataLoader(rows, 32))
    """

    task_type = "classification"
    loss_setting_names = ("class_weight", "label_smoothing", "multilabel", *MIXING_SETTING_NAMES)
    primary_metric = SingleLabel.primary_metric
    temperature: Tensor

    def __init__(
        self,
        network: nn.Module,
        optimizer: str | PluginFactory = "adam",
        optimizer_args: Mapping[str, Any] | None = None,
        curve_lr: float | None = None,
        schedule: str = "constant",
        penalties: Mapping[str, float] | None = None,
        description: Description | dict[str, Any] | None = None,
        head_lr: float | None = None,
        *,
        class_weight: ClassWeight | None = None,
        label_smoothing: float = 0.0,
        multilabel: bool = False,
        mixup_alpha: float = 0.0,
        cutmix_alpha: float = 0.0,
    ) -> None:
        class_weight = convert_class_weight(class_weight)
        super().__init__(
            network,
            optimizer,
            optimizer_args,
            curve_lr,
            schedule,
            penalties,
            description,
            head_lr,
            class_weight=class_weight,
            label_smoothing=label_smoothing,
            multilabel=multilabel,
            mixup_alpha=mixup_alpha,
            cutmix_alpha=cutmix_alpha,
        )

    @staticmethod
    def select_task_class(description: Description) -> type[SupervisedModule]:
        return Classifier

    def _register_task_state(self) -> None:
        self.register_buffer("temperature", torch.ones(()))
        self.primary_metric = self.label_format.primary_metric

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("label_format", None)  # It is derived, so a pickle need not name its class.
        return state

    # The loss

    @functools.cached_property
    def label_format(self) -> LabelFormat:
        config, description = self.loss_config, self.description
        if config.multilabel and description is not None and not description.multilabel:
            raise UsageError(f"multilabel is true, but the description is for {description}.")
        is_multilabel = config.multilabel if description is None else description.multilabel
        label_format = (MultiLabel if is_multilabel else SingleLabel)(config.label_smoothing)
        if isinstance(config.class_weight, list | dict):
            classes = None if description is None else description.classes
            weights = parse_class_weights(config.class_weight, classes)
            label_format.class_weights = torch.tensor(weights, dtype=torch.float64)
        elif config.class_weight == "balanced" and self._class_fractions is not None:
            fractions = self._class_fractions
            label_format.class_weights = label_format.compute_balanced_weights(fractions)
        return label_format

    @functools.cached_property
    def _class_fractions(self) -> Tensor | None:
        if self.description is None or not self.description.class_shares:
            return None
        return torch.tensor(self.description.class_shares, dtype=torch.float64)

    @property
    def _needs_class_counts(self) -> bool:
        return self.loss_config.class_weight == "balanced" and self._class_fractions is None

    def setup(self, stage: str) -> None:
        if stage == "fit":
            alphas = {f"model.{n}": getattr(self.loss_config, n) for n in MIXING_SETTING_NAMES}
            self.optimizer_config.check_trainer(self.trainer, **alphas)
        super().setup(stage)

    def on_train_start(self) -> None:
        if self._needs_class_counts:
            self._class_fractions = self._measure_class_fractions()
            weights = self.label_format.compute_balanced_weights(self._class_fractions)
            self.label_format.class_weights = weights
            self.hparams["class_weight"] = weights.tolist()  # for `load_from_checkpoint`
            self.strategy.update_loss()
        super().on_train_start()

    def _measure_class_fractions(self) -> Tensor:
        """Read one epoch of the training loaders of all ranks."""
        batch_count = self.trainer.num_training_batches
        if math.isinf(batch_count):
            raise UsageError(
                "class_weight 'balanced' needs a description or a training loader with a length; "
                "pass a list of weights instead."
            )
        all_batches = iterate_training_batches(self)
        with preserve_model_state(self), contextlib.closing(all_batches):
            first_batch = next(all_batches)
            class_count = self.eval()(first_batch[0]).shape[-1]
            batches = [first_batch], itertools.islice(all_batches, int(batch_count) - 1)
            targets = (self.prepare_targets(batch[1]) for batch in itertools.chain(*batches))
            return torch.tensor(measure_class_fractions(targets, class_count), dtype=torch.float64)

    @property
    def second_order_loss(self) -> str | RowLoss:
        config = self.loss_config
        is_plain = config.class_weight is None and not config.label_smoothing
        if is_plain and isinstance(self.label_format, SingleLabel):
            return "classification"  # Each optimizer chooses its loss for this.
        return self.label_format.create_row_loss(self._class_fractions)

    def prepare_targets(self, targets: Tensor) -> Tensor:
        # The check synchronizes with a GPU, so training runs it only until the first update.
        if targets.is_cpu or not (self.training and self.global_step):
            self.label_format.check_targets(targets)
        return self.label_format.prepare_targets(targets)

    def prepare_second_order_targets(self, targets: Tensor) -> Tensor:
        targets = self.prepare_targets(targets)
        if targets.ndim == 1 or isinstance(self.label_format, MultiLabel):
            return targets
        if (targets != targets.round()).any():
            raise UsageError(
                f"{self.optimizer_config.optimizer} needs class indices or one-hot targets, but "
                "got probabilities; use adam."
            )
        return targets.argmax(1)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        self.label_format.check_logits(outputs)
        targets = self.prepare_targets(targets)
        logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        losses = self.label_format.compute_row_losses(logits, targets)
        return _compute_mean_loss(losses, self.label_format.compute_row_weights(targets))

    def compute_training_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        alphas = self.loss_config.mixup_alpha, self.loss_config.cutmix_alpha
        if not any(alphas):
            return super().compute_training_loss(inputs, targets)
        images, own_fraction = mix_images(inputs, *alphas)
        outputs = self(images)
        # Mixing the losses equals mixing the targets, but keeps the class weights' normalization.
        own_loss, other_loss = (self.compute_loss(outputs, targets.roll(n, 0)) for n in (0, 1))
        return own_fraction * own_loss + (1 - own_fraction) * other_loss

    def compute_loss_weight(self, targets: Tensor) -> Tensor | int:
        weights = self.label_format.compute_row_weights(self.label_format.prepare_targets(targets))
        return len(targets) if weights is None else weights.sum()

    # Prediction and evaluation

    def apply_temperature(self, outputs: Tensor) -> Tensor:
        return outputs / self.temperature

    def set_temperature(self, value: float) -> None:
        self.temperature.fill_(value)

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        return self.label_format.compute_probabilities(outputs)

    def compute_constant_outputs(self, outputs: Tensor) -> Tensor | None:
        if (fractions := self._class_fractions) is None:
            return None
        return self.label_format.compute_constant_logits(fractions).to(outputs).expand_as(outputs)

    def _compute_row_scores(self, outputs: Tensor, targets: Tensor) -> PerRowScores:
        if self._needs_class_counts and not self.trainer.sanity_checking:
            raise UsageError("class_weight 'balanced' is known only after training; pass a list.")
        label_format = self.label_format
        label_format.check_logits(outputs)
        targets = self.prepare_targets(targets)
        scores = label_format.compare_labels(outputs, targets)
        scores["loss"] = label_format.compute_row_losses(outputs, targets).double()
        if (weights := label_format.compute_row_weights(targets)) is not None:
            scores["weight"] = weights
        is_ranked = outputs.shape[1] <= MAX_RANKED_CLASS_COUNT
        if is_ranked or isinstance(label_format, MultiLabel) or self._should_fit_temperature:
            scores["logits"] = outputs
        return scores

    def _compute_metrics(self, scores: PerRowScores) -> dict[str, float]:
        loss = _compute_mean_loss(scores["loss"], scores.get("weight"))
        return {"loss": loss.item(), **self.label_format.compute_metrics(scores)}

    def _compute_selection_score(self, result: EvaluationResult) -> float:
        # The loss often rises while the error still falls, so it only breaks ties.
        error = self.label_format.compute_error(result.row_scores, result.metrics)
        return error + LOSS_TIE_BREAK_WEIGHT * result.metrics["loss"]

    @property
    def _should_fit_temperature(self) -> bool:
        # Full-batch training gives overconfident logits, or least-squares scores that are none.
        is_validating = self._is_fitting and not self.trainer.sanity_checking
        return is_validating and self.full_batch and not self.optimizer_config.holds_out_rows

    def _calibrate_scores(self, scores: PerRowScores) -> PerRowScores:
        if not self._should_fit_temperature:
            return scores
        logits, targets = scores["logits"] * self.temperature.item(), scores["target"]
        shard = distributed.get_shard_slice(len(targets))
        local_rows = (t[shard].to(self.device) for t in (logits, targets, torch.ones(len(targets))))
        self.set_temperature(self.label_format.create_row_loss(None).fit_temperature(*local_rows))
        return self._compute_row_scores(logits / self.temperature.item(), targets)


def _compute_mean_loss(losses: Tensor, weights: Tensor | None) -> Tensor:
    """Divide by the rows' total weight as PyTorch does, but give no NaN if that is 0."""
    if weights is None:
        return losses.mean()
    total_weight = weights.sum().to(losses.dtype)
    return losses.sum() / torch.where(total_weight > 0, total_weight, 1)
