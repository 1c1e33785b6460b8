"""The `tabm` package's network as an estimator. The package has no training loop of its own."""

import copy
import math
from typing import Any, Self

import numpy as np
import pandas as pd
import rtdl_num_embeddings
import tabm
import torch
import torch.nn.functional as F
from pandas.api.types import is_numeric_dtype
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, QuantileTransformer
from torch import Tensor

LEARNING_RATE, WEIGHT_DECAY = 2e-3, 3e-4
BATCH_SIZE = 128
BIN_COUNT, EMBEDDING_SIZE = 48, 16
VALIDATION_FRACTION = 0.2
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 16


class TabMEstimator:
    """`TabM.make` with piecewise-linear embeddings, trained by AdamW with early stopping."""

    def __init__(self, text_columns: list[str]) -> None:
        self.text_columns = text_columns

    def fit(self, x: pd.DataFrame, y: pd.Series) -> Self:
        torch.manual_seed(0)
        self.is_regression = is_numeric_dtype(y)
        if self.is_regression:
            self.mean, self.std = y.mean(), y.std()
            targets = torch.tensor(((y - self.mean) / self.std).to_numpy(np.float32))
        else:
            self.classes_, class_indices = np.unique(y, return_inverse=True)
            targets = torch.tensor(class_indices)
        train, val = train_test_split(
            np.arange(len(x)), test_size=VALIDATION_FRACTION, random_state=0
        )
        self._build_network(x.iloc[train])
        inputs = self._encode_inputs(x)
        optimizer = torch.optim.AdamW(
            self.network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY
        )
        best_loss, best_epoch, epoch = math.inf, 0, 0
        while epoch < best_epoch + MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            epoch += 1
            self.network.train()
            for rows in torch.tensor(train)[torch.randperm(len(train))].split(BATCH_SIZE):
                outputs = self._forward_members(inputs[rows])
                member_targets = targets[rows].repeat_interleave(self.network.k)
                optimizer.zero_grad()
                self._compute_loss(outputs.flatten(0, 1), member_targets).backward()
                torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
                optimizer.step()
            loss = self._compute_loss(self._average_members(inputs[val]), targets[val])
            if loss < best_loss:
                best_loss, best_epoch = loss.item(), epoch
                best_state = copy.deepcopy(self.network.state_dict())
        self.network.load_state_dict(best_state)
        return self

    def predict(self, x: pd.DataFrame) -> Any:
        return self._average_members(self._encode_inputs(x))[:, 0].numpy() * self.std + self.mean

    def predict_proba(self, x: pd.DataFrame) -> Any:
        return self._average_members(self._encode_inputs(x)).exp().numpy()

    def _build_network(self, x: pd.DataFrame) -> None:
        # The embeddings need more than one bin, so a column with two values is a category.
        numeric_columns = [c for c in x if c not in self.text_columns and x[c].nunique() > 2]
        other_columns = [c for c in x if c not in numeric_columns]
        self.numeric_count = len(numeric_columns)
        to_normal = QuantileTransformer(n_quantiles=len(x) // 30, output_distribution="normal")
        to_codes = OrdinalEncoder(
            handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-1
        )
        self.encoder = make_column_transformer(
            (make_pipeline(SimpleImputer(strategy="median"), to_normal), numeric_columns),
            (to_codes, other_columns),
        ).fit(x)
        numbers = self._encode_inputs(x)[:, : self.numeric_count]
        bins = rtdl_num_embeddings.compute_bins(numbers, BIN_COUNT)
        self.network = tabm.TabM.make(
            n_num_features=self.numeric_count,
            cat_cardinalities=[x[column].nunique() + 1 for column in other_columns],
            d_out=1 if self.is_regression else len(self.classes_),
            num_embeddings=rtdl_num_embeddings.PiecewiseLinearEmbeddings(
                bins, EMBEDDING_SIZE, activation=False, version="B"
            ),
        )

    def _encode_inputs(self, x: pd.DataFrame) -> Tensor:
        return torch.tensor(self.encoder.transform(x), dtype=torch.float32)

    def _forward_members(self, inputs: Tensor) -> Tensor:
        """Return (rows, members, outputs). Code 0 is for a missing or unseen level."""
        numbers, codes = inputs.tensor_split([self.numeric_count], 1)
        return self.network(numbers, codes.long() + 1 if codes.numel() else None)

    @torch.no_grad()
    def _average_members(self, inputs: Tensor) -> Tensor:
        """Return the mean target, or the logarithms of the mean probabilities."""
        self.network.eval()
        outputs = torch.cat([self._forward_members(rows) for rows in inputs.split(BATCH_SIZE)])
        return outputs.mean(1) if self.is_regression else outputs.softmax(2).mean(1).log()

    def _compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.is_regression:
            return F.mse_loss(outputs[:, 0], targets)
        return F.cross_entropy(outputs, targets)
