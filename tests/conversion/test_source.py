"""The source of a method is found wherever it was defined, and travels with a pickled model."""

import pickle
import subprocess
import sys
import types

import pytest
import torch.nn.functional as F
from torch.testing import assert_close

from adactflow import fuse
from adactflow.conversion.analysis.source import add_excerpts, find_source
from tests.conversion.networks import FunctionalNet, convert_and_verify, get_adact_channels
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error::adactflow.ConversionWarning")

INTERACTIVE_SESSION = """
import sys, cloudpickle, torch, adactflow
import torch.nn.functional as F
apply_layer = lambda layer, x: F.silu(layer(x))
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = torch.nn.Linear(3, 4), torch.nn.Linear(4, 6)
        self.norm = torch.nn.BatchNorm1d(4)
    @torch.enable_grad()
    def forward(self, x):
        return apply_layer(self.fc2, F.relu(self.norm(self.fc1(x))))

x = torch.randn(5, 3)
model = adactflow.convert(Model(), "adact", x)
_ = [parameter.data.normal_() for parameter in adactflow.curve_parameters(model)]
with open(sys.argv[1], "wb") as file:
    cloudpickle.dump((model, x, model(x).detach()), file)

"""


def test_interactively_defined_model_is_converted_and_runs_in_another_process(tmp_path):
    path = tmp_path / "model.pkl"
    command = [sys.executable, "-i", "-", path]
    session = subprocess.run(
        command, input=INTERACTIVE_SESSION, cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert path.exists(), session.stderr
    model, x, expected = pickle.loads(path.read_bytes())
    assert get_adact_channels(model) == {"relu": 4, "silu": 6}
    assert_close(model(x), expected)
    assert_close(fuse(model, False)(x), expected)


def test_function_from_cloudpickle_is_found_in_the_file_of_its_module():
    def apply_relu(x):
        return F.relu(x)

    apply_relu.__code__ = apply_relu.__code__.replace(co_filename="<dynamic-code>")
    assert find_source(apply_relu).tree.name == "apply_relu"


def test_excerpt_of_other_code_is_not_used():
    namespace = {}
    exec("def scale_value(x):\n    return 2 * x", namespace)
    add_excerpts(["def scale_value(x):\n    return 3 * x"])
    assert find_source(namespace["scale_value"]) is None


def test_method_with_many_keyword_call_is_converted():
    class Model(FunctionalNet):
        def forward(self, x):
            options = types.SimpleNamespace(
                a=1, b=1, c=1, d=1, e=1, f=1, g=1, h=1, i=1, j=1, k=1, m=1, n=1, o=1, p=1, q=1, r=1
            )
            return self.fc2(F.relu(self.fc1(x))) * options.a

    assert get_adact_channels(convert_and_verify(Model())) == {"relu": 4}
