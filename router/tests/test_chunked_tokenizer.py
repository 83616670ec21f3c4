"""A text that is tokenized in chunks gets the ids and offsets of one whole call."""

import random

import numpy as np
import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from outrider_router.errors import InvalidRequestError
from outrider_router.inputs import chunked_tokenizer as chunking
from outrider_router.inputs.chunked_tokenizer import ID, Chunker, TooManyTokensError

MARGIN, WINDOW = 32, 256
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BY_CASE = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}]*[\p{Ll}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}]+[\p{Ll}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DIGITS_FROM_THE_RIGHT = r"\d{1,3}(?=(?:\d{3})*\b)"
UNITS = [
    *("a", "b", "A", "ab", "the ", " boat", "'s", "1", "23", "!", ", ", "/", " ", "\n", "\t"),
    *(" \n", "\r\n", "\u3000", "中", "文", "。", "🦉", "é", "e\u0301", "\u0301", "ﬁ", "\0"),
    *("<|end|>", "<mask>", "<|user|>", "<|en"),
]
ADDED = ["<|end|>", AddedToken("<mask>", lstrip=True), AddedToken("<|user|>", rstrip=True)]


def random_text(draw, parts, longest_run):
    def part():
        units = draw.sample(UNITS, draw.choice([1, 1, 2, 3, len(UNITS)]))
        count = draw.choice([1, 1, 2, 5, 20, draw.randrange(longest_run)])
        return "".join(draw.choices(units, k=count))

    return "".join(part() for _ in range(parts))


def trained(model, trainer, pre_tokenizer=None, normalizer=None, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    draw = random.Random(0)
    corpus = [random_text(draw, 6, 20) for _ in range(200)]
    options = {"vocab_size": 700, "special_tokens": ["<unk>"], "show_progress": False} | options
    tokenizer.train_from_iterator(corpus, trainer(**options))
    tokenizer.add_special_tokens(ADDED)
    return tokenizer


def byte_level(*stages, normalizer=None, **options):
    stages = pre_tokenizers.Sequence([*stages, pre_tokenizers.ByteLevel(**options)])
    sizes = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "max_token_length": 12}
    return trained(models.BPE(), trainers.BpeTrainer, stages, normalizer, **sizes)


def split_by(pattern, **options):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return byte_level(split, add_prefix_space=False, **({"use_regex": False} | options))


def roberta():
    tokenizer = byte_level(add_prefix_space=True)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


def sentencepiece_bpe(**stages):
    model = models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    return trained(model, trainers.BpeTrainer, max_token_length=12, **stages)


def llama_2():
    marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return sentencepiece_bpe(normalizer=normalizers.Sequence(marks))


def unigram(stages, normalizer=None):
    """Its scores are made up, since training is not repeatable."""
    pieces = sorted(sentencepiece_bpe(pre_tokenizer=stages, normalizer=normalizer).get_vocab())
    draw = random.Random(0)
    scored = [(piece, -draw.randrange(64, 640) / 64) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(scored, pieces.index("<unk>")))
    tokenizer.pre_tokenizer, tokenizer.normalizer = stages, normalizer
    tokenizer.add_special_tokens(ADDED)
    return tokenizer


def t5():
    stages = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return unigram(stages, normalizers.NFKC())


def wordpiece():
    model = models.WordPiece(unk_token="<unk>", max_input_chars_per_word=12)
    stages = pre_tokenizers.BertPreTokenizer(), normalizers.BertNormalizer()
    return trained(model, trainers.WordPieceTrainer, *stages)


UNSPLIT = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
KINDS = {
    "gpt-2": lambda: byte_level(add_prefix_space=False),
    "smollm": lambda: byte_level(pre_tokenizers.Digits(True), add_prefix_space=False),
    "roberta": roberta,
    "llama 3": lambda: split_by(LLAMA_3),
    "qwen": lambda: split_by(LLAMA_3, normalizer=normalizers.NFC()),
    "tekken": lambda: split_by(BY_CASE),
    "command": lambda: split_by(DIGITS_FROM_THE_RIGHT, use_regex=True),
    "llama 2": llama_2,
    "mistral": lambda: sentencepiece_bpe(pre_tokenizer=UNSPLIT),
    "t5": t5,
    "unsplit unigram": lambda: unigram(UNSPLIT),
    "wordpiece": wordpiece,
}


def check(chunker, text):
    whole = chunker.backend.encode(text, add_special_tokens=False)
    tokens = np.concatenate(list(chunker.chunks(text)))
    assert tokens[:, ID].tolist() == whole.ids, repr(text)
    assert list(map(tuple, tokens[:, 1:3].tolist())) == whole.offsets, repr(text)
    near_end = np.concatenate(list(chunker.chunks_near_end(text, 20)))
    assert near_end[-20:, ID].tolist() == whole.ids[-20:], repr(text)


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_have_the_ids_and_offsets_of_one_call(kind):
    chunker, draw = Chunker(KINDS[kind](), MARGIN, WINDOW), random.Random(1)
    for _ in range(12):
        check(chunker, random_text(draw, 20, 700))
    # Runs whose one end decides how the other is split.
    for before, unit, after in [
        ("a\n", " ", "\nb"),
        ("a!", "\n", " \nb"),
        ("a", " \n", "<mask>"),
        ("<|user|>", " ", "b"),
        ("中", "A", "a"),
        ("a ", "1", " b"),
    ]:
        for count in range(900, 903):
            check(chunker, before + unit * count + after)


class Measured:
    """A tokenizer that notes how long each text was."""

    def __init__(self, tokenizer):
        self.model, self.lengths, self._tokenizer = tokenizer.model, [], tokenizer
        self.id_to_token, self.get_vocab = tokenizer.id_to_token, tokenizer.get_vocab

    def encode_batch(self, texts, **options):
        self.lengths += map(len, texts)
        return self._tokenizer.encode_batch(texts, **options)


@pytest.mark.parametrize("kind", ["smollm", "llama 3", "llama 2", "mistral"])
def test_no_call_gets_much_more_than_a_window(kind):
    tokenizer = Measured(KINDS[kind]())
    for unit in ["the boat ", "a", "ab", "中文", "🦉", " ", "\n", " \t", "1", "!"]:
        list(Chunker(tokenizer, MARGIN, WINDOW).chunks(unit * 2000))
        assert max(tokenizer.lengths) < 2 * WINDOW, unit


@pytest.mark.parametrize("unit", ["the boat ", "字", "🐙"])
def test_the_end_of_a_text_is_found_without_reading_the_rest(unit):
    tokenizer = Measured(KINDS["llama 3"]())
    list(Chunker(tokenizer, MARGIN, WINDOW).chunks_near_end(unit * 100_000, 20))
    assert sum(tokenizer.lengths) < 10 * WINDOW


def test_a_word_that_cannot_be_cut_is_read_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_WINDOW_CHARS", 3000)
    chunker = Chunker(t5(), MARGIN, WINDOW)
    with pytest.raises(TooManyTokensError):
        list(chunker.chunks("a" * 4000, max_tokens=10))
    with pytest.raises(InvalidRequestError, match="a word or a gap of over"):
        list(chunker.chunks("a" * 4000))
    with pytest.raises(InvalidRequestError, match="a word or a gap of over"):
        chunker.chunks_near_end("a" * 40_000, 10)
