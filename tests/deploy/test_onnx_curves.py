import collections

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from adactflow import AdAct
from adactflow.deploy.export import serialize_onnx
from tests.helpers import perturb_parameters


class ParallelCurves(nn.Module):
    """Applies each activation to the same image, and stacks the results."""

    def __init__(self, *activations):
        super().__init__()
        self.activations = nn.ModuleList(activations)

    def forward(self, x):
        return torch.stack([activation(x) for activation in self.activations], 1)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = ParallelCurves(
        AdAct(16),
        AdAct(16, base="silu", shared=True),
        AdAct(16, [-2, -0.3, 0, 1, 1.5, 7]),
        AdAct(16, 2, "identity"),
        AdAct(16, 33),
        AdAct(5, base="gelu", span=(-1, 2), channel_dim=-1),
        AdAct(3, channel_dim=2, shared=True),
        AdAct(5, [-2, 0, 1, 1.5, 7], channel_dim=-1),
    )
    return perturb_parameters(model).eval()


@pytest.fixture(scope="module")
def program(model):
    return serialize_onnx(model, torch.randn(2, 16, 3, 5), "", calibration=None)


@pytest.mark.parametrize("scale", [3, 1e12])
def test_each_lowering_matches_its_activation(model, program, scale):
    x = scale * torch.randn(9, 16, 3, 5)
    x[0] = torch.arange(-120, 120).view(16, 3, 5) / 8  # includes the knots
    np.testing.assert_allclose(program.run(x), model(x).detach(), rtol=1e-5, atol=1e-5 * scale)


def test_nan_input_gives_nan_only_in_its_own_output(program):
    x = torch.randn(1, 16, 3, 5)
    x[0, 3, 1, 2] = torch.nan
    assert (np.isnan(program.run(x)) == x.isnan()[:, None].numpy()).all()


def test_curves_use_few_standard_operators(program):
    proto = onnx.load_from_string(program.content)
    onnx.checker.check_model(proto, full_check=True)
    counts = collections.Counter(node.op_type for node in proto.graph.node)
    assert [opset.domain for opset in proto.opset_import] == [""]
    assert (counts["Conv"], counts["GatherElements"]) == (11 + 11 + 8 + 1, 3 * 2)
