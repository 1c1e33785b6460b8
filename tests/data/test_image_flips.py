"""Which training images are flipped, as decided by the model in training."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image
from torch import nn

from adactflow import Classifier, Regressor, checkpoints, distributed
from adactflow.data import Arrays, Images
from adactflow.data.images.flips import flip_at_random
from adactflow.tasks.regressor import KeypointRegressor
from tests.cluster.fork_server import call_on_ranks, uses_fork_server
from tests.tasks.training import create_trainer, run_fit

pytestmark = pytest.mark.filterwarnings("ignore")

# Each class is a bright block, as (top, left, width). Only the last two are mirror images.
BLOCKS = {"top": (0, 2, 4), "bottom": (6, 2, 4), "left": (3, 0, 2), "right": (3, 6, 2)}


def draw_blocks(row_count=240, seed=0):
    labels = np.arange(row_count) % len(BLOCKS)
    images = np.random.default_rng(seed).integers(120, size=(row_count, 1, 8, 8), dtype=np.uint8)
    for index, (top, left, width) in enumerate(BLOCKS.values()):
        images[labels == index, :, top : top + 2, left : left + width] += 130
    return images, labels


class FlipRecorder(Callback):
    """Records each epoch's flipped rows. Images of 8 pixels are too small to be shifted."""

    def __init__(self, data):
        self.originals = {image.tobytes() for image in data.splits["train"].inputs}
        self.flipped_targets = []

    def on_train_epoch_start(self, trainer, pl_module):
        self.flipped_targets.append([])

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        for image, target in zip(*batch, strict=True):
            if image.numpy().tobytes() not in self.originals:
                self.flipped_targets[-1].append(target.tolist())


def train_linear_model(data, epoch_count=4, lr=0.02, **trainer_options):
    """Return the targets of the flipped rows in each epoch."""
    description = data.description
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(np.prod(description.input_shape), description.outputs)
    )
    task_class = Classifier if description.classes else Regressor
    task_class = KeypointRegressor if description.keypoints else task_class
    task = task_class(network, optimizer_args={"lr": lr}, description=description)
    recorder = FlipRecorder(data)
    create_trainer(epoch_count, callbacks=[recorder], **trainer_options).fit(task, data)
    return recorder.flipped_targets


def create_arrays(images, targets, **options):
    return Arrays({"x": images, "y": targets}, augment=True, batch_size=32, **options)


@pytest.mark.parametrize("val_fraction", [0.1, 0])
def test_only_classes_that_keep_their_label_are_flipped(val_fraction):
    data = create_arrays(*draw_blocks(), val_fraction=val_fraction)
    flipped_targets = train_linear_model(data, epoch_count=8)
    assert [set(targets) for targets in flipped_targets] == [set(), *[{0, 1}] * 5, set(), set()]
    assert 0.35 < len(flipped_targets[5]) / (data.split_sizes["train"] / 2) < 0.65
    assert "except those of 2, 3" in data.notes[-1]


def test_classes_that_model_has_not_separated_are_not_flipped():
    # A linear model cannot learn that two pixels are equal on the left, and differ on the right.
    generator = np.random.default_rng(0)
    images = generator.integers(2, size=(2000, 1, 2, 4), dtype=np.uint8)
    labels = np.arange(2000) % 2
    images[:, 0, 1, [0, 3]] = images[:, 0, 0, [0, 3]] ^ np.eye(2, dtype=np.uint8)[labels]
    data = Arrays({"x": images, "y": labels}, augment=True, split_copies=True)
    train_linear_model(data)
    assert "not flipped" in data.notes[-1]


@pytest.mark.parametrize(
    ("left_weight", "expected_state"), [(0, ([0], [])), (0.3, ([0], [0])), (30, ([], []))]
)
def test_regression_is_flipped_only_if_target_is_symmetric(left_weight, expected_state):
    images = np.random.default_rng(0).normal(size=(600, 1, 2, 2)).astype(np.float32)
    targets = images.sum((1, 2, 3)) + left_weight * (images[:, 0, 0, 0] - images[:, 0, 0, 1])
    noise = np.random.default_rng(1).normal(0, 0.1, 600)
    data = create_arrays(images, targets + noise, val_fraction=0.2)
    train_linear_model(data, epoch_count=6, lr=0.05)
    state = data.state_dict()["flips"]
    assert (state["verified"], state["rejected"]) == expected_state


