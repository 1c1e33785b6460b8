"""Train the table model in memory, without a Lightning Trainer and without global state."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.overrides import TorchFunctionMode

from adactflow import distributed, progress
from adactflow.backbones.committee import Committee
from adactflow.checkpoints import ModelConfig
from adactflow.checkpoints.network import build_backbone
from adactflow.conversion.replacement import build_activation
from adactflow.data.batches import Indices
from adactflow.data.metadata import Description, compute_description
from adactflow.data.splitting import Splitter
from adactflow.data.tabular import copies, pipeline
from adactflow.data.tabular.effects import TrainingTargets
from adactflow.data.tabular.encoder import TableEncoder
from adactflow.data.tabular.schema import ColumnSchema
from adactflow.deploy.inputs import read_inputs
from adactflow.errors import UsageError
from adactflow.optim.base import ValidationSet
from adactflow.optim.fold_keys import compute_fold_keys
from adactflow.plugins import protocols
from adactflow.tasks.base import SupervisedModule
from adactflow.tasks.classifier import Classifier
from adactflow.tasks.regressor import Regressor

# Fractional weights do not say how many observations there were, so at least this many is assumed.
MIN_OBSERVATION_COUNT = 512
MAX_OBSERVATION_COUNT = 4096  # More would only take longer.
RANDOM_FUNCTION_PATTERN = re.compile("rand|normal_?$|uniform_|bernoulli")


class WeightedSamples(NamedTuple):
    """Some rows of a table. Every array has one element per sample."""

    table: Any
    row_indices: Indices
    targets: NDArray[Any]  # class indices, or an array of (samples, targets)
    weights: NDArray[np.float64]
    groups: NDArray[Any] | None = None


class EncodedSamples(NamedTuple):
    features: NDArray[Any]
    targets: NDArray[Any]
    weights: NDArray[np.float64]
    group_ids: Indices | None = None  # Rows with equal IDs are held out together.


class EncodedData(NamedTuple):
    train: EncodedSamples
    validation: EncodedSamples | None
    description: Description
    training_sample: pipeline.TrainingSample


@contextlib.contextmanager
def ignore_caller_context() -> Iterator[None]:
    """Run on the CPU, silently, outside the calling thread's torch modes and process group."""
    # Setting a default device slows every operator, so it is set only if necessary.
    is_on_cpu = torch.get_default_device().type == "cpu"
    with (
        contextlib.nullcontext() if is_on_cpu else torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        distributed.ignore_process_group(),
        progress.use_progress_prefix(None),
    ):
        yield


def encode_samples(
    train: WeightedSamples,
    validation: WeightedSamples | None,
    columns: Mapping[str | int, str],
    target_names: list[str],
    classes: list[Any] | None,
) -> EncodedData:
    """Fit the encoder of `Table` on `train`, whose table is a `TableSource`, and apply it."""
    source, row_indices, targets, weights, groups = train
    declared_types = pipeline.parse_declared_types(columns, source)
    table, schemas = pipeline.read_training_table(source, declared_types)
    decoded = pipeline.decode_inputs(schemas, table)
    copy_ids, is_identifiable = copies.find_copies(decoded.values(), row_indices, targets)
    is_identifiable |= groups is not None
    splitter = Splitter(0, None, copy_ids if groups is None else groups, None)
    group_ids = splitter.number_groups(np.arange(len(targets)))
    training = TrainingTargets(targets, group_ids, weights, is_identifiable)
    encoder, features = pipeline.encode_splits(schemas, decoded, {"train": row_indices}, training)
    encoded = _split_counts(
        EncodedSamples(features["train"], targets, weights, group_ids), ~is_identifiable
    )
    target_schemas = [
        ColumnSchema(name, position, "target")
        for position, name in enumerate(target_names, len(schemas))
    ]
    description = compute_description(
        encoded.features,
        encoded.targets,
        classes,
        input_names=encoder.feature_names,
        target_names=target_names,
        columns=[schema.to_stored() for schema in encoder.schemas + target_schemas],
        decimal=".",
        keeps_copies_together=True,
    )
    encoded_validation = None
    if validation is not None:
        inputs = read_inputs(
            validation.table, description, TableEncoder.from_stored(description.columns)
        )
        encoded_validation = EncodedSamples(
            inputs.samples[validation.row_indices], validation.targets, validation.weights
        )
    sample = pipeline.sample_training_rows(decoded, row_indices)
    return EncodedData(encoded, encoded_validation, description, sample)


