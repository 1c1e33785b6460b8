"""Compare the fine-tuning recipes with full fine-tuning and LoRA.

python -m benchmarks.fine_tuning cifar10 resnet18 DIRECTORY   # with train.npz and test.npz
python -m benchmarks.fine_tuning pose resnet18 DIRECTORY      # with train.csv and test.csv
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import adactflow
from adactflow.activations.parameters import mark_learnable_activation
from adactflow.backbones.timm_models import timm_model


class FineTuningTask(NamedTuple):
    image_size: tuple[int, int]
    output_count: int
    epoch_count: int


class LearningRates(NamedTuple):
    weights: float
    head: float
    norms: float | None = None


TIMM_MODEL_NAMES = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
TASKS = {"cifar10": FineTuningTask((64, 64), 10, 3), "pose": FineTuningTask((64, 48), 28, 4)}
# The learning rates were tuned on other training images than these.
CIFAR10_TRAIN_ROWS = slice(10_000, 11_600)
CIFAR10_TEST_ROWS = slice(2_000)
# Each baseline's best learning rates on validation images.
RESNET_BASELINES = {
    "every weight": LearningRates(1e-3, 3e-3),
    "faster norms": LearningRates(3e-4, 3e-3, 1e-2),
    "LoRA": LearningRates(1e-2, 2e-3),
}
# The recipe's rates are already the best for "every weight", so it needs no separate run.
VIT_BASELINES = {"faster norms": LearningRates(2e-4, 2e-3, 5e-3), "LoRA": LearningRates(1e-2, 5e-3)}


class RankOneLoRA(nn.Module):
    """LoRA of rank 1 (Hu et al.), as a parametrization of a weight."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.down = nn.Parameter(nn.Linear(weight[0].numel(), 1).weight.detach())
        self.up = nn.Parameter(torch.zeros(len(weight), 1))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.up @ self.down).view(weight.shape)


def build_baseline_config(
    name: str, task: FineTuningTask, backbone_args: dict[str, Any], rates: LearningRates
) -> dict[str, Any]:
    input_shape = 3, *task.image_size
    network = timm_model(input_shape, task.output_count, **backbone_args, freeze=name == "LoRA")
    for layer in list(network.modules()):
        if name == "faster norms" and isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            mark_learnable_activation(layer)  # so that it trains at `curve_lr`
        if isinstance(layer, nn.Conv2d | nn.Linear) and not layer.weight.requires_grad:
            parametrize.register_parametrization(layer, "weight", RankOneLoRA(layer.weight))
    model = {
        "backbone": network,
        "activation": None,
        "head_lr": rates.head,
        "curve_lr": rates.norms,
        "optimizer_args": {"lr": rates.weights, "weight_decay": 0.05},
    }
    return {"model": model}


def load_cifar10_sample(directory: Path) -> dict[str, np.ndarray]:
    train = np.load(directory / "train.npz")
    test = np.load(directory / "test.npz")
    return {
        "x": train["images"][CIFAR10_TRAIN_ROWS],
        "y": train["labels"][CIFAR10_TRAIN_ROWS],
        "x_test": test["images"][CIFAR10_TEST_ROWS],
        "y_test": test["labels"][CIFAR10_TEST_ROWS],
    }


def compare_recipes(task_name: str, network_name: str, directory: Path) -> None:
    task = TASKS[task_name]
    backbone_args: dict[str, Any] = {"name": TIMM_MODEL_NAMES[network_name], "pretrained": True}
    baselines = dict(VIT_BASELINES if network_name == "vit" else RESNET_BASELINES)
    if network_name == "vit":
        backbone_args["options"] = {"img_size": task.image_size}
    if task_name == "cifar10":
        backbone_args["image_size"] = task.image_size[0]
        arrays = load_cifar10_sample(directory)
        data = {"class_path": "Arrays", "path": arrays, "augment": True, "batch_size": 64}
    else:
        data = {"path": directory, "image_size": task.image_size, "batch_size": 32}
        del baselines["faster norms"]  # no better than full fine-tuning on validation images

    trainer = {"max_epochs": task.epoch_count, "precision": "bf16-mixed"}
    frozen_model = {"backbone_args": {**backbone_args, "freeze": True}}
    variants = {
        "pretrained": "",
        "own activations": "--model.activation null",
        "curves only": ["curves_only", {"model": frozen_model, "trainer": trainer}],
    }
    for name, rates in baselines.items():
        variants[name] = build_baseline_config(name, task, backbone_args, rates)
    adactflow.compare(
        ["images", "pretrained"],
        data={**data, "val_fraction": 0},
        model={"backbone_args": backbone_args},
        trainer=trainer,
        variants=variants,
        baseline="own activations",
        folds=1,
        seeds=3,
        jobs=1,
        output=f"runs/{task_name}-{network_name}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("network", choices=TIMM_MODEL_NAMES)
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    compare_recipes(arguments.task, arguments.network, arguments.directory)


if __name__ == "__main__":
    main()
