"""Crops and RandAugment in `Images`, against timm's own transforms."""

import random

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from timm.data import create_transform

from adactflow.data import Images
from adactflow.data.images.decoding import ImageDecoder
from adactflow.data.module import DataRequirements
from adactflow.deploy.export_metadata import describe_inputs
from adactflow.errors import UsageError

RANDOM_SETTINGS = {"crop_scale": (0.3, 1.0), "rand_augment": "rand-m9-mstd0.5-inc1-p1"}


def create_images(path, requirements=None, **settings):
    settings = {"image_size": 8, "batch_size": 8, "num_workers": 0, "test_fraction": 0, **settings}
    return Images(path, **settings).copy_for_run(requirements or DataRequirements())


def load_epoch_by_row(data, start_index=0):
    """Return the training images of the next epoch, by their row index."""
    batches = []
    load_on_host = data._load_on_host

    def record_indices(rows, batch_indices, shuffle_seed):
        batches[:] = batch_indices
        return load_on_host(rows, batch_indices, shuffle_seed)

    data._load_on_host = record_indices
    loader = data.create_loader("train")
    loader.start_index = start_index
    images = torch.cat([inputs for inputs, _ in loader])
    return dict(zip(np.concatenate(batches).tolist(), images, strict=True))


def write_classes(directory, images, suffix=".png"):
    for index, image in enumerate(images):
        (directory / str(index % 2)).mkdir(exist_ok=True)
        image.save(directory / str(index % 2) / f"{index}{suffix}")
    return directory


@pytest.mark.parametrize("shape", [(375, 500), (333, 61), (16, 16), (5, 9)])
@pytest.mark.parametrize(("crop_pct", "interpolation"), [(0.875, "bicubic"), (1.0, "bilinear")])
def test_center_crop_equals_timm_evaluation_transform(tmp_path, shape, crop_pct, interpolation):
    path = tmp_path / "image.jpg"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype="u1")).save(path)
    transform = create_transform(
        16, interpolation=interpolation, crop_pct=crop_pct, normalize=False
    )
    decoder = ImageDecoder((16, 16), interpolation=interpolation, crop_pct=crop_pct)
    with Image.open(path) as image:
        assert np.array_equal(decoder.decode_images(np.array([path]))[0], transform(image))


def test_export_metadata_describes_center_crop(photos):
    description = create_images(photos, image_size=14, crop_scale=(0.5, 1.0)).description
    assert "cover 16x16 pixels and cropped" in describe_inputs(description, False)["images"]


def test_random_crops_come_from_full_resolution(tmp_path):
    """A crop of 8 by 8 pixels keeps stripes that any resizing of the whole image would blur."""
    stripes = np.indices((80, 80))[1] % 2
    images = [Image.fromarray(stripes.astype("u1") * (255 - index)) for index in range(12)]
    data = create_images(write_classes(tmp_path, images), crop_scale=(0.01, 0.01))
    assert all(image.float().std() > 50 for image in load_epoch_by_row(data).values())
    assert all(images.float().std() < 20 for images, _ in data.create_loader("val"))


def test_augmentation_depends_only_on_seed_epoch_and_row(photos):
    data = create_images(photos, **RANDOM_SETTINGS)
    generator_states = random.getstate(), np.random.get_state()[1].tolist()
    expected = load_epoch_by_row(data)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == generator_states

    other_loader = create_images(photos, num_workers=2, batch_size=6, **RANDOM_SETTINGS)
    resumed = load_epoch_by_row(other_loader, start_index=2)
    assert len(resumed) == len(expected) - 12
    assert all(image.equal(expected[row]) for row, image in resumed.items())

    other_seed = create_images(photos, DataRequirements(seed=1), **RANDOM_SETTINGS)
    for images in (load_epoch_by_row(data), load_epoch_by_row(other_seed)):
        assert not any(image.equal(expected[row]) for row, image in images.items())


def test_rand_augment_without_crops_changes_only_training_images(photos):
    plain, augmented = create_images(photos), create_images(photos, rand_augment="rand-p1")
    expected, actual = load_epoch_by_row(plain), load_epoch_by_row(augmented)
    assert sum(not image.equal(expected[row]) for row, image in actual.items()) > len(actual) / 2
    torch.testing.assert_close(*(list(data.create_loader("val")) for data in (plain, augmented)))


def test_16_bit_channels_get_same_crop_and_no_rand_augment(tmp_path):
    for index in range(12):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        plane = np.random.default_rng(index).integers(2**16, size=(20, 20, 1), dtype="u2")
        tifffile.imwrite(tmp_path / str(index % 2) / f"{index}.tif", plane.repeat(3, 2))
    for image in load_epoch_by_row(create_images(tmp_path, crop_scale=(0.2, 0.5))).values():
        assert image.dtype == torch.float32
        assert image[0].equal(image[2])
    with pytest.raises(UsageError, match=r"rand_augment is rand, but .* more than 8 bits"):
        create_images(tmp_path, rand_augment="rand").read()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"crop_scale": (1.0, 0.5)}, r"crop_scale must be .* got \[1.0, 0.5\]"),
        ({"crop_pct": 87.5}, "crop_pct must be above 0 and at most 1, got 87.5"),
        ({"rand_augment": "rand-magnitude"}, "rand_augment must be in timm's syntax"),
        ({"crop_pct": 0.9, "stretch": True}, "crop_pct is 0.9, but cannot work with stretch"),
    ],
)
def test_invalid_transform_settings_raise_usage_error(settings, message):
    with pytest.raises(UsageError, match=message):
        Images("photos", **settings)


def test_crops_with_keypoints_raise_usage_error(photos):
    rows = [f"red/{index:02}.png,{index % 7 + 3.5},{index % 5 + 4.5}" for index in range(20)]
    (photos / "joints.csv").write_text("\n".join(["path,nose_x,nose_y", *rows]))
    with pytest.raises(UsageError, match=r"crop_pct is 0.9, but cannot work with keypoints"):
        create_images(photos / "joints.csv", crop_pct=0.9).read()


@pytest.mark.parametrize(
    ("stored_crop_pct", "settings"), [(None, {"crop_scale": (0.5, 1)}), (0.9, {"crop_pct": 0.8})]
)
def test_crop_that_differs_from_checkpoint_raises_usage_error(photos, stored_crop_pct, settings):
    trained_on = create_images(photos, crop_pct=stored_crop_pct).description
    with pytest.raises(UsageError, match=r"cannot work with .* checkpoint"):
        create_images(photos, DataRequirements(trained_on=trained_on), **settings).read()
