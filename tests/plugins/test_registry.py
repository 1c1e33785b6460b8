import pytest
from torch import nn

from adactflow import AdAct, UsageError, curve_parameters
from adactflow.activations.parameters import find_activation_modules
from adactflow.plugins import registry


@pytest.fixture
def install_activation(tmp_path, monkeypatch):
    """Return a function that writes a package with one entry point, and adds it to `sys.path`."""

    def install_package(package_name, plugin_name, source):
        metadata_directory = tmp_path / package_name / f"{package_name}-1.dist-info"
        metadata_directory.mkdir(parents=True)
        (metadata_directory / "METADATA").write_text(f"Name: {package_name}\nVersion: 1\n")
        (metadata_directory / "entry_points.txt").write_text(
            f"[adactflow.activations]\n{plugin_name} = {package_name}:factory\n"
        )
        (tmp_path / package_name / f"{package_name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / package_name)

    return install_package


def test_plugins_command_shows_arguments(cli):
    assert "hinges = 9" in cli("plugins adact").out
    assert "name (required)" in cli("plugins timm").out


def test_plugins_command_suggests_closest_name(cli):
    assert "did you mean saaf" in cli("plugins saf", status=2).err


def test_plugin_that_fails_to_import_affects_only_runs_that_name_it(cli, install_activation):
    install_activation("broken_package", "broken", "import missing_dependency")
    assert "broken" in cli("plugins").out
    assert registry.load_plugin("activation", "adact") is AdAct
    error = cli("fit --config digits --model.activation broken", status=2).err
    assert "missing_dependency" in error
    assert "reinstall broken_package" in error


def test_duplicate_plugin_name_raises_error_that_names_both_packages(install_activation):
    install_activation("other_package", "saaf", "from torch.nn import ReLU as factory")
    with pytest.raises(UsageError, match="provided by adactflow and other_package"):
        registry.load_plugin("activation", "saaf")
    assert registry.load_plugin("activation", "adact") is AdAct


def test_re_exported_class_is_recognized_once_its_package_is_installed(
    install_activation, tmp_path
):
    assert not curve_parameters(nn.Sequential(nn.ReLU(), nn.PReLU()))
    install_activation("facade_package", "slope", "from hidden_module import Slope as factory")
    source = "import torch\nclass Slope(torch.nn.PReLU): pass"
    (tmp_path / "facade_package" / "hidden_module.py").write_text(source)
    factory = registry.load_plugin("activation", "slope")
    model = nn.Sequential(nn.ReLU(), nn.PReLU(), factory())
    assert find_activation_modules(model) == [model[2]]
    assert registry.get_plugin_name("activation", factory) == "slope"
