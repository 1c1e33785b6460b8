"""The real W&B client, against a fake server on loopback."""

import pytest
import wandb
from lightning.pytorch import Callback

import adactflow
from tests.commands import get_checkpoint_path, read_logged_values, skip_figures, wait_until
from tests.helpers import run_python
from tests.run import wandb_server

FIT_SINE = "fit --config sine --config wandb --model.optimizer cg"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with wandb_server.start_server() as server, skip_figures():
        settings = dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path / "home"))
        settings.update(BASE_URL=server.url, MODE="online", API_KEY="0" * 40, FINISH_TIMEOUT="60")
        settings["X_FILE_STREAM_TRANSMIT_INTERVAL"] = "0.1"  # the default is 15 seconds
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        wandb.teardown()
        yield server
        wandb.teardown()


class SimulateOutage(Callback):
    """Takes the server down from epoch 1 through `last_epoch`."""

    def __init__(self, server, last_epoch):
        self.server = server
        self.last_epoch = last_epoch

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 2:
            wait_until(lambda: self.server.dropped_request_count)
        self.server.is_down = 1 <= trainer.current_epoch <= self.last_epoch


def fit_with_outage(server, last_epoch):
    trainer = {"max_epochs": 5, "callbacks": SimulateOutage(server, last_epoch)}
    return adactflow.fit(["sine", "wandb"], model={"optimizer": "cg"}, trainer=trainer)


def fit_and_resume(cli, flags=""):
    first_run = cli(FIT_SINE, flags, "--trainer.max_epochs 2")
    path = get_checkpoint_path(first_run, "last")
    return first_run, cli(FIT_SINE, flags, "--trainer.max_epochs 4 --ckpt_path", path)


def test_resumed_run_extends_history_and_uploads_best_checkpoint(cli, server):
    runs = fit_and_resume(cli)
    ((run_id, stored),) = server.runs.items()
    losses = [loss for run in runs for loss in read_logged_values(run, "train_loss")]
    assert stored.get_history("train_loss") == pytest.approx(losses)
    assert stored.get_history("_step") == list(range(len(stored.history_by_offset)))
    assert stored.exit_code == 0
    assert server.uploads["/artifact/best.ckpt"] == get_checkpoint_path(runs[-1]).read_bytes()
    models = [artifact for artifact in server.artifacts if artifact["artifactTypeName"] == "model"]
    assert [model["artifactCollectionName"] for model in models] == [f"model-{run_id}"] * 2
    assert "best" in [alias["alias"] for alias in models[-1]["aliases"]]
    assert server.committed_artifact_count == len(server.artifacts)


def test_syncing_resumed_offline_run_keeps_both_histories(cli, server):
    runs = fit_and_resume(cli, "--wandb.offline true")
    assert not server.runs
    offline_directories = [next(run.folder.rglob("offline-run-*")) for run in runs]
    run_python("-m", "wandb", "sync", *offline_directories, cwd=".")
    histories = sorted(stored.get_history("train_loss") for stored in server.runs.values())
    expected = sorted(read_logged_values(run, "train_loss") for run in runs)
    assert histories == [pytest.approx(history) for history in expected]
    (group,) = {stored.group for stored in server.runs.values()}
    assert group


def test_temporary_outage_loses_no_data(cli, server):
    run = fit_with_outage(server, last_epoch=2)
    (stored,) = server.runs.values()
    losses = read_logged_values(run, "train_loss")
    assert len(losses) == 5
    assert stored.get_history("train_loss") == pytest.approx(losses)
    assert server.uploads["/artifact/best.ckpt"] == run.checkpoint.read_bytes()


def test_run_finishes_during_permanent_outage(cli, server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    monkeypatch.setattr(wandb.Api, "_HTTP_TIMEOUT", 1)  # WANDB_HTTP_TIMEOUT is read on import
    run = fit_with_outage(server, last_epoch=5)
    (stored,) = server.runs.values()
    assert len(read_logged_values(run, "train_loss")) == 5
    assert len(stored.get_history("train_loss")) < 5
    assert "best.ckpt was not uploaded" in capsys.readouterr().err


@pytest.mark.parametrize("api_key", ["short", "0" * 39 + "!", "two words " * 4])
def test_malformed_api_key_raises_usage_error_without_showing_key(
    cli, server, monkeypatch, api_key
):
    monkeypatch.setenv("WANDB_API_KEY", api_key)
    message = cli(FIT_SINE, status=2).err
    assert "wandb login" in message
    assert api_key not in message
    assert not server.runs


def test_missing_api_key_raises_usage_error(cli, server, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("WANDB_API_KEY")
    message = cli(FIT_SINE, status=2).err
    assert "No W&B API key" in message
    assert "wandb login" in message
    assert "wandb.offline" in message
    assert not server.runs
