"""Save a converted model of transformers, diffusers, PEFT or the Hub mixin with its curves.

Pickles refer to `save_pretrained` by name, so that name is stable.
"""

import functools
import gc
import inspect
import itertools
import json
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from adactflow import distributed, files
from adactflow.conversion.curves_file import CurvesFile, encode_curves_file
from adactflow.conversion.replacement import is_converted
from adactflow.conversion.serialization import collect_curves, strip_wrapper_names
from adactflow.errors import ConversionWarning, UsageError
from adactflow.integrations import guard, peft

# The base classes that define `save_pretrained`, by module.
PRETRAINED_CLASS_NAMES = {
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
    "peft.peft_model": "PeftModel",
    "transformers.modeling_utils": "PreTrainedModel",
}
WEIGHTS_EXTENSIONS = (".safetensors", ".bin")
# In transformers, this key of config.json names the weights file. With `HINT` as its value, the
# library's error shows the correct call, which the guard's size mismatch cannot.
HINT_KEY = "transformers_weights"
HINT = (
    "this model has learned activations; load it with adactflow.from_pretrained(Class, directory)"
)


def get_curves_filename(variant: str | None = None) -> str:
    return f"curves.{variant}.safetensors" if variant else "curves.safetensors"


def get_pretrained_classes() -> tuple[Any, ...]:
    """Return the classes of `PRETRAINED_CLASS_NAMES` whose libraries have been imported."""
    classes = (getattr(sys.modules.get(m), n, None) for m, n in PRETRAINED_CLASS_NAMES.items())
    return tuple(filter(None, classes))


def extend_library_models(model: nn.Module) -> None:
    """Make each converted model of a library, in or around `model`, train and save its curves."""
    classes = get_pretrained_classes() + peft.get_adapter_owner_classes()
    # `model` may be a submodule, such as `gpt.transformer`, and has no link to its parents.
    instances = _find_instances(classes)
    parents = [m for m in instances if "_modules" in vars(m) and model in m.modules()]
    for module in dict.fromkeys([*parents, *model.modules()]):
        if (isinstance(module, classes) or peft.has_adapters(module)) and is_converted(module):
            _override_methods(module)
            if peft.has_adapters(module):
                peft.add_curves_to_adapters(module, is_trainable=True)


def _find_instances(base_classes: tuple[type, ...]) -> list[Any]:
    """Return the live modules of `base_classes`, by scanning all objects if any can exist."""
    classes: set[Any] = set(base_classes)
    while subclasses := {sub for cls in classes for sub in cls.__subclasses__()} - classes:
        classes |= subclasses
    # Importing a library defines only abstract models, which have no `forward`.
    abstract_forwards = None, nn.Module.forward
    classes = {cls for cls in classes if getattr(cls, "forward", None) not in abstract_forwards}
    objects = gc.get_objects() if classes else []
    return list(itertools.compress(objects, map(classes.__contains__, map(type, objects))))


def _extend_new_parent(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """Extend a library's model that is built around a converted one, as `get_peft_model` does."""
    classes = get_pretrained_classes() + peft.get_adapter_owner_classes()
    if child is not None and isinstance(parent, classes) and is_converted(child):
        _override_methods(parent)
        if peft.has_adapters(child):  # an adaption prompt is built without `inject_adapter`
            peft.add_curves_to_adapters(child)


def _override_methods(model: Any) -> None:
    if isinstance(model, peft.get_adapter_owner_classes()):
        peft.extend_adapter_methods(model)
    if isinstance(model, get_pretrained_classes()) and "save_pretrained" not in vars(model):
        method: Any = functools.partial(save_pretrained, model)
        # A diffusers pipeline passes only the options that the signature names.
        parameters = inspect.signature(model.save_pretrained).parameters.values()
        method.__signature__ = inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        )
        vars(model)["save_pretrained"] = method
        model.register_load_state_dict_pre_hook(guard.remove_guard)


