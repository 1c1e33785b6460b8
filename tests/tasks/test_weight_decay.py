import copy

import pytest
import torch
from torch import nn

import adactflow
from adactflow.backbones.committee import Committee
from adactflow.optim.curves import decay_towards_initial_values
from tests.helpers import has_state_dict
from tests.tasks.training import create_loader, create_trainer, run_fit


class Wave(nn.Module):
    def __init__(self, channels, channel_dim):
        super().__init__()
        self.frequency = nn.Parameter(1 + torch.rand(channels))

    def forward(self, x):
        return x + torch.sin(self.frequency * x)


class OffsetWave(nn.Module):
    """`Wave` in the form of the built-in activations, which any decay treats correctly."""

    def __init__(self, wave):
        super().__init__()
        self.start = wave.frequency.detach().clone()
        self.offset = nn.Parameter(torch.zeros_like(self.start))

    def forward(self, x):
        return x + torch.sin((self.start + self.offset) * x)


def build_network(inputs):
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(inputs)
    return adactflow.convert(network, Wave, inputs)


@pytest.mark.parametrize("closure_style", ["none", "positional", "keyword"])
@pytest.mark.parametrize("optimizer_name", ["SGD", "Adam", "AdamW", "RMSprop", "Adafactor"])
def test_decay_equals_that_of_an_activation_that_learns_an_offset(optimizer_name, closure_style):
    inputs = torch.randn(16, 3, dtype=torch.float64)
    network = build_network(inputs)
    reference = copy.deepcopy(network)
    reference[1] = OffsetWave(network[1])
    for model in (network, reference):
        optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), 0.05, weight_decay=0.5)
        for _ in range(2):  # The second call has no effect.
            decay_towards_initial_values(optimizer, model)

        def compute_loss(model=model):
            model.zero_grad()
            (model(inputs) - inputs[:, :1]).square().mean().backward()

        for _ in range(5):
            if closure_style == "none":
                compute_loss()
                optimizer.step()
            elif closure_style == "positional":
                optimizer.step(compute_loss)
            else:
                optimizer.step(closure=compute_loss)
    assert reference[1].offset.abs().max() > 1e-4
    torch.testing.assert_close(network[1].frequency, reference[1].start + reference[1].offset)
    torch.testing.assert_close(network[0].weight, reference[0].weight)


def test_error_in_closure_leaves_the_parameters_unchanged():
    network = build_network(torch.randn(2, 3))
    expected = copy.deepcopy(network.state_dict())
    optimizer = torch.optim.AdamW(network.parameters())
    decay_towards_initial_values(optimizer, network)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert has_state_dict(network, expected)


def test_resumed_trainer_decays_towards_the_first_runs_random_initial_values(tmp_path):
    inputs = torch.randn(32, 3)
    loader = create_loader(inputs, inputs[:, 0], batch_size=16)
    settings = {"optimizer": "adamw", "optimizer_args": {"lr": 0.1, "weight_decay": 0.5}}
    first, other = (adactflow.Regressor(build_network(inputs), **settings) for _ in range(2))
    uninterrupted = copy.deepcopy(first)
    create_trainer(2).fit(uninterrupted, loader)
    trainer = create_trainer(1)
    trainer.fit(first, loader)
    trainer.save_checkpoint(tmp_path / "first.ckpt")
    create_trainer(2).fit(other, loader, ckpt_path=tmp_path / "first.ckpt")
    assert has_state_dict(other, uninterrupted.state_dict())


def test_fit_does_not_decay_an_activation_that_has_no_gradient(tmp_path):
    inputs = torch.randn(64, 3)
    network = build_network(inputs)
    nn.init.zeros_(network[2].weight).requires_grad_(False)
    model = {"backbone": network, "optimizer": "adamw", "optimizer_args": {"weight_decay": 100}}
    data = {"path": {"x": inputs.numpy(), "y": inputs[:, 0].numpy()}}
    trained = run_fit(tmp_path, "arrays", {"max_epochs": 2}, data=data, model=model).module.network
    torch.testing.assert_close(trained[1].frequency, network[1].frequency)
    assert trained[0].weight.norm() < 0.99 * network[0].weight.norm()


class FlatActivation(nn.Module):
    """Its parameter has a gradient of 0, so only a penalty can move it."""

    def __init__(self, channels, channel_dim):
        super().__init__()
        self.unused = nn.Parameter(1 + torch.rand(channels))

    def forward(self, x):
        return x + 0 * self.unused


def test_anneal_shrinks_an_activations_parameters_towards_their_initial_values():
    inputs = torch.randn(64, 3)
    network = adactflow.convert(Committee([3], 1, members=2, hidden=4), FlatActivation, inputs)
    expected = network.activation.unused.clone()
    adactflow.optim.Anneal(network).step(inputs, inputs[:, 0])
    torch.testing.assert_close(network.activation.unused, expected)
