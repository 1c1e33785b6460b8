"""The factory of the `reuse` activation."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from adactflow.activations.fixed_functions import ActivationFn
from adactflow.conversion.replacement import ActivationSpec, Replacement, SiteAwareFactory
from adactflow.conversion.serialization import strip_wrapper_names
from adactflow.errors import UsageError
from adactflow.plugins import protocols, registry
from adactflow.reuse.curves import Curve
from adactflow.reuse.matching import Site, match_sites
from adactflow.reuse.sources import decode_source, encode_source, get_first_curve, read_source


class ReuseFactory(SiteAwareFactory):
    """The curves that another model has learned. It may have another width or depth.

    Each activation gets the curve with the same role, at the nearest relative depth.

    Args:
        source: A run's checkpoint or a file of curves, or from Python a converted model or a Run.
        trainable: Train the curves further. If false, they are fixed.
    """

    def __call__(
        self, channels: int, source: Any, trainable: bool = True, channel_dim: int = 1
    ) -> nn.Module:
        """Build the first curve of `source`. In a conversion, each site's source has only one."""
        if not isinstance(trainable, bool):
            raise UsageError(f"trainable must be true or false, got {trainable!r}.")
        return get_first_curve(decode_source(source)).build_module(channels, channel_dim, trainable)

    def arguments_to_match(
        self, function: ActivationFn, arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Give the curve the base or the initial function that it took from the source's model."""
        ((site, curve),) = decode_source(arguments["source"]).items()
        assert curve is not None
        factory = registry.load_plugin("activation", curve.activation)
        function = copy.deepcopy(function)  # the curve may hold values for a base's parameters
        matched = protocols.get_matching_arguments(factory, function, curve.arguments)
        curve = dataclasses.replace(curve, arguments=matched)
        return arguments | {"source": encode_source({site: curve})}

    def embed_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in arguments.items() if name != "source"}
        return others | {"source": encode_source(read_source(arguments["source"]))}

    def assign_arguments(
        self,
        arguments: Mapping[str, Any],
        replacements: Mapping[str, Replacement],
        unselected_paths: Sequence[str],
    ) -> dict[str, Replacement]:
        source = read_source(arguments["source"])
        sites = {
            (path, index): Site.from_replacement(strip_wrapper_names(path), replacement, index)
            for path, replacement in replacements.items()
            for index, spec in enumerate(replacement.specs)
            if spec is not None
        }
        unselected_sites = [Site(strip_wrapper_names(path)) for path in unselected_paths]
        matches = match_sites(list(source), [*sites.values(), *unselected_sites])
        if not any(source[match] for match in matches.values()):
            site, match = next(iter(matches.items()))
            raise UsageError(
                f"The source has no curve for a selected activation: {site.path} corresponds to "
                f"{match.path}, which was fixed. Select other activations with `where`."
            )

        def assign_curve(path: str, index: int) -> ActivationSpec | None:
            if (spec := replacements[path].specs[index]) is None:
                return None
            site = sites[path, index]
            if (curve := source[matches[site]]) is None:
                return None
            _check_width(curve, matches[site], site, spec.channels)
            return spec._replace(
                arguments={"source": encode_source({matches[site]: curve})},
                description=f"{curve.activation} from {matches[site].path}",
            )

        return {
            path: dataclasses.replace(
                replacement,
                arguments={name: value for name, value in arguments.items() if name != "source"},
                specs=[assign_curve(path, index) for index in range(len(replacement.specs))],
            )
            for path, replacement in replacements.items()
        }


def _check_width(curve: Curve, source_site: Site, site: Site, channels: int) -> None:
    if curve.channels not in (None, 1, channels):
        raise UsageError(
            f"The source's {source_site.path} has a curve for each of {curve.channels} channels, "
            f"but {site.path} has {channels}; train the source with shared curves, as with "
            "activation_args {shared: true}."
        )


reuse = ReuseFactory()
