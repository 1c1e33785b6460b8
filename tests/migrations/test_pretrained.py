"""Directories that `save_pretrained` wrote in 0.8, and a PEFT adapter with its file of curves."""

import pickle
import zipfile
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from adactflow import UsageError, from_pretrained, load_curves
from adactflow.integrations.pretrained import save_pretrained


@pytest.fixture
def directory(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("stored") / "pretrained_0_8.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def assert_stored_logits(model, directory, name):
    stored = torch.load(directory / "logits.pt")
    assert_close(model(stored["input"]).logits, stored[name])


def test_model_of_0_8_loads_until_unconverted_model_replaces_it(directory):
    model = from_pretrained(AutoModelForCausalLM, directory / "model")
    assert_stored_logits(model, directory, "model")
    AutoModelForCausalLM.from_pretrained(directory / "base").save_pretrained(directory / "model")
    with pytest.raises(UsageError, match="holds no converted model"):
        from_pretrained(AutoModelForCausalLM, directory / "model")


def test_curves_of_0_8_load_into_peft_model(directory):
    base = AutoModelForCausalLM.from_pretrained(directory / "base")
    model = peft.PeftModel.from_pretrained(base, directory / "adapter")
    load_curves(model, directory / "adapter/curves.safetensors")
    assert_stored_logits(model, directory, "adapter")


def test_save_pretrained_in_pickle_of_0_8_resolves(directory):
    assert pickle.loads((directory / "method.pickle").read_bytes()) is save_pretrained
