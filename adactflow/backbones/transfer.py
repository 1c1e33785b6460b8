"""Prepare a timm or torchvision model for transfer learning.

Pickled models name `ResizeHook` in this module, so its path and fields are stable.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.errors import UsageError, check_count
from adactflow.modules import freeze_running_statistics

HEAD_INIT_SCALE = 0.01

HeightWidth = tuple[int, int]


@dataclasses.dataclass
class ResizeHook:
    """A forward pre-hook that resizes images to `size`, and expands grayscale images to RGB."""

    size: HeightWidth | None
    interpolation: str
    stretch: bool  # Resize bilinearly without padding, which changes the aspect ratio.

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        x = inputs[0]
        if self.size is not None and x.shape[2:] != self.size:
            if self.stretch:
                is_downscaling = x.shape[3] > self.size[1]
                x = F.interpolate(x, self.size, mode="bilinear", antialias=is_downscaling)
            else:
                x = self._resize_and_pad(x, self.size)
        return x.expand(-1, 3, -1, -1) if x.shape[1] == 1 else x

    def _resize_and_pad(self, x: Tensor, size: HeightWidth) -> Tensor:
        scale = min(size[0] / x.shape[2], size[1] / x.shape[3])
        height, width = (max(round(scale * length), 1) for length in x.shape[2:])
        mode = "bilinear" if self.interpolation == "bilinear" else "bicubic"
        x = F.interpolate(x, (height, width), mode=mode, antialias=scale < 1)
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        # The inputs are standardized, so zero padding has their mean color.
        return F.pad(x, (left, size[1] - width - left, top, size[0] - height - top))


def prepare_for_transfer(
    network: nn.Module,
    head: nn.Module,
    freeze: bool,
    resize_hook: ResizeHook,
    input_statistics: tuple[Sequence[float], Sequence[float]] | None,
) -> nn.Module:
    """Install `resize_hook`, optionally freeze all but `head`, and set the backbone's attributes.

    `input_statistics` is the (mean, std) that pretrained weights expect, and otherwise None.
    """
    if freeze:
        network.requires_grad_(False)
        head.requires_grad_(True)
        freeze_running_statistics(network)
    if input_statistics is not None:
        # Gradients from a random head would damage the pretrained features in the first steps.
        # The head is not zeroed, since a ReLU follows it in SqueezeNet.
        for parameter in head.parameters():
            parameter.detach().mul_(HEAD_INIT_SCALE)
    # Unlike a wrapper module, a hook keeps the module paths that the model's documentation shows.
    network.register_forward_pre_hook(resize_hook)
    head_parameters = set(head.parameters())
    head_names = [name for name, p in network.named_parameters() if p in head_parameters]
    vars(network).update(input_statistics=input_statistics, head_names=head_names)
    return network


@contextlib.contextmanager
def translate_download_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot download the weights of {model_name}: {error}") from error


def make_square_size(image_size: int | None) -> HeightWidth | None:
    if image_size is None:
        return None
    check_count("image_size", image_size)
    return image_size, image_size
