"""Convert images of any size and bit depth to the array that a model takes."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from adactflow.data.images import reading
from adactflow.data.images.reading import DecodedImage, ImageSize, ImageSource
from adactflow.data.images.transforms import ImageTransform, crop_center
from adactflow.data.metadata import Description
from adactflow.errors import UsageError, format_list

# For smaller images, threads lose more time to the GIL than they gain in decoding.
MIN_THREADED_PIXEL_COUNT = 128 * 128
COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16)


@dataclasses.dataclass(frozen=True)
class ImageDecoder:
    """The settings that determine an image's array. A checkpoint's `Description` stores them."""

    size: ImageSize
    keeps_proportions: bool = True  # whether images are padded rather than stretched
    interpolation: str = "bilinear"
    value_scales: dict[str, float] = dataclasses.field(default_factory=dict)
    is_8_bit: bool = True  # If false, the array is float32, which keeps faint detail.
    channel_count: int = 3  # or 1
    crop_pct: float | None = None  # If set, images are cropped to their center, and not padded.

    @classmethod
    def from_description(cls, description: Description) -> Self:
        channel_count, height, width = description.input_shape
        return cls(
            (height, width),
            description.keeps_proportions,
            description.interpolation,
            description.value_scales,
            description.pixels,
            channel_count,
            description.crop_pct,
        )

    def allocate_array(self, image_count: int) -> NDArray[Any]:
        """Return an uninitialized NCHW array with a channels-last memory layout."""
        dtype = np.uint8 if self.is_8_bit else np.float32
        return np.empty((image_count, *self.size, self.channel_count), dtype).transpose(0, 3, 1, 2)

    def decode_images(self, sources: NDArray[Any], thread_count: int | None = None) -> NDArray[Any]:
        """Return an NCHW array of `sources`, with any transparency composited on white."""
        images = self.allocate_array(len(sources))
        outputs = images.transpose(0, 2, 3, 1)
        if (
            len(sources)
            and np.prod(reading.read_image_size(sources[0])) >= MIN_THREADED_PIXEL_COUNT
        ):
            with ThreadPoolExecutor(thread_count or torch.get_num_threads()) as pool:
                list(pool.map(self.decode_into, outputs, sources))
        else:
            for output, source in zip(outputs, sources, strict=True):
                self.decode_into(output, source)
        return images

    def compute_frames(self, image_sizes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the array's origin and extent, as (x, y) in the pixels of each original image."""
        offsets, resized_sizes = self._compute_placement(image_sizes)
        origins = -offsets * (image_sizes / resized_sizes)
        # With this order of operations, a stretched image's extent is exactly its size.
        extents = image_sizes * (self.size / resized_sizes)
        return origins[:, ::-1], extents[:, ::-1]

    def _compute_placement(self, image_sizes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each resized image's (top, left) offset in the array, and its (height, width)."""
        zoom = np.divide(self.size, image_sizes)
        if self.keeps_proportions:
            zoom = zoom.min(-1, keepdims=True)
        resized_sizes = np.maximum(np.rint(image_sizes * zoom), 1).astype(int)
        return (self.size - resized_sizes) // 2, resized_sizes

    def decode_into(
        self, output: NDArray[Any], source: ImageSource, crop: ImageTransform | None = None
    ) -> None:
        """Fill an HWC array. `crop` maps the full-resolution image to `size`, in any other way."""
        if crop is None and self.crop_pct is not None:
            crop = functools.partial(
                crop_center,
                size=self.size,
                crop_pct=self.crop_pct,
                interpolation=self.interpolation,
            )
        if crop is not None:
            image, _ = reading.read_image(source)
            output[:] = self._transform_image(image, crop, reading.get_image_name(source))
            return
        image, size = reading.read_image(source, 2 * max(self.size))
        if size == self.size:
            output[:] = self._resize_image(image, size, reading.get_image_name(source))
            return
        (top, left), (height, width) = self._compute_placement(np.array(size))
        resized = self._resize_image(image, (height, width), reading.get_image_name(source))
        if (height, width) != self.size:
            # Padding with the mean color creates no strong edge, at any bit depth.
            output[:] = resized.mean((0, 1), np.float64)
        output[top : top + height, left : left + width] = resized

    def _resize_image(self, image: DecodedImage, size: ImageSize, name: str) -> NDArray[Any]:
        resampling = Image.Resampling[self.interpolation.upper()]
        resize = functools.partial(Image.Image.resize, size=size[::-1], resample=resampling)
        return self._transform_image(image, resize, name)

    def _transform_image(
        self, image: DecodedImage, resize: ImageTransform, name: str
    ) -> NDArray[Any]:
        scale = _get_value_scale(image, self.value_scales, name)
        if isinstance(image, np.ndarray):
            values = _scale_values(image, scale)
            if not self.is_8_bit:
                planes = map(Image.fromarray, values.transpose(2, 0, 1))
                return np.dstack([np.asarray(resize(plane)) for plane in planes])
            image, _ = reading.read_image(values.clip(0, 255).astype(np.uint8))
        assert isinstance(image, Image.Image)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        image = image.convert("RGB" if self.channel_count == 3 else "L")
        return np.atleast_3d(np.asarray(resize(image)))


class LazyImageArray:
    """An array-like of images that decodes only the rows that are indexed."""

    def __init__(self, sources: NDArray[Any], decoder: ImageDecoder) -> None:
        self.sources = sources
        self.decoder = decoder
        self.shape = (len(sources), decoder.channel_count, *decoder.size)

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, indices: Any) -> NDArray[Any]:
        return self.decoder.decode_images(self.sources[indices])


