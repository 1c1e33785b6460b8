"""Augment a whole batch of images on its device, and transform any keypoints with them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from adactflow.data.batches import Batch
from adactflow.data.metadata import Description

MAX_SHIFT_FRACTION = 1 / 16  # of the height or the width
# Keypoint datasets are small and their targets move with the image, so they also zoom and rotate.
MAX_LOG_ZOOM = 0.15
MAX_ROTATION = math.radians(15)


def describe_augmentation(description: Description) -> str:
    transforms = "shifted, zoomed and rotated" if description.keypoints else "shifted"
    return f"Training images are {transforms} (data.augment)."


def augment_batch(batch: Batch, description: Description) -> Batch:
    images, targets = batch
    if description.keypoints:
        return augment_with_keypoints(images, targets)
    return shift_images(images), targets


def shift_images(images: Tensor) -> Tensor:
    """Shift each image by whole pixels, with reflection padding."""
    count, channels, height, width = images.shape
    y = _draw_shifted_indices(count, height, images.device)
    x = _draw_shifted_indices(count, width, images.device)
    image_offsets = torch.arange(count, device=images.device)[:, None, None] * height
    pixel_indices = ((image_offsets + y[..., None]) * width + x[:, None]).flatten()
    pixels = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, pixel_indices)
    return pixels.view(count, height, width, channels).permute(0, 3, 1, 2)


def augment_with_keypoints(images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Apply a random affine transform to each image and to its keypoints.

    `targets` holds (x, y) pairs as fractions of the image, and then its original width and height.
    """
    zoom, rotation, shift_x, shift_y = 2 * torch.rand(4, len(images), device=images.device) - 1
    scale, angle = (MAX_LOG_ZOOM * zoom).exp(), MAX_ROTATION * rotation
    cos, sin = angle.cos() * scale, angle.sin() * scale
    # The rotation applies in the original aspect ratio, which stretching may have changed.
    aspect = (targets[:, -1] / targets[:, -2]).to(cos)
    matrix = torch.stack([cos, -sin * aspect, sin / aspect, cos], 1).view(-1, 2, 2)
    offset = 2 * MAX_SHIFT_FRACTION * torch.stack([shift_x, shift_y], 1)[..., None]
    grid = F.affine_grid(torch.cat([matrix, offset], 2), list(images.shape), align_corners=False)
    images = F.grid_sample(images.to(grid), grid, padding_mode="border", align_corners=False)

    # Unlike `solve`, `solve_ex` does not synchronize with the device.
    points = 2 * targets[:, :-2].unflatten(1, (-1, 2)).mT - 1
    points = (torch.linalg.solve_ex(matrix.to(points), points - offset).result.mT + 1) / 2
    return images, torch.cat([points.flatten(1), targets[:, -2:]], 1)


def _draw_shifted_indices(count: int, length: int, device: torch.device) -> Tensor:
    """Return `count` randomly shifted copies of `arange(length)`, reflected at both ends."""
    max_shift = round(MAX_SHIFT_FRACTION * length)
    shifts = torch.randint(-max_shift, max_shift + 1, (count, 1), device=device)
    indices = (torch.arange(length, device=device) + shifts).abs()
    return length - 1 - (length - 1 - indices).abs()
