"""Store a LightningModule's conversion in its state dict, and load such a checkpoint.

Pickled modules name the two hooks, so their import paths are stable.
"""

import argparse
import collections
import contextlib
import json
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import nn

from adactflow.conversion.replacement import is_converted
from adactflow.conversion.serialization import apply_conversion, describe_conversion
from adactflow.errors import UsageError
from adactflow.integrations.pretrained import extend_library_models

# An unconverted module rejects this key as unexpected, so the key is also the error's hint. Without
# it, a conversion that adds no parameters, as from ReLU to GELU, would be lost in silence.
CONVERSION_KEY = "converted activations: load with adactflow.load_from_checkpoint(cls, path)"


def load_from_checkpoint[Module: LightningModule](
    module: type[Module] | Module, checkpoint_path: str | os.PathLike[str], **arguments: Any
) -> Module:
    """Load your own LightningModule, with the activations that it was trained with.

    Args:
        module: The module's class, or an unconverted instance to load into.
        checkpoint_path: A file from `adactflow.fit`, or from a Trainer with `ConvertActivations`.
        **arguments: For a class, the arguments of Lightning's `load_from_checkpoint`: those of the
            constructor, and others such as `map_location`.

    Returns:
        The module.

    Example:
        >>> module = adactflow.load_from_checkpoint(Segmenter, path)  # doctest: +SKIP
    """
    module_class = module if isinstance(module, type) else type(module)
    if not issubclass(module_class, LightningModule):
        raise UsageError(f"module must be a LightningModule or its class, got {module!r}.")
    load_state_dict = module_class.load_state_dict

    def convert_and_load(self: Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        restore_conversion(self, state_dict, checkpoint_path)
        return load_state_dict(self, state_dict, *args, **kwargs)

    with allow_plain_types():
        if isinstance(module, type):
            # Lightning has no hook between constructing the module and loading its weights.
            with mock.patch.object(module, "load_state_dict", convert_and_load):
                return module.load_from_checkpoint(os.fspath(checkpoint_path), **arguments)
        if arguments:
            raise UsageError(
                f"{', '.join(arguments)} applies to a class, but module is an instance."
            )
        checkpoint = torch.load(checkpoint_path, map_location="cpu")
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    convert_and_load(module, checkpoint["state_dict"], strict=module.strict_loading)
    return module


@contextlib.contextmanager
def allow_plain_types(*further_types: Any) -> Iterator[None]:
    """Let `torch.load` read the values that schedulers and hyperparameters commonly hold."""
    numpy_constructors = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    numpy_types = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?BbhilqefdU")]
    other_types = [argparse.Namespace, collections.deque, type(pathlib.Path()), range]
    allowed: list[Any] = [*numpy_constructors, *numpy_types, *other_types, *further_types]
    already_allowed = torch.serialization.get_safe_globals()  # these must outlast the block
    with torch.serialization.safe_globals([x for x in allowed if x not in already_allowed]):
        yield


def has_stored_conversion(module: nn.Module) -> bool:
    """Return whether `module` is converted, and its state dict records how."""
    return _write_conversion in module._state_dict_hooks.values() and is_converted(module)


def check_activation(module: nn.Module, name: str, arguments: Mapping[str, Any]) -> None:
    """Raise unless an earlier fit, or a checkpoint, has converted `module` to this activation."""
    latest_by_path = {item["path"]: item for item in describe_conversion(module)["replacements"]}
    for item in latest_by_path.values():
        # The record has the arguments that differ by site only in another form.
        site_keys = {key for spec in item["curves"] if spec for key in spec.get("arguments", ())}
        common_arguments = {k: v for k, v in arguments.items() if k not in site_keys}
        expected = _format_activation(name, common_arguments)
        actual = _format_activation(item["activation"], item["arguments"])
        if actual != expected:
            raise UsageError(
                f"{type(module).__name__} is converted to {actual} already, not to {expected}; "
                "use those settings, or set activation to null."
            )


def store_conversion(module: nn.Module) -> None:
    """Make the state dicts of `module` record its conversion, and check it in those it loads."""
    if _write_conversion not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_write_conversion)
        module.register_load_state_dict_pre_hook(_check_conversion)


def restore_conversion(module: nn.Module, state_dict: Mapping[str, Any], source: Any) -> None:
    """Convert `module` as `state_dict` records, unless there is no record or no need."""
    if CONVERSION_KEY not in state_dict:
        return
    if not is_converted(module):
        apply_conversion(module, decode_conversion(state_dict[CONVERSION_KEY]), source)
        extend_library_models(module)
    store_conversion(module)


def decode_conversion(codes: torch.Tensor) -> dict[str, Any]:
    try:
        return json.loads(bytes(codes.float().round().int().tolist()))  # averaging gives floats
    except ValueError as error:
        raise UsageError("The checkpoint's record of its conversion is damaged.") from error


def _write_conversion(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    text = json.dumps(describe_conversion(module), separators=(",", ":"))
    codes = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    state_dict[prefix + CONVERSION_KEY] = codes


def _check_conversion(
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing_keys: list[str],
    *_: Any,
) -> None:
    codes = state_dict.pop(prefix + CONVERSION_KEY, None)
    if codes is None:
        missing_keys.append(prefix + CONVERSION_KEY)
        return
    stored, actual = map(_list_activations, (decode_conversion(codes), describe_conversion(module)))
    for path in stored | actual:
        if stored.get(path) != actual.get(path):
            raise UsageError(
                f"{path} is {stored.get(path, 'unconverted')} in the checkpoint, but "
                f"{actual.get(path, 'unconverted')} in the module; use the checkpoint's "
                "activation, activation_args and where."
            )


def _list_activations(conversion: Mapping[str, Any]) -> dict[str, str]:
    """Describe each activation, by path."""
    return {
        item["path"]: _format_activation(item["activation"], item["arguments"])
        for item in conversion["replacements"]
    }


def _format_activation(name: str, arguments: Mapping[str, Any]) -> str:
    return (
        f"{name} with {json.dumps(arguments, sort_keys=True, default=str)}" if arguments else name
    )
