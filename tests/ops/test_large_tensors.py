"""Test tensors that are large enough for several chunks, tile groups and threads."""

import ctypes
import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adactflow.ops import piecewise, reference
from adactflow.ops.cpu import threads
from adactflow.ops.cpu.arguments import ARGUMENTS_DTYPE, FINAL_REDUCTION, SETTINGS_DTYPE
from tests.ops.helpers import assert_matches_reference, make_random_tables, run_forward_and_backward

pytestmark = pytest.mark.usefixtures("two_threads", "forbid_reference")

PLANAR_SHAPES = [(40, 24, 31, 33), (300, 40, 7, 7), (1, 3, 300_001)]
COLUMNAR_SHAPES = [(9001, 96), (70, 2051)]
SHAPES_BEYOND_INT32 = [(2**19 + 1, 4, 1024), (2**25 + 1, 64), (1, 1, 2**31 + 5)]


@pytest.mark.parametrize("shape", PLANAR_SHAPES + COLUMNAR_SHAPES, ids=str)
def test_scan_matches_reference(device, shape):
    assert_matches_reference(torch.randn(shape, device=device) * 1.5, piece_count=8)


@pytest.mark.parametrize("shape", PLANAR_SHAPES + COLUMNAR_SHAPES, ids=str)
def test_lookup_matches_reference(device, shape):
    piece_count, degree = (26, 1) if shape in PLANAR_SHAPES else (24, 2)
    assert_matches_reference(torch.randn(shape, device=device) * 1.5, piece_count, degree)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 32, 32, 32), (50_001, 256), (300, 64, 7, 7)], ids=str)
@pytest.mark.parametrize("piece_count", [2, 8, 22])
def test_half_precision_tilings_match_reference(shape, piece_count):
    assert_matches_reference(torch.randn(shape, device="cuda", dtype=torch.bfloat16), piece_count)


@given(st.lists(st.integers(1, 24), min_size=1, max_size=4), st.randoms(use_true_random=False))
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_shape_and_axis_order_matches_reference(shape, random):
    axis_order = random.sample(range(len(shape)), len(shape))
    torch.manual_seed(0)
    x = torch.randn(shape).permute(axis_order)
    channel_dim = random.randrange(len(shape))
    tensors = x, *make_random_tables(x.shape[channel_dim], 8, 1), torch.randn_like(x)
    expected = run_forward_and_backward(reference.evaluate_curve, *tensors, channel_dim)
    actual = run_forward_and_backward(piecewise, *tensors, channel_dim)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("shape", [PLANAR_SHAPES[0], COLUMNAR_SHAPES[0]], ids=str)
def test_results_are_bitwise_reproducible(device, shape):
    x = torch.randn(shape, device=device)
    tensors = x, *make_random_tables(shape[1], 8, 1, device=device), torch.randn_like(x)
    expected = run_forward_and_backward(piecewise, *tensors)
    for _ in range(5):
        assert all(map(torch.equal, run_forward_and_backward(piecewise, *tensors), expected))


@pytest.mark.parametrize("shape", [(16, 32, 32, 32), (16, 32 * 32, 32), (16384, 32)], ids=str)
def test_channels_last_input_is_saved_and_read_without_copies(device, shape):
    x = torch.randn(shape, device=device, requires_grad=True).movedim(-1, 1)
    inputs = x, *make_random_tables(32, 8, 1, device=device)
    grad_y = torch.randn_like(x)
    saved_addresses = []

    def record_address(tensor):
        saved_addresses.append(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_address, lambda tensor: tensor):
        piecewise(*inputs)
    assert saved_addresses == [tensor.data_ptr() for tensor in inputs]

    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        torch.autograd.grad(piecewise(*inputs), inputs, grad_y)
    copies = [event for event in profile.events() if event.name == "aten::copy_"]
    assert list(x.shape) not in [event.input_shapes[0] for event in copies]


def assert_last_element_is_processed(x, grad_y, zero_count):
    """Apply a scaled ReLU to an `x` of zeros but its last element, and check the results.

    Of the outputs, only the last element and the `zero_count` elements before it are checked.
    """
    x.view(-1)[-1] = 3.0
    grad_y.view(-1)[-1] = 2.0
    channel_count = x.shape[1]
    knots = torch.arange(-4.0, 5.0, device=x.device).repeat(channel_count, 1)
    relu = torch.stack([knots[:, :-1].relu(), (knots[:, :-1] >= 0).float()], -1)
    coefficients = relu * torch.arange(1, channel_count + 1, device=x.device)[:, None, None]
    y, grad_x, _, gradient = run_forward_and_backward(piecewise, x, knots, coefficients, grad_y)

    assert (y.flatten()[-1], grad_x.flatten()[-1]) == (3 * channel_count, 2 * channel_count)
    for output in (y, grad_x):
        assert output.flatten()[-1 - zero_count : -1].view(torch.int16).amax() == 0
    assert gradient[-1, -1].tolist() == [2, 0]
    assert gradient.count_nonzero() == 1


def run_last_worker(kernel_address, tensor_addresses, settings_address):
    """Replace the runner of `threads`, and run only the last worker and the final reduction."""
    settings_bytes = ctypes.string_at(settings_address, SETTINGS_DTYPE.itemsize)
    kernel_settings = np.frombuffer(settings_bytes, SETTINGS_DTYPE)[0]
    worker_count = int(kernel_settings["worker_count"])
    workspace = np.zeros(worker_count * kernel_settings["worker_bytes"], np.uint8)
    fields = workspace.ctypes.data, *tensor_addresses, *kernel_settings.item()
    record = np.array([fields], ARGUMENTS_DTYPE)
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(kernel_address)
    kernel(record.ctypes.data, worker_count - 1)
    kernel(record.ctypes.data, FINAL_REDUCTION)


@pytest.mark.parametrize("shape", SHAPES_BEYOND_INT32, ids=str)
def test_cpu_kernel_indexes_beyond_int32(shape, monkeypatch, isolated_backends):
    # Pages that are never accessed cost no memory or time, so only the last of many workers runs.
    monkeypatch.setattr(threads, "get_max_thread_count", lambda: 512)
    monkeypatch.setattr(threads, "get_runner", lambda worker_count: run_last_worker)
    dtype = torch.bfloat16 if len(shape) == 2 else torch.float16  # as other tests have compiled
    x, grad_y = (torch.from_numpy(np.zeros(shape, np.int16)).view(dtype) for _ in range(2))
    assert_last_element_is_processed(x, grad_y, zero_count=2048)


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
@pytest.mark.parametrize("shape", SHAPES_BEYOND_INT32, ids=str)
def test_cuda_kernel_indexes_beyond_int32(shape):
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < 40e9:
        pytest.skip("needs 40 GB of GPU memory")
    x, grad_y = (torch.zeros(shape, dtype=torch.float16, device="cuda") for _ in range(2))
    assert_last_element_is_processed(x, grad_y, zero_count=math.prod(shape) - 1)
