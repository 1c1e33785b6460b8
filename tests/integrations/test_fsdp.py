"""Float32 curves under `fully_shard`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

from adactflow import convert, curve_parameters, distributed
from adactflow.ops import backends
from tests.cluster.fork_server import call_on_ranks, uses_fork_server
from tests.helpers import perturb_parameters

pytestmark = [uses_fork_server, pytest.mark.usefixtures("cli")]

INPUT = torch.linspace(-3, 3, 24).view(6, 4).bfloat16()
RANK_COUNT = 2


def compute_curve_gradients(model, x):
    model(x).float().square().sum().backward()
    return [parameter.grad for parameter in curve_parameters(model)]


def compute_sharded_and_expected_gradients():
    dist.init_process_group("gloo")
    backends.BACKENDS.clear()  # in this fork only; the bfloat16 kernels take seconds to compile
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(2)]
    model = perturb_parameters(convert(nn.Sequential(*blocks), "adact", INPUT.float()))
    half_model = copy.deepcopy(model).bfloat16()
    expected = compute_curve_gradients(copy.deepcopy(half_model), INPUT)

    mesh = init_device_mesh("cpu", (RANK_COUNT,))
    mixed_policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    results = []
    for sharded, policy in ((half_model, MixedPrecisionPolicy()), (model, mixed_policy)):
        for module in (sharded[0], sharded):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        gradients = compute_curve_gradients(sharded, INPUT[distributed.get_shard_slice(len(INPUT))])
        results.append([gradient.full_tensor() * RANK_COUNT for gradient in gradients])
    dist.destroy_process_group()
    return results, [expected] * len(results)


def test_fully_shard_computes_and_reduces_curves_in_float32():
    for actual, expected in call_on_ranks(RANK_COUNT, compute_sharded_and_expected_gradients):
        assert expected[0][0].dtype == torch.float32
        assert_close(actual, expected)
