"""Compile functions with Numba, and cache their machine code on disk."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

# The decorator for functions that a kernel calls. Inlining keeps vector blocks in registers.
jit_inline = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


class ClosureFunction:
    """A jitted function that can be a closure variable of a function for `compile_cached`.

    Numba's cache key includes the pickled closure, and a jitted function pickles with a random ID,
    so every process would miss the cache. This wrapper pickles to a constant.
    """

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher  # the Numba type holds only a weak reference
        self._numba_type_ = numba.typeof(dispatcher)

    def __call__(self, *arguments: Any) -> None:
        raise TypeError("A ClosureFunction can be called only from jitted code.")

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


def compile_cached(compiler: Callable[..., Any], function: Callable[..., Any], name: str) -> Any:
    """Apply the Numba decorator `compiler` to `function`, whose variant `name` must identify."""
    # Numba names cache files after the function. Variants that share a file can swap their code
    # when processes compile concurrently, and Numba does not detect changes in other modules.
    function.__qualname__ = f"{name}_{_compute_source_digest()}"
    try:
        return compiler(cache=True, error_model="numpy")(function)
    except Exception:  # a corrupt cache can raise any type; compile errors are raised again below
        for path in _find_cache_files(function):
            with contextlib.suppress(OSError):
                path.unlink()  # the next process writes the file again
    return compiler(error_model="numpy")(function)


def _find_cache_files(function: Callable[..., Any]) -> list[Path]:
    try:
        return list(Path(FunctionCache(function).cache_path).glob(f"*.{function.__qualname__}-*"))
    except (OSError, RuntimeError):  # no cache directory is writable
        return []


@functools.cache
def _compute_source_digest() -> str:
    directory = Path(__file__).parent
    paths = sorted(directory.glob("*.py"))
    paths += [directory.with_name("constants.py"), directory.with_name("operands.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
