"""Generated models that reuse activations, compared with one module for each call site."""

import copy
import runpy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from adactflow import AdAct
from tests.conversion.networks import INPUT, convert_and_perturb

SOURCE_HEADER = """
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

class Model(nn.Module):
    def forward(self, x, skipped_indices=(), repeat_count=2):
"""
STATEMENT_TEMPLATES = (
    "x = {call}",
    "x = x + {call}",
    "if {index} not in skipped_indices: x = x + {call}",
    "for _ in range(repeat_count): x = {call}",
    "x = checkpoint(lambda x: {call}, x, use_reentrant=False)",
    "x = sum({call} for _ in range(repeat_count))",
)
MODULE_CALL = "self.act({x})"
CALL_TEMPLATES = (MODULE_CALL, "F.relu({x})", "{x}.relu()", "F.relu({x}, inplace=True)")
LINE_STRATEGY = st.tuples(st.sampled_from(STATEMENT_TEMPLATES), st.sampled_from(CALL_TEMPLATES))


def build_model(path, lines):
    """Write and instantiate a model from `lines`, pairs of a statement and a call template."""
    source = SOURCE_HEADER
    for index, (statement_template, call_template) in enumerate(lines):
        call = call_template.format(x=f"self.layer{index}(x)", index=index)
        source += f"        {statement_template.format(call=call, index=index)}\n"
    path.write_text(source + "        return x\n")
    return runpy.run_path(str(path))["Model"]()


@given(
    lines=st.lists(LINE_STRATEGY, min_size=1, max_size=6),
    skipped_indices=st.sets(st.integers(0, 5)),
    repeat_count=st.integers(1, 3),
)
def test_each_line_uses_own_activation(tmp_path_factory, lines, skipped_indices, repeat_count):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("model")
    model = build_model(directory / "model.py", lines)
    reference_lines = [(statement, "self.act{index}({x})") for statement, _ in lines]
    reference = build_model(directory / "reference.py", reference_lines)
    line_indices_by_child = {}
    for index, (_, call) in enumerate(lines):
        line_indices_by_child.setdefault("act" if call == MODULE_CALL else "relu", []).append(index)
        layer = nn.Linear(3, 3)
        model.add_module(f"layer{index}", layer)
        reference.add_module(f"layer{index}", copy.deepcopy(layer))
    model.act = nn.ReLU() if "act" in line_indices_by_child else None

    convert_and_perturb(model)
    for name, indices in line_indices_by_child.items():
        activations = [m for m in model.get_submodule(name).modules() if isinstance(m, AdAct)]
        for index, activation in zip(indices, activations, strict=True):
            reference.add_module(f"act{index}", activation)

    x = INPUT.clone().requires_grad_()
    actual = model(x, skipped_indices, repeat_count)
    expected = reference(x, skipped_indices, repeat_count)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(expected.sum(), x))
