"""The normalization layers of timm and torchvision that fusion supports.

A layer is identified by the qualified name of its `forward`. That avoids importing its library,
and excludes subclasses that override `forward`.
"""

BATCH_NORM_FORWARDS = {"timm.layers.norm_act.BatchNormAct2d.forward"}
FROZEN_NORM_FORWARDS = {
    "timm.layers.norm_act.FrozenBatchNormAct2d.forward",
    "torchvision.ops.misc.FrozenBatchNorm2d.forward",
}
# After normalizing, `forward` calls these children in order, if the layer has them.
NORM_CHILD_NAMES = ("drop", "act")


def is_norm_forward(function: object) -> bool:
    return _get_qualified_name(function) in BATCH_NORM_FORWARDS | FROZEN_NORM_FORWARDS


def is_frozen_norm_forward(function: object) -> bool:
    return _get_qualified_name(function) in FROZEN_NORM_FORWARDS


def _get_qualified_name(function: object) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
