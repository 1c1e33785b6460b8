"""Convert a model, from an example input or from a file of curves."""

import copy
import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from adactflow.activations.batches import record_input_signature
from adactflow.activations.fixed_functions import describe_function
from adactflow.activations.state import ConstructorArgsMixin, has_initial_values
from adactflow.conversion import report, serialization
from adactflow.conversion.analysis import grouping
from adactflow.conversion.analysis.call_sites import CallSite
from adactflow.conversion.analysis.calls import ActivationCall
from adactflow.conversion.analysis.grouping import CallGroup, ReplacementTarget
from adactflow.conversion.analysis.tracing import analyze_model
from adactflow.conversion.fusion.selection import fuse
from adactflow.conversion.replacement import (
    ActivationFactory,
    ActivationSpec,
    EditSpec,
    Replacement,
    SiteAwareFactory,
    apply_replacement,
    make_relative_path,
)
from adactflow.errors import ConversionWarning, UsageError
from adactflow.integrations.pretrained import extend_library_models
from adactflow.migrations.conversion import register_state_dict_hook
from adactflow.modules import is_matching_name, preserve_rng_state, restore_modules_on_error
from adactflow.plugins import registry
from adactflow.plugins.protocols import RESERVED_ARGUMENTS


class NothingConvertedError(UsageError):
    """No activation was both selected and replaceable."""


def convert[Model: nn.Module](
    model: Model,
    activation: str | ActivationFactory = "adact",
    example_input: Any = None,
    where: str | Sequence[str] = "all",
    **arguments: Any,
) -> Model:
    """Replace the hidden activations of a model in place, and return the model.

    Each call site of an activation gets its own learnable activation. AdAct is initialized to the
    function that it replaces. Create the optimizer after converting.

    Args:
        model: Any module. If an error is raised, it is unchanged.
        activation: The name of a plugin, or a module factory that takes `channels`. A new
            instance, such as `AdAct(1, hinges=5)`, stands for its class and its other arguments.
        example_input: A tensor, a tuple of arguments or a dict of keyword arguments for one forward
            pass, which determines each activation's width and channel axis.
        where: "all"; "last_stage"; "output", the activation nearest the output; or one or more
            patterns for module paths, such as "layer4.*".
        **arguments: Keyword arguments for `activation`. The activation "reuse" takes the curves of
            another model, as `source`, and fixes them if `trainable` is False.

    Returns:
        The same model.

    Example:
        >>> model = adactflow.convert(plain_model, "adact", example_input=x, hinges=5)
    """
    if isinstance(activation, nn.Module):
        activation, template_arguments = _read_template(activation)
        arguments = template_arguments | arguments
    convert_eligible(model, activation, example_input, where, arguments)
    record_input_signature(model, example_input)
    return model


def load_curves[Model: nn.Module](model: Model, path: str | Path) -> Model:
    """Convert a model in place as a saved model was, load the saved curves, and return the model.

    The model is not run. The file can cause no code to run, except that of installed plugins.

    Args:
        model: The unconverted architecture, with its own weights. If an error is raised, it is
            unchanged.
        path: A file that `save_curves` wrote.

    Returns:
        The same model.

    Example:
        >>> adactflow.save_curves(model, "curves.safetensors")
        >>> model = adactflow.load_curves(plain_model, "curves.safetensors")
    """
    serialization.apply_curves_file(model, path)
    extend_library_models(model)
    return model


def convert_eligible(
    model: nn.Module,
    activation: str | ActivationFactory,
    example_input: Any,
    where: str | Sequence[str],
    arguments: dict[str, Any],
    is_eligible: Callable[[ReplacementTarget, CallGroup], bool] | None = None,
) -> None:
    """Convert `model` as `convert` does, but skip the call groups that `is_eligible` rejects."""
    plugin_name: str | None
    if isinstance(activation, str):
        factory = registry.load_plugin("activation", activation)
        plugin_name = activation
    elif not callable(activation):
        raise UsageError(f"activation must be a name or a factory, got {activation!r}.")
    else:
        factory = activation
        names_by_target = registry.get_plugin_names_by_target("activation")
        plugin_name = names_by_target.get(registry.format_target(factory))
    name = plugin_name or getattr(factory, "__name__", "activation")
    registry.check_arguments("activation", name, factory, arguments)
    if example_input is None:
        raise UsageError("convert must run the model once; pass a batch as example_input.")

    analysis = analyze_model(model, example_input)
    targets = grouping.find_targets(model, analysis)
    hidden_call_paths = {
        call: group.path
        for call, group in grouping.get_groups_by_call(analysis, targets).items()
        if not (call.non_hidden_role or group.non_hidden_role)
    }
    selected_calls = _select_calls(model, hidden_call_paths, where)
    groups = {
        group
        for target in targets
        for group in target.groups
        if selected_calls.intersection(group.calls) and not group.skip_reason
        if is_eligible is None or is_eligible(target, group)
    }
    replacements = {
        target.path: Replacement(
            activation_name=name,
            is_plugin=plugin_name is not None,
            arguments=arguments,
            original_descriptions=[describe_function(group.original) for group in target.groups],
            specs=[_create_spec(g, target) if g in groups else None for g in target.groups],
            edits=_create_edit_specs(target),
            norm_caller_path=_find_norm_caller(model, target),
        )
        for target in targets
        if not groups.isdisjoint(target.groups)
    }
    skipped = report.find_skipped(analysis, targets, groups, selected_calls, where == "all")
    if groups and isinstance(factory, SiteAwareFactory):
        paths = [item.path for item in skipped if item.reason == report.NOT_SELECTED_REASON]
        replacements = factory.assign_arguments(arguments, replacements, paths)
        groups = {
            group
            for target in targets
            if target.path in replacements
            for group, spec in zip(target.groups, replacements[target.path].specs, strict=True)
            if spec is not None
        }
        skipped = report.find_skipped(analysis, targets, groups, selected_calls, where == "all")
    warning = report.format_skipped_warning(skipped)
    if not groups:
        reason = warning or "No fixed activation was called."
        raise NothingConvertedError(f"Nothing was converted. {reason}")

    with restore_modules_on_error(model), preserve_rng_state(model):
        for target in targets:
            if groups.isdisjoint(target.groups):
                continue
            path = target.path
            originals = [group.original for group in target.groups]
            sites = list(target.group_indices)
            devices = _get_input_devices(target)
            apply_replacement(model, path, replacements[path], factory, originals, sites, devices)
        fuse(model)
        if warning:  # a warning filter can raise here, which must also restore the model
            warnings.warn(warning, ConversionWarning, stacklevel=3)
    vars(model)[report.SKIPPED_ATTRIBUTE] = [(item.path, item.reason) for item in skipped]
    register_state_dict_hook(model, targets, groups, factory, arguments)
    extend_library_models(model)