def fit_value_scales(images: Iterable[DecodedImage]) -> dict[str, float]:
    """Return a factor for each dtype that maps `images` to 0 to 255, or {} if all are 8-bit.

    A dtype does not determine the range: 16-bit files often hold 12 bits, and floats have no
    range. A factor for each image would erase the differences in brightness.
    """
    max_by_dtype: dict[str, float] = {}
    for image in images:
        max_value = 255.0
        if isinstance(image, np.ndarray):
            colors = _drop_alpha(image)
            max_value = max(float(colors.max()), -float(colors.min()))
        dtype_name = _get_dtype_name(image)
        max_by_dtype[dtype_name] = max(max_by_dtype.get(dtype_name, 0), max_value)
    if max_by_dtype.keys() <= {"uint8"}:
        return {}
    return {name: _choose_scale(name, value) for name, value in sorted(max_by_dtype.items())}


def _choose_scale(dtype_name: str, max_value: float) -> float:
    if dtype_name == "float" and max_value < 2:  # Resampling leaves values slightly above 1.
        return 255.0
    return 256 / next((2**bits for bits in COMMON_BIT_DEPTHS if max_value < 2**bits), max_value)


def _get_value_scale(image: DecodedImage, value_scales: Mapping[str, float], name: str) -> float:
    value_scales = value_scales or {"uint8": 1.0}
    dtype_name = _get_dtype_name(image)
    if dtype_name in value_scales:
        return value_scales[dtype_name]
    # Integers that need over 12 bits are assumed to use 16. Smaller ones have an unknown range.
    is_scalable = dtype_name not in ("uint8", "float") and "uint8" in value_scales
    if is_scalable and np.min(image) >= 0 and 2**12 <= np.max(image) < 2**16:  # type: ignore[arg-type]
        return 2.0**-8
    raise UsageError(
        f"The pixels of {name} are {dtype_name}, but those of the training images are "
        f"{format_list(list(value_scales))}. Convert it to their dtype and range."
    )


def _scale_values(values: NDArray[Any], scale: float) -> NDArray[np.float32]:
    """Return one or three scaled channels, with any transparency composited on white."""
    colors = (_drop_alpha(values) * np.float64(scale)).astype(np.float32)
    if values.shape[2] in (1, 3):
        return colors
    alpha = (values[..., -1:] / (values[..., -1].max() or 1)).astype(np.float32)
    return alpha * colors + (1 - alpha) * 255


def _drop_alpha(values: NDArray[Any]) -> NDArray[Any]:
    return values[..., :3] if values.shape[2] > 2 else values[..., :1]


def _get_dtype_name(image: DecodedImage) -> str:
    if not isinstance(image, np.ndarray):
        return "uint8"
    return "float" if image.dtype.kind == "f" else image.dtype.name
