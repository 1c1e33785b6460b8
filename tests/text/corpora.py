"""Synthetic text, and small tokenizers of the kinds that language models use."""

import functools
import random

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

WORDS = ("the", "cat", "sat", "naïve", "кот", "猫が", "🐈", "it's", "2027", "end.\n", "\n\n", "  ")
END_OF_TEXT = "<|end|>"
TOKENIZER_TYPES = ("byte_level", "digit_groups", "unsplit", "unigram", "word_piece")


def generate_text(word_count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=word_count))


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


@functools.cache
def train_tokenizer(tokenizer_type):
    """Return a transformers tokenizer. Only word_piece has no end-of-text token."""
    options = {"vocab_size": 330, "special_tokens": [END_OF_TEXT], "show_progress": False}
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(**options)
    if tokenizer_type in ("byte_level", "digit_groups"):  # as in GPT-2 and Llama 3
        steps = [pre_tokenizers.ByteLevel(add_prefix_space=False)]
        if tokenizer_type == "digit_groups":
            steps.insert(0, pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        trainer.initial_alphabet = pre_tokenizers.ByteLevel.alphabet()
    elif tokenizer_type == "unsplit":  # as in Llama 2, whose text is one word
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    elif tokenizer_type == "unigram":  # as in T5
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(**options, unk_token=END_OF_TEXT)
    else:  # as in BERT
        tokenizer = Tokenizer(models.WordPiece(unk_token=END_OF_TEXT))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    lines = [generate_text(20, seed) for seed in range(30)] + ["=" * 16, "2027" * 4] * 30
    tokenizer.train_from_iterator(lines, trainer)
    eos_token = None if tokenizer_type == "word_piece" else END_OF_TEXT
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos_token)


def save_tokenizer(tokenizer_type, directory):
    train_tokenizer(tokenizer_type).save_pretrained(directory / tokenizer_type)
    return str(directory / tokenizer_type)
