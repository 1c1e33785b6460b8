import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from torch import nn

import adactflow
from adactflow import UsageError
from adactflow.deploy import export
from adactflow.deploy.export import export_model
from tests.helpers import run_python, write_houses_csv

pytestmark = pytest.mark.xdist_group("export")

SHORT_TRAINING = {"max_epochs": 1, "limit_train_batches": 3}
TOWNS = ["Bath", "Leeds", "York"]
# Runs exported programs in a process that cannot import adactflow.
STANDALONE_SCRIPT = """
import sys
import numpy as np, onnx, onnxruntime, torch

sys.modules["adactflow"] = None
for path in sys.argv[1:]:
    batches = np.split(np.load(f"{path}.inputs.npy"), [1])
    if path.endswith(".onnx"):
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
        session = onnxruntime.InferenceSession(path)
        entries = session.get_modelmeta().custom_metadata_map
        outputs = [session.run(None, {"inputs": batch})[0] for batch in batches]
    else:
        entries = {"adactflow.json": ""}
        program = torch.export.load(path, extra_files=entries).module()
        outputs = [program(torch.tensor(batch)).detach() for batch in batches]
    np.savez(f"{path}.npz", outputs=np.concatenate(outputs), metadata=entries["adactflow.json"])
"""


def fit_model(config, directory, **settings):
    trainer = {**SHORT_TRAINING, "default_root_dir": str(directory)}
    return adactflow.fit(config, trainer=trainer, **settings)


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    images = np.random.default_rng(0).integers(256, size=(40, 3, 8, 8), dtype=np.uint8)
    data = adactflow.data.Arrays({"x": images, "y": np.array(["blue", "red"] * 20)})
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2))
    return fit_model(None, tmp_path_factory.mktemp("runs"), data=data, model=network)


def test_exported_programs_run_without_adactflow(tmp_path, image_run):
    frame = pd.read_csv(write_houses_csv(tmp_path)).drop(columns="grade")
    data = {"path": frame, "target": "price"}
    ensemble = {"backbone_args": {"members": 2, "hidden": 8}}
    ensemble_run = fit_model("table", tmp_path, data=data, model=ensemble)
    bypass_run = fit_model("table", tmp_path, data=data, model={"optimizer": "adact"})
    features = np.column_stack([frame["size"], frame.age, *(frame.town == t for t in TOWNS)])
    images = np.random.default_rng(0).integers(256, size=(5, 3, 8, 8), dtype=np.uint8)
    # The test with raw columns covers the ensemble in ONNX.
    exports = {
        "ensemble.pt2": (ensemble_run, features),
        "bypass.pt2": (bypass_run, features),
        "bypass.onnx": (bypass_run, features),
        "images.pt2": (image_run, images),
        "images.onnx": (image_run, images),
    }
    for name, (run, inputs) in exports.items():
        export_model(run.module, tmp_path / name)
        assert b"site-packages" not in (tmp_path / name).read_bytes()
        np.save(tmp_path / f"{name}.inputs.npy", inputs.astype(np.float32))
    run_python("-c", STANDALONE_SCRIPT, *exports, cwd=tmp_path)

    for name, (run, _) in exports.items():
        results = np.load(tmp_path / f"{name}.npz")
        metadata = json.loads(results["metadata"].item())
        if run is image_run:
            assert metadata["outputs"]["classes"] == ["blue", "red"]
            expected = run.predict(images)["probability_red"]
            np.testing.assert_allclose(results["outputs"][:, 1], expected, atol=1e-4)
        else:
            town_features = [f"town is {town}" for town in TOWNS]
            assert metadata["inputs"]["features"] == ["size", "age", *town_features]
            expected = run.predict(frame)["prediction"]
            np.testing.assert_allclose(results["outputs"][:, 0], expected, rtol=1e-4)


def test_float64_model_exports_functions_that_onnx_runtime_has_only_in_float32(tmp_path):
    activations = nn.GELU(), nn.LeakyReLU()
    network = nn.Sequential(nn.Linear(1, 4), *activations, nn.Linear(4, 1))
    x = np.linspace(0, 6, 40, dtype=np.float32)[:, None]
    data = adactflow.data.Arrays({"x": x, "y": np.sin(x)})
    run = fit_model(None, tmp_path, data=data, model={"backbone": network, "activation": None})
    export_model(run.module.double(), tmp_path / "model.onnx")
    (outputs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"inputs": x})
    np.testing.assert_allclose(outputs[:, 0], run.predict(x)["prediction"], atol=1e-5)


def test_json_export_samples_activation_curves(tmp_path, image_run):
    assert export_model(image_run.module, tmp_path / "curves.json").max_error is None
    layer = json.loads((tmp_path / "curves.json").read_text())["1"]
    activation = image_run.module.network[1]
    expected = np.interp(layer["x"], activation.hinges[3], activation.heights[3].detach())
    np.testing.assert_allclose(layer["y"][3], expected, atol=1e-6)


def test_inaccurate_export_raises_usage_error_and_writes_nothing(tmp_path, image_run, monkeypatch):
    program = export.SerializedProgram(b"", lambda batch: np.zeros((len(batch), 2)))
    monkeypatch.setattr(export, "_serialize_pt2", lambda *_: program)
    with pytest.raises(UsageError, match="differs from the checkpoint"):
        export_model(image_run.module, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_misspelled_extension_raises_usage_error(tmp_path, image_run):
    with pytest.raises(UsageError, match=r"did you mean \.onnx"):
        export_model(image_run.module, tmp_path / "model.onx")


def test_onnx_export_with_raw_columns_matches_estimator(cli):
    generator = np.random.default_rng(0)
    times = generator.integers(-(10**7), 4 * 10**7, 600).astype("datetime64[m]").astype(str)
    store_ids = generator.integers(150, size=600)
    columns = {
        "outputs": np.where(np.arange(600) % 9, generator.normal(1e9, 5, 600), np.nan),
        "home town": generator.choice(["Z\u00fcrich", "York", ""], 600).astype(object),
        "store": np.array([f"{store_id:04}" for store_id in store_ids], object),
        "sold": np.where(np.arange(600) % 7, times, "").astype(object),
    }
    model = adactflow.TableRegressor(members=2, hidden=8, max_iter=1)
    model.fit(columns, store_ids + generator.normal(size=600)).save("model.ckpt")
    cli("export --ckpt_path model.ckpt --inputs columns")
    columns["home town"][:4] = "YORK", "Paris", "NA", "Zu\u0308rich"
    columns["store"][:3] = "7", "7.0", "new"
    columns["sold"][:3] = "2024-02-29", "2000-01-31 23:59:58", "1900-03-01T00:01"
    (outputs,) = onnxruntime.InferenceSession("model.onnx").run(None, columns)
    np.testing.assert_allclose(outputs[:, 0], model.predict(columns), atol=2e-3)

    result = cli("export --ckpt_path model.ckpt --inputs columns --output model.pt2", status=2)
    assert "Only the .onnx export" in result.err
