"""Decide which calls share a learnable activation.

Calls share one if they come from the same call site, or if their call sites cannot be told apart.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from adactflow.activations.fixed_functions import describe_function
from adactflow.conversion.analysis.call_sites import CallSite
from adactflow.conversion.analysis.calls import (
    SHARED_LAYOUT,
    ActivationCall,
    ActivationChannels,
    ModelAnalysis,
)
from adactflow.conversion.analysis.recognition import get_label, join_path


@dataclass(eq=False)
class CallGroup:
    """The calls that would share one learnable activation. An empty group is never converted."""

    original: Any  # the fixed activation
    calls: list[ActivationCall]
    path: str = ""  # the module path that the learnable activation would have

    @property
    def layout(self) -> ActivationChannels:
        layouts = {call.layout for call in self.calls}
        return layouts.pop() if len(layouts) == 1 else SHARED_LAYOUT

    @property
    def non_hidden_role(self) -> str | None:
        """The role of the calls after some layer, if none of them is a hidden activation.

        One hidden call suffices for a layer that runs several times, such as a recurrent cell.
        """
        for calls in _group_by(self.calls, lambda call: call.weight_path).values():
            if all(call.non_hidden_role for call in calls):
                return calls[0].non_hidden_role
        return None

    @property
    def skip_reason(self) -> str | None:
        return next((call.skip_reason for call in self.calls if call.skip_reason), None)


@dataclass(eq=False)
class ReplacementTarget:
    """An attribute that will hold one activation, or a `PerCallSite` with one for each group."""

    path: str
    groups: list[CallGroup]
    # For each call site to edit, the group of each iteration. The lists are empty for one group.
    group_indices: dict[CallSite, list[int]]

    def __post_init__(self) -> None:
        for index, group in enumerate(self.groups):
            group.path = f"{self.path}.{index}" if len(self.groups) > 1 else self.path


def find_targets(model: nn.Module, analysis: ModelAnalysis) -> list[ReplacementTarget]:
    """Return a target for each executed attribute, and for each function that a module calls."""
    targets = []
    sites_by_path = _group_by(analysis.call_sites, lambda site: site.attribute_path)
    for path, calls in _group_by(analysis.calls, lambda call: call.attribute_path).items():
        if path is not None:
            original = analysis.attributes[path].activation
            sites = sites_by_path.get(path, [])
            targets.append(_create_attribute_target(path, original, calls, sites))

    function_calls = [call for call in analysis.calls if not call.attribute_path]
    hidden_sites = {call.call_site for call in function_calls if not call.non_hidden_role}
    calls_by_function: dict[tuple[str, str], list[ActivationCall]] = {}
    for call in function_calls:
        if call.call_site and call.call_site in hidden_sites:
            calls_by_function.setdefault((call.call_site.owner_path, call.label), []).append(call)
    unexecuted_sites = _group_by(
        (site for site in analysis.get_unexecuted_call_sites() if site.function),
        lambda site: (site.owner_path, get_label(site.function)),
    )
    for (owner_path, label), calls in calls_by_function.items():
        owner = model.get_submodule(owner_path)
        names = (f"{label.lower()}_{number}".removesuffix("_0") for number in itertools.count())
        path = join_path(owner_path, next(name for name in names if not hasattr(owner, name)))
        sites = list(_group_by(calls, lambda call: call.call_site))
        candidates = unexecuted_sites.get((owner_path, label), [])
        duplicates = [site for site in candidates if _find_duplicate_call_site(site, sites)]
        targets.append(_split_by_call_site(path, None, calls, sites + duplicates))
    return targets


def get_groups_by_call(
    analysis: ModelAnalysis, targets: list[ReplacementTarget]
) -> dict[ActivationCall, CallGroup]:
    """Return each call's group, in order. A call with no target gets a group such as "a.relu()"."""
    groups = {call: group for t in targets for group in t.groups for call in group.calls}
    for call in analysis.calls:
        if call not in groups:
            path = join_path(call.stack[-1].module_path, f"{call.label}()")
            groups[call] = CallGroup(None, [call], path)
    return {call: groups[call] for call in analysis.calls}


