"""Checkpoints within an epoch, on two ranks."""

from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from torch import nn

from adactflow import UsageError
from tests.cluster.fork_server import call_in_server, call_on_ranks, uses_fork_server
from tests.data import streamed_modules
from tests.run.interruptions import (
    SendSignal,
    assert_resumed_exactly,
    fit_quietly,
    fit_until_interrupted,
    read_plain_checkpoint,
)
from tests.text.corpora import generate_text, write_text
from tests.text.models import SIZES, TEXT_CONFIG
from tests.user_modules.helpers import build_config

pytestmark = [uses_fork_server, pytest.mark.usefixtures("cli")]


def interrupt_and_resume(config, batch_number=3, **settings):
    """Send SIGTERM to rank 1, check the resumed run, and return the path of last.ckpt."""
    path = fit_until_interrupted(config, SendSignal(batch_number, rank=1), **settings)
    assert_resumed_exactly(
        fit_quietly(config, ckpt_path=path, **settings), fit_quietly(config, **settings)
    )
    return path


def resume_language_model():
    backbone_args = {"name": "qwen3", "intermediate_size": 8, "attention_dropout": 0.2, **SIZES}
    trainer = {"limit_train_batches": 6, "accumulate_grad_batches": 2, "val_check_interval": 4}
    settings = {"data": {"path": "corpus.txt"}, "model": {"backbone_args": backbone_args}}
    config = [*TEXT_CONFIG, settings, {"trainer": trainer | {"log_every_n_steps": 3}}]
    return [interrupt_and_resume(config, trainer={"strategy": name}) for name in ("ddp", "fsdp")]


def test_language_model_resumes_exactly_under_ddp_and_fsdp():
    write_text(Path("corpus.txt"), generate_text(300))
    call_in_server(exec, "import transformers.models.qwen3.modeling_qwen3")  # once for both ranks
    paths, _ = call_on_ranks(2, resume_language_model)
    assert [read_plain_checkpoint(path)["global_step"] for path in paths] == [2, 2]


class RecordInputs(Callback):
    def __init__(self):
        self.inputs = []

    def on_train_batch_start(self, trainer, task, batch, batch_index):
        self.inputs += batch[0].tolist()


def build_batch_norm_config(**model):
    network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 3))
    model = {"backbone": network, "activation": None, **model}
    return {"model": model, "trainer": {"max_epochs": 1, "val_check_interval": 2}}


def resume_batch_norm_runs(first_order_config, second_order_config):
    stream = streamed_modules.Common
    interrupt_and_resume(second_order_config, data=stream)
    return interrupt_and_resume(first_order_config, data=stream, trainer={"strategy": "fsdp"})


def test_each_rank_resumes_stream_with_its_batch_norm_statistics():
    configs = build_batch_norm_config(), build_batch_norm_config(optimizer="olf")
    path, _ = call_on_ranks(2, resume_batch_norm_runs, *configs)

    with pytest.raises(UsageError, match=r"on 2 rank\(s\), not 1"):
        fit_quietly(configs[0], data=streamed_modules.Common, ckpt_path=path)


def test_user_module_resumes_exactly():
    config = build_config(trainer={"max_epochs": 2, "val_check_interval": 2})
    path, _ = call_on_ranks(2, partial(interrupt_and_resume, config, 4))
    assert read_plain_checkpoint(path)["global_step"] == 5


def test_built_in_data_continues_at_same_rows_on_fewer_ranks():
    config = ["sine", {"model": {"optimizer": "adam", "backbone": "mlp"}}]
    config.append(
        {"trainer": {"max_epochs": 1, "limit_train_batches": 6}, "data": {"batch_size": 8}}
    )
    path, _ = call_on_ranks(2, partial(fit_until_interrupted, config, SendSignal(2, rank=1)))
    expected, resumed = RecordInputs(), RecordInputs()
    fit_quietly(config, expected)
    fit_quietly(config, resumed, ckpt_path=path)

    assert resumed.inputs == expected.inputs[3 * 8 :]
