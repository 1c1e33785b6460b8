"""The data module for text."""

import copy
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from adactflow import distributed
from adactflow.data.batches import Batch, Indices, SeekableLoader
from adactflow.data.metadata import Description
from adactflow.data.module import DataModule, DataRequirements
from adactflow.data.row_record import RowRecord
from adactflow.data.text import overlap
from adactflow.data.text.corpus import hash_segments, scan_corpus
from adactflow.data.text.shuffling import permute_indices
from adactflow.data.text.token_cache import TokenFile, load_tokens
from adactflow.data.text.tokenization import Tokenizer, load_tokenizer, restore_tokenizer
from adactflow.errors import UsageError, check_count

IGNORED_TARGET = -100  # the default `ignore_index` of torch's cross-entropy
EXAMPLE_TOKEN_COUNT = 2048
# The tokens' frequencies come from at most this many windows of this length.
FREQUENCY_WINDOW_COUNT, FREQUENCY_WINDOW_LENGTH = 256, 4096
SHUFFLED_BLOCK_BATCH_COUNT = 64  # per call of `permute_indices`, whose cost is mostly fixed
# Text that contains this fraction of a run's training text is that run's corpus, edited.
MIN_SAME_CORPUS_FRACTION = 0.5


class PreparedText(NamedTuple):
    splits: dict[str, TokenFile]
    description: Description


