"""Construct a Trainer, choose its device and precision, and launch its ranks."""

import atexit
import contextlib
import copy
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from adactflow import distributed, lightning_internals
from adactflow.data.metadata import Description
from adactflow.errors import UsageError
from adactflow.run.callbacks.checkpointing import AtomicCheckpointIO
from adactflow.run.callbacks.progress import ProgressLineCallback
from adactflow.run.cluster import launchers
from adactflow.run.config.schema import RunConfig, TrainerConfig

# The largest product of rows and parameters that a CPU finishes before a GPU has compiled its
# kernels. Some optimizers' cost grows faster than the parameter count, so rows are bounded too.
MAX_CPU_WORKLOAD = 10**9
MAX_CPU_ROWS = 50_000


def build_trainer(
    config: TrainerConfig,
    checkpoint_io: AtomicCheckpointIO | None = None,
    use_distributed_sampler: bool = False,
) -> Trainer:
    """Construct a Trainer that has no loggers or checkpoint callbacks but those in `config`.

    The built-in data modules shard each batch, since Lightning's sampler repeats some rows.
    """
    _check_device_type(config.accelerator)
    callbacks = to_list(config.callbacks)
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if not has_progress_bar and config.enable_progress_bar is not False:
        callbacks.append(ProgressLineCallback())
    arguments: dict[str, Any] = config.arguments | {
        "callbacks": callbacks,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_autolog_hparams": False,  # config.yaml has them
        "logger": to_list(config.logger) or False,
        "strategy": copy.copy(config.strategy),  # a Trainer modifies its Strategy object
        "use_distributed_sampler": use_distributed_sampler,
        **_get_cluster_arguments(config, checkpoint_io or AtomicCheckpointIO()),
    }
    if config.accelerator == "auto" and not torch.cuda.is_available():
        arguments["accelerator"] = "cpu"  # Lightning would choose Apple's GPU
    if config.strategy == "fsdp":
        from adactflow.run.cluster.sharding import FullyShardedStrategy  # slow to import

        arguments.update(strategy=FullyShardedStrategy(), inference_mode=False)
    try:
        trainer = Trainer(**arguments)
    # The constructor's argument checks raise each of these.
    except (MisconfigurationException, ValueError, RuntimeError, TypeError) as error:
        raise UsageError(f"Invalid trainer settings: {error}") from error
    _check_device_type(trainer.strategy.root_device.type)
    _check_strategy(trainer, config)
    started_rank_count = launchers.count_started_ranks()
    if started_rank_count not in (1, trainer.world_size):
        raise UsageError(
            f"{started_rank_count} ranks are running, but the trainer has {trainer.world_size}; "
            "set trainer.devices and trainer.num_nodes to match, or start them with srun or "
            "torchrun."
        )
    return trainer


