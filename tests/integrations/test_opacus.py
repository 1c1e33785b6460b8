"""Opacus accepts a converted model, and computes its true per-sample gradients."""

import copy

import opacus
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from adactflow import calibrate, parameter_groups
from tests.conversion.networks import INPUT, ReusedModuleNet, convert_and_perturb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_gradients_per_sample(model, x):
    """Return a tensor of shape (samples, ...) for each parameter, by one backward per sample."""
    losses = (model(sample[None]).square().sum() for sample in x)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]
    return [torch.stack(samples) for samples in zip(*gradients, strict=True)]


def assert_true_grad_samples(model, reference, x):
    model(x).square().sum().backward()
    actual = [parameter.grad_sample for parameter in model.parameters()]
    assert_close(actual, compute_gradients_per_sample(reference, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", ["adact", "saaf", "prelu"])
def test_grad_samples_equal_gradients_of_single_samples(activation):
    model = convert_and_perturb(ReusedModuleNet(act=nn.GELU()), activation=activation)
    reference = copy.deepcopy(model)
    assert opacus.GradSampleModule.validate(model) == []
    wrapped = opacus.GradSampleModule(model, loss_reduction="sum")
    assert model.state_dict().keys() == reference.state_dict().keys()
    assert_true_grad_samples(wrapped, reference, INPUT[:4])


def test_grad_samples_use_knots_loaded_after_wrapping():
    model = convert_and_perturb(ReusedModuleNet())
    reference = copy.deepcopy(model)
    calibrate(reference, INPUT)
    wrapped = opacus.GradSampleModule(model, loss_reduction="sum")
    model.load_state_dict(reference.state_dict())
    assert_true_grad_samples(wrapped, reference, INPUT[:4])


def test_activations_inside_module_with_own_parameters_get_grad_samples():
    x = torch.randn(3, 3, 16, 16)
    vit = timm.models.VisionTransformer(16, 8, num_classes=2, embed_dim=8, depth=1, num_heads=1)
    model = convert_and_perturb(vit, x)
    reference = copy.deepcopy(model)
    assert_true_grad_samples(opacus.GradSampleModule(model, loss_reduction="sum"), reference, x)


def test_batch_norm_is_still_rejected():
    model = convert_and_perturb(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU()))
    with pytest.raises(NotImplementedError, match="BatchNorm1d"):
        opacus.GradSampleModule(model)


def test_private_step_applies_mean_of_clipped_gradients():
    model = convert_and_perturb(ReusedModuleNet())
    gradients = compute_gradients_per_sample(model, INPUT)
    norms = torch.cat([gradient.flatten(1) for gradient in gradients], 1).norm(dim=1)
    max_norm = norms.median().item()
    scales = (max_norm / norms).clamp(max=1) / len(INPUT)
    expected = [
        parameter.detach() - torch.tensordot(scales, gradient, 1)
        for parameter, gradient in zip(model.parameters(), gradients, strict=True)
    ]
    wrapped, optimizer, _ = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(parameter_groups(model), lr=1.0),
        data_loader=DataLoader(TensorDataset(INPUT), batch_size=len(INPUT)),
        noise_multiplier=0.0,
        max_grad_norm=max_norm,
    )
    wrapped(INPUT).square().sum(1).mean().backward()
    optimizer.step()
    assert_close(list(model.parameters()), expected, rtol=1e-4, atol=1e-4)
