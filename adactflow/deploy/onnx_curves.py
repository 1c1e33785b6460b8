"""Express piecewise activations in standard ONNX operators, in a form chosen from their values.

A trace has only the shapes of a curve's tables. So the trace records a placeholder node for the
curve, which is replaced afterwards. That is also much faster than tracing the replacement.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from adactflow.activations.piecewise import Piecewise
from adactflow.ops import relu_sum

PLACEHOLDER_DOMAIN = "adactflow"
# From these numbers of knots, ONNX Runtime is faster with a lookup than with a sum of ReLUs.
MIN_LOOKUP_KNOTS = 5
MIN_IMAGE_LOOKUP_KNOTS = 15
MAX_LOOKUP_KNOTS = 256  # the index of a piece is computed as uint8
# The deviation from an even grid, as a fraction of its spacing, that is attributed to rounding.
GRID_TOLERANCE = 1e-5


def add_constant(node: ir.Node, array: Any) -> ir.Value:
    """Return a new initializer in the graph of `node`."""
    assert node.graph is not None
    array = np.asarray(array, order="C")
    tensor = ir.tensor(array)
    name = f"{node.name}/constant_{len(node.graph.initializers)}"
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    node.graph.register_initializer(value)
    return value


class NodeBuilder:
    """Collects the nodes that replace one placeholder."""

    def __init__(self, placeholder: ir.Node) -> None:
        self.placeholder = placeholder
        self.nodes: list[ir.Node] = []
        assert placeholder.inputs[0] is not None
        self.input = placeholder.inputs[0]
        self.output = placeholder.outputs[0]
        self._names = (f"{placeholder.name}/{index}" for index in itertools.count())

    @property
    def shape(self) -> list[int]:
        """The shape of the output, with -1 for a dynamic size."""
        return [size if isinstance(size, int) else -1 for size in self.output.shape or ()]

    def emit(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node, and return its output. An input that is not an `ir.Value` is a constant."""
        values = [
            x if isinstance(x, ir.Value) else add_constant(self.placeholder, x) for x in inputs
        ]
        node = ir.node(operator, values, attributes, name=next(self._names))
        node.outputs[0].name = next(self._names)
        self.nodes.append(node)
        return node.outputs[0]

    def map_rows(
        self, x: ir.Value, channel_dim: int, function: Callable[[ir.Value], ir.Value]
    ) -> ir.Value:
        """Apply `function` to `x` as a matrix with a column for each channel.

        ONNX Runtime runs int8 convolutions with channels last, so there the transposes cancel.
        """
        ndim = len(self.shape)
        channel_dim %= ndim
        order = [*(axis for axis in range(ndim) if axis != channel_dim), channel_dim]
        is_channels_last = channel_dim == ndim - 1
        x = x if is_channels_last else self.emit("Transpose", x, perm=order)
        sizes = [self.shape[axis] for axis in order]
        rows = function(self.emit("Reshape", x, [-1, sizes[-1]]))
        y = self.emit("Reshape", rows, sizes if sizes.count(-1) <= 1 else self.emit("Shape", x))
        return y if is_channels_last else self.emit("Transpose", y, perm=np.argsort(order).tolist())

    def replace_placeholder(self, output: ir.Value) -> None:
        node = self.placeholder
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], self.nodes, node.outputs, [output]
        )


@contextlib.contextmanager
def override_forwards(
    activations: Sequence[Piecewise], forward: Callable[[int, Piecewise, Tensor], Tensor]
) -> Iterator[None]:
    """Make each activation return `forward(index, activation, x)`."""
    for index, activation in enumerate(activations):
        vars(activation)["forward"] = functools.partial(forward, index, activation)
    try:
        yield
    finally:
        for activation in activations:
            del vars(activation)["forward"]


def trace_placeholder(index: int, x: Tensor) -> Tensor:
    operator = f"{PLACEHOLDER_DOMAIN}::Curve"
    return torch.onnx.ops.symbolic(operator, [x], {"index": index}, dtype=x.dtype, shape=x.shape)


def iterate_placeholders(model: ir.Model) -> Iterator[tuple[int, NodeBuilder]]:
    """Yield each placeholder's index, and a builder with which the caller must replace it."""
    for node in [node for node in model.graph.all_nodes() if node.domain == PLACEHOLDER_DOMAIN]:
        yield node.attributes["index"].as_int(), NodeBuilder(node)
    model.opset_imports.pop(PLACEHOLDER_DOMAIN, None)


def find_curves(network: nn.Module) -> list[Piecewise]:
    """Return the activations that `Piecewise.forward` evaluates."""
    return [
        module
        for module in network.modules()
        if isinstance(module, Piecewise) and type(module).forward is Piecewise.forward
    ]