def to_list(value: Any) -> list[Any]:
    """Return a new list for a Trainer argument that may be one object, several, or none."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def is_on_one_gpu(trainer: Trainer) -> bool:
    return trainer.strategy.root_device.type == "cuda" and trainer.world_size == 1


def can_move_to_cpu(config: TrainerConfig) -> bool:
    """Return whether no setting in `config` requests or implies a GPU."""
    return (
        config.accelerator == "auto"
        and config.strategy == "auto"
        and config.devices is None
        and config.plugins is None
        and (config.precision is None or str(config.precision).startswith(("32", "64")))
    )


def is_small_workload(description: Description, row_count: int, parameter_count: int) -> bool:
    """Images never count as small, since a convolution uses each parameter many times."""
    return (
        len(description.input_shape) == 1
        and row_count <= MAX_CPU_ROWS
        and row_count * parameter_count <= MAX_CPU_WORKLOAD
    )


def has_native_bfloat16(device: torch.device) -> bool:
    """Older GPUs emulate bfloat16, which is slower than float32."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def has_external_ranks(trainer: Trainer) -> bool:
    """Return whether a launcher, or an earlier Trainer, has started the other ranks already."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return environment is not None and environment.creates_processes_externally


def connect_ranks(config: RunConfig[Any], trainer: Trainer) -> None:
    """Launch the ranks, and check that they were not meant as separate runs."""
    launch_ranks(trainer)
    local_settings = {"the seed": config.seed, "the model section": config.model.to_dict()}
    settings_by_rank = distributed.all_gather(local_settings)
    for name, local_value in local_settings.items():
        if any(settings[name] != local_value for settings in settings_by_rank):
            raise UsageError(
                f"The ranks train one model, but differ in {name}; give them the same settings, or "
                "start separate runs as a job array."
            )


@contextlib.contextmanager
def kill_ranks_on_interrupt(setup_trainer: Trainer) -> Iterator[None]:
    """On Ctrl-C, a Trainer kills only the ranks that it launched itself, and then exits."""
    try:
        yield
    except SystemExit as stop:
        launcher = setup_trainer.strategy.launcher
        if launcher is not None and isinstance(stop.__context__, KeyboardInterrupt):
            launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows has no SIGKILL
        raise


def launch_ranks(trainer: Trainer) -> None:
    """Start any other ranks and connect them. Later Trainers reuse the process group."""
    strategy = trainer.strategy
    try:
        if strategy.launcher is not None:
            strategy.launcher.launch(lambda: None, trainer=trainer)
        environment = getattr(strategy, "cluster_environment", None)
        if environment is not None:
            environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    except ValueError as error:
        raise UsageError(f"The launcher and the trainer disagree: {error}") from error
    strategy.setup_environment()
    if isinstance(strategy, DDPStrategy):
        atexit.unregister(_wait_for_gloo_threads)  # register once, however many runs there are
        atexit.register(_wait_for_gloo_threads)


def _wait_for_gloo_threads() -> None:
    """Gloo's threads free a message's tensors after it is sent, and abort if Python is exiting.

    Destroying the process group joins them only if nothing else, such as FSDP, still holds it.
    """
    time.sleep(0.2)


def _get_cluster_arguments(
    config: TrainerConfig, checkpoint_io: AtomicCheckpointIO
) -> dict[str, Any]:
    """Return the Trainer's `devices`, `num_nodes` and `plugins`, as the launcher requires them."""
    plugins = [checkpoint_io, *to_list(config.plugins)]
    candidates = [*plugins, getattr(config.strategy, "cluster_environment", None)]
    if not any(isinstance(candidate, ClusterEnvironment) for candidate in candidates):
        plugins += to_list(launchers.select_cluster_environment())
    elif launchers.detect_launcher() is None:  # the user's own environment knows the ranks
        devices, num_nodes = config.devices or 1, config.num_nodes or 1
        return {"devices": devices, "num_nodes": num_nodes, "plugins": plugins}
    return {
        **launchers.resolve_devices_and_nodes(config.devices, config.num_nodes),
        "plugins": plugins,
    }


def _check_device_type(device_type: object) -> None:
    if device_type in ("mps", "tpu", "xla"):
        raise UsageError(
            f"Training cannot run on {device_type}, since its statistics and sums need float64; "
            "set trainer.accelerator to cpu or cuda."
        )


def _check_strategy(trainer: Trainer, config: TrainerConfig) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, SingleDeviceStrategy):
        return
    if not lightning_internals.is_subprocess_ddp(strategy):
        if config.strategy == "auto":  # which is ddp_fork in a notebook
            raise UsageError("A notebook can train on one device only; run a script for more.")
        raise UsageError(
            f"trainer.strategy {config.strategy} is not supported; use auto, ddp or fsdp."
        )
    if config.sync_batchnorm and strategy.root_device.type == "cpu":
        raise UsageError(
            "PyTorch's SyncBatchNorm runs only on GPUs; remove trainer.sync_batchnorm."
        )
