"""Match the activations of two models by role, and within a role by relative depth.

A role is a module path without its numbers, such as "layers.#.mlp.act". Each number is an index at
one level of nesting, such as the stage, the block in the stage, and the call in the block.
"""

import collections
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from adactflow.conversion.replacement import Replacement
from adactflow.errors import UsageError, format_list

NUMBER_PATTERN = re.compile(r"\d+")


@dataclass(frozen=True)
class Site:
    """A hidden activation of a model. Stored sources have these field names."""

    path: str
    function: str | None = None  # the fixed function that is replaced; None if it is not replaced
    block: str | None = None  # the path of the repeated block, if that names its activations

    @classmethod
    def from_replacement(cls, path: str, replacement: Replacement, index: int) -> Self:
        """Return the site of `replacement.specs[index]`, whose attribute is at `path`."""
        parent_path, _, name = path.rpartition(".")
        is_loop = any(len(edit.activation_indices) > 1 for edit in replacement.edits)
        is_in_block = NUMBER_PATTERN.search(parent_path) and not (name.isdecimal() or is_loop)
        return cls(
            path=f"{path}.{index}" if len(replacement.specs) > 1 else path,
            function=replacement.original_descriptions[index],
            block=parent_path if is_in_block else None,
        )


@dataclass(frozen=True)
class _Position:
    site: Site
    role: str
    depths: tuple[Fraction, ...]  # at each level, from 0 for the first index to 1 for the last
    block_size: int | None  # the number of sites of this role in `site.block`


def match_sites(source: Sequence[Site], target: Sequence[Site]) -> dict[Site, Site]:
    """Return the site of `source` for each replaced site of `target`.

    Sites that are not replaced count for the depths, so `where` does not affect the matching.
    """
    replaced = [site for site in target if site.function is not None]
    prefix_pairs = itertools.product(_list_prefixes(source), _list_prefixes(replaced))
    source_prefix, target_prefix = max(
        prefix_pairs,
        key=lambda pair: len(_list_roles(source, pair[0]) & _list_roles(target, pair[1])),
    )
    candidates = _compute_positions(source, source_prefix)
    return {
        position.site: _find_nearest(position, candidates)
        for position in _compute_positions(target, target_prefix)
        if position.site.function is not None
    }


def _list_prefixes(sites: Sequence[Site]) -> list[str]:
    """Return the paths of the modules that may only wrap the network, outermost first."""
    prefixes = [""]
    for names in zip(*(site.path.split(".")[:-1] for site in sites), strict=False):
        if len(set(names)) > 1 or names[0].isdecimal():
            break
        prefixes.append(f"{prefixes[-1]}{names[0]}.")
    return prefixes


def _parse_paths(sites: Iterable[Site], prefix: str) -> dict[Site, tuple[str, tuple[int, ...]]]:
    """Return the role and the indices of each site under `prefix`."""
    parsed = {}
    for site in sites:
        if site.path.startswith(prefix):
            path = site.path.removeprefix(prefix)
            # An attribute with one call has no call index, but may have several in a deeper model.
            path = path if path.rpartition(".")[2].isdecimal() else f"{path}.0"
            indices = tuple(map(int, NUMBER_PATTERN.findall(path)))
            parsed[site] = NUMBER_PATTERN.sub("#", path), indices
    return parsed


def _list_roles(sites: Iterable[Site], prefix: str) -> set[str]:
    return {role for role, _ in _parse_paths(sites, prefix).values()}


def _compute_positions(sites: Iterable[Site], prefix: str) -> list[_Position]:
    parsed = _parse_paths(sites, prefix)
    siblings = collections.defaultdict(set)  # by the role and the indices of the outer levels
    for role, indices in parsed.values():
        for level, index in enumerate(indices):
            siblings[role, indices[:level]].add(index)
    return [
        _Position(
            site,
            role,
            tuple(
                _compute_depth(index, siblings[role, indices[:level]])
                for level, index in enumerate(indices)
            ),
            _count_sites(parsed, role, site.block) if site.block else None,
        )
        for site, (role, indices) in parsed.items()
    ]


def _compute_depth(index: int, sibling_indices: set[int]) -> Fraction:
    if len(sibling_indices) == 1:
        return Fraction(1, 2)
    return Fraction(sorted(sibling_indices).index(index), len(sibling_indices) - 1)


def _count_sites(parsed: Mapping[Site, tuple[str, object]], role: str, block: str) -> int:
    return sum(r == role and site.path.startswith(f"{block}.") for site, (r, _) in parsed.items())


def _find_nearest(target: _Position, positions: Sequence[_Position]) -> Site:
    """Compare the outermost depths first. Of two sites that are equally near, take the earlier."""
    path, function = target.site.path, target.site.function
    hint = "select other activations with `where`, or use another source"
    candidates = [p for p in positions if p.role == target.role]
    if not candidates:
        examples = list({p.role: p.site.path for p in reversed(positions)}.values())
        raise UsageError(
            f"The source has no activation like {path}, only like {format_list(examples)}; {hint}."
        )
    example = candidates[0].site
    candidates = [p for p in candidates if p.site.function in (function, None)]
    if not candidates:
        raise UsageError(
            f"{path} is {function}, but the source's {example.path} was {example.function}; {hint}."
        )
    other_block = candidates[0]
    if target.block_size is not None:
        candidates = [p for p in candidates if p.block_size in (target.block_size, None)]
    if not candidates:
        raise UsageError(
            f"{path} is one of {target.block_size} in its block, but the source's "
            f"{other_block.site.path} is one of {other_block.block_size}; {hint}."
        )
    return min(
        candidates,
        key=lambda p: [(abs(a - b), a) for a, b in zip(p.depths, target.depths, strict=True)],
    ).site
