"""The registry of kernel backends, and the fallback to the reference implementation."""

import importlib
import warnings
from types import ModuleType

import torch
from torch import Tensor

# Each module has a function `create_launcher(pass_name, tensors, spec, options)`. The modules are
# imported on first use, because each one imports a compiler.
BACKENDS = {"cpu": "adactflow.ops.cpu.launch", "cuda": "adactflow.ops.cuda.launch"}
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Every fallback warning starts with this text, so that a warning filter can make it an error.
FALLBACK_MESSAGE = "adactflow is using slower plain PyTorch"


class BackendUnavailableError(Exception):
    """A backend's compiler is missing or cannot be imported. No other error causes a fallback."""


def has_kernels(x: Tensor) -> bool:
    """Return whether a backend supports the device and the dtype of `x`."""
    return ("cpu" if x.is_cpu else x.device.type) in BACKENDS and x.dtype in KERNEL_DTYPES


def import_backend(device_type: str) -> ModuleType:
    try:
        return importlib.import_module(BACKENDS[device_type])
    except ImportError as error:  # for example, Numba does not support the installed NumPy
        message = f"its compiler does not import ({error}); install it."
        raise BackendUnavailableError(message) from error


def warn_of_fallback(reason: str) -> None:
    warnings.warn(f"{FALLBACK_MESSAGE} {reason}", RuntimeWarning, stacklevel=1)
