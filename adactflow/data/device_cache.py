"""Keep arrays in GPU memory, so that loading a batch does not make the GPU wait for the host."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from adactflow.data.batches import Batch, Indices

# The largest fraction of the free device memory that a split may take. Activations need the rest.
MAX_MEMORY_FRACTION = 0.1
UPLOAD_CHUNK_BYTES = 2**26


def has_separate_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def upload_if_fits(arrays: Sequence[NDArray[Any]], device: torch.device) -> Batch | None:
    """Return copies of `arrays` on the CUDA `device`, or None if they need too much memory."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if sum(array.nbytes for array in arrays) > MAX_MEMORY_FRACTION * free_bytes:
        return None
    return tuple(upload_array(array, device) for array in arrays)


def upload_array(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy `array` to `device` in chunks, so that the host needs no second full copy."""
    chunk_count = min(len(array), 1 + array.nbytes // UPLOAD_CHUNK_BYTES)
    chunks = np.array_split(np.arange(len(array)), chunk_count)
    return torch.cat([torch.as_tensor(array[chunk]).to(device) for chunk in chunks])


def index_on_device(tensors: Batch, batch_indices: list[Indices]) -> Iterator[Batch]:
    """Yield the rows of `tensors` for each batch. All the indices are transferred at once."""
    if not batch_indices:
        return
    all_indices = torch.from_numpy(np.concatenate(batch_indices)).to(tensors[0].device)
    for indices in all_indices.split(list(map(len, batch_indices))):
        yield tuple(tensor[indices] for tensor in tensors)
