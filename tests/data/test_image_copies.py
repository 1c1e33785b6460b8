"""Exact copies of an image are never both trained on and scored."""

import shutil

import numpy as np
import pytest
from PIL import Image

import adactflow
from adactflow.data import Arrays, Images
from adactflow.data.images import module, reading
from adactflow.data.module import DataRequirements
from adactflow.data.row_record import RowRecord
from tests.tasks.training import run_fit


def draw_images(count, size=8, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def write_images(directory, images, name="{}.png"):
    for index, image in enumerate(images):
        (directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / "ab"[index % 2] / name.format(index))


def count_shared_images(data):
    """Count the distinct images that are in more than one split."""
    splits = [{image.tobytes() for image in rows.inputs[:]} for rows in data.splits.values()]
    return sum(map(len, splits)) - len(set.union(*splits))


@pytest.mark.parametrize("max_memory_bytes", [2**31, 0], ids=["in_memory", "lazy"])
def test_copies_in_other_formats_stay_in_one_split(tmp_path, monkeypatch, max_memory_bytes):
    monkeypatch.setattr(module, "MAX_MEMORY_BYTES", max_memory_bytes)
    lines = ["file,number"]
    for index, pixels in enumerate(draw_images(20, size=64)):
        # At this `image_size`, a JPEG is decoded at a reduced size, unlike its copies.
        image = Image.fromarray(pixels[: 64 - index % 2])
        image.save(tmp_path / f"{index}.jpg")
        image.save(tmp_path / f"{index}.jpeg", progressive=True, comment="other bytes")
        names = [f"{index}.jpg", f"{index}.jpeg"]
        if index % 2:
            with Image.open(tmp_path / f"{index}.jpg") as decoded:
                decoded.convert("RGBA").save(tmp_path / f"{index}.png")
                decoded.save(tmp_path / f"{index}.bmp")
            names += [f"{index}.png", f"{index}.bmp"]
        lines += [f"{name},{index}.5" for name in names]
    (tmp_path / "list.csv").write_text("\n".join(lines))
    data = Images(str(tmp_path / "list.csv"), image_size=8)
    numbers_by_split = [set(rows.targets[:, 0]) for rows in data.splits.values()]
    assert list(map(len, numbers_by_split)) == [14, 2, 4]
    assert "40 image(s) are exact copies" in " ".join(data.notes)


@pytest.mark.parametrize("options", [{}, {"fold": (1, 3)}], ids=["holdout", "fold"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_array_copies_with_conflicting_labels_stay_in_one_split(dtype, options):
    arrays = {"x": draw_images(30).repeat(2, 0).astype(dtype), "y": np.arange(60) // 3 % 2}
    data = Arrays(arrays, **options)
    assert count_shared_images(data) == 0
    assert sum(data.split_sizes.values()) == 60
    assert "10 of those copies have conflicting targets" in data.notes[0]
    assert count_shared_images(Arrays(arrays, split_copies=True, **options)) > 0


def test_keypoint_rows_of_one_file_stay_in_one_split(tmp_path):
    write_images(tmp_path, draw_images(20))
    lines = [f"{path},{x},4" for path in tmp_path.glob("*/*") for x in (3, 5)]
    (tmp_path / "list.csv").write_text("\n".join(["file,nose_x,nose_y", *lines]))
    data = Images(str(tmp_path / "list.csv"))
    assert data.description.keypoints
    assert count_shared_images(data) == 0


def test_predefined_splits_lose_images_of_earlier_splits(tmp_path):
    images = draw_images(30)
    for split, indices in {"train": np.s_[:16], "val": np.s_[13:20], "test": np.s_[18:]}.items():
        write_images(tmp_path / split, images[indices])
    data = Images(str(tmp_path))
    assert data.split_sizes == {"train": 16, "val": 4, "test": 10}
    assert count_shared_images(data) == 0
    assert "3 of the 7 val images" in data.notes[1]
    assert "2 of the 12 test images" in data.notes[2]


def test_test_set_of_only_copies_is_replaced_by_held_out_images():
    images, labels = draw_images(20), np.arange(20) % 2
    data = Arrays({"x": images, "y": labels, "x_test": images, "y_test": labels})
    assert data.split_sizes == {"train": 14, "val": 2, "test": 4}
    assert count_shared_images(data) == 0


def test_dataset_of_few_distinct_images_is_split_with_note():
    data = Arrays({"x": draw_images(2).repeat(10, 0), "y": np.arange(20) // 10})
    assert data.split_sizes == {"train": 14, "val": 2, "test": 4}
    assert "inflates the scores" in data.notes[0]


def test_lazy_dataset_does_not_decode_images_of_unique_sizes(tmp_path, monkeypatch):
    write_images(tmp_path, [image[: index + 1] for index, image in enumerate(draw_images(12, 12))])
    monkeypatch.setattr(module, "MAX_MEMORY_BYTES", 0)
    monkeypatch.setattr(reading, "read_image", None)
    assert len(set(Images(str(tmp_path)).read().image_hashes["train"])) == 12


def test_evaluation_skips_copies_of_training_images_in_other_directory(tmp_path, capsys):
    images = draw_images(24)
    write_images(tmp_path / "first", images[:16])
    write_images(tmp_path / "second", images[12:], "other_{}.bmp")
    data = {"path": str(tmp_path / "first"), "val_fraction": 0, "test_fraction": 0}
    model = {"backbone_args": {"blocks": 1}, "activation": "relu"}
    run = run_fit(tmp_path, "images", {"max_epochs": 1}, data=data, model=model)
    adactflow.evaluate(run.checkpoint, data={"path": str(tmp_path / "second")})
    output = capsys.readouterr().out
    assert "Rows: 8 test." in output
    assert "4 image(s) are not scored" in output


@pytest.mark.parametrize("scored_split", [None, "test"], ids=["resume", "evaluate"])
def test_run_that_did_not_group_copies_keeps_its_splits(tmp_path, scored_split):
    images = draw_images(24)
    write_images(tmp_path / "train", images[:20])
    write_images(tmp_path / "test", images[16:])
    shutil.copytree(tmp_path / "train/a", tmp_path / "train/a/again")
    original = Images(str(tmp_path), val_fraction=0.3, split_copies=True)
    record = RowRecord.from_checkpoint(original.row_record.to_checkpoint())
    requirements = DataRequirements(
        trained_on=original.description, trained_rows=record, scored_split=scored_split
    )
    # Release 0.9 listed the files behind such a link again.
    shutil.rmtree(tmp_path / "train/a/again")
    (tmp_path / "train/a/again").symlink_to(".")
    data = Images(str(tmp_path), val_fraction=0.3).copy_for_run(requirements)
    np.testing.assert_equal(data.splits, original.splits)
    assert "inflates the scores" in " ".join(data.notes)

    write_images(tmp_path / "train", draw_images(4, seed=1), "new_{}.png")
    new_run = data.copy_for_run(requirements._replace(scored_split=None))
    assert count_shared_images(new_run) == 0
