import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import adactflow
from adactflow import UsageError
from adactflow.data import Table
from adactflow.data.tabular import pipeline
from adactflow.data.tabular.copies import find_copies
from adactflow.data.tabular.effects import TrainingTargets
from adactflow.data.tabular.schema import ColumnSchema
from adactflow.data.tabular.sources import open_table
from tests.commands import read_csv_rows
from tests.tabular.helpers import INDICES, TARGETS, describe_table, encode_new_data, write_csv


def test_stored_schemas_have_released_keys_and_round_trip():
    indices = np.arange(600)
    columns = {
        "number": indices % 7,
        "date": indices.astype("datetime64[D]"),
        "one_hot": ["a", "b"] * 300,
        "target_encoded": (indices % 150).astype(str),
        "dropped": [1] * 600,
        "y": indices % 150 / 7,
    }
    stored = describe_table(columns).columns
    assert [" ".join(column) for column in stored] == [
        "name position kind largest fills usable",
        "name position kind largest resolution fills usable",
        "name position kind usable levels",
        "name position kind usable means",
        "name position kind why",
        "name position kind largest",
    ]
    assert [ColumnSchema.from_stored(column).to_stored() for column in stored] == stored


def test_encoder_is_fitted_on_training_rows_only():
    columns = {"y": TARGETS, "x": INDICES % 11, "level": np.array(["a", "b"] * 30)}
    original = Table(columns, "y")
    is_train = np.isin(TARGETS, original.splits["train"].targets)
    edited = {
        "y": TARGETS,
        "x": np.where(is_train, columns["x"], 1000),
        "level": np.where(is_train, columns["level"], "c"),
    }
    assert describe_table(edited) == original.description


def test_table_without_informative_column_raises_usage_error():
    with pytest.raises(UsageError, match=r"No column .* x \(constant\)"):
        describe_table({"x": [1] * 60, "y": TARGETS})


@pytest.mark.parametrize(
    ("levels", "spellings"),
    [
        (["true", "false"], ["1", "0"]),
        (["Yes", "No"], [True, False]),
        (["101", "A7"], ["101.0", "a7"]),
        (["02134", "10001"], [2134, 10001]),
        (["Z\u00fcrich", "York"], ["Zu\u0308rich", " YORK "]),
        (["Acme Inc.", "York"], ["Acme Inc", "\uff39ork."]),
    ],
)
def test_other_spelling_of_level_gives_same_features(levels, spellings):
    description = describe_table(write_csv(x=levels * 30, y=TARGETS))
    expected = encode_new_data(description, {"x": levels})
    for data in (write_csv("new.csv", x=spellings, unused=[0, 0]), {"x": spellings}):
        np.testing.assert_equal(encode_new_data(description, data), expected)


def test_training_levels_that_differ_in_case_stay_distinct():
    description = describe_table({"x": ["a", "A"] * 30, "y": TARGETS})
    assert encode_new_data(description, {"x": ["A", "a"]}).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(("name", "value"), [("town", "Paris"), ("size", None)])
def test_features_of_unusable_cells_do_not_depend_on_row_count(table, name, value):
    description, frame = Table(table, "price").description, pd.read_csv(table)
    frame[name] = value
    np.testing.assert_equal(
        encode_new_data(description, frame)[:1], encode_new_data(description, frame[:1])
    )


def test_target_encoding_learns_many_levels_with_one_feature():
    generator = np.random.default_rng(0)
    store_ids = generator.integers(400, size=4000)
    targets = generator.normal(size=400)[store_ids] + generator.normal(0, 0.25, 4000)
    data = {"path": {"store": [f"s{i}" for i in store_ids], "y": targets}, "target": "y"}
    model = {"backbone_args": {"members": 2, "hidden": 8}}
    run = adactflow.fit("table", data=data, model=model, trainer={"max_epochs": 3})
    assert run.metrics["test_rmse"] < 0.29
    assert run.module.description.input_shape == [1]
    assert adactflow.evaluate(run.checkpoint, data=data, split="val").items() <= run.metrics.items()


def test_target_encoding_does_not_leak_training_targets():
    noise = np.random.default_rng(0).normal(size=3000)
    data = Table({"x": (np.arange(3000) % 900).astype(str), "y": noise}, "y")
    inputs, targets = data.splits["train"]
    assert abs(np.corrcoef(inputs[:, 0], targets[:, 0])[0, 1]) < 0.06


def encode_with_weights(columns, targets, weights):
    """Return the encoder and the training features, as an estimator computes them."""
    table, schemas = pipeline.read_training_table(open_table(columns), {})
    decoded, rows = pipeline.decode_inputs(schemas, table), np.arange(len(targets))
    is_identifiable = find_copies(decoded.values(), rows, targets).is_identifiable
    training = TrainingTargets(targets, rows, weights, is_identifiable)
    encoder, features = pipeline.encode_splits(schemas, decoded, {"train": rows}, training)
    return encoder, features["train"]


def correlate_effects(schema, expected):
    effects = schema.level_effects
    return np.corrcoef(np.ravel([*effects.values()]), expected[[int(k[1:]) for k in effects]])[0, 1]


