import ast
import graphlib
import shutil
from pathlib import Path

from tests.commands import QUICK_RUN_FLAGS
from tests.helpers import ROOT, pip_install, run_python


def list_files(directory, pattern):
    return {path.relative_to(directory) for path in directory.rglob(pattern)}


def test_wheel_has_all_files_and_trains_outside_checkout(tmp_path):
    # Building writes files beside the source, so it runs on a copy.
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("adactflow", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip_install(site, source)
    assert list_files(ROOT / "adactflow", "*.py") <= list_files(site / "adactflow", "*.py")
    assert list_files(ROOT / "configs", "*.yaml") == list_files(
        site / "adactflow/configs", "*.yaml"
    )

    # With ReLU, so that the new copy of the package has no kernels to compile.
    flags = "--config=digits", "--model.activation=relu", *QUICK_RUN_FLAGS
    result = run_python(site / "bin/adactflow", "fit", *flags, cwd=tmp_path, PYTHONPATH=site)
    assert result.stderr == ""
    assert "test_accuracy" in result.stdout


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def list_imported_modules(path, module_names):
    """Include the imports inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in module_names else node.module


def test_package_has_no_import_cycle():
    paths = {get_module_name(path): path for path in Path(ROOT, "adactflow").rglob("*.py")}
    imports = {name: set(list_imported_modules(path, paths)) for name, path in paths.items()}
    assert paths.keys() <= set(graphlib.TopologicalSorter(imports).static_order())


def test_importing_package_does_not_import_torch():
    script = "import sys, adactflow; print('torch' in sys.modules)"
    assert run_python("-c", script).stdout.strip() == "False"
