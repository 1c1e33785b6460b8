"""Tokenize text once into a cache file, and read windows of that file through a memory map."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
import platformdirs
from numpy.typing import NDArray

from adactflow import files
from adactflow.data.text.corpus import Segment, count_bytes, hash_segments
from adactflow.data.text.tokenization import Tokenizer
from adactflow.errors import UsageError
from adactflow.progress import ProgressLine

CACHE_VARIABLE = "ADACTFLOW_CACHE"
# Part of each cache key. Raise it whenever the same text and tokenizer give another file.
CACHE_VERSION = 1
HEADER_SIZE = 8  # the text's length in bytes, little-endian


class TokenFile(NamedTuple):
    """The tokenizer's `start_id`, followed by the tokens of a text."""

    path: Path
    dtype: np.dtype[np.unsignedinteger]
    token_count: int  # without the `start_id`, which is never a target
    byte_count: int  # of the text

    def read_windows(self, starts: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """Return `length` tokens from each of `starts`, with -1 beyond the end of the file."""
        # Pages count as resident while they are mapped, so the map lasts for only one call.
        tokens = np.memmap(self.path, self.dtype, "r", HEADER_SIZE)
        indices = starts[:, None] + np.arange(length)
        windows = np.array(tokens.take(indices, mode="clip"), np.int64)
        windows[indices > self.token_count] = -1
        return windows


def load_tokens(segments: list[Segment], tokenizer: Tokenizer) -> TokenFile:
    """Return the cached tokens of `segments`. Of concurrent callers, one writes and others wait."""
    key = f"{CACHE_VERSION} {tokenizer.digest} {hash_segments(segments)}"
    root = Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("adactflow"))
    directory = root.expanduser() / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]
    path = directory / "tokens.bin"
    dtype = np.min_scalar_type(tokenizer.vocabulary_size - 1).newbyteorder("<")
    try:
        if not path.exists():
            directory.mkdir(0o700, parents=True, exist_ok=True)  # the tokens reveal the text
            with filelock.FileLock(directory / "lock"):
                if not path.exists():
                    for partial_path in directory.glob(".*.part"):  # of a killed process
                        partial_path.unlink()
                    _write_tokens(path, dtype, segments, tokenizer)
        with path.open("rb") as file:
            byte_count = int.from_bytes(file.read(HEADER_SIZE), "little")
        token_count = (path.stat().st_size - HEADER_SIZE) // dtype.itemsize - 1
    except OSError as error:
        raise UsageError(
            f"Cannot cache tokens in {root} ({error.strerror}); set the environment variable "
            f"{CACHE_VARIABLE} to another directory."
        ) from error
    return TokenFile(path, dtype, token_count, byte_count)


def _write_tokens(
    path: Path, dtype: np.dtype[np.unsignedinteger], segments: list[Segment], tokenizer: Tokenizer
) -> None:
    byte_count, expected_byte_count = 0, count_bytes(segments)

    def read_document(segment: Segment) -> Iterator[bytes]:
        nonlocal byte_count
        for chunk in segment.read_chunks():
            progress.update("Tokenizing", byte_count / expected_byte_count)
            byte_count += len(chunk)
            yield chunk

    with files.open_atomically(path) as file, ProgressLine() as progress:
        file.seek(HEADER_SIZE)
        file.write(np.array(tokenizer.start_id, dtype).tobytes())
        for token_ids in tokenizer.encode_documents(map(read_document, segments)):
            file.write(np.asarray(token_ids, dtype).tobytes())
        file.seek(0)
        file.write(byte_count.to_bytes(HEADER_SIZE, "little"))
