"""The typed settings of a run. Objects stay objects until `to_dict` prepares them for a file."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Self

from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy
from typing_extensions import TypeVar  # with a default, which `typing` lacks in Python 3.12

from adactflow import data as built_in_data
from adactflow.checkpoints import Checkpoint, ModelConfig, StoredData
from adactflow.checkpoints.model_config import format_placeholder
from adactflow.checkpoints.monitoring import MonitoredMetric
from adactflow.errors import UsageError, check_count
from adactflow.optim.config import check_rates
from adactflow.plugins import registry
from adactflow.run.callbacks.tracking import WandbConfig
from adactflow.run.config.sources import is_plain

# The Trainer's arguments that affect the result, and that a checkpoint therefore stores.
STORED_TRAINER_ARGUMENTS = (
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "max_epochs",
    "max_steps",
)
# The keys of a `model` section that construct a user's LightningModule.
MODULE_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")


@dataclass(frozen=True)
class UserModelConfig:
    """Your own LightningModule, and how to convert it.

    Args:
        class_path: The import path of its class.
        init_args: The arguments of its constructor.
        dict_kwargs: Further arguments, which are not in the constructor's signature.
        backbone: From Python, the module itself, in place of class_path.
        activation: The activation that replaces those of the module; null keeps them.
        activation_args: The activation's arguments.
        where: Which activations to replace: all, last_stage, output, or patterns such as decoder.
        lr: The peak learning rate of its first parameter group. The others keep their ratios.
        curve_lr: The peak learning rate of the activations' parameters; by default their group's.
        penalties: The weight of each activation penalty, such as smoothness, by name.
        monitor: The logged metric that selects the best checkpoint; by default val_loss.
        mode: min or max, if the name of the monitored metric does not imply it.
    """

    class_path: str | None = None
    init_args: dict = field(default_factory=dict)  # type: ignore[type-arg]
    dict_kwargs: dict = field(default_factory=dict)  # type: ignore[type-arg]
    backbone: LightningModule | None = None
    activation: str | None = "adact"
    activation_args: dict[str, Any] = field(default_factory=dict)
    where: str | list[str] = "all"
    lr: float | None = None
    curve_lr: float | None = None
    penalties: dict[str, float] = field(default_factory=dict)
    monitor: str | None = None
    mode: str | None = None

    @property
    def name(self) -> str:
        """The name of the module's class."""
        return (self.class_path or type(self.backbone).__name__).rpartition(".")[2]

    @property
    def module_spec(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in MODULE_SPEC_KEYS if getattr(self, key)}

    @property
    def monitored_metric(self) -> MonitoredMetric:
        return MonitoredMetric(self.monitor or "val_loss", self.mode)

    def to_dict(self) -> dict[str, Any]:
        values = {k: v for k, v in vars(self).items() if k not in (*MODULE_SPEC_KEYS, "backbone")}
        return (self.module_spec or {"backbone": format_placeholder(self.backbone)}) | values

    def validate(self) -> None:
        check_rates(curve_lr=self.curve_lr)
        if self.lr is not None and not self.lr > 0:
            raise UsageError(f"model.lr must be positive, got {self.lr}.")
        _ = self.monitored_metric
        if self.activation is not None:
            registry.load_and_check_plugin("activation", self.activation, self.activation_args)


Model = TypeVar("Model", ModelConfig, UserModelConfig, default=ModelConfig)


@dataclass(frozen=True)
class DataConfig:
    """The `data` section: the data module, and the arguments that it was constructed with."""

    module: LightningDataModule | None  # None if a user's LightningModule has its own loaders
    class_path: str | None = None  # None if the caller passed the module itself
    init_args: dict[str, Any] = field(default_factory=dict)
    object_args: dict[str, Any] = field(default_factory=dict)  # override those in `init_args`
    dict_kwargs: dict[str, Any] = field(default_factory=dict)  # not in the class's signature

    def to_dict(self) -> dict[str, Any] | None:
        if self.class_path is None:
            return None
        placeholders = {name: format_placeholder(v) for name, v in self.object_args.items()}
        section = {"class_path": self.class_path, "init_args": self.init_args | placeholders}
        return {**section, "dict_kwargs": self.dict_kwargs} if self.dict_kwargs else section

    def to_stored(self) -> StoredData | None:
        """Return the section for a checkpoint, which may name only a built-in class."""
        section = self.to_dict()
        package, _, class_name = (self.class_path or "").rpartition(".")
        if section is None or package != built_in_data.__name__:
            return None
        return StoredData(class_name, section["init_args"])