def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `save_pretrained` of the class of `model`, and add the guard and a file of curves."""
    call = inspect.signature(type(model).save_pretrained).bind(model, *args, **kwargs)
    options = call.arguments | kwargs
    if options.get("push_to_hub"):
        raise UsageError("push_to_hub=True would omit the curves; use model.push_to_hub instead.")
    state_dict = options.get("state_dict") or model.state_dict()
    if adapter_directories := _list_adapter_directories(model, options):
        return _save_adapters(model, call, options, state_dict, adapter_directories)
    return _save_whole_model(model, call, options, state_dict)


def _save_whole_model(
    model: Any,
    call: inspect.BoundArguments,
    options: Mapping[str, Any],
    state_dict: Mapping[str, Any],
) -> Any:
    directory = Path(options["save_directory"])
    curves = _try_collect_curves(model, state_dict)
    weights_guard = guard.select_guard(model, state_dict)
    if call.arguments.get("state_dict"):
        call.arguments["state_dict"] = guard.add_guard(state_dict, weights_guard)
    old_versions = _list_weights_versions(directory) if _is_writer(options) else set()
    with guard.guard_state_dicts(model, weights_guard):
        result = type(model).save_pretrained(*call.args, **call.kwargs)
    if _is_writer(options):
        weights_paths = [path for path, _, _ in _list_weights_versions(directory) - old_versions]
        curves_path = directory / get_curves_filename(options.get("variant"))
        _write_curves(curves_path, curves, weights_paths, guard=weights_guard)
        if _is_transformers_model(model):
            config = json.loads((directory / "config.json").read_bytes()) | {HINT_KEY: HINT}
            files.write_file(directory / "config.json", json.dumps(config, indent=2) + "\n")
    return result


def _save_adapters(
    model: Any,
    call: inspect.BoundArguments,
    options: Mapping[str, Any],
    state_dict: Mapping[str, Any],
    directories: Mapping[str, Path],
) -> Any:
    curves = {name: _try_collect_curves(model, state_dict, name) for name in directories}
    result = type(model).save_pretrained(*call.args, **call.kwargs)
    is_pickle = not call.arguments.get("safe_serialization", True)
    for name, directory in directories.items() if _is_writer(options) else ():
        weights_path = directory / (
            "adapter_model.bin" if is_pickle else "adapter_model.safetensors"
        )
        _guard_adapter(model, weights_path)
        curves_path = directory / get_curves_filename()
        _write_curves(curves_path, curves[name], [weights_path], is_adapter=True)
    return result


def _is_writer(options: Mapping[str, Any]) -> bool:
    return options.get("is_main_process", True) and distributed.get_rank() == 0


def _try_collect_curves(
    model: nn.Module, state_dict: Mapping[str, Any], adapter_name: str | None = None
) -> CurvesFile | None:
    try:
        return collect_curves(model, state_dict, adapter_name)
    except UsageError as error:  # the weights file also has the curves, so no training is lost
        message = f"{get_curves_filename()} was not written. {error}"
        warnings.warn(message, ConversionWarning, stacklevel=4)
        return None


def _write_curves(
    path: Path, curves: CurvesFile | None, weights_paths: list[Path], **pretrained: Any
) -> None:
    if curves is None:
        path.unlink(missing_ok=True)
        return
    # Weights without curves have another size, which shows that a later save has replaced these.
    pretrained["file_sizes"] = {path.name: path.stat().st_size for path in sorted(weights_paths)}
    files.write_file(path, encode_curves_file(curves._replace(pretrained=pretrained)))


def _list_weights_versions(directory: Path) -> set[tuple[Path, int, int]]:
    """Return each weights file in `directory`, with values that change when it is written."""
    paths = [path for path in directory.glob("*") if path.suffix in WEIGHTS_EXTENSIONS]
    return {(path, path.stat().st_mtime_ns, path.stat().st_ino) for path in paths}


def _is_transformers_model(model: nn.Module) -> bool:
    modeling_utils = sys.modules.get("transformers.modeling_utils")
    return modeling_utils is not None and isinstance(model, modeling_utils.PreTrainedModel)


def _list_adapter_directories(model: Any, options: Mapping[str, Any]) -> dict[str, Path]:
    """Return where `save_pretrained` writes each adapter, or {} if it writes the whole model."""
    directory = Path(options["save_directory"])
    if isinstance(model, peft.get_adapter_owner_classes()):
        names = options.get("selected_adapters") or model.peft_config
        return {name: directory if name == "default" else directory / name for name in names}
    # After its `add_adapter`, a transformers model saves only the active adapter.
    if _is_transformers_model(model) and model._hf_peft_config_loaded:
        return {peft.get_active_adapter_name(model): directory}
    return {}


def _guard_adapter(model: nn.Module, path: Path) -> None:
    """Add an empty tensor to the adapter at `path`, under the key of a frozen weight."""
    with peft.hide_adapters(model) as base_model:
        base_weights = set(base_model.parameters())
    prefix = "base_model.model." if model is base_model else ""
    keys = [
        prefix + strip_wrapper_names(name)
        for name, parameter in model.named_parameters()
        if parameter in base_weights and ".modules_to_save." not in name
    ]
    is_safetensors = path.suffix == ".safetensors"
    tensors = safetensors.torch.load_file(path) if is_safetensors else torch.load(path)
    tensors[next(key for key in keys if key not in tensors)] = torch.empty(guard.EMPTY_GUARD_SHAPE)
    with files.open_atomically(path) as file:
        if is_safetensors:
            file.write(safetensors.torch.save(tensors, {"format": "pt"}))
        else:
            torch.save(tensors, file)


# Libraries build their wrappers without calling any code of the converted model.
register_module_module_registration_hook(_extend_new_parent)
