"""Detect the launcher that started this process, and the ranks that it started."""

import os
import re
from typing import Any, NamedTuple

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment

from adactflow import distributed
from adactflow.errors import UsageError

# Below Linux's ephemeral ports, which outgoing connections may occupy.
RENDEZVOUS_PORTS = range(15000, 32000)


class Launcher(NamedTuple):
    name: str
    node_count: int
    local_rank_count: int  # on this node
    environment: ClusterEnvironment


class SlurmStepEnvironment(SLURMEnvironment):
    """The tasks of one `srun`. The base class describes the whole job."""

    def __init__(self) -> None:
        # The base constructor is skipped, because it requires --ntasks-per-node. Its requeueing
        # saves wherever the signal arrives, whereas that of scripts/slurm resumes exactly.
        self.auto_requeue = False

    @property
    def main_address(self) -> str:
        if os.environ["SLURM_STEP_NUM_NODES"] == "1":
            return "127.0.0.1"
        first_node = self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        return os.environ.get("MASTER_ADDR", first_node)

    @property
    def main_port(self) -> int:
        """A port that differs between the jobs on a node, and between the steps of a job."""
        index = int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ["SLURM_STEP_ID"])
        return int(os.environ.get("MASTER_PORT", RENDEZVOUS_PORTS[index % len(RENDEZVOUS_PORTS)]))

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Do nothing: `resolve_devices_and_nodes` has checked the settings."""


class TorchrunEnvironment(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Allow nodes with unequal rank counts; `resolve_devices_and_nodes` checks the settings."""


def detect_launcher() -> Launcher | None:
    if TorchElasticEnvironment.detect():  # checked first, because srun may have started torchrun
        node_count = int(os.environ["GROUP_WORLD_SIZE"])
        local_rank_count = int(os.environ["LOCAL_WORLD_SIZE"])
        return Launcher("torchrun", node_count, local_rank_count, TorchrunEnvironment())
    if "SLURM_STEP_NUM_TASKS" in os.environ and not _is_interactive_command():
        task_counts = parse_tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])
        local_rank_count = task_counts[int(os.environ["SLURM_NODEID"])]
        return Launcher("srun", len(task_counts), local_rank_count, SlurmStepEnvironment())
    return None


def parse_tasks_per_node(text: str) -> list[int]:
    """Parse SLURM's run-length format, in which "2(x3),1" means [2, 2, 2, 1]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(task_count) for task_count, repeats in groups for _ in range(int(repeats or 1))]


def resolve_devices_and_nodes(devices: Any, num_nodes: int | None) -> dict[str, Any]:
    """Return the Trainer's `devices` and `num_nodes`. Where one is None, the launcher sets it."""
    launcher = detect_launcher()
    if launcher is None:
        has_manual_rendezvous = {"NODE_RANK", "MASTER_ADDR"} <= os.environ.keys()
        if (num_nodes or 1) > 1 and not (has_manual_rendezvous or _is_mpi_or_lsf_job()):
            raise UsageError(
                f"trainer.num_nodes is {num_nodes}, but nothing started the other nodes; use srun "
                "or torchrun, or set it to 1."
            )
        if devices is None:  # an earlier run of this script may have left ranks running
            devices = distributed.get_world_size()
        return {"devices": devices, "num_nodes": 1 if num_nodes is None else num_nodes}

    if devices is None or str(devices) in ("auto", "-1"):
        devices = launcher.local_rank_count
    if _count_devices(devices) != launcher.local_rank_count:
        raise UsageError(
            f"trainer.devices is {devices}, but {launcher.name} started {launcher.local_rank_count}"
            " rank(s) on this node; start one for each device, or set it to null."
        )
    if num_nodes not in (None, launcher.node_count):
        raise UsageError(
            f"trainer.num_nodes is {num_nodes}, but {launcher.name} started ranks on "
            f"{launcher.node_count} node(s); match them, or set it to null."
        )
    return {"devices": devices, "num_nodes": launcher.node_count}


def select_cluster_environment() -> ClusterEnvironment | None:
    """Return the Trainer's cluster environment, or None to let Lightning select it."""
    if launcher := detect_launcher():
        return launcher.environment
    # Lightning would mistake a batch script for srun, and wait for tasks that were never started.
    is_batch_script = "SLURM_JOB_ID" in os.environ and not _is_mpi_or_lsf_job()
    return LightningEnvironment() if is_batch_script else None


def count_started_ranks() -> int:
    """Return how many processes were started to run this command together."""
    if launcher := detect_launcher():
        return launcher.environment.world_size()
    sizes = [int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")]
    return max(distributed.get_world_size(), *sizes)


def remove_launcher_settings(trainer_settings: dict[str, Any]) -> dict[str, Any]:
    """Return a `trainer` section that also runs without this process's launcher."""
    portable_settings = {**trainer_settings, "num_nodes": None}
    if detect_launcher() is not None:
        portable_settings["devices"] = None
    return portable_settings


def _is_interactive_command() -> bool:
    """Return whether this is a command in the shell of `srun --pty`, which no other task runs."""
    if os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _is_mpi_or_lsf_job() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ or "JSM_NAMESPACE_SIZE" in os.environ


def _count_devices(devices: Any) -> int | None:
    """Count a `devices` argument: a number or a list of indices, either of which may be text."""
    if isinstance(devices, str) and "," in devices:
        return len(devices.strip(",").split(","))
    if isinstance(devices, list | tuple):
        return len(devices)
    return int(devices) if str(devices).isdecimal() else None
