"""Open the optimizer pickles and state dicts of releases up to 0.8."""

from typing import Any

NEW_ATTRIBUTE_NAMES = {
    "trained": "trainable_parameters",
    "size": "parameter_count",
    "bypass": "bypass_network",
    "layer": "output_layer_path",
    "as_published": "is_paper_preset",
    "_last_passes": "_last_pass_count",
    "_penalty": "_initial_penalty",
    "_may_ease": "_can_reduce_penalty",
}


def upgrade_pickled_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the instance attributes of a pickled optimizer under their present names."""
    if "trainable_parameters" in attributes:
        return attributes
    return {NEW_ATTRIBUTE_NAMES.get(name, name): value for name, value in attributes.items()}


def upgrade_anneal_memory(memory: dict[str, Any]) -> None:
    """Clear a state of release 0.5 or earlier, so that training continues from the weights.

    Releases up to 0.8 also kept some training rows, which are removed.
    """
    memory.pop("sample", None)
    memory.get("best", {}).setdefault("slopes", 0)  # They did not continue trends.
    if "schedule" not in memory:
        memory.clear()
