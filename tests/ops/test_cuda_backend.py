"""Test the Triton backend without a GPU.

Triton chooses between its compiler and its interpreter on import, so those tests use subprocesses.
"""

import json
from unittest import mock

import pytest
import torch

import adactflow
from adactflow.ops.operands import ChannelLayout
from tests.helpers import run_python

triton = pytest.importorskip("triton")

# Run the device check twice: as it is, and then with failing Triton launches.
DEVICE_CHECK_SCRIPT = """
import runpy, sys
from unittest import mock
from triton.runtime.interpreter import InterpretedFunction

sys.argv[1:] = "cpu", "digits quick"
try:
    runpy.run_module("scripts.check_device", run_name="__main__")
except SystemExit as error:
    assert not error.code, error.code
InterpretedFunction.run = mock.Mock(side_effect=TypeError("broken launch"))
runpy.run_module("scripts.check_device", run_name="__main__")
"""


def test_kernel_tests_pass_in_interpreter():
    paths = [f"tests/ops/test_{name}.py" for name in ("kernels", "fused_operands", "table_forms")]
    marker = "interpretable and not gpu"
    result = run_python("-m", "pytest", "-q", *paths, "-m", marker, TRITON_INTERPRET=1)
    assert " passed" in result.stdout


def test_device_check_passes_in_interpreter_and_fails_with_broken_launches():
    result = run_python("-c", DEVICE_CHECK_SCRIPT, check=False, TRITON_INTERPRET=1)
    assert "1 of 1 passed" in result.stdout, result.stderr
    assert "TypeError: broken launch" in result.stderr
    assert result.returncode != 0


def test_kernels_compile_without_spills_or_atomics():
    kernels = json.loads(run_python("-m", "tests.ops.compile_kernels").stdout)
    assert len(kernels) == 42
    assert {kernel["architecture"] for kernel in kernels} == {80, 90}
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] or kernel["atomic_count"]] == []


@pytest.mark.parametrize(("inner_size", "max_kernel_count"), [(1, 11), (784, 1)])
def test_densenet_widths_share_few_kernels(inner_size, max_kernel_count):
    from adactflow.ops.cuda.tiling import compute_tiling

    compile_time_constants = set()
    for width in range(64, 1025, 32):
        layout = ChannelLayout(4096, width, inner_size)
        indexing = compute_tiling(layout, 2, 8, 2, is_backward=True, fused_operand_count=1).indexing
        assert indexing.width_in_units * indexing.width_unit == width
        # Of the run-time arguments, Triton specializes only on whether `width_in_units` is 1.
        compile_time_constants.add(
            indexing._replace(length=0, chunk_length=0, width_in_units=indexing.width_in_units == 1)
        )
    assert len(compile_time_constants) <= max_kernel_count


@pytest.fixture
def fail_launches(monkeypatch, isolated_backends):
    """A function that makes every Triton launch on a CPU tensor raise its argument."""
    isolated_backends["cpu"] = isolated_backends["cuda"]
    return lambda error: monkeypatch.setattr(
        triton.runtime.jit.JITFunction, "run", mock.Mock(side_effect=error)
    )


@pytest.mark.parametrize(
    "error",
    [
        TypeError("unexpected argument"),
        AttributeError("no such attribute"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        torch.OutOfMemoryError("CUDA out of memory"),
        PermissionError("the cache is read-only"),
    ],
    ids=repr,
)
def test_launch_error_is_raised_on_every_call(fail_launches, error):
    fail_launches(error)
    for _ in range(2):
        with pytest.raises(type(error)) as raised:
            adactflow.AdAct(3)(torch.randn(5, 3))
        assert raised.value is error


def test_missing_c_compiler_falls_back_to_reference(fail_launches, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(RuntimeError) as raised:  # capture the real error of the installed Triton
        triton.runtime.build.compile_module_from_src("", "launcher")
    fail_launches(raised.value)
    x = torch.randn(5, 3, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler"):
        y = adactflow.AdAct(3)(x)
    torch.testing.assert_close(y, x.relu())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (x > 0).float())
