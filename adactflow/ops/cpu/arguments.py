"""The compile-time constants of a CPU kernel, and the record of its run-time arguments."""

from typing import Any, NamedTuple

import numpy as np

from adactflow.ops.cpu.simd import LANES
from adactflow.ops.cpu.tiling import CpuTiling
from adactflow.ops.operands import PASS_ARGUMENTS, PassName, TableStrides

# The lanes of a planar tile share their lookup rows. With a single copy, each addition to the
# moments would depend on the previous one.
PLANAR_ROW_COPIES = 4
# The passes that sum over each channel.
REDUCTION_PASSES = "statistics", "backward"
# The worker index of the last call of a kernel, which combines the sums of all the workers.
FINAL_REDUCTION = -1


class KernelVariant(NamedTuple):
    """The constants that a kernel is compiled for.

    Each variant takes seconds to compile. The piece count and the presence of fused operands are
    cheap to test at run time, so they are not constants.
    """

    pass_name: PassName
    storage_dtype: str  # the name of the NumPy type that represents the dtype of x
    is_planar: bool
    uses_scan: bool = True  # or else lookup; see `passes`
    term_count: int = 2
    base: str | None = None
    is_integral: bool = False  # the table has the "integral" form

    @property
    def compute_dtype(self) -> Any:
        return np.float64 if self.storage_dtype == "float64" else np.float32

    @property
    def row_copies(self) -> int:
        return PLANAR_ROW_COPIES if self.is_planar else LANES


class KernelSettings(NamedTuple):
    """The run-time scalars of a kernel. `threads` reads the first two by position."""

    worker_count: int
    worker_bytes: int  # the workspace of a worker: the scratch of each tile, then the channel sums
    piece_count: int
    sums_per_channel: int  # the moments of the curve, then the two sums of the norm
    has_knot_values: bool
    eps: float
    momentum: float


class ScratchOffsets(NamedTuple):
    """The offset in elements of each buffer of a `TileScratch`. Its `table` is at offset 0."""

    norm_offset: int
    channels_offset: int
    addends_offset: int
    rows_offset: int
    moments_offset: int  # the accumulators start here
    norm_sums_offset: int
    scratch_size: int


def _make_record_dtype(names: tuple[str, ...]) -> np.dtype[np.void]:
    return np.dtype([(name, "f8" if name in ("eps", "momentum") else "i8") for name in names])


# The record has the address of every tensor of any pass, which is 0 if the tensor is absent.
TENSOR_NAMES = tuple(dict.fromkeys(name for names in PASS_ARGUMENTS.values() for name in names))
SETTING_NAMES = (
    KernelSettings._fields + TableStrides._fields + ScratchOffsets._fields + CpuTiling._fields
)
SETTINGS_DTYPE = _make_record_dtype(SETTING_NAMES)
ARGUMENTS_DTYPE = _make_record_dtype(("workspace", *TENSOR_NAMES, *SETTING_NAMES))
ArgumentRecord = Any  # the annotation of an ARGUMENTS_DTYPE record in jitted code
