"""Build the task that suits a dataset, with new weights or with those of a checkpoint."""

from pathlib import Path

from torch import nn

from adactflow import checkpoints
from adactflow.data.metadata import Description
from adactflow.tasks.base import SupervisedModule, get_task_type
from adactflow.tasks.classifier import Classifier
from adactflow.tasks.language_model import LanguageModel
from adactflow.tasks.regressor import Regressor


def build_task(config: checkpoints.ModelConfig, description: Description) -> SupervisedModule:
    network = checkpoints.build_network(config, description)
    task_class = _select_task_class(description)
    return task_class(network, description=description, **task_class.select_settings(config))


def restore_task(
    checkpoint: checkpoints.Checkpoint, network: nn.Module | None = None
) -> SupervisedModule:
    """Return the task in `checkpoint`. Pass `network` if the run was given one as an object."""
    return _select_task_class(checkpoint.metadata.description).from_checkpoint(checkpoint, network)


def load_task(path: str | Path, network: nn.Module | None = None) -> SupervisedModule:
    """Return the task in a checkpoint file, on the CPU and in evaluation mode."""
    return restore_task(checkpoints.read_checkpoint(path), network).eval()


def _select_task_class(description: Description) -> type[SupervisedModule]:
    base_classes = {cls.task_type: cls for cls in (Classifier, Regressor, LanguageModel)}
    return base_classes[get_task_type(description)].select_task_class(description)
