"""Crops and RandAugment for one Pillow image, through timm and torchvision."""

import dataclasses
import math
import re
from collections.abc import Callable

from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as TF

from adactflow.data.images.reading import ImageSize
from adactflow.data.metadata import Description
from adactflow.errors import UsageError

DEFAULT_CROP_PCT = 0.875
# timm's parser skips some invalid sections, and fails an assertion for others.
RAND_AUGMENT_PATTERN = re.compile(r"rand(-(m|n|mmax|inc)\d+|-(mstd|p)\d+(\.\d+)?)*")

ImageTransform = Callable[[Image.Image], Image.Image]


@dataclasses.dataclass(frozen=True)
class TransformConfig:
    """The arguments of `Images` that transform each image. That class documents them."""

    crop_scale: tuple[float, float] | None = None
    crop_pct: float | None = None
    rand_augment: str | None = None

    def __post_init__(self) -> None:
        if self.crop_scale is not None and not 0 < self.crop_scale[0] <= self.crop_scale[1] <= 1:
            raise UsageError(
                "crop_scale must be the minimum and the maximum fraction of the area, such as "
                f"[0.08, 1], got {list(self.crop_scale)}."
            )
        if self.crop_pct is not None and not 0 < self.crop_pct <= 1:
            raise UsageError(f"crop_pct must be above 0 and at most 1, got {self.crop_pct}.")
        if self.rand_augment is not None and not RAND_AUGMENT_PATTERN.fullmatch(self.rand_augment):
            raise UsageError(
                "rand_augment must be in timm's syntax, such as rand-m9-mstd0.5-inc1, got "
                f"{self.rand_augment!r}."
            )

    @property
    def is_random(self) -> bool:
        return self.crop_scale is not None or self.rand_augment is not None

    @property
    def center_crop_pct(self) -> float | None:
        """`crop_pct`, with the default that random crops imply."""
        return self.crop_pct or (None if self.crop_scale is None else DEFAULT_CROP_PCT)

    def check_unset(self, conflict: str, *names: str) -> None:
        """Raise if any of the settings `names`, by default all, is set."""
        for name in names or vars(self):
            if (value := getattr(self, name)) is not None:
                raise UsageError(f"{name} is {value}, but cannot work with {conflict}; remove it.")

    def check_matches(self, trained_on: Description) -> None:
        """Raise if these settings need another center crop than a checkpoint's."""
        if trained_on.crop_pct is None:
            self.check_unset("a checkpoint of uncropped images", "crop_scale", "crop_pct")
        elif self.crop_pct != trained_on.crop_pct:
            self.check_unset(f"the checkpoint's {trained_on.crop_pct}", "crop_pct")


def crop_center(
    image: Image.Image, size: ImageSize, crop_pct: float, interpolation: str
) -> Image.Image:
    """Resize `image` to cover `size / crop_pct`, and return its center, as timm does."""
    height, width = (math.floor(length / crop_pct) for length in size)
    covering_size = [
        max(height, width * image.height // image.width),
        max(width, height * image.width // image.height),
    ]
    return TF.center_crop(TF.resize(image, covering_size, InterpolationMode(interpolation)), size)


def create_random_crop(scale: tuple[float, float], description: Description) -> ImageTransform:
    """Return a transform that draws from Python's global generator."""
    from timm.data.transforms import RandomResizedCropAndInterpolation  # timm is slow to import.

    return RandomResizedCropAndInterpolation(
        description.input_shape[1:], scale, interpolation=description.interpolation
    )


def create_rand_augment(config: str, description: Description) -> ImageTransform:
    """Return a transform that draws from Python's and NumPy's global generators."""
    from timm.data.auto_augment import rand_augment_transform  # timm is slow to import.

    parameters = {
        "img_mean": tuple(map(round, description.input_mean)),  # fills the empty corners
        "interpolation": Image.Resampling[description.interpolation.upper()],
    }
    return rand_augment_transform(config, parameters)
