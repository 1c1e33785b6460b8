"""Collect a model's learnable activations and its conversion, and apply them to another copy."""

import contextlib
import copy
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from adactflow import files
from adactflow.activations.fixed_functions import describe_function, find_function_name
from adactflow.activations.parameters import curve_parameters, find_activation_modules
from adactflow.conversion import report
from adactflow.conversion.analysis.call_sites import CallSite
from adactflow.conversion.analysis.recognition import (
    ActivationAttribute,
    find_activation_attributes,
    join_path,
)
from adactflow.conversion.curves_file import (
    FORMAT_VERSION,
    ArchitectureMismatchError,
    CurvesFile,
    InvalidFileError,
    encode_curves_file,
    parse_conversion,
    read_curves_file,
    translate_errors,
)
from adactflow.conversion.fusion.selection import fuse
from adactflow.conversion.replacement import (
    EditSpec,
    Replacement,
    apply_replacement,
    get_replacements,
    is_converted,
    resolve_relative_path,
)
from adactflow.conversion.site_keys import compute_site_keys
from adactflow.conversion.wrappers import WRAPPER_NAMES, hide_torch_wrappers
from adactflow.errors import UsageError
from adactflow.integrations.peft import hide_adapters
from adactflow.modules import preserve_rng_state, restore_modules_on_error
from adactflow.plugins import protocols, registry


def save_curves(model: nn.Module, path: str | Path) -> None:
    """Write a model's learnable activations and its conversion, without weights, as safetensors.

    Args:
        model: A converted model, which may be compiled, or wrapped by DistributedDataParallel or
            PEFT. If it is sharded, every rank must call this function.
        path: The file to write, such as "curves.safetensors".

    Example:
        >>> adactflow.save_curves(model, "curves.safetensors")
    """
    wrapper_types = nn.DataParallel, nn.parallel.DistributedDataParallel
    while "_orig_mod" in model._modules or isinstance(model, wrapper_types):
        model = next(model.children())
    files.write_file(path, encode_curves_file(collect_curves(model, model.state_dict())))


def describe_conversion(model: nn.Module) -> dict[str, Any]:
    """Return how `model` was converted, as versioned JSON values and without any weights."""
    with _unwrap_model(model) as base_model:
        modules = list(base_model.named_modules())
        skipped = report.get_skipped(base_model)
    replacements = [(path, item) for path, module in modules for item in get_replacements(module)]
    for _, replacement in replacements:
        if not replacement.is_plugin:
            raise UsageError(
                f"A file can name only installed plugins, and {replacement.activation_name} is not "
                "one. Register it as a plugin, or save the model's state_dict()."
            )
    conversion = {
        "format": FORMAT_VERSION,
        "replacements": [{"path": path} | item.to_dict() for path, item in replacements],
        "left": [(strip_wrapper_names(path), reason) for path, reason in skipped],
    }
    return json.loads(json.dumps(conversion, default=_encode_argument))


def apply_conversion(model: nn.Module, conversion: Mapping[str, Any], source: str | Path) -> None:
    """Convert `model` in place as `describe_conversion` recorded, without running it.

    The activations have their initial values. If an error is raised, `model` is unchanged.

    Args:
        source: The file that `conversion` was read from, for error messages.
    """
    with translate_errors(source), _unwrap_model(model) as base, restore_modules_on_error(base):
        _convert_model(base, conversion, source)


def collect_curves(
    model: nn.Module, state_dict: Mapping[str, Tensor], adapter_name: str | None = None
) -> CurvesFile:
    """Return the curves of `model`, or of one PEFT adapter, with the values in `state_dict`."""
    tensors_by_path: dict[str, dict[str, Tensor]] = {}
    for key, value in state_dict.items():
        path, _, name = strip_wrapper_names(key).rpartition(".")
        tensors_by_path.setdefault(path, {})[name] = value
    stored_paths = {module: strip_wrapper_names(path) for path, module in model.named_modules()}
    with _unwrap_model(model, adapter_name) as base_model:
        activations = _get_learnable_activations(base_model)
        conversion = describe_conversion(base_model)
        weight_shapes = get_weight_shapes(base_model)
    if not (conversion["replacements"] or curve_parameters(model)):
        raise UsageError("The model has no curves to save; convert it first.")
    if any(map(protocols.get_widening_factor, activations.values())):
        raise UsageError("Maxout changes the weights as well; save the model's state_dict().")
    tensors = {
        # Under FSDP, `value` is a DTensor that holds only this rank's shard.
        join_path(path, name): value.full_tensor() if hasattr(value, "full_tensor") else value
        for path, activation in activations.items()
        for name, value in tensors_by_path.get(stored_paths[activation], {}).items()
    }
    class_name = type(base_model).__name__.removeprefix("FSDP")
    return CurvesFile(class_name, weight_shapes, conversion, tensors, pretrained={})


