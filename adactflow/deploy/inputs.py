"""Convert new data to the inputs of a trained model."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from adactflow.data import arrays
from adactflow.data.images import discovery
from adactflow.data.images.decoding import ImageDecoder, LazyImageArray
from adactflow.data.images.reading import read_image as read_image
from adactflow.data.listing import list_files
from adactflow.data.metadata import Description
from adactflow.data.tabular.encoder import ColumnCoverage, TableEncoder
from adactflow.data.tabular.pipeline import read_new_table
from adactflow.data.tabular.schema import DecodedTable, decode_column, match_columns
from adactflow.data.tabular.sources import TableSource, open_table
from adactflow.errors import UsageError


class PredictionInputs(NamedTuple):
    samples: Any  # an array, or images that are decoded when they are indexed
    image_names: list[str] | None = None  # as the user wrote them
    notes: Sequence[str] = ()  # report skipped rows and files to the user
    coverage: Sequence[ColumnCoverage] = ()  # of the columns with missing or unseen values


def read_inputs(
    data: Any,
    description: Description,
    encoder: TableEncoder,
    decimal: str | None = None,
    sheet: str | None = None,
) -> PredictionInputs:
    """Read `data`, in any form that `Predictor.predict` takes, for the model of `description`."""
    if isinstance(data, str | os.PathLike):
        data = Path(data).expanduser()
    if description.columns:
        source = open_table(data, [schema.name for schema in encoder.schemas], sheet)
        table, notes = decode_table(source, description, encoder, decimal)
        features = encoder.encode(table, slice(None), description.input_dtype)
        return PredictionInputs(features, notes=notes, coverage=encoder.measure_coverage(table))
    takes_images = description.takes_image_files
    if isinstance(data, Path) and (data.suffix.lower() == ".npz" or not takes_images):
        data = arrays.read_npz_inputs(data)
    if not takes_images:
        samples = arrays.normalize_inputs(np.asarray(data), "the data")
        _check_array(samples, description)
        return PredictionInputs(samples)
    if isinstance(data, Path):
        inputs = _list_image_files(data, sheet)
    else:
        inputs = _collect_images(data, description)
    return inputs._replace(
        samples=LazyImageArray(inputs.samples, ImageDecoder.from_description(description))
    )


def decode_table(
    source: TableSource, description: Description, encoder: TableEncoder, decimal: str | None = None
) -> tuple[DecodedTable, list[str]]:
    """Return the input columns of `source` by name, and notes on the rows that were skipped."""
    schemas = match_columns(encoder.schemas, source, include_targets=False)
    # The label of a footer row can be in one of the first two columns, even an unused one.
    label_positions = range(0 if source.is_typed else min(source.column_count, 2))
    table = read_new_table(
        source, schemas, description.classes, description.decimal, decimal, label_positions
    )
    return {schema.name: decode_column(schema, table) for schema in schemas}, table.notes


def _check_array(samples: NDArray[Any], description: Description) -> None:
    expected_shape = tuple(description.input_shape)
    if samples.shape[1:] != expected_shape:
        raise UsageError(
            f"The model takes samples of shape {expected_shape}, not {samples.shape[1:]}."
        )
    if description.pixels and samples.dtype != np.uint8:
        raise UsageError(f"The model takes 8-bit images, not {samples.dtype}; convert to uint8.")


def _list_image_files(path: Path, sheet: str | None) -> PredictionInputs:
    """List the images that `path` stands for: a directory, one image, or a table of paths."""
    if path.is_dir():
        image_paths, notes = discovery.select_images(list_files(path))
        if not image_paths:
            raise UsageError(f"{path} contains no images.")
        names = [Path(image_path).relative_to(path).as_posix() for image_path in image_paths]
        return PredictionInputs(np.array(image_paths, object), names, notes)
    if path.name.lower().endswith(
        discovery.UNSUPPORTED_IMAGE_EXTENSIONS
    ) or discovery.is_image_file(str(path)):
        return PredictionInputs(np.array([str(path)], object), [path.name])
    _, names, paths = discovery.read_path_column(open_table(path, sheet=sheet), path.parent)
    return PredictionInputs(
        discovery.select_image_paths(paths, np.arange(len(paths)), str(path)), names
    )


def _collect_images(data: Any, description: Description) -> PredictionInputs:
    """Collect one image, an array of images, or an iterable of paths, PIL images and arrays."""
    images = _split_images(data, description)
    if not images:
        raise UsageError("The data contains no images.")
    sources = np.fromiter(map(_convert_to_image_source, images), object)
    has_only_paths = all(isinstance(source, str) for source in sources)
    return PredictionInputs(sources, list(map(os.fspath, images)) if has_only_paths else None)


def _split_images(data: Any, description: Description) -> list[Any]:
    if isinstance(data, Image.Image):
        return [data]
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise UsageError(
            f"Cannot read a {type(data).__name__} as images; pass paths, PIL images or arrays."
        )
    if not hasattr(data, "shape"):
        return list(data)
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":  # paths, or images of different sizes
        return list(array.ravel())
    if array.ndim == 4:
        return list(arrays.move_channels_first(array).transpose(0, 2, 3, 1))
    is_batch = array.ndim == 3 and _is_grayscale_batch(array.shape, description.input_shape)
    return list(array) if is_batch else [array]


def _is_grayscale_batch(shape: tuple[int, ...], input_shape: list[int]) -> bool:
    """Return whether a 3-D `shape` is (images, height, width), and not one image with channels."""
    if shape[0] == input_shape[0] == 3:
        return False
    return list(shape[1:]) == input_shape[1:] or shape[2] not in arrays.IMAGE_CHANNEL_COUNTS


def _convert_to_image_source(image: Any) -> Any:
    if isinstance(image, str | os.PathLike):
        return str(Path(image).expanduser())
    if not isinstance(image, Image.Image):
        return np.asarray(image)
    read_image(image)  # PIL loads lazily, and two threads that share an image would race
    return image
