"""The current checkpoint format, and the checks of a checkpoint against a run's settings."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import adactflow
from adactflow.checkpoints import format as checkpoint_format
from adactflow.checkpoints import has_metadata, read_checkpoint, write_checkpoint
from adactflow.run.config.resolution import resolve_config
from adactflow.run.config.sources import collect_sources, split_command_line
from tests.commands import QUICK_RUN_FLAGS

pytestmark = [pytest.mark.usefixtures("fast_run"), pytest.mark.xdist_group("run_checkpoints")]

DAMAGED_MESSAGE = "damaged, or not from adactflow"


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    flags = ["-c", "digits", "--model.backbone=mlp", "--model.activation=relu", *QUICK_RUN_FLAGS]
    trainer = {"default_root_dir": tmp_path_factory.mktemp("runs")}
    return adactflow.fit(split_command_line(flags), trainer=trainer, verbose=False)


@pytest.fixture
def path(trained_run, tmp_path):
    """A copy of the run's checkpoint, which a test may overwrite."""
    return Path(shutil.copy(trained_run.checkpoint, tmp_path))


def test_checkpoint_holds_plain_values_under_documented_keys(path):
    stored = torch.load(path, weights_only=True)
    entry = stored["adactflow"]
    assert " ".join(sorted(entry)) == (
        "as_in_0_3 data description format inputs model run selection starts"
    )
    assert entry["format"] == 7
    assert entry["description"]["classes"] == list(range(10))
    assert "hyper_parameters" not in stored


def test_reading_and_writing_preserves_content(path):
    write_checkpoint(read_checkpoint(path), "copy.ckpt")
    original, copied = torch.load(path), torch.load("copy.ckpt")
    assert copied.keys() == original.keys()
    assert repr(copied["adactflow"]) == repr(original["adactflow"])
    torch.testing.assert_close(copied["state_dict"], original["state_dict"], rtol=0, atol=0)


def test_has_metadata_is_false_for_other_files(path):
    torch.save(torch.ones(1), "tensor.pt")
    assert has_metadata(path)
    assert not has_metadata("tensor.pt")
    assert not has_metadata("missing.ckpt")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("test --model.activation gelu", "has model.activation = 'relu', not 'gelu'"),
        ("fit --config digits", "has model.backbone = 'mlp', not 'vgg'"),
        ("fit --seed_everything 1", "has seed_everything = 0, not 1"),
        ("fit --data.batch_size 3", "has data.batch_size = 64, not 3"),
        ("fit --trainer.precision 64", "has trainer.precision = None, not 64"),
    ],
)
def test_setting_that_conflicts_with_checkpoint_is_rejected(cli, path, command, message):
    assert message in cli(command, "--ckpt_path", path, status=2).err


def test_scoring_overrides_model_section_of_config_file(cli, path):
    result = cli("test --config digits --ckpt_path", path)
    assert "scoring the checkpoint's model" in result.out
    assert result.scores == cli("test --ckpt_path", path).scores


def test_data_with_other_labels_or_shape_is_rejected(cli, path):
    np.savez("shifted.npz", x=np.ones((100, 8, 8)), y=np.arange(100) % 10 + 1)
    np.savez("wide.npz", x=np.ones((100, 8, 9)), y=np.arange(100) % 10)
    command = "test --data Arrays --ckpt_path", path, "--data.path"
    assert "class 10 is not among" in cli(*command, "shifted.npz", status=2).err
    assert "other inputs or labels" in cli(*command, "wide.npz", status=2).err


def test_class_names_in_checkpoint_are_not_imported(cli, path, monkeypatch):
    Path("untrusted.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(".")
    class_spec = {"class_path": "untrusted.Model"}
    stored = torch.load(path)
    entry = stored["adactflow"]
    entry["data"]["name"] = "untrusted.Data"
    entry["run"]["trainer"]["callbacks"] = class_spec
    stored["hyper_parameters"] = {"_class_path": "untrusted.Model", **class_spec}
    torch.save(stored, path)
    assert "No data is set" in cli("test --ckpt_path", path, status=2).err
    cli("fit --data Digits --data.batch_size 64 --trainer.max_epochs 2 --ckpt_path", path)

    # The parser also reads text as YAML, in which the key may be escaped.
    for value in (class_spec, r'{"class\u005fpath": "untrusted.Model"}'):
        data = {"name": "Arrays", "args": {"path": {"x": value}}}
        model = {**entry["model"], "backbone_args": {"hidden": value}}
        for change in ({"data": data}, {"model": model}):
            torch.save({**stored, "adactflow": entry | change}, path)
            with pytest.raises(adactflow.UsageError, match=DAMAGED_MESSAGE):
                resolve_config(collect_sources(None, ckpt_path=path))
    assert not Path("imported").exists()


def test_corrupt_file_is_reported_as_damaged(path):
    content = path.read_bytes()
    middle = len(content) // 2
    one_bit_flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    for corrupt_content in (b"", b"text", content[:middle], one_bit_flipped):
        path.write_bytes(corrupt_content)
        with pytest.raises(adactflow.UsageError, match=DAMAGED_MESSAGE):
            read_checkpoint(path)


@pytest.mark.parametrize("content", [torch.ones(1), {"state_dict": {}}, torch.nn.ReLU()])
def test_foreign_torch_file_is_reported_as_damaged(content):
    torch.save(content, "foreign.pt")
    with pytest.raises(adactflow.UsageError, match=DAMAGED_MESSAGE):
        read_checkpoint("foreign.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 8}, "upgrade adactflow"),
        ({"model": None}, "'ModelConfig' is missing or invalid"),
        ({"model": {"width": 3}}, "'width' is missing or invalid"),
        ({"model": {"backbone_args": 3}}, "'backbone_args' is missing or invalid"),
        ({"description": {}}, "'input_shape' is missing or invalid"),
        ({"run": {"id": "a", "seed": 0}}, "'trainer' is missing or invalid"),
    ],
)
def test_invalid_metadata_raises_usage_error(path, change, message):
    stored = torch.load(path)
    stored["adactflow"].update(change)
    torch.save(stored, path)
    with pytest.raises(adactflow.UsageError, match=message):
        read_checkpoint(path)


@pytest.mark.parametrize("error_class", [TypeError, AttributeError])
def test_programming_error_is_not_reported_as_damage(path, monkeypatch, error_class):
    def fail_upgrade(*_):
        raise error_class

    monkeypatch.setattr(checkpoint_format, "upgrade_checkpoint", fail_upgrade)
    with pytest.raises(error_class):
        read_checkpoint(path)
