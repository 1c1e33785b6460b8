"""Read one image at its full bit depth, with its EXIF orientation applied."""

import contextlib
import functools
import os
import struct
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from adactflow.errors import UsageError

MAX_PIXEL_COUNT = 80_000_000
# Pillow supports more, but it would run Ghostscript for EPS, and some formats accept any file.
PILLOW_FORMATS = "JPEG PNG TIFF WEBP AVIF GIF BMP DIB PPM JPEG2000 PSD QOI PCX TGA".split()  # noqa: SIM905
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
HEADER_SIZE = 64
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_SIGNATURE = b"\xff\xd8\xff"
PNG_SIGNATURE = b"\x89PNG"
PNG_BIT_DEPTH_OFFSET = 24
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs")
GENERIC_HEIF_BRANDS = (b"mif1", b"msf1")
# What Pillow, tifffile and imagecodecs raise for a corrupt file, besides OSError and struct.error.
DECODE_ERRORS = (EOFError, SyntaxError, ValueError, RuntimeError, LookupError, ArithmeticError)


ImageSize = tuple[int, int]  # height and width
ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]
# A Pillow image with up to 8 bits per sample, or else a (height, width, 1 to 4 channels) array.
DecodedImage = Image.Image | NDArray[Any]


def read_image(source: ImageSource, min_size: int | None = None) -> tuple[DecodedImage, ImageSize]:
    """Return the image and its full size. A JPEG may be decoded smaller, down to `min_size`."""
    name = get_image_name(source)
    if isinstance(source, np.ndarray):
        return _normalize_array(source, name)
    with _translate_errors(name):
        if isinstance(source, Image.Image):
            return _normalize_pillow_image(source.copy(), _get_upright_size(source), name)
        with Path(source).open("rb") as file:
            if (values := _read_high_bit_depth(file, name)) is not None:
                return _normalize_array(values, name)
            image = _open_with_pillow(file, name)
            size = _get_upright_size(image)
            image.draft(None, None if min_size is None else (min_size, min_size))
            return _normalize_pillow_image(image, size, name)


def read_image_size(source: ImageSource) -> ImageSize:
    """Return the size after the EXIF rotation, from the file's header alone if possible."""
    if isinstance(source, str | os.PathLike):
        name = get_image_name(source)
        with _translate_errors(name), Path(source).open("rb") as file:
            if not _peek_header(file).startswith(TIFF_SIGNATURES):  # Pillow cannot open every TIFF.
                return _get_upright_size(_open_with_pillow(file, name))
    return read_image(source)[1]


def has_image_content(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():  # Opening a named pipe would block.
            with Path(path).open("rb") as file:
                # Without the `heic` extra, a HEIC file must cause an error and not be skipped.
                return _is_heic(_peek_header(file)) or bool(read_image_size(path))
    return False


def has_jpeg_signature(path: str) -> bool:
    with _translate_errors(path), Path(path).open("rb", buffering=0) as file:
        return file.read(len(JPEG_SIGNATURE)) == JPEG_SIGNATURE


def get_image_name(source: ImageSource) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return getattr(source, "filename", None) or "an image"


def _peek_header(file: BufferedReader) -> bytes:
    return file.peek(HEADER_SIZE)[:HEADER_SIZE]


def _is_heic(header: bytes) -> bool:
    brand = header[8:12] if header[4:8] == b"ftyp" else b""
    is_avif = b"avif" in header or b"avis" in header
    return brand in HEIC_BRANDS or (brand in GENERIC_HEIF_BRANDS and not is_avif)


@functools.cache
def _find_available_formats() -> list[str]:
    Image.init()
    return [name for name in PILLOW_FORMATS if name in Image.OPEN]


def _open_with_pillow(file: BufferedReader, name: str) -> Image.Image:
    formats = _find_available_formats()
    if _is_heic(_peek_header(file)):
        try:
            import pillow_heif  # It is optional, because its wheels are under the GPL.
        except ImportError as error:
            raise UsageError(
                f"Reading the HEIC file {name} needs the extra adactflow[heic]. Install that, or "
                "its package pillow-heif."
            ) from error
        if "HEIF" not in Image.OPEN:
            pillow_heif.register_heif_opener()
        formats = ["HEIF"]
    image = Image.open(file, formats=formats)
    _check_pixel_count(image.width * image.height, name)
    return image


def _get_upright_size(image: Image.Image) -> ImageSize:
    # Pillow applies the orientation to a TIFF's size, but not to that of other formats.
    is_transposed = image.format != "TIFF" and _get_orientation(image) in TRANSPOSING_ORIENTATIONS
    return image.size if is_transposed else image.size[::-1]


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _normalize_pillow_image(
    image: Image.Image, size: ImageSize, name: str
) -> tuple[DecodedImage, ImageSize]:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # `Image.convert` would clip these modes to 8 bits.
        return _normalize_array(np.asarray(image), name)
    return image, size


def _normalize_array(values: NDArray[Any], name: str) -> tuple[DecodedImage, ImageSize]:
    """Validate an array whose channel axis is first, last or absent."""
    if values.ndim == 3 and values.shape[2] > 4 >= values.shape[0]:
        values = values.transpose(1, 2, 0)
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim != 3 or values.shape[2] > 4 or not values.size or values.dtype.kind not in "uif":
        raise UsageError(
            f"Cannot read {name} as one grayscale or RGB image: it holds {values.dtype} of shape "
            f"{values.shape}. Split a stack into files, or put more bands in an .npz file."
        )
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UsageError(f"Some pixels of {name} are NaN or infinite. Fill them, or remove it.")
    size = values.shape[0], values.shape[1]
    if values.dtype == np.uint8:
        return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values), size
    return values, size


