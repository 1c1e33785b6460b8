"""A fused model equals the unfused model, except in time and memory."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
import transformers
from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import adactflow
from adactflow.modules import get_trainable_parameters
from adactflow.ops import torch_internals
from tests import kernels
from tests.conversion import fusion_blocks
from tests.conversion.fusion_blocks import WIDTH
from tests.helpers import perturb_parameters
from tests.tasks.fused_network import FusedNetwork

# Some blocks have unused activations.
pytestmark = pytest.mark.filterwarnings("ignore::adactflow.ConversionWarning")


def convert_and_randomize(model, x, activation="adact"):
    adactflow.convert(model.to(x.device), activation, x)
    with torch.no_grad():
        for parameter in adactflow.curve_parameters(model):
            parameter.normal_(std=0.1)
    return model


def copy_unfused(model):
    return adactflow.fuse(copy.deepcopy(model), enabled=False)


def run_step(model, x, forward=None):
    """Call `forward`, by default `model`, and return the output, all gradients and all buffers."""
    x = x.detach().to(next(model.parameters()).dtype).requires_grad_()
    y = model(x) if forward is None else forward(x)
    loss = (y * torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape)).sum()
    leaves = [x, *get_trainable_parameters(model).values()]
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    return [tensor.detach().double() for tensor in (y, *gradients, *model.buffers())]


def assert_tensors_close(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).abs().max() <= 1e-4 * max(expected.abs().max(), 1)


def get_fused_operands(kernel_runs):
    """Return the operands, such as "norm residual", of each forward kernel that had any."""
    return [run.removeprefix("forward ") for run in kernel_runs if run.startswith("forward ")]


def count_saved_bytes(model, x):
    """Return the bytes that `model(x)` saves for backward, excluding parameters, and its output."""
    parameter_addresses = {parameter.data_ptr() for parameter in model.parameters()}
    bytes_by_address = {}

    def record_storage(tensor):
        if tensor.data_ptr() not in parameter_addresses:
            storage = tensor.untyped_storage()
            bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        output = model(x)
    return sum(bytes_by_address.values()), output


@pytest.fixture
def x(device):
    return torch.randn(40, WIDTH, device=device)


@pytest.fixture
def model(x):
    return convert_and_randomize(fusion_blocks.Residual(), x)


@pytest.mark.parametrize("block_class", fusion_blocks.BLOCK_CLASSES)
@pytest.mark.parametrize("is_training", [True, False])
def test_fused_block_matches_unfused_float64_reference(block_class, is_training, x, kernel_runs):
    model = convert_and_randomize(block_class(), x).train(is_training)
    reference = copy_unfused(model).double()
    kernel_runs.clear()
    actual = run_step(model, x)
    assert set(block_class.fused_operands) <= set(get_fused_operands(kernel_runs))
    assert_tensors_close(actual, run_step(reference, x))
    with torch.inference_mode():
        assert_tensors_close([model(x).double()], [reference(x.double())])


def test_stored_norm_output_receives_gradient(x):
    model = convert_and_randomize(fusion_blocks.ReusedNormOutput(), x)
    reference = copy_unfused(model)
    actual = torch.autograd.grad(model(x).sum(), model.norm_output)
    expected = torch.autograd.grad(reference(x).sum(), reference.norm_output)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("layer_name", ["fc1", "norm", "act", None], ids=str)
def test_hook_added_after_fusion_reads_and_replaces_outputs(model, x, layer_name):
    def run_with_hook(model):
        hook_tensors = []

        def record_and_double(module, inputs, output):
            hook_tensors.extend([inputs[0].detach().clone(), output.detach().clone()])
            return 2 * output

        if layer_name is None:
            handle = nn.modules.module.register_module_forward_hook(record_and_double)
        else:
            handle = model.get_submodule(layer_name).register_forward_hook(record_and_double)
        with handle:
            return run_step(model, x) + hook_tensors

    reference = copy_unfused(model)
    assert_tensors_close(run_with_hook(model), run_with_hook(reference))


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.5}],
    ids=str,
)
def test_fused_norm_honors_batch_norm_options(model, x, options, kernel_runs):
    model.norm = nn.BatchNorm1d(WIDTH, device=x.device, **options)
    reference = copy_unfused(model).double()
    for is_training in (True, True, False):
        actual = run_step(model.train(is_training), x)
        assert_tensors_close(actual, run_step(reference.train(is_training), x))
    assert get_fused_operands(kernel_runs).count("norm residual") == 3


def test_invalid_input_raises_batch_norm_error(model, x):
    with pytest.raises(ValueError, match="more than 1 value"):
        model(x[:1])
    with pytest.raises(ValueError, match="expected 2D or 3D"):
        model(x.view(2, 2, 10, -1))


@pytest.mark.parametrize(
    "build_layers",
    [
        lambda: [BatchNormAct2d(4)],
        lambda: [BatchNormAct2d(4, drop_layer=lambda: nn.Dropout(0.0))],
        lambda: [FrozenBatchNormAct2d(4)],
        lambda: [FrozenBatchNorm2d(4), nn.ReLU()],
    ],
)
@pytest.mark.parametrize("is_training", [True, False])
def test_timm_and_torchvision_norms_are_fused(build_layers, is_training, device, kernel_runs):
    x = torch.randn(5, 3, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), *build_layers(), nn.Conv2d(4, 2, 1))
    for name in ("weight", "bias", "running_mean", "running_var"):
        getattr(model[1], name).data.uniform_(0.5, 2)
    convert_and_randomize(model, x).to(memory_format=torch.channels_last).train(is_training)
    reference = copy_unfused(model).double()
    assert_tensors_close(run_step(model, x), run_step(reference, x))
    assert get_fused_operands(kernel_runs) == ["norm"]


@pytest.mark.parametrize("activation", ["saaf", "apl", "prelu"])
def test_other_piecewise_activations_are_fused(x, activation, kernel_runs):
    model = convert_and_randomize(fusion_blocks.NestedCalls(), x, activation)
    reference = copy_unfused(model).double()
    assert_tensors_close(run_step(model, x), run_step(reference, x))
    assert get_fused_operands(kernel_runs) == ["norm"]


def test_base_without_kernel_matches_unfused(x):
    model = nn.Sequential(nn.BatchNorm1d(WIDTH), adactflow.AdAct(WIDTH, base="tanh"))
    adactflow.fuse(perturb_parameters(model).to(x.device))
    reference = copy_unfused(model)
    assert_tensors_close(run_step(model, x), run_step(reference, x))


def test_autocast_error_is_no_larger_than_unfused(model, x):
    expected = copy_unfused(model).double()(x.double())
    unfused = copy_unfused(model)
    with torch.autocast(x.device.type, torch.bfloat16):
        fused_output = model(x)
        unfused_output = unfused(x)
    assert fused_output.dtype == unfused_output.dtype == torch.bfloat16
    unfused_error = (unfused_output - expected).square().mean()
    assert (fused_output - expected).square().mean() <= 1.05 * unfused_error
    torch.testing.assert_close(model.norm.running_var, unfused.norm.running_var)


def test_double_backward_matches_unfused(model, x):
    def compute_penalty_gradients(model):
        leaf = x.double().requires_grad_()
        (gradient,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(
            gradient.square().sum(), list(get_trainable_parameters(model).values())
        )

    expected = compute_penalty_gradients(copy_unfused(model).double())
    torch.testing.assert_close(compute_penalty_gradients(model.double()), expected)


def test_later_calls_do_not_overwrite_statistics_saved_for_backward(model, x):
    with model.norm.register_forward_hook(lambda *_: None):  # the hook prevents fusion
        loss = model(x).sum()
    loss = loss + model.eval()(x).sum() + model.train()(x).sum()
    loss.backward()
    assert model.norm.weight.grad.isfinite().all()


def test_checkpointing_and_saved_tensor_hooks_preserve_results(model, x):
    def forward_with_changed_strides(x):
        with torch.autograd.graph.saved_tensors_hooks(
            pack_hook=lambda tensor: tensor.t().clone(),
            unpack_hook=lambda tensor: tensor.contiguous().t(),
        ):
            return model(x)

    def forward_with_checkpoint(x):
        return checkpoint(model, x, use_reentrant=False)

    expected = run_step(model.eval(), x)
    assert_tensors_close(run_step(model, x, forward_with_changed_strides), expected)
    assert_tensors_close(run_step(model, x, forward_with_checkpoint), expected)


@pytest.mark.parametrize("block_class", [fusion_blocks.NormInChildModule, fusion_blocks.Gated])
def test_compiled_model_runs_fused_kernels(block_class, x, kernel_runs):
    model = convert_and_randomize(block_class(), x)
    reference = copy_unfused(model).double()
    # Inductor compiles slowly for the CPU, where the reduce-overhead test covers it.
    backend = "inductor" if x.is_cuda else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for batch in (x, x[:17]):
        assert_tensors_close(run_step(model, batch, compiled), run_step(reference, batch))
    assert get_fused_operands(kernel_runs) == list(block_class.fused_operands) * 2


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["adact", "saaf"])
def test_training_step_replays_in_cuda_graph(activation, forbid_reference):
    x = torch.randn(32, 1, 8, 8, device="cuda")
    model = convert_and_randomize(FusedNetwork(), x, activation)
    eager_model = copy.deepcopy(model)

    def train_one_step(model):
        model(x).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad
        model.zero_grad()

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train_one_step(model)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any synchronization
        train_one_step(model)
    train_one_step(eager_model)
    for _ in range(3):
        x.normal_()
        graph.replay()
        train_one_step(eager_model)
    assert_tensors_close(model.state_dict().values(), eager_model.state_dict().values())


def test_compile_with_reduce_overhead_matches_eager(model, x, forbid_reference):
    eager_model = copy.deepcopy(model)
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # one warm-up, one recording, and two replays
        batch = torch.randn_like(x)
        assert_tensors_close(run_step(model, batch, compiled), run_step(eager_model, batch))
        for module in (model, eager_model):
            module.act.offset.data += 0.1
    if x.is_cuda:
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_compiled_checkpointing_updates_running_statistics_like_batch_norm(model, x):
    def run_compiled_step(model):
        forward = torch.compile(
            lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager"
        )
        return run_step(model, x, forward)

    reference = copy_unfused(model)
    assert_tensors_close(run_compiled_step(model), run_compiled_step(reference))


def test_compile_with_graph_break_matches_eager(model, x):
    model.fc2.forward = torch.compiler.disable(model.fc2.forward)
    eager_model = copy.deepcopy(model)
    eager_model.fc2 = model.fc2
    compiled = torch.compile(model, backend="aot_eager")
    assert_tensors_close(run_step(model, x, compiled), run_step(eager_model, x))


@pytest.mark.parametrize("activation", ["adact", "saaf"])
@pytest.mark.parametrize(
    "modify_model",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.1, fused=True).step(),
        lambda model: [p.data.mul_(1.5) for p in model.parameters()],
        lambda model: [setattr(p, "data", torch.randn_like(p)) for p in model.parameters()],
        lambda model: [setattr(p, "data", p.data[:1].expand_as(p)) for p in model.act.parameters()],
        lambda model: model.act.knots.data.mul_(0.7),
        lambda model: model.load_state_dict(perturb_parameters(copy.deepcopy(model)).state_dict()),
        lambda model: model.double(),
    ],
    ids=["optimizer", "data", "new data", "new strides", "knots", "state dict", "dtype"],
)
def test_kernels_use_current_parameters_after_modification(x, activation, modify_model):
    model = convert_and_randomize(fusion_blocks.Residual(), x, activation).eval()
    model(x).sum().backward()
    with torch.no_grad():
        old_output = model(x)
        modify_model(model)
        x = x.to(model.fc1.weight.dtype)
        new_output = model(x)
        expected = torch.func.vmap(model)(x[None])[0]  # vmap uses the reference implementation
    assert not torch.equal(old_output.double(), new_output.double())
    assert_tensors_close([new_output], [expected])


def test_fx_export_and_vmap_see_unfused_layers(model, x):
    expected = model.eval()(x)
    traced = torch.fx.symbolic_trace(model)
    assert "norm" in [node.target for node in traced.graph.nodes]
    program = torch.export.export(model, (x,))
    assert "batch_norm" in str(program.graph)
    outputs = [traced(x), program.module()(x), torch.func.vmap(model)(x[None])[0]]
    assert_tensors_close(outputs, [expected] * 3)


@pytest.mark.parametrize("pre_dispatch", [True, False])
def test_graph_from_make_fx_computes_new_inputs(model, x, pre_dispatch):
    graph = make_fx(model.eval(), pre_dispatch=pre_dispatch)(x)
    assert_tensors_close([graph(3 * x)], [model(3 * x)])


def test_sync_batchnorm_runs_unfused(model, x, kernel_runs):
    expected = run_step(copy.deepcopy(model), x)
    kernel_runs.clear()
    assert_tensors_close(run_step(nn.SyncBatchNorm.convert_sync_batchnorm(model), x), expected)
    assert not get_fused_operands(kernel_runs)


def test_copied_unpickled_and_loaded_models_are_fused(model, x, kernel_runs, tmp_path):
    adactflow.save_curves(model, tmp_path / "curves")
    loaded = adactflow.load_curves(fusion_blocks.Residual().to(x.device), tmp_path / "curves")
    unpickled = pickle.loads(pickle.dumps(model))
    for other in (copy.deepcopy(model), unpickled, loaded, copy_unfused(model)):
        assert other.state_dict().keys() == model.state_dict().keys()
        other(x)
    assert get_fused_operands(kernel_runs) == ["norm residual"] * 3


def test_module_without_fusion_keeps_original_class(model, x):
    mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    assert type(convert_and_randomize(mlp, x)) is nn.Sequential
    assert type(copy_unfused(model)) is fusion_blocks.Residual


def test_unavailable_backend_warns_and_preserves_results(model, x):
    expected = run_step(copy.deepcopy(model), x)
    with kernels.isolate_backends() as backends:
        backends[x.device.type] = "a_missing_compiler"
        with pytest.warns(RuntimeWarning, match="slower plain PyTorch"):
            assert_tensors_close(run_step(model, x), expected)


@pytest.mark.parametrize("name", ["_len_torch_dispatch_stack", "_has_storage", "_is_tracing"])
def test_missing_private_torch_function_warns_and_preserves_results(
    model, x, monkeypatch, kernel_runs, name
):
    expected = run_step(copy.deepcopy(model), x)
    kernel_runs.clear()
    incomplete_namespace = SimpleNamespace(**vars(torch._C))
    delattr(incomplete_namespace, name)
    monkeypatch.setattr(torch_internals, "_C", incomplete_namespace)
    message = f"slower plain PyTorch.*{name}"
    with kernels.isolate_backends(), pytest.warns(RuntimeWarning, match=message):
        assert_tensors_close(run_step(model, x), expected)
    assert not any(run.startswith("backward") for run in kernel_runs)


def test_llama_mlp_fuses_gate(kernel_runs):
    config = transformers.LlamaConfig(hidden_size=8, intermediate_size=24, num_attention_heads=1)
    x = torch.randn(2, 5, 8)
    model = convert_and_randomize(transformers.models.llama.modeling_llama.LlamaMLP(config), x)
    expected = copy_unfused(model)(x)
    kernel_runs.clear()
    torch.testing.assert_close(model(x), expected)
    assert kernel_runs == ["forward gate"]


@pytest.mark.parametrize(
    ("build_model", "max_memory_ratio"),
    [
        (torchvision.models.resnet18, 1.1),
        (lambda: timm.create_model("regnetx_002"), 1.1),
        (lambda: timm.create_model("test_efficientnet"), 0.8),
    ],
)
def test_fused_network_preserves_results_within_memory_limit(build_model, max_memory_ratio):
    plain = build_model().to(memory_format=torch.channels_last)
    x = torch.randn(4, 3, 128, 128).contiguous(memory_format=torch.channels_last)
    model = adactflow.convert(copy.deepcopy(plain), "adact", x[:1])
    fused_bytes, actual = count_saved_bytes(model, x)
    plain_bytes, expected = count_saved_bytes(plain, x)
    assert fused_bytes <= max_memory_ratio * plain_bytes
    assert_tensors_close([actual], [expected])
    actual_buffers = [model.get_buffer(name) for name, _ in plain.named_buffers()]
    assert_tensors_close(actual_buffers, plain.buffers())
