"""Select and rename saved curves for a model that has another task head, or none."""

import itertools
from collections.abc import Iterable

from torch import nn

from adactflow.conversion.curves_file import CurvesFile
from adactflow.conversion.serialization import get_weight_shapes
from adactflow.errors import UsageError


def adapt_curves_to_model(curves: CurvesFile, model: nn.Module) -> CurvesFile:
    """Return the part of `curves` that belongs to layers of `model`, under their paths there."""
    if curves.model_class_name in [cls.__name__ for cls in type(model).__mro__]:
        return curves
    weight_shapes = get_weight_shapes(model)
    old_prefix, new_prefix = _find_backbone_prefixes(curves, weight_shapes)
    module_paths = {path for path, _ in model.named_modules(remove_duplicate=False)}

    def rename_path(path: str) -> str | None:
        """Return the path of a saved activation in `model`, or None if `model` lacks its layer."""
        if path.startswith(old_prefix):
            path = new_prefix + path.removeprefix(old_prefix)
            return path if path.rpartition(".")[0] in module_paths else None
        # Another head may have modules of the same name, so the weights around it must be the same.
        saved_names: set[str] = set()
        prefix = f"{path}."
        while not saved_names:
            prefix = prefix[:-1].rpartition(".")[0] + "." if prefix.count(".") > 1 else ""
            saved_names = _filter_names(curves.weight_shapes, prefix)
        return path if saved_names == _filter_names(weight_shapes, prefix) else None

    replacements = curves.conversion["replacements"]
    new_paths = {item["path"]: new for item in replacements if (new := rename_path(item["path"]))}
    conversion = curves.conversion | {
        "replacements": [
            item | {"path": new_paths[item["path"]]}
            for item in replacements
            if item["path"] in new_paths
        ],
        "left": [
            (new, reason)
            for path, reason in curves.conversion["left"]
            if (new := rename_path(path))
        ],
    }
    tensors = {
        new + key.removeprefix(old): tensor
        for old, new in new_paths.items()
        for key, tensor in curves.tensors.items()
        if key.startswith(f"{old}.")
    }
    return curves._replace(conversion=conversion, tensors=tensors)


def _find_backbone_prefixes(
    curves: CurvesFile, weight_shapes: dict[str, list[int]]
) -> tuple[str, str]:
    """Return the prefixes, in the file and in the model, under which the most weights are equal."""

    def count_equal_weights(prefixes: tuple[str, str]) -> int:
        old, new = prefixes
        return sum(
            weight_shapes.get(new + name.removeprefix(old)) == curves.weight_shapes[name]
            for name in _filter_names(curves.weight_shapes, old)
        )

    candidates = itertools.product(*map(_list_prefixes, (curves.weight_shapes, weight_shapes)))
    prefixes = max(((old, new) for old, new in candidates if old or new), key=count_equal_weights)
    if not count_equal_weights(prefixes):
        raise UsageError(
            f"{curves.path} is for a {curves.model_class_name}, which has no weights in common "
            "with model_class."
        )
    return prefixes


def _list_prefixes(names: Iterable[str]) -> list[str]:
    """Return the prefix of each top-level module, and last the empty prefix."""
    return [*dict.fromkeys(f"{name.partition('.')[0]}." for name in names), ""]


def _filter_names(names: Iterable[str], prefix: str) -> set[str]:
    return {name for name in names if name.startswith(prefix)}
