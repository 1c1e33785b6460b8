import datetime
import io
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import shap
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import adactflow
from adactflow import TableClassifier, TableRegressor, UsageError

SMALL_MODEL = {"members": 2, "hidden": 8, "max_iter": 1}
FLAG_OR_CONFIG_KEY = re.compile(r"--\w|\b(data|model|trainer)\.\w|_args\b")


@parametrize_with_checks(
    [TableRegressor(**SMALL_MODEL), TableClassifier(**SMALL_MODEL)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "The minibatches differ."
    },
)
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.fixture
def sales():
    """A frame of mixed types with missing values, and prices that follow size, town and weekday."""
    generator = np.random.default_rng(0)
    size = generator.uniform(0, 10, 300)
    town = generator.choice(["Bath", "York", None], 300)
    sold = pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(900, size=300), "D")
    x = pd.DataFrame({"size": size, "town": town, "sold": sold, "new": size % 0.1 > 0.05})
    y = pd.Series(size**2 + 30 * (town == "York") + 10 * (sold.day_of_week > 4), name="price")
    x.loc[::30, ["size", "sold"]] = None
    return x.assign(noise=generator.normal(size=300)), y


def test_every_table_format_gives_same_model_and_predictions(sales):
    x, y = sales
    model = TableRegressor(**SMALL_MODEL).fit(x, y)
    assert model.feature_names_in_.tolist() == list(x)
    expected = model.predict(x)
    records = x.to_dict("records")
    polars_frame = pl.DataFrame(x.astype(object).where(x.notna(), None).to_dict("list"))
    for data in (polars_frame, x.to_numpy(), records, x.convert_dtypes(), x.astype({"sold": str})):
        np.testing.assert_allclose(model.predict(data), expected)
        refitted = TableRegressor(**SMALL_MODEL).fit(data, y)
        np.testing.assert_allclose(refitted.predict(data), expected)
    for index in (0, 1):
        for row in (records[index], x.iloc[index], x.iloc[[index], ::-1].assign(extra="a")):
            assert model.predict(row) == pytest.approx([expected[index]])
    record = {"town": "York", "size": None, "sold": datetime.date(2024, 1, 6), "new": 1, "noise": 0}
    assert np.isfinite(model.predict(record)).all()


def test_prediction_is_independent_of_other_rows():
    x = np.random.default_rng(0).normal(size=(3001, 10))
    model = TableRegressor(max_iter=1).fit(x[:200], x[:200, 0] * x[:200, 1])
    expected = model.predict(x)
    for rows in (slice(1), slice(5, 70), slice(None, None, -1), slice(3000, None)):
        np.testing.assert_allclose(model.predict(x[rows]), expected[rows], rtol=1e-7)


@pytest.mark.parametrize(
    ("estimator_class", "target"), [(TableRegressor, "price"), (TableClassifier, "grade")]
)
def test_estimator_matches_fit_and_has_no_side_effects(table, monkeypatch, estimator_class, target):
    monkeypatch.chdir(table.parent)
    frame = pd.read_csv(table)
    x = frame.drop(columns=target)
    rng_state = torch.get_rng_state()
    estimator = estimator_class(**SMALL_MODEL).fit(x, frame[target])
    assert list(Path().iterdir()) == [Path("houses.csv")]
    assert torch.equal(torch.get_rng_state(), rng_state)

    run = adactflow.fit(
        "table",
        data={"path": table, "target": target, "test_fraction": 0},
        model={"backbone_args": {"members": 2, "hidden": 8}},
        trainer={"max_epochs": 1},
    )
    estimator.save("model.ckpt")
    np.testing.assert_equal(adactflow.load("model.ckpt").predict(x), run.predict(x))


def test_commands_open_saved_estimator(cli, table):
    frame = pd.read_csv(table)
    x = frame.drop(columns="price")
    estimator = TableRegressor(**SMALL_MODEL).fit(x, frame.price)
    estimator.save("model.ckpt")
    cli("predict --ckpt_path model.ckpt --data.path houses.csv")
    predictions = pd.read_csv("predictions.csv").prediction
    np.testing.assert_allclose(predictions, estimator.predict(x), rtol=1e-5)
    cli("plot --ckpt_path model.ckpt")
    assert Path("curves.png").is_file()

    frame.assign(age=frame.age + 1).to_csv("new.csv", index=False)
    assert "203 test" in cli("test --ckpt_path model.ckpt --data.path new.csv").out
    result = cli("fit --init_from model.ckpt --data.path new.csv --trainer.max_epochs 1")
    assert result.scores["test_rmse"] < frame.price.std()
    assert "init_from" in cli("fit --ckpt_path model.ckpt --data.path new.csv", status=2).err


def test_estimator_with_numpy_arguments_saves_loadable_checkpoint(sales, tmp_path):
    x, y = sales
    estimator = TableRegressor(
        activation=np.str_("adact"), members=np.int64(2), hidden=np.int64(4), max_iter=1
    )
    estimator.fit(x, y).save(tmp_path / "model.ckpt")
    predictions = adactflow.load(tmp_path / "model.ckpt").predict(x)["prediction"]
    np.testing.assert_equal(predictions, estimator.predict(x))