def _read_high_bit_depth(file: BufferedReader, name: str) -> NDArray[Any] | None:
    """Decode a TIFF or PNG with over 8 bits, of which Pillow keeps only 8 in color images."""
    header = _peek_header(file)
    if header.startswith(TIFF_SIGNATURES):
        try:
            return _read_high_bit_depth_tiff(file, name)
        except TypeError as error:  # tifffile does not validate the type or the count of a tag
            raise ValueError("Invalid TIFF tag.") from error
    if not header.startswith(PNG_SIGNATURE) or header[PNG_BIT_DEPTH_OFFSET] != 16:
        return None
    import imagecodecs

    orientation = _get_orientation(_open_with_pillow(file, name))
    file.seek(0)
    return _apply_orientation(imagecodecs.png_decode(file.read()), orientation)


def _read_high_bit_depth_tiff(file: BufferedReader, name: str) -> NDArray[Any] | None:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        is_grayscale_or_rgb = page.photometric <= tifffile.PHOTOMETRIC.RGB
        if page.dtype in (np.uint8, np.bool_) or not is_grayscale_or_rgb:
            file.seek(0)
            return None
        series = tiff.series[0]
        _check_pixel_count(series.size // page.samplesperpixel, name)
        values = series.asarray()
        if values.ndim == 3 and series.axes.endswith("YX"):
            values = values.transpose(1, 2, 0)
        if values.ndim == 3 and values.shape[2] in (2, 4) and not any(page.extrasamples):
            raise UsageError(
                f"{name} has {values.shape[2]} bands, none of which is alpha. Keep one or three, "
                "or put them in an .npz file."
            )
        return _apply_orientation(values, page.tags.valueof("Orientation", 1))


def _apply_orientation(values: NDArray[Any], exif_orientation: int) -> NDArray[Any]:
    if exif_orientation in TRANSPOSING_ORIENTATIONS:
        values = values.swapaxes(0, 1)
    flipped_axes = [(), (1,), (0, 1), (0,)][(max(exif_orientation, 1) - 1) % 4]
    return np.flip(values, flipped_axes)


def _check_pixel_count(pixel_count: int, name: str) -> None:
    if pixel_count > MAX_PIXEL_COUNT:
        raise _create_size_error(name)


def _create_size_error(name: str) -> UsageError:
    return UsageError(f"{name} exceeds the limit of {MAX_PIXEL_COUNT:,} pixels. Downscale it.")


@contextlib.contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Image.DecompressionBombError as error:
        raise _create_size_error(name) from error
    except (OSError, struct.error, *DECODE_ERRORS) as error:
        reason = getattr(error, "strerror", None) or "damaged, or not an image"
        raise UsageError(f"Cannot read {name} ({reason}). Replace or remove it.") from error
