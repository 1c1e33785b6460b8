"""Commands and assertions for tests that compare whole runs."""

import torch

from tests.commands import load_run_model

# The test split has 41 rows, so its last batch has one row for several ranks.
HOUSES_FLAGS = (
    "--config table --data.path houses.csv --data.target price --data.batch_size 40 "
    "--trainer.max_epochs 3 --trainer.precision 64 --trainer.accelerator cpu"
)
# The training split then has 144 rows, whose batches divide evenly among two or three ranks.
ADAM_FLAGS = (
    f"{HOUSES_FLAGS} --model.optimizer adam --model.backbone mlp --model.backbone_args.hidden [8] "
    "--data.val_fraction 0.11 --data.batch_size 36"
)


def assert_close_in_float64(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


def assert_same_last_weights(run, expected_run):
    actual = load_run_model(run).state_dict()
    assert_close_in_float64(actual, load_run_model(expected_run).state_dict())
