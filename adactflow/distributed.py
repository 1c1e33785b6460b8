"""Collectives over the ranks of torch.distributed. In a single process they are no-ops."""

import contextlib
import contextvars
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from adactflow.errors import UsageError

_is_local = contextvars.ContextVar("is_local", default=False)


@contextlib.contextmanager
def ignore_process_group() -> Iterator[None]:
    """Make the calling thread behave as a single process, even if its caller is one of several."""
    token = _is_local.set(True)
    try:
        yield
    finally:
        _is_local.reset(token)


def get_world_size() -> int:
    is_distributed = dist.is_available() and dist.is_initialized() and not _is_local.get()
    return dist.get_world_size() if is_distributed else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def count_cores_per_rank(local_rank_count: int) -> int:
    """Return the number of cores for this rank when `local_rank_count` ranks share its node."""
    import loky  # loky counts only the cores that the CPU affinity and cgroups allow.

    usable_cores = loky.cpu_count()
    # SLURM may already have bound this process to a subset of the node's cores.
    node_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", usable_cores))
    return max(1, min(usable_cores, node_cores // local_rank_count))


def get_shard_slice(length: int) -> slice:
    """Return this rank's contiguous slice of `length` items. Shard sizes differ by at most 1."""
    rank, world_size = get_rank(), get_world_size()
    return slice(length * rank // world_size, length * (rank + 1) // world_size)


def all_reduce_sum(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the sum of each of `tensors` over the ranks, using a single collective."""
    if get_world_size() == 1:
        return list(tensors)
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    sums = flat.split([tensor.numel() for tensor in tensors])
    return [total.view(t.shape).to(t.dtype) for total, t in zip(sums, tensors, strict=True)]


def all_reduce_max(tensor: Tensor) -> Tensor:
    """Replace `tensor` in place with its elementwise maximum over the ranks, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor


def is_true_on_any_rank(flag: bool, device: torch.device) -> bool:
    if get_world_size() == 1:
        return flag
    return bool(all_reduce_max(torch.tensor(int(flag), device=device)))


def all_gather[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(tensor: Tensor) -> Tensor:
    """Return rank 0's `tensor`, so that machines with different rounding do not diverge."""
    if get_world_size() > 1:
        tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(tensor, 0)
    return tensor


def broadcast_object[T](value: T, source_rank: int = 0) -> T:
    """Return the `value` of `source_rank`. NCCL copies the whole pickled value to each GPU."""
    objects = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, source_rank)
    return objects[0]


def broadcast_state_dict(state_dict: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return rank 0's `state_dict` on the CPU, moving one tensor at a time through `device`."""
    if get_world_size() == 1:
        return state_dict
    template = state_dict.copy()
    if hasattr(state_dict, "_metadata"):  # `copy` omits the modules' version numbers.
        template._metadata = state_dict._metadata  # type: ignore[attr-defined]
    template.update({k: v.to("meta") for k, v in state_dict.items() if isinstance(v, Tensor)})
    received = broadcast_object(template)
    is_source = get_rank() == 0
    for key, value in received.items():
        if isinstance(value, Tensor):
            buffer = state_dict[key] if is_source else torch.empty_like(value, device=device)
            received[key] = broadcast(buffer.to(device)).cpu()
    return received


@contextlib.contextmanager
def propagate_usage_errors() -> Iterator[None]:
    """Raise any rank's `UsageError` on all ranks, which would otherwise wait for the failed rank.

    Every rank must enter the block, and the block must not contain a collective.
    """
    local_error = None
    try:
        yield
    except UsageError as error:
        local_error = error
    errors = [error for error in all_gather(local_error) if error is not None]
    if errors:
        raise local_error or errors[0]
