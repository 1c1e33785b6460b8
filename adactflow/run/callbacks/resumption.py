"""Resume a run at the batch after its checkpoint, with the state that it would have had."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves

from adactflow import distributed, lightning_internals
from adactflow.data.batches import SeekableLoader
from adactflow.errors import UsageError
from adactflow.modules import iterate_named_tensors
from adactflow.progress import ProgressLine
from adactflow.run.callbacks import rank_state
from adactflow.run.callbacks.rank_state import RandomState
from adactflow.tasks.base import SupervisedModule

# Each of these entries of a checkpoint is a list with one item per rank.
RANDOM_STATE_KEY = "adactflow_random_states"
BUFFERS_KEY = "adactflow_buffers"
EPOCH_STATE_KEY = "adactflow_epoch_states"  # empty after a complete epoch

# The moments of an epoch whose random numbers can decide what its loader yields.
LoaderEvent = Literal["epoch_start", "loader_open", "first_fetch", "last_fetch"]


@dataclasses.dataclass
class EpochPosition:
    """An epoch's progress at its latest optimizer step."""

    epoch: int
    batch_count: int
    consumed_count: int  # of the loader's batches, of which a step with an iterator takes several
    last_row_count: int | None = None  # on this rank, in the batch that was loaded last
    phase: Literal["trained", "validated", "finished"] = "trained"


@dataclasses.dataclass
class EpochState:
    """What one rank needs, beside Lightning's checkpoint, in order to continue an epoch."""

    position: EpochPosition
    epoch_length: float
    random_states: dict[LoaderEvent, RandomState]
    loader_states: list[dict[str, Any]]  # only if every loader has a `state_dict` and a length
    task_sums: dict[str, Any] | None
    logged_values: dict[str, Any]
    metric_states: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"position": dataclasses.asdict(self.position)}

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> "EpochState":
        return dataclasses.replace(cls(**entry), position=EpochPosition(**entry["position"]))


@dataclasses.dataclass
class _Resumption:
    """The part of a loaded checkpoint that is applied only when its epoch has started."""

    position: EpochPosition | None  # None after a complete epoch
    loops: dict[str, Any]
    epoch_states: list[EpochState]  # by stored rank
    # These are this rank's own, and are None if the number of ranks has changed.
    epoch_state: EpochState | None
    random_state: RandomState | None
    buffers: dict[str, Any] | None

    def get_random_state(self, event: LoaderEvent) -> RandomState | None:
        if self.epoch_state is not None:
            return self.epoch_state.random_states.get(event)
        return self.random_state if event == "epoch_start" else None


