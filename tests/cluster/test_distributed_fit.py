"""`fit` on three ranks over gloo, against one process."""

import multiprocessing
import os
import pickle
import re
import signal
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import webdataset
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed import distributed_c10d

import adactflow
from adactflow import checkpoints, distributed
from adactflow.errors import Interrupted
from tests.cluster.fork_server import (
    call_in_server,
    call_on_ranks,
    run_command_in_server,
    run_command_on_ranks,
    uses_fork_server,
)
from tests.cluster.runs import (
    ADAM_FLAGS,
    HOUSES_FLAGS,
    assert_close_in_float64,
    assert_same_last_weights,
)
from tests.commands import get_checkpoint_path, read_csv_rows
from tests.data import streamed_modules
from tests.data.user_modules import Rings
from tests.helpers import ROOT

pytestmark = [uses_fork_server, pytest.mark.usefixtures("cli")]

RANK_COUNT = 3
TWO_EPOCHS = {"max_epochs": 2, "accelerator": "cpu"}


def read_logged_scores(run):
    return [
        float(value)
        for row in read_csv_rows(run.folder / "metrics.csv")
        for name, value in row.items()
        if name.startswith(("val_", "test_")) and value
    ]


@pytest.mark.parametrize(
    ("flags", "distributed_flags"),
    [
        pytest.param(f"{HOUSES_FLAGS} --model.backbone_args.members 4", "", id="anneal"),
        pytest.param(
            f"{HOUSES_FLAGS} --model.backbone_args.members 2 --model.activation prelu",
            "",
            id="anneal with more ranks than members",
        ),
        pytest.param(
            f"{HOUSES_FLAGS} --model.optimizer adact --model.backbone_args.hidden 4", "", id="adact"
        ),
        pytest.param(f"{ADAM_FLAGS} --model.optimizer olf --data.batch_size 40", "", id="olf"),
        pytest.param(
            f"{ADAM_FLAGS} --model.calibration quantile --trainer.accumulate_grad_batches 2",
            "",
            id="calibration and gradient accumulation",
        ),
        pytest.param(f"{ADAM_FLAGS} --data.batch_size 34", "", id="unequal batch shards"),
        pytest.param(
            f"{ADAM_FLAGS} --model.penalties.smoothness 0.1 --trainer.gradient_clip_val 0.5",
            "--trainer.strategy fsdp",
            id="fsdp with penalty and clipping",
        ),
        pytest.param(
            f"--data {Rings.__module__}.{Rings.__name__} --model.optimizer cg "
            "--model.backbone auto --trainer.max_epochs 3 --trainer.accelerator cpu",
            "",
            id="user data module",
        ),
    ],
)
def test_fit_command_matches_one_process(table, flags, distributed_flags):
    expected = run_command_in_server("fit", flags, "--trainer.default_root_dir expected")
    run = run_command_on_ranks(RANK_COUNT, "fit", flags, distributed_flags)[0]
    assert list(Path("runs").iterdir()) == [run.folder]
    assert_same_last_weights(run, expected)
    assert read_logged_scores(run) == pytest.approx(read_logged_scores(expected), rel=1e-6)


def test_predict_command_writes_rows_in_order(table):
    checkpoint_path = get_checkpoint_path(run_command_in_server("fit", ADAM_FLAGS))
    command = "predict --data.path houses.csv --ckpt_path", checkpoint_path, "--output"
    run_command_in_server(*command, "expected.csv")
    ranks = run_command_on_ranks(2, *command, "actual.csv")
    assert [rank.err for rank in ranks] == ["", ""]
    actual, expected = (
        [float(row["prediction"]) for row in read_csv_rows(name)]
        for name in ("actual.csv", "expected.csv")
    )
    assert actual == pytest.approx(expected, rel=1e-5)


class StreamResult(NamedTuple):
    outputs: torch.Tensor  # of the trained model, on all rows
    rows_by_epoch: dict  # the indices of the rows that this rank trained on


def fit_data_module(module_type, model_settings=None, strategy="auto"):
    """Fit a module of `streamed_modules`, and check that each test row was scored once."""
    recorder = streamed_modules.RowRecorder()
    trainer = {**TWO_EPOCHS, "strategy": strategy, "precision": 64, "callbacks": recorder}
    model = {"backbone_args": {"hidden": [8]}} if model_settings is None else model_settings
    run = adactflow.fit(data=module_type(), model=model, trainer=trainer, verbose=False)
    outputs = run.module(streamed_modules.X).detach()
    expected_loss = F.cross_entropy(outputs, streamed_modules.Y).item()
    assert len(run.module.evaluations["test"].row_scores["loss"]) == streamed_modules.ROW_COUNT
    assert run.metrics["test_loss"] == pytest.approx(expected_loss, rel=1e-9)
    return StreamResult(outputs, dict(recorder.epochs))