def _split_counts(samples: EncodedSamples, is_count: NDArray[np.bool_]) -> EncodedSamples:
    """Divide each row whose weight counts independent observations, so that the folds share it.

    Holding out all the positive cases of one cell of a frequency table, while training on its
    negative ones, would make every model score worse than a constant.
    """
    features, targets, weights, group_ids = samples
    assert group_ids is not None
    observation_count = float(weights.sum())
    if (weights % 1).any():
        observation_count = max(observation_count, MIN_OBSERVATION_COUNT)
    unit = weights.sum() / min(observation_count, MAX_OBSERVATION_COUNT)
    part_counts = np.where(is_count, np.maximum(weights // unit, 1), 1).astype(np.int64)
    if part_counts.max() == 1:
        return samples
    indices = np.repeat(np.arange(len(weights)), part_counts)
    new_ids = len(weights) + np.arange(len(indices))
    return EncodedSamples(
        features[indices],
        targets[indices],
        (weights / part_counts)[indices],
        np.where(is_count[indices], new_ids, group_ids[indices]),
    )


class _GeneratorMode(TorchFunctionMode):
    """Gives `generator` to this thread's random functions, such as those that a plugin calls."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = "generator" in kwargs or RANDOM_FUNCTION_PATTERN.match(func.__name__)
        if is_random and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)


def build_table_task(config: ModelConfig, description: Description, seed: int) -> SupervisedModule:
    """Return what `build_task` does after seeding, which would use the global generator."""
    generator = torch.Generator().manual_seed(seed)
    network = build_backbone(config, description, generator)
    assert isinstance(network, Committee)
    if config.activation is not None:
        factory = config.load_plugin("activation")
        arguments = protocols.get_matching_arguments(factory, nn.ReLU(), config.activation_args)
        with _GeneratorMode(generator):
            network.activation = build_activation(factory, network.curve_count, -1, arguments)
        if protocols.get_widening_factor(network.activation):
            raise UsageError(
                f"activation must map each input to one output, which {config.activation!r} does "
                "not; choose another, such as 'adact'."
            )
    task_class = Regressor if description.classes is None else Classifier
    return task_class(network.float(), description=description, **config.task_settings)


def train_task(
    task: SupervisedModule,
    data: EncodedData,
    class_weights: NDArray[np.float64] | None,
    max_iterations: int,
) -> int:
    """Train until early stopping or `max_iterations`, and return the iteration count."""

    def prepare_rows(samples: EncodedSamples) -> ValidationSet:
        features, targets, weights, _ = samples
        weights = weights if class_weights is None else weights * class_weights[targets]
        return ValidationSet(
            task.prepare_inputs(torch.tensor(features)),
            task.prepare_targets(torch.tensor(targets)),
            torch.tensor(weights / weights.mean()),
        )

    assert data.train.group_ids is not None
    optimizer = task.optimizer_config.build_optimizer(task.network, loss=task.second_order_loss)
    inputs, targets, weights = prepare_rows(data.train)
    keys = torch.tensor(compute_fold_keys(data.train.group_ids))
    validation = None if data.validation is None else prepare_rows(data.validation)
    iteration_count = 0
    while iteration_count < max_iterations and not optimizer.finished:
        optimizer.step(inputs, targets, keys=keys, weights=weights, validation=validation)
        iteration_count += 1
    optimizer.restore_best()
    task.set_temperature(optimizer.temperature)
    return iteration_count