def _create_attribute_target(
    path: str, original: Any, calls: list[ActivationCall], sites: list[CallSite]
) -> ReplacementTarget:
    if all(call.call_site for call in calls):
        evaluation_keys = {call.iteration_key for call in calls if not call.is_training_only}
        # A wrapper counts as one call site, so its callers share an activation if they can.
        has_one_site = len(evaluation_keys) == 1 or all(s.location.is_wrapped for s in sites)
        if not has_one_site or len({call.layout for call in calls}) > 1:
            return _split_by_call_site(path, original, calls, sites)
    executed_keys = {call.iteration_key for call in calls}
    group_indices: dict[CallSite, list[int]] = {
        site: []
        for site in sites
        if any((site.key, index) not in executed_keys for index in range(site.iteration_count))
    }
    return ReplacementTarget(path, [CallGroup(original, calls)], group_indices)


def _split_by_call_site(
    path: str, original: Any, calls: list[ActivationCall], sites: list[CallSite]
) -> ReplacementTarget:
    """Group `calls` by call site and iteration, in execution order, with unexecuted groups last.

    `original` is the activation in the attribute at `path`, or None if `sites` call a function.
    """
    groups: list[CallGroup] = []
    group_by_iteration: dict[tuple[CallSite, int], CallGroup] = {}
    calls_by_iteration = _group_by(calls, lambda call: (call.call_site, call.iteration_index))
    for (site, index), site_calls in calls_by_iteration.items():
        new_group = CallGroup(original or site.function, site_calls)
        group = next((g for g in groups if _is_training_duplicate(new_group, g)), new_group)
        if group is new_group:
            groups.append(group)
        else:
            group.calls += site_calls
        group_by_iteration[site, index] = group

    executed_sites = list(dict.fromkeys(site for site, _ in group_by_iteration))
    empty_groups: dict[Any, CallGroup] = {}  # by fixed activation
    for site in sites:
        for index in range(site.iteration_count):
            if (site, index) in group_by_iteration:
                continue
            duplicate = _find_duplicate_call_site(site, executed_sites)
            if duplicate and (duplicate, index) in group_by_iteration:
                group = group_by_iteration[duplicate, index]
            else:
                activation = original or site.function
                group = empty_groups.setdefault(activation, CallGroup(activation, []))
            group_by_iteration[site, index] = group
    groups += empty_groups.values()

    group_indices = {}
    for site in sites:
        iterations = range(site.iteration_count) if len(groups) > 1 else ()
        group_indices[site] = [groups.index(group_by_iteration[site, i]) for i in iterations]
    return ReplacementTarget(path, groups, group_indices)


def _find_duplicate_call_site(site: CallSite, executed_sites: list[CallSite]) -> CallSite | None:
    """Return the only one of `executed_sites` with the same layer and function as `site`.

    Models often repeat a layer and its activation in a training branch, or in a method that
    returns features. Both call sites must share an activation, or one would never be trained.
    """
    if site.source_layer is None:
        return None
    duplicates = [
        other
        for other in executed_sites
        if other is not site
        and (other.source_layer, other.iteration_count) == (site.source_layer, site.iteration_count)
        and (site.attribute_path or _is_same_function(site.function, other.function))
    ]
    return duplicates[0] if len(duplicates) == 1 else None


def _is_training_duplicate(group: CallGroup, other: CallGroup) -> bool:
    """Return whether `group` repeats the layer and function of `other` in a training branch."""
    call, other_call = group.calls[0], other.calls[0]
    return (
        call.is_training_only
        and not other_call.is_training_only
        and (call.weight_path, call.layout) == (other_call.weight_path, other_call.layout)
        and _is_same_function(group.original, other.original)
    )


def _is_same_function(first: Any, second: Any) -> bool:
    return describe_function(first) == describe_function(second)


def _group_by[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    items_by_key: dict[Any, list[T]] = {}
    for item in items:
        items_by_key.setdefault(get_key(item), []).append(item)
    return items_by_key
