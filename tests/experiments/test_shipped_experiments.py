"""Run every shipped experiment on tiny data."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from adactflow.run.config.sources import find_shipped_configs
from tests.commands import QUICK_RUN_FLAGS, read_csv_rows

PRICE_FLAGS = "--data.path houses.csv --data.target price"
GRADE_FLAGS = "--data.path houses.csv --data.target grade"
IMAGE_FLAGS = "--data Arrays --data.path images.npz"
TEXT_FLAGS = (
    "--data.path houses.csv --data.context_length 16 --data.batch_size 4 "
    "--trainer.limit_train_batches 2"
)
# For each experiment, the config that it is stacked on and the flags that override it.
BASE_CONFIG_AND_FLAGS = {
    **dict.fromkeys(("concrete", "wine", "twod", "superconductors"), ("paper", PRICE_FLAGS)),
    **dict.fromkeys(("gongtrn", "covertype"), ("paper", GRADE_FLAGS)),
    "image_default": ("images", IMAGE_FLAGS),
    "pose": ("digits", "--data.path joints.csv --activations relu"),
    "regression": ("digits", f"{PRICE_FLAGS} --activations relu"),
    "saaf": ("experiments/regression", PRICE_FLAGS),
    "shapes": ("rosenbrock", ""),
    "small_vgg": ("images", IMAGE_FLAGS),
    "text_baselines": ("text", TEXT_FLAGS),
}
EXPERIMENT_PATHS = {name: path for name, path in find_shipped_configs().items() if "/" in name}


@pytest.mark.parametrize("name", sorted(EXPERIMENT_PATHS))
def test_experiment_runs_all_variants_without_error(cli, name, table, photos, no_figures):
    np.savez("images.npz", np.ones((40, 8, 8, 3), np.uint8), np.arange(40) % 2)
    lines = [f"{path},3,4" for path in photos.glob("*/*.png")]
    Path("joints.csv").write_text("\n".join(["image,x,y", *lines]))
    base_config, flags = BASE_CONFIG_AND_FLAGS[name.removeprefix("experiments/")]
    command = f"compare --config {base_config} --config {name} {flags}"
    cli(command, *QUICK_RUN_FLAGS, "--folds 1 --seeds 1 --jobs 1 --output comparison")

    variants = yaml.safe_load(EXPERIMENT_PATHS[name].read_text()).get("variants", ["relu"])
    errors = {row["variant"]: row["error"] for row in read_csv_rows("comparison/results.csv")}
    assert errors == dict.fromkeys(variants, "")