@dataclass(frozen=True)
class TrainerConfig:
    """The `trainer` section. The Trainer's arguments that adactflow reads are fields."""

    accelerator: str | Accelerator = "auto"
    strategy: str | Strategy = "auto"
    devices: int | list[int] | str | None = None  # None follows the launcher
    num_nodes: int | None = None
    precision: int | str | None = None
    logger: Logger | list[Logger] | bool | None = None
    callbacks: Callback | list[Callback] | None = None
    plugins: Any = None
    default_root_dir: str | Path | None = None
    enable_checkpointing: bool | None = None
    enable_progress_bar: bool | None = None
    sync_batchnorm: bool = False
    other_arguments: dict[str, Any] = field(default_factory=dict)
    # For each argument that the parser instantiated, its `class_path` and `init_args`.
    class_specs: dict[str, Any] = field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, Any]:
        """All the keyword arguments for the Trainer."""
        arguments = dict(vars(self))
        del arguments["other_arguments"], arguments["class_specs"]
        return arguments | self.other_arguments

    @property
    def python_objects(self) -> dict[str, Any]:
        """The arguments that the caller passed as objects, by name."""
        return {
            name: value
            for name, value in self.arguments.items()
            if not is_plain(value) and name not in self.class_specs
        }

    def replace_arguments(self, arguments: Mapping[str, Any]) -> Self:
        """Return a copy in which any of the Trainer's `arguments` are overridden."""
        field_values = {name: value for name, value in arguments.items() if name in vars(self)}
        other_values = {name: value for name, value in arguments.items() if name not in vars(self)}
        other_arguments = self.other_arguments | other_values
        return dataclasses.replace(self, **field_values, other_arguments=other_arguments)

    def to_dict(self) -> dict[str, Any]:
        """Return the section without `python_objects`, so that the saved config still runs."""
        objects = self.python_objects
        section = {name: value for name, value in self.arguments.items() if name not in objects}
        return section | self.class_specs

    def to_stored(self) -> dict[str, Any]:
        return {name: self.arguments.get(name) for name in STORED_TRAINER_ARGUMENTS}


@dataclass(frozen=True)
class CheckpointingConfig:
    """When to write last.ckpt within an epoch. Each epoch's end, SIGTERM and Ctrl-C also write it.

    Args:
        every_n_steps: The interval in optimizer steps.
        every_n_minutes: The longest time after the previous write; null sets no limit.
    """

    every_n_steps: int | None = None
    every_n_minutes: float | None = 5.0

    def __post_init__(self) -> None:
        if self.every_n_steps is not None:
            check_count("checkpointing.every_n_steps", self.every_n_steps)
        if self.every_n_minutes is not None and not self.every_n_minutes > 0:
            raise UsageError(
                f"checkpointing.every_n_minutes must be positive, got {self.every_n_minutes}."
            )


@dataclass(frozen=True)
class RunConfig(Generic[Model]):
    """All the settings of a run."""

    seed: int
    model: Model
    data: DataConfig
    trainer: TrainerConfig
    wandb: WandbConfig
    init_from: str | None = None
    checkpoint: Checkpoint | None = None  # of a built-in task: to score, resume or start from
    resume_path: Path | None = None  # the checkpoint's path, if its run is to be resumed
    notes: tuple[str, ...] = ()  # messages for the user
    scored_path: Path | None = None  # the checkpoint's path, if it is to be scored
    checkpointing: CheckpointingConfig = CheckpointingConfig()

    @property
    def python_objects(self) -> dict[str, Any]:
        """The settings that the caller passed as objects, by dotted key."""
        objects = {f"trainer.{name}": value for name, value in self.trainer.python_objects.items()}
        objects |= {f"data.{name}": value for name, value in self.data.object_args.items()}
        if self.data.class_path is None and self.data.module is not None:
            objects["data"] = self.data.module
        if not isinstance(self.model.backbone, str | None):
            objects["model.backbone"] = self.model.backbone
        return objects

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as the plain values that config.yaml holds."""
        model = self.model.to_dict()
        if self.model.backbone == "auto":  # so that it follows an override of model.optimizer
            model["backbone"] = "auto"
        return {
            "seed_everything": self.seed,
            "ckpt_path": None,
            "init_from": self.init_from,
            "model": model,
            "data": self.data.to_dict(),
            "trainer": self.trainer.to_dict(),
            "checkpointing": dataclasses.asdict(self.checkpointing),
            "wandb": dataclasses.asdict(self.wandb),
        }
