"""`compile_elementwise` against the undecorated formula."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from adactflow import XIELU, UsageError, compile_elementwise
from adactflow.ops.backends import FALLBACK_MESSAGE
from adactflow.ops.elementwise import decorator
from adactflow.ops.elementwise.decompositions import CPU_DECOMPOSITIONS

pytestmark = pytest.mark.xdist_group("elementwise")


class Swish(nn.Module):
    def __init__(self, channels, scale=1.0):
        super().__init__()
        self.scale = scale
        self.slope = nn.Parameter(torch.rand(channels))

    @compile_elementwise
    def forward(self, x):
        return self.scale * x * torch.sigmoid(self.slope[:, None] * x)


class RandomSlope(nn.Module):
    @compile_elementwise
    def forward(self, x):
        return x * torch.rand_like(x)


class InPlaceExp(nn.Module):
    @compile_elementwise
    def forward(self, x):
        return x.exp_()


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Compile inputs of any size, and run each traced graph as it is, since C++ takes seconds."""
    graphs = []
    monkeypatch.setattr(decorator, "MIN_COMPILED_SIZE", 1)
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graphs.append(graph) or graph)
    torch.compiler.reset()
    yield graphs
    torch.compiler.reset()


def compute_gradients(module, x, compute_loss):
    x = x.detach().requires_grad_()
    loss = compute_loss(module, x)
    return loss, *torch.autograd.grad(loss, [x, *module.parameters()])


def compute_weighted_loss(module, x):
    return module(x).tanh().mean()


def assert_matches_formula(module, x, compute_loss=compute_weighted_loss):
    actual = compute_gradients(module, x, compute_loss)
    with torch.compiler.set_stance("force_eager"):
        assert_close(actual, compute_gradients(module, x, compute_loss))


def test_xielu_kernels_match_float64_formula(device):
    module = XIELU().to(device)
    x = torch.randn(9, 61, 67, device=device).mul(3).requires_grad_()
    grad_y = torch.rand(67, device=device).expand_as(x)  # The kernel needs other strides.
    y = module(x)
    assert y.grad_fn.name() == "CompiledFunctionBackward"
    assert [t.shape for t in y.grad_fn.saved_tensors if t is not None] == [x.shape, (1,), (1,)]
    actual = y, *torch.autograd.grad(y, [x, *module.parameters()], grad_y)
    with torch.compiler.set_stance("force_eager"):
        y = module.double()(x.double())
    expected = y, *torch.autograd.grad(y, [x, *module.parameters()], grad_y.double())
    assert_close(actual, [tensor.float() for tensor in expected], rtol=1e-5, atol=1e-6)


def test_sizes_and_instances_share_one_compilation_unless_attributes_differ(compiled_graphs):
    module = Swish(3)
    # The first call compiles under the saved-tensor hooks of `checkpoint`.
    assert_matches_formula(
        module, torch.randn(2, 3, 5), lambda m, x: checkpoint(m, x, use_reentrant=False).sum()
    )
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), Swish(7)):
        assert_matches_formula(other, torch.randn(4, len(other.slope), 9))
    assert len(compiled_graphs) == 2
    module.scale = 2.0
    assert_matches_formula(module, torch.randn(2, 3, 5))
    assert len(compiled_graphs) == 4


def test_second_derivatives_and_transforms_match_formula(compiled_graphs):
    def compute_gradient_penalty(module, x):
        y = module(module(x))  # The second input depends on the parameters.
        gradients = torch.autograd.grad(y.sum(), [x, module.slope], create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    def compute_batched_gradients(module, x):
        grad_y = torch.arange(2.0 * x.numel()).view(2, *x.shape)
        (grad_x,) = torch.autograd.grad(module(x), x, grad_y, is_grads_batched=True)
        return grad_x.mean() * module(x).mean()

    def compute_tangent(module, x):
        return torch.func.jvp(module, (x,), (x,))[1].sum()

    for compute_loss in (compute_gradient_penalty, compute_batched_gradients, compute_tangent):
        assert_matches_formula(Swish(3), torch.randn(2, 3, 5), compute_loss)
    assert len(compiled_graphs) == 2


def test_small_inputs_and_tracers_run_formula(compiled_graphs, monkeypatch):
    module, x = Swish(3), torch.randn(2, 3, 5)
    outputs = [
        torch.compile(module, fullgraph=True, backend="eager")(x),
        torch.export.export(module, (x,)).module()(x),
        torch.fx.symbolic_trace(module)(x),
    ]
    monkeypatch.setattr(decorator, "MIN_COMPILED_SIZE", x.numel() + 1)
    assert all(output.equal(module(x)) for output in outputs)
    assert not compiled_graphs


@pytest.mark.parametrize(
    ("module", "reason"), [(RandomSlope(), "random numbers"), (InPlaceExp(), "in place")]
)
def test_formula_that_cannot_be_recomputed_warns_and_has_correct_gradient(
    compiled_graphs, module, reason
):
    x = torch.ones(5, requires_grad=True)
    with pytest.warns(RuntimeWarning, match=f"{FALLBACK_MESSAGE}.*{reason}"):
        y = module(x.clone())
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_missing_cpp_compiler_warns_and_runs_formula(monkeypatch):
    monkeypatch.setattr(decorator, "MIN_COMPILED_SIZE", 1)
    with (
        torch._inductor.config.patch({"cpp.cxx": ("missing-compiler",)}),
        pytest.warns(RuntimeWarning, match=r"Swish.forward.*C\+\+ compiler"),
    ):
        assert_matches_formula(Swish(3), torch.randn(2, 3, 5))
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["expm1", "sigmoid", "tanh"])
def test_decomposition_is_accurate_to_rounding(name):
    magnitudes = torch.cat([torch.logspace(-30, 30, 5001), torch.linspace(0, 12, 5001)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([math.inf, -math.inf, math.nan])])
    operator = getattr(torch.ops.aten, name).default
    actual, expected = CPU_DECOMPOSITIONS[operator](x), operator(x.double()).float()
    limits = torch.finfo()
    assert_close(actual, expected, rtol=3 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("keepdim", [False, True])
def test_decomposed_sum_over_all_but_channel_axis_equals_sum(memory_format, keepdim):
    x = torch.randn(2, 3, 4, 5).to(memory_format=memory_format)
    actual = CPU_DECOMPOSITIONS[torch.ops.aten.sum.dim_IntList](x, [0, 2, -1], keepdim)
    assert_close(actual, x.sum([0, 2, 3], keepdim))


def test_decorating_class_raises_usage_error():
    with pytest.raises(UsageError, match=r"Swish\.forward"):
        compile_elementwise(Swish)
