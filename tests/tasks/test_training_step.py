"""The first-order training step: operator counts, synchronization, precision and divergence."""

import collections
import contextlib

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import adactflow
from adactflow import checkpoints
from adactflow.data import Digits, device_cache
from tests.commands import get_checkpoint_path
from tests.tasks.fused_network import FusedNetwork
from tests.tasks.training import create_trainer, run_fit

# The host must wait for the result of these operators, or for its shape.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "nonzero",
    "_linalg_check_errors",
}
WARMUP_STEP_COUNT = 2
MEASURED_STEP_COUNT = 4
STEP_COUNT = WARMUP_STEP_COUNT + MEASURED_STEP_COUNT

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace != "profiler" and not operator.is_view:
            self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


class ForbidListConversion(TorchFunctionMode):
    """Fails on `tolist`, which reads a tensor without dispatching an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function is not torch.Tensor.tolist
        return function(*args, **(kwargs or {}))


class MeasuredStepContexts(Callback):
    """Keeps `contexts` entered from the end of the warmup to the end of the last step."""

    def __init__(self, *contexts):
        self.contexts = contexts
        self.stack = contextlib.ExitStack()

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_index):
        if batch_index + 1 == WARMUP_STEP_COUNT:
            for context in self.contexts:
                self.stack.enter_context(context)
        if batch_index + 1 == STEP_COUNT:
            self.stack.close()

    def on_exception(self, trainer, task, exception):
        self.stack.close()


class SetupRecorder(Callback):
    def on_train_batch_start(self, trainer, task, batch, batch_index):
        self.train_precision = trainer.precision
        self.device_splits = list(trainer.datamodule._device_splits.values())

    def on_test_start(self, trainer, task):
        self.test_precision = trainer.precision


def fit_digits(directory, callbacks, model=None, **trainer):
    """Train for `STEP_COUNT` steps with all the callbacks and defaults of `adactflow.fit`."""
    trainer = {
        "max_epochs": 1,
        "limit_train_batches": STEP_COUNT,
        "callbacks": callbacks,
        **trainer,
    }
    model = {"backbone": FusedNetwork(), "activation_args": {}, **(model or {})}
    return run_fit(directory, "digits", trainer, model=model)


def train_classifier(network, callbacks=None, accelerator="cpu", **task_args):
    """Train for `STEP_COUNT` steps under a plain Trainer, and return the state dict."""
    data = Digits()
    task = adactflow.Classifier(network, description=data.description, **task_args)
    options = {"limit_train_batches": STEP_COUNT, "limit_val_batches": 0, "devices": 1}
    create_trainer(1, callbacks=callbacks, accelerator=accelerator, **options).fit(task, data)
    return task.state_dict()


@pytest.mark.parametrize(
    ("model", "trainer"),
    [
        ({}, {}),
        ({"activation": "saaf", "optimizer": "sgd"}, {"log_every_n_steps": 1}),
        ({}, {"precision": "bf16-mixed", "gradient_clip_val": 1.0}),
    ],
    ids=str,
)
def test_step_dispatches_no_synchronizing_operator(tmp_path, device, model, trainer):
    counter = OperatorCounter()
    callback = MeasuredStepContexts(counter, ForbidListConversion())
    fit_digits(tmp_path, callback, model, accelerator=device, **trainer)
    assert counter.counts["curve"] == counter.counts["curve_backward"] == 3 * MEASURED_STEP_COUNT
    assert not SYNCHRONIZING_OPERATORS & counter.counts.keys()
    assert any(name.startswith("_fused_") for name in counter.counts)


@pytest.mark.parametrize("activation", ["adact", "saaf"])
def test_converted_step_has_fewer_operators_than_plain_step(activation):
    def count_operators(network):
        counter = OperatorCounter()
        train_classifier(
            network.to(memory_format=torch.channels_last), MeasuredStepContexts(counter)
        )
        return counter.counts.total()

    converted = adactflow.convert(FusedNetwork(), activation, torch.zeros(2, 1, 8, 8))
    assert count_operators(converted) < count_operators(FusedNetwork())


@pytest.mark.parametrize("activation", ["adact", "saaf"])
def test_fused_layer_is_two_operators_forward_and_one_backward(device, activation):
    x = torch.randn(6, 4, device=device)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.ReLU()).to(device)
    adactflow.convert(model, activation, x)
    with OperatorCounter() as counter:
        torch.autograd.grad(model(x), list(model.parameters()), x)
    assert counter.counts == {"statistics": 1, "curve": 1, "curve_backward": 1}


@contextlib.contextmanager
def forbid_cuda_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("memory_fraction", [device_cache.MAX_MEMORY_FRACTION, 0])
def test_default_gpu_step_never_synchronizes(tmp_path, monkeypatch, memory_fraction):
    monkeypatch.setattr(device_cache, "MAX_MEMORY_FRACTION", memory_fraction)
    recorder = SetupRecorder()
    fit_digits(tmp_path, [recorder, MeasuredStepContexts(forbid_cuda_synchronization())])
    has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
    assert recorder.train_precision == ("bf16-mixed" if has_bfloat16 else "32-true")
    assert {split is not None for split in recorder.device_splits} == {memory_fraction > 0}


@pytest.mark.parametrize(
    ("model", "trainer", "expected"),
    [
        ({}, {}, "bf16-mixed"),
        ({}, {"precision": 32}, "32-true"),
        ({"optimizer": "olf", "optimizer_args": {}}, {}, "32-true"),
    ],
    ids=str,
)
def test_bfloat16_is_default_for_training_only(tmp_path, monkeypatch, model, trainer, expected):
    monkeypatch.setattr("adactflow.run.fitting.has_native_bfloat16", lambda device: True)
    recorder = SetupRecorder()
    model = {"activation": None, **model}
    fit_digits(tmp_path, recorder, model, accelerator="cpu", limit_train_batches=1, **trainer)
    assert (recorder.train_precision, recorder.test_precision) == (expected, "32-true")


def test_feature_vectors_train_in_float32_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr("adactflow.run.fitting.has_native_bfloat16", lambda device: True)
    recorder = SetupRecorder()
    model = {"optimizer": "adam", "activation": None, "activation_args": {}}
    run_fit(tmp_path, "sine", {"max_steps": 1, "callbacks": recorder}, model=model)
    assert recorder.train_precision == "32-true"


def test_training_on_device_cache_matches_training_on_host_arrays(monkeypatch):
    network = FusedNetwork()
    cached_network = FusedNetwork()
    cached_network.load_state_dict(network.state_dict())
    expected = train_classifier(network)
    # The CPU simulates a device with its own memory.
    monkeypatch.setattr(device_cache, "has_separate_memory", lambda device: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**30))
    recorder = SetupRecorder()
    torch.testing.assert_close(train_classifier(cached_network, recorder), expected, rtol=0, atol=0)
    assert [len(inputs) for inputs, _ in recorder.device_splits] == [1294]


def test_fused_optimizer_resumes_from_other_memory_format(tmp_path):
    # FSDP saves contiguous convolution state, and a single process uses channels-last.
    model = {"backbone": FusedNetwork(), "activation": None, "schedule": "constant"}
    run = fit_digits(tmp_path, [], model)
    original_path = get_checkpoint_path(run, "last")
    checkpoint = torch.load(original_path)
    for state in checkpoint["optimizer_states"][0]["state"].values():
        state.update({name: value.contiguous() for name, value in state.items()})
    contiguous_path = tmp_path / "contiguous.ckpt"
    torch.save(checkpoint, contiguous_path)

    def resume_from(path):
        model = {"backbone": FusedNetwork()}
        run = run_fit(tmp_path, trainer={"max_epochs": 2}, ckpt_path=path, model=model)
        return checkpoints.read_checkpoint(get_checkpoint_path(run, "last")).state_dict

    torch.testing.assert_close(resume_from(contiguous_path), resume_from(original_path))


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_true_half_precision_reports_error_of_unrounded_data(tmp_path, device, precision):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1000, 2)).astype(np.float32)
    y = 2050 + 3 * x[:, 0] + generator.normal(size=1000).astype(np.float32)
    x += 4000
    arrays = {"x_train": x[:800], "y_train": y[:800], "x_test": x[800:], "y_test": y[800:]}
    model = {"optimizer": "sgd", "optimizer_args": {"lr": 0.1}}
    trainer = {"precision": precision, "accelerator": device, "max_epochs": 6}
    run = run_fit(tmp_path, "arrays", trainer, data={"path": arrays}, model=model)
    errors = adactflow.load(run.checkpoint).predict(x[800:])["prediction"] - y[800:]
    assert run.metrics["test_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.02)
    assert 0.85 < run.metrics["test_rmse"] < 1.2  # The noise has a standard deviation of 1.


class InfiniteOutputInjector(Callback):
    """Makes the head's output infinite from `batch_index` on, and records the weights before."""

    def __init__(self, batch_index):
        self.batch_index = batch_index

    def on_train_batch_start(self, trainer, task, batch, batch_index):
        if batch_index == self.batch_index:
            self.task = task
            self.weights = [parameter.detach().clone() for parameter in task.parameters()]
            task.network.head.register_forward_hook(lambda layer, args, output: output * torch.inf)


