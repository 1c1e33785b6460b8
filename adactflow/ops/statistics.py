"""The per-channel mean and variance of a batch, and the running statistics of a BatchNorm."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from adactflow.ops import plans, reference, torch_internals
from adactflow.ops.backends import has_kernels
from adactflow.ops.operands import OperatorOptions, TensorTuple, is_plain_tensor
from adactflow.ops.plans import GuardedCache, StatisticsPlan

# The plans of eager calls whose arguments the kernels accept.
_validated_plans = GuardedCache[StatisticsPlan]()


def batch_statistics(x: Tensor, channel_dim: int = 1) -> Tensor:
    """Return the mean and the biased variance of `x` as (2, channels), with no gradient."""
    nonnegative_dim = range(x.ndim)[channel_dim]  # raises IndexError if it is out of range
    return torch.stack(compute_statistics(x, nonnegative_dim))


def compute_statistics(
    x: Tensor, channel_dim: int, momentum: float = 0.0, running: TensorTuple = (None, None, None)
) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance, and update `running` as BatchNorm does.

    `running` is the running mean, the running variance and the batch count. Each may be None.
    """
    running_mean, running_variance, batch_count = running
    tensors = x, running_mean, running_variance, batch_count
    mode = torch_internals.get_execution_mode()
    if mode == "eager":
        key = (
            x.numel(), get_num_threads(), channel_dim, momentum,
            running_mean is None, running_variance is None, batch_count is None,
        )  # fmt: skip
        plan = _validated_plans.get(key, tensors)
        if plan is not None:
            return plan.compute_statistics(tensors)

    if not _can_update_in_kernel(x, channel_dim, momentum, running):
        mean, variance = compute_statistics(x, channel_dim)
        reference.update_running_statistics(x, mean, variance, momentum, running)
        return mean, variance
    if mode == "eager" and has_kernels(x) and is_plain_tensor(x):
        options = OperatorOptions(channel_dim, momentum=momentum)
        plan = plans.get_plan(StatisticsPlan, tensors, options)
        _validated_plans.add(key, tensors, plan)
        return plan.compute_statistics(tensors)
    if mode == "traced" and has_kernels(x):
        return _statistics_op(x.detach(), *running, channel_dim, momentum)
    return reference.compute_statistics(x, channel_dim, momentum, running)


def _can_update_in_kernel(
    x: Tensor, channel_dim: int, momentum: float, running: TensorTuple
) -> bool:
    """Return whether `running` is all None, or three buffers that a kernel can write directly."""
    if all(tensor is None for tensor in running):
        return True
    vector_metadata = (x.shape[channel_dim],), reference.get_compute_dtype(x)
    expected_metadata = vector_metadata, vector_metadata, ((), torch.int64)
    return not isinstance(momentum, Tensor) and all(
        tensor is not None
        and (tensor.shape, tensor.dtype) == expected
        and tensor.device == x.device
        and tensor.is_contiguous()
        and is_plain_tensor(tensor)
        for tensor, expected in zip(running, expected_metadata, strict=True)
    )


@torch.library.custom_op(
    "adactflow::statistics", mutates_args=("running_mean", "running_variance", "batch_count")
)
def _statistics_op(
    x: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batch_count: Tensor | None,
    channel_dim: int,
    momentum: float,
) -> tuple[Tensor, Tensor]:
    tensors = x, running_mean, running_variance, batch_count
    options = OperatorOptions(channel_dim, momentum=momentum)
    return plans.get_plan(StatisticsPlan, tensors, options).compute_statistics(tensors)


@_statistics_op.register_fake
def _allocate_fake_statistics(
    x: Tensor, mean: Any, variance: Any, batch_count: Any, channel_dim: int, momentum: float
) -> tuple[Tensor, Tensor]:
    statistic = x.new_empty(x.size(channel_dim), dtype=reference.get_compute_dtype(x))
    return statistic, torch.empty_like(statistic)
