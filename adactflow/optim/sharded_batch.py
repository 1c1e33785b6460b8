"""A batch that is sharded over the ranks and read in chunks."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adactflow import distributed
from adactflow.errors import UsageError


class BatchChunk(NamedTuple):
    inputs: Tensor
    targets: Tensor
    local_rows: slice  # within the shard of this rank


class ShardedBatch:
    """This rank's shard of a batch. The constructor and the reductions are collectives.

    Args:
        inputs: The local inputs, on any device.
        targets: The local targets.
        prototype: Each chunk is moved to its device and cast to its floating-point dtype.
        chunk_size: The maximum number of rows in a chunk.
        on_chunk_end: Called with `pass_count` after each chunk has been processed.
    """

    def __init__(
        self,
        inputs: Tensor,
        targets: Tensor,
        prototype: Tensor,
        chunk_size: int,
        on_chunk_end: Callable[[float], None] = lambda pass_count: None,
    ) -> None:
        if len(inputs) != len(targets):
            raise UsageError(
                f"inputs has {len(inputs)} rows and targets has {len(targets)}; they must match."
            )
        self.inputs = inputs
        self.targets = targets
        self.prototype = prototype
        self.chunk_size = chunk_size
        self.on_chunk_end = on_chunk_end
        self.pass_count = 0.0  # passes over the local shard so far
        sizes = prototype.new_zeros(distributed.get_world_size(), dtype=torch.int64)
        sizes[distributed.get_rank()] = len(inputs)
        shard_sizes: list[int] = distributed.all_reduce_sum([sizes])[0].tolist()
        self.row_count = sum(shard_sizes)  # on all ranks
        self.first_row_index = sum(shard_sizes[: distributed.get_rank()])
        if self.row_count == 0:
            raise UsageError("inputs has no rows; pass at least one.")

    def iterate_chunks(self, max_size: int | None = None) -> Iterator[BatchChunk]:
        """Yield at least one chunk, so that a rank with no rows has sums to contribute."""
        size = min(max_size or self.chunk_size, self.chunk_size)
        local_count = max(len(self.inputs), 1)
        for start in range(0, local_count, size):
            rows = slice(start, start + size)
            inputs = self._cast_tensor(self.inputs[rows])
            yield BatchChunk(inputs, self._cast_tensor(self.targets[rows]), rows)
            self.pass_count += len(inputs) / local_count
            self.on_chunk_end(self.pass_count)

    def compute_means(
        self, sum_chunk: Callable[[BatchChunk], Sequence[Tensor]], max_size: int | None = None
    ) -> list[Tensor]:
        """Add the results of `sum_chunk` over all chunks and ranks, and divide by `row_count`."""
        totals: list[Tensor] = []
        for chunk in self.iterate_chunks(max_size):
            sums = [tensor.detach().double() for tensor in sum_chunk(chunk)]
            totals = [a + b for a, b in zip(totals, sums, strict=True)] if totals else sums
        return [total / self.row_count for total in distributed.all_reduce_sum(totals)]

    def sample_inputs(self, size: int) -> Tensor:
        """Return a stratified sample of the inputs, which is the same for any sharding."""
        return self.gather_rows(self.inputs, self.sample_indices(size))

    def sample_indices(self, size: int) -> Tensor:
        """Return the global indices of a stratified sample of at most `size` rows."""
        size = min(size, self.row_count)
        bounds = torch.arange(size + 1, device="cpu") * self.row_count // size
        # Without jitter, evenly spaced rows could alias with periodic data.
        jitter = torch.randint(2**31, (size,), generator=torch.Generator().manual_seed(0))
        return bounds[:-1] + jitter % bounds.diff()

    def gather_extreme_inputs(self) -> Tensor:
        """Return the first row with each feature's minimum, and with each one's maximum."""

        def select_extremes(rows: Tensor) -> Tensor:
            if len(rows) == 0:
                return rows
            values = rows.flatten(1)
            return rows[torch.cat([values.argmin(0), values.argmax(0)]).unique()]

        candidates = torch.cat(distributed.all_gather(select_extremes(self.inputs).cpu()))
        return self._cast_tensor(select_extremes(candidates))

    def gather_rows(self, local_shard: Tensor, global_indices: Tensor) -> Tensor:
        """Return, on every rank, some rows of a tensor that is sharded like the inputs."""
        local_indices = global_indices - self.first_row_index
        is_local = (local_indices >= 0) & (local_indices < len(local_shard))
        local_rows = self._cast_tensor(local_shard[local_indices[is_local]])
        if distributed.get_world_size() == 1:
            return local_rows
        rows = local_rows.new_zeros(len(global_indices), *local_rows.shape[1:])
        rows[is_local] = local_rows
        return distributed.all_reduce_sum([rows])[0]

    def _cast_tensor(self, tensor: Tensor) -> Tensor:
        dtype = self.prototype.dtype if tensor.is_floating_point() else None
        return tensor.to(self.prototype.device, dtype)
