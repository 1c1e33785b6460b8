"""Quantize a model to int8 with ONNX Runtime's quantizer, with a lookup table for each curve.

A quantized tensor has one scale, so a channel with a wide range leaves few levels for the others.
A table can read and write each channel at a scale of its own. Where convolutions are adjacent to
it, their weights absorb those scales.
"""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxruntime import quantization
from torch import Tensor, nn

from adactflow.activations.inspection import hook_activation_inputs
from adactflow.activations.piecewise import Piecewise
from adactflow.deploy import onnx_curves
from adactflow.deploy.onnx_curves import NodeBuilder
from adactflow.errors import UsageError

MAX_LEVEL = 255
# The quantizer's `reduce_range`. Larger weights overflow the 16-bit sums of x86 CPUs without VNNI.
MAX_WEIGHT_LEVEL = 64
# New data exceeds the observed range of one channel more often than that of a whole tensor. So the
# range is extended at each end, by this fraction of its width or of the median width if greater.
RANGE_MARGIN = 0.15
SAMPLE_ROWS = 8
WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")
# These return float32, so that logits and the residual stream of a transformer are not rounded.
FLOAT_OUTPUT_OPERATORS = ("Gemm", "MatMul")
# These are quantized only if their inputs already are.
PROPAGATING_OPERATORS = ("Add", "Clip", "Concat", "Relu")
# ONNX Runtime runs these in int8 between quantized neighbors. They are not given to the quantizer,
# which loops forever if their input is dequantized already, as the output of a table is.
POOLING_OPERATORS = ("AveragePool", "MaxPool")


class ObservedInputs(NamedTuple):
    """What an activation received during calibration."""

    low: Tensor  # (channels, 1)
    high: Tensor
    sample: Tensor  # the first `SAMPLE_ROWS` rows


class Uint8Format(NamedTuple):
    """The parameters of QuantizeLinear and DequantizeLinear."""

    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def from_values(cls, values: Tensor) -> "Uint8Format":
        low, high = min(values.min().item(), 0.0), max(values.max().item(), 0.0)
        scale = (high - low) / MAX_LEVEL or 1.0
        return cls(np.float32(scale), np.uint8(round(-low / scale)))

    def quantize(self, values: Tensor) -> Tensor:
        levels = (values / float(self.scale)).round() + int(self.zero_point)
        return levels.clamp(0, MAX_LEVEL).to(torch.uint8)


@torch.no_grad()
def trace_int8_model(
    module: nn.Module, trace: Callable[[], ir.Model], batches: Sequence[Tensor]
) -> ir.Model:
    """Return `trace()`, the model of `module`, quantized for the ranges that `batches` give."""
    observed = _observe_inputs(module, batches)
    activations = onnx_curves.find_curves(module)

    def trace_activation(index: int, _: Piecewise, x: Tensor) -> Tensor:
        return onnx_curves.trace_placeholder(index, x.float()).to(x.dtype)

    with onnx_curves.override_forwards(activations, trace_activation):
        model = trace()
    nodes = _select_quantized_nodes(model.graph)
    formats: dict[ir.Value, Uint8Format] = {}
    for index, builder in onnx_curves.iterate_placeholders(model):
        activation = activations[index]
        inputs = observed[activation, builder.shape[activation.channel_dim]]
        formats |= _replace_with_table(builder, activation, inputs)
    for node in nodes:
        if node.op_type == "Conv":
            _set_constant(node, 1, _round_kernels(_get_constant(node, 1)))
    model = _run_quantizer(RemoveUnusedNodesPass()(model).model, nodes, formats, batches)
    _bypass_round_trips(model.graph)
    return RemoveUnusedNodesPass()(model).model


def _observe_inputs(
    module: nn.Module, batches: Iterable[Tensor]
) -> dict[tuple[nn.Module, int], ObservedInputs]:
    """Return the inputs by activation and channel count, which can vary for a shared curve."""
    observed: dict[tuple[nn.Module, int], ObservedInputs] = {}

    def observe_input(path: str, activation: nn.Module, x: Tensor) -> None:
        if not isinstance(activation, Piecewise):
            return
        rows = x.movedim(activation.channel_dim, -1).flatten(0, -2)
        low, high = rows.amin(0)[:, None].double(), rows.amax(0)[:, None].double()
        key = activation, len(low)
        old = observed.get(key) or ObservedInputs(low, high, x[:SAMPLE_ROWS].clone())
        observed[key] = old._replace(low=low.minimum(old.low), high=high.maximum(old.high))

    with hook_activation_inputs(module, observe_input):
        for batch in batches:
            module(batch)
    return observed


