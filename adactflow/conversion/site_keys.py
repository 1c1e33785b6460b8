"""Identify a call site by its role in the computation, so that files survive edits of the source.

The keys contain no source text. They do not depend on the names of variables, classes or helper
functions, on how a function is imported, or on expressions that only inspect an activation.
"""

import collections
import dataclasses

from torch import nn

from adactflow.conversion.analysis.call_sites import CallSite, find_call_sites
from adactflow.conversion.analysis.recognition import (
    find_activation_attributes,
    get_label,
    join_path,
)


def compute_site_keys(model: nn.Module, owner_path: str) -> dict[CallSite, list[str]]:
    """Return the unedited call sites in the module at `owner_path`, each with its keys.

    Each key identifies one call site of that module. The most reliable key comes first.
    """
    owner = model.get_submodule(owner_path)
    sites_by_callee = collections.defaultdict(list)
    for site in find_call_sites(owner, find_activation_attributes(owner)):
        if site.owner_path:
            continue
        callee = site.attribute_path or f"{get_label(site.function).lower()}()"
        attribute_path = site.attribute_path and join_path(owner_path, site.attribute_path)
        site = dataclasses.replace(site, owner_path=owner_path, attribute_path=attribute_path)
        sites_by_callee[callee].append(site)
    layer_paths: dict[object, str] = {module: path for path, module in owner.named_modules()}
    return {
        site: [f"{callee} {key}" for key in _list_keys(site, sites, layer_paths)]
        for callee, sites in sites_by_callee.items()
        for site in sites
    }


def _list_keys(site: CallSite, sites: list[CallSite], layer_paths: dict[object, str]) -> list[str]:
    """Return the ways to distinguish `site` among the `sites` that call the same activation."""
    keys = []
    layer = site.source_layer
    if layer in layer_paths and sum(other.source_layer is layer for other in sites) == 1:
        keys.append(f"after {layer_paths[layer]}, among {len(sites)}")
    method_name = site.location.method.name
    method_sites = [other for other in sites if other.location.method.name == method_name]
    position = f"{method_sites.index(site) + 1} of {len(method_sites)}"
    keys.append(f"{position} in {method_name}")
    if len(method_sites) == len(sites):  # the position is unambiguous if the method is renamed
        keys.append(position)
    return keys
