"""Decoding of the orientations, modes and bit depths that cameras and instruments write."""

import itertools
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import adactflow
from adactflow import UsageError
from adactflow.data import Images
from adactflow.data.images.decoding import ImageDecoder, fit_value_scales
from adactflow.data.images.reading import read_image, read_image_size
from tests.tasks.training import run_fit

GRADIENT = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
# The transform from an upright image to the stored one, by EXIF orientation.
STORAGE_TRANSFORMS = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).T,
    8: lambda x: np.rot90(x, -1),
}


def decode_image(source, size, **options):
    return ImageDecoder(size, **options).decode_images([source])[0]


def write_two_classes(directory, write_image, count):
    """Call `write_image(path without extension, label)` `count` times for each class."""
    for label, index in itertools.product((0, 1), range(count)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        write_image(directory / str(label) / str(index), label)
    return str(directory)


def create_tiff_writer(dtype, **options):
    return lambda path, values: tifffile.imwrite(f"{path}.tif", values.astype(dtype), **options)


def write_16_bit_png(path, values):
    Path(f"{path}.png").write_bytes(imagecodecs.png_encode(values.astype(np.uint16)))


@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
def test_exif_orientation_is_applied(tmp_path, orientation):
    values = np.ascontiguousarray(STORAGE_TRANSFORMS[orientation](GRADIENT))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for name, options in (("a.png", {}), ("a.tif", {}), ("b.tif", {"compression": "tiff_lzw"})):
        Image.fromarray(values).save(tmp_path / name, exif=exif, **options)
        Image.fromarray(values * np.uint16(257)).save(tmp_path / f"16{name}", exif=exif, **options)
    Image.fromarray(values).save(tmp_path / "a.webp", exif=exif, lossless=True)
    for path in tmp_path.iterdir():
        with Image.open(path) as image:
            for source in (path, image):
                assert read_image_size(source) == (6, 8), path
                assert (decode_image(source, (6, 8)) == GRADIENT).all(), path


@pytest.mark.parametrize(
    ("mode", "name"), [("L", "a.png"), ("P", "a.png"), ("RGBA", "a.png"), ("CMYK", "a.TIF")]
)
def test_pillow_mode_is_converted_to_rgb(tmp_path, mode, name):
    Image.fromarray(GRADIENT).convert(mode).save(tmp_path / name)
    assert (decode_image(tmp_path / name, (6, 8)) == GRADIENT).all()


def test_transparency_is_composited_on_white():
    assert (decode_image(Image.new("RGBA", (2, 2)), (2, 2)) == 255).all()


@pytest.mark.parametrize(
    ("write_values", "channel_count", "low", "high"),
    [
        pytest.param(create_tiff_writer("f4"), 1, 0, 1, id="floats to 1"),
        pytest.param(create_tiff_writer("f8"), 1, -1e-6, 1e-6, id="tiny doubles"),
        pytest.param(create_tiff_writer("f4", compression="zlib"), 1, 290, 292, id="kelvin"),
        pytest.param(create_tiff_writer("f4", photometric="rgb"), 3, 0, 4000, id="float RGB"),
        pytest.param(create_tiff_writer("i4"), 1, -5e8, 5e8, id="int32"),
        pytest.param(create_tiff_writer("i2", byteorder=">"), 1, -1000, 400, id="int16"),
        pytest.param(create_tiff_writer("u2"), 1, 0, 200, id="8 of 16 bits"),
        pytest.param(create_tiff_writer("u2", bitspersample=12), 1, 0, 4095, id="packed 12 bits"),
        pytest.param(
            create_tiff_writer("u2", photometric="rgb", compression="lzw"),
            3,
            0,
            4095,
            id="12-bit RGB",
        ),
        pytest.param(write_16_bit_png, 1, 30000, 30100, id="low-contrast PNG"),
        pytest.param(write_16_bit_png, 3, 0, 1023, id="RGB PNG"),
    ],
)
def test_high_bit_depth_values_are_preserved(tmp_path, write_values, channel_count, low, high):
    generator = np.random.default_rng(0)
    unit_images = []

    def write_image(path, label):
        unit_images.append(generator.uniform(0, 0.5, (6, 8, channel_count)) + label / 2)
        write_values(path, (low + (high - low) * unit_images[-1]).squeeze())

    images = Images(write_two_classes(tmp_path, write_image, 5)).read().train.inputs
    expected = np.broadcast_to(np.stack(unit_images).transpose(0, 3, 1, 2), images.shape)
    assert np.corrcoef(images.ravel(), expected.ravel())[0, 1] > 0.999


def test_high_bit_depth_images_train_and_predict(tmp_path):
    generator = np.random.default_rng(0)

    def write_image(path, label):
        values = generator.integers(100, 140, (8, 8)) + 60 * label
        values[0, 0] = 4095  # a hot pixel
        create_tiff_writer("u2")(path, values)

    directory = write_two_classes(tmp_path / "cells", write_image, 20)
    data = {"path": directory, "batch_size": 8, "augment": False}
    model = {"backbone": "mlp", "activation": "relu"}
    run = run_fit(tmp_path, "images", {"max_epochs": 8}, data=data, model=model)
    assert run.metrics["test_accuracy"] == 1
    predictor, path = adactflow.load(run.checkpoint), tmp_path / "cells/1/0.tif"
    values = tifffile.imread(path)
    with Image.open(path) as image:
        probabilities = predictor.predict([path, image, values])["probability_1"]
    np.testing.assert_allclose(probabilities, probabilities[0], atol=1e-6)
    assert probabilities[0] > 0.5
    with pytest.raises(UsageError, match="are uint8, but those of the training images are uint16"):
        predictor.predict(values.astype(np.uint8))


def test_value_scales_bring_mixed_dtypes_to_one_range():
    arrays = GRADIENT, GRADIENT / 255, GRADIENT * np.uint16(16), GRADIENT.astype("i4") * 256
    scales = fit_value_scales(read_image(array)[0] for array in arrays)
    for array in arrays:
        decoded = decode_image(array, (6, 8), value_scales=scales, is_8_bit=False)
        np.testing.assert_allclose(decoded[0], GRADIENT, atol=1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.full((8, 8), np.nan, "f4"), "NaN"),
        (np.ones((9, 8, 8), "u2"), "Split a stack"),
        (np.ones((2, 8, 8), "u2"), "2 bands"),
        (np.full((8, 8), 4095, "u2"), "training images are uint8"),
    ],
)
def test_ambiguous_tiff_raises_usage_error(tmp_path, values, message):
    tifffile.imwrite(tmp_path / "a.tif", values)
    with pytest.raises(UsageError, match=message):
        decode_image(tmp_path / "a.tif", (8, 8))


def test_tiff_with_two_values_for_width_raises_usage_error(tmp_path):
    path = tmp_path / "corrupt.tif"
    tifffile.imwrite(path, GRADIENT.astype(np.uint16))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["ImageWidth"].overwrite((8, 8))
    with pytest.raises(UsageError, match=r"Cannot read .*corrupt\.tif .*damaged") as raised:
        read_image(path)
    assert isinstance(raised.value.__cause__.__cause__, TypeError)


@pytest.mark.parametrize("size", [(40, 160), (150, 50), (20, 30)])
def test_padding_keeps_aspect_ratio_and_corners(size):
    y, x = np.indices(size) + 0.5
    image = np.zeros((*size, 3), np.uint8)
    image[np.hypot(y - size[0] / 2, x - size[1] / 2) < min(size) / 3, 0] = 255
    image[:4, :4, 1] = image[-4:, -4:, 2] = 255
    disc, top_left, bottom_right = decode_image(image, (64, 64)) > 200
    disc_width, disc_height = disc.any(0).sum(), disc.any(1).sum()
    assert abs(disc_width - disc_height) <= 1
    assert disc_width == pytest.approx(64 * min(size) / max(size) * 2 / 3, abs=2)
    assert top_left.any()
    assert bottom_right.any()
