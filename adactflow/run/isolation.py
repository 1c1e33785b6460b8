"""Restore the process-wide state that Lightning and a run change."""

import contextlib
import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator

import torch

from adactflow.modules import preserve_rng_state
from adactflow.progress import set_lightning_log_level

IGNORED_WARNINGS = (
    ".*smaller than the logging interval",  # metrics are logged by epoch
    ".*in eval mode at the start of training",  # frozen layers stay in eval mode
    ".*The `srun` command is available",  # true of any login node
    ".*Grad strides do not match",  # DDP, on the axes of size 1 in channels-last weights
    ".*LeafSpec",  # Lightning uses what torch has deprecated
    ".*torch.jit.script. is not supported",  # torch itself uses it for forward-mode derivatives
)
LIGHTNING_ENVIRONMENT_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG")


@contextlib.contextmanager
def isolate_process_state() -> Iterator[None]:
    """Silence Lightning. On exit, restore the RNGs, logging, signals and torch's global flags."""
    # Forking a GPU's generator would initialise CUDA.
    gpu_count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with (
        warnings.catch_warnings(),
        set_lightning_log_level(logging.WARNING),
        preserve_rng_state(torch.nn.Module()),
        torch.random.fork_rng(range(gpu_count)),
        torch.enable_grad(),
        contextlib.ExitStack() as on_exit,
    ):
        for pattern in IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for name in LIGHTNING_ENVIRONMENT_VARIABLES:
            on_exit.callback(_set_environment_variable, name, os.environ.get(name))
        # Lightning ignores SIGINT permanently after the first Ctrl-C.
        handler = signal.getsignal(signal.SIGINT)
        if handler is not None and threading.current_thread() is threading.main_thread():
            on_exit.callback(signal.signal, signal.SIGINT, handler)
        on_exit.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        on_exit.callback(torch.set_num_threads, torch.get_num_threads())
        on_exit.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        yield


def _set_environment_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