def apply_curves_file(model: nn.Module, path: str | Path) -> None:
    """Check that the file at `path` is for `model`, convert `model`, and load the curves."""
    curves = read_curves_file(path)
    # Format 1 describes a model with PEFT's layers in it, if it was saved with them.
    has_same_layers = curves.weight_shapes.keys() == get_weight_shapes(model).keys()
    unwrap_model = hide_torch_wrappers if has_same_layers else _unwrap_model
    with translate_errors(path), unwrap_model(model) as base_model:
        _check_architecture(base_model, curves)
        apply_curves(base_model, curves)


def apply_curves(model: nn.Module, curves: CurvesFile) -> None:
    """Convert `model` as `curves` specifies, and load its tensors."""
    with translate_errors(curves.path), restore_modules_on_error(model):
        _convert_model(model, curves.conversion, curves.path)
        _load_tensors(model, curves.tensors)


@contextlib.contextmanager
def _unwrap_model(model: nn.Module, adapter_name: str | None = None) -> Iterator[nn.Module]:
    with hide_torch_wrappers(model) as inner, hide_adapters(inner, adapter_name) as base_model:
        yield base_model


def _convert_model(model: nn.Module, conversion: Mapping[str, Any], source: str | Path) -> None:
    replacements, skipped = parse_conversion(conversion, source)
    if is_converted(model):
        raise UsageError(f"The model is converted already; load {source} into a new one.")
    with preserve_rng_state(model):
        _apply_replacements(model, replacements)
        vars(model)[report.SKIPPED_ATTRIBUTE] = skipped
        fuse(model)


def strip_wrapper_names(path: str) -> str:
    return ".".join(name for name in path.split(".") if name not in WRAPPER_NAMES)


def _get_learnable_activations(model: nn.Module) -> dict[str, nn.Module]:
    activations = set(find_activation_modules(model))
    modules = model.named_modules(remove_duplicate=False)
    return {path: module for path, module in modules if module in activations}


def get_weight_shapes(model: nn.Module) -> dict[str, list[int]]:
    """Return the shapes of the parameters outside activations, which identify an architecture."""
    excluded = set(curve_parameters(model))
    parameters = model.named_parameters(remove_duplicate=False)
    return {strip_wrapper_names(name): list(p.shape) for name, p in parameters if p not in excluded}


