"""The transforms of images and keypoints."""

import torch

from adactflow.data.images import augmentation


def test_shift_images_only_moves_pixels():
    image = torch.arange(32 * 32).view(1, 1, 32, 32)
    centers = augmentation.shift_images(image.expand(200, 3, -1, -1))[:, :, 2:-2, 2:-2]
    crops = image.unfold(2, 28, 1).unfold(3, 28, 1).reshape(-1, 28, 28)
    matches = (centers[:, None] == crops[None, :, None]).flatten(2).all(2)
    assert matches.any(1).all()
    assert matches.any(0).all()


def test_keypoints_follow_augmented_image():
    images = torch.zeros(50, 2, 64, 64)
    images[:, 0, 20:22, 24:26] = images[:, 1, 40:42, 36:38] = 1
    targets = torch.tensor([25 / 64, 21 / 64, 37 / 64, 41 / 64, 100, 200]).double().expand(50, -1)
    images, targets = augmentation.augment_with_keypoints(images, targets)
    pixel_centers = (torch.arange(64) + 0.5) / 64
    moments = torch.stack([(images.sum(axis) * pixel_centers).sum(2) for axis in (2, 3)], 2)
    centroids = moments / images.sum((2, 3))[..., None]
    points = targets[:, :4].view(50, 2, 2).float()
    assert (centroids - points).abs().max() < 0.004
    assert points.std(0).min() > 0.02