def test_grid_search_over_pipeline_fits_and_pickles(sales):
    x, y = sales
    pipeline = make_pipeline(FunctionTransformer(), TableClassifier(**SMALL_MODEL))
    search = GridSearchCV(pipeline, {"tableclassifier__activation": ["adact", "relu"]}, cv=2)
    predictions = pickle.loads(pickle.dumps(search.fit(x, y > 50))).predict(x)
    assert search.best_score_ > 0.85
    assert predictions.dtype == bool
    np.testing.assert_equal(predictions, search.predict(x))


def test_pickle_names_only_estimator_class(sales):
    class_paths = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            class_paths.add(f"{module}.{name}")
            return super().find_class(module, name)

    estimator = TableRegressor(**SMALL_MODEL).fit(*sales)
    loaded = RecordingUnpickler(io.BytesIO(pickle.dumps(estimator))).load()
    package_paths = {path for path in class_paths if path.startswith("adactflow")}
    assert package_paths == {"adactflow.estimators.regressor.TableRegressor"}
    np.testing.assert_equal(loaded.feature_importances_, estimator.feature_importances_)


def test_pickle_keeps_explanation_but_no_training_row(sales, monkeypatch):
    monkeypatch.setattr("adactflow.deploy.explanation.MAX_STORED_EFFECTS", 4)
    x, y = sales
    x = x.assign(email=[f"user{index}@example.org" for index in range(len(x))])
    x.loc[:99, "email"] = "shared@example.org"
    estimator = TableRegressor(**SMALL_MODEL).fit(x, y)
    for content in (pickle.dumps(estimator), pickle.dumps(estimator.explain())):
        assert b"user1" not in content
        for dtype in (np.float32, np.float64):
            assert sum(cell.tobytes() in content for cell in x.noise.to_numpy(dtype)) <= 2

    loaded = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_equal(loaded.explain().effect("size"), estimator.explain().effect("size"))
    last_column = x.columns[loaded.feature_importances_.argmin()]
    with pytest.raises(UsageError, match=r"explain\(X\)"):
        loaded.explain().effect(last_column)
    np.testing.assert_allclose(loaded.explain(x).importances, estimator.feature_importances_)


def test_shap_values_of_one_row_match_true_contributions(sales):
    x, y = sales
    has_size = x["size"].notna()
    x, y = x.loc[has_size, ["size", "town", "noise"]], y[has_size]
    model = TableRegressor(members=4, max_iter=4).fit(x, y)
    background, row = x[:40], x[x.town == "York"][-1:]
    (actual,) = shap.KernelExplainer(model.predict, background).shap_values(row, silent=True)
    size_effect = row["size"].item() ** 2 - (background["size"] ** 2).mean()
    town_effect = 30 * (1 - (background.town == "York").mean())
    np.testing.assert_allclose(actual, [size_effect, town_effect, 0], atol=3)


@pytest.mark.parametrize(
    ("cells", "arguments", "message"),
    [
        ([f"{i}.5" for i in range(39)] + ["big"], {}, r"'big'.* in `columns`"),
        ([f"{i + 1},250" for i in range(40)], {}, r"write it unambiguously\.$"),
        ([[1, 2]] * 40, {}, r"has type list.* in `columns`"),
        ([1] * 40, {}, "No column remains"),
        (range(40), {"columns": {"x": "text"}}, "column type 'text'"),
        (range(40), {"columns": {"z": "drop"}}, "column 'z'"),
        (range(40), {"activation": "adacct"}, "activation 'adacct'"),
        (range(40), {"activation": "maxout"}, r"activation .* 'maxout' does not; choose another"),
        (range(40), {"loss": "huber"}, "loss 'huber'"),
        (range(40), {"loss": "quantile"}, "quantile must be between 0 and 1, got None"),
        (range(40), {"quantile": 0.9}, "quantile needs loss"),
        (range(40), {"hidden": 0}, "hidden"),
        (range(40), {"members": 0}, "members"),
        (range(40), {"max_iter": 0}, "max_iter"),
    ],
)
def test_fit_error_suggests_no_flag_or_config_key(cells, arguments, message):
    with pytest.raises(UsageError, match=message) as error:
        TableRegressor(**{**SMALL_MODEL, **arguments}).fit({"x": cells}, np.arange(40) / 7)
    assert not FLAG_OR_CONFIG_KEY.search(str(error.value))


