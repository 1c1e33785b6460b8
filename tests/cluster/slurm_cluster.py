"""A real SLURM cluster of two nodes on loopback, with a private configuration, key and sockets."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.commands import find_free_ports, wait_until
from tests.helpers import ROOT

REQUIRED_PROGRAMS = "munged", "slurmctld", "slurmd", "sbatch", "srun"
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
HOST_NAME = socket.gethostname().partition(".")[0]
NODE_NAMES = HOST_NAME, f"{HOST_NAME}-2"  # the first is the rendezvous, so its name must resolve
CONFIG_TEMPLATE = """\
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmdSpoolDir={directory}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName={nodes[0]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8
NodeName={nodes[1]} NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


def get_skip_reason():
    """Return why the cluster cannot run on this machine, or None."""
    missing = [name for name in REQUIRED_PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]
    if missing:
        return f"needs SLURM's {', '.join(missing)}; see scripts/install-slurm"
    return None if os.geteuid() == 0 else "slurmd must run as root"


class SlurmClient:
    """Runs SLURM's commands against the cluster that is configured in `directory`."""

    def __init__(self, directory):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        self.environment = {
            **inherited,
            "SLURM_CONF": str(directory / "slurm.conf"),
            "PATH": SEARCH_PATH,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
        }

    def start_command(self, *command, **environment):
        return subprocess.Popen(
            list(map(str, command)),
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run_command(self, *command, **environment):
        process = self.start_command(*command, **environment)
        out, err = process.communicate(timeout=60)
        assert process.returncode == 0, err
        return out.strip()

    def get_job_field(self, job_id, name):
        """Return a field of `scontrol show job`."""
        words = self.run_command("scontrol", "show", "job", "--oneliner", job_id).split()
        return dict(word.split("=", 1) for word in words if "=" in word)[name]

    def is_queue_empty(self):
        return not self.run_command("squeue", "--noheader")


@contextlib.contextmanager
def start_cluster():
    """Yield a `SlurmClient`. On exit, cancel the cluster's jobs and stop its daemons."""
    # The path of pytest's temporary directory may be too long for a socket.
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as daemons:
        directory = Path(name)
        client = SlurmClient(directory)

        def start_daemon(*command):
            log = daemons.enter_context((directory / "daemons.log").open("a"))
            process = subprocess.Popen(command, env=client.environment, stdout=log, stderr=log)
            daemons.callback(process.wait)
            daemons.callback(process.terminate)

        config = CONFIG_TEMPLATE.format(
            host=HOST_NAME,
            nodes=NODE_NAMES,
            ports=find_free_ports(3),
            user=getpass.getuser(),
            directory=directory,
        )
        (directory / "slurm.conf").write_text(config)
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        munge_socket = directory / "munge.socket"
        file_flags = [f"--{role}-file={directory}/munge.{role}" for role in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={munge_socket}", *file_flags)
        wait_until(munge_socket.exists)
        start_daemon("slurmctld", "-D")
        for node_name in NODE_NAMES:
            start_daemon("slurmd", "-D", "-N", node_name)
        wait_until(lambda: client.run_command("sinfo", "--noheader", "--format=%t") == "idle")
        try:
            yield client
        finally:
            client.run_command("scancel", "--partition=all")
            wait_until(client.is_queue_empty)
