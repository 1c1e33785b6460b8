"""Pickles written by each release open with the same results. The fixtures are never rebuilt."""

import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import adactflow
from tests.migrations.stored_networks import Inheriting, Looping, Residual, Reusing

# Users' pickles name these paths. Removing one needs a migration, and adding one is a commitment.
STABLE_PATHS = {
    "adactflow.activations.adact.AdAct",
    "adactflow.activations.apl.APL",
    "adactflow.activations.maxout.Maxout",
    "adactflow.activations.plu.PLU",
    "adactflow.activations.prelu.PReLU",
    "adactflow.activations.saaf.SAAF",
    "adactflow.backbones.bypass.Bypass",
    "adactflow.backbones.committee.Committee",
    "adactflow.backbones.input_transforms.QuantileTransform",
    "adactflow.backbones.input_transforms.TrendExtrapolation",
    "adactflow.backbones.input_transforms.WhiteningTransform",
    "adactflow.conversion.runtime.ChannelsFirst",
    "adactflow.conversion.runtime.FunctionModule",
    "adactflow.conversion.runtime.InPlace",
    "adactflow.conversion.runtime.PerCallSite",
    "adactflow.conversion.runtime.create_instance",
    "adactflow.conversion.runtime.restore_norm_children",
    "adactflow.conversion.runtime.upgrade_state_dict",
    "adactflow.data.metadata.Description",
    "adactflow.estimators.classifier.TableClassifier",
    "adactflow.estimators.regressor.TableRegressor",
    "adactflow.optim.config.OptimizerConfig",
    "adactflow.tasks.classifier.Classifier",
    "adactflow.tasks.model.EvaluationResult",
    "adactflow.tasks.model.Standardize",
    "adactflow.tasks.regressor.Regressor",
}
ARCHIVES = {
    path.stem.removeprefix("pickles_"): zipfile.ZipFile(path)
    for path in sorted(Path(__file__).parent.glob("stored/pickles_*.zip"))
}


def list_entries(directory):
    return [
        (release, Path(name).stem)
        for release, archive in ARCHIVES.items()
        for name in archive.namelist()
        if name.startswith(f"{directory}/")
    ]


def open_entry(release, name):
    return io.BytesIO(ARCHIVES[release].read(name))


@pytest.mark.parametrize(("release", "name"), list_entries("models"))
def test_model_pickle_gives_stored_output(release, name):
    expected = torch.load(open_entry(release, "expected.pt"))
    model = torch.load(open_entry(release, f"models/{name}.pt"), weights_only=False)
    for candidate in (model, pickle.loads(pickle.dumps(model))):
        output = candidate(expected["input"])
        assert_close(output, expected["outputs"][name])
        output.sum().backward()
        candidate.load_state_dict(model.state_dict())
    assert set(expected["state_keys"][name]) <= model.state_dict().keys()


@pytest.mark.parametrize(("release", "name"), list_entries("estimators"))
def test_estimator_pickle_gives_stored_predictions(release, name):
    table = pd.read_csv(open_entry(release, "table.csv"))
    expected = np.load(open_entry(release, "expected_estimators.npz"))
    estimator = pickle.load(open_entry(release, f"estimators/{name}.pkl"))
    for candidate in (estimator, pickle.loads(pickle.dumps(estimator))):
        predict = candidate.predict_proba if name == "classifier" else candidate.predict
        np.testing.assert_allclose(predict(table), expected[name], rtol=1e-5, atol=1e-6)
        importances = candidate.feature_importances_
        np.testing.assert_allclose(importances, expected[f"{name}_importances"], atol=1e-5)


class NameRecorder(pickle.Unpickler):
    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.names = set()

    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


def test_new_pickles_name_only_stable_paths():
    objects = [
        torch.load(open_entry(release, f"models/{name}.pt"), weights_only=False)
        for release, name in list_entries("models")
    ]
    objects += [
        pickle.load(open_entry(release, f"estimators/{name}.pkl"))
        for release, name in list_entries("estimators")
    ]
    objects += [
        adactflow.convert(network_class(), "adact", torch.randn(4, 3))
        for network_class in (Reusing, Inheriting, Looping, Residual)
    ]
    recorder = NameRecorder(pickle.dumps(objects))
    recorder.load()
    assert {name for name in recorder.names if name.startswith("adactflow")} == STABLE_PATHS
