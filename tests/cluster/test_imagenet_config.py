"""configs/imagenet.yaml on two ranks, with a tiny network and 40 small images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

import adactflow
from tests.cluster.fork_server import call_on_ranks, uses_fork_server
from tests.commands import load_run_model, read_logged_values
from tests.helpers import ROOT

pytestmark = [uses_fork_server, pytest.mark.usefixtures("cli")]

TINY_NETWORK_OPTIONS = {"depths": [1, 1, 1, 1], "dims": [8, 8, 8, 8], "drop_path_rate": 0.1}


class MidEpochRecorder(Callback):
    """Keeps last.ckpt and the generator of Mixup and the flips, one step into the second epoch."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_index):
        if (trainer.current_epoch, batch_index) == (1, 1):
            self.generator_state = torch.get_rng_state()
            if trainer.is_global_zero:
                shutil.copy(next(Path("runs").glob("*/checkpoints/last.ckpt")), "mid_epoch.ckpt")


def fit_and_resume():
    def fit(num_workers, callbacks, **arguments):
        return adactflow.fit(
            ROOT / "configs/imagenet.yaml",
            data={"path": "photos", "image_size": 32, "batch_size": 14, "num_workers": num_workers},
            model={"backbone_args": {"name": "convnext_tiny", "options": TINY_NETWORK_OPTIONS}},
            trainer={"max_epochs": 2, "accelerator": "cpu", "callbacks": callbacks},
            verbose=False,
            **arguments,
        )

    recorder = MidEpochRecorder()
    run = fit(1, [recorder], checkpointing={"every_n_steps": 4})
    return run, fit(0, [], ckpt_path="mid_epoch.ckpt"), recorder.generator_state


def test_two_ranks_train_resume_and_predict(photos):
    for label in ("red", "blue"):
        for index, path in enumerate(sorted((photos / label).iterdir())):
            directory = photos / ("val" if index < 3 else "train") / label
            directory.mkdir(parents=True, exist_ok=True)
            path.rename(directory / path.name)
        (photos / label).rmdir()
    (run, resumed_run, generator_state), other_rank = call_on_ranks(2, fit_and_resume)
    assert torch.load("mid_epoch.ckpt")["global_step"] == 4
    assert not generator_state.equal(other_rank[2])
    states = (load_run_model(result).state_dict() for result in (resumed_run, run))
    torch.testing.assert_close(*states, rtol=0, atol=0)

    # Validation during training, the final scores and `predict` use one crop and one average.
    paths = sorted(photos.glob("val/*/*"))
    probabilities = adactflow.load(run.checkpoint).predict_outputs(paths)
    targets = 0.9 * np.eye(2).repeat(3, 0) + 0.05
    expected_loss = pytest.approx(-(targets * np.log(probabilities)).sum(1).mean(), rel=1e-5)
    assert run.metrics["val_loss"] == expected_loss
    assert expected_loss in read_logged_values(run, "val_loss")
