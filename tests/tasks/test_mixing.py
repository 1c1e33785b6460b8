"""Mixup and CutMix in a `Classifier`, against losses on targets that are read from the pixels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import adactflow
from adactflow.errors import UsageError
from adactflow.tasks.mixing import mix_images
from tests.tasks.training import create_loader, create_trainer, run_fit

IMAGE_COUNT, CLASS_COUNT = 11, 3
CLASS_WEIGHTS = [0.5, 1.0, 6.0]
# Image i has ones in channel i, so a mixed image's channel means are its fractions of each.
IMAGES = torch.eye(IMAGE_COUNT)[..., None, None].repeat(1, 1, 8, 8)
LABELS = torch.arange(IMAGE_COUNT) % CLASS_COUNT


class RecordingNetwork(nn.Linear):
    def __init__(self):
        super().__init__(IMAGE_COUNT, CLASS_COUNT)
        self.calls = []  # the fractions and the logits

    def forward(self, images):
        fractions = images.mean((2, 3))
        logits = super().forward(fractions)
        self.calls.append((fractions.double(), logits.detach().double()))
        return logits


def train_one_epoch(targets, **settings):
    """Return the logged loss, and the network's inputs and outputs, over batches of 5, 5 and 1."""
    network, trainer = RecordingNetwork(), create_trainer(1)
    task = adactflow.Classifier(network, label_smoothing=0.1, **settings)
    trainer.fit(task, create_loader(IMAGES, targets, batch_size=5))
    fractions, logits = map(torch.cat, zip(*network.calls, strict=True))
    assert fractions.diagonal().min() < 0.95
    return trainer.callback_metrics["train_loss"].item(), fractions, logits


@pytest.mark.parametrize("alpha_name", ["mixup_alpha", "cutmix_alpha"])
@pytest.mark.parametrize("class_weight", [None, CLASS_WEIGHTS])
def test_logged_loss_is_cross_entropy_of_mixed_targets(alpha_name, class_weight):
    loss, fractions, logits = train_one_epoch(LABELS, class_weight=class_weight, **{alpha_name: 2})
    weights = torch.tensor(class_weight or [1] * CLASS_COUNT).double()
    targets = 0.9 * fractions @ F.one_hot(LABELS).double() + 0.1 / CLASS_COUNT
    expected = -(weights * targets * logits.log_softmax(1)).sum() / weights[LABELS].sum()
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_logged_multilabel_loss_is_that_of_mixed_targets():
    labels = (torch.rand(IMAGE_COUNT, CLASS_COUNT) < 0.5).long()
    settings = {"multilabel": True, "class_weight": CLASS_WEIGHTS, "mixup_alpha": 2.0}
    loss, fractions, logits = train_one_epoch(labels, **settings)
    targets = 0.9 * fractions @ labels.double() + 0.05
    weights = torch.tensor(CLASS_WEIGHTS).double()
    expected = F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights)
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_validation_images_are_not_mixed():
    network = RecordingNetwork()
    task = adactflow.Classifier(network, mixup_alpha=2.0)
    create_trainer().validate(task, create_loader(IMAGES, LABELS), verbose=False)
    assert network.calls[0][0].equal(torch.eye(IMAGE_COUNT).double())


def test_mixing_works_in_true_half_precision():
    network = RecordingNetwork()
    task = adactflow.Classifier(network, mixup_alpha=2.0, cutmix_alpha=2.0)
    create_trainer(2, precision="bf16-true").fit(task, create_loader(IMAGES, LABELS))
    assert min(fractions[0, 0] for fractions, _ in network.calls) < 1


def test_mix_images_draws_both_methods_and_does_not_round_pixels():
    images = IMAGES.byte()
    results = [mix_images(images, 2.0, 2.0)[0] for _ in range(20)]
    assert {result.equal(result.round()) for result in results} == {True, False}
    assert images.equal(IMAGES)


@pytest.mark.parametrize(
    ("config", "model", "message"),
    [
        ("digits", {"mixup_alpha": -1.0}, "mixup_alpha must not be negative"),
        ("digits", {"cutmix_alpha": 1.0, "optimizer": "olf"}, "olf .* model.cutmix_alpha"),
        ("sine", {"mixup_alpha": 1.0}, "mixup_alpha is 1.0, but does not apply to regression"),
    ],
)
def test_fit_with_unsuitable_mixing_raises_usage_error(tmp_path, config, model, message):
    with pytest.raises(UsageError, match=message):
        run_fit(tmp_path, config, model={"optimizer_args": {}, "curve_lr": None, **model})


def test_mixing_feature_vectors_raises_usage_error():
    task = adactflow.Classifier(nn.Linear(4, 3), mixup_alpha=1.0)
    with pytest.raises(UsageError, match=r"need images, but the inputs have shape \(4,\)"):
        create_trainer().fit(task, create_loader(torch.rand(IMAGE_COUNT, 4), LABELS))
