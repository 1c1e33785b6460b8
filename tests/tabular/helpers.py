"""Helpers that write tables in the working directory, and read them as a model does."""

import numpy as np
import openpyxl
import pandas as pd

from adactflow.data import Table
from adactflow.data.tabular.encoder import TableEncoder
from adactflow.deploy.inputs import read_inputs

INDICES = np.arange(60)
TARGETS = INDICES / 7


def write_csv(path="train.csv", delimiter=",", **columns):
    pd.DataFrame(columns).to_csv(path, sep=delimiter, index=False)
    return path


def write_workbook(**columns):
    book = openpyxl.Workbook()
    book.active.append(list(columns))
    for row in zip(*columns.values(), strict=True):
        book.active.append(row)
    book.save("train.xlsx")
    return "train.xlsx"


def describe_table(data, **options):
    """Return the description of a training table whose target is the column "y"."""
    return Table(data, "y", **options).description


def encode_new_data(description, data, decimal=None):
    """Return the features of `data` for a model with `description`."""
    encoder = TableEncoder.from_stored(description.columns)
    return read_inputs(data, description, encoder, decimal).samples


def assert_same_splits(actual, expected):
    np.testing.assert_equal(actual.splits, expected.splits)
