"""Measure time and memory, and format the results as Markdown tables."""

import contextlib
import ctypes
import itertools
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

TimedCall = Callable[[], object]
# The header, followed by the rows.
ResultTable = Iterable[Sequence[str]]

# Parameter numbers of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
DEFAULT_SAMPLE_COUNT = 11
WARMUP_CALL_COUNT = 2  # the first call compiles, and the second records any CUDA graph
MIN_SAMPLE_SECONDS = 0.02


def disable_malloc_trimming() -> None:
    """Stop glibc from returning freed memory, since page faults add noise to the timings."""
    if platform.libc_ver()[0] == "glibc":
        for parameter in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, 2**31 - 1)


def time_call(call: TimedCall) -> float:
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def time_interleaved(
    calls: Sequence[TimedCall], device: str, sample_count: int = DEFAULT_SAMPLE_COUNT
) -> list[float]:
    """Return the wall-clock seconds of each call, sampling the calls in round-robin order.

    The first call's time is the median of its samples. Each other call's time is that median times
    the median of its ratios to the first call, so a change in system load between rounds cancels.
    """
    for _ in range(WARMUP_CALL_COUNT):
        for call in calls:
            call()
    repeat_counts = [1 + int(MIN_SAMPLE_SECONDS / _time_sample(c, 1, device)) for c in calls]
    rounds = [
        [_time_sample(c, count, device) for c, count in zip(calls, repeat_counts, strict=True)]
        for _ in range(sample_count)
    ]
    baseline_seconds = statistics.median(times[0] for times in rounds)
    return [
        baseline_seconds * statistics.median(times[index] / times[0] for times in rounds)
        for index in range(len(calls))
    ]


def _time_sample(call: TimedCall, repeat_count: int, device: str) -> float:
    if repeat_count > 1:
        call()  # evicts the previous call's data from the processor's caches
    if device == "cuda":
        torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / repeat_count


def time_relative(
    calls: Sequence[TimedCall], device: str, sample_count: int = DEFAULT_SAMPLE_COUNT
) -> tuple[float, list[float]]:
    """Return the first call's seconds, and each other call's time as a ratio to it."""
    baseline_seconds, *other_seconds = time_interleaved(calls, device, sample_count)
    return baseline_seconds, [seconds / baseline_seconds for seconds in other_seconds]


def format_ratios(ratios: Iterable[float]) -> list[str]:
    return [f"{ratio:.2f}" for ratio in ratios]


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}"


@contextlib.contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def measure_peak_bytes(call: TimedCall, device: str) -> int:
    """Return the peak memory of the tensors that `call` allocates."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def print_table(table: ResultTable) -> str:
    """Print each row of `table` as soon as it is measured, and return the whole as Markdown."""
    lines: list[str] = []
    for row in table:
        line = f"| {' | '.join(row)} |"
        if not lines:
            line += "\n|" + "---|" * len(row)
        print(line, flush=True)
        lines.append(line)
    return "\n".join(lines)


def describe_hardware(device: str) -> str:
    if device == "cuda":
        name = torch.cuda.get_device_name()
        compiler = "triton"
    else:
        instruction_set = torch.backends.cpu.get_cpu_capability()
        name = f"{_read_cpu_model()}, {instruction_set}, {os.cpu_count()} cores"
        compiler = "numba"
    return f"{name}; torch {torch.__version__}, {compiler} {version(compiler)}"


def _read_cpu_model() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    models = (line.split(": ")[1] for line in lines if "model name" in line)
    return next(models, platform.processor())
