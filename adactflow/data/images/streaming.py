"""Decode and augment image files one batch at a time, in loader workers."""

import dataclasses
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from adactflow.data.batches import Batch, Indices
from adactflow.data.images import transforms
from adactflow.data.images.decoding import ImageDecoder, LazyImageArray
from adactflow.data.metadata import Description
from adactflow.errors import UsageError
from adactflow.workers import protect_workers


class RandomTransform:
    """Crops and RandAugment, which for each image depend only on `seed` and on its row index."""

    def __init__(
        self, config: transforms.TransformConfig, description: Description, seed: int
    ) -> None:
        scale, policy = config.crop_scale, config.rand_augment
        self.crop = None if scale is None else transforms.create_random_crop(scale, description)
        self.rand_augment = transforms.create_rand_augment(policy, description) if policy else None
        self.seed = seed

    def decode_images(
        self, decoder: ImageDecoder, paths: NDArray[Any], row_indices: Indices
    ) -> NDArray[Any]:
        """Return an NCHW array of the transformed images."""
        images = decoder.allocate_array(len(paths))
        outputs = images.transpose(0, 2, 3, 1)
        with isolate_rng(include_cuda=False):  # Without workers, this is the training process.
            for output, path, row_index in zip(outputs, paths, row_indices.tolist(), strict=True):
                self._decode_into(output, decoder, path, row_index)
        return images

    def _decode_into(
        self, output: NDArray[Any], decoder: ImageDecoder, path: str, row_index: int
    ) -> None:
        generator = np.random.default_rng([self.seed, row_index])
        crop_seed, python_seed, numpy_seed = generator.integers(2**32, size=3).tolist()

        def crop_image(image: Image.Image) -> Image.Image:
            assert self.crop is not None
            random.seed(crop_seed)  # Above 8 bits, each channel is cropped by a call of its own.
            return self.crop(image)

        decoder.decode_into(output, path, None if self.crop is None else crop_image)
        if self.rand_augment is not None:
            random.seed(python_seed)
            np.random.seed(numpy_seed)
            image = Image.fromarray(output if decoder.channel_count == 3 else output[..., 0])
            output[:] = np.atleast_3d(np.asarray(self.rand_augment(image)))


def stream_batches(
    images: LazyImageArray,
    targets: NDArray[Any],
    batch_indices: list[Indices],
    worker_count: int,
    transform: RandomTransform | None,
) -> Iterator[Batch]:
    """Yield the images and the targets of each of `batch_indices`, in order."""
    loader = DataLoader(
        _BatchDecoder(images.decoder, transform),
        batch_size=None,
        # A worker that indexed the paths itself would gradually copy all of their memory pages.
        sampler=((images.sources[rows], targets[rows], rows) for rows in batch_indices),
        num_workers=worker_count,
        # Spawned workers would import torch in every epoch, and would rerun the user's script.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        pin_memory=torch.cuda.is_available(),
        # A separate generator leaves the global random state as it is for images in memory.
        generator=torch.Generator(),
    )
    for batch in protect_workers(loader):
        if isinstance(batch, str):
            raise UsageError(batch)
        yield tuple(batch)


@dataclasses.dataclass
class _BatchDecoder(Dataset[Batch | str]):
    decoder: ImageDecoder
    transform: RandomTransform | None

    def __getitem__(self, batch: tuple[NDArray[Any], NDArray[Any], Indices]) -> Batch | str:
        paths, targets, row_indices = batch
        try:
            if self.transform is None:
                images = self.decoder.decode_images(paths)
            else:
                images = self.transform.decode_images(self.decoder, paths, row_indices)
        except UsageError as error:
            # DataLoader would put the worker's traceback in the message of a raised error.
            return str(error)
        return torch.as_tensor(images), torch.as_tensor(targets)
