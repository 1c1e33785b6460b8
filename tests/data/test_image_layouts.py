"""How `Images` reads a directory tree: splits, classes and symbolic links."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from adactflow import UsageError
from adactflow.data import Images
from adactflow.data.listing import list_files
from adactflow.data.module import DataRequirements

_image_numbers = itertools.count()


def write_tree(root, specification):
    """Write two distinct images into each directory. `a,b/c,d` stands for four directories."""
    for pattern in specification.split():
        for parts in itertools.product(*(level.split(",") for level in pattern.split("/"))):
            (directory := root.joinpath(*parts)).mkdir(parents=True, exist_ok=True)
            for index in range(2):
                pixels = np.random.default_rng(next(_image_numbers)).integers(256, size=(2, 2))
                Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")


def read_layout(root, **options):
    data = Images(str(root), val_fraction=0, test_fraction=0, **options)
    return " ".join(data.description.classes), data.split_sizes


@pytest.mark.parametrize(
    ("specification", "expected_sizes"),
    [
        ("Train,valid/cat,dog test/cat", {"train": 4, "val": 4, "test": 2}),
        ("training_set,test_set/cat,dog single_prediction", {"train": 4, "test": 4}),
        ("Training,Testing/cat,dog", {"train": 4, "test": 4}),
        ("TrainImages,val2017,testset/cat,dog", {"train": 4, "val": 4, "test": 4}),
        ("Trainingsdaten,Testdaten/cat,dog", {"train": 4, "test": 4}),
        ("entraînement,validación,тест/cat,dog", {"train": 4, "val": 4, "test": 4}),
        ("训练集,测试集/cat,dog", {"train": 4, "test": 4}),
        ("학습,テストデータ/cat,dog", {"train": 4, "test": 4}),
        ("lernen,test/cat,dog", {"train": 4, "test": 4}),
        (
            "seg_train/seg_train/cat,dog seg_test/seg_test/cat,dog seg_pred/seg_pred",
            {"train": 4, "test": 4},
        ),
        ("archive/data/train,test/cat,dog", {"train": 4, "test": 4}),
        ("train/cat,dog test/cat/2020", {"train": 4, "test": 2}),
        ("train,train_augmented,test/cat,dog", {"train": 4, "test": 4}),
        ("train/cat,dog test", {"train": 4}),
        ("train/cat,dog test/unknown", {"train": 4}),
        ("train/cat,dog", {"train": 4}),
        ("pets/cat,dog", {"train": 4}),
        ("cat,dog/images", {"train": 4}),
        ("cat/siamese,tabby dog/pug,husky", {"train": 8}),
        ("cat/siamese,tabby dog", {"train": 6}),
        ("cat,dog/train,test", {"train": 8}),
    ],
)
def test_splits_and_classes_are_recognized(tmp_path, specification, expected_sizes):
    write_tree(tmp_path, specification)
    assert read_layout(tmp_path) == ("cat dog", expected_sizes)


@pytest.mark.parametrize(
    "classes", ["bus car train", "invalid valid", "test_negative test_positive", "protest trainer"]
)
def test_class_may_be_named_like_split(tmp_path, monkeypatch, classes):
    write_tree(tmp_path, classes)
    monkeypatch.chdir(tmp_path)
    assert read_layout(".")[0] == classes


@pytest.mark.parametrize(
    ("specification", "message"),
    [
        ("set_a,set_b/cat,dog", "have the same subdirectories"),
        ("train,backup/cat,dog", "have the same subdirectories"),
        ("training_set,test_set", "no training directory has subdirectories"),
        ("val,test/cat,dog", "no training directory has subdirectories"),
        ("cat,dog copy/cat,dog", "repeats the others"),
        ("photos/cat,dog test", "named like a split"),
        ("bus,car train/steam,diesel", "named like a split"),
    ],
)
def test_ambiguous_tree_needs_nested_classes(tmp_path, specification, message):
    write_tree(tmp_path, specification)
    with pytest.raises(UsageError, match=f"{message}.*data.nested_classes"):
        read_layout(tmp_path)
    expected = " ".join(sorted(path.name for path in tmp_path.iterdir()))
    assert read_layout(tmp_path, nested_classes=True)[0] == expected


@pytest.mark.parametrize("other_name", ["backup", "test_set"])
def test_older_run_still_ignores_other_directories_beside_train(tmp_path, other_name):
    write_tree(tmp_path, f"train,{other_name}/cat,dog")
    options = {"val_fraction": 0, "test_fraction": 0}
    stored = Images(str(tmp_path / "train"), split_copies=True, **options).description
    data = Images(str(tmp_path), **options).copy_for_run(DataRequirements(trained_on=stored))
    assert data.split_sizes == {"train": 4}
    assert data.has_training_rows_of(stored)


def test_two_test_directories_raise_usage_error(tmp_path):
    write_tree(tmp_path, "train,test_a,test_b/cat,dog")
    with pytest.raises(
        UsageError, match=r"several directories for the test split \(test_a, test_b"
    ):
        read_layout(tmp_path)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("cat/loop", "."),
        ("cat/loop", ".."),
        ("cat/loop", "../.."),
        ("loop", "."),
        ("cat/loop.png", "loop.png"),
        ("cat/dogs", "../dog"),
        ("cat/dog.png", "../dog/0.png"),
        ("canine", "dog"),
    ],
)
def test_link_that_loops_or_repeats_is_skipped_and_reported(tmp_path, link, target):
    write_tree(tmp_path, "pets/cat,dog unrelated")
    (tmp_path / "pets" / link).symlink_to(target)
    data = Images(str(tmp_path / "pets"), val_fraction=0, test_fraction=0)
    assert data.description.classes == ["cat", "dog"]
    assert data.splits["train"].targets.tolist() == [0, 0, 1, 1]
    assert (
        f"symbolic link(s) that loop or repeat other files, such as {tmp_path}/pets/{link}."
        in (data.notes[0])
    )


def test_splits_may_consist_of_links_into_another_directory(tmp_path):
    write_tree(tmp_path, "all/cat,dog")
    for (index, split), name in itertools.product(enumerate(["train", "test"]), ["cat", "dog"]):
        (tmp_path / split / name).mkdir(parents=True)
        (tmp_path / split / name / "a.png").symlink_to(tmp_path / f"all/{name}/{index}.png")
    assert read_layout(tmp_path) == ("cat dog", {"train": 2, "test": 2})


def test_list_files_follows_each_outside_target_once(tmp_path):
    write_tree(tmp_path, "root outside/nested")
    links = {"a": "outside/nested", "b": "outside", "c.png": "outside/nested/0.png", "d": "missing"}
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(tmp_path / target)
    paths = list_files(tmp_path / "root").paths
    names = [Path(path).relative_to(tmp_path / "root").as_posix() for path in paths]
    assert names == ["0.png", "1.png", "a/0.png", "a/1.png", "d"]
