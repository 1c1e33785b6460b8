"""Backbone state in older pickles. tests/migrations/test_pickles.py checks the stored outputs."""

import pickle

import pytest
import torch

from adactflow.backbones.committee import Committee
from adactflow.backbones.transfer import ResizeHook


def test_committee_of_0_5_gains_attributes_of_new_committee():
    expected = Committee([5], outputs=3)
    old = pickle.loads(pickle.dumps(expected))
    del old.hidden, old.batch_rows
    old.signs = old.signs[..., None]
    upgraded = pickle.loads(pickle.dumps(old))
    assert (upgraded.hidden, upgraded.batch_rows) == (expected.hidden, expected.batch_rows)
    assert torch.equal(upgraded.signs, expected.signs)


@pytest.mark.parametrize(
    ("class_name", "attributes", "expected"),
    [
        ("_AsColourImages", {"size": 32}, ResizeHook((32, 32), "bilinear", stretch=True)),
        ("_AsColourImages", {"size": None}, ResizeHook(None, "bilinear", stretch=True)),
        (
            "Resize",
            {"size": (8, 16), "interpolation": "bicubic", "stretch": False},
            ResizeHook((8, 16), "bicubic", stretch=False),
        ),
    ],
)
def test_older_resize_hook_unpickles_as_resize_hook(class_name, attributes, expected):
    # The opcodes create an instance of the class, and set its state to `attributes`.
    class_opcodes = pickle.GLOBAL + f"adactflow.backbones.images\n{class_name}\n".encode()
    state_opcodes = pickle.dumps(attributes, protocol=0).removesuffix(pickle.STOP)
    instance_opcodes = class_opcodes + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    assert pickle.loads(instance_opcodes + state_opcodes + pickle.BUILD + pickle.STOP) == expected