def _read_template(template: nn.Module) -> tuple[ActivationFactory, dict[str, Any]]:
    """Return the factory and the arguments that create modules like `template`, at any width."""
    if isinstance(template, ConstructorArgsMixin) and has_initial_values(template):
        args, kwargs = template._arguments
        names = inspect.signature(type(template)).parameters
        arguments = dict(zip(names, args, strict=False)) | kwargs
        reserved_names = RESERVED_ARGUMENTS["activation"]
        return type(template), {k: v for k, v in arguments.items() if k not in reserved_names}
    if not template.state_dict():
        return lambda: copy.deepcopy(template), {}
    raise UsageError(
        f"activation is an instance of {type(template).__name__} with parameters of its own, but "
        "each call site needs a new module; pass its class or its plugin's name."
    )


def _select_calls(
    model: nn.Module, call_paths: Mapping[ActivationCall, str], where: str | Sequence[str]
) -> set[ActivationCall]:
    """Return the calls that `where` selects, whether or not they can be replaced."""
    evaluation_calls = [call for call in call_paths if not call.is_training_only]
    if where == "all":
        return set(call_paths)
    if where == "last_stage":
        return set(_select_last_stage(model, evaluation_calls))
    if where == "output":
        return set(evaluation_calls[-1:])
    selected = set()
    patterns = [where] if isinstance(where, str) else where
    for pattern in patterns:
        matches = {c for c, path in call_paths.items() if is_matching_name(path, str(pattern))}
        if not matches:
            raise UsageError(
                f"where={pattern!r} matches no activation; use all, last_stage, output, or a "
                f"pattern for: {', '.join(dict.fromkeys(call_paths.values()))}."
            )
        selected |= matches
    return selected


def _select_last_stage(model: nn.Module, calls: list[ActivationCall]) -> list[ActivationCall]:
    """Return the calls from the last change of resolution to global pooling, or the last call."""
    spatial_calls = [call for call in calls if call.is_spatial]
    stages = [list(s) for _, s in itertools.groupby(spatial_calls, lambda c: c.position_count)]
    if not stages or (len(stages) == 1 and stages[0][0].input_layout.channel_dim == -1):
        return (spatial_calls or calls)[-1:]
    first_index = calls.index(stages[-1][0])
    last_index = calls.index(stages[-1][-1])
    # A block that downsamples midway, as in ResNet-50, belongs to the stage as a whole.
    block = calls[first_index].stack[-1]
    if block.module_path and not isinstance(model.get_submodule(block.module_path), nn.Sequential):
        first_index = next(index for index, call in enumerate(calls) if block in call.stack)
    return calls[first_index : last_index + 1]


def _create_spec(group: CallGroup, target: ReplacementTarget) -> ActivationSpec:
    call = group.calls[0]
    path = target.path
    callers: list[ActivationCall | CallSite] = [*group.calls, *target.group_indices]
    return ActivationSpec(
        original_label=call.label,
        channels=group.layout.channels,
        channel_dim=group.layout.channel_dim,
        is_in_place=any(call.usage.is_read_through_input for call in group.calls),
        weight_path=make_relative_path(call.weight_path, path) if call.weight_path else None,
        has_keyword_input=any(caller.has_keyword_input for caller in callers),
    )


def _create_edit_specs(target: ReplacementTarget) -> list[EditSpec]:
    return [
        EditSpec(make_relative_path(site.owner_path, target.path), str(site.location), indices)
        for site, indices in target.group_indices.items()
    ]


def _find_norm_caller(model: nn.Module, target: ReplacementTarget) -> str | None:
    """Return the relative path of the parent's caller, if the parent of `target` is a BatchNorm."""
    norm_path = target.path.rpartition(".")[0]
    if not (norm_path and isinstance(model.get_submodule(norm_path), _BatchNorm)):
        return None
    paths = [frame.module_path for frame in reversed(target.groups[0].calls[0].stack)]
    caller_path = next((path for path in paths if norm_path.startswith(f"{path}.")), "")
    return make_relative_path(caller_path, target.path)


def _get_input_devices(target: ReplacementTarget) -> dict[int, torch.device]:
    """Return the device of each group's input. With offloading, the weights are elsewhere."""
    return {
        index: group.calls[0].device
        for index, group in enumerate(target.groups)
        if group.calls and not group.calls[0].is_training_only
    }
