"""Detect that training has diverged, and locate the first value that is not finite."""

import contextlib

import torch
from torch import Tensor, nn

from adactflow import distributed
from adactflow.conversion.analysis.dataflow import collect_tensors
from adactflow.data.batches import Batch
from adactflow.errors import Diverged
from adactflow.modules import preserve_model_state
from adactflow.tasks.model import TaskModel

LEARNING_RATE_HINT = "Lower model.optimizer_args.lr or model.curve_lr"
# The limit on the loss, relative to that of a constant predictor or to 1, whichever is larger.
MAX_LOSS_RATIO = 100.0
# A full-batch optimizer works in chunks, so one pass over all its rows could exhaust the memory.
MAX_DIAGNOSED_ROW_COUNT = 4096


def diagnose_non_finite_loss(task: TaskModel, inputs: Tensor) -> Diverged:
    """Return the error for `inputs` that gave a non-finite loss. All ranks must call this."""
    names = {layer: name or "the network" for name, layer in task.network.named_modules()}
    locations = [] if inputs.isfinite().all() else ["an input, so check the data"]

    def check_output(layer: nn.Module, args: object, output: object) -> None:
        if not all(tensor.isfinite().all() for tensor in collect_tensors(output)):
            locations.append(f"the output of {names[layer]} ({type(layer).__name__})")

    with (
        preserve_model_state(task),
        torch.compiler.set_stance("force_eager"),
        contextlib.ExitStack() as hooks,
    ):
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(check_output))
        with task.trainer.precision_plugin.forward_context():
            task(inputs[:MAX_DIAGNOSED_ROW_COUNT])
    for rank_locations in distributed.all_gather(locations[:1]):
        if rank_locations:
            return _create_non_finite_error(task, rank_locations[0])
    weighted = [name for layer, name in names.items() if list(layer.parameters(recurse=False))]
    return _create_non_finite_error(task, f"the loss on the output of {weighted[-1]}")


def check_finite_weights(task: TaskModel) -> None:
    """Raise if a weight is not finite, so that an epoch's last step cannot ruin its checkpoint."""
    parameters = dict(task.network.named_parameters())
    # Under FSDP, `to_local` returns this rank's shard.
    shards = (getattr(p, "to_local", p.detach)() for p in parameters.values())
    local_flags = torch.stack([~shard.isfinite().all() for shard in shards]).float()
    (non_finite_flags,) = distributed.all_reduce_sum([local_flags])
    if non_finite_flags.any():
        name = list(parameters)[int(non_finite_flags.nonzero()[0])]
        raise _create_non_finite_error(task, f"in {name}")


def check_loss_magnitude(task: TaskModel, training_batch: Batch, weights_label: str) -> None:
    """Raise if finite weights have a far higher loss than a constant predictor.

    The batch must have training rows, since an outlier among new rows is not a divergence.
    """
    inputs, targets = (tensor.to(task.device) for tensor in training_batch)
    with preserve_model_state(task), torch.compiler.set_stance("force_eager"):
        outputs = task(inputs)
        constant = task.compute_constant_outputs(outputs)
        constant = outputs * 0 if constant is None else constant
        losses = [task.compute_loss(outputs, targets), task.compute_loss(constant, targets)]
    loss, constant_loss = distributed.broadcast(torch.stack(losses)).tolist()
    if not loss <= MAX_LOSS_RATIO * max(constant_loss, 1):
        raise Diverged(
            f"Training diverged: {weights_label} have a loss of {loss:.3g} on training rows, where "
            f"a constant predictor has {constant_loss:.3g}. {LEARNING_RATE_HINT}."
        )


def _create_non_finite_error(task: TaskModel, location: str) -> Diverged:
    return Diverged(
        f"Training diverged in epoch {task.current_epoch}: the first value that is not finite is "
        f"{location}. {LEARNING_RATE_HINT}, or raise the precision."
    )
