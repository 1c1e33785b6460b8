"""The choice between the thread pool and serial calls, on a simulated clock."""

from types import SimpleNamespace

import pytest

from adactflow.ops.cpu import threads


@pytest.mark.parametrize(("parallel_seconds", "max_mean_seconds"), [(6e-5, 6.1e-5), (4e-3, 1.2e-4)])
def test_runner_uses_pool_only_while_it_is_faster(monkeypatch, parallel_seconds, max_mean_seconds):
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = clock.thread_time = lambda: clock.now

    def create_runner(is_parallel):
        def advance_clock(*_arguments):
            clock.now += parallel_seconds if is_parallel else 1e-4

        return advance_clock

    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "_compile_runner", create_runner)
    monkeypatch.setattr(threads._PoolRunner, "serial_deadline", 0.0)
    monkeypatch.setattr(threads.numba.config, "NUMBA_NUM_THREADS", 2)
    monkeypatch.setattr(threads, "_pool_lock", threads.threading.Lock())
    run_workers = threads.get_runner(2)
    for _ in range(2000):
        run_workers(0, (), 0)
    assert clock.now / 2000 < max_mean_seconds
