"""Class weights and weight decay on two ranks, against one process."""

import os

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import adactflow
from adactflow import distributed
from adactflow.optim.curves import decay_towards_initial_values
from tests.cluster.fork_server import call_in_server, call_on_ranks, uses_fork_server
from tests.tasks.test_classifier import create_rows
from tests.tasks.test_weight_decay import build_network
from tests.tasks.training import create_loader, create_trainer

pytestmark = [uses_fork_server, pytest.mark.usefixtures("cli")]


def train_with_class_weights(rank, rank_count):
    """Take steps on all the rows. They are sorted, so the ranks have different classes."""
    inputs, targets = create_rows("indices")
    rows = targets.argsort().tensor_split([30] if rank_count > 1 else [])[rank]
    loader = create_loader(inputs[rows].double(), targets[rows], batch_size=96)
    results = {}
    for optimizer in ("sgd", "lm"):
        torch.manual_seed(0)
        settings = {"class_weight": "balanced", "label_smoothing": 0.1}
        module = adactflow.Classifier(torch.nn.Linear(4, 3).double(), optimizer, **settings)
        options = {"devices": rank_count, "use_distributed_sampler": False}
        trainer = create_trainer(2, strategy="ddp" if rank_count > 1 else "auto", **options)
        trainer.fit(module, loader, [loader, loader])
        losses = {k: v.item() for k, v in trainer.callback_metrics.items() if "loss" in k}
        results[optimizer] = dict(module.state_dict()), losses
    return results


def train_with_weight_decay(rank, rank_count):
    torch.manual_seed(rank)  # Only rank 0's initial values may count.
    inputs = torch.linspace(-1, 1, 24, dtype=torch.float64).view(8, 3)
    network = build_network(inputs)
    if rank_count > 1:
        for parameter in network.parameters():
            parameter.data = distributed.broadcast(parameter.data)
        fully_shard(network)
    optimizer = torch.optim.AdamW(network.parameters(), 0.1, weight_decay=2)
    decay_towards_initial_values(optimizer, network)
    network(inputs).square().mean().backward()
    optimizer.step()
    return network(inputs).detach()


def train_on_this_rank():
    arguments = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return train_with_class_weights(*arguments), train_with_weight_decay(*arguments)


def test_two_ranks_match_one_process():
    expected = call_in_server(train_on_this_rank)
    for result in call_on_ranks(2, train_on_this_rank):
        torch.testing.assert_close(result, expected, rtol=1e-6, atol=1e-8)
