"""Predict class labels, targets in their original units, or the continuation of a prompt.

Pickles name this module's classes, so their names and its path are stable.
"""

import functools
import math
import os
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from adactflow import distributed
from adactflow.data.images import reading
from adactflow.data.metadata import Description
from adactflow.data.tabular.encoder import TableEncoder
from adactflow.data.tabular.errors import suggest_options
from adactflow.deploy.generation import TextGenerator, read_prompt
from adactflow.deploy.inputs import PredictionInputs, read_inputs
from adactflow.errors import UsageError, format_list
from adactflow.plugins import protocols
from adactflow.progress import ProgressLine, use_progress_prefix
from adactflow.tasks.base import SupervisedModule
from adactflow.tasks.factory import load_task
from adactflow.threads import map_on_threads

MAX_BATCH_ELEMENTS = 2**20
MAX_BATCH_SIZE = 2048
# Matrix multiplication rounds differently in the rows that do not fill a block. Padding a batch
# to a multiple of this size makes a row's prediction independent of the batch size.
MATMUL_BLOCK_ROWS = 64


class Inference(nn.Module):
    """Maps inputs to class probabilities or to targets, both in their original units."""

    def __init__(self, trained: SupervisedModule) -> None:
        super().__init__()
        assert trained.description is not None
        self.trained = trained
        self.description = trained.description

    def forward(self, inputs: Tensor) -> Tensor:
        return self.trained.compute_predictions(self.trained(inputs))