@pytest.mark.parametrize(
    ("estimator", "y", "arguments", "message"),
    [
        (TableRegressor(loss="poisson"), [1, 2, -1], {}, "at least 0"),
        (TableRegressor(loss="poisson"), [0, 0, 0], {}, "not all 0"),
        (TableRegressor(), [1, 2, 3], {"X_val": [[1], [2]]}, "requires y_val"),
        (TableRegressor(), [1, 2, 3], {"y_val": [1, 2]}, "requires X_val"),
        (TableRegressor(), [1, 2], {"X_val": np.eye(2), "y_val": [1, 2]}, "X_val has 2 features"),
        (
            TableRegressor(),
            [1, 2],
            {"X_val": [[1], [2]], "y_val": np.eye(2)},
            "y_val has 2 targets",
        ),
        (TableClassifier(), ["a", "b"], {"X_val": [[1], [2]], "y_val": ["a", "c"]}, "class 'c'"),
        (TableClassifier(class_weight={0: -1}), [0, 1], {}, "class_weight"),
        (TableClassifier(), np.arange(30_003) // 3, {}, "10,001 classes"),
    ],
)
def test_invalid_targets_or_validation_set_raise(estimator, y, arguments, message):
    with pytest.raises(UsageError, match=message):
        estimator.fit(np.arange(len(y))[:, None] / 2, y, **arguments)


def test_predict_error_suggests_no_option():
    model = TableRegressor(**SMALL_MODEL).fit({"x": np.arange(40) / 3}, np.arange(40))
    for data, message in (
        ({"x": "big"}, r"correct it or leave it empty\.$"),
        ({"x": "1,250"}, r"write it unambiguously\.$"),
        ({"x": []}, r"has no rows of data\.$"),
        ({"z": 1}, r"no column 'x'; add or rename it\.$"),
    ):
        with pytest.raises(UsageError, match=message):
            model.predict(data)


def test_weights_shift_mean_prediction_and_probability():
    x = np.random.default_rng(0).normal(size=(600, 2))
    y = np.arange(600) % 2
    weights = np.where(y, 4.0, 1.0)
    regressor = TableRegressor(**SMALL_MODEL).fit(x, y, weights)
    assert regressor.predict(x).mean() == pytest.approx(0.8, abs=0.04)
    for classifier in (
        TableClassifier(**SMALL_MODEL).fit(x, y, 1e3 * weights),
        TableClassifier(**SMALL_MODEL, class_weight={0: 1, 1: 4}).fit(x, y),
    ):
        assert classifier.predict_proba(x)[:, 1].mean() == pytest.approx(0.8, abs=0.05)


def test_duplicated_rows_do_not_cause_overconfidence():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(100, 6)), generator.integers(2, size=100)
    model = TableClassifier(members=4, max_iter=4).fit(np.tile(x, (5, 1)), np.tile(y, 5))
    assert model.predict_proba(generator.normal(size=(500, 6))).max(1).mean() < 0.7


def test_groups_prevent_overconfidence_from_memorized_groups():
    generator = np.random.default_rng(0)
    patient_ids = np.repeat(np.arange(100), 5)
    x = generator.normal(size=(100, 6))[patient_ids] + generator.normal(0, 0.01, (500, 6))
    y = generator.integers(2, size=100)[patient_ids]
    new_x = generator.normal(size=(500, 6))
    ungrouped_confidence, grouped_confidence = (
        TableClassifier(max_iter=4).fit(x, y, groups=groups).predict_proba(new_x).max(1).mean()
        for groups in (None, patient_ids)
    )
    assert grouped_confidence < 0.7 < ungrouped_confidence


def test_first_column_of_consecutive_integers_is_an_input():
    array = np.stack([np.arange(100), np.arange(100) % 3], 1)
    y = 2 * array[:, 0]
    for x in (array, pd.DataFrame(array, columns=["dose", "other"])):
        assert TableRegressor(**SMALL_MODEL).fit(x, y).score(x, y) > 0.95


def test_explanation_recovers_true_importances_and_effects(sales, tmp_path):
    x, y = sales
    has_size = x["size"].notna()
    model = TableRegressor(max_iter=5).fit(x.assign(constant=1)[has_size], y[has_size])
    explanation = model.explain()
    ranked_names = explanation.columns[np.argsort(-model.feature_importances_)].tolist()
    assert ranked_names[:3] == ["size", "town", "sold"]
    assert ranked_names[-1] == "constant"
    assert model.feature_importances_.sum() == pytest.approx(1)

    sizes, predictions, fractions = explanation.effect("size")
    np.testing.assert_allclose(predictions[:, 0] - predictions[0, 0], sizes**2, atol=3)
    assert fractions[1:-1] == pytest.approx(1 / 16, abs=0.035)
    town_effect = explanation.effect("town")
    price_by_town = dict(zip(town_effect.values, town_effect.predictions[:, 0], strict=True))
    assert price_by_town["York"] - price_by_town["Bath"] == pytest.approx(30, abs=1.5)
    assert explanation.effect("sold").values.dtype.kind == "M"
    titles = [axes.get_title() for axes in explanation.plot(tmp_path / "columns.png").axes]
    assert titles[:3] == ["importance", "size", "town"]


def test_value_beyond_float32_raises_usage_error_that_names_its_column():
    with pytest.raises(UsageError, match=r"'size' has a value of 1e\+100"):
        TableRegressor().fit({"size": [1.0, 2.0, 3.0, 1e100]}, [1, 2, 3, 4])
