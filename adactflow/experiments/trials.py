"""A trial is one variant on one fold with one seed. Run it, and store or reuse its result."""

import abc
import copy
import dataclasses
import hashlib
import inspect
import json
import os
import statistics
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from lightning.pytorch import LightningDataModule, seed_everything

from adactflow import files, progress
from adactflow.data import InMemory
from adactflow.errors import Interrupted, UsageError
from adactflow.experiments import records, user_inputs
from adactflow.experiments.metrics import list_default_metrics
from adactflow.experiments.records import RunRecord, StepTimer, TrialResult
from adactflow.experiments.search import replace_learning_rate
from adactflow.plugins import protocols, registry
from adactflow.run.config.schema import DataConfig, RunConfig, TrainerConfig, UserModelConfig
from adactflow.run.fitting import train
from adactflow.run.isolation import isolate_process_state
from adactflow.run.preparation import create_data_module, get_data_requirements, should_train_on_cpu
from adactflow.run.result import Run
from adactflow.run.trainer import build_trainer, is_on_one_gpu, to_list
from adactflow.run.user_module.fitting import UserComponents
from adactflow.tasks.base import SupervisedModule

# These do not affect a run's result, so they are not part of its fingerprint.
UNHASHED_TRAINER_SETTINGS = ("default_root_dir", "devices", "num_nodes", "enable_progress_bar")

# The data that this process read last, keyed by the settings that affect reading.
_data_cache: dict[str, InMemory] = {}
_user_data_digests: dict[str, str] = {}  # by the settings that construct the data and the module


