"""List the files of a directory tree, each once, however many symbolic links reach it."""

import collections
import errno
import os
from pathlib import Path
from typing import NamedTuple

from adactflow.errors import UsageError

SYSTEM_FILE_NAMES = ("__MACOSX", "Thumbs.db", "desktop.ini", "lost+found")


class FileListing(NamedTuple):
    paths: list[str]  # sorted, and starting with the listed directory
    skipped_links: list[str]  # which loop, or reach what is already listed

    @property
    def notes(self) -> list[str]:
        if not self.skipped_links:
            return []
        return [
            f"Skipped {len(self.skipped_links):,} symbolic link(s) that loop or repeat other "
            f"files, such as {self.skipped_links[0]}."
        ]


def list_files(directory: Path) -> FileListing:
    """List the visible files in `directory` at any depth, following symbolic links.

    A file is listed under the path that has the fewest links. A link to a directory that contains
    it is not followed. A dangling link is listed, so that reading it reports the missing file.
    """
    paths: list[str] = []
    file_links: list[str] = []
    skipped_links: list[str] = []
    visited: set[Path] = set()
    pending = collections.deque([directory])
    while pending:
        current = pending.popleft()
        if current.resolve() in visited or (current != directory and is_looping_link(current)):
            skipped_links.append(str(current))
            continue
        visited.add(current.resolve())
        for entry in list_entries(current):
            if not entry.is_symlink():
                if entry.is_dir():
                    pending.appendleft(Path(entry))
                else:
                    paths.append(entry.path)
            elif Path(entry).is_dir():
                pending.append(Path(entry))
            else:
                file_links.append(entry.path)

    link_targets: set[Path] = set()
    for link in sorted(file_links):
        target = Path(os.path.realpath(link))
        is_listed = target.parent in visited and _is_visible(target.name) and target.exists()
        if is_listed or target in link_targets or _is_unresolvable(link):
            skipped_links.append(link)
        else:
            paths.append(link)
            link_targets.add(target)
    return FileListing(sorted(paths), sorted(skipped_links))


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the visible entries of `directory`, sorted by name."""
    try:
        with os.scandir(directory) as entries:
            return sorted((e for e in entries if _is_visible(e.name)), key=lambda e: e.name)
    except OSError as error:
        raise UsageError(f"Cannot read the directory {directory} ({error.strerror}).") from error


def is_looping_link(directory: Path) -> bool:
    """Return whether `directory` is a link to a directory that contains one of its parents."""
    if not directory.is_symlink():
        return False
    target = directory.resolve()
    parents = Path(os.path.normpath(directory.absolute())).parents
    return any(parent.resolve().is_relative_to(target) for parent in parents)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_FILE_NAMES


def _is_unresolvable(link: str) -> bool:
    try:
        Path(link).stat()
    except OSError as error:
        return error.errno == errno.ELOOP
    return False
