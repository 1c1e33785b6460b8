"""The default backbone for tables: an ensemble of MLPs with learnable input activations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.backbones.base import DataDependentBackbone
from adactflow.backbones.input_transforms import (
    QuantileTransform,
    TrendExtrapolation,
    WhiteningTransform,
)
from adactflow.errors import check_count
from adactflow.migrations.backbones import (
    add_missing_committee_buffers,
    upgrade_committee_attributes,
)

MAX_CURVES_PER_COLUMN = 4
TARGET_CURVES_PER_MEMBER = 128
MAX_DEFAULT_MEMBERS = 12
# The default `members` targets this number of multiplies for a forward pass over all the rows.
TARGET_MULTIPLY_COUNT = 2.5e9
# The number of intermediate values in a prediction batch. With fewer, Python overhead dominates.
# With more, malloc may release the memory after each batch, and page faults then double the time.
VALUES_PER_BATCH = 500_000


class Committee(DataDependentBackbone):
    """An ensemble that averages several MLPs, each with two hidden ReLU layers and bypass weights.

    Each member reads the whitened columns, and a few learnable curves of each column's quantile.
    Those curves are the only activation site. The default sizes depend on the number of rows.

    Args:
        members: The number of MLPs.
        hidden: The width of each hidden layer.
    """

    sites = "activation"
    input_bound = 4.0  # The inputs of the curves are uniform on [-input_bound, input_bound].
    gain = 2 / input_bound  # Scales the output of a curve to a feature.
    signs: Tensor

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        training_rows: int = 1000,
        indicator_columns: Sequence[int] = (),
        members: int | None = None,
        hidden: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        column_count = math.prod(input_shape)
        numeric_columns = sorted(set(range(column_count)) - set(indicator_columns))
        self.whitened = WhiteningTransform(column_count, numeric_columns)
        self.ranks = QuantileTransform(numeric_columns or [0])
        self.trend = TrendExtrapolation(numeric_columns or [0], outputs)
        quantile_column_count = len(self.ranks.columns)
        curves_per_column = TARGET_CURVES_PER_MEMBER // quantile_column_count
        curves_per_column = min(max(curves_per_column, 1), MAX_CURVES_PER_COLUMN)
        feature_count = curves_per_column * quantile_column_count + column_count
        if hidden is None:
            hidden = min(max(16 * round(2 * (training_rows / 1000) ** 0.3), 32), 96)
        check_count("hidden", hidden)
        if members is None:
            multiplies_per_pair = 2 * training_rows * hidden * (feature_count + hidden)
            pair_count = max(int(TARGET_MULTIPLY_COUNT / multiplies_per_pair), 1)
            members = min(2 * pair_count, MAX_DEFAULT_MEMBERS)
        check_count("members", members)
        self.members = members
        self.hidden = hidden
        self.curve_count = members * curves_per_column * quantile_column_count
        values_per_row = members * (feature_count + hidden + outputs)
        self.batch_rows = max(VALUES_PER_BATCH // values_per_row, 64)

        # With alternating signs, the initial ReLUs alternate between rising and falling ramps.
        signs = (-1.0) ** torch.arange(members * curves_per_column)
        self.register_buffer("signs", self.input_bound * signs[:, None], persistent=False)
        self.activation: nn.Module = nn.ReLU()
        # Each weight is (members, fan_out, fan_in + 1), with the bias last. The last `outputs`
        # units of the first layer are the bypass.
        shapes = (hidden + outputs, feature_count), (hidden, hidden), (outputs, hidden)
        weights = [
            torch.empty(members, fan_out, fan_in + 1, dtype=torch.float32).normal_(
                generator=generator
            )
            / fan_in**0.5
            for fan_out, fan_in in shapes
        ]
        weights[0][:, :, -1].normal_(0, 0.5, generator=generator)
        weights[0][:, hidden:] = 0
        weights[2] *= 0.6
        self.weights = nn.ParameterList(weight.to(signs.dtype) for weight in weights)
        self.record_initial_weights()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(upgrade_committee_attributes(attributes))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        add_missing_committee_buffers(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def adapt(self, sample: Tensor) -> None:
        """Fit the input transforms to the training inputs in `sample`."""
        for transform in (self.ranks, self.whitened, self.trend):
            transform.adapt(sample.flatten(1))

    def extend_range(self, sample: Tensor) -> None:
        """Prepare a trained network for further training on the inputs in `sample`."""
        self.whitened.extend_range(sample.flatten(1))
        self.trend.adapt(sample.flatten(1))

    def fit_trend(self, sample: Tensor, noise_fraction: float) -> None:
        """Continue the present weights' trends, as the training inputs in `sample` show them."""
        outputs = [self.forward_members(rows).mean(0) for rows in sample.split(self.batch_rows)]
        self.trend.fit_slopes(sample.flatten(1), torch.cat(outputs), noise_fraction)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_members(x).mean(0) + self.trend(x.flatten(1).T).T

    def forward_members(self, x: Tensor) -> Tensor:
        """Return every member's outputs, with shape (members, rows, outputs), without `trend`."""
        columns = x.flatten(1).T
        first_layer, *later_layers = self.weights
        # The activation is fastest with channels innermost, and the matmuls with rows innermost.
        quantiles = (self.ranks(columns).T.contiguous()[:, None] * self.signs).flatten(1)
        curves = self.activation(quantiles).unflatten(1, (self.members, -1)).permute(1, 2, 0)
        curve_weight, column_weight, bias = first_layer.split([curves.shape[1], len(columns), 1], 2)
        y = torch.addmm(bias.flatten(0, 1), column_weight.flatten(0, 1), self.whitened(columns))
        y = torch.baddbmm(y.unflatten(0, first_layer.shape[:2]), self.gain * curve_weight, curves)
        y, bypass = y.split([self.hidden, later_layers[-1].shape[1]], 1)
        for layer in later_layers:
            weight, bias = layer.split([self.hidden, 1], 2)
            # This is a ReLU that `convert` skips, since `anneal` trains only the input activation.
            y = torch.baddbmm(bias, weight, F.threshold(y, 0, 0))
        return (y + bypass).mT