@dataclasses.dataclass
class Trial(abc.ABC):
    variant: str
    config: RunConfig[Any]  # with the trial's seed and learning rate
    fold_count: int
    output_directory: Path  # of the comparison
    verbose: bool
    fold_index: int = 0
    learning_rate: float | None = None  # set only in a search
    input_digest: str = ""  # of what the settings refer to; set by `prepare`
    source_hashes: dict[str, str] = dataclasses.field(default_factory=dict)  # set by `prepare`
    prefers_cpu: bool = False  # there is a GPU, but the variant is too small to benefit from it

    @property
    def has_code_objects(self) -> bool:
        """Whether the config holds a Python object other than a table or arrays."""
        return bool(self.config.python_objects.keys() - {"data.path"})

    @property
    def _result_path(self) -> Path:
        fingerprint = hash_settings(self.config.to_dict(), self.fold_count, self.input_digest)
        name = f"{fingerprint}-{self.fold_index}-{self.config.seed}"
        return self.output_directory / "runs" / name / "result.json"

    @abc.abstractmethod
    def prepare(self) -> str:
        """Load and hash the variant's inputs, and describe its task."""

    @abc.abstractmethod
    def _create_data_config(self) -> DataConfig:
        """Return the `data` section for one run, with a data module that no other run uses."""

    def _hash_sources(self) -> dict[str, str]:
        """Return the hashes of the user's files that a finished run may depend on."""
        return {}

    def repeat(self, fold_index: int, seed_offset: int, learning_rate: float | None) -> Self:
        config = dataclasses.replace(self.config, seed=self.config.seed + seed_offset)
        if learning_rate is not None:
            config = replace_learning_rate(config, learning_rate)
        return dataclasses.replace(
            self, config=config, fold_index=fold_index, learning_rate=learning_rate
        )

    def read_stored_result(self) -> TrialResult | None:
        if not self._result_path.exists():
            return None
        record = RunRecord(**json.loads(self._result_path.read_bytes()))
        is_present = (self.output_directory / record.directory).exists()
        is_current = is_present and user_inputs.are_sources_unchanged(record.source_hashes)
        return self._create_result(record=record) if is_current else None

    def create_failure(self, error: BaseException) -> TrialResult:
        message = str(error)
        if not isinstance(error, UsageError):
            message = f"{type(error).__name__}: {error}"
            # Lightning's teardown can fail too, which would hide the first error.
            if (first := error.__context__) is not None and not error.__suppress_context__:
                message += f" (after {type(first).__name__}: {first})"
        return self._create_result(error=" ".join(message.split()))

    def run(self, gpu_index: int | None, force_cpu: bool) -> TrialResult:
        prefix = f"{self._create_result().label}: " if self.verbose else None
        timer = StepTimer()
        try:
            with isolate_process_state(), progress.use_progress_prefix(prefix):
                config = self._create_run_config()
                trainer_config = self._create_trainer_config(gpu_index, force_cpu)
                callbacks = [*to_list(trainer_config.callbacks), timer]
                trainer_config = dataclasses.replace(trainer_config, callbacks=callbacks)
                run = train(config, None, draw_figures=False, trainer_config=trainer_config)
        except Interrupted:
            raise KeyboardInterrupt from None
        except Exception as error:  # recorded, so that the other trials continue
            return self.create_failure(error)
        return self._store_result(run, timer)

    def _create_result(self, **fields: Any) -> TrialResult:
        seed = self.config.seed
        return TrialResult(self.variant, self.fold_index, seed, self.learning_rate, **fields)

    def _store_result(self, run: Run, timer: StepTimer) -> TrialResult:
        if run.checkpoint is not None and run.checkpoint.name != "last.ckpt":
            run.checkpoint.with_name("last.ckpt").unlink()
        if isinstance(run.module, SupervisedModule) and "test" in run.module.evaluations:
            records.write_row_scores(run.folder, run.module.evaluations["test"])
        validation_metrics = {k: v for k, v in run.metrics.items() if k in run._val_names}
        test_metrics = {k: v for k, v in run.metrics.items() if k not in validation_metrics}
        training_metrics = {
            name: statistics.fmean(values[max(values)])
            for name, values in records.read_logged_values(run.folder, validation_metrics).items()
            if name not in run.metrics
        }
        costs = {
            "parameters": sum(p.numel() for p in run.module.parameters() if p.requires_grad),
            "seconds": run.seconds,
            **timer.compute_costs(),
        }
        if "multiplies" in training_metrics:
            costs["multiplies"] = round(training_metrics["multiplies"])
        record = RunRecord(
            directory=run.folder.relative_to(self.output_directory).as_posix(),
            metrics={"train": training_metrics, "val": validation_metrics, "test": test_metrics},
            constant_metrics=run.constant_metrics,
            default_metrics=list_default_metrics(run, self.config.model.monitor),
            costs=costs,
            source_hashes=self._hash_sources(),
        )
        files.write_file(self._result_path, json.dumps(dataclasses.asdict(record)))
        return self._create_result(record=record)

    def _set_input_digest(self, hash_data: Callable[[], str], plugins: Sequence[object]) -> None:
        """Hash the loaded data, the initial weights and the source of the `plugins`."""
        if self.has_code_objects:  # a notebook can redefine them undetectably, so never reuse
            self.input_digest = os.urandom(6).hex()
            return
        source_paths = [getattr(inspect.getmodule(plugin), "__file__", None) for plugin in plugins]
        paths = filter(None, (self.config.init_from, *source_paths))
        file_hashes = [user_inputs.hash_file(path) for path in paths]
        self.input_digest = repr([hash_data(), file_hashes, version("adactflow")])

    def _create_run_config(self) -> RunConfig[Any]:
        """Return the config that the trial's run writes to its config.yaml and checkpoints."""
        config = self.config
        seed_everything(config.seed, verbose=False)  # for a custom data module's random splits
        data = self._create_data_config()
        group = config.wandb.group or self.output_directory.name
        wandb = dataclasses.replace(config.wandb, name=self._create_result().label, group=group)
        # `devices` counts the comparison's jobs, and does not apply to one run.
        trainer = dataclasses.replace(config.trainer, devices=None)
        return dataclasses.replace(config, data=data, wandb=wandb, trainer=trainer)

    def _create_trainer_config(
        self, gpu_index: int | None, force_cpu: bool = False
    ) -> TrainerConfig:
        return dataclasses.replace(
            copy.deepcopy(self.config.trainer),  # callbacks and loggers have state
            accelerator="cpu" if force_cpu else self.config.trainer.accelerator,
            devices=1 if gpu_index is None else [gpu_index],
            default_root_dir=str(self._result_path.parent),
        )


