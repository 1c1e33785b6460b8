"""Report which activations a conversion replaced, which it skipped, and why."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from adactflow.conversion.analysis.calls import ActivationCall, ModelAnalysis
from adactflow.conversion.analysis.grouping import CallGroup, ReplacementTarget, get_groups_by_call
from adactflow.conversion.analysis.recognition import classify_activation, join_path
from adactflow.conversion.replacement import get_replacements
from adactflow.errors import format_list
from adactflow.integrations.peft import hide_adapters

# The attribute of a converted model that holds a (path, reason) for each skipped activation.
SKIPPED_ATTRIBUTE = "_adactflow_left"
NOT_REACHED_REASON = "not reached by the example input"
NOT_SELECTED_REASON = "not chosen by `where`"


class SkippedActivation(NamedTuple):
    path: str
    reason: str
    should_warn: bool  # the user expects it to be converted


def conversion_report(model: nn.Module) -> str:
    """Return a table of the activations that `convert` replaced, and those it skipped and why.

    Args:
        model: A converted model.

    Returns:
        The table, as text.

    Example:
        >>> text = adactflow.conversion_report(model)
    """
    with hide_adapters(model) as base_model:
        converted = dict(_describe_converted(base_model))
        skipped = [item for item in get_skipped(base_model) if item[0] not in converted]
    width = max(map(len, converted | dict(skipped)), default=0)
    lines = []
    for title, rows in (("Converted", list(converted.items())), ("Left", skipped)):
        lines.append(f"{title}: {len(rows)}")
        lines += [f"  {path:{width}}  {text}" for path, text in rows]
    return "\n".join(lines)


def _describe_converted(model: nn.Module) -> Iterator[tuple[str, str]]:
    for path, module in model.named_modules():
        if not (replacements := get_replacements(module)):
            continue
        latest = replacements[-1]
        for index, spec in enumerate(latest.specs):
            if spec is None:
                continue
            layout = f"{spec.channels} channels on axis {spec.channel_dim}"
            if spec.channels == 1:
                layout = "one curve for all channels"
            spec_path = f"{path}.{index}" if len(latest.specs) > 1 else path
            name = spec.description or latest.activation_name
            yield spec_path, f"{spec.original_label} to {name}, {layout}"


def get_skipped(model: nn.Module) -> list[tuple[str, str]]:
    """Return the (path, reason) pairs that conversions stored on `model` and its submodules."""
    return [
        (join_path(module_path, path), reason)
        for module_path, module in model.named_modules()
        for path, reason in vars(module).get(SKIPPED_ATTRIBUTE, ())
    ]


def find_skipped(
    analysis: ModelAnalysis,
    targets: list[ReplacementTarget],
    converted_groups: set[CallGroup],
    selected_calls: set[ActivationCall],
    is_all_selected: bool,
) -> list[SkippedActivation]:
    skipped = []
    for call, group in get_groups_by_call(analysis, targets).items():
        if group not in converted_groups:
            skip_reason = group.skip_reason if call in selected_calls else None
            reason = skip_reason or group.non_hidden_role or NOT_SELECTED_REASON
            skipped.append(SkippedActivation(group.path, reason, skip_reason is not None))
    for path, is_hidden in _find_unexecuted(analysis, targets):
        skipped.append(SkippedActivation(path, NOT_REACHED_REASON, is_all_selected and is_hidden))
    if analysis.edit_error:
        reason = (
            f"editing it raised {analysis.edit_error}, so function calls are skipped and a reused "
            "module may get one shared activation"
        )
        skipped.append(SkippedActivation("the model's code", reason, True))
    return list(dict.fromkeys(skipped))


def _find_unexecuted(
    analysis: ModelAnalysis, targets: list[ReplacementTarget]
) -> Iterator[tuple[str, bool]]:
    """Yield the path of each activation that was not traced, and whether it is likely hidden."""
    for path in analysis.get_unexecuted_attributes():
        yield path, classify_activation(analysis.attributes[path].activation) == "relu_like"
    targets_by_site = {site: target for target in targets for site in target.group_indices}
    for site in analysis.get_unexecuted_call_sites():
        target = targets_by_site.get(site)
        if target and any(target.groups[i].calls for i in target.group_indices[site] or [0]):
            continue  # it shares the activation of an executed call site
        if site.attribute_path and not target:
            continue  # its attribute was yielded above
        # Unexecuted methods other than `forward` are mostly alternatives to executed ones.
        method_name = site.location.method.name
        may_duplicate = site.attribute_path is not None or site.source_layer is not None
        is_relevant = method_name == "forward" or (may_duplicate and method_name[0] != "_")
        is_hidden = site.function is None or classify_activation(site.function) == "relu_like"
        path = join_path(site.owner_path, f"[{site.location}]")
        is_callable = site.is_direct_call and not site.requires_absent_layer
        yield path, is_hidden and is_relevant and is_callable


def format_skipped_warning(skipped: list[SkippedActivation]) -> str:
    paths_by_reason: dict[str, list[str]] = {}
    for activation in skipped:
        if activation.should_warn:
            paths_by_reason.setdefault(activation.reason, []).append(activation.path)
    return " ".join(
        f"Not converted ({reason}): {format_list(paths)}."
        for reason, paths in paths_by_reason.items()
    )
