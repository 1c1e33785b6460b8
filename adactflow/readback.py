"""Asynchronous device-to-host reads."""

import torch
from torch import Tensor


class DelayedScalar:
    """A scalar that is copied to the host asynchronously, and read later.

    `Tensor.item` waits for all the work queued on the device, which leaves the device idle. `read`
    waits only for the work that was queued before this object was created.
    """

    def __init__(self, scalar: Tensor) -> None:
        self._host_copy = scalar.to("cpu", non_blocking=scalar.is_cuda)
        self._copy_event: torch.cuda.Event | torch.Event | None = None
        if scalar.is_cuda:
            self._copy_event = torch.cuda.current_stream(scalar.device).record_event()

    def read(self) -> float:
        if self._copy_event is not None:
            self._copy_event.synchronize()
        return self._host_copy.numpy().item()
