"""Small float64 problems for every optimizer."""

import torch

from adactflow import AdAct, convert
from adactflow.backbones.bypass import Bypass
from adactflow.backbones.committee import Committee
from adactflow.backbones.mlp import mlp
from adactflow.plugins import registry

FULL_BATCH_OPTIMIZERS = ("adact", "molf", "owo", "cg", "scg", "lm", "anneal")
# "deep molf" is `molf` on a network other than `Bypass`, where it takes minibatches.
MINIBATCH_OPTIMIZERS = ("olf", "deep molf")
ALL_OPTIMIZERS = FULL_BATCH_OPTIMIZERS + MINIBATCH_OPTIMIZERS


def make_dataset(is_classification=False, row_count=101):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(row_count, 3, dtype=torch.float64, generator=generator)
    y = torch.stack([(2 * x[:, 0]).sin() + x[:, 1] * x[:, 2], x[:, 1].abs()], 1)
    if is_classification:
        return x, (y[:, 0] > y[:, 1] - 1).long()
    return x, y


def build_model_and_optimizer(name, is_classification=False, **options):
    torch.manual_seed(0)
    if name == "anneal":
        model = Committee([3], 2, members=4, hidden=6)
        model.activation = AdAct(model.curve_count)
    else:
        model = mlp([3], 2, (6, 5)) if name in MINIBATCH_OPTIMIZERS else Bypass([3], 2, 4)
        convert(model, "adact", torch.zeros(2, 3))
    factory = registry.load_plugin("optimizer", name.removeprefix("deep "))
    loss = "classification" if is_classification else "squared_error"
    return model.double(), factory(model, loss, **options)


def train_model(name, x, y, steps=4, **options):
    """Return the trained model's state dict, and the objective of each step."""
    model, optimizer = build_model_and_optimizer(name, not y.is_floating_point(), **options)
    objectives = [optimizer.step(x, y) for _ in range(steps)]
    return model.state_dict(), objectives
