"""The training step for each type of optimizer: first-order, minibatch, or full-batch."""

import abc
import contextlib
import functools
import time
from typing import Any

import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from adactflow import distributed
from adactflow.activations.parameters import (
    curve_parameters,
    parameter_groups,
)
from adactflow.backbones.base import DataDependentBackbone
from adactflow.data.batches import Indices
from adactflow.data.in_memory import InMemory
from adactflow.errors import Diverged, UsageError
from adactflow.optim import FullBatch, SecondOrder
from adactflow.optim.base import SelfValidating, ValidationSet
from adactflow.optim.config import SCHEDULES, check_penalties, find_penalty_terms, has_callback
from adactflow.optim.curves import decay_towards_initial_values
from adactflow.optim.fold_keys import compute_fold_keys
from adactflow.optim.losses import RowLoss
from adactflow.optim.parameter_roles import find_head_parameters
from adactflow.optim.sharded_batch import ShardedBatch
from adactflow.plugins import protocols
from adactflow.readback import DelayedScalar
from adactflow.tasks.divergence import check_finite_weights, diagnose_non_finite_loss
from adactflow.tasks.fused_optimizers import build_first_order_optimizer, is_fused, skip_step_if
from adactflow.tasks.model import TaskModel
from adactflow.tasks.training_data import count_steps, get_data_module, iterate_training_batches


class TrainingStrategy(abc.ABC):
    """Implements a task's training hooks, and accumulates the means that it logs per epoch."""

    scheduler: torch.optim.lr_scheduler.LambdaLR | None = None

    def __init__(self, task: TaskModel) -> None:
        self.task = task
        self.config = task.optimizer_config
        self._reset_sums()

    @abc.abstractmethod
    def configure_optimizers(self) -> OptimizerLRScheduler: ...

    @abc.abstractmethod
    def train_on_batch(self, inputs: Tensor, targets: Tensor) -> Tensor | None:
        """Update the weights, or return the loss for Lightning's automatic optimization."""

    def on_train_start(self) -> None:
        """Fit the input transforms of an untrained network to the first batches."""
        network = self.task.network
        if not (isinstance(network, DataDependentBackbone) and network.has_initial_weights()):
            return
        input_batches = []
        row_count = 0
        with contextlib.closing(iterate_training_batches(self.task)) as batches:
            for inputs, _ in batches:
                input_batches.append(self.task.prepare_inputs(inputs))
                # All ranks stop together, since reading a stream involves collectives.
                row_count += sum(distributed.all_gather(len(inputs)))
                if row_count >= network.sample_size:
                    break
        inputs = torch.cat(input_batches)
        sharded_batch = ShardedBatch(inputs, inputs, inputs, len(inputs))
        network.adapt(sharded_batch.sample_inputs(network.sample_size))

    def on_train_end(self) -> None:  # noqa: B027
        """Undo any change that `on_train_start` made to the Trainer."""

    def update_loss(self) -> None:  # noqa: B027
        """Apply a change to the task's loss, before the first step."""

    def update_learning_rate(self, lr: float) -> None:  # noqa: B027
        """Apply a new `lr` to the groups that have no rate of their own."""

    def check_last_loss(self) -> None:  # noqa: B027
        """Raise `Diverged` if the last loss, which the host may not have read, is not finite."""

    def on_epoch_start(self) -> None:
        self._reset_sums()

    def on_epoch_end(self) -> dict[str, float]:
        """Return the metrics to log."""
        metrics = self.collect_metrics()
        check_finite_weights(self.task)
        return metrics

    def collect_metrics(self) -> dict[str, float]:
        """Return the means over the rows of all ranks since the last call or the epoch's start."""
        self.check_last_loss()
        values = [self.row_count, *map(float, [self.total_weight, *self.metric_sums.values()])]
        local_sums = torch.tensor(values, dtype=torch.float64, device=self.task.device)
        row_count, weight, *sums = distributed.all_reduce_sum([local_sums])[0].tolist()
        means = {name: sums[index] / (weight or 1) for index, name in enumerate(self.metric_sums)}
        if means:
            means["rows_per_second"] = row_count / (time.perf_counter() - self.start_time)
        self._reset_sums()
        return means

    def export_sums(self) -> dict[str, Any]:
        """Return what this rank has accumulated for `collect_metrics`, as plain values."""
        return {
            "rows": self.row_count,
            "weight": float(self.total_weight),
            "metrics": {name: float(value) for name, value in self.metric_sums.items()},
            "seconds": time.perf_counter() - self.start_time,
        }

    def restore_sums(self, sums_by_rank: list[dict[str, Any]]) -> None:
        """Continue from the `export_sums` of all ranks, whose number may have changed."""
        self._reset_sums()
        self.metric_sums.update(dict.fromkeys(sums_by_rank[0]["metrics"], 0.0))
        self.start_time -= sums_by_rank[0]["seconds"]
        for sums in sums_by_rank[distributed.get_rank() :: distributed.get_world_size()]:
            self.row_count += sums["rows"]
            self.total_weight += sums["weight"]
            for name, value in sums["metrics"].items():
                self.metric_sums[name] += value

    def _reset_sums(self) -> None:
        self.metric_sums: dict[str, Any] = {}  # floats, or float64 scalars on the device
        self.row_count = 0
        self.total_weight: Any = 0
        self.start_time = time.perf_counter()

    def _accumulate_metrics(
        self, row_count: int, weight: Tensor | int, **means: float | Tensor
    ) -> None:
        self.row_count += row_count
        self.total_weight = self.total_weight + weight
        for name, mean in means.items():
            self.metric_sums[name] = self.metric_sums.get(name, 0.0) + weight * mean

    def _add_scheduler(self, optimizer: torch.optim.Optimizer) -> OptimizerLRScheduler:
        schedule = SCHEDULES[self.config.schedule]
        is_constant = self.config.schedule == "constant"
        step_count = 1 if is_constant else max(count_steps(self.task.trainer), 1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: schedule(n / step_count))
        self.scheduler = scheduler
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


