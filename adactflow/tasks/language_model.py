"""The LightningModule for causal language modeling."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow import distributed
from adactflow.backbones import causal_models
from adactflow.data.metadata import Description
from adactflow.data.text.module import IGNORED_TARGET, Text
from adactflow.errors import UsageError
from adactflow.plugins.protocols import PluginFactory
from adactflow.tasks.base import SupervisedModule
from adactflow.tasks.model import PerRowScores
from adactflow.tasks.token_batches import check_shifted, unpack_token_batch
from adactflow.tasks.training_data import get_data_module

# Evaluation adds each sequence's loss to one of this many bins, so its memory is constant. The bins
# take the place of rows in the confidence intervals of `compare`. It is prime, for the hash.
BIN_COUNT = 4093


class LanguageModel(SupervisedModule):
    """A LightningModule that trains a causal language model to predict each next token.

    It logs `train_loss` as the mean of every `log_every_n_steps` steps, and with the prefixes
    `val_` and `test_` the `loss` in nats per token and the `perplexity`. With `adactflow.data.Text`
    it also logs `bits_per_byte`. `Trainer.predict` returns each sequence's log-likelihood.

    A batch is a tensor of tokens; a mapping of `input_ids`, and optionally `labels` and
    `attention_mask`, as transformers takes it; or a pair of inputs and the tokens that follow them.
    A label or target of -100 is ignored.

    Args:
        network: A causal model of transformers, or any module that maps (rows, positions) tokens
            to (rows, positions, vocabulary) logits. It is trained in place, and is not converted.
        optimizer: A first-order optimizer from `adactflow plugins`, such as "adamw" or "muon".
        optimizer_args: The optimizer's arguments, such as `{"lr": 0.01}`.
        curve_lr: The learning rate of the learnable activations. By default the optimizer's.
        schedule: The learning-rate schedule: "constant", "cosine", "one_cycle" or "wsd".
        penalties: The weights of the activations' penalties by name, such as "smoothness".
        description: The `description` of a `Text` data module, for the constant baseline.
        head_lr: The learning rate of the output layer. By default the optimizer's.

    Example:
        >>> network = torch.nn.Sequential(torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256))
        >>> tokens = torch.randint(256, (64, 33))
        >>> module = adactflow.LanguageModel(network, optimizer="adamw")
        >>> lightning.Trainer(max_epochs=1).fit(module, torch.utils.data.DataLoader(tokens, 16))
    """

    task_type = "language modeling"
    primary_metric = "bits_per_byte"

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
    ) -> None:
        super().__init__(
            network, optimizer, optimizer_args, curve_lr, schedule, penalties, description, head_lr
        )

    @staticmethod
    def select_task_class(description: Description) -> type[SupervisedModule]:
        return LanguageModel

    def _register_task_state(self) -> None:
        self._sums: dict[str, Tensor] = {}  # over this rank's batches of the current loader
        # By token, for a baseline that predicts their frequencies in the training text.
        fractions = self.description.class_shares if self.description else []
        self._constant_losses = -torch.tensor(fractions, dtype=torch.float64).log()

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits of the token after each position of `inputs`."""
        return causal_models.compute_logits(self.network, inputs)

    def _unpack_batch(self, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, targets = unpack_token_batch(batch)
        if self.global_step == 0:  # Each check waits for the device.
            check_shifted(inputs, targets)
        return inputs, targets

    def _create_dummy_inputs(self, description: Description) -> Tensor:
        return torch.zeros(1, *description.input_shape, dtype=torch.int64, device=self.device)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._check_network()

    def _check_network(self) -> None:
        vocabulary_size, has_byte_tokens = 0, False
        if isinstance(data := get_data_module(self.trainer), Text):
            vocabulary_size = data.description.outputs
            has_byte_tokens = data.description.tokenizer is None
        with self.trainer.precision_plugin.forward_context():
            causal_models.check_causal_model(self.network, vocabulary_size, has_byte_tokens)

    # The loss

    @property
    def second_order_loss(self) -> str:
        raise UsageError(
            f"model.optimizer is {self.optimizer_config.optimizer}, which cannot train a language "
            "model; use muon or adamw."
        )

    def prepare_targets(self, targets: Tensor) -> Tensor:
        return targets

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        token_count = self.compute_loss_weight(targets).clamp_min(1)
        return _compute_token_losses(outputs, targets).sum() / token_count

    def compute_loss_weight(self, targets: Tensor) -> Tensor:
        return (targets != IGNORED_TARGET).sum()

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def compute_constant_outputs(self, outputs: Tensor) -> Tensor:
        return torch.zeros_like(outputs)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # A run may be a single epoch, whose mean alone would give no curve.
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        has_stepped = (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0
        if interval and has_stepped and self.global_step % interval == 0:
            self.log_synchronized(self.strategy.collect_metrics(), "train_loss")

    # Evaluation

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        inputs, targets = self._unpack_batch(batch)
        return -_compute_token_losses(self(inputs), targets).sum(1)

    def _start_evaluation(self) -> None:
        super()._start_evaluation()
        self._sums = {}
        if not self._is_fitting:
            self._check_network()

    def _compute_row_scores(self, outputs: Tensor, targets: Tensor) -> PerRowScores:
        is_scored = targets != IGNORED_TARGET
        losses = _compute_token_losses(outputs, targets).double()
        scores = {"loss": losses.sum(1), "token_count": is_scored.sum(1)}
        if len(self._constant_losses):
            constant_losses = self._constant_losses.to(targets.device)[targets * is_scored]
            scores["constant_loss"] = (constant_losses * is_scored).sum(1)
        return scores

    def _record_scores(self, outputs: Tensor, targets: Tensor) -> None:
        # A hash of the tokens gives the same bins for any batch size and number of ranks.
        positions = torch.arange(1, targets.shape[1] + 1, device=targets.device)
        bins = (targets * positions.square()).sum(1) % BIN_COUNT
        for name, values in self._compute_row_scores(outputs, targets).items():
            self._sums.setdefault(name, values.new_zeros(BIN_COUNT)).index_add_(0, bins, values)

    def _gather_scores(self, split: str) -> tuple[PerRowScores, PerRowScores]:
        local_sums, self._sums = {name: values.cpu() for name, values in self._sums.items()}, {}
        sums: dict[str, Tensor] = {}
        for rank_sums in distributed.all_gather(local_sums):  # some ranks may have none
            sums |= {name: sums.get(name, 0) + values for name, values in rank_sums.items()}
        if not (sums and sums["token_count"].any()):
            return {}, {}
        is_used = sums["token_count"] > 0
        losses, counts = sums["loss"][is_used], sums["token_count"][is_used].double()
        # The ratio of the two sums, linearized, so that it is the mean of the bins' scores.
        loss = losses.sum() / counts.sum()
        scores = {"loss": loss + (losses - loss * counts) / counts.mean(), "target": counts}
        constant_scores = {}
        if "constant_loss" in sums:
            constant_scores["loss"] = sums["constant_loss"].sum(0, keepdim=True) / counts.sum()
        if isinstance(data := get_data_module(self.trainer), Text):
            scale = data.get_tokens_per_byte(split) / math.log(2)
            for values in filter(None, (scores, constant_scores)):
                values["bits_per_byte"] = values["loss"] * scale
        return scores, constant_scores

    def _compute_metrics(self, scores: PerRowScores) -> dict[str, float]:
        loss = scores["loss"].mean()
        metrics = {"loss": loss.item(), "perplexity": loss.exp().item()}
        if "bits_per_byte" in scores:
            metrics["bits_per_byte"] = scores["bits_per_byte"].mean().item()
        return metrics


def _compute_token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy at each position, which is 0 where the target is ignored."""
    logits = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(
        logits, targets.flatten(), ignore_index=IGNORED_TARGET, reduction="none"
    )
    return losses.view(targets.shape)
