"""A generated class coexists with other code that substitutes or observes classes."""

import abc
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

from adactflow import convert, fuse
from tests.conversion import fusion_blocks
from tests.conversion.networks import INPUT, FunctionalNet, convert_and_perturb, convert_and_verify


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.fixture
def x():
    return torch.randn(8, fusion_blocks.WIDTH)


def test_fuse_toggles_only_the_given_sharded_model(mesh, x, kernel_runs):
    model = convert_and_perturb(fusion_blocks.NestedCalls().eval(), x)
    other = fully_shard(copy.deepcopy(model), mesh=mesh)
    expected = model(x)
    fully_shard(model, mesh=mesh)
    for enabled in (False, True):
        assert isinstance(fuse(model, enabled), FSDPModule)
        kernel_runs.clear()
        assert_close(model(x), expected)
        other(x)
        assert kernel_runs == ["forward norm" if enabled else "forward", "forward norm"]


def test_model_fused_after_sharding_can_be_sliced(mesh, x, kernel_runs):
    layers = nn.BatchNorm1d(fusion_blocks.WIDTH), nn.ReLU(), nn.Linear(fusion_blocks.WIDTH, 2)
    model = fuse(convert(nn.Sequential(*layers), example_input=x), False)
    fuse(fully_shard(model, mesh=mesh))(x)
    assert kernel_runs[-1] == "forward norm"
    assert type(model[:2]) is nn.Sequential


class ScaledBlock(fusion_blocks.NestedCalls):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(1, fusion_blocks.WIDTH))

    def forward(self, x):
        return super().forward(x) * self.scale


@pytest.mark.parametrize("is_parametrized_first", [True, False])
def test_parametrization_can_be_removed_from_converted_model(is_parametrized_first, x):
    model = ScaledBlock().eval()
    if is_parametrized_first:
        convert_and_perturb(parametrizations.weight_norm(model, "scale"), x)
    else:
        parametrizations.weight_norm(convert_and_perturb(model, x), "scale")
    expected = model(x)
    assert_close(copy.deepcopy(fuse(model, False))(x), expected)
    assert_close(parametrize.remove_parametrizations(model, "scale")(x), expected)
    assert type(model).__name__ == "ScaledBlock"


def test_conversion_runs_no_subclass_hook_or_metaclass():
    registered = []

    class RegisteringMeta(abc.ABCMeta):
        def __new__(cls, name, *args, **kwargs):
            registered.append(name)
            return super().__new__(cls, name, *args, **kwargs)

    class Base(FunctionalNet, metaclass=RegisteringMeta):
        def __init_subclass__(cls, key):
            registered.append(key)

    class Model(Base, key="model"):
        __slots__ = ("cache",)

        def forward(self, x):
            return super().forward(x).relu()

    model = convert_and_verify(Model())
    assert registered == ["Base", "Model", "model"]
    assert isinstance(model, Model)
    assert not isinstance(Model(), type(model))
    assert_close(copy.deepcopy(model)(INPUT), model(INPUT))