class FirstOrderStrategy(TrainingStrategy):
    """Uses Lightning's automatic optimization, with a step that never waits for the device.

    A non-finite loss sets a flag on the device, which makes a fused optimizer skip its update. The
    host reads the flag in the next step, when the unchanged weights can still reproduce the fault.
    """

    # The last step's flag, until the host has read it, and that step's inputs.
    pending_check: tuple[DelayedScalar, Tensor] | None = None

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # The groups cannot be collected earlier, since sharding replaces the parameters.
        groups = parameter_groups(self.task, curve_lr=self.config.curve_lr)
        if self.config.head_lr is not None:
            groups = _separate_head_group(groups, self.task.network, self.config.head_lr)
        self.weighted_penalties = find_penalty_terms(self.config.penalties, self.task)
        row_count = self.task.description.rows if self.task.description else 0
        self.optimizer = build_first_order_optimizer(self.config, self.task, groups, row_count)
        decay_towards_initial_values(self.optimizer, self.task)
        self.has_finder = has_callback(self.task.trainer, LearningRateFinder)
        return self._add_scheduler(self.optimizer)

    def update_learning_rate(self, lr: float) -> None:
        if self.scheduler is None:
            return
        own_rates = {"curves": self.config.curve_lr, "head": self.config.head_lr}
        for index, group in enumerate(self.optimizer.param_groups):
            if own_rates.get(group["name"]) is None:
                self.scheduler.base_lrs[index] = group["initial_lr"] = lr

    def check_last_loss(self) -> None:
        if self.pending_check is not None:
            is_non_finite, inputs = self.pending_check
            self.pending_check = None
            if is_non_finite.read():
                raise diagnose_non_finite_loss(self.task, inputs)

    def train_on_batch(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self.task.compute_training_loss(inputs, targets)
        # The learning rate finder raises the rate until training diverges, and then undoes it all.
        if not self._is_finder_running:
            loss = self._record_loss(loss, inputs, self.task.compute_loss_weight(targets))
        for weight, compute_penalty in self.weighted_penalties:
            loss = loss + weight * compute_penalty()
        return loss

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._is_finder_running:  # It sets `max_steps`, but would stop at `max_epochs` too.
            fit_loop = self.task.trainer.fit_loop
            self.max_epochs, fit_loop.max_epochs = fit_loop.max_epochs, -1

    def on_train_end(self) -> None:
        if self._is_finder_running:
            self.task.trainer.fit_loop.max_epochs = self.max_epochs

    def on_epoch_end(self) -> dict[str, float]:
        return {} if self._is_finder_running else super().on_epoch_end()

    @property
    def _is_finder_running(self) -> bool:
        """The finder replaces the Trainer's callbacks, itself included, while it runs."""
        return self.has_finder and not has_callback(self.task.trainer, LearningRateFinder)

    def _record_loss(self, loss: Tensor, inputs: Tensor, weight: Tensor | int) -> Tensor:
        """Accumulate and check `loss`, and return it weighted among the ranks."""
        self.check_last_loss()
        loss_sum = loss.detach().double()
        self._accumulate_metrics(len(inputs), weight, train_loss=loss_sum)
        if distributed.get_world_size() > 1:
            local_weight = torch.zeros_like(loss_sum) + weight
            loss_sum, total_weight = distributed.all_reduce_sum([loss_sum, local_weight])
            # DDP averages the gradients over the ranks, whose rows differ in their total weight.
            fraction = (local_weight / total_weight).nan_to_num()
            loss = loss * (fraction * distributed.get_world_size()).to(loss.dtype)
        # Times zero, a finite value gives 0 and any other gives NaN, which becomes 1.
        is_non_finite = (loss_sum * 0).float().nan_to_num_(1.0)
        self.pending_check = DelayedScalar(is_non_finite), inputs
        if is_fused(self.optimizer):
            skip_step_if(self.optimizer, is_non_finite)
        else:  # An unfused update would spread the NaN to every layer.
            self.check_last_loss()
        return loss


class _SecondOrderStrategy(TrainingStrategy):
    """Uses manual optimization, since the optimizer runs its own passes and its own reductions."""

    def __init__(self, task: TaskModel, optimizer: SecondOrder) -> None:
        super().__init__(task)
        self.optimizer = optimizer

    def update_loss(self) -> None:
        loss = self.task.second_order_loss
        assert isinstance(loss, RowLoss)
        self.optimizer.loss = loss

    def _prepare_batch(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.task.prepare_inputs(inputs), self.task.prepare_second_order_targets(targets)

    def _step_optimizer(
        self, inputs: Tensor, targets: Tensor, raw_inputs: Tensor, **kwargs: Any
    ) -> None:
        wrapper: Any = self.task.optimizers()  # Lightning's wrapper advances `global_step`.
        try:
            wrapper.step(inputs=inputs, targets=targets, **kwargs)
        except Diverged as error:
            raise diagnose_non_finite_loss(self.task, raw_inputs) from error
        report = dict(self.optimizer.report)
        row_count = len(inputs)
        self._accumulate_metrics(row_count, row_count, train_loss=report.pop("objective"), **report)


class MinibatchStrategy(_SecondOrderStrategy):
    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.config.curve_lr is not None:
            groups = {group["name"]: group["params"] for group in parameter_groups(self.task)}
            self.optimizer.param_groups[0]["params"] = groups.get("weights", [])
            curve_group = {"params": groups.get("curves", []), "lr": self.config.curve_lr}
            self.optimizer.add_param_group(curve_group)
        return self._add_scheduler(self.optimizer)

    def train_on_batch(self, inputs: Tensor, targets: Tensor) -> None:
        self._step_optimizer(*self._prepare_batch(inputs, targets), inputs)
        scheduler: Any = self.task.lr_schedulers()
        scheduler.step()


class FullBatchStrategy(_SecondOrderStrategy):
    """Stores the first epoch's batches, and takes one step on all of them per epoch."""

    optimizer: FullBatch

    def __init__(self, task: TaskModel, optimizer: FullBatch) -> None:
        super().__init__(task, optimizer)
        if self.config.curve_lr is not None:
            raise UsageError(f"{self.config.optimizer} sets its own steps. Remove model.curve_lr.")
        self.batches: list[tuple[Tensor, Tensor]] = []
        self.has_all_rows = False

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.optimizer

    def on_train_start(self) -> None:
        """Do nothing, since a full-batch optimizer fits the input transforms itself."""

    def train_on_batch(self, inputs: Tensor, targets: Tensor) -> None:
        task = self.task
        if not self.has_all_rows:
            self.batches.append(self._prepare_batch(inputs, targets))
        if not task.trainer.is_last_batch:
            return
        if len(self.batches) > 1:
            all_inputs, all_targets = map(torch.cat, zip(*self.batches, strict=True))
            self.batches = [(all_inputs, all_targets)]
        self.has_all_rows = True
        self._step_optimizer(*self.batches[0], inputs)
        task.trainer.should_stop |= self.optimizer.finished


class SelfValidatingStrategy(FullBatchStrategy):
    """Gives the optimizer its fold keys, and validates on the training rows that it holds out.

    The keys respect the groups or times of an `InMemory` module that a run has configured for this
    optimizer. With any other data, the optimizer assigns the folds by row index.
    """

    optimizer: SelfValidating

    @functools.cached_property
    def fold_keys(self) -> Tensor | None:
        """The keys of the training rows of all ranks."""
        data = get_data_module(self.task.trainer)
        if not (isinstance(data, InMemory) and data.requirements.holds_out_rows):
            return None
        keys = compute_fold_keys(data.prepared.train_group_ids, data.prepared.train_times)
        return torch.as_tensor(keys)

    @functools.cached_property
    def validation_indices(self) -> list[Indices]:
        return get_data_module(self.task.trainer).compute_batch_indices("val")

    @functools.cached_property
    def validation_set(self) -> ValidationSet | None:
        """This rank's validation rows, which then replace the folds."""
        data = get_data_module(self.task.trainer)
        if not (isinstance(data, InMemory) and "val" in data.splits):
            return None
        batch = (tensor.to(self.task.device) for tensor in data.load_validation_rows())
        return ValidationSet(*self._prepare_batch(*batch))

    def _step_optimizer(
        self, inputs: Tensor, targets: Tensor, raw_inputs: Tensor, **kwargs: Any
    ) -> None:
        if self.validation_set is not None:
            kwargs["validation"] = self.validation_set
        if self.fold_keys is not None:
            kwargs["keys"] = self.fold_keys[distributed.get_shard_slice(len(self.fold_keys))]
        super()._step_optimizer(inputs, targets, raw_inputs, **kwargs)
        self.task.set_temperature(self.optimizer.temperature)

    def on_epoch_end(self) -> dict[str, float]:
        if self.optimizer.report:
            self.task.selection_score = self.optimizer.report["held_out_loss"]
        return super().on_epoch_end()

    def predict_held_out(
        self, inputs: Tensor, targets: Tensor, batch_index: int
    ) -> tuple[Tensor, Tensor]:
        """Return out-of-sample outputs and their targets, for a batch of training rows."""
        assert self.fold_keys is not None
        keys = self.fold_keys[self.validation_indices[batch_index]].to(inputs.device)
        outputs, is_held_out = self.optimizer.predict_held_out(
            self.task.network, self.task.prepare_inputs(inputs), keys, len(self.fold_keys)
        )
        return self.task.apply_temperature(outputs), targets[is_held_out]


def create_strategy(task: TaskModel) -> TrainingStrategy:
    """Return a new strategy for the optimizer of `task`."""
    config = task.optimizer_config
    check_penalties(config.penalties, task.network)
    if not config.runs_model:
        return FirstOrderStrategy(task)
    curves = [parameter for parameter in curve_parameters(task) if parameter.requires_grad]
    extras = protocols.filter_accepted_arguments(config.factory, curves=curves)
    optimizer = config.build_optimizer(model=task.network, loss=task.second_order_loss, **extras)
    if isinstance(optimizer, SelfValidating):
        return SelfValidatingStrategy(task, optimizer)
    if isinstance(optimizer, FullBatch):
        return FullBatchStrategy(task, optimizer)
    return MinibatchStrategy(task, optimizer)


def _separate_head_group(
    groups: list[dict[str, Any]], network: nn.Module, head_lr: float
) -> list[dict[str, Any]]:
    """Return `groups` with the head's parameters moved to a new group. Empty groups are dropped."""
    head = find_head_parameters(network)
    head_parameters = [p for group in groups for p in group["params"] if p in head]
    groups = [{**g, "params": [p for p in g["params"] if p not in head]} for g in groups]
    groups.append({"name": "head", "params": head_parameters, "lr": head_lr})
    return [group for group in groups if group["params"]]
