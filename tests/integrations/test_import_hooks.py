"""An integration is imported with its library, whichever of the two packages is imported first."""

import importlib
import importlib.util
import sys

import pytest

from adactflow.integrations import import_hooks


@pytest.fixture(autouse=True)
def example_library(tmp_path, monkeypatch):
    (tmp_path / "example_library.py").write_text("integration_count = 0")
    (tmp_path / "example_integration.py").write_text(
        "import example_library\nexample_library.integration_count += 1"
    )
    integrations = {"example_library": "example_integration", "absent_library": "unused"}
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(import_hooks, "INTEGRATION_BY_LIBRARY", integrations)
    finders = [f for f in sys.meta_path if not isinstance(f, import_hooks.IntegrationFinder)]
    monkeypatch.setattr(sys, "meta_path", finders)
    yield
    sys.modules.pop("example_library", None)
    sys.modules.pop("example_integration", None)


def test_library_imported_before_installation_is_integrated():
    library = importlib.import_module("example_library")
    import_hooks.install_import_hooks()
    assert library.integration_count == 1


def test_library_imported_after_installation_is_integrated():
    import_hooks.install_import_hooks()
    assert importlib.util.find_spec("example_library")
    assert "example_library" not in sys.modules
    assert importlib.import_module("example_library").integration_count == 1


def test_absent_library_is_not_found():
    import_hooks.install_import_hooks()
    assert importlib.util.find_spec("absent_library") is None


@pytest.mark.parametrize(
    "source",
    ["from example_library import renamed", "import example_library\nexample_library.renamed"],
)
def test_library_with_renamed_name_is_imported_with_warning(source, tmp_path):
    (tmp_path / "example_integration.py").write_text(source)
    import_hooks.install_import_hooks()
    with pytest.warns(RuntimeWarning, match="this version of example_library .*renamed"):
        assert importlib.import_module("example_library").integration_count == 0
