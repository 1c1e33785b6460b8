"""Create the launcher of a pass on a GPU."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.runtime import driver

from adactflow.ops.backends import BackendUnavailableError
from adactflow.ops.cuda import integration, norm, reduction
from adactflow.ops.cuda.kernel import piecewise_kernel
from adactflow.ops.cuda.tiling import CudaTiling, compute_tiling
from adactflow.ops.operands import (
    ChannelLayout,
    KernelSpec,
    OperatorOptions,
    PassLauncher,
    PassName,
    TableStrides,
    TensorTuple,
)

REDUCTION_TILE_SIZE = 4096
REDUCTION_WARPS = 16  # with 8, a thread would spill registers on sm_80
# With fewer outputs, a reduction program takes fewer channels, so that there are enough programs.
MIN_OUTPUTS_FOR_WIDE_TILES = 1024
INTEGRATION_TILE_SIZE = 512
INTEGRATION_WARPS = 4
# The passes of the norm are tiled like a linear curve of this many pieces, for long enough chunks.
NORM_TILING_PIECES = 8
# Triton builds its launcher with a C compiler, and raises a plain RuntimeError if there is none.
NO_COMPILER_MESSAGE = "Failed to find C compiler"


class BoundKernel:
    """A Triton kernel with a fixed grid and fixed trailing `arguments`, called with its tensors.

    Triton takes several times as long to look up a compiled kernel as to launch it. The lookup
    therefore runs once for each alignment of the tensors, and later calls use the compiled `run`.
    """

    def __init__(self, kernel: Any, program_count: int, warp_count: int, *arguments: Any) -> None:
        self.kernel = kernel
        self.program_count = program_count
        self.warp_count = warp_count
        self.arguments = arguments
        self.compiled_by_alignment: dict[tuple[bool, ...], tuple[Any, ...]] = {}

    def __call__(self, *tensors: Tensor | None) -> None:
        """Launch the kernel on `tensors`, which must be on the current device."""
        addresses = [0 if t is None else t.data_ptr() for t in tensors]
        alignment = tuple([address % 16 == 0 for address in addresses])
        compiled = self.compiled_by_alignment.get(alignment)
        if compiled is None:
            self._compile_and_launch(tensors, alignment)
            return
        run, get_stream, device, function, metadata = compiled
        # The three Nones are the launch metadata and the hooks for Triton's profiler.
        run(
            self.program_count, 1, 1, get_stream(device), function, metadata, None, None, None,
            *addresses, *self.arguments,
        )  # fmt: skip

    def _compile_and_launch(self, tensors: TensorTuple, alignment: tuple[bool, ...]) -> None:
        try:
            compiled = self.kernel[(self.program_count,)](
                *tensors, *self.arguments, num_warps=self.warp_count, enable_fp_fusion=True
            )
        except RuntimeError as error:
            if NO_COMPILER_MESSAGE not in str(error):
                raise
            raise BackendUnavailableError(f"Triton needs a C compiler ({error})") from error
        if compiled is not None:  # the interpreter compiles nothing
            self.compiled_by_alignment[alignment] = (
                compiled.run, driver.active.get_current_stream, driver.active.get_current_device(),
                compiled.function, compiled.packed_metadata,
            )  # fmt: skip


def create_launcher(
    pass_name: PassName, tensors: TensorTuple, spec: KernelSpec | None, options: OperatorOptions
) -> PassLauncher:
    """Bind every argument of the kernels of a pass, except for the tensors."""
    x = tensors[0]
    layout = ChannelLayout.from_tensor(x, options.channel_dim)
    if spec is not None:
        create = (
            _create_integral_launcher if spec.table_form == "integral" else _create_curve_launcher
        )
        launch = create(pass_name == "backward", x.itemsize, layout, spec, options.eps)
    elif pass_name == "statistics":
        launch = _create_statistics_launcher(x.itemsize, layout, options.momentum)
    else:
        launch = _create_norm_backward_launcher(x.itemsize, layout, options.eps)
    if torch.cuda.device_count() < 2:
        return launch
    device = x.get_device()

    def launch_on_device(tensors: TensorTuple) -> None:
        # Triton launches on the current device, regardless of the device of the tensors.
        with torch.cuda.device(device):
            launch(tensors)

    return launch_on_device


def _create_curve_launcher(
    is_backward: bool, itemsize: int, layout: ChannelLayout, spec: KernelSpec, eps: float
) -> PassLauncher:
    piece_count, term_count, strides = spec.piece_count, spec.term_count, spec.strides
    has_knot_values = spec.table_form == "knot_values"
    has_base = spec.base is not None
    operand_count = sum((spec.has_norm, spec.has_residual, spec.has_gate))
    tiling = compute_tiling(
        layout, itemsize, piece_count, term_count, is_backward, has_base, operand_count
    )
    knot_strides = strides.knot_channel_stride, strides.knot_stride
    run_kernel = BoundKernel(
        piecewise_kernel, tiling.program_count, tiling.warp_count,
        *tiling.indexing, tiling.group_size, tiling.pieces_per_origin,
        piece_count, term_count, has_knot_values, spec.base, *knot_strides,
        strides.coefficient_channel_stride, strides.piece_stride, strides.term_stride, eps,
    )  # fmt: skip

    def launch_forward(tensors: TensorTuple) -> None:
        x, knots, table, start, _, *fused_operands, y = tensors
        run_kernel(x, knots, table, start, *fused_operands, None, y, None, None, None)

    if not is_backward:
        return launch_forward

    curve_entries = piece_count * term_count
    norm_entries = 2 * cdiv(piece_count, tiling.group_size) if spec.has_norm else 0
    partials_shape = tiling.chunk_count, curve_entries + norm_entries, tiling.width
    output_count = (piece_count + 1 if has_knot_values else curve_entries) + min(norm_entries, 2)
    program_count, sizes = _tile_reduction(tiling, output_count)
    reduce_partials = BoundKernel(
        reduction.reduce_gradients_kernel, program_count, REDUCTION_WARPS,
        *sizes, curve_entries, norm_entries, has_knot_values, *knot_strides,
    )  # fmt: skip

    def launch_backward(tensors: TensorTuple) -> None:
        x, knots, table, start, _, *operands, grad_table, _, grad_weight, grad_bias = tensors
        partials = knots.new_empty(partials_shape)
        run_kernel(x, knots, table, start, *operands, partials)
        reduce_partials(partials, knots, grad_table, grad_weight, grad_bias)

    return launch_backward


def _create_integral_launcher(
    is_backward: bool, itemsize: int, layout: ChannelLayout, spec: KernelSpec, eps: float
) -> PassLauncher:
    """Return a launcher that integrates the table to polynomials, and then runs their pass."""
    channel_count = layout.channel_count
    piece_count, term_count, strides = spec.piece_count, spec.term_count, spec.strides
    table_strides = TableStrides(1, channel_count, 1, term_count * channel_count, channel_count)
    polynomial_spec = spec._replace(table_form="polynomials", strides=table_strides)
    launch_curve = _create_curve_launcher(is_backward, itemsize, layout, polynomial_spec, eps)
    rows = next_power_of_2(piece_count + 1)
    columns = cdiv(INTEGRATION_TILE_SIZE, rows)
    shared_arguments = (
        cdiv(channel_count, columns), INTEGRATION_WARPS, channel_count, piece_count, term_count,
        rows, columns, strides.knot_channel_stride, strides.knot_stride,
    )  # fmt: skip
    integrate = BoundKernel(
        integration.integrate_kernel, *shared_arguments,
        strides.coefficient_channel_stride, strides.piece_stride, strides.derivative_channel_stride,
    )  # fmt: skip
    backpropagate = BoundKernel(integration.integrate_backward_kernel, *shared_arguments)

    def launch(tensors: TensorTuple) -> None:
        x, knots, coefficients, start, derivatives, *other_tensors = tensors
        padded_knots = knots.new_empty((piece_count + 1, channel_count))
        table = knots.new_empty((piece_count, term_count, channel_count))
        integrate(knots, coefficients, start, derivatives, padded_knots, table)
        inputs = x, padded_knots, table, None, None
        if is_backward:
            *operands, grad_coefficients, grad_derivatives, grad_weight, grad_bias = other_tensors
            grad_table = torch.empty_like(table)
            launch_curve((*inputs, *operands, grad_table, None, grad_weight, grad_bias))
            backpropagate(knots, grad_table, grad_coefficients, grad_derivatives)
        else:
            launch_curve((*inputs, *other_tensors))

    return launch


def _create_statistics_launcher(
    itemsize: int, layout: ChannelLayout, momentum: float
) -> PassLauncher:
    tiling = compute_tiling(layout, itemsize, NORM_TILING_PIECES, term_count=2, is_backward=True)
    partials_shape = tiling.chunk_count, 2, tiling.width
    run_kernel = _bind_norm_kernel(norm.statistics_kernel, tiling, *tiling.indexing)
    program_count, sizes = _tile_reduction(tiling, output_count=1)
    reduce_partials = BoundKernel(
        reduction.reduce_statistics_kernel, program_count, REDUCTION_WARPS,
        float(momentum), layout.outer_size * layout.inner_size, layout.inner_size, *sizes,
    )  # fmt: skip

    def launch(tensors: TensorTuple) -> None:
        x = tensors[0]
        partials = x.new_empty(partials_shape, dtype=torch.float64)
        run_kernel(x, partials)
        reduce_partials(partials, *tensors)

    return launch


def _create_norm_backward_launcher(
    itemsize: int, layout: ChannelLayout, eps: float
) -> PassLauncher:
    tiling = compute_tiling(layout, itemsize, NORM_TILING_PIECES, term_count=2, is_backward=False)
    count = layout.outer_size * layout.inner_size
    run_kernel = _bind_norm_kernel(norm.norm_backward_kernel, tiling, count, *tiling.indexing, eps)
    return lambda tensors: run_kernel(*tensors)


def _bind_norm_kernel(kernel: Any, tiling: CudaTiling, *arguments: Any) -> BoundKernel:
    """Bind a `kernel` of the norm, whose grid has no groups of pieces."""
    program_count = tiling.chunk_count * cdiv(tiling.width, tiling.indexing.columns)
    return BoundKernel(kernel, program_count, tiling.warp_count, *arguments)


def _tile_reduction(tiling: CudaTiling, output_count: int) -> tuple[int, tuple[int, ...]]:
    """Return the program count and the size arguments, for `output_count` outputs per channel."""
    columns_per_curve = tiling.indexing.columns_per_curve
    channel_count = tiling.width // columns_per_curve
    columns = 8 if output_count * channel_count >= MIN_OUTPUTS_FOR_WIDE_TILES else 2
    rows = REDUCTION_TILE_SIZE // columns
    sizes = tiling.chunk_count, channel_count, columns_per_curve, rows, columns
    return output_count * cdiv(channel_count, columns), sizes
