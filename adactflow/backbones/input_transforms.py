"""Fitted transforms of a table's columns. Inputs and outputs have shape (columns, rows).

Pickled models name the classes in this module, so their paths and attributes are stable.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.ops import piecewise

QUANTILE_COUNT = 65
DISTINCT_QUANTILE_WEIGHT = 0.5
MAX_WHITENED_COLUMNS = 512
MIN_VARIANCE = 1e-5
# New rows can break a correlation, which whitening amplifies. So whitened values are clamped to
# this bound, or to the largest training value if that is higher.
MIN_WHITENED_BOUND = 6.0
# Outliers are this many times as far from their column's median as all the other values.
MIN_OUTLIER_GAP = 1000.0
MAX_OUTLIER_FRACTION = 0.1  # of a column's distinct values
# A trend continues for this many times the width of the training range.
MAX_TREND_LENGTH = 2.0
TREND_PENALTY = 1e-3
TREND_ROWS_AT_FULL_NOISE = 100


class QuantileTransform(nn.Module):
    """Maps each of `columns` to its quantile among the training values, scaled to [-1, 1]."""

    columns: Tensor
    knots: Tensor
    pieces: Tensor

    def __init__(self, columns: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("knots", torch.empty(len(columns), QUANTILE_COUNT + 2))
        self.register_buffer("pieces", torch.empty(len(columns), QUANTILE_COUNT + 1, 2))
        normal_sample = torch.special.ndtri((torch.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)
        self.adapt(normal_sample[:, None].expand(-1, max(columns) + 1))

    def adapt(self, sample: Tensor) -> None:
        """Fit the transform to `sample`, which has shape (rows, columns)."""
        values = sample[:, self.columns].T.sort().values.contiguous()
        row_count = values.shape[1]
        # Tied values get the midpoint of their range of quantiles.
        low_ranks = torch.searchsorted(values, values)
        high_ranks = torch.searchsorted(values, values, right=True)
        row_quantiles = (low_ranks + high_ranks).to(values) / row_count - 1
        # Blend in the quantile among the distinct values, so that the nonzero values of a sparse
        # column are not compressed into a narrow range.
        distinct_ranks = F.pad((values.diff() > 0).cumsum(1), (1, 0)).to(values)
        distinct_quantiles = (2 * distinct_ranks + 1) / (distinct_ranks[:, -1:] + 1) - 1
        quantiles = row_quantiles.lerp(distinct_quantiles, DISTINCT_QUANTILE_WEIGHT)
        grid = torch.linspace(-1, 1, QUANTILE_COUNT).to(values).repeat(len(values), 1)
        indices = torch.searchsorted(quantiles, grid).clamp_max(row_count - 1)
        knots, knot_values = values.gather(1, indices), quantiles.gather(1, indices)
        slopes = torch.where(knots.diff() > 0, knot_values.diff() / knots.diff(), 0)
        self.knots.copy_(torch.cat([knots[:, :1], knots, knots[:, -1:]], 1))
        left_values = torch.cat([knot_values[:, :1], knot_values], 1)
        self.pieces.copy_(torch.stack([left_values, F.pad(slopes, (1, 1))], 2))

    def forward(self, x: Tensor) -> Tensor:
        return piecewise(x.index_select(0, self.columns), self.knots, self.pieces, 0)


class WhiteningTransform(nn.Module):
    """Applies ZCA whitening to `numeric_columns`, and rescales the two-valued columns.

    The inputs are clamped to their training range. Only the quantiles distinguish outliers.
    """

    graded: Tensor  # The indices of the whitened columns.
    low: Tensor
    high: Tensor
    center: Tensor
    scale: Tensor
    matrix: Tensor
    output_bound: Tensor

    def __init__(self, column_count: int, numeric_columns: Sequence[int]) -> None:
        super().__init__()
        indices = numeric_columns if len(numeric_columns) <= MAX_WHITENED_COLUMNS else []
        self.register_buffer("graded", torch.tensor(indices, dtype=torch.int64))
        self.register_buffer("scale", torch.ones(column_count, 1))
        self.register_buffer("matrix", torch.eye(len(indices)))
        for name, value in self.create_range_buffers(self.scale).items():
            self.register_buffer(name, value)

    @staticmethod
    def create_range_buffers(scale: Tensor) -> dict[str, Tensor]:
        """Return the buffers for inputs of unknown range, in the shape of `scale`."""
        values = {
            "low": -torch.inf,
            "high": torch.inf,
            "center": 0,
            "output_bound": MIN_WHITENED_BOUND,
        }
        return {name: torch.full_like(scale, value) for name, value in values.items()}

    def adapt(self, sample: Tensor) -> None:
        """Fit the transform to `sample`, which has shape (rows, columns)."""
        low, high = _find_inlier_range(sample)
        columns = sample.T.clamp(low, high).double()
        std, mean = torch.std_mean(columns, 1, correction=0, keepdim=True)
        # Standardization makes a rare indicator very large, so scale it to a range of 2.
        is_two_valued = ((columns == low) | (columns == high)).all(1, keepdim=True)
        scale = torch.where(is_two_valued, 2 / (high - low), 1 / std)
        scale = torch.where(high > low, scale, 1)
        values = ((columns - mean) * scale)[self.graded]
        variances, axes = torch.linalg.eigh(values @ values.T / len(sample))
        # With few rows the smallest variances are underestimated, which would amplify new rows.
        epsilon = max(MIN_VARIANCE, (len(values) / len(sample)) ** 2)
        self.matrix.copy_(axes * (variances.clamp_min(0) + epsilon).rsqrt() @ axes.T)
        self.center.copy_(mean)
        self.scale.copy_(scale)
        self.low.copy_(low)
        self.high.copy_(high)
        self.output_bound.fill_(MIN_WHITENED_BOUND)
        self._extend_output_bound(sample)

    def extend_range(self, sample: Tensor) -> None:
        """Widen the bounds, so that they clamp only the outliers of `sample`."""
        low, high = _find_inlier_range(sample)
        self.low.clamp_(max=low)
        self.high.clamp_(min=high)
        self._extend_output_bound(sample)

    def forward(self, x: Tensor) -> Tensor:
        return self._whiten_columns(x).clamp(-self.output_bound, self.output_bound)

    def _extend_output_bound(self, sample: Tensor) -> None:
        self.output_bound.clamp_(min=self._whiten_columns(sample.T).abs().amax(1, keepdim=True))

    def _whiten_columns(self, x: Tensor) -> Tensor:
        x = (x.clamp(self.low, self.high) - self.center) * self.scale
        if len(self.graded):
            whitened = (self.matrix @ x.index_select(0, self.graded)).to(x.dtype)
            x = x.index_copy(0, self.graded, whitened)
        return x


def _find_inlier_range(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's minimum and maximum without its outliers, as (columns, 1)."""
    columns = sample.T.contiguous()
    distances = (columns - columns.median(1, keepdim=True).values).abs()
    sorted_distances = distances.sort().values
    distinct_counts = F.pad((sorted_distances.diff() > 0).cumsum(1), (1, 0))
    max_outlier_count = (MAX_OUTLIER_FRACTION * distinct_counts[:, -1:]).ceil()
    is_near_end = distinct_counts[:, -1:] - distinct_counts <= max_outlier_count
    is_before_gap = F.pad(sorted_distances[:, 1:], (0, 1)) > MIN_OUTLIER_GAP * sorted_distances
    is_limit = is_near_end & is_before_gap & (sorted_distances > 0)
    is_inlier = distances <= sorted_distances.where(is_limit, torch.inf).amin(1, keepdim=True)
    low = columns.where(is_inlier, torch.inf).amin(1, keepdim=True)
    return low, columns.where(is_inlier, -torch.inf).amax(1, keepdim=True)


