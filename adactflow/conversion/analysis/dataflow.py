"""Track each tensor's channel axis in a forward pass, and how each activation's output is used."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

LINEAR_OPS = {"addmm", "bilinear", "embedding", "linear", "multi_head_attention_forward"}
MATMUL_OPS = {"matmul", "mm", "einsum"}
BATCHED_MATMUL_OPS = {"baddbmm", "bmm"}
CHANNELS_FIRST_OPS = {"batch_norm", "group_norm", "instance_norm"}
POOLING_OP_PREFIXES = ("adaptive_", "mean", "amax")
# These change the channel count, but in the same way for every input.
CHANNEL_RESIZING_OPS = {"cat", "chunk", "concat", "getitem", "glu", "pixel_shuffle", "split"}
# The output of these preserves neither the sign nor the bounds of the input.
RANGE_CHANGING_OPS = {
    "abs", "clamp", "clamp_min", "clip", "exp", "linalg_norm", "linalg_vector_norm", "log_softmax",
    "norm", "pow", "softmax", "square", "std", "std_mean", "var", "var_mean",
}  # fmt: skip
# For each operator, the index of the argument that must be positive, or at least nonzero.
POSITIVE_ARGUMENT_INDEX = {
    **dict.fromkeys(("log", "log1p", "rdiv", "reciprocal", "rsqrt", "rtruediv", "sqrt"), 0),
    **dict.fromkeys(("div", "itruediv", "truediv"), 1),
}


@dataclass(eq=False)
class OutputUsage:
    """How the rest of the forward pass uses the output of one activation call."""

    feeds_weights: bool = False
    feeds_weights_directly: bool = False  # with no other nonlinear function in between
    is_multiplied: bool = False
    must_be_positive: bool = False  # it reaches a logarithm, a root or a denominator
    is_reduced_to_scalar: bool = False  # as the terms of a loss are
    is_read_through_input: bool = False  # the call was in place, and its input was read afterwards


@dataclass(frozen=True)
class TensorInfo:
    """What the operators so far imply about a tensor."""

    channel_axis: int | None = None
    has_fixed_width: bool = False  # the weights of a layer determine the size of `channel_axis`
    is_feature: bool = False  # it derives from the input or a layer, not from parameters alone
    is_pooled: bool = False  # it follows global pooling
    usages: frozenset[OutputUsage] = frozenset()  # of the activations since the last weighted layer
    direct_usages: frozenset[OutputUsage] = frozenset()  # since the last nonlinear function


class _StorageView(NamedTuple):
    """The elements of a storage that a tensor covers. It holds no reference to the tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class DataflowTracker:
    """Derives the `TensorInfo` of each operator's outputs from that of its inputs."""

    def __init__(self) -> None:
        self.infos = WeakTensorKeyDictionary()
        # For each base tensor, the (_StorageView, OutputUsage) of every in-place activation on it.
        self.in_place_writes = WeakTensorKeyDictionary()

    def get_info(self, x: Tensor) -> TensorInfo:
        return self.infos.get(x) or TensorInfo()

    def get_channel_axis(self, x: Tensor) -> int:
        """Return the tracked channel axis of `x`, or else the conventional one for `x.ndim`."""
        axis = self.get_info(x).channel_axis
        if axis is not None:
            return axis
        return 1 if x.ndim >= 4 else x.ndim - 1

    def record_activation(self, x: Tensor, y: Tensor, is_in_place: bool) -> OutputUsage:
        """Record `y = activation(x)`. `y` must be distinct from `x`, even if `is_in_place`."""
        self.record_reads([x])
        info = self.get_info(x)
        usage = OutputUsage()
        self.infos[y] = dataclasses.replace(
            info, usages=info.usages | {usage}, direct_usages=frozenset({usage})
        )
        if is_in_place:
            self.in_place_writes.setdefault(_get_base(x), []).append((_get_view(x), usage))
        return usage

    def record_reads(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            for view, usage in self.in_place_writes.get(_get_base(x), ()):
                usage.is_read_through_input |= _has_overlap(x, view)

    def record_operator(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = collect_tensors((args, kwargs))
        outputs = collect_tensors(result)
        if not inputs or not outputs:
            return
        self.record_reads(inputs)
        tracked = [x for x in inputs if x in self.infos]
        infos = [self.get_info(x) for x in tracked]
        usages = frozenset().union(*(info.usages for info in infos))
        direct_usages = frozenset().union(*(info.direct_usages for info in infos))

        has_parameter = any(isinstance(_get_base(x), nn.Parameter) for x in inputs)
        is_weighted = (
            name in LINEAR_OPS or name.startswith("conv") or (name in MATMUL_OPS and has_parameter)
        )
        is_multiplication = name in ("mul", "imul", "rmul") and len(tracked) > 1
        is_matmul = name in MATMUL_OPS or name in BATCHED_MATMUL_OPS
        # Weights that were batched, masked or cast are neither parameters nor features.
        has_derived_weights = is_matmul and not all(self.get_info(x).is_feature for x in inputs)

        for usage in usages:
            usage.feeds_weights |= is_weighted
            if usage in direct_usages:
                usage.feeds_weights_directly |= is_weighted or has_derived_weights
            usage.is_multiplied |= is_multiplication
            usage.is_reduced_to_scalar |= outputs[0].ndim == 0
        if (index := POSITIVE_ARGUMENT_INDEX.get(name)) is not None:
            for x in collect_tensors(args[index : index + 1]):
                for usage in self.get_info(x).direct_usages:
                    usage.must_be_positive = True

        is_square = is_multiplication and tracked[0] is tracked[1]
        if is_weighted or is_square or name in RANGE_CHANGING_OPS:
            direct_usages = frozenset()
        if is_matmul:  # the last operand determines the size of the last axis
            ends_with_weights = not self.get_info(inputs[-1]).is_feature
            is_layer = has_derived_weights and ends_with_weights and name != "einsum"
        else:
            is_layer = is_weighted or (has_parameter and name.endswith("_norm"))
        # The result of a lookup in a 1-D table has the axes of the indices, not of the table.
        is_lookup = name == "getitem" and inputs[0].ndim == 1 and len(inputs) > 1
        axis_sources = [x for x in tracked if not (is_lookup and x is inputs[0])]
        are_inputs_pooled = bool(infos) and all(info.is_pooled for info in infos)
        for y in outputs:
            axis = self._infer_channel_axis(name, is_weighted, axis_sources, y)
            if axis is None:
                has_fixed_width = False
            elif is_matmul:
                has_fixed_width = is_layer and axis == y.ndim - 1
            else:
                has_fixed_width = is_layer or self._preserves_width(name, tracked, y.shape[axis])
            is_pooling = name.startswith(POOLING_OP_PREFIXES) and axis is not None
            self.infos[y] = TensorInfo(
                channel_axis=axis,
                has_fixed_width=has_fixed_width,
                is_feature=is_weighted or any(info.is_feature for info in infos),
                is_pooled=are_inputs_pooled or (is_pooling and count_positions(y, axis) == 1),
                usages=frozenset() if is_weighted else usages,
                direct_usages=direct_usages,
            )

    def _preserves_width(self, name: str, inputs: list[Tensor], output_width: int) -> bool:
        fixed_inputs = [x for x in inputs if self.get_info(x).has_fixed_width]
        widths = [x.shape[self.get_channel_axis(x)] for x in fixed_inputs]
        return bool(widths) and (output_width in widths or name in CHANNEL_RESIZING_OPS)

    def _infer_channel_axis(
        self, name: str, is_weighted: bool, inputs: list[Tensor], y: Tensor
    ) -> int | None:
        if y.ndim < 2:
            return 0 if y.ndim else None
        if name.startswith("conv") and name[-2].isdigit():  # conv2d has 2 spatial axes
            return y.ndim - 1 - int(name[-2])
        if name in CHANNELS_FIRST_OPS:
            return 1
        if is_weighted:
            return y.ndim - 1
        for x in sorted(inputs, key=Tensor.numel, reverse=True):
            axis = self.get_info(x).channel_axis
            if axis is not None:
                return _map_axis(x, axis, y)
        return None


def collect_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def count_positions(x: Tensor, channel_axis: int | None) -> int:
    """Return the number of pixels or tokens in each sample of `x`."""
    return math.prod(size for axis, size in enumerate(x.shape) if axis not in (0, channel_axis))


def _map_axis(x: Tensor, axis: int, y: Tensor) -> int | None:
    """Return the axis of the output `y` that corresponds to `axis` of the input `x`."""
    same_size_axes = [i for i in range(y.ndim) if y.shape[i] == x.shape[axis]]
    if y._base is not None and y._base is _get_base(x):
        # A view keeps the stride of the channels, however it is permuted or reshaped.
        same_stride_axes = [i for i in same_size_axes if y.stride(i) == x.stride(axis)]
        if len(same_stride_axes) == 1:
            return same_stride_axes[0]
    if y.ndim == x.ndim:
        return axis
    if axis == x.ndim - 1 or y.ndim == 2:
        return y.ndim - 1
    return axis if axis in same_size_axes else max(same_size_axes, default=None)


def _get_base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _get_view(x: Tensor) -> _StorageView:
    return _StorageView(x.shape, x.stride(), int(x.storage_offset()))


def _has_overlap(x: Tensor, view: _StorageView) -> bool:
    """Return whether `x` shares an element with another `view` of its storage."""
    mask = torch.zeros(x.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
    mask.as_strided(*view).fill_(True)
    return bool(mask.as_strided(*_get_view(x)).any())
