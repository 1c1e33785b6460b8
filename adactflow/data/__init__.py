"""LightningDataModules. A config selects one by its class name, as in `class_path: Digits`."""

from adactflow.data.arrays import Arrays
from adactflow.data.built_in import CIFAR10, Digits, Rosenbrock, Sine
from adactflow.data.images.module import Images
from adactflow.data.in_memory import InMemory
from adactflow.data.metadata import Description
from adactflow.data.tabular.module import Table
from adactflow.data.text.module import Text

__all__ = [
    "CIFAR10",
    "Arrays",
    "Description",
    "Digits",
    "Images",
    "InMemory",
    "Rosenbrock",
    "Sine",
    "Table",
    "Text",
]
