"""Find a corpus's files, read them in chunks, and divide their text into contiguous splits."""

import codecs
import hashlib
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from adactflow.data.compression import DECOMPRESSION_ERRORS, open_decompressed
from adactflow.data.listing import list_files
from adactflow.data.splitting import SPLIT_BY_NAME
from adactflow.errors import UsageError
from adactflow.progress import ProgressLine

CHUNK_SIZE = 2**15  # in bytes
DEFAULT_HELD_OUT_FRACTION = 0.05
MAX_DEFAULT_HELD_OUT_BYTES = 250_000


class Segment(NamedTuple):
    """The characters of a file whose first byte is in `range(start, stop)`.

    The offsets count the text as `read_chunks` yields it.
    """

    path: Path
    file_digest: str
    start: int
    stop: int

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the segment in non-empty chunks, and then check that the file has not changed."""
        digest, offset = hashlib.sha256(), 0
        for chunk in read_chunks(self.path):
            digest.update(chunk)
            start = _find_character_start(chunk, self.start - offset)
            stop = _find_character_start(chunk, self.stop - offset)
            if start < stop:
                yield chunk[start:stop]
            offset += len(chunk)
        if digest.hexdigest() != self.file_digest:
            raise UsageError(f"{self.path} changed while it was being read; start again.")


class Corpus(NamedTuple):
    """The distinct, non-empty files of a corpus, by the split that their names give them."""

    files: dict[str, list[Segment]]
    notes: list[str]

    def split(self, fractions: Mapping[str, float | None]) -> dict[str, list[Segment]]:
        """Take each missing held-out split from the end of the training text."""
        splits = dict(self.files)
        total_size = count_bytes(splits["train"])
        default_size = min(DEFAULT_HELD_OUT_FRACTION * total_size, MAX_DEFAULT_HELD_OUT_BYTES)
        for split in ("test", "val"):
            fraction = fractions[split]
            if split not in splits and fraction != 0:
                size = round(default_size if fraction is None else fraction * total_size)
                splits["train"], splits[split] = _split_off_end(splits["train"], size)
        return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def scan_corpus(path: Path) -> Corpus:
    """Validate and hash the file `path`, or every visible file in that directory."""
    paths, notes = {"train": [path]}, []
    if path.is_dir():
        listing = list_files(path)
        paths, notes = _group_by_split(path, [*map(Path, listing.paths)]), listing.notes
    files: dict[str, list[Segment]] = {}
    held_out_digests: set[str] = set()
    copies: list[Path] = []
    with ProgressLine() as progress:
        for split in sorted(paths, key=lambda split: split == "train"):
            file_by_digest: dict[str, Segment] = {}
            for file in (_scan_file(file_path, progress) for file_path in paths[split]):
                is_held_out = split == "train" and file.file_digest in held_out_digests
                if is_held_out or file.file_digest in file_by_digest:
                    copies.append(file.path)
                elif file.stop > 0:
                    file_by_digest[file.file_digest] = file
            if not file_by_digest:
                role = f" for the {split} split" if len(paths) > 1 else ""
                raise UsageError(f"{path} contains no text{role}.")
            files[split] = list(file_by_digest.values())
            held_out_digests.update(file_by_digest)
            if split != "train":
                name = paths[split][0].relative_to(path).parts[0]
                notes.append(f"The {split} text is that of {name}.")
    if copies:
        notes.append(f"Skipped {len(copies):,} file(s) that equal another, such as {copies[0]}.")
    return Corpus(files, notes)


def read_chunks(path: Path) -> Iterator[bytes]:
    """Yield a UTF-8 file in chunks of whole characters, without a BOM and with LF line endings."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), True)
    end_offset = 0
    try:
        with open_decompressed(path) as stream:
            while raw := stream.read(CHUNK_SIZE):
                # NUL is valid UTF-8, but marks a binary file or UTF-16 without a BOM.
                if (index := raw.find(0)) >= 0:
                    raise _create_encoding_error(path, 0, end_offset + index)
                end_offset += len(raw)
                yield decoder.decode(raw).encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        offset = end_offset - len(error.object) + error.start
        raise _create_encoding_error(path, error.object[error.start], offset) from error
    except (OSError, *DECOMPRESSION_ERRORS) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path} ({reason}).") from error


def count_bytes(segments: Iterable[Segment]) -> int:
    return sum(segment.stop - segment.start for segment in segments)


def hash_segments(segments: Iterable[Segment]) -> str:
    """Return a hash of the text, which does not depend on the files' paths."""
    ranges = [(segment.file_digest, segment.start, segment.stop) for segment in segments]
    return hashlib.sha256(repr(ranges).encode()).hexdigest()


def _group_by_split(directory: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """Follow top-level names such as val.txt, wiki.test.raw or test/, if one of them is train."""
    groups: dict[str | None, list[Path]] = {}
    for path in paths:
        words = path.relative_to(directory).parts[0].lower().split(".")
        split = next((SPLIT_BY_NAME[word] for word in words if word in SPLIT_BY_NAME), None)
        groups.setdefault(split, []).append(path)
    if "train" not in groups:
        return {"train": paths}
    groups["train"] += groups.get(None, [])
    return {split: group for split, group in groups.items() if split is not None}


def _scan_file(path: Path, progress: ProgressLine) -> Segment:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file; save the text to one.")
    digest, size = hashlib.sha256(), 0
    for chunk in read_chunks(path):
        digest.update(chunk)
        size += len(chunk)
        if progress.is_due:
            progress.show(f"Reading {path.name}: {size / 1e6:,.0f} MB")
    return Segment(path, digest.hexdigest(), 0, size)


def _split_off_end(segments: list[Segment], size: int) -> tuple[list[Segment], list[Segment]]:
    """Return the text before the last `size` bytes of `segments`, and those bytes."""
    head, tail = [], []
    remaining_size = count_bytes(segments) - size
    for segment in segments:
        boundary = min(segment.start + max(remaining_size, 0), segment.stop)
        remaining_size -= segment.stop - segment.start
        if segment.start < boundary:
            head.append(segment._replace(stop=boundary))
        if boundary < segment.stop:
            tail.append(segment._replace(start=boundary))
    return head, tail


def _find_character_start(chunk: bytes, index: int) -> int:
    """Return the first index from `index` on that is not a continuation byte, within `chunk`."""
    index = min(max(index, 0), len(chunk))
    while index < len(chunk) and chunk[index] & 0xC0 == 0x80:
        index += 1
    return index


def _create_encoding_error(path: Path, byte: int, offset: int) -> UsageError:
    return UsageError(
        f"{path} is not UTF-8 text: it has the byte 0x{byte:02x} at offset {offset}. Convert it to "
        "UTF-8, or remove it."
    )