def _encode_argument(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if callable(value) and (name := find_function_name(value)):
        return name
    raise UsageError(
        f"A file cannot hold the activation's argument {value!r}; give a name or numbers instead, "
        "or save the model's state_dict()."
    )


def _check_architecture(model: nn.Module, curves: CurvesFile) -> None:
    if curves.model_class_name not in [cls.__name__ for cls in type(model).__mro__]:
        raise ArchitectureMismatchError(
            f"the class is {curves.model_class_name} in the file, but {type(model).__name__} here"
        )
    weight_shapes = get_weight_shapes(model)
    # A replaced xIELU has parameters, which the file holds as a part of its curve.
    replaced_paths = {item["path"] for item in curves.conversion["replacements"]}
    for name in curves.weight_shapes | weight_shapes:
        if name.rpartition(".")[0] not in replaced_paths:
            saved_shape = curves.weight_shapes.get(name, "absent")
            _check_equal(name, saved_shape, weight_shapes.get(name, "absent"))


def _check_equal(name: str, saved: object, actual: object) -> None:
    if saved != actual:
        raise ArchitectureMismatchError(f"{name} is {saved} in the file, but {actual} here")


def _apply_replacements(model: nn.Module, replacements: list[tuple[str, Replacement]]) -> None:
    load_factory = functools.cache(functools.partial(registry.load_plugin, "activation"))
    replaced_prefixes: tuple[str, ...] = ()
    for path, replacement in replacements:
        # A later conversion can replace a module that an earlier one added, so scan again for it.
        if not replaced_prefixes or f"{path}.".startswith(replaced_prefixes):
            attributes = find_activation_attributes(model)
        replaced_prefixes += (f"{path}.",)
        name = replacement.activation_name
        factory = load_factory(name)
        for spec in filter(None, replacement.specs):
            registry.check_arguments("activation", name, factory, replacement.get_arguments(spec))
        sites = _match_call_sites(model, path, replacement.edits)
        originals = _get_originals(model, path, replacement, attributes.get(path), sites)
        for original, description in zip(originals, replacement.original_descriptions, strict=True):
            _check_equal(path, description, describe_function(original))
        apply_replacement(model, path, replacement, factory, originals, sites, devices={})


def _match_call_sites(model: nn.Module, path: str, edits: list[EditSpec]) -> list[CallSite]:
    """Return the call site of `model` for each of the `edits` of the activation at `path`."""
    module_paths = {module_path for module_path, _ in model.named_modules()}
    sites_by_key = {
        (owner_path, key): site
        for owner_path in {resolve_relative_path(edit.owner_path, path) for edit in edits}
        if owner_path is not None and owner_path in module_paths
        for site, keys in compute_site_keys(model, owner_path).items()
        for key in (*keys, str(site.location))
    }
    sites: list[CallSite] = []
    for edit in edits:
        owner_path = resolve_relative_path(edit.owner_path, path) or ""
        keys = edit.site_keys or [edit.location]  # format 1 has only the location
        site = next(filter(None, (sites_by_key.get((owner_path, key)) for key in keys)), None)
        if (
            site is None
            or site in sites
            or site.attribute_path not in (path, None)
            or len(edit.activation_indices) not in (0, site.iteration_count)
        ):
            raise ArchitectureMismatchError(
                f"{path} was called at {edit.location}, which is not in this model's source"
            )
        sites.append(site)
    return sites


def _get_originals(
    model: nn.Module,
    path: str,
    replacement: Replacement,
    attribute: ActivationAttribute | None,
    sites: list[CallSite],
) -> list[Any]:
    """Return the fixed activation of `model` for each of `replacement.specs`."""
    if attribute:
        return [attribute.activation] * len(replacement.specs)
    # Otherwise `path` must be a new child of the module that calls the functions.
    owner_path, _, name = path.rpartition(".")
    has_owner = {site.owner_path for site in sites} == {owner_path}
    if not has_owner or hasattr(model.get_submodule(owner_path), name):
        raise ArchitectureMismatchError(f"{path} is an activation in the file, but not here")
    functions = {
        index: site.function
        for edit, site in zip(replacement.edits, sites, strict=True)
        for index in edit.activation_indices or [0]
    }
    if not name.isidentifier() or len(functions) != len(replacement.specs):
        raise InvalidFileError
    return [functions[index] for index in range(len(functions))]


def _load_tensors(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    outermost: dict[str, nn.Module] = {}  # the activations that no other contains, by key prefix
    for path, activation in _get_learnable_activations(model).items():
        if not path.startswith(tuple(outermost)):
            outermost[f"{path}." if path else ""] = activation
    state_dicts: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in outermost}
    for name, tensor in tensors.items():
        prefix = next((prefix for prefix in outermost if name.startswith(prefix)), None)
        if prefix is None:
            raise ArchitectureMismatchError(f"{name} is in the file, but not in the model")
        state_dicts[prefix][name.removeprefix(prefix)] = tensor
    # Load into copies first, so that an error leaves the model's existing activations unchanged.
    for prefix, activation in outermost.items():
        try:
            copy.deepcopy(activation).load_state_dict(state_dicts[prefix])
        except RuntimeError as error:
            message = " ".join(str(error).split())
            raise ArchitectureMismatchError(f"in {prefix[:-1]}, {message}") from error
    for prefix, activation in outermost.items():
        activation.load_state_dict(state_dicts[prefix])
