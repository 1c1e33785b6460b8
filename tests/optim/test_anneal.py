"""`Anneal` and its parts, against the network's own forward pass, closed forms and Adam."""

import pickle

import numpy as np
import pytest
import torch
from scipy import special
from torch.testing import assert_close

from adactflow import APL, PLU, SAAF, AdAct, PReLU, TableClassifier, convert
from adactflow.backbones.committee import Committee
from adactflow.backbones.input_transforms import TrendExtrapolation
from adactflow.errors import UsageError
from adactflow.optim import Anneal
from adactflow.optim.anneal import soap
from adactflow.optim.anneal.parameterization import (
    EnsembleParameterization,
    IncrementCurves,
    SampledCurves,
)
from adactflow.optim.anneal.schedule import PlateauSchedule, RoundSettings
from adactflow.optim.anneal.training import (
    EnsembleBackprop,
    EnsembleMinibatch,
    create_ensemble_state,
    train_round,
)
from adactflow.optim.anneal.validation import (
    FoldedBatch,
    compute_held_out_mask,
    score_held_out_rows,
    spread_keys,
)
from adactflow.optim.losses import LOSSES
from adactflow.optim.sharded_batch import ShardedBatch
from tests.helpers import has_state_dict, perturb_parameters
from tests.optim.problems import build_model_and_optimizer, make_dataset

MEMBER_COUNT = 4
HIDDEN_SIZE = 6
HIDDEN_LAYER_COUNT = 2


def build_committee(activation_factory, x):
    network = Committee([3], 2, members=MEMBER_COUNT, hidden=HIDDEN_SIZE).double()
    network.activation = activation_factory(network.curve_count).double()
    network.adapt(x)
    return perturb_parameters(network)


def build_folds(x, y, chunk_size):
    return FoldedBatch(ShardedBatch(x, y, x, chunk_size))


