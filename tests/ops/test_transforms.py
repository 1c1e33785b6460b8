"""Test the operator under autograd modes, function transforms, compilation and export."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import adactflow
from adactflow.ops import autograd, batch_statistics, piecewise, plans
from adactflow.ops.operands import OperatorOptions, PiecewiseInputs
from tests.helpers import perturb_parameters
from tests.ops.helpers import make_random_tables, run_forward_and_backward


@pytest.fixture
def inputs(device):
    x = torch.randn(5, 4, dtype=torch.float64, device=device, requires_grad=True)
    return x, *make_random_tables(4, 3, 3, torch.float64, device)


@pytest.fixture
def model(device):
    layers = nn.Linear(3, 4), adactflow.AdAct(4), nn.Linear(4, 4), adactflow.AdAct(4, base="gelu")
    return perturb_parameters(nn.Sequential(*layers)).to(device)


def run_model_step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("base", [None, "silu"])
def test_first_and_second_derivatives_match_finite_differences(inputs, base):
    def evaluate(*tensors):
        return piecewise(*tensors, 1, base)

    assert torch.autograd.gradcheck(
        evaluate, inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(evaluate, inputs, check_fwd_over_rev=True, nondet_tol=1e-12)


def test_func_grad_jvp_and_vmap_match_eager_results(inputs):
    ones = torch.ones_like(inputs[0])
    y, *expected = run_forward_and_backward(piecewise, *inputs, ones)
    actual = torch.func.grad(lambda *tensors: piecewise(*tensors).sum(), (0, 1, 2))(*inputs)
    torch.testing.assert_close(list(actual), expected)

    tangents = tuple(map(torch.randn_like, inputs))
    expected_jvp = sum(
        (gradient * tangent).sum() for gradient, tangent in zip(expected, tangents, strict=True)
    )
    torch.testing.assert_close(torch.func.jvp(piecewise, inputs, tangents)[1].sum(), expected_jvp)
    with forward_ad.dual_level():
        dual = piecewise(*map(forward_ad.make_dual, inputs, tangents))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent.sum(), expected_jvp)

    torch.testing.assert_close(
        torch.func.vmap(lambda row: piecewise(row, *inputs[1:], 0))(inputs[0]), y
    )
    ensemble = torch.stack([inputs[2], 2 * inputs[2]])
    stacked = torch.func.vmap(lambda table: piecewise(*inputs[:2], table))(ensemble)
    torch.testing.assert_close(stacked, torch.stack([y, 2 * y]))


def test_compiled_model_runs_kernels(model, device, kernel_runs):
    compiled = torch.compile(model, fullgraph=True)
    for row_count in (6, 9):
        x = torch.randn(row_count, 3, device=device)
        expected = run_model_step(model, x)
        kernel_runs.clear()
        torch.testing.assert_close(run_model_step(compiled, x), expected)
        assert kernel_runs == ["forward", "forward", "backward", "backward"]


def test_func_transforms_inside_compile_match_eager_results(model, device):
    x = torch.randn(6, 3, device=device)

    def compute_derivatives(x):
        return torch.func.jvp(model, (x,), (x,))[1], torch.func.grad(lambda x: model(x).sum())(x)

    expected = compute_derivatives(x)
    assert expected[0].any()
    torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(
        torch.compile(compute_derivatives, fullgraph=True, backend="aot_eager")(x), expected
    )


@pytest.mark.parametrize("has_norm", [False, True])
def test_custom_operator_passes_opcheck(device, has_norm):
    x = torch.randn(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    inputs = PiecewiseInputs(x.requires_grad_(), *make_random_tables(4, 8, 1, device=device))
    if has_norm:
        mean, variance = batch_statistics(x)
        weight, bias = (torch.randn(4, device=device, requires_grad=True) for _ in range(2))
        inputs = inputs._replace(mean=mean, variance=variance, weight=weight, bias=bias)
        inputs = inputs._replace(residual=torch.randn_like(x).requires_grad_())
    arguments = autograd.get_op_arguments(inputs, OperatorOptions(1, None, 1e-5, has_norm))
    assert set(torch.library.opcheck(autograd.forward_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_export_uses_standard_operators(model, device, strict):
    dynamic_shape = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        model, (torch.randn(6, 3, device=device),), dynamic_shapes=[dynamic_shape], strict=strict
    )
    assert "adactflow" not in " ".join(str(node.target) for node in program.graph.nodes)
    x = torch.randn(11, 3, device=device) * 3
    torch.testing.assert_close(program.module()(x), model(x))


def assert_onnx_export_matches(model, x):
    """Compare `model` with its ONNX export, and return the operator types of the export."""
    exported = torch.onnx.export(model.cpu().eval(), (x,), input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], model(x).detach(), atol=1e-5)
    return {node.op_type for node in exported.model_proto.graph.node}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchscript_onnx_exporter_raises_instead_of_omitting_curves(model, tmp_path):
    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError):
        torch.onnx.export(model.cpu(), (torch.randn(6, 3),), tmp_path / "m.onnx", dynamo=False)


def test_onnx_export_matches_model_and_uses_relu_sum(model):
    assert "Relu" in assert_onnx_export_matches(model, torch.randn(6, 3) * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_onnx_export_of_images_uses_convolutions_in_float32(dtype):
    activation = perturb_parameters(adactflow.AdAct(16, 5, base="gelu")).to(dtype)
    operators = assert_onnx_export_matches(activation, torch.randn(2, 16, 5, 4, dtype=dtype) * 3)
    assert ("Conv" in operators) == (dtype == torch.float32)


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"hinges": 6, "channel_dim": -1}, (2, 5, 16)),
        ({"hinges": 3, "shared": True}, (2, 16, 5, 4)),
    ],
)
def test_onnx_export_of_sequence_or_shared_curve_uses_convolutions(arguments, shape):
    activation = perturb_parameters(adactflow.AdAct(16, **arguments))
    assert "Conv" in assert_onnx_export_matches(activation, torch.randn(shape) * 3)


def test_make_fx_trace_matches_model(model, device):
    x = torch.randn(6, 3, device=device)
    model(x)  # caches plans, which must not bypass the tracer
    traced = make_fx(model)(torch.randn(6, 3, device=device))
    torch.testing.assert_close(traced(x), model(x))


def test_wrapper_subclass_input_gives_correct_output(device):
    x = torch.randn(6, 4, device=device)
    activation = adactflow.AdAct(4).to(device)
    pair = activation(TwoTensor(x, -x))
    torch.testing.assert_close((pair.a, pair.b), (x.relu(), (-x).relu()))


def test_backward_accepts_zero_tensor_gradient(device):
    x = torch.randn(6, 4, device=device)
    activation = adactflow.AdAct(4).to(device)
    activation(x).sgn().sum().backward()  # the gradient of `sgn` has no storage
    assert not activation.offset.grad.any()


def test_activation_checkpointing_preserves_gradients(model, device):
    x = torch.randn(6, 3, device=device)
    y = checkpoint(model, x, use_reentrant=False)
    actual = torch.autograd.grad(y.square().sum(), list(model.parameters()))
    torch.testing.assert_close(actual, run_model_step(model, x)[1:])


@pytest.mark.gpu
def test_cuda_graph_replay_matches_eager_results():
    activation = perturb_parameters(adactflow.AdAct(32)).cuda()
    x = torch.randn(64, 32, device="cuda")
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_model_step(activation, x)
    with torch.cuda.graph(graph):  # capture fails on any synchronization
        captured = run_model_step(activation, x)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, run_model_step(activation, x)))


def test_repeated_eager_call_uses_guarded_cache(model, device, monkeypatch):
    # No other test detects the loss of the native guard, which only makes every call slower.
    x = torch.randn(6, 3, device=device)
    expected = run_model_step(model, x)
    monkeypatch.setattr(plans, "get_plan", None)
    assert all(map(torch.equal, run_model_step(model, x), expected))


def test_cached_eager_plan_is_not_used_under_transforms(model, device):
    x = torch.randn(6, 3, device=device)
    for _ in range(2):
        run_model_step(model, x)
    # Under this vmap, the operator receives plain tensors that match a cached plan.
    scaled = torch.func.vmap(lambda factor: factor * model(x))(torch.ones(2, device=device))
    torch.testing.assert_close(scaled[1], model(x))
    jacobian = torch.autograd.functional.jacobian(model, x, vectorize=True)
    torch.testing.assert_close(jacobian, torch.func.jacrev(model)(x))
