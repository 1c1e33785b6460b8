"""The state that differs between ranks, and that Lightning's checkpoints therefore omit."""

import random
import zlib
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torchmetrics import Metric

from adactflow import distributed, lightning_internals
from adactflow.data.batches import LazyLoader
from adactflow.data.user_loader import serialize_tensor

RandomState = dict[str, Any]


def get_train_loaders(trainer: Trainer) -> list[Any]:
    return tree_leaves(trainer.train_dataloader)


def get_random_state(trainer: Trainer) -> RandomState:
    """Return the generators' states, and the epoch in which the training loader was created."""
    name, keys, *numpy_rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *numpy_rest),
        "torch": [generator.get_state() for generator in _get_generators(trainer)],
        "loaded_epoch": lightning_internals.get_train_loader_epoch(trainer),
    }


def set_random_state(trainer: Trainer, state: RandomState) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    generators = _get_generators(trainer)
    if len(generators) == len(state["torch"]):  # else the device has changed
        for generator, generator_state in zip(generators, state["torch"], strict=True):
            generator.set_state(generator_state)
    lightning_internals.set_train_loader_epoch(trainer, state["loaded_epoch"])


def export_buffers(trainer: Trainer) -> dict[str, Any]:
    """Return the buffers, such as BatchNorm's, that differ from rank 0's. This is a collective."""
    values = {}
    if trainer.world_size > 1:
        buffers = {
            name: buffer.detach().cpu()
            for name, buffer in trainer.lightning_module.named_buffers()
            if buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
        }
        checksums = {name: zlib.crc32(serialize_tensor(b)) for name, b in buffers.items()}
        stored_checksums = distributed.broadcast_object(checksums)
        values = {k: v for k, v in buffers.items() if checksums[k] != stored_checksums.get(k)}
    # With this flag, DDP overwrites the buffers with rank 0's before the next forward pass.
    is_broadcast = getattr(trainer.strategy.model, "require_forward_param_sync", None)
    return {"values": values, "is_broadcast": is_broadcast}


def restore_buffers(trainer: Trainer, state: dict[str, Any]) -> None:
    for name, buffer in trainer.lightning_module.named_buffers():
        if name in state["values"]:
            buffer.data = state["values"][name].to(buffer.device)
    model = trainer.strategy.model
    if isinstance(model, nn.parallel.DistributedDataParallel) and state["is_broadcast"] is not None:
        model.require_forward_param_sync = state["is_broadcast"]


def export_metric_states(trainer: Trainer) -> dict[str, dict[str, Tensor | list[Tensor]]]:
    """Return what the module's torchmetrics objects have accumulated, by their paths."""
    validation_ids = set(map(id, lightning_internals.get_validation_metrics(trainer)))
    return {
        path: metric.metric_state
        for path, metric in trainer.lightning_module.named_modules()
        if isinstance(metric, Metric) and metric.update_called and id(metric) not in validation_ids
    }


def restore_metric_states(trainer: Trainer, states: dict[str, dict[str, Any]]) -> None:
    for path, state in states.items():
        vars(trainer.lightning_module.get_submodule(path)).update(state)


def _get_generators(trainer: Trainer) -> list[torch.Generator]:
    """Return the generators of the CPU, of the GPU, and of the training loaders and samplers."""
    generators = [torch.default_generator]
    device = trainer.strategy.root_device
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    for loader in get_train_loaders(trainer):
        loader = loader.source if isinstance(loader, LazyLoader) else loader
        batch_sampler = getattr(loader, "batch_sampler", None)
        for owner in (loader, batch_sampler, getattr(batch_sampler, "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                generators.append(generator)
    return generators
