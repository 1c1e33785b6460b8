"""The JSON that `export` writes: a program's inputs and outputs, or a model's curves."""

from typing import Any

import numpy as np
import torch
from torch import nn

from adactflow.activations.fixed_functions import find_function_name
from adactflow.activations.piecewise import Piecewise
from adactflow.data.metadata import Description
from adactflow.data.tabular.encoder import TableEncoder
from adactflow.deploy.predictor import get_output_names
from adactflow.errors import UsageError

CURVE_POINT_COUNT = 65
RAW_COLUMN_FORMATS = {
    "number": "float64; NaN for a missing value",
    "category": "string; empty for a missing value",
    "duration": "float64 seconds; NaN for a missing value",
    "date": "string, as 2024-12-31 or 2024-12-31T23:59:59; empty for a missing value",
}


def describe_inputs(description: Description, raw_columns: bool) -> dict[str, Any]:
    """Return the metadata with which a caller prepares the program's inputs."""
    if raw_columns:
        schemas = TableEncoder.from_stored(description.columns).input_schemas
        formats = {name: RAW_COLUMN_FORMATS[schema.column_type] for name, schema in schemas.items()}
        return {"shape": ["batch"], "columns": formats}
    metadata: dict[str, Any] = {
        "shape": ["batch", *description.input_shape],
        "dtype": np.dtype(description.input_dtype).name,
    }
    if description.columns:
        metadata |= {"features": description.input_names, "columns": description.columns}
    if description.takes_image_files:
        colors = "RGB" if description.input_shape[0] == 3 else "grey"
        scaled = f"times its type's factor in {description.value_scales}"
        resized = "scaled to fit, centred and padded with its mean colour"
        if description.crop_pct is not None:
            height, width = (int(n / description.crop_pct) for n in description.input_shape[1:])
            resized = f"scaled to cover {height}x{width} pixels and cropped to its centre"
        metadata["images"] = (
            f"upright {colors} {'from 0 to 255' if description.pixels else scaled}, "
            f"{resized if description.keeps_proportions else 'stretched'} "
            f"({description.interpolation}), channels first"
        )
    return metadata


def describe_outputs(description: Description, dtype: torch.dtype) -> dict[str, Any]:
    if description.keypoints:
        meaning = "shares of the input's width and height"
    else:
        meaning = "values" if description.classes is None else "probabilities"
    return {
        "kind": meaning,
        "names": get_output_names(description),
        "classes": description.classes,
        "multilabel": description.multilabel,
        "targets": description.target_names,
        "dtype": str(dtype).removeprefix("torch."),
    }


@torch.no_grad()
def describe_curves(network: nn.Module) -> dict[str, Any]:
    """Return each piecewise activation's knots, coefficients and samples, with its base added."""
    layers = {}
    for name, module in network.named_modules():
        if isinstance(module, Piecewise):
            knots, coefficients = module.compute_polynomials()
            low, high = min(knots.min().item(), -1), max(knots.max().item(), 1)
            x = torch.linspace(low, high, CURVE_POINT_COUNT)
            base_name = None
            if module.base is not None:
                base_name = module.fused_base or find_function_name(module.base) or "custom"
            layers[name] = {
                "family": type(module).__name__,
                "base": base_name,
                "knots": knots.tolist(),
                "coefficients": coefficients.tolist(),
                "x": x.tolist(),
                "y": module.curves(x.to(knots)).tolist(),
            }
    if not layers:
        raise UsageError("The model has no piecewise activations to write; export .onnx or .pt2.")
    return layers