@torch.no_grad()
def trace_float_model(network: nn.Module, trace: Callable[[], ir.Model]) -> ir.Model:
    """Return `trace()`, a model that contains `network`, with fast forms of its curves."""
    activations = [module for module in find_curves(network) if module.tables()[1].ndim == 2]
    tables = [tuple(table.detach().cpu() for table in module.tables()) for module in activations]
    has_lookup_grid = [_is_lookup_grid(knots) for knots, _ in tables]

    def select_lowering(index: int, ndim: int) -> Callable[..., ir.Value] | None:
        knot_count = tables[index][0].shape[1]
        is_image = ndim == 4 and activations[index].channel_dim % 4 == 1
        min_lookup_knots = MIN_IMAGE_LOOKUP_KNOTS if is_image else MIN_LOOKUP_KNOTS
        if has_lookup_grid[index] and knot_count >= min_lookup_knots:
            return _emit_lookup
        return _emit_convolutions if is_image else None

    def trace_activation(index: int, activation: Piecewise, x: Tensor) -> Tensor:
        # The `channel_dim` of a shared curve may be any axis, even one of dynamic size.
        has_channels = x.ndim > 1 and isinstance(x.shape[activation.channel_dim], int)
        if not (x.dtype == torch.float32 and has_channels and select_lowering(index, x.ndim)):
            return Piecewise.forward(activation, x)
        y = trace_placeholder(index, x)
        return y if activation.base is None else y + activation.base(x)

    with override_forwards(activations, trace_activation):
        model = trace()
    for index, builder in iterate_placeholders(model):
        emit_curve = select_lowering(index, len(builder.shape))
        assert emit_curve is not None
        builder.replace_placeholder(emit_curve(builder, activations[index], *tables[index]))
    return model


def _is_lookup_grid(knots: Tensor) -> bool:
    """Return whether all the curves have the same evenly spaced knots, and not too many."""
    grid = torch.linspace(knots[0, 0], knots[0, -1], knots.shape[1], dtype=torch.float64)
    is_even = (knots - grid).abs().max() <= GRID_TOLERANCE * (grid[1] - grid[0])
    return bool(is_even) and len(grid) <= MAX_LOOKUP_KNOTS


def _emit_lookup(
    builder: NodeBuilder, activation: Piecewise, knots: Tensor, values: Tensor
) -> ir.Value:
    """Compute each element's piece from the knot spacing, and gather its slope and intercept."""
    knots, values = knots.double(), values.double()
    slopes = values.diff() / knots.diff()
    intercepts = values[:, :-1] - slopes * knots[:, :-1]
    spacing = knots.diff().mean().item()
    first_center = knots[0, :2].mean().item()
    channel_count = builder.shape[activation.channel_dim]

    def emit_rows(x: ir.Value) -> ir.Value:
        emit = builder.emit
        # Unlike Cast, QuantizeLinear gives a valid index for any input, even NaN.
        shifted = emit("Sub", x, np.float32(first_center))
        piece = emit("QuantizeLinear", shifted, np.float32(spacing), np.uint8(0))
        piece = emit("Clip", piece, np.uint8(0), np.uint8(slopes.shape[1] - 1))
        piece = emit("Cast", piece, to=ir.DataType.INT32)
        slope, intercept = (
            emit("GatherElements", table.float().T.expand(-1, channel_count), piece, axis=0)
            for table in (slopes, intercepts)
        )
        return emit("Add", emit("Mul", slope, x), intercept)

    return builder.map_rows(builder.input, activation.channel_dim, emit_rows)


def _emit_convolutions(
    builder: NodeBuilder, activation: Piecewise, knots: Tensor, values: Tensor
) -> ir.Value:
    """Emit the convolutions that `relu_sum` traces for an image, with constant weights."""
    image = builder.input
    channel_count = builder.shape[1]

    def emit_convolution(x: ir.Value, *parameters: Tensor) -> ir.Value:
        weight, *bias = (parameter.float().expand(channel_count) for parameter in parameters)
        return builder.emit("Conv", x, weight.reshape(-1, 1, 1, 1), *bias, group=channel_count)

    curve = relu_sum.ReluSum.from_knot_values(knots.double(), values.double())
    y = emit_convolution(image, curve.slope, curve.intercept)
    for sign, weights, biases in relu_sum.nest_relus(curve):
        nested = None
        for weight, bias in zip(weights, biases, strict=True):
            line = emit_convolution(image, weight, bias)
            nested = builder.emit("Relu", builder.emit("Add", line, nested) if nested else line)
        assert nested is not None
        y = builder.emit("Add", emit_convolution(nested, sign), y)
    return y
