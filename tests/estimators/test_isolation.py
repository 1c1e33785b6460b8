"""A fit neither reads nor changes the state of its process, and is atomic."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.exceptions import NotFittedError

from adactflow import TableClassifier, TableRegressor, UsageError
from adactflow.backbones.committee import Committee
from adactflow.plugins import registry
from adactflow.threads import map_on_threads, use_one_thread

X = np.random.default_rng(0).normal(size=(80, 3))
Y = X[:, 0] * X[:, 1]
SMALL_MODEL = {"members": 2, "hidden": 8, "max_iter": 1}


def fit_and_predict(_index=None):
    return TableRegressor(**SMALL_MODEL).fit(X, Y).predict(X)


@contextlib.contextmanager
def use_float64_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def pretend_two_ranks():
    """Report a process group that does not exist, so that any collective raises."""
    return mock.patch.multiple(
        torch.distributed, is_initialized=lambda: True, get_world_size=lambda: 2
    )


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(
    "create_context",
    [
        pytest.param(lambda: torch.autocast("cpu"), id="autocast"),
        pytest.param(lambda: torch.device("meta"), id="default_device"),
        torch.inference_mode,
        use_float64_default,
        pretend_two_ranks,
    ],
)
def test_result_does_not_depend_on_callers_context(create_context):
    expected = fit_and_predict()
    with create_context():
        actual = fit_and_predict()
    np.testing.assert_array_equal(actual, expected)


def test_concurrent_fits_neither_use_nor_rewind_global_generator():
    expected = fit_and_predict()
    torch.manual_seed(1)
    draws = []
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(fit_and_predict) for _ in range(3)]
        while not all(future.done() for future in futures):
            draws.append(torch.rand(()).item())
    for future in futures:
        np.testing.assert_array_equal(future.result(), expected)
    generator = torch.Generator().manual_seed(1)
    assert draws == [torch.rand((), generator=generator).item() for _ in draws]


def test_failed_fit_changes_no_attribute():
    model = TableClassifier(**SMALL_MODEL)
    invalid_inputs = {"a": np.full(80, np.inf)}
    with pytest.raises(UsageError):
        model.fit(invalid_inputs, Y > 0)
    assert vars(model) == model.get_params()
    with pytest.raises(NotFittedError):
        model.predict(X)
    expected = model.fit(X, np.where(Y > 0, "high", "low")).predict(X)
    with pytest.raises(UsageError):
        model.fit(invalid_inputs, Y > 0)
    np.testing.assert_array_equal(model.predict(X), expected)


def test_fit_and_predict_use_no_thread_pool(two_threads, monkeypatch):
    thread_counts = set()
    forward_members = Committee.forward_members

    def record_thread_count(network, x):
        thread_counts.add(torch.get_num_threads())
        return forward_members(network, x)

    monkeypatch.setattr(Committee, "forward_members", record_thread_count)
    fit_and_predict()
    assert thread_counts == {1}
    assert torch.get_num_threads() == 2


def test_map_on_threads_keeps_order_and_restores_thread_count(two_threads):
    def get_thread_count(item):
        with use_one_thread():
            pass
        return item, torch.get_num_threads()

    assert list(map_on_threads(get_thread_count, range(50))) == [(i, 1) for i in range(50)]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


def test_random_state_seeds_plugin_activation_with_random_initial_values(monkeypatch):
    def create_random_prelu(channels):
        activation = torch.nn.PReLU(channels)
        torch.nn.init.uniform_(activation.weight)
        activation.weight.data += torch.randn(channels) + torch.rand_like(activation.weight)
        return activation

    load_plugin = registry.load_plugin
    monkeypatch.setattr(
        registry,
        "load_plugin",
        lambda group, name: create_random_prelu if name == "random" else load_plugin(group, name),
    )
    rng_state = torch.get_rng_state()
    model = TableRegressor(activation="random", **SMALL_MODEL)
    np.testing.assert_array_equal(model.fit(X, Y).predict(X), model.fit(X, Y).predict(X))
    assert torch.equal(torch.get_rng_state(), rng_state)
