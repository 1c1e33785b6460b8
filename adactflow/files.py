"""Atomic file writes."""

import contextlib
import csv
import io
import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from adactflow.errors import UsageError

# A spreadsheet evaluates text that starts with one of "=+-@", unless it is only signs or a number.
FORMULA_PATTERN = re.compile(r"\s*(?![-+/ ]*\Z|[-+][\d.,]+([eE][-+]?\d+)?%?\Z)[-+=@].", re.DOTALL)


@contextlib.contextmanager
def open_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, with the permissions of `path`."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise UsageError(f"Cannot write {path}, which is not a regular file; choose another path.")
    if target.exists() and not os.access(target, os.W_OK):
        raise UsageError(f"{path} is read-only; choose another path.")
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Create a replacement as private, so that users who cannot read `target` cannot open it.
        temporary_path.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        with temporary_path.open("wb") as file:
            if target.exists():
                _copy_permissions(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path} ({error.strerror}); free disk space or choose another path."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_file(path: str | Path, content: str | bytes) -> None:
    with open_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file, prefixing an apostrophe to text that a spreadsheet would evaluate."""
    with open_atomically(path) as file:
        text_file = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text_file, lineterminator="\n")
        writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row) for row in rows)
        text_file.detach()


def _copy_permissions(source: Path, destination: Path) -> None:
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    if (status.st_uid, status.st_gid) != (destination.stat().st_uid, destination.stat().st_gid):
        try:
            os.chown(destination, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # The group permissions of `source` apply to a different group.
    destination.chmod(mode)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell


def expand_home_directory(location: str) -> str:
    """Expand a leading ~. Any other `location`, which may be a Hub name, is returned unchanged."""
    return str(Path(location).expanduser()) if location.startswith("~") else location
