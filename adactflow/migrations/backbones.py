"""Open the backbones in pickles and state dicts of releases up to 0.8."""

from typing import Any

from torch import Tensor

from adactflow.backbones.input_transforms import (
    QuantileTransform,
    TrendExtrapolation,
    WhiteningTransform,
)
from adactflow.backbones.transfer import ResizeHook, make_square_size


def add_missing_committee_buffers(state_dict: dict[str, Any], prefix: str) -> None:
    """Give a `Committee` of up to 0.8 its fixed bound on whitened values, and no trend."""
    scale = state_dict.get(f"{prefix}whitened.scale")
    if scale is None or f"{prefix}trend.slopes" in state_dict:
        return
    for name, value in WhiteningTransform.create_range_buffers(scale).items():
        state_dict[f"{prefix}whitened.{name}"] = value
    trend = _create_flat_trend(
        state_dict[f"{prefix}ranks.columns"], state_dict[f"{prefix}weights.2"]
    )
    state_dict.update(trend.state_dict(prefix=f"{prefix}trend."))


def upgrade_committee_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a pickled `Committee`, with those that its release lacked."""
    modules = attributes["_modules"]
    if "trend" not in modules:
        whitened = modules["whitened"]
        for name, value in WhiteningTransform.create_range_buffers(whitened.scale).items():
            whitened.register_buffer(name, value)
        modules["trend"] = _create_flat_trend(modules["ranks"].columns, modules["weights"][-1])
    return _add_committee_sizes(attributes)


def _create_flat_trend(columns: Tensor, last_layer: Tensor) -> TrendExtrapolation:
    return TrendExtrapolation(columns.tolist(), last_layer.shape[1]).to(last_layer)


def _add_committee_sizes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Add the sizes that a `Committee` of 0.4 or 0.5 lacks, and drop an axis from its `signs`."""
    if "hidden" in attributes:
        return attributes
    first_layer, second_layer, _ = attributes["_modules"]["weights"]
    member_count, unit_count, fan_in_with_bias = first_layer.shape
    values_per_row = member_count * (unit_count + fan_in_with_bias - 1)
    buffers = attributes["_buffers"]
    return attributes | {
        "hidden": second_layer.shape[1],
        "batch_rows": max(500_000 // values_per_row, 64),
        "_buffers": buffers | {"signs": buffers["signs"].flatten(1)},
    }


class _StretchHookOf04(ResizeHook):
    """Unpickles as a `ResizeHook`. The hook of 0.4 stored only the side length of a square."""

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__init__(make_square_size(attributes["size"]), "bilinear", stretch=True)
        self.__class__ = ResizeHook  # type: ignore[assignment]


PICKLED_NAMES: dict[str, object] = {
    "adactflow.backbones.columns.Ranks": QuantileTransform,
    "adactflow.backbones.columns.QuantileTransform": QuantileTransform,
    "adactflow.backbones.columns.Whitened": WhiteningTransform,
    "adactflow.backbones.images.Resize": ResizeHook,
    "adactflow.backbones.images._AsColourImages": _StretchHookOf04,
}
