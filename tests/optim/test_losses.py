"""The regression losses against scikit-learn, NumPy and autograd, alone and under `fit`."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.testing import assert_close

import adactflow
from adactflow.optim.losses import PinballLoss, PoissonDeviance, compute_weighted_quantile


def compute_pinball(targets, predictions):
    return metrics.mean_pinball_loss(targets, predictions, alpha=0.8)


@pytest.mark.parametrize(
    ("loss", "compute_expected"),
    [
        (PinballLoss(0.8), compute_pinball),
        (PoissonDeviance(), lambda y, outputs: metrics.mean_poisson_deviance(y, outputs.exp())),
    ],
)
def test_loss_matches_scikit_learn_and_gradient_matches_autograd(loss, compute_expected):
    targets = torch.poisson(torch.ones(50, 1)).double()
    outputs = torch.randn(50, 1, dtype=torch.float64, requires_grad=True)
    losses = loss(outputs, targets)
    assert losses.mean().item() == pytest.approx(compute_expected(targets, outputs.detach()))
    (gradient,) = torch.autograd.grad(losses.sum(), outputs)
    assert_close(loss.compute_gradient(outputs, targets), gradient)


def test_poisson_hessian_root_matches_autograd():
    loss, targets, outputs = PoissonDeviance(), torch.rand(5, 1), torch.randn(5, 1)
    hessian = torch.func.hessian(lambda x: loss(x, targets).sum())(outputs).view(5, 5)
    roots = loss.apply_hessian_root(outputs, torch.ones(5, 1), targets)
    assert_close(roots.flatten().square().diag(), hessian)


@pytest.mark.parametrize("quantile", [0.01, 0.37, 0.99])
def test_weighted_quantile_matches_numpy(quantile):
    values, weights = torch.randn(40, 3).double(), torch.randint(4, (40,)).double()
    expected = np.quantile(
        values.numpy(), quantile, 0, method="inverted_cdf", weights=weights.numpy()
    )
    np.testing.assert_array_equal(compute_weighted_quantile(values, weights, quantile), expected)


@pytest.fixture
def fit_counts(tmp_path, no_figures):
    """Return a function that trains on counts, and returns the run and its test rows' values."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2, 600))
    y = generator.poisson(np.exp(2 + 0.5 * x))
    for index, name in enumerate(("train", "test")):
        path = tmp_path / f"{name}.csv"
        np.savetxt(path, np.c_[x[index], y[index]], delimiter=",", header="x,count", comments="")

    def fit(**model):
        data = {"path": tmp_path, "target": "count"}
        trainer = {"max_epochs": 6, "default_root_dir": tmp_path / "runs"}
        run = adactflow.fit("table", data=data, model=model, trainer=trainer, verbose=False)
        return run, y[1], adactflow.load(run.checkpoint).predict({"x": x[1]})["prediction"]

    return fit


def test_fit_with_quantile_loss_logs_pinball_and_coverage(fit_counts):
    run, y, predictions = fit_counts(loss="quantile", quantile=0.8, backbone_args={"members": 4})
    assert run.metrics["test_pinball"] == pytest.approx(compute_pinball(y, predictions), rel=1e-4)
    assert run.metrics["test_coverage"] == pytest.approx(np.mean(y <= predictions), abs=0.002)
    assert run.metrics["test_coverage"] == pytest.approx(0.8, abs=0.08)


def test_fit_with_poisson_loss_and_adam_reaches_deviance_of_true_means(fit_counts):
    run, y, predictions = fit_counts(loss="poisson", optimizer="adam", optimizer_args={"lr": 0.01})
    expected = metrics.mean_poisson_deviance(y, predictions)
    assert run.metrics["test_deviance"] == pytest.approx(expected, rel=1e-4)
    assert expected < 1.3  # It is about 1 for the true means, and 3.3 for a constant.


@pytest.mark.parametrize(
    ("optimizer", "loss", "message"),
    [("owo", PoissonDeviance(), "least squares"), ("cg", PinballLoss(0.5), "no curvature")],
)
def test_optimizer_rejects_unsuitable_loss(optimizer, loss, message):
    optimizer_class = getattr(adactflow.optim, optimizer.upper())
    with pytest.raises(adactflow.UsageError, match=message):
        optimizer_class(torch.nn.Linear(2, 1), loss).step(torch.rand(9, 2), torch.rand(9, 1))
