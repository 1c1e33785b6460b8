"""Create the launcher of a pass on the CPU."""

import functools
import operator
from typing import Any

import numba
import numpy as np
import torch

from adactflow.ops.cpu import threads
from adactflow.ops.cpu.arguments import (
    REDUCTION_PASSES,
    SETTINGS_DTYPE,
    TENSOR_NAMES,
    KernelSettings,
    KernelVariant,
)
from adactflow.ops.cpu.compilation import compile_cached
from adactflow.ops.cpu.kernel import KERNEL_SIGNATURE, make_kernel
from adactflow.ops.cpu.memory import BFLOAT16, CACHE_LINE_BYTES, FLOAT16
from adactflow.ops.cpu.scratch import compute_scratch_offsets
from adactflow.ops.cpu.simd import LANES
from adactflow.ops.cpu.tiling import compute_tiling
from adactflow.ops.operands import (
    PASS_ARGUMENTS,
    ChannelLayout,
    KernelSpec,
    OperatorOptions,
    PassLauncher,
    PassName,
    TableStrides,
    TensorTuple,
    make_selector,
)

STORAGE_DTYPES = {
    torch.float32: "float32",
    torch.float64: "float64",
    torch.bfloat16: BFLOAT16.name,
    torch.float16: FLOAT16.name,
}
# Up to this number of linear pieces, a scan is faster than a lookup.
MAX_SCAN_PIECES = 24
# With fewer elements, a thread takes longer to wake than to finish.
MIN_ELEMENTS_PER_WORKER = 16384

_get_address = torch.Tensor.data_ptr


def create_launcher(
    pass_name: PassName, tensors: TensorTuple, spec: KernelSpec | None, options: OperatorOptions
) -> PassLauncher:
    """Compile the kernel if necessary, and precompute every argument but the tensor addresses."""
    x = tensors[0]
    layout = ChannelLayout.from_tensor(x, options.channel_dim)
    piece_count = 0 if spec is None else spec.piece_count
    thread_count = threads.get_max_thread_count()
    is_reduction = pass_name in REDUCTION_PASSES
    tiling = compute_tiling(layout, max(piece_count, 1), thread_count, is_reduction)
    variant = KernelVariant(pass_name, STORAGE_DTYPES[x.dtype], tiling.is_planar)
    if spec is not None:
        variant = variant._replace(
            uses_scan=spec.term_count == 2 and piece_count <= MAX_SCAN_PIECES,
            term_count=spec.term_count,
            base=spec.base,
            is_integral=spec.table_form == "integral",
        )
    kernel_address = _compile_kernel(variant).address

    offsets = compute_scratch_offsets(variant, piece_count)
    sums_per_channel = piece_count * variant.term_count + 2 if is_reduction else 0
    scratch_bytes = tiling.tiles_per_group * offsets.scratch_size * max(x.itemsize, 4)
    worker_bytes = scratch_bytes + layout.channel_count * sums_per_channel * 8
    max_worker_count = 1 + tiling.element_count // MIN_ELEMENTS_PER_WORKER
    settings = KernelSettings(
        worker_count=min(thread_count, tiling.task_count, max_worker_count),
        worker_bytes=worker_bytes + -worker_bytes % CACHE_LINE_BYTES,
        piece_count=piece_count,
        sums_per_channel=sums_per_channel,
        has_knot_values=spec is not None and spec.table_form == "knot_values",
        eps=options.eps,
        momentum=options.momentum,
    )
    strides = TableStrides() if spec is None else spec.strides
    settings_record = np.array([(*settings, *strides, *offsets, *tiling)], SETTINGS_DTYPE)
    settings_address = settings_record.ctypes.data
    run_workers = threads.get_runner(settings.worker_count)

    select_present = make_selector(tensors)
    present_names = select_present(PASS_ARGUMENTS[pass_name])
    # An absent tensor takes the last item, which is the null address that `launch` appends.
    indices = [present_names.index(name) if name in present_names else -1 for name in TENSOR_NAMES]
    order_addresses = operator.itemgetter(*indices)

    def launch(tensors: TensorTuple, _keep_alive: Any = settings_record) -> None:
        addresses = order_addresses((*map(_get_address, select_present(tensors)), 0))
        run_workers(kernel_address, addresses, settings_address)

    return launch


@functools.cache
def _compile_kernel(variant: KernelVariant) -> Any:
    compiler = functools.partial(numba.cfunc, KERNEL_SIGNATURE)
    return compile_cached(compiler, make_kernel(variant), "_".join(map(str, (*variant, LANES))))
