"""Plain training loops on several ranks, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from adactflow import (
    AdAct,
    calibrate,
    convert,
    curve_parameters,
    distributed,
    load_curves,
    save_curves,
)
from tests.cluster.fork_server import call_in_server, call_on_ranks, uses_fork_server
from tests.cluster.runs import assert_close_in_float64
from tests.conversion import networks
from tests.optim.problems import ALL_OPTIMIZERS, make_dataset, train_model

pytestmark = [uses_fork_server, pytest.mark.usefixtures("cli")]

UNEQUAL_SHARDS = slice(0, 70), slice(70, 70), slice(70, None)


def call_in_process_group(function):
    dist.init_process_group("gloo")
    result = function()
    dist.destroy_process_group()
    return result


def train_with_every_optimizer():
    is_distributed = distributed.get_world_size() > 1
    rows = UNEQUAL_SHARDS[distributed.get_rank()] if is_distributed else slice(None)
    results = {}
    for is_classification in (False, True):
        x, y = (tensor[rows] for tensor in make_dataset(is_classification))
        for name in ALL_OPTIMIZERS:
            results[name, is_classification] = train_model(name, x, y, steps=3)
    results["paper preset"] = train_model("adact", x, y, steps=3, preset="paper")
    activation = AdAct(3).double()
    calibrate(activation, x)
    results["calibrated knots"] = activation.knots
    return results


def test_optimizers_on_unequal_shards_match_one_process():
    expected = call_in_server(train_with_every_optimizer)
    first_rank, *other_ranks = call_on_ranks(3, call_in_process_group, train_with_every_optimizer)
    assert_close_in_float64(first_rank, expected)
    torch.testing.assert_close(other_ranks, [first_rank] * 2, rtol=0, atol=0)


def build_unconverted_model():
    """Return a model whose conversion rewrites its code, with the same weights in every call."""
    torch.manual_seed(0)
    return networks.build_combined_network()


def shard_model(model):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train_curves_and_reload(model):
    """Take one SGD step on this rank's rows. Return the outputs with the saved curves."""
    local_rows = distributed.get_shard_slice(len(networks.INPUT))
    model(networks.INPUT[local_rows]).square().mean().backward()
    torch.optim.SGD(curve_parameters(model), 0.1).step()
    path = f"{distributed.get_rank()}.safetensors"
    save_curves(model, path)
    return load_curves(build_unconverted_model(), path)(networks.INPUT).detach()


def train_unwrapped_model():
    model = networks.convert_and_perturb(build_unconverted_model())
    model(networks.INPUT).square().mean().backward()
    torch.optim.SGD(curve_parameters(model), 0.1).step()
    return model(networks.INPUT).detach()


def train_wrapped_models():
    model = networks.convert_and_perturb(build_unconverted_model())
    with torch.device("meta"):
        meta_model = convert(build_unconverted_model(), example_input=networks.INPUT)
    meta_model = shard_model(meta_model).to_empty(device="cpu")
    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(meta_model, model.state_dict(), options=options)
    wrapped_models = {
        "ddp": torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)),
        "fsdp": shard_model(copy.deepcopy(model)),
        "fsdp from meta": meta_model,
    }
    return {name: train_curves_and_reload(wrapped) for name, wrapped in wrapped_models.items()}


def test_converted_model_under_ddp_and_fsdp_matches_one_process():
    expected = call_in_server(train_unwrapped_model)
    for outputs in call_on_ranks(2, call_in_process_group, train_wrapped_models):
        torch.testing.assert_close(outputs, dict.fromkeys(outputs, expected))
