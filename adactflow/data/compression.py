"""Open a file that may be compressed, as its extension says."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec

from adactflow.errors import UsageError, format_list

DECOMPRESSION_ERRORS = (EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() != ".zip":
        with fsspec.filesystem("file").open(str(path), "rb", compression="infer") as stream:
            yield stream
        return
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not (n[-1] == "/" or Path(n).name[0] == ".")]
        if len(names) != 1:
            raise UsageError(
                f"{path} contains {len(names)} files ({format_list(names)}); extract one."
            )
        with archive.open(names[0]) as stream:
            yield stream
