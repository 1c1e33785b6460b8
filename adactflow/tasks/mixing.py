"""Mixup and CutMix, through torchvision."""

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2

from adactflow.errors import UsageError


def mix_images(images: Tensor, mixup_alpha: float, cutmix_alpha: float) -> tuple[Tensor, float]:
    """Mix each image with the previous one. If both alphas are positive, one method is drawn.

    Returns:
        The mixed images, and the fraction of each that is its own. The rest is from
        `images.roll(1, 0)`.
    """
    if images.ndim != 4:
        raise UsageError(
            f"mixup_alpha and cutmix_alpha need images, but the inputs have shape "
            f"{tuple(images.shape[1:])}; remove them."
        )
    methods = (v2.MixUp, mixup_alpha), (v2.CutMix, cutmix_alpha)
    # A Python float would get the default dtype, in which bf16-true precision cannot sample.
    transforms = [method(alpha=np.float64(alpha)) for method, alpha in methods if alpha]
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    # With each image as its own class, the mixed labels are the fractions, and they are on the CPU.
    labels = torch.eye(len(images), dtype=torch.float64)
    mixed_images, fractions = v2.RandomChoice(transforms)(images, labels)
    return mixed_images, fractions[0, 0].item()
