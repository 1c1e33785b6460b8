"""Run small PyTorch operators without its thread pool."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

MIN_ITEMS_PER_THREAD = 8
MAX_THREADS = 8  # More would wait for the GIL.

_lock = threading.Lock()
# The thread count before each block of `use_one_thread` that is open in any thread.
_outer_counts: list[int] = []
_state = threading.local()


@contextlib.contextmanager
def use_one_thread() -> Iterator[None]:
    """Run the calling thread's operators serially.

    A parallel operator waits for every thread of the pool. On a busy machine that takes a time
    slice of the scheduler, which is hundreds of times as long as a small operator.
    """
    if getattr(_state, "is_serial", False):
        yield
        return
    with _lock:
        # A new thread inherits the count that any thread set last, which can be another block's 1.
        outer_count = max([torch.get_num_threads(), *_outer_counts])
        _outer_counts.append(outer_count)
        torch.set_num_threads(1)
    _state.is_serial = True
    try:
        yield
    finally:
        _state.is_serial = False
        with _lock:
            _outer_counts.remove(outer_count)
            torch.set_num_threads(outer_count)


def map_on_threads[T](function: Callable[[int], T], items: Sequence[int]) -> Iterator[T]:
    """Yield the results in order, using PyTorch's number of threads but never its pool.

    Each call runs serially in one thread, so a thread that has no core delays no other.
    """

    def call_serially(item: int) -> T:
        with use_one_thread():
            return function(item)

    thread_count = min(torch.get_num_threads(), len(items) // MIN_ITEMS_PER_THREAD, MAX_THREADS)
    if thread_count < 2:
        yield from map(call_serially, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(call_serially, items)
