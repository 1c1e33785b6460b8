import gc
import os

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from adactflow.ops import backends
from tests import kernels
from tests.helpers import write_houses_csv

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

if os.environ.get("TRITON_INTERPRET") == "1":
    kernels.use_interpreter()
# For subprocesses. pyproject.toml has the same filter for this process.
os.environ["PYTHONWARNINGS"] = f"error:{backends.FALLBACK_MESSAGE}"
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # a stalled hub must not hang the tests
# The xdist workers use every core already, so they and their subprocesses get one thread each.
os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # the imported libraries' objects would slow down every garbage collection


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _isolate_token_cache(tmp_path_factory):
    os.environ["ADACTFLOW_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def two_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture
def kernel_runs():
    """Yield a list of the passes that ran in a kernel, such as "forward norm residual"."""
    with kernels.record_passes() as passes:
        yield passes


@pytest.fixture
def forbid_reference():
    """Fail if the operator runs the reference implementation, which tests compare it with."""
    with kernels.forbid_reference():
        yield


@pytest.fixture
def isolated_backends():
    """Yield a copy of the backend registry that a test may modify, with an empty plan cache."""
    with kernels.isolate_backends() as registry:
        yield registry


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs the command in this process, in an empty directory."""
    # Imported here, so that the operator's tests do not import Lightning.
    from adactflow.cli.main import main
    from tests.commands import parse_command_output, split_arguments

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        capsys.readouterr()
        result = parse_command_output(main(split_arguments(arguments)), *capsys.readouterr())
        assert result.status == status, result.err
        if status:
            assert len(result.err.splitlines()) == 1
        return result

    return run_command


@pytest.fixture
def no_figures():
    from tests.commands import skip_figures

    with skip_figures():
        yield


@pytest.fixture
def blobs():
    """Return the features and labels of three well-separated classes."""
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=300)
    return (generator.normal(size=(300, 3)) + 6 * np.eye(3)[labels]).astype(np.float32), labels


@pytest.fixture
def table(tmp_path):
    return write_houses_csv(tmp_path)


@pytest.fixture
def photos(tmp_path):
    """Return a directory with the classes `red` and `blue`, whose images have several sizes."""
    generator = np.random.default_rng(0)
    for label, channel in (("red", 0), ("blue", 2)):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for index in range(20):
            pixels = generator.integers(100, size=(16 + index % 3, 16, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(tmp_path / "photos" / label / f"{index:02}.png")
    return tmp_path / "photos"
