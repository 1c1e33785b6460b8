"""Starting ranks: by Lightning's subprocess launcher, by torchrun, and in a SLURM environment."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from adactflow.run.cluster import launchers
from tests.cluster.fork_server import (
    ForkedProcess,
    run_command,
    run_command_in_server,
    uses_fork_server,
)
from tests.cluster.runs import ADAM_FLAGS, assert_same_last_weights
from tests.commands import (
    QUICK_RUN_FLAGS,
    find_free_ports,
    get_checkpoint_path,
    read_csv_rows,
    read_run_config,
    start_command,
    wait_for_command,
    wait_until,
)

pytestmark = [uses_fork_server, pytest.mark.usefixtures("cli")]

MIXED_PRECISION_FLAGS = "--trainer.precision bf16-mixed --model.backbone_args.batch_norm true"


def build_srun_environment(task_counts, node_index=0, local_rank=0):
    """Return the variables that srun gives a task, with every node on loopback."""
    return {
        "MASTER_ADDR": "127.0.0.1",
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_NUM_NODES": str(len(task_counts)),
        "SLURM_STEP_NUM_TASKS": str(sum(task_counts)),
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, task_counts)),
        "SLURM_NODEID": str(node_index),
        "SLURM_LOCALID": str(local_rank),
        "SLURM_PROCID": str(sum(task_counts[:node_index]) + local_rank),
    }


def test_subprocess_launcher_creates_one_run_and_one_tracker(table):
    from tests.run.test_tracking import read_offline_run  # a GPU machine may lack wandb

    flags = f"{ADAM_FLAGS} {MIXED_PRECISION_FLAGS} --config wandb --trainer.devices 2"
    run = ForkedProcess(run_command, "fit", flags).wait()
    assert list(Path("runs").iterdir()) == [run.folder]
    assert run.out.count("Task:") == 1
    assert "test_mse" in read_offline_run(run.folder).metric_names


@pytest.mark.gpu
def test_two_gpus_create_one_run_and_predict_in_order(cli, table):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    device_flags = "--trainer.devices 2 --trainer.accelerator cuda"
    flags = f"{ADAM_FLAGS} {MIXED_PRECISION_FLAGS} {device_flags} --trainer.sync_batchnorm true"
    run = wait_for_command(start_command("fit", flags))
    assert list(Path("runs").iterdir()) == [run.folder]
    predict = "predict --data.path houses.csv --ckpt_path", get_checkpoint_path(run), "--output"
    assert wait_for_command(start_command(*predict, "actual.csv", device_flags)).err == ""
    cli(*predict, "expected.csv")
    actual, expected = (
        [float(row["prediction"]) for row in read_csv_rows(name)]
        for name in ("actual.csv", "expected.csv")
    )
    assert actual == pytest.approx(expected, rel=1e-5)


def test_subprocess_launcher_fails_when_rank_is_killed(table):
    flags = f"{ADAM_FLAGS} --trainer.devices 2 --trainer.max_epochs 100000"
    first_rank = ForkedProcess(run_command, "fit", flags)
    wait_until(lambda: list(Path("runs").rglob("last.ckpt")) or not first_rank.is_running())
    child_pids = subprocess.check_output(["pgrep", "-P", str(first_rank.pid)], text=True).split()
    os.kill(int(child_pids[0]), signal.SIGKILL)
    assert first_rank.wait(status=None).status != 0


def test_two_torchrun_nodes_resume_with_fsdp(table):
    command = f"fit {ADAM_FLAGS} --model.schedule constant"
    first_epoch = run_command_in_server(command, "--trainer.max_epochs 1")
    resume_flags = "--trainer.strategy fsdp --ckpt_path", get_checkpoint_path(first_epoch, "last")
    torchrun = shlex.split(
        "-m torch.distributed.run --nnodes=2 --master-addr=127.0.0.1 "
        f"--master-port={find_free_ports(1)[0]}"
    )
    nodes = [
        start_command(command, *resume_flags, launcher=[*torchrun, f"--node-rank={index}"])
        for index in (0, 1)
    ]
    first_node, second_node = map(wait_for_command, nodes)
    assert second_node.folder is None
    assert_same_last_weights(first_node, run_command_in_server(command))


def test_srun_tasks_spread_unequally_over_nodes_train_one_model(table):
    expected = run_command_in_server("fit", ADAM_FLAGS)
    (port,) = find_free_ports(1)
    tasks = [
        ForkedProcess(run_command, "fit", ADAM_FLAGS, MASTER_PORT=port, **environment)
        for environment in (
            build_srun_environment([2, 1], node_index=0, local_rank=0),
            build_srun_environment([2, 1], node_index=0, local_rank=1),
            build_srun_environment([2, 1], node_index=1, local_rank=0),
        )
    ]
    runs = [task.wait() for task in tasks]
    assert_same_last_weights(runs[0], expected)
    assert read_run_config(runs[0])["trainer"]["devices"] is None


def test_devices_that_srun_did_not_start_are_rejected():
    command = "fit --config sine --trainer.devices 2"
    result = ForkedProcess(run_command, command, **build_srun_environment([1])).wait(status=2)
    (message,) = result.err.splitlines()
    assert "trainer.devices is 2, but srun started 1" in message
    assert not Path("runs").exists()


def test_batch_script_without_srun_runs_one_process():
    job = {"JOB_ID": 1, "NTASKS": 4, "NNODES": 2, "PROCID": 0, "JOB_NAME": "script"}
    environment = {f"SLURM_{name}": value for name, value in job.items()}
    process = ForkedProcess(run_command, "fit --config sine", *QUICK_RUN_FLAGS, **environment)
    assert "test_mse" in process.wait().scores


def test_parse_tasks_per_node_expands_repeats():
    assert launchers.parse_tasks_per_node("8(x3),1,12(x2)") == [8, 8, 8, 1, 12, 12]


def test_ranks_of_unsupported_launcher_are_rejected(cli, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert "2 ranks are running" in cli("fit --config sine", status=2).err


def test_multiple_nodes_without_launcher_are_rejected(cli):
    result = cli("fit --config sine --trainer.num_nodes 2", status=2)
    assert "nothing started the other nodes" in result.err
