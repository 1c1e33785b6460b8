"""A user's LightningModule on two ranks."""

import os
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor

import adactflow
from tests.cluster.fork_server import call_on_ranks, run_command_on_ranks, uses_fork_server
from tests.commands import get_checkpoint_path
from tests.user_modules import modules
from tests.user_modules.helpers import (
    InterruptAtEpoch,
    assert_equal_weights,
    build_config,
    build_trainer,
    read_last_weights,
)

pytestmark = uses_fork_server


class CountShards(Callback):
    def on_train_end(self, trainer, pl_module):
        self.count = sum(isinstance(p, DTensor) for p in pl_module.parameters())


def fit_with_each_strategy(config):
    """Return the last weights under DDP, under FSDP and after resuming, and the shard count."""
    strategy = "ddp_find_unused_parameters_true"
    replicated = adactflow.fit(config, trainer={"strategy": strategy}, verbose=False)
    config["trainer"]["strategy"] = "fsdp"
    counter = CountShards()
    sharded = adactflow.fit(config, trainer={"callbacks": [counter]}, verbose=False)
    with pytest.raises(KeyboardInterrupt):
        adactflow.fit(
            config, trainer={"callbacks": [InterruptAtEpoch(2)], "default_root_dir": "cut"}
        )
    resumed = adactflow.fit(config, ckpt_path=next(Path("cut").rglob("last.ckpt")), verbose=False)
    assert sharded.metrics == pytest.approx(replicated.metrics, rel=1e-4)
    return *map(read_last_weights, (replicated, sharded, resumed)), counter.count


@pytest.mark.parametrize(
    "config",
    [
        build_config(
            curve_lr=0.1, penalties={"smoothness": 0.1}, trainer={"gradient_clip_val": 0.1}
        ),
        build_config("Gan", curve_lr=0.1),
    ],
    ids=["automatic", "manual"],
)
def test_fsdp_equals_ddp_and_resumes_exactly(config):
    replicated, sharded, resumed, shard_count = call_on_ranks(2, fit_with_each_strategy, config)[0]

    assert shard_count >= 6
    torch.testing.assert_close(dict(sharded), dict(replicated))
    assert_equal_weights(resumed, sharded)


def test_unet_trains_resumes_and_is_compared_from_a_yaml_file(cli, no_figures):
    config = build_config("UnetSegmenter", data_args={"size": 16}, monitor="val_dice")
    config["trainer"]["max_epochs"] = 2
    Path("own.yaml").write_text(yaml.safe_dump(config))

    expected, _ = run_command_on_ranks(2, "fit --config own.yaml")
    first, _ = run_command_on_ranks(2, "fit --config own.yaml --trainer.max_epochs 1")
    last_path = get_checkpoint_path(first, "last")
    resumed, _ = run_command_on_ranks(2, "fit --config own.yaml --ckpt_path", last_path)

    assert_equal_weights(read_last_weights(resumed), read_last_weights(expected))
    # The test split has 5 rows, of which Lightning's sampler would score one twice.
    module = adactflow.load_from_checkpoint(modules.UnetSegmenter, get_checkpoint_path(resumed))
    (scores,) = build_trainer().test(module, modules.DiscData(16), verbose=False)
    assert {name: resumed.scores[name] for name in scores} == pytest.approx(scores, rel=1e-4)
    report = cli(
        "compare --config own.yaml --activations adact,gelu --metric test_dice --seeds 2 --jobs 1"
    )
    assert all(word in report.out for word in ("adact", "gelu", "dice"))


def fit_with_callbacks():
    torch.manual_seed(int(os.environ["RANK"]))
    module = modules.Segmenter()
    callbacks = adactflow.ConvertActivations(curve_lr=0.1), adactflow.ActivationMonitor()
    build_trainer(*callbacks, devices=2, strategy="ddp").fit(module, modules.DiscData())
    return module.state_dict(), adactflow.curve_parameters(module)


def test_callbacks_keep_the_ranks_of_a_users_trainer_equal():
    (weights, curves), (other_weights, _) = call_on_ranks(2, fit_with_callbacks)

    assert [bool(curve.any()) for curve in curves] == [True, True]
    assert_equal_weights(weights, other_weights)