class BackpropCase:
    """The weighted losses of a slice of members, by `EnsembleBackprop` and by the network."""

    def __init__(self, activation_factory, is_classification, members, dropout=0.0):
        self.x, self.y = make_dataset(is_classification)
        self.members = members
        self.network = build_committee(activation_factory, self.x)
        self.ensemble = EnsembleParameterization(self.network, self.x)
        self.loss = LOSSES["cross_entropy" if is_classification else "squared_error"]
        self.loss_weights = torch.rand(MEMBER_COUNT, len(self.x)).double()
        self.values = self.ensemble.read_values()
        self.values["scale"] += torch.rand_like(self.values["scale"])
        self.values["scale"][..., -1] = 1  # the bias is not scaled
        is_active = torch.rand(HIDDEN_LAYER_COUNT, HIDDEN_SIZE, len(self.x)) >= dropout
        masks = is_active.double() / (1 - dropout)
        self.backprop = EnsembleBackprop(self.ensemble, members, self.loss, masks)

    def run_backprop(self, values):
        inputs = self.ensemble.transform_inputs(self.x)
        minibatch = EnsembleMinibatch(*inputs, self.y, self.loss_weights)
        local_values = {name: value[self.members] for name, value in values.items()}
        return self.backprop.compute_gradients(local_values, minibatch)

    def compute_network_losses(self, values):
        self.ensemble.write_values(values)
        row_losses = self.loss(self.network.forward_members(self.x), self.y)
        return (row_losses * self.loss_weights).sum(1)[self.members]

    def assert_gradients_match_finite_differences(self, compute_losses):
        _, gradients = self.run_backprop(self.values)
        for name, gradient in gradients.items():
            direction = torch.randn_like(self.values[name])
            if name == "scale":
                direction[..., -1] = 0
            upper, lower = (
                compute_losses({**self.values, name: self.values[name] + step * direction})
                for step in (1e-7, -1e-7)
            )
            slopes = (gradient * direction[self.members]).sum((1, 2))
            assert_close(slopes, (upper - lower) / 2e-7, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.parametrize("members", [slice(0, 4), slice(1, 3)], ids=["all", "shard"])
@pytest.mark.parametrize(
    ("activation_factory", "curves_type"),
    [
        pytest.param(AdAct, IncrementCurves, id="even hinges"),
        pytest.param(lambda n: AdAct(n, [-4, -1, 0, 2.5, 4]), SampledCurves, id="uneven hinges"),
        pytest.param(torch.nn.PReLU, SampledCurves, id="prelu"),
        pytest.param(lambda n: torch.nn.ReLU(), SampledCurves, id="relu"),
    ],
)
@torch.no_grad()
def test_backprop_matches_network(is_classification, members, activation_factory, curves_type):
    case = BackpropCase(activation_factory, is_classification, members)
    assert type(case.ensemble.curves) is curves_type
    losses, _ = case.run_backprop(case.values)
    assert_close(losses, case.compute_network_losses(case.values))
    case.assert_gradients_match_finite_differences(case.compute_network_losses)


@torch.no_grad()
def test_backprop_gradient_is_exact_with_dropout_and_smooth_curves():
    case = BackpropCase(SAAF, is_classification=False, members=slice(0, 4), dropout=0.5)
    case.assert_gradients_match_finite_differences(lambda values: case.run_backprop(values)[0])


@torch.no_grad()
def test_parameterization_round_trip_preserves_outputs():
    x, _ = make_dataset()
    network = build_committee(AdAct, x)
    expected = network.forward_members(x)
    ensemble = EnsembleParameterization(network, x)
    ensemble.write_values(ensemble.read_values())
    assert_close(network.forward_members(x), expected)


def test_soap_without_rotation_equals_adam():
    value = torch.randn(2, 3, 4, dtype=torch.float64)
    state = soap.create_state(value, is_matrix=False)
    expected = value.clone()
    adam = torch.optim.Adam([expected], 0.1, (soap.ADAM_BETA1, soap.ADAM_BETA2))
    for step in range(1, 60):
        expected.grad = torch.randn_like(value)
        value -= 0.1 * soap.compute_update(state, expected.grad, step)
        adam.step()
    assert_close(value, expected, rtol=1e-5, atol=1e-5)


def test_soap_bases_converge_to_gradient_eigenvectors():
    eigenvectors = [torch.linalg.qr(torch.randn(size, size).double()).Q for size in (3, 4)]
    left, right = (basis * 0.3 ** torch.arange(len(basis)) for basis in eigenvectors)
    state = soap.create_state(torch.zeros(1, 3, 4).double(), is_matrix=True)
    for step in range(1, 300):
        soap.compute_update(state, left @ torch.randn(1, 3, 4).double() @ right.T, step)
    for key, expected in zip(("rows axes", "columns axes"), eigenvectors, strict=True):
        assert (expected.T @ state[key][0]).diagonal().abs().min() > 0.95


@pytest.mark.parametrize("row_count", [160, 5000, 300_000])
def test_folds_are_disjoint_balanced_and_shared_by_pairs(row_count):
    is_held_out = compute_held_out_mask(12, spread_keys(torch.arange(row_count)), row_count)
    assert torch.equal(is_held_out[::2], is_held_out[1::2])
    assert is_held_out[::2].sum(0).max() == 1
    assert (is_held_out.sum(1) - min(row_count / 16, 6000)).abs().max() <= 4


@torch.no_grad()
def test_train_round_ignores_targets_in_members_fold():
    x, y = make_dataset()
    network, optimizer = build_model_and_optimizer("anneal")
    ensemble = EnsembleParameterization(network, x)
    initial_state = create_ensemble_state(ensemble)
    settings = RoundSettings(range(1, 9), 32, lr_multiplier=1, penalty_multiplier=1, dropout=0.1)

    def train_first_layer(targets):
        folds = build_folds(x, targets, chunk_size=50)
        state, _ = train_round(
            initial_state, settings, ensemble, optimizer.loss, folds, lambda fraction: None
        )
        return state["layer 0"]["average"]

    is_in_first_fold = compute_held_out_mask(4, spread_keys(torch.arange(len(x))), len(x))[0]
    original = train_first_layer(y)
    perturbed = train_first_layer(y + is_in_first_fold[:, None])
    assert list(map(torch.equal, original, perturbed)) == [True, True, False, False]


@torch.no_grad()
def test_held_out_score_estimates_loss_of_whole_ensemble():
    class NoisyEnsemble:
        """Members have independent errors, so the mean of m has an expected loss of 1 + 4 / m."""

        members = 12

        def forward_members(self, x):
            return 2 * torch.randn(self.members, len(x), 1)

    x = torch.randn(90_000, 1)
    score = score_held_out_rows(NoisyEnsemble(), LOSSES["squared_error"], build_folds(x, x, 10_000))
    assert score.loss == pytest.approx(1 + 4 / 12, rel=0.05)


def simulate_schedule(schedule, held_out_losses):
    """Return the settings of each round until the schedule finishes."""
    rounds = []
    for loss in held_out_losses:
        rounds.append(schedule.plan_round())
        schedule = schedule.record_round(rounds[-1], loss)
        if schedule.is_finished:
            return rounds
    pytest.fail(f"The schedule has not finished after {len(rounds)} rounds.")


def test_schedule_raises_penalty_on_early_plateau():
    rounds = simulate_schedule(PlateauSchedule(1000, 12, 1.0), [0.5] * 99)
    assert [r.penalty_multiplier for r in rounds] == pytest.approx([1, 1, 3, 9, 27, 27, 27, 27])


def test_schedule_decays_learning_rate_on_late_plateau():
    losses = [0.5 * 0.99 ** min(index, 9) for index in range(99)]
    rounds = simulate_schedule(PlateauSchedule(1000, 12, 1.0), losses)
    assert max(r.penalty_multiplier for r in rounds) <= 1
    assert [r.lr_multiplier for r in rounds[10:]] == pytest.approx(0.5 ** np.arange(4))


def test_schedule_gives_large_table_ten_epochs_and_low_dropout():
    rounds = simulate_schedule(PlateauSchedule(100_000, 2, 1.0), [0.5] * 99)
    rows_at_full_rate = sum(len(r.steps) * r.batch_size for r in rounds if r.lr_multiplier == 1)
    assert 10 <= rows_at_full_rate / 100_000 < 12
    assert max(r.dropout for r in rounds) < 0.02


@pytest.mark.parametrize(("output_count", "expected"), [(1, 0.15), (10, 0.15), (200, 0.0075)])
def test_schedule_lowers_dropout_for_many_outputs(output_count, expected):
    schedule = PlateauSchedule(1000, 12, 1.0, output_count)
    assert schedule.plan_round().dropout == pytest.approx(expected)


@pytest.mark.parametrize("row_count", [2, 700, 50_000, 10**7])
def test_schedule_ends_at_low_learning_rate_without_plateau(row_count):
    rounds = simulate_schedule(PlateauSchedule(row_count, 2, 1.0), 0.9 ** np.arange(40))
    steps = [step for settings in rounds for step in settings.steps]
    assert steps == list(range(1, len(steps) + 1))
    assert 0 < rounds[-1].lr_multiplier < 0.1


def test_anneal_decays_learning_rate_and_restores_best_round():
    x, y = make_dataset()
    network, optimizer = build_model_and_optimizer("anneal")
    reports = []
    while not optimizer.finished:
        optimizer.step(x, y)
        reports.append(optimizer.report)
    learning_rates = [report["learning_rate"] for report in reports]
    assert learning_rates[-1] < max(learning_rates) / 4
    with torch.no_grad():
        final_score = score_held_out_rows(network, optimizer.loss, build_folds(x, y, 1000))
    assert final_score.loss == pytest.approx(min(report["held_out_loss"] for report in reports))


def test_anneal_rejects_reordered_rows():
    x, y = make_dataset()
    _, optimizer = build_model_and_optimizer("anneal")
    optimizer.step(x, y)
    with pytest.raises(UsageError, match="same order"):
        optimizer.step(x.flip(0), y.flip(0))


def test_interrupted_round_is_rolled_back():
    x, y = make_dataset()
    network, optimizer = build_model_and_optimizer("anneal")
    reference_network, reference_optimizer = build_model_and_optimizer("anneal")

    def interrupt_second_half(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    optimizer.step(x, y)
    reference_optimizer.step(x, y)
    optimizer.progress_hooks.append(interrupt_second_half)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(x, y)
    optimizer.progress_hooks.clear()
    assert optimizer.step(x, y) == reference_optimizer.step(x, y)
    assert has_state_dict(network, reference_network.state_dict())


def test_anneal_is_invariant_to_target_scale():
    x, y = make_dataset()

    def train_with_scale(scale):
        network, optimizer = build_model_and_optimizer("anneal")
        objectives = [optimizer.step(x, scale * y) / scale**2 for _ in range(3)]
        return objectives, network(x) / scale

    expected = train_with_scale(1)
    assert_close(train_with_scale(2.0**-12), expected)
    assert_close(train_with_scale(2.0**16), expected)


def test_anneal_rejects_shared_curves():
    network = Committee([3], 2)
    network.activation = AdAct(network.curve_count, shared=True)
    with pytest.raises(UsageError, match="do not share"):
        Anneal(network)


def test_anneal_rejects_frozen_layers():
    network = Committee([3], 2)
    network.weights[0].requires_grad_(False)
    with pytest.raises(UsageError, match="unfreeze"):
        Anneal(network)


@pytest.mark.parametrize("activation_factory", [SAAF, APL, PLU, PReLU, lambda n: torch.nn.GELU()])
def test_anneal_trains_every_activation_type(activation_factory):
    x, y = make_dataset()
    network = Committee([3], 2, members=2, hidden=8).double()
    network.activation = activation_factory(network.curve_count).double()
    initial_parameters = [parameter.clone() for parameter in network.activation.parameters()]
    optimizer = Anneal(network)
    for _ in range(5):
        optimizer.step(x, y)
    assert (network(x) - y).square().mean() < 0.3 * y.var(0).mean()
    assert not any(map(torch.equal, initial_parameters, network.activation.parameters()))


def test_anneal_selects_three_relevant_columns_among_200():
    x = torch.randn(1400, 200)
    y = x[:, 0] + x[:, 1].abs() + (x[:, 2] > 0.5)
    network = Committee([200], 1, training_rows=400, members=2)
    network.activation = AdAct(network.curve_count, 65)
    optimizer = Anneal(network)
    for _ in range(4):
        optimizer.step(x[:400], y[:400])
    assert (network(x[400:])[:, 0] - y[400:]).square().mean() < 0.1 * y.var()


def test_anneal_predicts_accurate_probabilities_for_rare_class():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(4000, 5))
    true_probabilities = special.expit(2 * (x[:, 0] > 1) + x[:, 1] - 3.5)
    labels = generator.random(4000) < true_probabilities
    model = TableClassifier(members=4).fit(x[:2000], labels[:2000])
    assert np.abs(model.predict_proba(x[2000:])[:, 1] - true_probabilities[2000:]).mean() < 0.025


def test_committee_conversion_does_not_depend_on_kernels(isolated_backends):
    isolated_backends.clear()
    network = convert(Committee([3], 1), "adact", torch.randn(50, 3))
    assert len(network.activation.offset) == 144
    assert network.activation.channel_dim == -1


@pytest.mark.parametrize("name", ["keys", "weights"])
def test_step_rejects_per_row_argument_of_other_length(name):
    optimizer = Anneal(Committee([3], 1, hidden=4, members=2))
    with pytest.raises(UsageError, match=f"{name} has 9 rows, but inputs has 10"):
        optimizer.step(torch.randn(10, 3), torch.randn(10, 1), **{name: torch.ones(9)})


def test_epoch_repeats_rows_in_proportion_to_periodic_weights():
    x = torch.zeros(3000, 1)
    folds = FoldedBatch(ShardedBatch(x, x, x, 100), weights=torch.tensor([0.0, 1, 5]).repeat(1000))
    counts = folds.draw_epoch(torch.Generator().manual_seed(0)).bincount(minlength=3000)
    assert_close(counts.view(-1, 3).float().mean(0), torch.tensor([0, 0.5, 2.5]), atol=0.06, rtol=0)


def test_input_range_includes_rows_outside_sample_and_rows_of_warm_start(monkeypatch):
    monkeypatch.setattr(Committee, "sample_size", 8)
    x, y = make_dataset()
    network, optimizer = build_model_and_optimizer("anneal")
    optimizer.step(x, y)
    assert_close(network.whitened.high[:, 0], x.amax(0))
    Anneal(network).step(2 * x, y)
    assert_close(network.whitened.low[:, 0], 2 * x.amin(0))


def test_state_dict_holds_no_training_row():
    x, y = make_dataset()
    _, optimizer = build_model_and_optimizer("anneal")
    optimizer.step(x, y)
    content = pickle.dumps(optimizer.state_dict())
    assert not any(row.numpy().tobytes() in content for row in x)


@pytest.mark.parametrize(("noise_fraction", "expected"), [(0.0, [-2, 2]), (0.5, [-2, 0.04])])
def test_trend_beyond_single_row_needs_low_noise(noise_fraction, expected):
    x = torch.cat([torch.linspace(0, 0.6, 200), torch.ones(1)])[:, None]
    trend = TrendExtrapolation([0], output_count=1)
    trend.adapt(x)
    trend.fit_slopes(x, 2 * x, noise_fraction)
    actual = trend(torch.tensor([[-1.0, 2.0]]))[0].tolist()
    assert actual == pytest.approx(expected, rel=0.02)
