"""Start ranks and commands as forks of one server process, which has imported the package.

A new interpreter spends about ten CPU seconds on imports, and a fork almost none. The server is a
separate process, because pytest's own has threads and state that a fork must not inherit.
"""

import contextlib
import functools
import gc
import io
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from adactflow.cli.main import main
from tests.commands import find_free_ports, parse_command_output, skip_figures, split_arguments

TIMEOUT_SECONDS = 300

# The tests with this mark run in one xdist worker, and so share one server.
uses_fork_server = pytest.mark.xdist_group("fork server")

_children_by_pid = {}  # used in the server
_server_contexts = contextlib.ExitStack()  # never closed


class ForkedProcess:
    """Runs `function(*arguments)` in the current directory, with extra `environment` variables."""

    def __init__(self, function, *arguments, **environment):
        self._output_directory = tempfile.TemporaryDirectory()
        environment = {name: str(value) for name, value in environment.items()}
        self.pid = call_in_server(
            _start_child, function, arguments, environment, Path(self._output_directory.name)
        )

    def is_running(self):
        return call_in_server(_is_child_running, self.pid)

    def wait(self, status=0):
        """Return the parsed output and the function's `value`. `status=None` allows any status."""
        exit_status = call_in_server(_wait_for_child, self.pid)
        with self._output_directory as name:
            out, err = (Path(name, stream).read_text() for stream in ("out", "err"))
            assert status in (None, exit_status), out[-2000:] + err[-4000:]
            result = parse_command_output(exit_status, out, err)
            if Path(name, "value").exists():
                result.value = pickle.loads(Path(name, "value").read_bytes())
        return result


def call_in_server(function, *arguments):
    """Call `function` in the server itself, whose later forks inherit its imports and kernels."""
    payload = pickle.dumps((function, arguments))  # multiprocessing's pickler would share tensors
    return pickle.loads(_get_server().submit(_call_in_directory, Path.cwd(), payload).result())


def run_command(*arguments):
    """Run `python -m adactflow`. It ends by raising SystemExit, so call it in a fork."""
    sys.argv = ["adactflow", *split_arguments(arguments)]
    runpy.run_module("adactflow", run_name="__main__", alter_sys=True)


def run_command_in_server(*arguments):
    """Return the parsed output of a command that must succeed."""
    return call_in_server(_run_main, split_arguments(arguments))


def start_ranks(rank_count, function, *arguments):
    """Fork the ranks of one node, with the environment that torchrun would give them."""
    shared_environment = {
        "TORCHELASTIC_RUN_ID": "test",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_ports(1)[0],
        "WORLD_SIZE": rank_count,
        "LOCAL_WORLD_SIZE": rank_count,
        "GROUP_WORLD_SIZE": 1,
        "GROUP_RANK": 0,
    }
    return [
        ForkedProcess(function, *arguments, **shared_environment, RANK=rank, LOCAL_RANK=rank)
        for rank in range(rank_count)
    ]


def call_on_ranks(rank_count, function, *arguments):
    """Return each rank's result of `function(*arguments)`."""
    return [rank.wait().value for rank in start_ranks(rank_count, function, *arguments)]


def run_command_on_ranks(rank_count, *arguments):
    """Return each rank's parsed output of the command."""
    return [rank.wait() for rank in start_ranks(rank_count, run_command, *arguments)]


@functools.cache
def _get_server():
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_initialize_server)


def _initialize_server():
    # A fork cannot inherit the threads of CUDA or of OpenMP.
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    _server_contexts.enter_context(skip_figures())


def _call_in_directory(directory, payload):
    function, arguments = pickle.loads(payload)
    with contextlib.chdir(directory):
        return pickle.dumps(function(*arguments))


def _run_main(argv):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(argv) == 0
    return parse_command_output(0, out.getvalue(), "")


def _start_child(*arguments):
    gc.freeze()  # a collection in the child would copy every page that holds an object
    child = multiprocessing.get_context("fork").Process(target=_run_child, args=arguments)
    child.start()
    _children_by_pid[child.pid] = child
    return child.pid


def _run_child(function, arguments, environment, output_directory):
    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # the default of a new interpreter
    for stream, name in ((sys.stdout, "out"), (sys.stderr, "err")):
        with (output_directory / name).open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    value = function(*arguments)
    (output_directory / "value").write_bytes(pickle.dumps(value))


def _is_child_running(pid):
    return _children_by_pid[pid].is_alive()


def _wait_for_child(pid):
    child = _children_by_pid.pop(pid)
    child.join(TIMEOUT_SECONDS)
    if child.is_alive():
        os.killpg(pid, signal.SIGKILL)
        raise TimeoutError(f"Process {pid} is still running after {TIMEOUT_SECONDS} s.")
    return child.exitcode
