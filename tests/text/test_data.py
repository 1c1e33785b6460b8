"""The `Text` data module: reading, splitting, tokenizing, caching and batching."""

import bz2
import codecs
import concurrent.futures
import gzip
import lzma
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adactflow import UsageError, distributed
from adactflow.data import Text
from adactflow.data.module import DataRequirements
from adactflow.data.text import corpus, overlap, token_cache, tokenization
from adactflow.data.text.shuffling import permute_indices
from tests.text.corpora import (
    TOKENIZER_TYPES,
    generate_text,
    save_tokenizer,
    train_tokenizer,
    write_text,
)

TEXT = generate_text(1500)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ADACTFLOW_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    return write_text(tmp_path / "corpus.txt", TEXT)


def read_tokens(data, split):
    tokens = data.prepared.splits[split]
    return tokens.read_windows(np.array([1]), tokens.token_count)[0].tolist()


def read_splits(path, **arguments):
    data = Text(path, context_length=8, **arguments)
    return {split: bytes(read_tokens(data, split)).decode() for split in data.split_sizes}


def load_on_ranks(data, split, rank_count, monkeypatch):
    """Return the batches of the first epoch, each as a list of the ranks' shards."""
    monkeypatch.setattr(distributed, "get_world_size", lambda: rank_count)
    shards = []
    for rank in range(rank_count):
        monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
        loader = data.copy_for_run(data.requirements).create_loader(split)
        shards.append(list(loader))
        assert len(shards[-1]) == len(loader)
    return list(zip(*shards, strict=True))


def copy_for_scoring(trained, data):
    requirements = DataRequirements(
        trained_on=trained.description, trained_rows=trained.row_record, scored_split="test"
    )
    return data.copy_for_run(requirements)


# Reading


