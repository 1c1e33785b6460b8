"""Jobs on a real SLURM cluster, which these tests start and stop."""

import os
import shlex
from pathlib import Path

import pytest

from tests.cluster import slurm_cluster
from tests.cluster.runs import ADAM_FLAGS, assert_same_last_weights
from tests.commands import (
    parse_command_output,
    read_run_config,
    skip_figures,
    wait_for_command,
    wait_until,
)
from tests.helpers import ROOT

pytestmark = pytest.mark.xdist_group("slurm")

BATCH_SCRIPT = ROOT / "scripts/slurm"
# Replaces the command in the tests of the batch script. Like `fit`, it copies the checkpoint that
# it resumes from, or else writes one; tests/run/test_survival.py checks that side of the contract.
# It then records its arguments, and waits until the test creates the file `release`. A new run
# takes a second to write another checkpoint on SIGTERM.
STUB_COMMAND = """\
#!/usr/bin/env bash
root="${@: -1}"
checkpoint="$root/$(date +%s%N)/checkpoints/last.ckpt"
mkdir -p "$(dirname "$checkpoint")"
if [ "${@: -4:1}" = --ckpt_path ]; then
    cp "${@: -3:1}" "$checkpoint"
else
    echo 0 > "$checkpoint"
    trap 'sleep 1; echo signalled > "$checkpoint"; exit 130' TERM
fi
echo "${@@Q}" >> "$root/calls"
until [ -e release ]; do sleep 0.1; done
"""


@pytest.fixture(scope="module")
def slurm():
    if reason := slurm_cluster.get_skip_reason():
        pytest.skip(reason)
    with slurm_cluster.start_cluster() as client:
        yield client


@pytest.fixture
def stub_search_path(tmp_path, monkeypatch):
    """A PATH on which `adactflow` is `STUB_COMMAND`."""
    monkeypatch.chdir(tmp_path)
    stub_path = tmp_path / "adactflow"
    stub_path.write_text(STUB_COMMAND)
    stub_path.chmod(0o755)
    return f"{tmp_path}{os.pathsep}{slurm_cluster.SEARCH_PATH}"


def read_stub_calls(root_directory):
    return [shlex.split(line) for line in (root_directory / "calls").read_text().splitlines()]


def test_batch_script_trains_one_model_on_two_nodes(cli, table, slurm):
    command = "sbatch", "--parsable", "--wait", "--nodes=2", BATCH_SCRIPT, *ADAM_FLAGS.split()
    job_id = wait_for_command(slurm.start_command(*command)).out.strip()
    run = parse_command_output(0, Path(f"slurm-{job_id}.out").read_text(), "")
    assert list(Path(f"runs/job-{job_id}").iterdir()) == [run.folder]
    assert read_run_config(run)["trainer"]["num_nodes"] is None

    # The commands that the run suggests must work without the launcher.
    test_command, fit_command = (shlex.split(line)[1:] for line in run.out.splitlines()[-2:])
    with skip_figures():
        assert cli(*test_command).scores.items() <= run.scores.items()
        assert cli(*fit_command).scores
        assert_same_last_weights(run, cli("fit", ADAM_FLAGS))


def test_batch_script_requeues_one_array_task_and_resumes_it(slurm, stub_search_path):
    command = "sbatch", "--parsable", "--array=3-4", BATCH_SCRIPT, "--config", "sine"
    array_id = slurm.run_command(*command, RUNS="my $runs", PATH=stub_search_path)
    # The last task's job id is also the id of the whole array, so that task is the one requeued.
    other_job, requeued_job = f"{array_id}_3", f"{array_id}_4"
    other_root = Path("my $runs", f"job-{other_job}")
    requeued_root = Path("my $runs", f"job-{requeued_job}")
    wait_until(lambda: (other_root / "calls").exists() and (requeued_root / "calls").exists())
    (checkpoint_path,) = requeued_root.rglob("last.ckpt")

    slurm.run_command("scancel", "--batch", "--signal=USR1", requeued_job)  # as at the time limit
    wait_until(lambda: slurm.get_job_field(requeued_job, "JobState") == "PENDING")
    assert checkpoint_path.read_text() == "signalled\n"
    Path("release").touch()
    slurm.run_command("scontrol", "update", f"JobId={requeued_job}", "StartTime=now")
    wait_until(slurm.is_queue_empty)
    for job_id, restart_count in ((other_job, "0"), (requeued_job, "1")):
        assert slurm.get_job_field(job_id, "JobState") == "COMPLETED"
        assert slurm.get_job_field(job_id, "Restarts") == restart_count

    def build_call(seed, root_directory, *resume_flags):
        flags = ["--seed_everything", seed, "--config", "sine", *resume_flags]
        return ["fit", *flags, "--trainer.default_root_dir", str(root_directory)]

    assert read_stub_calls(other_root) == [build_call("3", other_root)]
    assert read_stub_calls(requeued_root) == [
        build_call("4", requeued_root),
        build_call("4", requeued_root, "--ckpt_path", str(checkpoint_path)),
    ]


def test_cancelled_job_has_time_to_write_checkpoint(slurm, stub_search_path):
    """Pre-emption sends the same signals."""
    job_id = slurm.run_command("sbatch", "--parsable", BATCH_SCRIPT, PATH=stub_search_path)
    root_directory = Path(f"runs/job-{job_id}")
    wait_until((root_directory / "calls").exists)
    slurm.run_command("scancel", job_id)
    wait_until(slurm.is_queue_empty)
    assert next(root_directory.rglob("last.ckpt")).read_text() == "signalled\n"


def test_batch_script_does_not_requeue_job_without_new_checkpoint(slurm, stub_search_path):
    job_id = slurm.run_command(
        "sbatch", "--parsable", "--hold", BATCH_SCRIPT, PATH=stub_search_path
    )
    root_directory = Path(f"runs/job-{job_id}")
    (root_directory / "earlier/checkpoints").mkdir(parents=True)
    (root_directory / "earlier/checkpoints/last.ckpt").write_text("earlier epoch")
    slurm.run_command("scontrol", "release", job_id)
    wait_until((root_directory / "calls").exists)
    slurm.run_command("scancel", "--batch", "--signal=USR1", job_id)
    wait_until(lambda: slurm.get_job_field(job_id, "JobState") == "FAILED")
    assert slurm.get_job_field(job_id, "Restarts") == "0"
    assert "No checkpoint was written" in Path(f"slurm-{job_id}.out").read_text()
