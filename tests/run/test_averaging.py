"""`model.ema_decay`, against a float64 average of the weights that a run without it records."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging

from adactflow.checkpoints import read_checkpoint
from adactflow.errors import UsageError
from tests.commands import get_checkpoint_path, read_logged_values
from tests.helpers import write_houses_csv
from tests.tasks.training import run_fit

DECAY = 0.5
MODEL = {
    "backbone": "mlp",
    "backbone_args": {"hidden": [8], "batch_norm": True},
    "optimizer": "adam",
    "optimizer_args": {"lr": 0.05},
    "schedule": "constant",
}


class StateRecorder(Callback):
    def __init__(self):
        self.states = []  # after each optimizer step

    def on_train_batch_end(self, trainer, pl_module, *_):
        if trainer.global_step > len(self.states):
            self.states.append({k: v.clone() for k, v in pl_module.state_dict().items()})


def fit_houses(directory, model, ckpt_path=None, **trainer):
    data = {"path": str(directory / "houses.csv"), "target": "price"}
    data |= {"batch_size": 12, "val_fraction": 0.2}
    trainer = {"max_epochs": 2, "accumulate_grad_batches": 2, "accelerator": "cpu", **trainer}
    return run_fit(directory, "table", trainer, data=data, model=MODEL | model, ckpt_path=ckpt_path)


def read_last_state(run):
    return read_checkpoint(get_checkpoint_path(run, "last")).state_dict


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_houses_csv(tmp_path_factory.mktemp("averaging")).parent


@pytest.fixture(scope="module")
def averaged_run(directory):
    return fit_houses(directory, {"ema_decay": DECAY})


def test_checkpoint_holds_average_of_unchanged_training(directory, averaged_run):
    recorder = StateRecorder()
    fit_houses(directory, {}, callbacks=recorder)
    expected = {k: v.double() for k, v in recorder.states[0].items() if v.is_floating_point()}
    for step, state in enumerate(recorder.states[1:], 2):
        decay = min(DECAY, step / (step + 9))
        expected = {k: decay * v + (1 - decay) * state[k] for k, v in expected.items()}
    assert decay == DECAY
    checkpoint = read_checkpoint(get_checkpoint_path(averaged_run, "last"))
    actual = {name: checkpoint.state_dict[name] for name in expected}
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6, check_dtype=False)
    training_state = checkpoint.trainer_state["current_model_state"]
    torch.testing.assert_close(dict(training_state), recorder.states[-1], rtol=0, atol=0)


def test_validation_scores_weights_of_best_checkpoint(averaged_run):
    best_logged_loss = min(read_logged_values(averaged_run, "val_loss"))
    assert averaged_run.metrics["val_loss"] == pytest.approx(best_logged_loss, rel=1e-6)


def test_resumed_run_equals_uninterrupted_run(directory, averaged_run):
    first_part = fit_houses(directory, {"ema_decay": DECAY}, max_epochs=1)
    resumed = fit_houses(directory, {"ema_decay": DECAY}, get_checkpoint_path(first_part, "last"))
    torch.testing.assert_close(
        read_last_state(resumed), read_last_state(averaged_run), rtol=0, atol=0
    )


def test_short_run_without_checkpoints_ends_with_recent_average(directory):
    recorder = StateRecorder()
    options = {"callbacks": recorder, "enable_checkpointing": False}
    run = fit_houses(directory, {"ema_decay": 0.9999}, **options)
    name, average = next(run.module.named_parameters())
    distances = [(state[name] - average).norm() for state in recorder.states]
    assert 0 < distances[-1] < distances[0] / 4


@pytest.mark.parametrize(
    ("model", "trainer", "message"),
    [
        ({"ema_decay": 1.0}, {}, "model.ema_decay must be between 0 and 1, got 1.0"),
        ({"optimizer": "olf", "optimizer_args": {}}, {}, "olf .* model.ema_decay"),
        ({}, {"strategy": "fsdp"}, "model.ema_decay cannot work with trainer.strategy fsdp"),
        ({}, {"callbacks": EMAWeightAveraging()}, "cannot work with WeightAveraging"),
    ],
)
def test_unsuitable_settings_raise_usage_error(directory, model, trainer, message):
    with pytest.raises(UsageError, match=message):
        fit_houses(directory, {"ema_decay": DECAY} | model, accumulate_grad_batches=1, **trainer)
