"""The ONNX graph of an encoder computes its features, or fails. It never differs silently."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from adactflow import UsageError
from adactflow.data.tabular.encoder import TableEncoder
from adactflow.deploy.onnx_encoder import prepend_encoder
from tests.tabular.helpers import describe_table, encode_new_data

LEVELS = ["New York", "Z\u00fcrich", "a", "A", "Acme Inc.", "yes", "02134", "7", "2.5", "\u6771"]
RECORD = {"town": "a", "when": "2021-03-04", "note": "ok", "rate": 0.5, "opens": 3600.0}


@pytest.fixture(scope="module")
def encode_both_ways():
    generator = np.random.default_rng(0)
    words = generator.choice(["gut", "\u00fcbel", "\u597d", "na", *"bcdefghijk"], (300, 5))
    columns = {
        "town": LEVELS * 30,
        "when": generator.integers(10**9, 2 * 10**9, 300).astype("datetime64[s]"),
        "note": list(map(" ".join, words)),
        "rate": [f"{index % 100}%" for index in range(300)],
        "opens": [f"{index % 24}:30" for index in range(300)],
        "y": (words == "gut").any(1) - 0.5 * (words == "\u00fcbel").any(1),
    }
    description = describe_table(columns)
    assert "note: words 0" in description.input_names
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch", None]) for n in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "model", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    encoder = TableEncoder.from_stored(description.columns)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        prepend_encoder(model.SerializeToString(), encoder), options
    )

    def encode(**changes):
        """Return the features from ONNX and from Python, or None where the cell is an error."""
        inputs = {
            name: np.array([RECORD[name], cell], object if isinstance(cell, str) else float)
            for name, cell in (RECORD | changes).items()
        }
        try:
            expected = encode_new_data(description, inputs)
        except UsageError:
            expected = None
        try:
            return session.run(None, inputs)[0], expected
        except InvalidArgument as error:
            if f"{next(iter(changes))}: " not in str(error):
                raise
            return None, expected

    return encode


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("town", [*LEVELS, "NEW york", "Z\u00dcRICH", "Zu\u0308rich", "acme inc", "TRUE", "2134"]),
        ("town", ["7.0", "", "N/a", "Paris", "\u00d6rebro", "02135", "3.5", "Globex Ltd."]),
        ("when", ["", "2024-02-29", "2000-01-31 23:59:58.25", "1900-12-31T00:01"]),
        ("note", ["", "NA", "Gut, gut!", "\u00dcBEL na", "\u5f88\u597d", "unseen_gut", "..."]),
        ("opens", [np.nan, 1e5]),
    ],
)
def test_common_cells_give_equal_features(encode_both_ways, name, cells):
    for cell in cells:
        actual, expected = encode_both_ways(**{name: cell})
        assert actual is not None, cell
        np.testing.assert_allclose(actual, expected, 1e-6, 1e-6, err_msg=repr(cell))


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("town", "New York "),
        ("town", "\uff2eew York"),
        ("town", "#REF!"),
        ("when", "2021-03-04 3:30 PM"),
        ("when", "25-03-2021"),
        ("when", "2023-02-29"),
        ("rate", 29.0),
        ("opens", np.inf),
    ],
)
def test_cell_that_onnx_cannot_parse_is_an_error(encode_both_ways, name, cell):
    assert encode_both_ways(**{name: cell})[0] is None


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([*LEVELS, *"0.,+-e5 \t\xa0\u0308\uff21", "YES", "na"]), max_size=4),
    st.sampled_from(["town", "note"]),
)
def test_any_text_gives_equal_features_or_an_error(encode_both_ways, pieces, name):
    actual, expected = encode_both_ways(**{name: "".join(pieces)})
    if actual is not None:
        np.testing.assert_allclose(actual, expected, 1e-6, 1e-6)
