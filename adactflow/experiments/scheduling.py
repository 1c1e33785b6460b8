"""Distribute trials over CPU cores or GPUs."""

import functools
import multiprocessing
import queue
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures

import loky
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CUDAAccelerator

from adactflow import distributed
from adactflow.errors import UsageError, check_count
from adactflow.experiments.records import TrialResult
from adactflow.experiments.trials import Trial
from adactflow.run.config.schema import TrainerConfig


def select_gpus(trainer: TrainerConfig) -> list[int]:
    """Return the GPU indices in `trainer.devices`, by default all, or none for a run on the CPU."""
    if trainer.accelerator not in ("auto", "gpu", "cuda") or not CUDAAccelerator.is_available():
        return []
    devices = -1 if trainer.devices is None or trainer.devices == "auto" else trainer.devices
    try:
        return CUDAAccelerator.parse_devices(devices) or []
    except (MisconfigurationException, ValueError) as error:
        raise UsageError(f"trainer.devices cannot be {trainer.devices!r}: {error}") from error


def count_cpu_jobs(trainer: TrainerConfig) -> int:
    """On the CPU, `trainer.devices` is a number of processes, as in `fit`."""
    if trainer.devices in (None, "auto"):
        return torch.get_num_threads()
    check_count("On the CPU, trainer.devices", trainer.devices)
    assert isinstance(trainer.devices, int)
    return trainer.devices


def run_trials(
    trials: Sequence[Trial], job_count: int | None
) -> Generator[TrialResult, None, None]:
    """Yield the results in order of completion. By default there is one job for each device."""
    if not trials:
        return
    trainer = trials[0].config.trainer
    force_cpu = all(trial.prefers_cpu for trial in trials)
    gpu_indices = [] if force_cpu else select_gpus(trainer)
    # Worker processes cannot see a notebook's source, or report to the caller's callback.
    if job_count is None and any(trial.has_code_objects for trial in trials):
        job_count = 1
    job_count = min(job_count or len(gpu_indices) or count_cpu_jobs(trainer), len(trials))
    gpu_by_job = [
        gpu_indices[job % len(gpu_indices)] if gpu_indices else None for job in range(job_count)
    ]
    if job_count == 1:
        yield from (trial.run(gpu_by_job[0], force_cpu) for trial in trials)
    else:
        yield from _run_in_processes(trials, gpu_by_job, force_cpu)


def _set_start_method(method: str) -> None:
    """Replace loky's own start method, with which a DataLoader cannot start its workers."""
    multiprocessing.set_start_method(method, force=True)


def _run_in_processes(
    trials: Sequence[Trial], gpu_by_job: list[int | None], force_cpu: bool
) -> Iterator[TrialResult]:
    job_count = len(gpu_by_job)
    environment = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // job_count, 1)),
        "LOKY_MAX_CPU_COUNT": str(
            distributed.count_cores_per_rank(job_count)
        ),  # for decoding images
    }
    create_executor = functools.partial(
        loky.ProcessPoolExecutor,
        max_workers=1,
        env=environment,
        initializer=_set_start_method,
        initargs=(multiprocessing.get_start_method(),),
    )
    # Each job has a separate executor, so that a process that dies fails only its current trial.
    executors = [create_executor() for _ in range(job_count)]
    idle_jobs: queue.SimpleQueue[int] = queue.SimpleQueue()
    for job in range(job_count):
        idle_jobs.put(job)

    def run_on_idle_job(trial: Trial) -> TrialResult:
        job = idle_jobs.get()
        try:
            return executors[job].submit(trial.run, gpu_by_job[job], force_cpu).result()
        except loky.BrokenProcessPool:
            executors[job] = create_executor()
            return trial.create_failure(RuntimeError("the process died, possibly out of memory"))
        finally:
            idle_jobs.put(job)

    threads = futures.ThreadPoolExecutor(job_count)
    try:
        pending = [threads.submit(run_on_idle_job, trial) for trial in trials]
        yield from (future.result() for future in futures.as_completed(pending))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for executor in executors:
            executor.shutdown(kill_workers=True)
