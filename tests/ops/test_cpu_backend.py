"""Test the threading, the compilation cache and the piece lookup of the CPU backend."""

import functools
import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

import adactflow
from adactflow.ops import piecewise
from adactflow.ops.cpu import threads
from adactflow.ops.cpu.compilation import compile_cached
from tests.helpers import run_python

FRESH_PROCESS_SCRIPT = """
import json, sys
sys.modules["triton"] = None  # makes `import triton` fail
import numba, torch, adactflow

torch.set_num_threads(2)
x = torch.randn(4096, 32)

def run_training_step():
    activation = adactflow.AdAct(32)
    y = activation(x)
    y.sum().backward()
    assert torch.equal(y, x.relu()) and activation.offset.grad.any()

run_training_step()
adactflow.convert  # imports the conversion package
report = {
    "thread_counts": [torch.get_num_threads(), numba.get_num_threads()],
    "packages": sorted({name.partition(".")[0] for name in sys.modules}),
    "worker_results": [],
}
if sys.platform == "linux":
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, multiprocessing_context="fork", timeout=120,
        collate_fn=lambda batch: torch.equal(adactflow.AdAct(32)(x), x.relu()),
    )
    for is_correct in loader:
        run_training_step()
        report["worker_results"].append(is_correct)
print(json.dumps(report))
"""
uses_fresh_process = pytest.mark.xdist_group("cpu_backend_process")


@pytest.fixture(scope="module")
def fresh_process():
    """The cache log and the report of a process that trains with kernels that are on disk."""
    adactflow.AdAct(32)(torch.randn(4096, 32)).sum().backward()
    environment = {"NUMBA_NUM_THREADS": 4, "NUMBA_DEBUG_CACHE": 1}
    lines = run_python("-c", FRESH_PROCESS_SCRIPT, **environment).stdout.splitlines()
    return {"cache_log": lines[:-1], **json.loads(lines[-1])}


@uses_fresh_process
def test_kernel_preserves_torch_and_numba_thread_counts(fresh_process):
    assert fresh_process["thread_counts"] == [2, 4]


@uses_fresh_process
@pytest.mark.skipif(sys.platform != "linux", reason="needs the fork start method")
def test_kernel_runs_in_forked_loader_workers(fresh_process):
    assert fresh_process["worker_results"] == [True] * 4


@uses_fresh_process
def test_second_process_loads_kernels_from_cache(fresh_process):
    for pass_name in ("forward", "backward"):
        log = "\n".join(line for line in fresh_process["cache_log"] if f".{pass_name}_" in line)
        assert "data loaded" in log
        assert "data saved" not in log


@uses_fresh_process
def test_training_imports_no_trainer_package(fresh_process):
    assert not {"lightning", "timm", "wandb"} & set(fresh_process["packages"])


def test_worker_count_follows_torch_thread_count(monkeypatch, two_threads, isolated_backends):
    worker_counts = []
    monkeypatch.setattr(threads, "get_runner", lambda count: lambda *_: worker_counts.append(count))
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        adactflow.AdAct(32)(torch.randn(4096, 32))
    assert worker_counts == [1, min(2, numba.config.NUMBA_NUM_THREADS)]


def test_concurrent_calls_give_correct_results(two_threads):
    activation = adactflow.AdAct(32)
    inputs = torch.randn(16, 4096, 32)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(activation, inputs))), inputs.relu())


def test_compile_cached_works_without_cache_directory():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # Numba cannot cache a function with no file
    assert compile_cached(numba.njit, namespace["double"], "double")(21) == 42


def test_compile_cached_deletes_corrupt_cache_file(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    source_path = tmp_path / "double.py"
    source_path.write_text("def double(x): return 2 * x\n")

    def compile_source():
        function = runpy.run_path(source_path, run_name="__main__")["double"]
        return compile_cached(functools.partial(numba.njit, "i8(i8)"), function, "double")

    compile_source()
    (cache_path,) = tmp_path.rglob("*.nbc")
    cache_path.write_bytes(cache_path.read_bytes()[:100])
    assert compile_source()(21) == 42
    assert not cache_path.exists()


@pytest.mark.parametrize("is_planar", [True, False])
@pytest.mark.parametrize("jitter", [0, 0.4, 0.46, 2])
def test_lookup_among_nearly_uniform_knots_matches_searchsorted(is_planar, jitter):
    knots = (torch.arange(71.0) + jitter * (2 * torch.rand(9, 71) - 1)).sort().values / 7 - 3
    # The value of each piece is its index.
    coefficients = torch.stack([torch.arange(70.0), torch.zeros(70)], 1).expand(9, -1, -1)
    adjacent_floats = (knots.nextafter(knots + direction) for direction in (-1, 1))
    extremes = torch.tensor([[-1e30, 1e30]] * 9)
    x = torch.cat([knots, *adjacent_floats, 6 * torch.randn(9, 999), extremes], 1)
    expected = torch.searchsorted(knots[:, 1:-1].contiguous(), x, right=True).float()
    y = piecewise(x if is_planar else x.T.contiguous().T, knots, coefficients, 0)
    assert torch.equal(y, expected)
