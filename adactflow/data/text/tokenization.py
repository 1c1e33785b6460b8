"""Convert between text and tokens: bytes, or the subwords of a Hugging Face tokenizer."""

import abc
import bisect
import hashlib
import importlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from adactflow.errors import UsageError
from adactflow.files import expand_home_directory

# Consecutive chunks are tokenized with this many characters in common.
OVERLAP_LENGTH = 1024
PARALLEL_CHUNK_COUNT = 32

# The UTF-8 chunks of one document.
Document = Iterable[bytes]


class Tokenizer(abc.ABC):
    vocabulary_size: int
    end_of_text_id: int | None = None
    stored: dict[str, Any] | None = None  # as in `Description.tokenizer`
    digest: str  # equal for tokenizers that give the same tokens

    @property
    def start_id(self) -> int:
        """The context from which the first token of a text is predicted."""
        if self.end_of_text_id is not None:
            return self.end_of_text_id
        return (self.encode("\n") or [0])[-1]

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text, with U+FFFD in place of invalid UTF-8."""

    @abc.abstractmethod
    def encode_documents(self, documents: Iterable[Document]) -> Iterator[ArrayLike]:
        """Yield the tokens in pieces, with `end_of_text_id`, if any, between the documents."""


class ByteTokenizer(Tokenizer):
    vocabulary_size = 256
    digest = "bytes"

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, token_ids: Sequence[int]) -> str:
        return bytes(token_ids).decode(errors="replace")

    def encode_documents(self, documents: Iterable[Document]) -> Iterator[ArrayLike]:
        return (np.frombuffer(chunk, np.uint8) for document in documents for chunk in document)


class _EncodedSpan(NamedTuple):
    """Some of a document's text, tokenized by itself. Positions count the document's characters."""

    start: int
    text: str
    encoding: Any  # a `tokenizers.Encoding`

    @property
    def stop(self) -> int:
        return self.start + len(self.text)

    def get_token_position(self, index: int) -> int:
        if index == len(self.encoding):
            return self.stop
        return self.start + self.encoding.token_to_chars(index)[0]

    def find_token(self, position: int) -> int:
        """Return the index of the first token that starts at or after `position`."""
        return bisect.bisect_left(range(len(self.encoding)), position, key=self.get_token_position)

    def get_ids(self, start: int, stop: int | None = None) -> list[int]:
        stop_index = None if stop is None else self.find_token(stop)
        return self.encoding.ids[self.find_token(start) : stop_index]

    def agrees_with(self, successor: "_EncodedSpan") -> bool:
        """Return whether both spans have the same tokens in the middle half of their overlap."""
        start, stop = self.stop - OVERLAP_LENGTH * 3 // 4, self.stop - OVERLAP_LENGTH // 4
        first, second = (
            (span.get_token_position(span.find_token(start)), span.get_ids(start, stop))
            for span in (self, successor)
        )
        return first == second


class SubwordTokenizer(Tokenizer):
    """A tokenizer of the `tokenizers` library, built from the JSON definition in `stored`."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored
        self.end_of_text_id = stored["end_of_text_id"]
        content = f"{self.end_of_text_id} {stored['definition']}"
        self.digest = hashlib.sha256(content.encode()).hexdigest()
        self._backend = _import_library("tokenizers").Tokenizer.from_str(stored["definition"])
        self.vocabulary_size = max(self._backend.get_vocab().values()) + 1

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def encode_documents(self, documents: Iterable[Document]) -> Iterator[ArrayLike]:
        """Tokenize overlapping spans in parallel, and join them in the middle of each overlap.

        A span's first and last tokens can differ from those of the whole text, as it may begin and
        end within a word. No cut is safe for every tokenizer, so each joint is verified instead.
        """
        previous, position = None, 0  # the tokens before `position` have been yielded
        for is_first, span in self._encode_spans(documents):
            if previous is not None and is_first:
                yield previous.get_ids(position)
                yield [] if self.end_of_text_id is None else [self.end_of_text_id]
                position = 0
            elif previous is not None:
                span = self._align_span(previous, span)
                if span.start > previous.start:
                    joint = previous.stop - OVERLAP_LENGTH // 2
                    yield previous.get_ids(position, joint)
                    position = joint
            previous = span
        if previous is not None:
            yield previous.get_ids(position)

    def _encode_spans(self, documents: Iterable[Document]) -> Iterator[tuple[bool, _EncodedSpan]]:
        """Yield each span, after whether it is the first of its document."""
        spans = itertools.chain.from_iterable(map(_iterate_spans, documents))
        while batch := list(itertools.islice(spans, PARALLEL_CHUNK_COUNT)):
            texts = [text for _, _, text in batch]
            encodings = self._backend.encode_batch(texts, add_special_tokens=False)
            for (is_first, start, text), encoding in zip(batch, encodings, strict=True):
                yield is_first, _EncodedSpan(start, text, encoding)

    def _align_span(self, previous: _EncodedSpan, span: _EncodedSpan) -> _EncodedSpan:
        """Return `span`, with an earlier start if it disagrees with `previous`.

        That happens in a long run such as "====", whose tokens depend on where it begins.
        """
        new_text = span.text[previous.stop - span.start :]
        index = previous.find_token(span.start)
        token_start = previous.get_token_position(index - 1) if index else previous.start
        for start in (token_start, previous.start):
            if span.start == previous.start or previous.agrees_with(span):
                break
            text = previous.text[start - previous.start :] + new_text
            span = _EncodedSpan(start, text, self._backend.encode(text, add_special_tokens=False))
        return span


def _iterate_spans(document: Document) -> Iterator[tuple[bool, int, str]]:
    """Yield for each chunk whether it is the first, and its position and text with the overlap."""
    overlap, stop = "", 0
    for chunk in document:
        text, start = overlap + chunk.decode(), stop - len(overlap)
        yield stop == 0, start, text
        overlap, stop = text[-OVERLAP_LENGTH:], start + len(text)


def restore_tokenizer(stored: dict[str, Any] | None) -> Tokenizer:
    """Return the tokenizer that `Description.tokenizer` describes."""
    return ByteTokenizer() if stored is None else SubwordTokenizer(stored)


def load_tokenizer(name: str | None) -> Tokenizer:
    """Load a tokenizer by its Hub name or its directory. None gives bytes."""
    if name is None:
        return ByteTokenizer()
    transformers = _import_library("transformers")
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(
            expand_home_directory(name), trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"Cannot load data.tokenizer {name!r} from a directory or from the Hub: {reason}"
        ) from error
    if not loaded.is_fast:
        raise UsageError(f"data.tokenizer {name!r} has no tokenizer.json form; choose another.")
    # transformers builds a tokenizer of only special tokens for a directory without its files.
    if len(loaded) <= len(loaded.all_special_ids):
        raise UsageError(f"data.tokenizer {name!r} has no vocabulary; check its files.")
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return SubwordTokenizer(
        {"name": name, "definition": backend.to_str(), "end_of_text_id": loaded.eos_token_id}
    )


def _import_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"data.tokenizer needs the package {error.name}; run pip install transformers."
        ) from error