def test_level_effects_exclude_other_columns():
    generator = np.random.default_rng(0)
    (shops, items), effects = generator.integers(200, size=(2, 1200)), generator.normal(size=200)
    x = generator.normal(size=1200)
    columns = {"shop": [f"s{i}" for i in shops], "item": [f"i{i}" for i in items], "x": x}
    targets = effects[shops] - effects[items] + 2 * np.abs(x)
    encoder, _ = encode_with_weights(columns, targets[:, None], np.ones(1200))
    assert correlate_effects(encoder.schemas[0], effects) > 0.99


def test_rows_of_negligible_weight_do_not_change_effects_or_median():
    generator = np.random.default_rng(0)
    shops, effects = np.arange(2000) % 200, generator.normal(size=(2, 200))
    is_outdated = np.arange(2000) >= 800
    columns = {"shop": [f"s{i}" for i in shops], "x": generator.random(2000) + 5 * is_outdated}
    targets = effects[is_outdated.astype(int), shops][:, None]
    encoder, _ = encode_with_weights(columns, targets, np.where(is_outdated, 1e-9, 1))
    assert correlate_effects(encoder.schemas[0], effects[0]) > 0.99
    assert encoder.schemas[1].fill_values["value"] == pytest.approx(0.5, abs=0.05)


def test_frequency_table_is_encoded_by_its_rates():
    rates = np.random.default_rng(0).uniform(0.1, 0.9, 150)
    columns = {"shop": [f"s{i}" for i in range(150)] * 2}
    counts = np.round(200 * np.r_[1 - rates, rates])
    _, features = encode_with_weights(columns, np.repeat([0, 1], 150), counts)
    assert abs(np.corrcoef(features[:, 0], np.r_[rates, rates])[0, 1]) > 0.99


def test_words_of_free_text_predict_new_rows():
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=400)
    words = np.c_[
        generator.choice([*"abcdefgh"], (400, 8)), np.array(["Thanks!", "cancel"])[labels]
    ]
    columns = {"note": list(map(" ".join, words)), "x": generator.normal(size=400), "y": labels}
    new_rows = {"note": ["zz, THANKS", "a b thanks", "Cancel it", "h cancel"], "x": [0] * 4}
    signs = np.sign(encode_new_data(describe_table(columns), new_rows)[:, 0])
    assert signs[0] == signs[1] == -signs[2] == -signs[3] != 0


def test_frequent_levels_in_long_tail_are_kept():
    employers = np.where(np.arange(600) % 3, [f"firm{i}" for i in range(600)], "Acme")
    description = describe_table(
        {"x": employers, "z": np.arange(600) % 7, "y": employers == "Acme"}
    )
    assert "x is Acme" in description.input_names


def test_spellings_of_a_training_level_or_class_are_merged():
    columns = {"x": ["York", "York", "York.", "\uff39ork", "Bath"] * 12}
    description = describe_table(columns | {"y": ["no", "no.", "yes", "no"] * 15})
    assert description.input_names == ["x is Bath", "x is York"]
    assert description.classes == ["no", "yes"]


@pytest.mark.parametrize("names", [None, ["id", "a", "b"]])
def test_extra_column_is_not_taken_for_target_of_unnamed_columns(names):
    matrix = np.c_[INDICES % 7, INDICES % 5, TARGETS]
    description = Table(matrix, -1).description
    with pytest.raises(UsageError, match=r"has 3 columns .* expects 2"):
        encode_new_data(description, pd.DataFrame(matrix, columns=names) if names else matrix)


def test_column_order_does_not_change_model(table):
    frame = pd.read_csv(table)
    first, second = (
        adactflow.fit(
            "table",
            data={"path": data, "target": "price"},
            model={"backbone_args": {"members": 2, "hidden": 8}},
            trainer={"max_epochs": 1},
        )
        for data in (frame, frame.iloc[:, ::-1])
    )
    assert first.metrics == pytest.approx(second.metrics)
    torch.testing.assert_close(
        first.module.network.state_dict(), second.module.network.state_dict()
    )


def test_format_4_checkpoint_predicts_scores_and_resumes(cli):
    checkpoint_path = Path(__file__).parents[1] / "migrations/stored/format4_table.ckpt"
    shutil.copy(checkpoint_path.with_suffix(".csv"), ".")
    rows = read_csv_rows("format4_table.csv")
    columns = adactflow.load(checkpoint_path).predict("format4_table.csv")
    assert columns["prediction"].tolist() == [row["old_prediction"] for row in rows]
    expected = [float(row["old_probability"]) for row in rows]
    assert columns["probability_true"] == pytest.approx(expected, abs=1e-6)
    test_loss = cli("test --ckpt_path", checkpoint_path).scores["test_loss"]
    assert test_loss == pytest.approx(0.52031, rel=1e-4)
    resumed = cli("fit --trainer.max_epochs 3 --ckpt_path", checkpoint_path)
    assert resumed.scores["test_loss"] == pytest.approx(test_loss, rel=0.2)
