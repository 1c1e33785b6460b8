"""Shard a user's data loader over the ranks, and keep ranks with uneven streams in step."""

import contextlib
import functools
import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils import data as torch_data

from adactflow import distributed
from adactflow.data.batches import Batch, LazyLoader, compute_local_shards, load_shards
from adactflow.errors import UsageError
from adactflow.workers import protect_workers

BatchTransform = Callable[[Any], Batch]

# Ranks whose loaders agree on this many batches are assumed to have the same data.
FINGERPRINT_BATCH_COUNT = 4
# BatchNorm cannot train on a single row.
MIN_SHARD_SIZE = 2


class UserLoader:
    """Wraps one of a user's loaders. All ranks must make the same calls in the same order.

    Args:
        create_loader: The data module's method that returns the loader.
        is_training: Whether this is the training loader.
        prepare_batch: Converts a raw batch to (inputs, targets) on the CPU, as in validation.
    """

    def __init__(
        self, create_loader: Callable[[], Any], is_training: bool, prepare_batch: BatchTransform
    ) -> None:
        self.create_loader = create_loader
        self.is_training = is_training
        self.prepare_batch = prepare_batch
        self.loader = loader = protect_workers(create_loader())
        if isinstance(loader, list | tuple) and any(
            isinstance(x, torch_data.DataLoader) for x in loader
        ):
            raise UsageError(
                f"{create_loader.__name__} returns a list of loaders, but a built-in task takes "
                "one per split in `fit`. Return one, or use your own Trainer or LightningModule."
            )
        self.dataset = getattr(loader, "dataset", loader)
        is_iterable_dataset = isinstance(self.dataset, torch_data.IterableDataset)
        self.is_stream = is_iterable_dataset or sized_len(loader) is None
        # If rows are loaded by index, each rank needs to load only its shard.
        self.is_indexed = (
            isinstance(loader, torch_data.DataLoader)
            and type(loader).__iter__ is torch_data.DataLoader.__iter__
            and not is_iterable_dataset
            and loader.batch_sampler is not None
        )
        self.sampler: Any = None
        if self.is_indexed and type(loader.batch_sampler) is torch_data.BatchSampler:
            self.sampler = loader.batch_sampler.sampler
        if type(self.sampler) is torch_data.DistributedSampler and not is_training:
            # That sampler pads the shards with repeated rows, which would be scored twice.
            batch_size = loader.batch_sampler.batch_size * distributed.get_world_size()
            self.sampler = torch_data.SequentialSampler(self.dataset)
            batch_sampler = torch_data.BatchSampler(self.sampler, batch_size, drop_last=False)
            self.loader = self._rebuild_loader(batch_sampler)

    @functools.cached_property
    def row_count(self) -> int | None:
        """None for a stream, whose `len` may count the rows of one worker, one rank or all."""
        if self.is_stream or self.dataset is self.loader:
            return None
        counts = distributed.all_gather(sized_len(self.dataset))
        return counts[0] if len(set(counts)) == 1 else None

    @property
    def has_plain_sampler(self) -> bool:
        """Whether the loader yields each row exactly once, shuffled or not."""
        sampler = self.sampler
        return (
            type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler)
            and len(sampler) == len(sampler.data_source) == len(self.dataset)
            and not getattr(sampler, "replacement", False)
        )

    @functools.cached_property
    def is_replicated(self) -> bool:
        """Whether all ranks load the same batches, which must then be sharded."""
        if distributed.get_world_size() == 1:
            return True
        return len(set(distributed.all_gather(self._compute_fingerprint()))) == 1

    @property
    def has_exact_length(self) -> bool:
        """Whether the number of batches is known, and equal on all ranks."""
        if distributed.get_world_size() == 1:
            return not self.is_stream
        return self.has_plain_sampler and self.is_replicated

    def load_unsharded(self) -> Iterator[Batch]:
        """Return all of this rank's batches, prepared. Iterate under `use_fixed_seed`."""
        self._set_epoch(0)
        if self.has_plain_sampler:
            return map(self.prepare_batch, self.loader)
        # A stream or a sampler may also draw from the generators of NumPy and Python.
        return iterate_seeded(lambda: map(self.prepare_batch, self._open_loader()), 0)

    def create_sized_loader(
        self, get_epoch: Callable[[], int], draw_seed: Callable[[], int]
    ) -> LazyLoader:
        """Return a loader of this rank's shard of each raw batch. Requires `has_exact_length`."""

        def load_whole_batches() -> Iterable[Any]:
            self._set_epoch(get_epoch())
            return self.loader

        def compute_shards(seed: int | None) -> list[Any]:
            batch_size = self.loader.batch_sampler.batch_size
            shards = compute_local_shards(len(self.dataset), batch_size, seed, self.is_training)
            return [shard.tolist() for shard in shards[: len(self.loader)]]

        def load_local_shards() -> Iterable[Batch]:
            seed = draw_seed() if type(self.sampler) is torch_data.RandomSampler else None
            return load_shards(compute_shards(seed), self._rebuild_loader)

        if distributed.get_world_size() == 1:
            return LazyLoader(load_whole_batches, len(self.loader), self.loader)
        return LazyLoader(load_local_shards, len(compute_shards(None)), self.loader)

    def stream_local_batches(
        self, epoch: int, seed: int, apply_hooks: BatchTransform
    ) -> Iterator[Batch]:
        """Return this rank's rows after `apply_hooks`. Ranks may get unequal numbers of batches.

        Lightning prefetches a batch before the epoch is seeded, so `seed` fixes all randomness.
        """
        self._set_epoch(epoch)
        rank_seed = int(np.random.SeedSequence([seed, distributed.get_rank()]).generate_state(1)[0])
        if not self.is_replicated:
            return iterate_seeded(lambda: map(apply_hooks, self._open_loader()), rank_seed)
        if self.is_indexed and distributed.get_world_size() > 1:
            index_batches = map(list, iterate_seeded(self._get_batch_sampler, seed))
            shards = (batch[distributed.get_shard_slice(len(batch))] for batch in index_batches)
            shards = (shard for shard in shards if shard)
            return iterate_seeded(lambda: map(apply_hooks, self._rebuild_loader(shards)), rank_seed)
        batches = iterate_seeded(lambda: map(apply_hooks, self._open_loader()), seed)
        return (shard for shard in map(take_local_shard, batches) if len(shard[0]))

    def count_batches(self, limit: int | None, on_batch: Callable[[int], None]) -> int:
        """Return the largest batch count of any rank, up to `limit`. A stream is read for this."""
        count = 0
        if self.is_stream:
            self._set_epoch(0)
            source = self._get_batch_sampler if self.is_indexed else self._open_loader
            for count, _ in enumerate(itertools.islice(iterate_seeded(source, 0), limit), 1):
                on_batch(count)
        else:
            count = min(len(self.loader), limit or len(self.loader))
        return max(distributed.all_gather(count))

    def _compute_fingerprint(self) -> str:
        digest = hashlib.sha256()
        if self.is_indexed:
            index_batches = iterate_seeded(self._get_batch_sampler, 0)
            first_indices = map(list, itertools.islice(index_batches, FINGERPRINT_BATCH_COUNT))
            digest.update(repr([sized_len(self.dataset), *first_indices]).encode())
        batches = iterate_seeded(self.load_unsharded, 0)
        for inputs, targets in itertools.islice(batches, FINGERPRINT_BATCH_COUNT):
            # Augmentation with a private generator makes the inputs differ for the same rows.
            if not (self.is_indexed and self.is_training):
                digest.update(serialize_tensor(inputs))
            digest.update(serialize_tensor(targets))
        return digest.hexdigest()

    def _get_batch_sampler(self) -> Iterable[Any]:
        return self.loader.batch_sampler

    def _open_loader(self) -> Iterable[Any]:
        # A generator can be consumed only once.
        return self.create_loader() if isinstance(self.loader, Iterator) else self.loader

    def _rebuild_loader(self, batch_sampler: Iterable[Any]) -> torch_data.DataLoader[Any]:
        names = ["num_workers", "collate_fn", "pin_memory", "worker_init_fn", "timeout"]
        names += ["multiprocessing_context", "prefetch_factor"]
        settings = {name: getattr(self.loader, name) for name in names}
        return torch_data.DataLoader(self.dataset, batch_sampler=batch_sampler, **settings)

    def _set_epoch(self, epoch: int) -> None:
        """Call `set_epoch` wherever it exists, which is how samplers and streams reshuffle."""
        batch_sampler = getattr(self.loader, "batch_sampler", None)
        samplers = (getattr(owner, "sampler", None) for owner in (self.loader, batch_sampler))
        for component in (self.dataset, batch_sampler, *samplers):
            if callable(set_epoch := getattr(component, "set_epoch", None)):
                set_epoch(epoch)


