import collections
import copy
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import adactflow
from adactflow import UsageError
from adactflow.data.metadata import Description
from adactflow.deploy import agreement
from adactflow.deploy.export import serialize_onnx
from adactflow.deploy.quantization import MAX_WEIGHT_LEVEL, _round_kernels
from tests.helpers import has_state_dict, perturb_parameters

pytestmark = pytest.mark.xdist_group("quantization")


class MixedNetwork(nn.Module):
    """Has curves between convolutions, before pooling, after a sum and between linear layers."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), adactflow.AdAct(8))
        self.strided = nn.Conv2d(8, 8, 2, 2)
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 1), adactflow.AdAct(8, shared=True), nn.Conv2d(8, 8, 3, 1, 1, groups=2)
        )
        self.activation = adactflow.AdAct(8, base="gelu")
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(72, 16), adactflow.AdAct(16), nn.Linear(16, 4)
        )

    def forward(self, x):
        x = self.stem(x)
        x = self.strided(x) + nn.functional.max_pool2d(x, 2)
        return self.head(self.activation(x + self.block(x)))


class PooledCurves(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 1)
        self.increasing = adactflow.AdAct(4, init="leaky_relu")
        self.decreasing = adactflow.AdAct(4, init=torch.neg)

    def forward(self, x):
        x = self.convolution(x)
        outputs = [self.increasing(x), self.decreasing(x)]
        return torch.cat([nn.functional.max_pool2d(y, 3, 2, 1).flatten(1) for y in outputs], 1)


def count_runtime_operators(content, directory):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(directory / "optimized.onnx")
    onnxruntime.InferenceSession(content, options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    return collections.Counter(node.op_type for node in nodes)


@torch.no_grad()
def test_int8_network_follows_float_network_despite_outlier_channel(tmp_path):
    network = perturb_parameters(MixedNetwork(), 0.1).eval()
    network.block[0].weight[0] *= 300
    network.block[2].weight[:4, 0] /= 300
    calibration, x = torch.randn(2, 200, 3, 8, 8)

    program = serialize_onnx(network, x[:2], "", list(calibration.split(64)))

    expected = network(x).numpy()
    assert np.corrcoef(program.run(x).ravel(), expected.ravel())[0, 1] > 0.998
    counts = count_runtime_operators(program.content, tmp_path)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["GatherElements"]) == (4, 2, 4)
    assert counts["QuantizeLinear"] == 1  # only the input is converted from float32
    assert {node.domain for node in onnx.load_from_string(program.content).graph.node} == {""}


@torch.no_grad()
def test_max_pooling_precedes_only_the_table_of_an_increasing_curve():
    network, x = PooledCurves().eval(), torch.randn(20, 3, 8, 8)
    program = serialize_onnx(network, x[:2], "", [x])

    np.testing.assert_allclose(program.run(x), network(x), atol=0.07)
    nodes = onnx.load_from_string(program.content).graph.node
    producers = {node.output[0]: node.op_type for node in nodes}
    pool_inputs = [producers[node.input[0]] for node in nodes if node.op_type == "MaxPool"]
    assert sorted(pool_inputs) == ["DequantizeLinear", "QuantizeLinear"]


def test_round_kernels_moves_weights_to_adjacent_levels_and_keeps_their_sums():
    weight = np.random.default_rng(0).normal(size=(6, 5, 3, 3))
    steps = np.abs(weight).max((1, 2, 3), keepdims=True) / MAX_WEIGHT_LEVEL
    levels = _round_kernels(weight) / steps
    errors = levels - weight / steps

    np.testing.assert_allclose(levels, levels.round(), atol=1e-9)
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3))).max() <= 0.5
    assert not _round_kernels(np.zeros((2, 2, 3, 3))).any()


@pytest.fixture(scope="module")
def images():
    generator = np.random.default_rng(0)
    pixels = generator.integers(150, size=(60, 8, 8, 3), dtype=np.uint8)
    pixels[30:, ..., 0] += 100
    return pixels


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, images):
    data = {"class_path": "Arrays", "path": {"x": images, "y": np.arange(60) // 30}}
    model = {"backbone_args": {"blocks": 1}}
    trainer = {"max_epochs": 2, "default_root_dir": str(tmp_path_factory.mktemp("runs"))}
    return adactflow.fit("images", data=data, model=model, trainer=trainer).checkpoint


def test_export_command_quantizes_and_reports_agreement(cli, tmp_path, checkpoint, images):
    np.savez("new.npz", x=images)
    result = cli(f"export --ckpt_path {checkpoint} --quantize int8 --hinges 5 --data.path new.npz")

    session = onnxruntime.InferenceSession("model.onnx")
    (outputs,) = session.run(None, {"inputs": images.transpose(0, 3, 1, 2).astype(np.float32)})
    np.testing.assert_allclose(
        outputs, adactflow.load(checkpoint).predict_outputs(images), atol=0.02
    )
    assert "With 5 hinges" in result.out
    assert "Agreement with the float checkpoint on 30 held-out rows: 100.0%" in result.out
    assert "adactflow.json" in session.get_modelmeta().custom_metadata_map
    for private_text in ("/tmp", "site-packages", str(tmp_path)):
        assert private_text.encode() not in (tmp_path / "model.onnx").read_bytes()


def test_export_with_fewer_hinges_leaves_predictor_unchanged(tmp_path, checkpoint, images):
    predictor = adactflow.load(checkpoint)
    state = copy.deepcopy(predictor.module.state_dict())

    report = adactflow.export(predictor, tmp_path / "curves.json", data=images, hinges=3)

    layers = json.loads((tmp_path / "curves.json").read_text())
    assert {len(layer["knots"][0]) for layer in layers.values()} == {3}
    assert report.simplification.curve_errors.keys() == layers.keys()
    assert 0 < report.agreement.mean_error < report.agreement.max_error
    assert has_state_dict(predictor.module, state)


@pytest.mark.parametrize(
    ("output", "row_count", "arguments", "message"),
    [
        ("model.onnx", None, {"quantize": "int8"}, "quantize='int8' needs typical inputs"),
        ("model.onnx", None, {"hinges": 3}, "hinges=3 needs typical inputs"),
        ("model.onnx", 9, {"quantize": "int4"}, "Unknown quantize 'int4'"),
        ("model.pt2", 9, {"quantize": "int8"}, r"Only a \.onnx export can be quantized"),
        ("model.onnx", 1, {"quantize": "int8"}, "too few"),
        ("model.onnx", 9, {"hinges": 1}, "hinges must be an integer of at least 2"),
    ],
)
def test_invalid_arguments_raise_usage_error(
    tmp_path, checkpoint, images, output, row_count, arguments, message
):
    data = None if row_count is None else images[:row_count]
    with pytest.raises(UsageError, match=message):
        adactflow.export(checkpoint, tmp_path / output, data=data, **arguments)
    assert not list(tmp_path.iterdir())


def test_quantize_option_without_data_names_the_missing_option(cli, checkpoint):
    assert (
        "add --data.path" in cli(f"export --ckpt_path {checkpoint} --quantize int8", status=2).err
    )


def test_sample_has_disjoint_rows_from_the_whole_of_sorted_data(checkpoint):
    description = adactflow.load(checkpoint).description
    sample = agreement.draw_sample(np.arange(2000), description, needs_calibration=True)
    calibration, comparison = (set(torch.cat(batches).tolist()) for batches in sample)

    assert (len(calibration), len(comparison), len(calibration | comparison)) == (256, 512, 768)
    assert max(calibration) > 1900


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"classes": ["a", "b"]}, (2, 1.0, 0.2, 0.3)),
        ({"classes": ["a", "b"], "multilabel": True}, (2, 0.5, 0.2, 0.3)),
        ({"classes": None, "target_std": [0.5, 1.0]}, (2, None, 0.25, 0.3)),
    ],
)
def test_agreement_has_golden_values(checkpoint, fields, expected):
    description = Description(**vars(adactflow.load(checkpoint).description) | fields)
    outputs = np.array([[0.9, 0.1], [0.8, 0.6]]), np.array([[0.8, 0.1], [0.8, 0.3]])
    result = agreement.measure_agreement(*outputs, description)
    assert tuple(vars(result).values()) == pytest.approx(expected)