@dataclasses.dataclass
class BuiltInTaskTrial(Trial):
    def __post_init__(self) -> None:
        # Equal settings may refer to different objects. Their ids are taken here, because they
        # change each time a trial is pickled for a worker process.
        objects = self.config.python_objects
        self._data_object_ids = [id(objects[key]) for key in objects if key.startswith("data")]

    def prepare(self) -> str:
        config = self._create_run_config()
        trainer = build_trainer(self._create_trainer_config(gpu_index=None))
        data = create_data_module(config, trainer)
        data.prepare_data()
        config.wandb.check_api_key()
        plugin_types = [
            name for name in protocols.RESERVED_ARGUMENTS if getattr(config.model, name)
        ]
        plugins = [] if self.has_code_objects else list(map(config.model.load_plugin, plugin_types))
        self._set_input_digest(data.compute_digest, plugins)
        self.prefers_cpu = (
            is_on_one_gpu(trainer)
            and isinstance(data, InMemory)
            and should_train_on_cpu(self.config, data.description)
        )
        return str(data.description)

    def _create_data_config(self) -> DataConfig:
        data = dataclasses.replace(self.config.data, module=self._get_fold_data())
        if self.fold_count == 1:
            return data
        fold = [self.fold_index, self.fold_count]  # so that scoring later uses the same test rows
        return dataclasses.replace(data, init_args={**data.init_args, "fold": fold})

    def _get_fold_data(self) -> LightningDataModule | None:
        """Return the data of this fold. A process reads the files once for all of its trials."""
        config = self.config
        data = config.data.module
        if not isinstance(data, InMemory):
            return _copy_data_module(data)
        reading_settings = [config.data.to_dict(), config.init_from, config.model.image_format]
        key = repr([reading_settings, self._data_object_ids])
        if key not in _data_cache:
            clear_data_cache()
            loaded = data.copy_for_run(get_data_requirements(config))
            loaded.prepare_data()
            loaded.preload()
            _data_cache[key] = loaded
        fold = (self.fold_index, self.fold_count) if self.fold_count > 1 else None
        return _data_cache[key].copy_for_run(get_data_requirements(config), fold)


class UserModuleTrial(Trial):
    @property
    def has_code_objects(self) -> bool:
        """A class of a script or a notebook counts, since a worker process cannot import it."""
        return super().has_code_objects or "__main__" in self._class_packages

    @property
    def _class_packages(self) -> set[str]:
        paths = self.config.data.class_path, self.config.model.class_path
        return {path.partition(".")[0] for path in paths if path}

    def prepare(self) -> str:
        data, model = self.config.data, self.config.model
        if (
            data.class_path and not data.object_args
        ):  # each run constructs it, so it need not pickle
            self.config = dataclasses.replace(
                self.config, data=dataclasses.replace(data, module=None)
            )
        self.config.wandb.check_api_key()
        plugins = [registry.load_plugin("activation", model.activation)] if model.activation else []
        self._set_input_digest(self._hash_data, plugins)
        self.source_hashes = self._hash_sources()
        return model.name

    def _hash_data(self) -> str:
        key = repr([self.config.data.to_dict(), self.config.model.module_spec])
        if key not in _user_data_digests or self.config.data.object_args:
            components = UserComponents.construct(self._create_run_config())
            trainer = build_trainer(self._create_trainer_config(gpu_index=None))
            _user_data_digests[key] = user_inputs.hash_user_data(components, trainer)
        return _user_data_digests[key]

    def _create_data_config(self) -> DataConfig:
        data = self.config.data
        return dataclasses.replace(data, module=_copy_data_module(data.module))

    def _hash_sources(self) -> dict[str, str]:
        # The hashes from `prepare` predate any edit made while the comparison runs.
        return user_inputs.hash_imported_sources(self._class_packages) | self.source_hashes


def create_trial(
    variant: str, config: RunConfig[Any], fold_count: int, output_directory: Path, verbose: bool
) -> Trial:
    trial_class = UserModuleTrial if isinstance(config.model, UserModelConfig) else BuiltInTaskTrial
    return trial_class(variant, config, fold_count, output_directory, verbose)


def _copy_data_module(data: LightningDataModule | None) -> LightningDataModule | None:
    """Copy `data` without the Trainer of an earlier run."""
    return None if data is None else copy.deepcopy(data, {id(data.trainer): None})


def clear_data_cache() -> None:
    _data_cache.clear()
    _user_data_digests.clear()


def hash_settings(settings: dict[str, Any], *extra_values: Any) -> str:
    """Hash `extra_values` and those of a run's plain `settings` that affect its result."""
    trainer = {k: v for k, v in settings["trainer"].items() if k not in UNHASHED_TRAINER_SETTINGS}
    values = [
        settings["model"],
        settings.get("data"),
        settings["init_from"],
        trainer,
        *extra_values,
    ]
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
