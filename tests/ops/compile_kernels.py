"""Compile the Triton kernels without a GPU, and print the resource usage of each as JSON.

Usage: python -m tests.ops.compile_kernels [CAPABILITY...]

Without arguments, each case is compiled for one compute capability. With arguments, every case is
compiled for each of them.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from adactflow.ops import backends, plans, reference
from adactflow.ops.cuda.launch import BoundKernel
from adactflow.ops.operands import OperatorOptions, PiecewiseInputs

STREAM = 7
PLANAR, COLUMNAR = (8, 64, 256), (2048, 256, 1)


class CompileCase(NamedTuple):
    capability: int
    shape: tuple[int, int, int]
    dtype: torch.dtype
    piece_count: int
    degree: int = 1
    base: str | None = None
    operands: tuple[str, ...] = ()


CASES = [
    CompileCase(80, PLANAR, torch.bfloat16, 2),
    CompileCase(90, PLANAR, torch.float32, 10, degree=3),
    CompileCase(90, COLUMNAR, torch.bfloat16, 2),
    CompileCase(90, COLUMNAR, torch.bfloat16, 8, base="gelu"),
    CompileCase(90, COLUMNAR, torch.float32, 10),
    CompileCase(80, COLUMNAR, torch.float16, 22, degree=2),
    CompileCase(90, (256, 5, 49), torch.float64, 8),
    CompileCase(80, PLANAR, torch.float32, 8, base="silu", operands=("norm",)),
    CompileCase(90, COLUMNAR, torch.bfloat16, 8, operands=("norm", "residual")),
    CompileCase(80, COLUMNAR, torch.bfloat16, 8, base="silu", operands=("gate",)),
]


class FakeDriver:
    """A Triton driver that compiles kernels, and records their launches without running them."""

    def __init__(self, capability):
        self.launches = []
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability  # Triton caches one target for each device
        self.get_current_stream = lambda device: STREAM
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            load_binary=lambda name, binary, *_: (None, binary, 0, 0, 1024),
        )

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launches.append(arguments)


def run_case(case):
    """Run the real launchers, so that Triton specializes the kernels as it would on a GPU."""
    x = torch.empty(case.shape, dtype=case.dtype)
    knots = torch.empty(x.shape[1], case.piece_count + 1, dtype=reference.get_compute_dtype(x))
    inputs = {"x": x, "knots": knots, "coefficients": knots, "start": knots}
    if case.degree > 1:
        inputs["coefficients"] = inputs["start"] = knots[:, 1:].contiguous()
        inputs["derivatives"] = knots[:, : case.degree].contiguous()
    inputs |= {name: x for name in case.operands if name != "norm"}
    has_norm = "norm" in case.operands
    options = OperatorOptions(1, case.base, eps=1e-5, from_batch=has_norm, momentum=0.1)
    if has_norm:
        vector = knots[:, 0].contiguous()
        inputs |= dict.fromkeys(("mean", "variance", "weight", "bias"), vector)
        tensors = x, vector, vector, torch.tensor(0)
        plans.StatisticsPlan(tensors, options).compute_statistics(tensors)
    tensors = PiecewiseInputs(**inputs)
    plan = plans.PiecewisePlan(tensors, options)
    plan.forward(tensors)
    plan.backward(tensors, x)


def launch_twice(bound_kernel, *tensors, launch=BoundKernel.__call__):
    """Check that a cached launch passes the driver the same arguments as Triton's own launch."""
    launch(bound_kernel, *tensors)
    with mock.patch.object(bound_kernel, "kernel", None):
        launch(bound_kernel, *tensors)
    triton_call, cached_call = triton.runtime.driver.active.launches[-2:]
    # The arguments are 6 for the grid and the kernel, 3 for the profiler, and then the kernel's.
    tensors_end = 9 + len(tensors)
    addresses = [0 if t is None else t.data_ptr() for t in triton_call[9:tensors_end]]
    assert cached_call == (
        *triton_call[:6],
        None,
        None,
        None,
        *addresses,
        *triton_call[tensors_end:],
    )
    assert cached_call[3] == STREAM


def measure_resources(kernel):
    with tempfile.TemporaryDirectory() as directory:
        cubin_path = Path(directory, "kernel.cubin")
        cubin_path.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin_path]
        usage = subprocess.check_output(command, text=True)
    return {
        "name": kernel.name,
        "architecture": kernel.metadata.target.arch,
        "register_count": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "atomic_count": len(re.findall(r"\b(?:atom|red)\.", kernel.asm["ptx"])),
    }


def main(capabilities):
    backends.BACKENDS["cpu"] = backends.BACKENDS["cuda"]
    original_run = JITFunction.run
    reports = []

    def run_and_record(*arguments, **options):
        kernel = original_run(*arguments, **options)
        reports.append({"case": str(case), **measure_resources(kernel)})
        return kernel

    JITFunction.run = run_and_record
    BoundKernel.__call__ = launch_twice
    for case in CASES:
        for capability in capabilities or [case.capability]:
            triton.runtime.driver.set_active(FakeDriver(capability))
            run_case(case)
    print(json.dumps(reports))


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