def assert_each_epoch_trains_on(ranks, expected_rows):
    for epoch in (0, 1):
        rows = [row for rank in ranks for row in rank.rows_by_epoch[epoch]]
        assert sorted(rows) == list(expected_rows)


def test_unsharded_stream_matches_one_process():
    expected = call_in_server(fit_data_module, streamed_modules.Common)
    ranks = call_on_ranks(RANK_COUNT, fit_data_module, streamed_modules.Common)
    assert_each_epoch_trains_on(ranks, range(streamed_modules.ROW_COUNT))
    assert_close_in_float64(ranks[0].outputs, expected.outputs)


def test_full_batch_optimizer_on_uneven_streams_matches_one_process():
    arguments = streamed_modules.Uneven, {"backbone": "auto", "optimizer": "owo"}
    expected = call_in_server(fit_data_module, *arguments)
    ranks = call_on_ranks(RANK_COUNT, fit_data_module, *arguments)
    assert_close_in_float64(ranks[0].outputs, expected.outputs)


def test_committee_on_uneven_streams_is_same_on_every_rank():
    model = {"backbone": "committee", "backbone_args": {"members": 2}, "optimizer": "olf"}
    ranks = call_on_ranks(RANK_COUNT, fit_data_module, streamed_modules.Uneven, model)
    assert_close_in_float64([rank.outputs for rank in ranks], [ranks[0].outputs] * RANK_COUNT)


@pytest.mark.parametrize(
    ("module_type", "model", "strategy"),
    [
        (streamed_modules.Uneven, {"backbone_args": {"hidden": [8], "batch_norm": True}}, "auto"),
        (
            streamed_modules.Uneven,
            {"backbone_args": {"hidden": [8]}, "calibration": "even"},
            "fsdp",
        ),
        (streamed_modules.PerRankDataset, None, "auto"),
    ],
)
def test_rank_specific_loaders_train_on_every_row_once(module_type, model, strategy):
    ranks = call_on_ranks(RANK_COUNT, fit_data_module, module_type, model, strategy)
    assert_each_epoch_trains_on(ranks, range(streamed_modules.ROW_COUNT))


def test_user_sampler_selects_training_rows():
    ranks = call_on_ranks(RANK_COUNT, fit_data_module, streamed_modules.EvenRowsSampler)
    assert_each_epoch_trains_on(ranks, range(0, streamed_modules.ROW_COUNT, 2))


def test_distributed_sampler_reshuffles_each_epoch():
    ranks = call_on_ranks(RANK_COUNT, fit_data_module, streamed_modules.Padded)
    assert set(ranks[0].rows_by_epoch[0]) != set(ranks[0].rows_by_epoch[1])


def write_webdataset_shards(split, shard_sizes):
    generator = np.random.default_rng(0)
    Path("shards").mkdir(exist_ok=True)
    for shard_index, size in enumerate(shard_sizes):
        with webdataset.TarWriter(f"shards/{split}-{shard_index:03}.tar") as writer:
            for row in range(size):
                pixels = generator.integers(100, size=(8, 8, 3), dtype=np.uint8)
                pixels[..., row % 2] += 150
                writer.write({"__key__": f"{shard_index}-{row}", "jpg": pixels, "cls": row % 2})


