import numpy as np
import pytest
import torch

from adactflow.data import Arrays
from adactflow.data.targets import encode_targets
from adactflow.errors import UsageError

X = np.ones((20, 2))
Y = np.arange(20) % 2


def read_saved_arrays(directory, arrays, **options):
    """Save `arrays` in an .npz file, and return a data module that has read it."""
    np.savez_compressed(directory / "data.npz", **arrays)
    data = Arrays(str(directory / "data.npz"), **options)
    assert data.splits
    return data


@pytest.mark.parametrize(
    "create_arrays",
    [
        lambda x, y: {"X": x, "Y": y[:, None]},
        lambda x, y: {"features": np.asfortranarray(x), "labels": y.astype("u1"), "names": ["a"]},
        lambda x, y: {"data": x.astype(">f8"), "target": y.astype(">i4")},
        lambda x, y: {"inputs": x, "targets": y.astype(float)},
        lambda x, y: {"x": x, "y": np.eye(3)[y]},
        lambda x, y: {"x": x, "y": np.array(["ant", "bee", "cat"])[y]},
        lambda x, y: {"x": x, "y": np.array([b"ant", b"bee", b"cat"])[y]},
        lambda x, y: {"x": x, "y": y, "notes": np.array([{}], object)},
    ],
)
def test_common_names_and_dtypes_give_same_batches(tmp_path, blobs, create_arrays):
    data = read_saved_arrays(tmp_path, create_arrays(*blobs))
    reference = Arrays({"x": blobs[0], "y": blobs[1]})
    batches = list(data.test_dataloader())
    torch.testing.assert_close(batches, list(reference.test_dataloader()), check_dtype=False)


def test_inputs_and_target_arguments_select_arrays(tmp_path, blobs):
    data = read_saved_arrays(tmp_path, {"a": blobs[0], "b": blobs[1]}, inputs="a", target="b")
    assert data.description.classes == [0, 1, 2]


def test_directory_provides_train_and_test_files(tmp_path, blobs):
    np.savez(tmp_path / "train.npz", *blobs)
    np.savez(tmp_path / "test.npz", blobs[0][:7], np.full(7, 2))
    assert Arrays(str(tmp_path)).splits["test"].targets.tolist() == [2] * 7


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((8, 6), [1, 8, 6]), ((8, 6, 3), [3, 8, 6]), ((3, 8, 6), [3, 8, 6]), ((1, 4, 4), [1, 4, 4])],
)
def test_image_channels_move_to_axis_1(shape, expected):
    description = Arrays({"images": np.ones((20, *shape), np.uint8), "labels": Y}).description
    assert description.input_shape == expected
    assert description.pixels


@pytest.mark.parametrize(
    ("targets", "task", "expected_class_count"),
    [
        (np.arange(400) % 100, None, 100),
        (np.arange(400) % 3 * 10.0, None, 3),
        (np.arange(400) % 50 + 18, None, None),
        (np.arange(400), None, None),
        (np.arange(400) % 4 / 4, None, None),
        (np.arange(400) % 4 / 4, "classification", 4),
        (np.arange(400) % 4, "regression", None),
    ],
)
def test_encode_targets_infers_task_unless_specified(targets, task, expected_class_count):
    _, classes = encode_targets([targets], task)
    assert (None if classes is None else len(classes)) == expected_class_count


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, r"\(a, b\)\. Name them"),
        ({"x": X, "data": X, "y": Y}, "Name them"),
        ({"x": X, "y": Y, "x_test": X}, "Name them"),
        ({"x": X, "y": Y[1:]}, "one row for each"),
        ({"x": X[:0], "y": Y[:0]}, "one row for each"),
        ({"x": X[:3], "y": Y[:3]}, "too few"),
        ({"x": np.where(np.arange(20) == 7, np.nan, 1), "y": Y}, "Row 7 of the inputs"),
        ({"x": X.astype(str), "y": Y}, "must be real numbers"),
        ({"x": X.astype(object), "y": Y}, "numbers or text"),
        ({"x": X, "y": Y * 0}, "the targets have 1"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, "differ in shape"),
        ({"x": X, "y": Y, "x_test": X.astype(np.uint8), "y_test": Y}, "one scale"),
    ],
)
def test_invalid_arrays_raise_usage_error(tmp_path, arrays, message):
    with pytest.raises(UsageError, match=message):
        read_saved_arrays(tmp_path, arrays)


@pytest.mark.parametrize("name", ["truncated.npz", "table.csv", "single.npy", "missing.npz", "."])
def test_unreadable_file_raises_usage_error(tmp_path, blobs, name):
    np.savez(tmp_path / "complete.npz", *blobs)
    (tmp_path / "truncated.npz").write_bytes((tmp_path / "complete.npz").read_bytes()[:1000])
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    np.save(tmp_path / "single.npy", blobs[0])
    with pytest.raises(UsageError, match="Cannot read"):
        Arrays(str(tmp_path / name)).read()