def _select_quantized_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the layers with constant weights, and the operators that connect their results."""
    layers = list(filter(_is_layer, graph))
    if not layers:
        raise UsageError(
            "The model has no convolution or linear layer that ONNX Runtime can quantize to int8."
        )
    if len(layers) > 1 and layers[-1].op_type in FLOAT_OUTPUT_OPERATORS:
        layers.pop()  # the head is cheap, and no later layer averages its errors
    nodes = []
    quantized_values: set[ir.Value | None] = set()
    for node in graph:
        operands = set(node.inputs[:1] if node.op_type == "Clip" else node.inputs)
        has_quantized_inputs = operands <= quantized_values
        if node.domain == onnx_curves.PLACEHOLDER_DOMAIN or (
            node.op_type in POOLING_OPERATORS and has_quantized_inputs
        ):
            quantized_values.update(node.outputs)
        elif node in layers or (node.op_type in PROPAGATING_OPERATORS and has_quantized_inputs):
            nodes.append(node)
            if node.op_type not in FLOAT_OUTPUT_OPERATORS:
                quantized_values.update(node.outputs)
    return nodes


def _is_layer(node: ir.Node) -> bool:
    return node.op_type in WEIGHTED_OPERATORS and all(
        value is None or (value.const_value is not None and value.dtype == ir.DataType.FLOAT)
        for value in node.inputs[1:]
    )


def _is_convolution(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "Conv" and _is_layer(node)


def _replace_with_table(
    builder: NodeBuilder, activation: Piecewise, observed: ObservedInputs
) -> dict[ir.Value, Uint8Format]:
    """Replace a placeholder with 256 outputs for each channel.

    Return the formats that the quantizer must give to adjacent values.
    """
    x = builder.input
    producer = x.producer()
    pool_attributes = _absorb_max_pool(builder, activation, observed.sample)
    consumers = builder.output.consumers()
    is_channels_first = activation.channel_dim % len(builder.shape) == 1
    widths = observed.high - observed.low
    margins = RANGE_MARGIN * widths.clamp(min=widths.median().item() or 1.0)
    low, high = observed.low - margins, observed.high + margins
    levels = torch.arange(MAX_LEVEL + 1, dtype=torch.float64)

    if is_channels_first and producer and _is_convolution(producer) and len(x.uses()) == 1:
        input_format = Uint8Format(np.float32(1), np.uint8(0))
        steps = (high - low) / MAX_LEVEL
        _rescale_output_channels(producer, low[:, 0].numpy(), steps[:, 0].numpy())
        points = low + steps * levels
    else:
        input_format = Uint8Format.from_values(torch.cat([observed.low, observed.high]))
        points = (levels - int(input_format.zero_point)) * float(input_format.scale)
        points = points.expand(len(low), -1)
    values = _evaluate_table(activation, points)
    if is_channels_first and consumers and all(map(_is_convolution, consumers)):
        reachable = _evaluate_table(activation, points.clamp(low, high))
        scales = reachable.abs().amax(1, keepdim=True)
        scales = scales.clamp(min=RANGE_MARGIN * scales.median().item() or 1.0)
        for consumer in consumers:
            _rescale_input_channels(consumer, scales[:, 0].numpy())
        output_format = Uint8Format.from_values(reachable / scales)
        values = values / scales
    else:
        reachable = _evaluate_table(activation, points.clamp(observed.low, observed.high))
        output_format = Uint8Format.from_values(reachable)

    def emit_rows(rows: ir.Value) -> ir.Value:
        indices = builder.emit("Cast", rows, to=ir.DataType.INT32)
        return builder.emit("GatherElements", output_format.quantize(values).T, indices, axis=0)

    quantized = builder.emit("QuantizeLinear", x, *input_format)
    if pool_attributes:
        quantized = builder.emit("MaxPool", quantized, **pool_attributes)
    y = builder.map_rows(quantized, activation.channel_dim, emit_rows)
    y = builder.emit("DequantizeLinear", y, *output_format)
    builder.replace_placeholder(y)
    pooled = [node.outputs[0] for node in consumers if node.op_type == "MaxPool"]
    return {x: input_format, **dict.fromkeys(pooled, output_format)}


def _absorb_max_pool(builder: NodeBuilder, activation: Piecewise, sample: Tensor) -> dict[str, Any]:
    """Merge a following max pooling into the placeholder, if it can run before the curve.

    That saves most of the lookups. It is exact only for an increasing curve, so it is done only if
    the RMS error on `sample` is below one int8 level. Return the pooling's attributes, or {}.
    """
    consumers = builder.output.consumers()
    if [node.op_type for node in consumers] != ["MaxPool"] or sample.ndim != 4:
        return {}
    (pool,) = consumers
    if activation.channel_dim % 4 != 1 or any(value.uses() for value in pool.outputs[1:]):
        return {}
    attributes = {name: attribute.value for name, attribute in pool.attributes.items()}
    window = np.minimum(attributes["kernel_shape"], sample.shape[2:]).tolist()
    expected = F.max_pool2d(activation(sample), window)
    errors = activation(F.max_pool2d(sample, window)) - expected
    if errors.square().mean().sqrt() > Uint8Format.from_values(expected).scale:
        return {}
    builder.output.shape = pool.outputs[0].shape
    pool.outputs[0].replace_all_uses_with(builder.output)
    assert pool.graph is not None
    pool.graph.remove(pool, safe=True)
    return attributes


def _evaluate_table(activation: Piecewise, points: Tensor) -> Tensor:
    """Evaluate `points` of shape (input channels, levels), even if the curve is shared."""
    rows = points.to(activation.tables()[0]).reshape(activation.channels, -1)
    return activation.curves(rows).reshape(points.shape).double()


def _rescale_output_channels(
    convolution: ir.Node, offsets: NDArray[Any], scales: NDArray[Any]
) -> None:
    """Make `convolution` return `(y - offsets) / scales` in place of `y`."""
    convolution.resize_inputs(3)
    weight = _get_constant(convolution, 1)
    bias = 0.0 if convolution.inputs[2] is None else _get_constant(convolution, 2)
    _set_constant(convolution, 1, (weight.T / scales).T)
    _set_constant(convolution, 2, (bias - offsets) / scales)


def _rescale_input_channels(convolution: ir.Node, scales: NDArray[Any]) -> None:
    """Make `convolution` take `x / scales` in place of `x`."""
    weight = _get_constant(convolution, 1)
    group_count = convolution.attributes.get_int("group", 1)
    grouped = weight.reshape(group_count, len(weight) // group_count, weight.shape[1], -1)
    rescaled = grouped * scales.reshape(group_count, 1, -1, 1)
    _set_constant(convolution, 1, rescaled.reshape(weight.shape))


def _round_kernels(weight: NDArray[Any]) -> NDArray[Any]:
    """Round `weight` to the quantizer's levels, such that each kernel's errors nearly cancel.

    Adjacent pixels are similar, so the sum of a kernel's errors matters more than each error. As in
    SQuant (Guo et al.), the weights nearest to halfway between two levels round the other way.
    """
    kernels = weight.reshape(*weight.shape[:2], -1)
    steps = np.abs(kernels).max((1, 2), keepdims=True) / MAX_WEIGHT_LEVEL
    scaled = kernels / np.where(steps > 0, steps, 1)
    errors = scaled - scaled.round()
    deficits = errors.sum(2, keepdims=True).round()
    ranks = (-np.sign(deficits) * errors).argsort(2).argsort(2)
    levels = scaled.round() + np.sign(deficits) * (ranks < np.abs(deficits))
    return (levels * steps).reshape(weight.shape)


def _get_constant(node: ir.Node, index: int) -> NDArray[Any]:
    value = node.inputs[index]
    assert value is not None
    assert value.const_value is not None
    return value.const_value.numpy()


def _set_constant(node: ir.Node, index: int, array: NDArray[Any]) -> None:
    """Give `node` a new float32 input, since other nodes may share the current one."""
    node.replace_input_with(index, onnx_curves.add_constant(node, array.astype(np.float32)))


class _BatchReader(quantization.CalibrationDataReader):
    def __init__(self, input_name: str | None, batches: Iterable[Tensor]) -> None:
        self.feeds = ({input_name: batch.numpy()} for batch in batches)

    def get_next(self) -> dict[str | None, NDArray[Any]] | None:
        return next(self.feeds, None)


def _run_quantizer(
    model: ir.Model,
    nodes: list[ir.Node],
    formats: dict[ir.Value, Uint8Format],
    batches: Iterable[Tensor],
) -> ir.Model:
    overrides = {
        value.name: [{"scale": np.array(scale), "zero_point": np.array(zero_point)}]
        for value, (scale, zero_point) in formats.items()
    }
    proto = ir.to_proto(model)
    # The exporter has inferred the shapes and folded the norms, as the preprocessing step would.
    quantization.quant_utils.add_pre_process_metadata(proto)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        quantization.quantize_static(
            proto,
            path,
            _BatchReader(model.graph.inputs[0].name, batches),
            nodes_to_quantize=[node.name for node in nodes],
            op_types_to_quantize=[*WEIGHTED_OPERATORS, *PROPAGATING_OPERATORS],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
            extra_options={
                "TensorQuantOverrides": overrides,
                "OpTypesToExcludeOutputQuantization": list(FLOAT_OUTPUT_OPERATORS),
            },
        )
        return ir.load(path)


def _bypass_round_trips(graph: ir.Graph) -> None:
    """Connect tables and layers directly, where a QuantizeLinear undoes a DequantizeLinear."""
    for node in graph:
        for producer in node.predecessors():
            if (producer.op_type, node.op_type) == ("DequantizeLinear", "QuantizeLinear") and all(
                np.array_equal(_get_constant(producer, i), _get_constant(node, i)) for i in (1, 2)
            ):
                assert producer.inputs[0] is not None
                node.outputs[0].replace_all_uses_with(producer.inputs[0])
