"""Converted models that older releases stored still work. The fixtures are never rebuilt."""

import copy
import io
import pickle
import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import adactflow
from adactflow import ConversionWarning, convert, load_curves, save_curves
from adactflow.conversion.convert import convert_eligible
from adactflow.migrations.conversion import was_converted_by_0_3
from tests.conversion.networks import convert_and_perturb, get_adact_channels
from tests.migrations import stored_networks, stored_networks_0_3

STORED_DIRECTORY = Path(__file__).parent / "stored"
STORED_INPUT = torch.randn(16, 3, generator=torch.Generator().manual_seed(0)) * 3
RELEASES = ["0_4", "0_5", "0_6", "0_7"]
NETWORK_NAMES = ["Reusing", "Calling", "Looping", "Inheriting", "Branching", "Mutating", "Residual"]


def build_format_1_network(*first_networks):
    names = "Reusing", "Calling", "Looping", "Inheriting"
    other_networks = [getattr(stored_networks_0_3, name)() for name in names]
    return stored_networks_0_3.SideBySide(*first_networks, *other_networks)


def build_0_3_network():
    wrapped = stored_networks_0_3.Reusing(act=nn.Sequential(nn.SiLU()))
    return build_format_1_network(stored_networks_0_3.Autoencoder(), wrapped)


def load_pickled_model(release, name):
    with zipfile.ZipFile(STORED_DIRECTORY / f"pickles_{release}.zip") as archive:
        content = archive.read(f"models/{name.lower()}.pt")
    return torch.load(io.BytesIO(content), weights_only=False)


@pytest.fixture
def stored_0_3():
    return torch.load(STORED_DIRECTORY / "state_dict_0_3.pt")


def test_load_curves_reads_format_1():
    stored = torch.load(STORED_DIRECTORY / "curves1_weights.pt")
    model = build_format_1_network()
    model.load_state_dict(stored["weights"])
    load_curves(model, STORED_DIRECTORY / "curves1.safetensors")
    assert_close(model(STORED_INPUT), stored["output"])


def test_state_dict_of_0_3_gives_stored_output(stored_0_3):
    converted = convert_and_perturb(build_0_3_network())
    for model in (converted, pickle.loads(pickle.dumps(converted))):
        model.load_state_dict(stored_0_3["state"])
        assert_close(model(STORED_INPUT), stored_0_3["output"])


def test_state_dict_of_0_3_with_another_base_raises(stored_0_3):
    model = build_0_3_network()
    model[0].act = nn.GELU()
    with pytest.raises(RuntimeError, match="another conversion"):
        convert_and_perturb(model).load_state_dict(stored_0_3["state"])


def test_state_dict_of_unconverted_model_reports_missing_keys():
    model = convert_and_perturb(stored_networks_0_3.Calling())
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(stored_networks_0_3.Calling().state_dict())


def test_model_that_0_3_converted_fully_gets_no_state_dict_hook():
    model = convert(stored_networks_0_3.Reusing(), example_input=STORED_INPUT)
    assert not model._load_state_dict_pre_hooks


def test_selection_of_0_3_matches_its_state_dict(stored_0_3):
    model = build_0_3_network()
    convert_eligible(model, "adact", STORED_INPUT, "all", {}, was_converted_by_0_3)
    expected = {key.removesuffix(".offset") for key in stored_0_3["state"] if "offset" in key}
    assert get_adact_channels(model).keys() == expected


def test_pickle_of_0_3_warns_and_its_state_dict_loads_into_new_model(stored_0_3, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.surgery", sys.modules["tests.migrations"])
    monkeypatch.setitem(sys.modules, "tests.surgery.nets", stored_networks_0_3)
    with pytest.warns(ConversionWarning, match="order of calls"):
        old_model = torch.load(STORED_DIRECTORY / "pickle_0_3.pt", weights_only=False)
    new_model = convert_and_perturb(build_0_3_network())
    new_model.load_state_dict(old_model.state_dict())
    assert_close(old_model(STORED_INPUT), stored_0_3["output"])
    assert_close(new_model(STORED_INPUT), stored_0_3["output"])


@pytest.mark.filterwarnings("ignore::adactflow.ConversionWarning")
@pytest.mark.parametrize("name", NETWORK_NAMES)
@pytest.mark.parametrize("release", RELEASES)
def test_old_pickle_supports_report_fuse_save_curves_and_pickle(release, name, tmp_path):
    model = load_pickled_model(release, name)
    expected = model(STORED_INPUT)
    plain = getattr(stored_networks, name)().eval()
    plain.load_state_dict(model.state_dict(), strict=False)
    new_model = convert(copy.deepcopy(plain), example_input=STORED_INPUT)
    assert adactflow.conversion_report(model) == adactflow.conversion_report(new_model)

    for enabled in (False, True):
        assert_close(adactflow.fuse(model, enabled)(STORED_INPUT), expected)

    save_curves(model, tmp_path / "curves.safetensors")
    assert_close(load_curves(plain, tmp_path / "curves.safetensors")(STORED_INPUT), expected)

    content = pickle.dumps(model, protocol=2)
    module_names = set(re.findall(rb"adactflow\.(?:conversion|migrations|surgery)[\w.]*", content))
    assert module_names <= {b"adactflow.conversion.runtime"}
    assert_close(pickle.loads(content)(STORED_INPUT), expected)


@pytest.mark.parametrize("release", RELEASES)
def test_old_pickle_uses_original_function_at_unexecuted_call_site(release):
    model = load_pickled_model(release, "Branching")
    model.is_wide = True
    assert_close(model(STORED_INPUT), model.b(STORED_INPUT).relu())
