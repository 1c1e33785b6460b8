"""Keep loader workers alive while a run finishes its step and saves a checkpoint.

A terminal, SLURM and torchrun send their signal to every process of a run.
"""

import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable

from torch.utils.data import DataLoader
from torch.utils.data._utils.worker import ManagerWatchdog

WorkerInit = Callable[[int], None]


def protect_workers[Loader](loader: Loader, default_init: WorkerInit | None = None) -> Loader:
    """Make the workers of a DataLoader ignore Ctrl-C, and SIGTERM from any process but its own.

    They then call the loader's `worker_init_fn`, or `default_init` if it has none.
    """
    if isinstance(loader, DataLoader) and loader.num_workers and sys.platform == "linux":
        initialize = loader.worker_init_fn or default_init
        if getattr(initialize, "func", None) is not _initialize_worker:
            loader.worker_init_fn = functools.partial(_initialize_worker, initialize)
    return loader


def _initialize_worker(initialize: WorkerInit | None, worker_id: int) -> None:
    owner = multiprocessing.parent_process()
    assert owner is not None

    def exit_on_sigterm_from_owner() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != owner.pid:
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_on_sigterm_from_owner, daemon=True).start()
    # PyTorch watches the parent process. That may be a fork server, which the signal kills.
    if os.getppid() != owner.pid:
        ManagerWatchdog.is_alive = lambda self: owner.is_alive()  # type: ignore[method-assign]
    if initialize is not None:
        initialize(worker_id)