def fit_documented_webdataset_module():
    """Run the WebDataset example of the docs. Return the number of validation rows scored."""
    page = (ROOT / "docs/guides/distributed.md").read_text("utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    data = namespace["Shards"]("shards", num_classes=2, side=8, num_workers=1)
    # The default start method pickles the dataset, and imports torch again for every worker.
    assert pickle.dumps(data.train_dataloader().dataset)
    multiprocessing.set_start_method("fork")
    run = adactflow.fit(data=data, trainer=TWO_EPOCHS)
    return len(run.module.evaluations["val"].row_scores["loss"])


def test_documented_webdataset_module_scores_every_row():
    write_webdataset_shards("train", [40, 9, 0, 21])
    write_webdataset_shards("val", [40, 9])
    assert call_on_ranks(RANK_COUNT, fit_documented_webdataset_module) == [49] * RANK_COUNT


class InjectOverflow(Callback):
    """Makes one gradient infinite in the second step, on the last rank only."""

    def on_after_backward(self, trainer, pl_module):
        if trainer.global_step == 1 and distributed.get_rank() == distributed.get_world_size() - 1:
            gradient = next(pl_module.parameters()).grad
            local_shard = gradient.to_local() if hasattr(gradient, "to_local") else gradient
            local_shard.fill_(torch.inf)

    def on_train_end(self, trainer, pl_module):
        self.final_loss_scale = trainer.precision_plugin.scaler.get_scale()


class UnshuffledRings(Rings):
    """Several ranks would shuffle differently from one process."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_set, 32)


def fit_in_float16(strategy):
    """Return the final loss scale and the weights."""
    # On a CPU, Lightning replaces precision="16-mixed" by bfloat16.
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))
    overflow = InjectOverflow()
    trainer = {**TWO_EPOCHS, "strategy": strategy, "plugins": precision, "callbacks": overflow}
    trainer.update(gradient_clip_val=1, max_steps=4)
    # The activation is smooth, because float16's rounding could move a row across a kink.
    model = {"optimizer": "sgd", "optimizer_args": {"lr": 0.1}, "activation_args": {"base": "gelu"}}
    run = adactflow.fit(data=UnshuffledRings(40), model=model, trainer=trainer, verbose=False)
    return overflow.final_loss_scale, run.module.state_dict()


def test_fsdp_in_float16_skips_overflowed_step_on_every_rank():
    expected_scale, expected_state = call_in_server(fit_in_float16, "auto")
    for scale, state in call_on_ranks(RANK_COUNT, fit_in_float16, "fsdp"):
        assert scale == expected_scale == 128
        torch.testing.assert_close(state, expected_state, rtol=0, atol=2e-5)


class SendSigtermWhileSaving(Callback):
    def __init__(self, ranks):
        self.ranks = ranks

    def on_save_checkpoint(self, trainer, *_):
        if trainer.current_epoch == 1 and trainer.global_rank in self.ranks:
            os.kill(os.getpid(), signal.SIGTERM)


def fit_until_sigterm(signalled_ranks):
    callback = SendSigtermWhileSaving(signalled_ranks)
    trainer = {
        "max_epochs": 5,
        "callbacks": callback,
        "accelerator": "cpu",
        "limit_train_batches": 3,
    }
    with pytest.raises(Interrupted) as interruption:
        adactflow.fit(data=Rings(), trainer=trainer)
    return str(interruption.value)


@pytest.mark.parametrize("signalled_ranks", [(0, 1, 2), (1,)])
def test_sigterm_during_checkpoint_stops_every_rank_after_saving(signalled_ranks):
    (message,) = set(call_on_ranks(RANK_COUNT, fit_until_sigterm, signalled_ranks))
    checkpoint_path = re.search(r"ckpt_path='(.*)'", message)[1]
    assert checkpoints.read_checkpoint(checkpoint_path).trainer_state["epoch"] == 1


def measure_largest_pickled_message():
    """Return its size in bytes, during a run whose weights take a megabyte."""
    sizes = []
    serialize_object = distributed_c10d._object_to_tensor

    def serialize_and_record(*arguments, **options):
        byte_tensor, size = serialize_object(*arguments, **options)
        sizes.append(len(byte_tensor))
        return byte_tensor, size

    model = {"backbone_args": {"hidden": [512, 512]}}
    with mock.patch.object(distributed_c10d, "_object_to_tensor", serialize_and_record):
        adactflow.fit(data=Rings(), model=model, trainer={**TWO_EPOCHS, "limit_train_batches": 1})
    return max(sizes)


def test_weights_are_not_sent_as_pickled_object():
    assert max(call_on_ranks(2, measure_largest_pickled_message)) < 2**20 / 20


def check_usage_errors():
    with pytest.raises(adactflow.UsageError, match="torchrun started 3"):
        adactflow.fit("sine", trainer={"devices": 1})
    with pytest.raises(adactflow.UsageError, match="1 node"):
        adactflow.fit("sine", trainer={"num_nodes": 2})
    with pytest.raises(adactflow.UsageError, match="differ in the seed"):
        adactflow.fit("sine", seed_everything=int(os.environ["RANK"]), trainer=TWO_EPOCHS)
    with pytest.raises(adactflow.UsageError, match="Cannot create a run directory"):
        adactflow.fit("sine", trainer={**TWO_EPOCHS, "default_root_dir": "houses.csv"})
    with pytest.raises(adactflow.UsageError, match="compare was launched as 3 ranks"):
        adactflow.compare("sine")
    return distributed.get_rank()


def test_usage_error_is_raised_on_every_rank(table):
    assert call_on_ranks(RANK_COUNT, check_usage_errors) == list(range(RANK_COUNT))
