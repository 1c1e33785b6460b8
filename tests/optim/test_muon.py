"""Muon with AdamW, against PyTorch's two optimizers and a float64 reference."""

import copy
import math

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import adactflow
from adactflow import UsageError
from adactflow.errors import Diverged
from adactflow.optim import Muon
from adactflow.optim.config import SCHEDULES
from adactflow.optim.parameter_roles import find_hidden_matrices
from tests.tasks.training import create_loader, create_trainer


def build_network():
    network = nn.Sequential(
        nn.Conv2d(2, 20, 3),
        nn.BatchNorm2d(20),
        adactflow.AdAct(20),
        nn.Flatten(),
        nn.Linear(20, 6),
        nn.Linear(6, 3),
    )
    return network.to(memory_format=torch.channels_last)


def set_random_gradients(*networks):
    for parameters in zip(*(network.parameters() for network in networks), strict=True):
        gradient = torch.randn(parameters[0].shape)
        for parameter in parameters:
            parameter.grad = gradient.to(parameter.dtype, copy=True)


def orthogonalize(matrix):
    """Apply the Newton-Schulz polynomial to the singular values."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_step_matches_float64_muon_on_flattened_filters_and_adamw_elsewhere():
    network = build_network()
    expected = copy.deepcopy(network).double()
    optimizer = Muon(network.parameters(), network, lr=0.02, weight_decay=0.1)
    momenta = dict.fromkeys((expected[0].weight, expected[4].weight), 0)
    others = [parameter for parameter in expected.parameters() if parameter not in momenta]
    adamw = torch.optim.AdamW(others, 0.01, (0.9, 0.95), weight_decay=0.1)
    for _ in range(3):
        set_random_gradients(network, expected)
        optimizer.step()
        adamw.step()
        for weight in momenta:
            momenta[weight] = 0.95 * momenta[weight] + weight.grad
            update = orthogonalize((weight.grad + 0.95 * momenta[weight]).flatten(1))
            scale = 0.02 * math.sqrt(max(1, update.shape[0] / update.shape[1]))
            weight.data = weight.data * (1 - 0.02 * 0.1) - scale * update.view(weight.shape)
    # In bfloat16, the error would be over a hundred times this tolerance.
    torch.testing.assert_close(
        network.state_dict(), expected.float().state_dict(), atol=1e-6, rtol=0
    )


def test_conv1d_is_updated_like_the_linear_layer_that_it_transposes():
    networks = [
        nn.Sequential(layer, nn.Linear(12, 2)) for layer in (nn.Linear(3, 12), Conv1D(12, 3))
    ]
    linear, conv = (network[0].weight for network in networks)
    conv.data = linear.data.T.contiguous()
    linear.grad = torch.randn(12, 3)
    conv.grad = linear.grad.T.contiguous()
    for network in networks:
        Muon(network.parameters(), network).step()
    torch.testing.assert_close(conv.T, linear)


def test_hidden_matrices_exclude_embeddings_head_and_activations():
    network = nn.Sequential(
        nn.Embedding(8, 4),
        nn.MultiheadAttention(4, 2, add_bias_kv=True),
        nn.LayerNorm((2, 4)),
        nn.Linear(4, 8),
        nn.Linear(8, 2),
        adactflow.AdAct(2),
    )
    network[3].weight = network[0].weight
    matrices = find_hidden_matrices(network)
    names = [name for name, parameter in network.named_parameters() if parameter in matrices]
    assert names == ["1.in_proj_weight", "1.out_proj.weight"]


def test_state_dict_resumes_exactly_in_another_memory_format():
    network = build_network()
    optimizer = Muon(adactflow.parameter_groups(network, curve_lr=0.3), network)
    set_random_gradients(network)
    optimizer.step()
    resumed_network = copy.deepcopy(network)
    resumed = Muon(adactflow.parameter_groups(resumed_network), resumed_network)
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["momentum_buffer"] = state["state"][0]["momentum_buffer"].contiguous()
    resumed.load_state_dict(state)
    set_random_gradients(network, resumed_network)
    optimizer.step()
    resumed.step()
    torch.testing.assert_close(resumed_network.state_dict(), network.state_dict(), atol=0, rtol=0)


def test_task_schedules_each_rate_and_clips_gradients():
    settings = {"curve_lr": 0.3, "head_lr": 0.004, "schedule": "cosine"}
    module = adactflow.Classifier(build_network(), "muon", {"lr": 0.04}, **settings)
    loader = create_loader(torch.randn(16, 2, 3, 3), torch.arange(16) % 3, batch_size=4)
    trainer = create_trainer(1, accumulate_grad_batches=4, gradient_clip_val=1e-3)
    trainer.fit(module, loader)
    (optimizer,) = trainer.optimizers
    rates = {group["name"]: group["initial_lr"] for group in optimizer.param_groups}
    assert rates == {"weights/matrices": 0.04, "weights": 0.02, "curves": 0.3, "head": 0.004}
    assert {group["lr"] for group in optimizer.param_groups} == {0}
    gradients = [
        state["exp_avg"] / 0.1 if "exp_avg" in state else state["momentum_buffer"] / 0.05
        for state in optimizer.state.values()
    ]
    assert nn.utils.get_total_norm(gradients).item() == pytest.approx(1e-3, rel=1e-3)


def test_non_finite_loss_leaves_weights_unchanged():
    network = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
    expected = copy.deepcopy(network.state_dict())
    loader = create_loader(torch.full((4, 2), math.nan), torch.zeros(4))
    with pytest.raises(Diverged, match="an input"):
        create_trainer(1).fit(adactflow.Regressor(network, "muon"), loader)
    torch.testing.assert_close(network.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("arguments", [{"adamw_lr": -1}, {"betas": [2, 2]}, {"adjust_lr_fn": "x"}])
def test_invalid_argument_raises_usage_error_before_data_is_read(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        adactflow.fit("digits", model={"optimizer": "muon", "optimizer_args": arguments})


def test_wsd_schedule_rises_stays_and_falls_to_zero():
    factors = [SCHEDULES["wsd"](progress) for progress in (0, 0.01, 0.02, 0.3, 0.65, 1, 1.1)]
    assert factors == pytest.approx([0.04, 0.52, 1, 1, 0.5, 0, 0])