@pytest.mark.parametrize("chunk_size", [2, 7, 2**15])
@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("bom.txt", lambda text: codecs.BOM_UTF8 + text),
        ("crlf.txt", lambda text: text.replace(b"\n", b"\r\n")),
        ("cr.txt", lambda text: text.replace(b"\n", b"\r")),
        ("[a].txt.gz", gzip.compress),
        ("a.txt.xz", lzma.compress),
        ("a.bz2", bz2.compress),
    ],
)
def test_saved_forms_give_the_same_text(tmp_path, monkeypatch, name, encode, chunk_size):
    monkeypatch.setattr(corpus, "CHUNK_SIZE", chunk_size)
    text = TEXT[:500] + "\n"
    (tmp_path / name).write_bytes(encode(text.encode()))
    assert "".join(read_splits(tmp_path / name).values()) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", b"a" * 40_000 + "é!".encode("latin-1"), "byte 0xe9 at offset 40000"),
        ("bom.txt", codecs.BOM_UTF8 + b"ab\xff", "byte 0xff at offset 5"),
        ("cut.txt", b"ab" + "猫".encode()[:2], "byte 0xe7 at offset 2"),
        ("utf16.txt", "abc".encode("utf-16-le"), "byte 0x00 at offset 1"),
        ("cut.gz", gzip.compress(b"abc")[:-9], "Compressed file ended"),
        ("empty.txt", codecs.BOM_UTF8, "contains no text"),
        ("short.txt", b"a" * 100, "90 tokens to train on, fewer than data.context_length = 128"),
        ("missing.txt", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_file_is_named_with_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        _ = Text(tmp_path / name).description


def test_directory_is_read_in_order_without_hidden_empty_and_repeated_files(tmp_path):
    texts = {name: generate_text(100, seed) for seed, name in enumerate(["a/z", "b", "c/d/e"])}
    extras = {".git/x": "\0", ".swap": "\0", "empty": "", "z": texts["b"].replace("\n", "\r\n")}
    for name, text in (extras | texts).items():
        write_text(tmp_path / "corpus" / name, text)
    (tmp_path / "corpus/c/loop").symlink_to(tmp_path / "corpus")
    assert "".join(read_splits(tmp_path / "corpus").values()) == "".join(texts.values())


def test_named_splits_are_held_out_whole_and_never_trained_on(tmp_path):
    texts = {"train/a": TEXT, "train/b": "for tests", "wiki.valid.raw": "ok", "test": "for tests"}
    for name, text in texts.items():
        write_text(tmp_path / "corpus" / name, text)
    assert read_splits(tmp_path / "corpus") == {"train": TEXT, "val": "ok", "test": "for tests"}


# Splitting


@pytest.mark.parametrize("fraction", [0.0501, 0.1, 0.1003, 0.31])
def test_splits_partition_the_text_between_characters(tmp_path, fraction):
    text = "🐈" * 500
    splits = read_splits(write_text(tmp_path / "a", text), val_fraction=fraction, test_fraction=0)
    assert list(splits) == ["train", "val"]
    assert "".join(splits.values()) == text
    assert 0 <= round(2000 * fraction) - len(splits["val"].encode()) < 4


def test_only_the_default_held_out_size_is_capped(tmp_path):
    data = Text(write_text(tmp_path / "a", "abc" * 2_000_000), test_fraction=0.1)
    sizes = {split: tokens.byte_count for split, tokens in data.prepared.splits.items()}
    assert sizes == {"train": 5_150_000, "val": 250_000, "test": 600_000}


@pytest.mark.parametrize("fractions", [(-0.1, 0.1), (0.5, 0.5), (float("nan"), None)])
def test_invalid_fractions_raise(fractions):
    with pytest.raises(UsageError, match="val_fraction and test_fraction must"):
        Text("corpus.txt", val_fraction=fractions[0], test_fraction=fractions[1])


# Tokenizing


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_chunked_tokens_equal_those_of_the_whole_text(tmp_path, monkeypatch, tokenizer_type):
    monkeypatch.setattr(corpus, "CHUNK_SIZE", 301)
    monkeypatch.setattr(tokenization, "OVERLAP_LENGTH", 128)
    runs = ["2027" * 300, " " * 700, "<|end|>" * 200, "猫が" * 300]
    if tokenizer_type != "unigram":  # which breaks ties by the length of the whole run
        runs.append("=" * 1500)
    text = TEXT[:1000].join(["", *runs, ""])
    name = save_tokenizer(tokenizer_type, tmp_path)
    data = Text(write_text(tmp_path / "a", text), name, val_fraction=0, test_fraction=0)
    assert read_tokens(data, "train") == train_tokenizer(tokenizer_type).encode(text)


@pytest.mark.parametrize("tokenizer_type", ["byte_level", "word_piece"])
def test_held_out_bytes_do_not_depend_on_the_tokenizer(path, tokenizer_type):
    data = Text(path, save_tokenizer(tokenizer_type, path.parent))
    text = read_splits(path)["test"]
    expected = train_tokenizer(tokenizer_type).encode(text)
    assert read_tokens(data, "test") == expected
    assert data.get_tokens_per_byte("test") == len(expected) / len(text.encode())


def test_documents_are_separated_by_the_end_of_text_token(tmp_path):
    for name in ("cat", "the"):
        write_text(tmp_path / "corpus" / name, name)
    name = save_tokenizer("byte_level", tmp_path)
    data = Text(tmp_path / "corpus", name, context_length=1, val_fraction=0, test_fraction=0)
    assert train_tokenizer("byte_level").decode(read_tokens(data, "train")) == "cat<|end|>the"


def test_tokenizer_that_cannot_be_loaded_raises(path, monkeypatch):
    with pytest.raises(UsageError, match=r"Cannot load data\.tokenizer"):
        _ = Text(path, str(path.parent)).description
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="pip install transformers"):
        _ = Text(path, "any").description


# Caching


