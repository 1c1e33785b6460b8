"""The `Images` data module: directory layouts, CSV manifests, training and prediction."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

import adactflow
from adactflow import UsageError
from adactflow.data import Images
from adactflow.data.images import module, reading
from tests.commands import read_csv_rows
from tests.tasks.training import run_fit

SMALL_MODEL = {"backbone_args": {"blocks": 1}, "activation": "relu"}


def write_manifest(path, *lines):
    path.write_text("\n".join(lines))
    return str(path)


def test_class_directories_train_and_predict_from_any_input_type(cli, tmp_path, photos):
    for name in (".DS_Store", "red/._00.png", "red/notes.txt", ".cache/a.png", "__MACOSX/b.png"):
        (photos / name).parent.mkdir(exist_ok=True)
        (photos / name).write_text("not an image")
    data = {"path": str(photos), "batch_size": 8}
    run = run_fit(tmp_path, "images", {"max_epochs": 4}, data=data, model=SMALL_MODEL)
    assert run.metrics["test_accuracy"] == 1
    cli("predict --data.path photos --output predictions.csv --ckpt_path", run.checkpoint)
    rows = read_csv_rows("predictions.csv")
    assert len(rows) == 40
    assert all(row["image"].startswith(row["prediction"]) for row in rows)

    predictor = adactflow.load(run.checkpoint)
    paths = sorted(photos.glob("*/0[012].png"))
    probability_by_name = {row["image"]: float(row["probability_red"]) for row in rows}
    expected = [probability_by_name[path.relative_to(photos).as_posix()] for path in paths]
    arrays = [imagecodecs.png_decode(path.read_bytes()) for path in paths]
    images = list(map(Image.fromarray, arrays))
    for inputs, expected_probabilities in (
        (paths, expected),
        (np.array(list(map(str, paths))), expected),
        (iter(images), expected),
        ((paths[0], images[1], *arrays[2:]), expected),
        (np.stack(arrays[::3]), expected[::3]),
        (np.stack(arrays[::3]).transpose(0, 3, 1, 2), expected[::3]),
        (images[0], expected[:1]),
        (arrays[0], expected[:1]),
        (arrays[0].transpose(2, 0, 1), expected[:1]),
    ):
        probabilities = predictor.predict(inputs)["probability_red"]
        np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-6)
    assert predictor.predict(paths)["image"].tolist() == list(map(str, paths))
    np.testing.assert_allclose(
        predictor.predict(np.zeros((5, 90, 70), np.uint8))["probability_red"],
        predictor.predict([Image.new("RGB", (70, 90))] * 5)["probability_red"],
    )
    for inputs, message in (([], "no images"), (["no.png"], "no.png"), (arrays[0] / 255, "uint8")):
        with pytest.raises(UsageError, match=message):
            predictor.predict(inputs)


def test_truncated_image_raises_usage_error(photos):
    (photos / "red/07.png").write_bytes((photos / "red/07.png").read_bytes()[:200])
    with pytest.raises(UsageError, match=r"Cannot read .*red/07\.png"):
        Images(str(photos)).read()


def test_images_are_found_by_extension_or_content(tmp_path):
    formats = {
        "a.jfif": "JPEG",
        "b.HEIC": "HEIF",
        "c.avif": "AVIF",
        "d": "PNG",
        "e.jpg_large": "JPEG",
    }
    pillow_heif.register_heif_opener()
    for label, color in (("red", (200, 0, 0)), ("blue", (0, 0, 200))):
        (tmp_path / label).mkdir()
        for name, image_format in formats.items():
            Image.new("RGB", (16, 16), color).save(tmp_path / label / name, image_format)
    for name in ("red/notes.txt", "red/a.nef"):  # The raw file has a JPEG with the same stem.
        (tmp_path / name).write_text("text")
    Image.new("L", (4, 4)).save(tmp_path / "unlabeled.png")
    data = Images(str(tmp_path), val_fraction=0, test_fraction=0)
    images, labels = data.splits["train"]
    assert labels.tolist() == [0] * 5 + [1] * 5
    assert np.abs(images.mean((2, 3)) - 200 * np.eye(3)[2 - 2 * labels]).max() < 4
    assert "Skipped 2 file(s)" in data.notes[0]
    assert "unlabeled.png" in data.notes[1]

    (tmp_path / "red/z.CR2").write_text("raw")
    with pytest.raises(UsageError, match=r"cannot be read, such as .*z\.CR2"):
        Images(str(tmp_path)).read()


@pytest.mark.parametrize("name", ["photo.heic", "download"])
def test_heic_file_needs_heic_extra(photos, monkeypatch, name):
    pillow_heif.from_pillow(Image.new("RGB", (16, 16), "red")).save(photos / "red" / name)
    # The reader must register the opener itself.
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    assert len(Images(str(photos)).read().train.targets) == 41
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UsageError, match=rf"red/{name} .*adactflow\[heic\]"):
        Images(str(photos)).read()


def test_other_formats_do_not_import_pillow_heif(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    Image.new("RGB", (16, 16), "red").save(photos / "red/photo.avif")
    assert len(Images(str(photos)).read().train.targets) == 41


def test_default_size_keeps_aspect_ratio(tmp_path):
    for index in range(8):
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        Image.new("L", (320, 240)).save(tmp_path / f"{index % 2}/{index}.jpg")
    assert Images(str(tmp_path)).description.input_shape == [3, 48, 64]


def test_manifest_ignores_empty_column_and_unlabeled_row(photos):
    lines = [f"{path},{path.parent.name}," for path in sorted(photos.glob("*/*"))]
    data = Images(write_manifest(photos / "list.csv", "file,color,", *lines, "red/00.png,,"))
    assert data.description.classes == ["blue", "red"]
    assert "Skipped 1 image(s) with a missing target." in data.notes


def test_manifest_without_header_raises_usage_error(photos):
    lines = [f"{path},{path.parent.name}" for path in sorted(photos.glob("*/*"))]
    with pytest.raises(UsageError, match="Start the file with the column names"):
        Images(write_manifest(photos / "list.csv", *lines)).read()


def test_lazy_decoding_matches_decoding_in_memory(photos, monkeypatch):
    def load_batches(data):
        return list(data.train_dataloader()), list(data.test_dataloader())

    in_memory = Images(str(photos), batch_size=8)
    expected_batches = load_batches(in_memory)
    monkeypatch.setattr(module, "MAX_MEMORY_BYTES", 0)
    lazy = Images(str(photos), batch_size=8, num_workers=1)
    random_state = torch.get_rng_state()
    torch.testing.assert_close(load_batches(lazy), expected_batches)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert lazy.description == in_memory.description

    monkeypatch.setattr(reading, "MAX_PIXEL_COUNT", 100)
    with pytest.raises(UsageError, match=r"^\S+ exceeds the limit of 100 pixels"):
        load_batches(lazy)


@pytest.mark.parametrize(("value", "is_keypoint"), [(9, True), (0.5, False), (-70, False)])
def test_only_pixel_coordinates_are_keypoints_and_enable_augmentation(photos, value, is_keypoint):
    lines = (f"red/{path.name},{value},{value}" for path in photos.glob("red/*"))
    data = Images(write_manifest(photos / "list.csv", "file,x,y", *lines))
    assert data.description.keypoints == is_keypoint
    assert data.augment == is_keypoint


@pytest.mark.parametrize("columns", [["age"], ["dot_y", "dot_x"]], ids=["scalar", "keypoint"])
def test_manifest_regression_predicts_in_original_units(tmp_path, columns):
    is_keypoint = len(columns) == 2
    generator = np.random.default_rng(0)
    images, targets, lines = [], [], []
    for index in range(120):
        image = np.zeros(generator.integers(30, 60, 2), np.uint8)
        y, x = generator.integers(5, 25, 2)
        if is_keypoint:
            image[y - 4 : y + 4, x - 4 : x + 4] = 255
        else:
            image[:] = 10 * y
        Image.fromarray(image).save(tmp_path / f"{index}.png")
        images.append(image)
        targets.append([y, x] if is_keypoint else [y])
        lines.append(",".join(map(str, [f"{index}.png", *targets[-1]])))
    path = write_manifest(tmp_path / "list.csv", ",".join(["file", *columns]), *lines)
    data = {"path": path, "image_size": 16, "batch_size": 8}
    trainer = {"max_epochs": 15 if is_keypoint else 6, "check_val_every_n_epoch": 3}
    run = run_fit(tmp_path, "images", trainer, data=data, model=SMALL_MODEL)
    assert run.metrics["test_distance" if is_keypoint else "test_mae"] < 2.5

    def predict_targets(inputs):
        predictions = adactflow.load(run.checkpoint).predict(inputs)
        names = [f"prediction_{name}" for name in columns] if is_keypoint else ["prediction"]
        return np.stack([predictions[name] for name in names], 1)

    assert np.abs(predict_targets(path) - targets).mean() < 2
    # Keypoints are in the pixels of each input image, so they scale with it.
    enlarged_images = [np.dstack([image] * 3).repeat(3, 0).repeat(3, 1) for image in images[:20]]
    scale = 3 if is_keypoint else 1
    assert np.abs(predict_targets(enlarged_images) / scale - targets[:20]).mean() < 2


def test_format_4_checkpoint_still_stretches_images():
    # The stored outputs are those of release 0.4, for the same files.
    directory = Path(__file__).parents[1] / "migrations/stored"
    predictor = adactflow.load(directory / "format4_images.ckpt")
    outputs = predictor.predict_outputs(directory / "format4_images")
    np.testing.assert_allclose(outputs, np.loadtxt(directory / "format4_images.txt"), atol=1e-6)
