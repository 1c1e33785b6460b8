"""Tests for the README, the pages under docs/, and the examples in public docstrings."""

import copy
import doctest
import inspect
import pkgutil
import re
import runpy
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch

import adactflow
from adactflow import data, optim, testing
from adactflow.backbones.bypass import Bypass
from adactflow.backbones.committee import Committee
from adactflow.backbones.mlp import mlp
from tests.helpers import ROOT, write_houses_csv

DOCS_DIRECTORY = ROOT / "docs"
DOCS_PAGES = sorted(DOCS_DIRECTORY.rglob("*.md"))
ALL_PAGES = [*sorted(ROOT.glob("*.md")), *DOCS_PAGES]
API_REFERENCE_NAMES = re.findall(
    r"::: (\S+)", (DOCS_DIRECTORY / "reference/api.md").read_text("utf-8")
)

# One worker runs all these tests, so it trains `table_run` and loads the kernels only once.
pytestmark = pytest.mark.xdist_group("docs")


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def extract_python_examples(page):
    """Return the Python blocks of `page`, joined into one script."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub and MkDocs generate for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


def build_table_settings(table_path):
    return {"data": {"path": table_path, "target": "price"}, "trainer": {"max_epochs": 1}}


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    """Isolate the examples, which write files to the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _short_runs(monkeypatch, no_figures):
    """Stop full-batch optimizers after one step, and skip the figures at the end of each run.

    The examples make about twenty runs, and both parts have their own tests.
    """
    has_stepped = property(lambda optimizer: bool(optimizer.report))
    monkeypatch.setattr(optim.FullBatch, "finished", has_stepped)


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table_run")
    settings = build_table_settings(write_houses_csv(directory))
    settings["trainer"]["default_root_dir"] = directory
    return adactflow.fit("table", **settings, verbose=False)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Lightning's advice about the small loaders
@pytest.mark.usefixtures("_short_runs")
@pytest.mark.parametrize("page", list(filter(extract_python_examples, ALL_PAGES)), ids=get_page_id)
def test_page_examples_run_to_completion(page, table_run, table):
    # Examples refer to a finished run as RUN, and to new rows as new.csv.
    shutil.copytree(table_run.folder, "RUN")
    table.rename("new.csv")
    # The script is a file because `convert` reads the source code of the classes that it edits.
    script_path = Path("example.py").resolve()
    script_path.write_text(extract_python_examples(page) + "\ncompleted = True\n", "utf-8")

    assert runpy.run_path(str(script_path), run_name="example")["completed"]


def test_readme_first_run_draws_a_curve_that_visibly_changed():
    readme = (ROOT / "README.md").read_text("utf-8")
    config_name = re.search(r"scripts/run fit --config (\S+)", readme)[1]

    run = adactflow.fit(config_name, verbose=False)

    assert run.metrics["test_mse"] == pytest.approx(0.00023, rel=0.2)
    assert (run.folder / "activations.png").is_file()
    curve_axes = adactflow.plot(run.module.network).axes[0]
    plotted_values = {line.get_label(): line.get_ydata() for line in curve_axes.lines}
    assert np.abs(plotted_values["learned"] - plotted_values["start"]).max() > 0.5


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_id)
def test_relative_links_point_to_existing_files_and_headings(page):
    links = re.findall(r'(?:\]\(|src=")(?!https://)([^)"]+)', read_prose(page))

    assert [link for link in links if not is_valid_link(page, link)] == []


def test_readme_and_site_navigation_list_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    site_config = (ROOT / "mkdocs.yml").read_text("utf-8")
    page_paths = [page.relative_to(DOCS_DIRECTORY).as_posix() for page in DOCS_PAGES]

    assert [path for path in page_paths if f"(docs/{path})" not in readme] == []
    assert [path for path in page_paths if f" {path}\n" not in site_config] == []


def test_api_reference_lists_every_public_name():
    assert {f"adactflow.{name}" for name in adactflow.__all__} <= set(API_REFERENCE_NAMES)


@pytest.mark.parametrize(
    "name", [name for name in adactflow.__all__ if not name.endswith(("Error", "Warning"))]
)
def test_public_docstring_has_example_and_describes_every_parameter(name):
    public_object = getattr(adactflow, name)
    docstring = public_object.__doc__
    parameters = inspect.signature(public_object).parameters

    assert "Example:" in docstring
    assert [parameter for parameter in parameters if f"{parameter}:" not in docstring] == []


@pytest.mark.filterwarnings("ignore::UserWarning")  # Lightning's advice about the small loaders
@pytest.mark.usefixtures("_short_runs")
def test_api_reference_examples_run_to_completion(table_run, table):
    inputs = torch.randn(64, 4)
    plain_model = mlp([4], 2, 8)
    shared_namespace = {
        **vars(data),
        **vars(optim),
        **vars(testing),
        "adactflow": adactflow,
        "lightning": lightning,
        "torch": torch,
        "Bypass": Bypass,
        "Committee": Committee,
        "x": inputs,
        "y": torch.randn(64, 2),
        "table": table,
        "run": table_run,
        "comparison": adactflow.compare("table", **build_table_settings(table), folds=1, jobs=1),
    }

    executed_names = set()
    for name in API_REFERENCE_NAMES:
        namespace = {
            **shared_namespace,
            "plain_model": copy.deepcopy(plain_model),
            "model": adactflow.convert(copy.deepcopy(plain_model), "adact", inputs),
        }
        for example in doctest.DocTestParser().get_examples(pkgutil.resolve_name(name).__doc__):
            if not example.options.get(doctest.SKIP):
                exec(example.source, namespace)
                executed_names.add(name.removeprefix("adactflow."))

    # The examples of the two loading functions need a saved model. The guides cover those calls.
    exempt_names = {"from_pretrained", "load_from_checkpoint", "UsageError", "ConversionWarning"}
    exempt_names.add("save_standalone")  # needs transformers; docs/guides/ecosystem.md covers it
    assert set(adactflow.__all__) - exempt_names <= executed_names
