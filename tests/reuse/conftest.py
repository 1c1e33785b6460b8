import pytest


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reference_operator(isolated_backends):
    """Avoid compiling a kernel for each type of curve."""
    isolated_backends.clear()
