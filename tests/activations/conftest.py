import pytest


@pytest.fixture
def reference_operator(isolated_backends):
    """Run the operator in plain PyTorch, since each knot count and dtype compiles a new kernel."""
    isolated_backends.clear()
