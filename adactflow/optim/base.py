"""The base classes of the second-order optimizers: interface, state and rollback on errors."""

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from adactflow import distributed, modules
from adactflow.backbones.base import DataDependentBackbone
from adactflow.errors import Diverged, UsageError, check_choice, check_count
from adactflow.migrations.optimizers import upgrade_pickled_attributes
from adactflow.optim.losses import LOSSES, RowLoss, SquaredError
from adactflow.optim.objective import Objective
from adactflow.optim.sharded_batch import ShardedBatch

DEFAULT_CHUNK_SIZE = 4096
# The passes over the batch in a typical step. Only the first step's progress estimate uses it.
DEFAULT_PASS_COUNT = 8


class SecondOrder(torch.optim.Optimizer, abc.ABC):
    """An optimizer that runs the model itself. Under torch.distributed, every rank must step.

    Attributes:
        report: The last step's objective, multiply count and learning factors.
        progress_hooks: Called during a step with the estimated fraction of it that is complete. If
            a hook raises, the step is rolled back.
    """

    # The loss that `loss="classification"` selects.
    classification_loss = "cross_entropy"
    chunk_size = sys.maxsize  # a minibatch is one chunk

    def __init__(self, model: nn.Module, loss: str | RowLoss, **defaults: Any) -> None:
        if not isinstance(loss, RowLoss):
            check_choice("loss", loss, [*LOSSES, "classification"])
            loss = LOSSES[self.classification_loss if loss == "classification" else loss]
        self.model = model
        self.loss = loss
        self.trainable_parameters = modules.get_trainable_parameters(model)
        self.report: dict[str, float] = {}
        self.progress_hooks: list[Callable[[float], None]] = []
        self._last_pass_count: float = DEFAULT_PASS_COUNT
        super().__init__(list(self.trainable_parameters.values()), **defaults)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the model and the settings too, which `Optimizer.__getstate__` omits."""
        attributes = {**vars(self), "progress_hooks": []}
        attributes.pop("step", None)  # the wrapper that a learning rate scheduler installs
        return attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_pickled_attributes(state))

    @property
    def memory(self) -> dict[str, Any]:
        """The state that persists between steps. It is part of the state dict."""
        return self.state["memory"]  # type: ignore[index]

    def step(  # type: ignore[override]
        self, inputs: Tensor, targets: Tensor, closure: Callable[[], object] | None = None
    ) -> float:
        """Take a step.

        Args:
            inputs: This rank's rows.
            targets: Their target values or class indices.
            closure: Called first. Lightning passes one that only runs its hooks.

        Returns:
            The objective on the rows of all ranks.

        Raises:
            Diverged: If the objective is not finite. The model is then unchanged.
        """
        if closure is not None:
            closure()
        prototype = next(iter(self.trainable_parameters.values()))
        batch = ShardedBatch(inputs, targets, prototype, self.chunk_size, self._on_chunk_end)
        output_hook = self.model.register_forward_hook(_unsqueeze_scalar_outputs)
        with output_hook, torch.no_grad(), self._roll_back_on_error():
            if not self.memory.get("started"):
                self._initialize_model(batch)
                for tensor in self.model.state_dict().values():
                    tensor.copy_(distributed.broadcast(tensor))
            self.report = self._iterate(batch)
        self.memory["started"] = True
        self._last_pass_count = max(batch.pass_count, 1)
        return self.report["objective"]

    @abc.abstractmethod
    def _iterate(self, batch: ShardedBatch) -> dict[str, float]:
        """Run one iteration of the algorithm, and return its report."""

    def _initialize_model(self, batch: ShardedBatch) -> None:
        """Initialise an untrained model from the data, before the first step."""

    @contextlib.contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        snapshot = [(t, t.clone()) for _, t in modules.iterate_named_tensors(self.model)]
        previous_memory = dict(self.memory)
        try:
            yield
        except BaseException as error:
            for tensor, previous_value in snapshot:
                tensor.copy_(previous_value)
            self.state["memory"] = previous_memory  # type: ignore[index]
            if isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                raise Diverged("the inputs or the curvature are not finite") from error
            raise

    def _on_chunk_end(self, pass_count: float) -> None:
        self._report_progress(min(pass_count / self._last_pass_count, 0.99))

    def _report_progress(self, fraction: float) -> None:
        for hook in self.progress_hooks:
            hook(fraction)

    def _count_forward_multiplies(self, objective: Objective) -> int:
        if "forward" not in self.memory:
            self.memory["forward"] = objective.count_forward_multiplies()
        return self.memory["forward"]


class FullBatch(SecondOrder):
    """An optimizer whose step takes the whole training set, in chunks and in evaluation mode."""

    # The defaults of `fit`, if the config sets no backbone or precision.
    backbone = "bypass"
    dtype = torch.float64

    def __init__(self, model: nn.Module, loss: str | RowLoss, chunk_size: int) -> None:
        check_count("chunk_size", chunk_size)
        super().__init__(model, loss, defaults={})
        self.chunk_size = chunk_size

    @property
    def finished(self) -> bool:
        """Whether training has converged, so that further steps would not improve the model."""
        return self.memory.get("finished", False)

    def step(  # type: ignore[override]
        self, inputs: Tensor, targets: Tensor, closure: Callable[[], object] | None = None
    ) -> float:
        with modules.preserve_training_modes(self.model):
            self.model.eval()  # batch statistics and dropout would depend on `chunk_size`
            return super().step(inputs, targets, closure)

    def _initialize_model(self, batch: ShardedBatch) -> None:
        if isinstance(self.model, DataDependentBackbone) and self.model.has_initial_weights():
            self.model.adapt(batch.sample_inputs(self.model.sample_size))

    def _finish_iteration(self, before: float, after: float, **report: float) -> dict[str, float]:
        """Set `finished` unless the objective fell from `before` to `after`; return the report."""
        self.memory["finished"] = after >= before
        return {"objective": after, **report}


class ValidationSet(NamedTuple):
    inputs: Tensor
    targets: Tensor
    weights: Tensor | None = None


class SelfValidating(FullBatch):
    """An optimizer that holds out training rows itself, and so needs no validation set.

    Its report has a "held_out_loss", which selects the best checkpoint.
    """

    keys: Tensor | None = None
    weights: Tensor | None = None
    validation: ValidationSet | None = None

    def step(  # type: ignore[override]
        self,
        inputs: Tensor,
        targets: Tensor,
        closure: Callable[[], object] | None = None,
        keys: Tensor | None = None,
        weights: Tensor | None = None,
        validation: ValidationSet | None = None,
    ) -> float:
        """Take a step as `SecondOrder.step` does, with a fold key and a weight for each row.

        Args:
            inputs: This rank's rows.
            targets: Their target values or class indices.
            closure: Called first.
            keys: Integers below 2**32, a range that is divided evenly into folds. By default they
                are hashes of the row indices.
            weights: The weights of the rows' losses. Only their ratios matter.
            validation: This rank's rows to score in place of the folds, so that none is held out.
        """
        for name, values in (("keys", keys), ("weights", weights)):
            if values is not None and len(values) != len(inputs):
                raise UsageError(f"{name} has {len(values)} rows, but inputs has {len(inputs)}.")
        self.keys = keys
        self.weights = weights
        self.validation = validation
        try:
            return super().step(inputs, targets, closure)
        finally:  # A pickled optimizer must hold no rows.
            del self.keys, self.weights, self.validation

    @property
    def temperature(self) -> float:
        """The divisor of the logits that gives calibrated probabilities."""
        return self.memory.get("temperature", 1.0)

    @staticmethod
    @abc.abstractmethod
    def predict_held_out(
        model: nn.Module, inputs: Tensor, keys: Tensor, training_rows: int
    ) -> tuple[Tensor, Tensor]:
        """Return out-of-sample outputs for the held-out rows among `inputs`, and their mask."""


def check_least_squares_loss(optimizer: SecondOrder, loss: str | RowLoss) -> None:
    name = type(optimizer).__name__
    if loss == "cross_entropy":
        raise UsageError(
            f"{name} solves least squares, so loss cannot be {loss!r}; for classes use "
            "output_reset."
        )
    if isinstance(loss, RowLoss) and not isinstance(loss, SquaredError):
        raise UsageError(
            f"{name} solves least squares, so it cannot minimize {type(loss).__name__}; choose "
            "another optimizer, such as anneal or adam."
        )


def _unsqueeze_scalar_outputs(model: nn.Module, inputs: object, outputs: Tensor) -> Tensor:
    """Give `outputs` the shape (rows, outputs); many regressors squeeze their single output."""
    return outputs[:, None] if outputs.ndim == 1 else outputs