def test_edit_that_keeps_size_and_time_gets_new_tokens(path):
    read_splits(path)
    status = path.stat()
    write_text(path, edited := TEXT.replace("cat", "dog"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "".join(read_splits(path).values()) == edited


def test_edit_during_tokenization_raises_and_caches_nothing(path, cache_directory):
    segments = corpus.scan_corpus(path).files["train"]
    write_text(path, TEXT.replace("cat", "dog"))
    with pytest.raises(UsageError, match="changed while it was being read"):
        token_cache.load_tokens(segments, tokenization.ByteTokenizer())
    assert [file.name for file in cache_directory.glob("*/*/*")] in ([], ["lock"])


def test_concurrent_readers_tokenize_each_split_once(path, monkeypatch):
    written_paths, write_tokens = [], token_cache._write_tokens

    def record_write(path, *arguments):
        written_paths.append(path)
        write_tokens(path, *arguments)

    monkeypatch.setattr(token_cache, "_write_tokens", record_write)
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        results = list(executor.map(read_splits, [path] * 4))
    assert ["".join(splits.values()) for splits in results] == [TEXT] * 4
    assert len(written_paths) == 3


def test_unwritable_cache_names_its_variable(path, monkeypatch):
    monkeypatch.setenv("ADACTFLOW_CACHE", str(path))
    with pytest.raises(UsageError, match="ADACTFLOW_CACHE"):
        read_splits(path)


def test_memory_is_far_below_the_size_of_a_corpus_without_newlines(tmp_path):
    data = Text(write_text(tmp_path / "a", "word " * 4_000_000), context_length=4)
    tracemalloc.start()
    next(iter(data.train_dataloader()))
    _, peak_size = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_size < 2_000_000
    if sys.platform == "linux":
        assert str(data.prepared.splits["train"].path) not in Path("/proc/self/maps").read_text()


# Batching


@given(count=st.integers(1, 3000), seed=st.integers(0, 2**32 - 1))
def test_permute_indices_is_a_bijection(count, seed):
    assert sorted(permute_indices(np.arange(count), count, seed)) == list(range(count))


def test_permute_indices_mixes_neighbours():
    order = permute_indices(np.arange(10_000), 10**12, seed=0)
    counts, _, _ = np.histogram2d(order[:-1], order[1:], 5, [(0, 10**12)] * 2)
    assert np.abs(counts - 400).max() < 80  # four standard deviations


@pytest.mark.parametrize("rank_count", [1, 3, 7])
def test_each_held_out_byte_is_a_target_once(path, monkeypatch, rank_count):
    expected = read_splits(path)["val"].encode()
    batches = load_on_ranks(Text(path, None, 16, 5), "val", rank_count, monkeypatch)
    shards = [shard for batch in batches for shard in batch if shard]
    inputs, targets = (torch.cat(column).flatten() for column in zip(*shards, strict=True))
    is_scored = targets != -100
    assert bytes(targets[is_scored].tolist()) == expected
    assert bytes(inputs[is_scored].tolist()) == b"\n" + expected[:-1]
    assert inputs.min() >= 0


def test_epoch_has_each_window_once_in_an_order_of_seed_and_epoch(path):
    text = b"\n" + read_splits(path)["train"].encode()
    expected = [text[start : start + 9] for start in range(0, len(text) - 8, 8)]

    def load_epochs(seed):
        loader = Text(path, None, 8, 5).copy_for_run(DataRequirements(seed)).train_dataloader()
        epochs = [torch.cat([torch.cat([x, y[:, -1:]], 1) for x, y in loader]) for _ in range(2)]
        return [list(map(bytes, windows.tolist())) for windows in epochs]

    first, second = load_epochs(0)
    assert sorted(first) == sorted(second) == sorted(expected)
    assert load_epochs(0) == [first, second]
    assert len({tuple(order) for order in (expected, first, second, load_epochs(1)[0])}) == 4


def test_training_batches_do_not_depend_on_the_ranks_or_the_first_batch(path, monkeypatch):
    data = Text(path, None, 8, 5)
    data.batch_size = next(n for n in range(3, 99) if data.description.rows % n in (1, 2))
    expected = [inputs for inputs, _ in data.create_loader("train")]
    resumed = data.copy_for_run(data.requirements).create_loader("train").load_batches_from(9)
    torch.testing.assert_close([inputs for inputs, _ in resumed], expected[9:])
    batches = load_on_ranks(data, "train", 3, monkeypatch)
    # Three ranks cannot share the last batch.
    torch.testing.assert_close([torch.cat([x for x, _ in b]) for b in batches], expected[:-1])
    with pytest.raises(UsageError, match="3 ranks cannot share batches of 2"):
        Text(path, batch_size=2).train_dataloader()


# Scoring a checkpoint


def test_scoring_keeps_the_split_of_a_moved_corpus_and_takes_all_of_another(path):
    trained = Text(path)
    moved = copy_for_scoring(trained, Text(write_text(path.with_name("moved"), TEXT)))
    assert read_tokens(moved, "test") == read_tokens(trained, "test")
    text = generate_text(300, seed=1)
    other = copy_for_scoring(trained, Text(write_text(path.with_name("other"), text)))
    assert bytes(read_tokens(other, "test")).decode() == text
    assert not any("training text" in note for note in other.notes)


def test_scoring_detects_training_text_in_another_corpus(path, monkeypatch):
    monkeypatch.setattr(overlap, "SEARCH_BLOCK_LENGTH", 100)
    trained = Text(path)
    edited = Text(write_text(path.with_name("edited"), f"A title\n{TEXT}"))
    with pytest.raises(UsageError, match="contains 100% of the checkpoint's training text"):
        _ = copy_for_scoring(trained, edited).description
    excerpt = copy_for_scoring(trained, Text(write_text(path.with_name("part"), TEXT[500:1500])))
    fraction = overlap.measure_overlap(trained.row_record.hashes, excerpt.prepared.splits["test"])
    assert fraction == pytest.approx(1000 / (0.9 * len(TEXT)), abs=0.02)
    assert f"about {fraction:.1%} of the run's training text" in excerpt.notes[1]
