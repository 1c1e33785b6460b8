"""The format of a file of curves, and the errors in reading one."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from adactflow.conversion.replacement import (
    Replacement,
)
from adactflow.errors import UsageError

# The entry of the safetensors header that holds the manifest, as JSON.
MANIFEST_KEY = "adactflow"
FORMAT_VERSION = 2


class ArchitectureMismatchError(Exception):
    """The model differs from the saved one. The message says how."""


class InvalidFileError(Exception):
    """The file has content that `save_curves` does not write."""


class CurvesFile(NamedTuple):
    """The content of a file of curves."""

    model_class_name: str
    weight_shapes: dict[str, list[int]]
    conversion: dict[str, Any]  # as `describe_conversion` returns it
    tensors: dict[str, Tensor]
    pretrained: dict[str, Any]  # describes the weights, if `save_pretrained` wrote the file
    path: str | Path = ""  # for error messages


def encode_curves_file(curves: CurvesFile) -> bytes:
    tensors = {}
    row_counts = {}
    for name, tensor in curves.tensors.items():
        # Knots and initial values are usually equal for all channels, so one row is stored.
        if tensor.ndim > 1 and len(tensor) > 1 and (tensor == tensor[:1]).all():
            row_counts[name] = len(tensor)
            tensor = tensor[:1]
        tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    manifest = curves.conversion | {
        "model": curves.model_class_name,
        "weights": curves.weight_shapes,
        "rows": row_counts,
        "pretrained": curves.pretrained,
    }
    text = json.dumps(manifest, separators=(",", ":"))
    return safetensors.torch.save(tensors, {MANIFEST_KEY: text})


def read_curves_file(path: str | Path) -> CurvesFile:
    with translate_errors(path):
        try:
            with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
                metadata = file.metadata()
                tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        except OSError as error:
            message = f"Cannot read {path} ({error}); pass a file from save_curves."
            raise UsageError(message) from error
        except safetensors.SafetensorError as error:
            raise InvalidFileError from error
        with _reject_other_structure():
            stored = json.loads(metadata[MANIFEST_KEY])
            parse_conversion(stored, path)
            for name, row_count in dict(stored.pop("rows")).items():
                tensors[name] = tensors[name].expand(row_count, *tensors[name].shape[1:])
            class_name, weight_shapes = stored.pop("model"), dict(stored.pop("weights"))
            pretrained = dict(stored.pop("pretrained", {}))
    return CurvesFile(class_name, weight_shapes, stored, tensors, pretrained, path)


def parse_conversion(
    conversion: Mapping[str, Any], source: str | Path
) -> tuple[list[tuple[str, Replacement]], list[tuple[str, str]]]:
    """Return the replacements and the skipped activations, each with its module path."""
    with _reject_other_structure():
        if conversion["format"] > FORMAT_VERSION:
            raise UsageError(f"{source} is from a later release; upgrade adactflow.")
        replacements = [(d["path"], Replacement.from_dict(d)) for d in conversion["replacements"]]
        skipped = [(str(path), str(reason)) for path, reason in conversion["left"]]
        if not all(_is_valid_replacement(*item) for item in replacements):
            raise InvalidFileError
    return replacements, skipped


def _is_valid_replacement(path: str, replacement: Replacement) -> bool:
    """Return whether the values that were read from a file have the right types and ranges."""
    strings = [path, replacement.activation_name]
    integers = []
    mappings = [replacement.arguments]
    for spec in filter(None, replacement.specs):
        strings.append(spec.weight_path or "")
        integers += [spec.channels, spec.channel_dim]
        mappings.append(spec.arguments or {})
    indices = []
    for edit in replacement.edits:
        strings += [edit.owner_path, edit.location, *edit.site_keys]
        indices += edit.activation_indices
    caller_path = replacement.norm_caller_path
    return (
        all(isinstance(value, str) for value in strings)
        and all(isinstance(value, int) for value in integers + indices)
        and all(0 <= index < len(replacement.specs) for index in indices)
        and len(replacement.original_descriptions) == len(replacement.specs) > 0
        and all(isinstance(value, dict) for value in mappings)
        and (caller_path is None or set(str(caller_path).split("/")) == {".."})
    )


@contextlib.contextmanager
def _reject_other_structure() -> Iterator[None]:
    """Report the errors that come from indexing JSON of an unexpected structure."""
    try:
        yield
    except UsageError:
        raise
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidFileError from error


@contextlib.contextmanager
def translate_errors(source: str | Path) -> Iterator[None]:
    try:
        yield
    except ArchitectureMismatchError as error:
        raise UsageError(
            f"{source} is for another architecture: {error}. Pass an unconverted instance of the "
            "model that was saved."
        ) from error
    except InvalidFileError as error:
        raise UsageError(f"{source} is damaged, or not from save_curves; save it again.") from error