class Text(DataModule):
    """UTF-8 text, in batches of (tokens, next tokens) for a language model.

    The validation text and then the test text are the end of the corpus.

    Args:
        path: A file, optionally compressed, or a directory of them at any depth. Beside a train.txt
            or train/, those named val and test hold the validation and test text.
        tokenizer: A tokenizer's Hub name or directory. By default that of a checkpoint or of a
            pretrained backbone, or else each byte is a token.
        context_length: The number of tokens per sequence.
        batch_size: The number of sequences per batch, in total over all ranks.
        val_fraction: The fraction of the text's bytes held out to select the best checkpoint. By
            default 0.05, but at most 250 kB.
        test_fraction: The fraction held out for testing, with the same default.

    Example:
        >>> data = Text("corpus.txt", context_length=256)
    """

    def __init__(
        self,
        path: str,
        tokenizer: str | None = None,
        context_length: int = 128,
        batch_size: int = 16,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
    ) -> None:
        super().__init__()
        check_count("context_length", context_length)
        check_count("batch_size", batch_size)
        fractions = [fraction or 0 for fraction in (val_fraction, test_fraction)]
        if not (all(fraction >= 0 for fraction in fractions) and sum(fractions) < 1):
            raise UsageError(
                "val_fraction and test_fraction must be at least 0, with a sum below 1, got "
                f"{val_fraction} and {test_fraction}."
            )
        self.path = Path(path).expanduser()
        self.tokenizer = tokenizer
        self.context_length = context_length
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction

    def copy_for_run(self, requirements: DataRequirements) -> Self:
        """Return a copy with these `requirements`."""
        data = copy.copy(self)
        data.requirements = requirements
        data.notes = []
        data._shuffle_count = 0
        vars(data).pop("prepared", None)
        return data

    @functools.cached_property
    def prepared(self) -> PreparedText:
        tokenizer = self._load_tokenizer()
        corpus = scan_corpus(self.path)
        self.notes = list(corpus.notes)
        segments = corpus.split({"val": self.val_fraction, "test": self.test_fraction})
        text_digest = hash_segments(segments["train"])
        trained_on, scored_split = self.requirements.trained_on, self.requirements.scored_split
        is_other_text = trained_on is not None and trained_on.text_digest != text_digest
        if scored_split is not None:
            if is_other_text and scored_split not in corpus.files:
                segments = {scored_split: corpus.files["train"]}
                self.notes.append("This is not the run's corpus, so all of it is scored.")
            segments = {split: segments[split] for split in segments if split == scored_split}

        splits = {split: load_tokens(segments[split], tokenizer) for split in segments}
        self._check_lengths(splits)
        if scored_split is not None and is_other_text:
            self._check_overlap(splits[scored_split])
        self.notes.append(_format_sizes(splits, has_subwords=tokenizer.stored is not None))
        description = Description(
            input_shape=[self.context_length],
            input_mean=[],
            input_std=[],
            pixels=False,
            classes=None,
            target_mean=[],
            target_std=[],
            rows=splits["train"].token_count // self.context_length if "train" in splits else 0,
            class_shares=_estimate_token_fractions(splits.get("train"), tokenizer.vocabulary_size),
            vocabulary_size=tokenizer.vocabulary_size,
            tokenizer=tokenizer.stored,
            text_digest=text_digest,
        )
        return PreparedText(splits, description)

    @property
    def description(self) -> Description:
        return self.prepared.description

    @property
    def split_sizes(self) -> dict[str, int | None]:
        return {split: self._count_windows(split) for split in self.prepared.splits}

    @property
    def row_record(self) -> RowRecord:
        """The hashes of some passages of the training text."""
        hashes = overlap.hash_sample_passages(self.prepared.splits["train"])
        return RowRecord(hashes, {"train": np.arange(len(hashes))})

    def get_tokens_per_byte(self, split: str) -> float:
        """Return the number of targets in `split`, divided by the number of bytes in its text."""
        tokens = self.prepared.splits[split]
        return tokens.token_count / tokens.byte_count

    def compute_digest(self) -> str:
        return "-".join(tokens.path.parent.name for tokens in self.prepared.splits.values())

    def has_training_rows_of(self, other: Description) -> bool:
        requirements = self.requirements
        is_overlap_reported = bool(requirements.scored_split and requirements.trained_rows)
        return is_overlap_reported or self.description.text_digest == other.text_digest

    def create_loader(self, split: str) -> SeekableLoader:
        window_count, batch_size = self._count_windows(split), self.batch_size
        stop = window_count
        if split == "train":
            rank_count = distributed.get_world_size()
            if min(batch_size, window_count) < rank_count:
                raise UsageError(
                    f"{rank_count} ranks cannot share batches of {min(batch_size, window_count)} "
                    "sequences. Raise data.batch_size, which is the total over all ranks, or add "
                    "text."
                )
            if window_count % batch_size < rank_count:  # every rank needs a gradient
                stop -= window_count % batch_size

        def load_batches_from(start_index: int) -> Iterator[Batch]:
            seed = self._draw_shuffle_seed() if split == "train" else None
            block_size = SHUFFLED_BLOCK_BATCH_COUNT * batch_size
            for start in range(start_index * batch_size, stop, block_size):
                block = np.arange(start, min(start + block_size, stop))
                if seed is not None:
                    block = permute_indices(block, window_count, seed)
                for indices in np.split(block, range(batch_size, len(block), batch_size)):
                    shard = indices[distributed.get_shard_slice(len(indices))]
                    yield self._load_windows(split, shard) if len(shard) else ()

        return SeekableLoader(load_batches_from, math.ceil(stop / batch_size))

    def load_all_training_rows(self) -> Batch:
        raise UsageError("Text is too large for a full-batch optimizer; use muon or adamw.")

    def get_example_batch(self, split: str) -> Batch:
        split = split if split in self.prepared.splits else "train"
        window_count = self._count_windows(split)
        size = min(math.ceil(EXAMPLE_TOKEN_COUNT / self.context_length), window_count)
        return self._prepare_batch(
            self._load_windows(split, np.arange(size) * window_count // size)
        )

    def _count_windows(self, split: str) -> int:
        """Training omits an incomplete last window, which the other splits pad."""
        if split == "train":
            return self.description.rows
        return math.ceil(self.prepared.splits[split].token_count / self.context_length)

    def _load_windows(self, split: str, indices: Indices) -> Batch:
        length = self.context_length
        windows = self.prepared.splits[split].read_windows(indices * length, length + 1)
        inputs, targets = windows[:, :-1], windows[:, 1:]
        return (
            torch.from_numpy(inputs.clip(min=0)),
            torch.from_numpy(np.where(targets < 0, IGNORED_TARGET, targets)),
        )

    def _load_tokenizer(self) -> Tokenizer:
        """Prefer a checkpoint's copy, which needs no download and cannot have changed."""
        trained_on = self.requirements.trained_on
        if trained_on is None or not trained_on.is_text:
            return load_tokenizer(self.tokenizer or self.requirements.tokenizer)
        restored = restore_tokenizer(trained_on.tokenizer)
        name = trained_on.tokenizer["name"] if trained_on.tokenizer else None
        is_renamed = self.tokenizer not in (None, name)
        if is_renamed and load_tokenizer(self.tokenizer).digest != restored.digest:
            raise UsageError(
                f"The checkpoint has data.tokenizer = {name!r}, not {self.tokenizer!r}; its "
                "weights fit no other tokenizer."
            )
        return restored

    def _check_lengths(self, splits: dict[str, TokenFile]) -> None:
        for split, tokens in splits.items():
            if split == "train" and tokens.token_count < self.context_length:
                raise UsageError(
                    f"{self.path} has {tokens.token_count:,} tokens to train on, fewer than "
                    f"data.context_length = {self.context_length}; add text, or lower that."
                )
            if tokens.token_count == 0:
                raise UsageError(
                    f"{self.path} has no tokens for the {split} split; add text, or raise "
                    f"data.{split}_fraction."
                )

    def _check_overlap(self, tokens: TokenFile) -> None:
        """Raise or add a note if `tokens`, from another corpus, repeat the training text."""
        if (record := self.requirements.trained_rows) is None:
            return
        fraction = overlap.measure_overlap(record.hashes, tokens)
        if fraction >= MIN_SAME_CORPUS_FRACTION:
            raise UsageError(
                f"{self.path} contains {fraction:.0%} of the checkpoint's training text, but its "
                "splits differ from the run's; restore the corpus and its fractions, or set "
                "data.path to held-out text."
            )
        if fraction > 0:
            self.notes.append(f"It contains about {fraction:.1%} of the run's training text.")


def _estimate_token_fractions(tokens: TokenFile | None, vocabulary_size: int) -> list[float]:
    """Count evenly spaced windows, and add 1 to each count so that no token is impossible."""
    if tokens is None:
        return []
    counts = np.ones(vocabulary_size)
    stride = max(FREQUENCY_WINDOW_LENGTH, math.ceil(tokens.token_count / FREQUENCY_WINDOW_COUNT))
    for start in range(1, tokens.token_count + 1, stride):
        window = tokens.read_windows(np.array([start]), FREQUENCY_WINDOW_LENGTH)
        np.add.at(counts, window[window >= 0], 1)
    return (counts / counts.sum()).tolist()


def _format_sizes(splits: dict[str, TokenFile], has_subwords: bool) -> str:
    byte_counts = ", ".join(f"{tokens.byte_count:,} {split}" for split, tokens in splits.items())
    token_counts = ", ".join(f"{tokens.token_count:,} {split}" for split, tokens in splits.items())
    return f"Bytes: {byte_counts}." + (f" Tokens: {token_counts}." if has_subwords else "")