@pytest.mark.parametrize("batch_index", [2, STEP_COUNT - 1], ids=["middle", "last"])
@pytest.mark.parametrize("optimizer_args", [{}, {"fused": False}], ids=str)
def test_diverged_step_changes_no_weight(tmp_path, device, batch_index, optimizer_args):
    injector = InfiniteOutputInjector(batch_index)
    with pytest.raises(adactflow.UsageError, match=r"diverged in epoch 0: .* output of head "):
        fit_digits(tmp_path, injector, {"optimizer_args": optimizer_args}, accelerator=device)
    weights = [parameter.to(device) for parameter in injector.task.parameters()]
    assert all(map(torch.equal, weights, injector.weights))
    assert not list(tmp_path.rglob("*.ckpt"))


class LateGradientNetwork(FusedNetwork):
    """Has one parameter that gets no gradient in the first two steps."""

    def __init__(self):
        super().__init__()
        self.late_bias = torch.nn.Parameter(torch.zeros(10))
        self.call_count = 0

    def forward(self, x):
        self.call_count += 1
        return super().forward(x) + (self.late_bias if self.call_count > 2 else 0)


def test_fused_sgd_matches_unfused_with_late_gradient():
    def train_with_sgd(**extra_args):
        torch.manual_seed(0)
        optimizer_args = {"lr": 0.05, "momentum": 0.9, **extra_args}
        return train_classifier(
            LateGradientNetwork(), optimizer="sgd", optimizer_args=optimizer_args
        )

    fused_state = train_with_sgd()
    assert fused_state["network.late_bias"].any()
    torch.testing.assert_close(fused_state, train_with_sgd(fused=False))
