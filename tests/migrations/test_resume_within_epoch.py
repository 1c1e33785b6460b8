"""A stored checkpoint from within an epoch."""

import pytest
import torch

import adactflow
from tests.commands import read_logged_values
from tests.helpers import ROOT


def test_format_7_continues_its_epoch(cli, no_figures):
    path = ROOT / "tests/migrations/stored/format7_within_epoch.ckpt"  # after 3 of 6 batches
    resumed = adactflow.fit(ckpt_path=path, trainer={"accelerator": "cpu"}, verbose=False)

    assert torch.load(resumed.checkpoint)["global_step"] == 6
    # The uninterrupted run of the release that wrote the file gave these values.
    assert resumed.metrics["val_loss"] == pytest.approx(1.1449030, rel=1e-4)
    assert read_logged_values(resumed, "train_loss") == pytest.approx([1.3020570], rel=1e-4)