class Predictor:
    """A trained model with its preprocessing, as `load` returns it.

    Attributes:
        module: An nn.Module that maps inputs in their original units to probabilities or targets.

    Example:
        >>> prices = adactflow.load(run.checkpoint).predict(table)["prediction"]
    """

    def __init__(self, trained: SupervisedModule) -> None:
        self.module = Inference(trained).eval()
        self.description = self.module.description
        self.encoder = TableEncoder.from_stored(self.description.columns)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module}  # the other attributes are derived from it

    def __setstate__(self, state: dict[str, Any]) -> None:
        Predictor.__init__(self, state["module"].trained)

    def predict(
        self, data: Any, decimal: str | None = None, sheet: str | None = None
    ) -> dict[str, NDArray[Any]]:
        """Predict for new data.

        Args:
            data: A file, a data frame, a mapping of columns, one record, a list of records, or an
                array. For an image model, also a directory, or one or more paths, PIL images and
                arrays of any size.
            decimal: A table's decimal separator, if its cells are ambiguous.
            sheet: The sheet to read from a workbook that has several.

        Returns:
            Columns by name, such as "prediction", with a row for each row of `data`, in order.
        """
        with suggest_options("decimal", "sheet"):
            inputs = self.read_inputs(data, decimal, sheet)
        _warn_about_inputs(inputs)
        return self._format_columns(inputs, self._compute_outputs(inputs, slice(None)))

    def predict_outputs(self, data: Any) -> NDArray[np.float64]:
        """Return the class probabilities or the targets for `data` as one array."""
        inputs = self.read_inputs(data)
        _warn_about_inputs(inputs)
        return self._compute_outputs(inputs, slice(None))

    def read_inputs(
        self, data: Any, decimal: str | None = None, sheet: str | None = None
    ) -> PredictionInputs:
        """Read and preprocess `data`. The arguments are those of `predict`."""
        return read_inputs(data, self.description, self.encoder, decimal, sheet)

    def predict_on_all_ranks(self, inputs: PredictionInputs) -> dict[str, NDArray[Any]]:
        """Return the columns of `predict`. This is a collective: each rank computes one shard."""
        with use_progress_prefix("" if distributed.get_rank() == 0 else None):
            local_outputs = self._compute_outputs(
                inputs, distributed.get_shard_slice(len(inputs.samples))
            )
        return self._format_columns(inputs, np.concatenate(distributed.all_gather(local_outputs)))

    def _compute_outputs(self, inputs: PredictionInputs, rows: slice) -> NDArray[np.float64]:
        start, stop, _ = rows.indices(len(inputs.samples))
        if preferred_size := protocols.get_batch_rows(self.module.trained.network):
            block_size = MATMUL_BLOCK_ROWS
            batch_size = max(preferred_size // block_size, 1) * block_size
        else:
            block_size = 1
            batch_size = MAX_BATCH_ELEMENTS // math.prod(self.description.input_shape)
            batch_size = min(max(batch_size, 1), MAX_BATCH_SIZE)
        outputs = np.empty((stop - start, self.description.outputs))
        device = self.module.trained.device

        def predict_batch(offset: int) -> int:
            end = min(offset + batch_size, len(outputs))
            batch = torch.tensor(inputs.samples[start + offset : start + end], device=device)
            padding = batch[:1].expand(-len(batch) % block_size, *batch.shape[1:])
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                result = self.module(torch.cat([batch, padding]))
            outputs[offset:end] = result[: len(batch)].cpu().double()
            return end

        # The operators on rows of features are too short to share between threads.
        is_small = len(self.description.input_shape) == 1 and device.type == "cpu"
        map_batches = map_on_threads if is_small else map
        with ProgressLine() as progress:
            for end in map_batches(predict_batch, range(0, len(outputs), batch_size)):
                progress.update("Predicting", end / len(outputs))
        is_finite = np.isfinite(outputs).all(1)
        if not is_finite.all():
            row_number = start + is_finite.argmin() + 1
            raise UsageError(f"Row {row_number} gives a prediction that is not finite; check it.")
        return outputs

    def _format_columns(
        self, inputs: PredictionInputs, outputs: NDArray[Any]
    ) -> dict[str, NDArray[Any]]:
        columns = {} if inputs.image_names is None else {"image": np.array(inputs.image_names)}
        if self.description.multilabel:
            names = [f"prediction_{label}" for label in self.description.classes or ()]
            columns |= zip(names, (outputs > 0.5).T.astype(np.int64), strict=True)
            outputs = outputs.astype(np.float32)
        elif self.description.classes is not None:
            columns["prediction"] = np.array(self.description.classes)[outputs.argmax(1)]
            outputs = outputs.astype(np.float32)
        elif self.description.keypoints:
            # Convert from fractions of the model's input to pixels of each original image.
            image_sizes = np.array(
                [reading.read_image_size(source) for source in inputs.samples.sources]
            )
            corners, extents = inputs.samples.decoder.compute_frames(image_sizes)
            keypoint_count = self.description.outputs // 2
            outputs = np.tile(corners, keypoint_count) + outputs * np.tile(extents, keypoint_count)
        return columns | dict(zip(get_output_names(self.description), outputs.T, strict=True))


class TextPredictor(Predictor):
    """A trained language model with its tokenizer, as `load` returns it.

    Attributes:
        module: An nn.Module that maps tokens to the probabilities of the token after each.
    """

    def predict(  # type: ignore[override]
        self, data: Any, max_new_tokens: int = 200, temperature: float = 0.8, seed: int = 0
    ) -> str | list[str]:
        """Continue a prompt. It and the continuation may be longer than the model's context.

        Args:
            data: A string, the `pathlib.Path` of a text file, or a list of those.
            max_new_tokens: The number of tokens to generate, unless the model ends the text sooner.
            temperature: The divisor of the logits. With 0, each token is the most probable one.
            seed: The seed for sampling each continuation.

        Returns:
            The continuation without the prompt, or a list of them.
        """
        is_list = isinstance(data, list | tuple)
        continuations = [
            self._generator.continue_prompt(read_prompt(prompt), max_new_tokens, temperature, seed)
            for prompt in (data if is_list else [data])
        ]
        return continuations if is_list else continuations[0]

    def read_inputs(
        self, data: Any, decimal: str | None = None, sheet: str | None = None
    ) -> PredictionInputs:
        raise UsageError("A language model takes a prompt to predict from, and no other data.")

    @functools.cached_property
    def _generator(self) -> TextGenerator:
        return TextGenerator(self.module.trained)


def create_predictor(trained: SupervisedModule) -> Predictor:
    assert trained.description is not None
    return TextPredictor(trained) if trained.description.is_text else Predictor(trained)


def _warn_about_inputs(inputs: PredictionInputs) -> None:
    for note in inputs.notes:
        warnings.warn(note, stacklevel=3)
    if low_coverage := [str(coverage) for coverage in inputs.coverage if coverage.is_low]:
        warnings.warn(
            f"In most of the {len(inputs.samples):,} rows, these columns have a missing value or "
            f"a level that was not seen in training: {format_list(low_coverage)}.",
            stacklevel=3,
        )


def get_output_names(description: Description) -> list[str]:
    """Return the name of each output column of `Predictor.module`."""
    if description.classes is not None:
        return [f"probability_{label}" for label in description.classes]
    if description.outputs == 1:
        return ["prediction"]
    return [f"prediction_{name}" for name in description.target_names or range(description.outputs)]


def load(path: str | os.PathLike[str], network: nn.Module | None = None) -> Predictor:
    """Load a checkpoint for predictions on the CPU. Nothing in the file is imported or run.

    Args:
        path: A checkpoint that `fit` wrote.
        network: If `fit` was given a network, one with the same architecture. It is copied.

    Returns:
        The model with its preprocessing. For a language model, that is a `TextPredictor`.

    Example:
        >>> prices = adactflow.load(run.checkpoint).predict(table)["prediction"]
    """
    return create_predictor(load_task(os.fspath(path), network))
