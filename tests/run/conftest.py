import pytest


@pytest.fixture
def fast_run(tmp_path, monkeypatch, no_figures):
    """Run in an empty directory, and skip the figures, which take longer than a tiny model."""
    monkeypatch.chdir(tmp_path)
