"""Read the curves of a checkpoint, a file of curves, a model or a `Run`, as plain values."""

import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from adactflow.conversion.curves_file import parse_conversion, read_curves_file, translate_errors
from adactflow.conversion.replacement import Replacement, is_converted
from adactflow.conversion.report import NOT_SELECTED_REASON
from adactflow.conversion.serialization import collect_curves
from adactflow.errors import UsageError
from adactflow.modules import preserve_rng_state
from adactflow.reuse.curves import Curve
from adactflow.reuse.matching import Site

REUSE_ACTIVATION = "reuse"
SOURCE_HINT = "give a file such as RUN/checkpoints/best.ckpt or curves.safetensors"

# Every hidden activation of a model, with its curve if it has one.
Source = dict[Site, Curve | None]
Conversion = Mapping[str, Any]  # from `describe_conversion`


def read_source(source: object) -> Source:
    """Return the curves of `source`, which may also be a result of `encode_source`."""
    if isinstance(source, list):
        return decode_source(source)
    with preserve_rng_state(nn.Module()):  # networks and activations are built here
        if isinstance(source, str | os.PathLike):
            name = f"source {os.fspath(source)}"
            conversion, tensors = _read_file(Path(source).expanduser())
        else:
            name = f"source, a {type(source).__name__},"
            model = source if isinstance(source, nn.Module) else getattr(source, "module", None)
            if not isinstance(model, nn.Module):
                raise UsageError(f"source must be a path, a model or a Run, got {source!r:.80}.")
            conversion, tensors = _read_model(model)
        curves = dict(_extract_curves(conversion, tensors, name)) if conversion else {}
    if not any(curves.values()):
        raise UsageError(f"The {name} has no converted, learnable activations to reuse.")
    return curves


def encode_source(source: Source) -> list[dict[str, Any]]:
    return [vars(site) | {"curve": curve and dict(vars(curve))} for site, curve in source.items()]


def decode_source(stored: object) -> Source:
    entries: Any = stored
    try:
        source: Source = {}
        for entry in map(dict, entries):
            curve = entry.pop("curve")
            source[Site(**entry)] = Curve(**curve) if curve else None
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"source cannot be {stored!r:.80}; {SOURCE_HINT}.") from error
    if not any(source.values()):
        raise UsageError(f"source lists no curves; {SOURCE_HINT}.")
    return source


def _read_model(model: nn.Module) -> tuple[Conversion, Mapping[str, Tensor]]:
    if not is_converted(model):
        return {}, {}
    curves = collect_curves(model, model.state_dict())
    return curves.conversion, curves.tensors


def _read_file(path: Path) -> tuple[Conversion, Mapping[str, Tensor]]:
    if not path.is_file():
        raise UsageError(f"source {path} is not a file; {SOURCE_HINT}.")
    if zipfile.is_zipfile(path) or path.suffix == ".ckpt":
        return _read_checkpoint(path)
    curves = read_curves_file(path)
    return curves.conversion, curves.tensors


def _read_checkpoint(path: Path) -> tuple[Conversion, Mapping[str, Tensor]]:
    # These import Lightning, which the other sources do not need.
    from adactflow import checkpoints
    from adactflow.callbacks import state
    from adactflow.checkpoints.format import load_plain_values
    from adactflow.checkpoints.model_config import is_placeholder
    from adactflow.tasks.factory import restore_task

    hint = "load it, and pass the model or its file from save_curves as the source"
    try:
        with state.allow_plain_types():
            content = load_plain_values(path)
    except UsageError as error:
        if isinstance(error.__cause__, pickle.UnpicklingError):
            raise UsageError(f"source {path} holds Python objects; {hint}.") from error
        raise
    if not (isinstance(content, dict) and "state_dict" in content):
        raise UsageError(f"source {path} is not a run's checkpoint; {hint}.")
    if (codes := content["state_dict"].get(state.CONVERSION_KEY)) is not None:
        return state.decode_conversion(codes), content["state_dict"]
    if checkpoints.METADATA_KEY not in content:
        raise UsageError(f"source {path} records no conversion; {hint}.")
    checkpoint = checkpoints.Checkpoint.from_dict(content, path)
    if is_placeholder(checkpoint.metadata.model.backbone_name):
        raise UsageError(f"source {path} is for a network whose code is not stored; {hint}.")
    return _read_model(restore_task(checkpoint).network)


def _extract_curves(
    conversion: Conversion, tensors: Mapping[str, Tensor], source_name: str
) -> Iterator[tuple[Site, Curve | None]]:
    with translate_errors(source_name):
        replacements, skipped = parse_conversion(conversion, source_name)
    fixed_paths = [path for path, reason in skipped if reason == NOT_SELECTED_REASON]
    curve_paths = set()
    for path, replacement in dict(replacements).items():  # the latest conversion of each path
        for index, spec in enumerate(replacement.specs):
            site = Site.from_replacement(path, replacement, index)
            if spec is None:
                continue
            curve = _describe_curve(replacement, index).read_state(tensors, site.path, spec)
            if curve.state:
                curve_paths.add(site.path)
                yield site, curve
            else:  # converted to another fixed activation
                fixed_paths.append(site.path)
    yield from ((Site(path), None) for path in fixed_paths if path not in curve_paths)


def _describe_curve(replacement: Replacement, index: int) -> Curve:
    spec = replacement.specs[index]
    assert spec is not None
    if replacement.activation_name == REUSE_ACTIVATION:  # the source has reused a curve itself
        return get_first_curve(decode_source((spec.arguments or {}).get("source")))
    return Curve.create(replacement.activation_name, replacement.arguments, spec)


def get_first_curve(source: Source) -> Curve:
    return next(filter(None, source.values()))