class TrendExtrapolation(nn.Module):
    """Continues a model's steady trends in `columns` beyond their training range.

    Its output, of shape (outputs, rows), is 0 within that range.
    """

    columns: Tensor
    low: Tensor
    high: Tensor
    slopes: Tensor  # (outputs, 2 * columns): below and above the range, per width of the range

    def __init__(self, columns: Sequence[int], output_count: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("low", torch.zeros(len(columns), 1))
        self.register_buffer("high", torch.zeros(len(columns), 1))
        self.register_buffer("slopes", torch.zeros(output_count, 2 * len(columns)))

    def adapt(self, sample: Tensor) -> None:
        """Set the training range to that of `sample`, which has shape (rows, columns)."""
        values = sample[:, self.columns].T
        self.low.copy_(values.amin(1, keepdim=True))
        self.high.copy_(values.amax(1, keepdim=True))

    def fit_slopes(self, sample: Tensor, outputs: Tensor, noise_fraction: float) -> None:
        """Regress a model's `outputs` for `sample` on each third of each column's range.

        An end of the range continues with the smaller of its own slope and the middle third's. If
        their signs differ, the trend is not steady, and the slope is 0. It also shrinks if the
        end has too few rows for `noise_fraction`, the unexplained part of the targets' variance.
        """
        other_columns = sample.T.index_fill(0, self.columns, 0)
        other_columns = other_columns[other_columns.any(1)]
        feature_count = 3 * len(self.columns)
        if 2 * (feature_count + len(other_columns)) > len(sample):
            self.slopes.zero_()  # They would be underdetermined.
            return
        positions = self._compute_positions(sample.T)
        thirds = [positions.clamp(index / 3, (index + 1) / 3) for index in range(3)]
        features = torch.cat([*thirds, other_columns]).double()
        features -= features.mean(1, keepdim=True)
        gram = features @ features.T
        gram.diagonal().add_(TREND_PENALTY)
        slopes = torch.linalg.solve(gram, features @ outputs.double())
        lower, middle, upper = slopes[:feature_count].chunk(3)
        ends = [end.clamp(middle.clamp_max(0), middle.clamp_min(0)) for end in (lower, upper)]
        row_counts = torch.cat([positions < 1 / 3, positions > 2 / 3]).sum(1)
        support = (row_counts / max(TREND_ROWS_AT_FULL_NOISE * noise_fraction, 1)).clamp_max(1)
        support *= (self.high > self.low).flatten().repeat(2)  # A model of 0.8 has no range.
        self.slopes.copy_(torch.cat(ends).T * support)

    def forward(self, x: Tensor) -> Tensor:
        positions = self._compute_positions(x)
        below = positions.clamp(-MAX_TREND_LENGTH, 0.0)
        return self.slopes @ torch.cat([below, (positions - 1).clamp(0.0, MAX_TREND_LENGTH)])

    def _compute_positions(self, x: Tensor) -> Tensor:
        """Map the training range to [0, 1]."""
        width = torch.where(self.high > self.low, self.high - self.low, 1)
        return (x.index_select(0, self.columns) - self.low) / width