def test_multilabel_rows_with_oriented_label_are_not_flipped():
    images, _ = draw_blocks()
    images = np.maximum(images, np.random.default_rng(0).permutation(images))
    corners = [(top, left) for top, left, _ in BLOCKS.values()]
    targets = np.stack([images[:, 0, top, left] > 125 for top, left in corners], 1)
    flipped_targets = train_linear_model(create_arrays(images, targets.astype(int)), 6)
    assert np.any(flipped_targets[4], 0).tolist() == [True, True, False, False]


@pytest.mark.parametrize(("has_colored_sides", "note"), [(False, "were flipped"), (True, "not")])
def test_keypoints_are_flipped_unless_sides_have_fixed_colors(tmp_path, has_colored_sides, note):
    lines = ["file,left_x,left_y,right_x,right_y"]
    generator = np.random.default_rng(0)
    for index in range(200):
        image = generator.integers(30, size=(8, 8, 3), dtype=np.uint8)
        (left_x, right_x), (left_y, right_y) = generator.integers(8, size=(2, 2))
        if has_colored_sides:
            image[left_y, left_x, 0] = image[right_y, right_x, 2] = 255
        else:
            left_x, right_x = left_x // 2, 4 + right_x // 2
            image[left_y, left_x] = image[right_y, right_x] = 255
        Image.fromarray(image).save(tmp_path / f"{index}.png")
        points = np.array([left_x, left_y, right_x, right_y]) + 0.5
        lines.append(",".join(map(str, [f"{index}.png", *points])))
    (tmp_path / "list.csv").write_text("\n".join(lines))
    data = Images(str(tmp_path / "list.csv"), batch_size=16, num_workers=0)
    train_linear_model(data, epoch_count=6, lr=0.01)
    assert note in data.notes[-1]

    images, targets = flip_at_random(data.get_example_batch("train"), data.description, 1.0)
    columns, rows = (8 * targets[:, :4]).long().view(-1, 2, 2).unbind(2)
    assert (images.amax(1)[torch.arange(len(images))[:, None], rows, columns] == 255).all()
    assert has_colored_sides or (columns[:, 0] < columns[:, 1]).all()


@pytest.mark.parametrize(("flip", "expected_targets"), [(True, {0, 1, 2, 3}), (False, set())])
def test_flip_argument_replaces_decision(flip, expected_targets):
    flipped_targets = train_linear_model(create_arrays(*draw_blocks(), flip=flip), 2)
    assert list(map(set, flipped_targets)) == [expected_targets] * 2


def test_resumed_run_keeps_decision_of_earlier_epoch(tmp_path):
    class CheckpointSaver(Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch == 5:  # between two decisions
                (path,) = tmp_path.rglob("last.ckpt")
                (tmp_path / "middle.ckpt").write_bytes(path.read_bytes())

    def fit(trainer, **arguments):
        images, labels = draw_blocks(120)
        data = {"path": {"x": images, "y": labels}, "augment": True, "batch_size": 32}
        model = {"activation": "relu", "backbone_args": {"hidden": [16]}}
        trainer = {"max_epochs": 8, **trainer}
        run = run_fit(tmp_path, "arrays", trainer, data=data, model=model, **arguments)
        return checkpoints.read_checkpoint(run.folder / "checkpoints/last.ckpt")

    expected = fit({"callbacks": [CheckpointSaver()]})
    resumed = fit({}, ckpt_path=tmp_path / "middle.ckpt")
    assert expected.trainer_state["Arrays"]["flips"]["verified"] == [0, 1]
    assert resumed.trainer_state["Arrays"] == expected.trainer_state["Arrays"]
    torch.testing.assert_close(resumed.state_dict, expected.state_dict, rtol=0, atol=0)


def train_on_rank():
    data = create_arrays(*draw_blocks(243))
    train_linear_model(data, devices=2, strategy="ddp", use_distributed_sampler=False)
    return distributed.get_world_size(), data.state_dict()["flips"]


@uses_fork_server
@pytest.mark.usefixtures("cli")
def test_ranks_make_same_decision():
    first, second = call_on_ranks(2, train_on_rank)
    assert first == second
    assert (first[0], first[1]["verified"]) == (2, [0, 1])
