"""The LightningModules for regression and for keypoint estimation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from adactflow.data.images.keypoints import parse_joint_names
from adactflow.data.metadata import Description
from adactflow.errors import UsageError
from adactflow.optim.losses import MAX_LOG_MEAN, PinballLoss, PoissonDeviance, RowLoss, SquaredError
from adactflow.plugins.protocols import PluginFactory
from adactflow.tasks.base import SupervisedModule
from adactflow.tasks.model import PerRowScores, Standardize

POISSON_TARGET_ERROR = "loss 'poisson' needs targets that are at least 0, and not all 0."
METRIC_BY_LOSS = {"quantile": "pinball", "poisson": "deviance"}
PCK_THRESHOLD = 0.2  # as a fraction of the torso's diagonal
PCP_THRESHOLD = 0.5  # as a fraction of the limb's length
PAIRED_LIMBS = (("ankle", "knee"), ("knee", "hip"), ("wrist", "elbow"), ("elbow", "shoulder"))
# Each end of a limb is one joint, or the midpoint of two.
LIMBS = [
    *(([f"{side}_{a}"], [f"{side}_{b}"]) for side in "lr" for a, b in PAIRED_LIMBS),
    (["neck"], ["head_top"]),
    (["l_shoulder", "r_shoulder"], ["l_hip", "r_hip"]),
]


class Regressor(SupervisedModule):
    """A LightningModule that trains any network on numeric targets, with any of the optimizers.

    It logs `train_loss`, and with the prefixes `val_` and `test_` the `loss`, `mae`, `mse` and
    `rmse`. The last three, and the results of `Trainer.predict`, are in the targets' units.
    The quantile loss adds `pinball` and `coverage`, and the Poisson loss adds `deviance`.

    Args:
        network: Maps a batch to (rows, targets) or (rows,). It is trained in place, and is not
            converted.
        optimizer: A name from `adactflow plugins`, such as "adamw", "olf" or "lm". A full-batch
            optimizer takes one step per epoch, on the rows of the first epoch's batches.
        optimizer_args: The optimizer's arguments, such as `{"lr": 0.01}`.
        curve_lr: The learning rate of the learnable activations. By default the optimizer's.
        schedule: The learning-rate schedule: "constant", "cosine", "one_cycle" or "wsd".
        penalties: The weights of the activations' penalties by name, such as "smoothness".
        description: The `description` of an `adactflow.data` module, to standardize the inputs and
            the targets. A target that was never negative in training is never predicted to be.
        head_lr: The learning rate of the last layer. By default the optimizer's.
        loss: "squared_error", the default; "quantile"; or "poisson", for which the network
            outputs logarithms.
        quantile: The quantile to predict with that loss, between 0 and 1.

    Example:
        >>> rows = torch.utils.data.TensorDataset(x, x[:, :2].sin())
        >>> module = adactflow.Regressor(model, optimizer="lm")
        >>> trainer = lightning.Trainer(max_epochs=2)
        >>> trainer.fit(module, torch.utils.data.DataLoader(rows, 32))
    """

    task_type = "regression"
    loss_setting_names: tuple[str, ...] = ("loss", "quantile")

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
        loss: str | None = None,
        quantile: float | None = None,
    ) -> None:
        super().__init__(
            network,
            optimizer,
            optimizer_args,
            curve_lr,
            schedule,
            penalties,
            description,
            head_lr,
            loss=loss,
            quantile=quantile,
        )

    @staticmethod
    def select_task_class(description: Description) -> type[SupervisedModule]:
        return KeypointRegressor if description.keypoints else Regressor

    @property
    def primary_metric(self) -> str:  # type: ignore[override]
        return METRIC_BY_LOSS.get(str(self.loss_config.loss), "rmse")

    @property
    def second_order_loss(self) -> str | RowLoss:
        loss = self._create_row_loss()
        return "squared_error" if isinstance(loss, SquaredError) else loss

    @property
    def _has_log_outputs(self) -> bool:
        return self.loss_config.loss == "poisson"

    def _create_row_loss(self) -> RowLoss:
        if self.loss_config.quantile is not None:
            return PinballLoss(self.loss_config.quantile)
        return PoissonDeviance() if self._has_log_outputs else SquaredError()

    def _register_task_state(self) -> None:
        data = self.description
        self.scale_targets = None
        if data is not None and self._has_log_outputs:
            if not all(data.non_negative_targets or ()) or min(data.target_mean) <= 0:
                raise UsageError(POISSON_TARGET_ERROR)
            self.scale_targets = Standardize([0.0] * data.outputs, data.target_mean)
        elif data is not None:
            self.scale_targets = Standardize(data.target_mean, data.target_std)

    def prepare_targets(self, targets: Tensor) -> Tensor:
        if self._has_log_outputs and targets.is_cpu and (targets < 0).any():
            raise UsageError(POISSON_TARGET_ERROR)
        targets = _flatten_rows(targets)
        return targets if self.scale_targets is None else self.scale_targets(targets)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._compute_row_losses(*self._align_with_targets(outputs, targets)).mean()

    def compute_predictions(self, outputs: Tensor) -> Tensor:
        if self._has_log_outputs:  # The deviance is infinite for a mean that underflows to 0.
            outputs = PoissonDeviance.compute_means(outputs.clamp_min(-MAX_LOG_MEAN))
        if self.scale_targets is None:
            return outputs
        predictions = self.scale_targets.invert(_flatten_rows(outputs))
        if self.description is None or not any(self.description.non_negative_targets or ()):
            return predictions
        bounds = [
            0.0 if flag else -math.inf for flag in self.description.non_negative_targets or ()
        ]
        return predictions.maximum(predictions.new_tensor(bounds))

    def compute_constant_outputs(self, outputs: Tensor) -> Tensor | None:
        # A description has the targets' means, but not their quantiles.
        is_known = self.scale_targets is not None and self.loss_config.quantile is None
        return torch.zeros_like(outputs) if is_known else None

    def _compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's mean loss over the targets, which have the shape of `outputs`."""
        return self._create_row_loss()(outputs, targets) / targets.shape[1]

    def _compute_row_scores(self, outputs: Tensor, targets: Tensor) -> PerRowScores:
        aligned_outputs, prepared_targets = self._align_with_targets(outputs, targets)
        predictions = _flatten_rows(self.compute_predictions(outputs)).double()
        targets = _flatten_rows(targets)
        errors = predictions - targets
        scores = {
            "loss": self._compute_row_losses(aligned_outputs.double(), prepared_targets),
            "mae": errors.abs().mean(1),
            "mse": errors.square().mean(1),
            "target": targets[:, 0].clone(),
        }
        if self._has_log_outputs:
            scores["deviance"] = self._compute_row_losses(predictions.log(), targets)
        elif self.loss_config.quantile is not None:
            scores["pinball"] = self._compute_row_losses(predictions, targets)
            scores["coverage"] = (errors >= 0).double().mean(1)
        return scores

    def _compute_metrics(self, scores: PerRowScores) -> dict[str, float]:
        metrics = {name: scores[name].mean().item() for name in scores if name != "target"}
        if "mse" in metrics:
            metrics["rmse"] = math.sqrt(metrics["mse"])
        return metrics

    def _align_with_targets(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return `outputs` and the prepared `targets` in one shape, and in at least float32."""
        prepared_targets = self.prepare_targets(targets)
        if outputs.numel() != prepared_targets.numel():  # PyTorch would broadcast them.
            raise UsageError(
                f"The network's output has shape {tuple(outputs.shape)}, which does not match the "
                f"targets' shape {tuple(targets.shape)}."
            )
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        return outputs.to(dtype).reshape(prepared_targets.shape), prepared_targets.to(dtype)


class KeypointRegressor(Regressor):
    """Minimizes the joints' mean standardized distance, and reports metrics in original pixels.

    Targets are (x, y) pairs as fractions of the image, followed by its width and height.
    """

    primary_metric = "distance"
    loss_setting_names = ()

    def prepare_targets(self, targets: Tensor) -> Tensor:
        return super().prepare_targets(targets[:, :-2])

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._compute_distances(outputs, targets).mean()

    def _compute_distances(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # With squared distances, a few outlier poses would dominate the loss.
        residuals = torch.sub(*self._align_with_targets(outputs, targets))
        return residuals.unflatten(1, (-1, 2)).norm(dim=-1)

    def _compute_row_scores(self, outputs: Tensor, targets: Tensor) -> PerRowScores:
        assert self.description is not None
        predictions = self.compute_predictions(outputs)
        return {
            "loss": self._compute_distances(outputs, targets).double().mean(1),
            **compute_pose_scores(self.description.target_names, predictions, targets),
            "target": targets[:, 0].clone(),
        }


def compute_pose_scores(
    target_names: Sequence[str], predictions: Tensor, targets: Tensor
) -> PerRowScores:
    """Return each row's mean distance in pixels, its PCK, and its strict PCP if there are limbs."""
    joints = parse_joint_names(target_names)
    joint_index = {j.replace("left", "l").replace("right", "r"): i for i, j in enumerate(joints)}
    image_sizes = targets[:, None, -2:].double()
    predicted_points = predictions.unflatten(1, (-1, 2)) * image_sizes
    true_points = targets[:, :-2].unflatten(1, (-1, 2)) * image_sizes
    distances = (predicted_points - true_points).norm(dim=-1)
    if "l_shoulder" in joint_index and "r_hip" in joint_index:
        torso = true_points[:, joint_index["l_shoulder"]] - true_points[:, joint_index["r_hip"]]
        torso_size = torso.norm(dim=-1)
    else:  # A standing figure's torso is about a quarter of the image.
        torso_size = image_sizes[:, 0].amax(-1) / 4
    is_correct_joint = distances <= PCK_THRESHOLD * torso_size[:, None]
    scores = {"distance": distances.mean(1), "pck": is_correct_joint.double().mean(1)}
    limbs = [
        [[joint_index[joint] for joint in end] for end in limb]
        for limb in LIMBS
        if all(joint in joint_index for end in limb for joint in end)
    ]
    if limbs:
        is_correct_limb = [_is_limb_correct(predicted_points, true_points, limb) for limb in limbs]
        scores["pcp"] = torch.stack(is_correct_limb).double().mean(0)
    return scores


def _is_limb_correct(
    predicted_points: Tensor, true_points: Tensor, ends: list[list[int]]
) -> Tensor:
    predicted_ends = torch.stack([predicted_points[:, end].mean(1) for end in ends])
    true_ends = torch.stack([true_points[:, end].mean(1) for end in ends])
    limb_length = (true_ends[0] - true_ends[1]).norm(dim=-1)
    return ((predicted_ends - true_ends).norm(dim=-1) <= PCP_THRESHOLD * limb_length).all(0)


def _flatten_rows(values: Tensor) -> Tensor:
    return values.flatten(1) if values.ndim > 1 else values.reshape(-1, 1)