def serialize_tensor(tensor: Tensor) -> bytes:
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def take_local_shard(batch: Batch) -> Batch:
    return tuple(tensor[distributed.get_shard_slice(len(tensor))] for tensor in batch)


def iterate_seeded[T](create_iterable: Callable[[], Iterable[T]], seed: int) -> Iterator[T]:
    """Iterate with random numbers that depend only on `seed`, whatever the consumer draws."""
    seed_generator = np.random.default_rng(seed)
    with _seed_global_generators(int(seed_generator.integers(2**32))):
        iterator = iter(create_iterable())
    while True:
        try:
            with _seed_global_generators(int(seed_generator.integers(2**32))):
                item = next(iterator)
        except StopIteration:
            return
        yield item


@contextlib.contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield


def pad_with_empty_batches(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Yield this rank's `batches`, and then empty ones until every rank has run out."""
    for batch in itertools.chain(batches, itertools.repeat(())):
        if not distributed.is_true_on_any_rank(bool(batch), device):
            return
        yield batch


def balance_batches(batches: Iterable[Batch], zero_row_batch: Batch) -> Iterator[Batch]:
    """Yield training batches that give every rank rows at every step, until all streams end.

    If a rank has too few rows, that step's rows are redistributed over all ranks. If there are too
    few in total, they join the next step, or the last one.

    Args:
        batches: This rank's batches, on its device.
        zero_row_batch: Tensors with no rows, and the shapes, dtypes and device of `batches`.
    """
    if distributed.get_world_size() == 1:
        yield from batches
        return
    device = zero_row_batch[0].device
    delayed: Batch = ()  # A step is yielded only once it is known not to be the last.
    pending = zero_row_batch
    for batch in pad_with_empty_batches(batches, device):
        pending = _concatenate_batches(pending, batch or zero_row_batch)
        row_counts = _gather_row_counts(len(pending[0]), device)
        if sum(row_counts) < MIN_SHARD_SIZE * len(row_counts):
            continue
        if delayed:
            yield delayed
        delayed = pending
        if min(row_counts) < MIN_SHARD_SIZE:
            delayed = tuple(_redistribute_rows(tensor, row_counts) for tensor in pending)
        pending = zero_row_batch
    if delayed:
        yield _concatenate_batches(pending, delayed)


def _concatenate_batches(first: Batch, second: Batch) -> Batch:
    return tuple(map(torch.cat, zip(first, second, strict=True))) if len(first[0]) else second


def _gather_row_counts(local_count: int, device: torch.device) -> list[int]:
    counts = torch.zeros(distributed.get_world_size(), dtype=torch.int64, device=device)
    counts[distributed.get_rank()] = local_count
    return distributed.all_reduce_sum([counts])[0].tolist()


def _redistribute_rows(local_rows: Tensor, row_counts: list[int]) -> Tensor:
    """Concatenate the rows of all ranks in order, and return this rank's equal shard of them."""
    rank = distributed.get_rank()
    rank_count, total = len(row_counts), sum(row_counts)
    old_ranges = list(itertools.pairwise(itertools.accumulate(row_counts, initial=0)))
    new_ranges = list(itertools.pairwise(total * n // rank_count for n in range(rank_count + 1)))
    send_counts = [_count_overlap(old_ranges[rank], new_range) for new_range in new_ranges]
    receive_counts = [_count_overlap(old_range, new_ranges[rank]) for old_range in old_ranges]
    received = local_rows.new_empty(sum(receive_counts), *local_rows.shape[1:])
    sent = _view_as_bytes(local_rows.contiguous())
    dist.all_to_all_single(_view_as_bytes(received), sent, receive_counts, send_counts)
    return received


def _count_overlap(first: tuple[int, int], second: tuple[int, int]) -> int:
    return max(0, min(first[1], second[1]) - max(first[0], second[0]))


def _view_as_bytes(rows: Tensor) -> Tensor:
    # The communication backends do not support every dtype.
    return rows.view(len(rows), rows.shape[1:].numel()).view(torch.uint8)
