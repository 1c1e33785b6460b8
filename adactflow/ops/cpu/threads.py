"""Run a compiled kernel on as many threads as PyTorch uses.

The threads are Numba's, which on Linux are the OpenMP threads of PyTorch. A second pool would
compete with those for cores, because they spin for a while after every operator.
"""

import functools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types

from adactflow.ops.cpu.arguments import (
    ARGUMENTS_DTYPE,
    FINAL_REDUCTION,
    SETTING_NAMES,
    TENSOR_NAMES,
)
from adactflow.ops.cpu.compilation import compile_cached
from adactflow.ops.cpu.memory import CACHE_LINE_BYTES, cast_to_pointer
from adactflow.ops.cpu.simd import INT64, Builder, IRValue, define_intrinsic

RECORD_WORDS = ARGUMENTS_DTYPE.itemsize // 8
SETTING_COUNT = len(SETTING_NAMES)
SERIAL_TIME_FACTOR = 20
MAX_SERIAL_SECONDS = 1.0

# A caller that cannot acquire this lock runs serially. Numba's portable pool serves one caller at a
# time, and OpenMP does not survive a fork, so a forked child holds the lock permanently.
_pool_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool_lock.acquire(blocking=False))


def get_max_thread_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def get_runner(worker_count: int) -> Callable[[int, tuple[int, ...], int], object]:
    """Return a function that runs a kernel's workers and its final reduction, without the GIL.

    It takes the addresses of the kernel, of the `TENSOR_NAMES`, and of a `SETTINGS_DTYPE` record.
    """
    if worker_count == 1:
        return _compile_runner(False)
    return _PoolRunner(worker_count)


class _PoolRunner:
    """Runs one launcher's workers in the pool, except while other processes occupy the cores.

    A call waits for every thread of the pool, which on a busy machine can take a whole time slice.
    So after a call that is slower than a serial one, all kernels run serially for a multiple of the
    time that was lost. The workers are the same either way, and so are the results.
    """

    serial_deadline = 0.0  # by `time.perf_counter`

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self.call_count = 0
        self.serial_seconds = math.inf  # the least CPU time of a serial call

    def __call__(self, kernel: int, addresses: tuple[int, ...], settings: int) -> None:
        self.call_count += 1
        start_time = time.perf_counter()
        # The second call measures `serial_seconds`. The first may be the only one.
        is_serial = self.call_count == 2 or start_time < _PoolRunner.serial_deadline
        if is_serial or not _pool_lock.acquire(blocking=False):
            run_serially = _compile_runner(False)
            start_cpu_time = time.thread_time()
            run_serially(kernel, addresses, settings)
            self.serial_seconds = min(self.serial_seconds, time.thread_time() - start_cpu_time)
            return
        try:
            self._run_in_pool(kernel, addresses, settings)
        finally:
            _pool_lock.release()
        end_time = time.perf_counter()
        lost_seconds = end_time - start_time - self.serial_seconds
        if lost_seconds > 0:
            delay = min(SERIAL_TIME_FACTOR * lost_seconds, MAX_SERIAL_SECONDS)
            _PoolRunner.serial_deadline = end_time + delay

    def _run_in_pool(self, *arguments: Any) -> None:
        run_workers = _compile_runner(True)
        if self.worker_count == numba.config.NUMBA_NUM_THREADS:
            run_workers(*arguments)
        else:
            previous_count = numba.get_num_threads()
            numba.set_num_threads(self.worker_count)
            run_workers(*arguments)
            numba.set_num_threads(previous_count)


@functools.cache
def _compile_runner(is_parallel: bool) -> Any:
    if is_parallel:
        thread_count = torch.get_num_threads()
        numba.get_num_threads()  # starts the pool, which resets the thread count of OpenMP
        torch.set_num_threads(thread_count)

    def run_workers(kernel: int, addresses: tuple[int, ...], settings_address: int) -> int:
        settings = cast_to_pointer(settings_address, np.int64)
        worker_count, worker_bytes = settings[0], settings[1]
        # One allocation holds the argument record, and then the cache-aligned workspace.
        workspace_words = (worker_count * worker_bytes + CACHE_LINE_BYTES) // 8
        record = np.empty(RECORD_WORDS + workspace_words, np.int64)
        record_address = np.int64(record.ctypes.data)
        record_end = record_address + 8 * RECORD_WORDS
        record[0] = (record_end + CACHE_LINE_BYTES) // CACHE_LINE_BYTES * CACHE_LINE_BYTES
        for index, address in enumerate(addresses):
            record[1 + index] = address
        for index in range(SETTING_COUNT):
            record[1 + len(addresses) + index] = settings[index]
        for worker in numba.prange(worker_count):
            _call_kernel(kernel, record_address, worker)
        _call_kernel(kernel, record_address, FINAL_REDUCTION)
        return record[0]  # keeps the array alive, because Numba frees it after its last use

    signature = types.intp, types.UniTuple(types.int64, len(TENSOR_NAMES)), types.intp
    compiler = functools.partial(numba.njit, signature, parallel=is_parallel, nogil=True)
    # Return the overload, because Numba takes longer to select one than to call it.
    return compile_cached(compiler, run_workers, f"runner_{is_parallel}").get_overload(signature)


@define_intrinsic(lambda *_: types.void(types.intp, types.intp, types.int64))
def _call_kernel(builder: Builder, kernel: IRValue, record: IRValue, worker: IRValue) -> None:
    """Call a kernel by address, so that all kernels share one slow-to-compile parallel loop."""
    void_pointer = ir.IntType(8).as_pointer()
    function_type = ir.FunctionType(ir.VoidType(), [void_pointer, INT64])
    function = builder.inttoptr(kernel, function_type.as_pointer())
    builder.call(function, [builder.inttoptr(record, void_pointer), worker])
