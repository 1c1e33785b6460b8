"""A checkpoint of a user's LightningModule, which release 0.9 wrote."""

from pathlib import Path

import pytest
import torch

import adactflow
from tests.user_modules.helpers import build_config
from tests.user_modules.modules import Regression

STORED_PATH = Path(__file__).parent / "stored" / "user_module1.ckpt"


@pytest.mark.usefixtures("no_figures")
def test_stored_checkpoint_loads_and_resumes_like_an_unbroken_run(tmp_path):
    config = build_config("Regression", curve_lr=0.5, trainer={"default_root_dir": tmp_path})
    expected = adactflow.fit(config, verbose=False)

    resumed = adactflow.fit(config, ckpt_path=STORED_PATH, verbose=False)

    torch.testing.assert_close(
        resumed.module.network.state_dict(), expected.module.network.state_dict()
    )
    loaded = adactflow.load_from_checkpoint(Regression, STORED_PATH)
    stored_curve = torch.load(STORED_PATH)["state_dict"]["network.1.offset"]
    assert stored_curve.any()
    assert loaded.network[1].offset.equal(stored_curve)