class ExactResume(Callback):
    """Adds each rank's state to every checkpoint, and restores it. It must be the first callback.

    A resumed epoch starts like any other. Its loader is then advanced past the trained batches,
    with the generators set as they were at each `LoaderEvent`.
    """

    def __init__(self) -> None:
        self.position: EpochPosition | None = None  # None until the epoch's first optimizer step
        self.has_stepped = False  # whether the latest batch has ended with an optimizer step
        self._random_states: dict[LoaderEvent, RandomState] = {}
        self._resumption: _Resumption | None = None
        self._last_row_count: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.trainer = trainer
        lightning_internals.wrap_loop_stage(trainer, "loader_setup", self._set_up_loader)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not in `setup`, since a LearningRateFinder runs the loops without the callbacks.
        lightning_internals.wrap_loop_stage(trainer, "epoch_start", self._start_epoch)
        lightning_internals.wrap_loop_stage(trainer, "iteration_start", self._start_iteration)
        lightning_internals.wrap_loop_stage(trainer, "batch", self._run_batch)
        lightning_internals.wrap_loop_stage(trainer, "validation", self._run_validation)
        if not pl_module.automatic_optimization:  # `global_step` omits unwrapped optimizers
            for optimizer in trainer.optimizers:
                optimizer.register_step_post_hook(lambda *_: setattr(self, "has_stepped", True))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.has_stepped |= trainer.global_step > self._previous_step
        if not (self.has_stepped or pl_module.automatic_optimization):  # it may need no optimizer
            self.has_stepped = all(p.grad is None for p in pl_module.parameters())
        if self.has_stepped:
            consumed_count = lightning_internals.get_consumed_batch_count(trainer)
            self.position = EpochPosition(
                trainer.current_epoch, batch_idx + 1, consumed_count, self._last_row_count
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.position is not None and self.position.phase == "trained":
            self.position.phase = "validated"

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not lightning_internals.is_epoch_truncated(trainer):
            self.position = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        local_entries = {
            RANDOM_STATE_KEY: rank_state.get_random_state(trainer),
            BUFFERS_KEY: rank_state.export_buffers(trainer),
            EPOCH_STATE_KEY: self.position and self._export_epoch_state(self.position).to_dict(),
        }
        entries_by_rank = distributed.all_gather(local_entries)
        for key in local_entries:
            checkpoint[key] = [entries[key] for entries in entries_by_rank if entries[key]]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        def select_local[T](items: list[T]) -> T | None:
            return items[trainer.global_rank] if len(items) == trainer.world_size else None

        epoch, batch_count = lightning_internals.count_trained_batches(checkpoint)
        epoch_states = list(map(EpochState.from_dict, checkpoint.get(EPOCH_STATE_KEY, [])))
        position = epoch_states[0].position if epoch_states else None
        if batch_count and EPOCH_STATE_KEY not in checkpoint:  # another Trainer has written it
            position = EpochPosition(epoch, batch_count, batch_count)
        self._resumption = _Resumption(
            position,
            checkpoint["loops"],
            epoch_states,
            select_local(epoch_states),
            select_local(checkpoint.get(RANDOM_STATE_KEY, [])),
            select_local(checkpoint.get(BUFFERS_KEY, [])),
        )
        lightning_internals.restart_at_epoch(trainer, position.epoch if position else epoch)

    def _export_epoch_state(self, position: EpochPosition) -> EpochState:
        trainer = self.trainer
        task, loaders = trainer.lightning_module, rank_state.get_train_loaders(trainer)
        # Without a length, Lightning prefetches a batch, which the loader's state would skip.
        is_sized = math.isfinite(trainer.num_training_batches)
        is_stateful = is_sized and all(hasattr(loader, "load_state_dict") for loader in loaders)
        return EpochState(
            position,
            trainer.num_training_batches,
            dict(self._random_states),
            [loader.state_dict() for loader in loaders] if is_stateful else [],
            task.strategy.export_sums() if isinstance(task, SupervisedModule) else None,
            move_data_to_device(lightning_internals.export_logged_values(trainer), "cpu"),
            move_data_to_device(rank_state.export_metric_states(trainer), "cpu"),
        )

    @contextlib.contextmanager
    def _set_up_loader(self) -> Iterator[None]:
        self._synchronize_generators("loader_open")
        yield

    @contextlib.contextmanager
    def _start_epoch(self) -> Iterator[None]:
        resumption = self._resumption
        if resumption is not None and resumption.buffers is not None:
            rank_state.restore_buffers(self.trainer, resumption.buffers)
        self._synchronize_generators("epoch_start")
        is_repeated = resumption is not None and resumption.position is not None
        with _preserve_trained_state(self.trainer) if is_repeated else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _start_iteration(self) -> Iterator[None]:
        if self.trainer.current_epoch > 0:
            self._synchronize_generators("loader_open")
        yield
        self._synchronize_generators("first_fetch")
        lightning_internals.observe_loaded_batches(self.trainer, self._count_rows)
        loaders = rank_state.get_train_loaders(self.trainer)
        self._is_seekable = all(isinstance(loader, SeekableLoader) for loader in loaders)
        if self._resumption is not None and self._resumption.position is not None:
            self._continue_epoch(self._resumption, self._resumption.position)
        self._resumption = None

    @contextlib.contextmanager
    def _run_batch(self) -> Iterator[None]:
        self._previous_step, self.has_stepped = self.trainer.global_step, False
        if not self._is_seekable:  # such a loader draws no random numbers
            self._synchronize_generators("last_fetch")
        yield

    @contextlib.contextmanager
    def _run_validation(self) -> Iterator[None]:
        yield
        if self.position is not None:
            self.position.phase = "finished"

    def _synchronize_generators(self, event: LoaderEvent) -> None:
        """Record the generators at `event`, after restoring them if this epoch is being resumed."""
        if self._resumption is not None and (state := self._resumption.get_random_state(event)):
            rank_state.set_random_state(self.trainer, state)
        self._random_states[event] = rank_state.get_random_state(self.trainer)

    def _count_rows(self, batch: Any) -> None:
        tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim)
        self._last_row_count = next(map(len, tensors), 0)

    def _continue_epoch(self, resumption: _Resumption, position: EpochPosition) -> None:
        trainer, task = self.trainer, self.trainer.lightning_module
        states, local_state = resumption.epoch_states, resumption.epoch_state
        if states and local_state is None and not self._is_seekable:
            raise _create_mismatch_error(f"on {len(states)} rank(s), not {trainer.world_size}")
        if local_state and local_state.epoch_length != trainer.num_training_batches:
            lengths = f"{local_state.epoch_length} batches, not {trainer.num_training_batches}"
            raise _create_mismatch_error(f"of {lengths}")
        if local_state and local_state.loader_states:
            self._load_loader_states(local_state)
        else:
            self._skip_batches(position.consumed_count, states)

        lightning_internals.restore_batch_progress(trainer, resumption.loops, position.batch_count)
        if states and isinstance(task, SupervisedModule):
            task.strategy.restore_sums([state.task_sums for state in states if state.task_sums])
        if local_state:
            device = trainer.strategy.root_device
            logged_values = move_data_to_device(local_state.logged_values, device)
            lightning_internals.restore_logged_values(trainer, logged_values)
            metric_states = move_data_to_device(local_state.metric_states, device)
            rank_state.restore_metric_states(trainer, metric_states)
        if resumption.random_state is not None:
            rank_state.set_random_state(trainer, resumption.random_state)
        self.position = dataclasses.replace(position, last_row_count=self._last_row_count)
        if position.phase != "finished":
            lightning_internals.run_validation_stage(trainer, position.phase == "validated")

    def _load_loader_states(self, state: EpochState) -> None:
        loaders = rank_state.get_train_loaders(self.trainer)
        for loader, loader_state in zip(loaders, state.loader_states, strict=True):
            loader.load_state_dict(loader_state)
        lightning_internals.restart_train_iterator(self.trainer)
        lightning_internals.add_consumed_batches(self.trainer, state.position.consumed_count)

    def _skip_batches(self, count: int, stored_states: list[EpochState]) -> None:
        """Discard `count` batches, and check that the last has the size that it had before."""
        start_index = count - 1 if self._is_seekable else 0
        if self._is_seekable:
            for loader in rank_state.get_train_loaders(self.trainer):
                loader.start_index = start_index
            lightning_internals.add_consumed_batches(self.trainer, start_index)
        has_batch = True
        with ProgressLine() as progress:
            for index in range(start_index, count):
                if self.trainer.is_global_zero:
                    progress.update("Skipping the trained batches", index / count)
                if index == count - 1:
                    self._synchronize_generators("last_fetch")
                has_batch = has_batch and lightning_internals.discard_next_batch(self.trainer)
        if not all(distributed.all_gather(has_batch)):
            raise _create_mismatch_error(f"after {count} batches, more than the loader now has")
        row_count = sum(rows or 0 for rows in distributed.all_gather(self._last_row_count))
        expected_count = sum(state.position.last_row_count or 0 for state in stored_states)
        if expected_count and row_count != expected_count:
            raise _create_mismatch_error(f"in batches of {expected_count} rows, not {row_count}")


def _create_mismatch_error(difference: str) -> UsageError:
    return UsageError(
        f"ckpt_path was written within an epoch {difference}, so resuming would repeat or skip "
        "rows. Restore the run's data, batch size and devices, or use init_from."
    )


@contextlib.contextmanager
def _preserve_trained_state(trainer: Trainer) -> Iterator[None]:
    """Undo the block's changes to the weights and rates, which the checkpoint contains already."""
    named_tensors = iterate_named_tensors(trainer.lightning_module)
    tensors = [(tensor, tensor.detach().clone()) for _, tensor in named_tensors]
    groups = [(g, copy.copy(g.get("lr"))) for o in trainer.optimizers for g in o.param_groups]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    scheduler_states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
    yield
    with torch.no_grad():
        for tensor, value in tensors:
            tensor.copy_(value)
    for group, rate in groups:
        if rate is not None:
            group["lr"] = rate
    for scheduler, state in zip(schedulers, scheduler_states, strict=True):
        scheduler.load_state_dict(state)
