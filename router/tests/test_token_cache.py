"""A prompt gets the ids of one whole call, whatever is cached, and finds only its own prefixes."""

import random

import pytest
from huggingface_hub import hf_hub_download
from test_chunked_tokenizer import KINDS, UNITS
from tokenizers import AddedToken, Tokenizer

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.chunked_tokenizer import TooManyTokensError
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.text_blocks import BlockSplitter
from outrider_router.inputs.token_cache import TokenCache
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.validation import validate
from outrider_router.scheduler.request import MediaItem
from outrider_router.shard_client.limits import Limits

PUBLISHED = [
    *("HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"),
    "google/flan-t5-small",
]
LIMITS = Limits(1, 9000, 9999, 512, 9999, vocab_size=1000)
SYSTEM, FIRST, SECOND = "A small boat.", "<|end|>Salt and pepper", "<|end|>north and south"


def ids_of(backend, text):
    return backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_give_the_whole_texts_ids_however_added_tokens_overlap(kind):
    draw, plain, cuts = random.Random(kind), KINDS[kind]().to_str(), 0
    for _ in range(25):
        backend = Tokenizer.from_str(plain)
        names = ["".join(draw.choices("<<>[a_ ", k=draw.randint(1, 4))) for _ in range(5)]
        names = [name for name in dict.fromkeys(names) if name.strip()]
        flags = ("lstrip", "rstrip", "single_word", "normalized")
        backend.add_tokens(
            [AddedToken(name, **{flag: draw.random() < 0.2 for flag in flags}) for name in names]
        )
        added = backend.get_added_tokens_decoder().values()
        splitter = BlockSplitter(added, [token.content for token in added])
        for _ in range(10):
            text = "".join(draw.choices([*UNITS, *names * 6, *"<> a" * 4], k=40))
            blocks = list(splitter.blocks(text, 1))
            joined = [token_id for block in blocks for token_id in ids_of(backend, block)]
            assert joined == ids_of(backend, text), blocks
            cuts += len(blocks) - 1
    assert cuts > 100


@pytest.mark.slow
@pytest.mark.parametrize("model", PUBLISHED)
def test_conversations_that_grow_and_branch_get_the_whole_texts_ids(model, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(hf_hub_download(model, name))
    tokenizer, backend = ModelTokenizer(tmp_path), Tokenizer.from_file(f"{tmp_path}/tokenizer.json")
    backend.no_truncation()
    draw, cache, texts = random.Random(0), TokenCache(tokenizer, 30_000, 20), [""]
    for _ in range(300):
        earlier = draw.choice(texts[-5:])
        kept = earlier[: draw.choice([len(earlier), draw.randint(0, len(earlier))])]
        units = draw.choices([*UNITS, *tokenizer.splitter.markers * 4], k=40)
        texts.append(text := kept + "".join(units))
        assert cache.ids_within(text, 1 << 20, b"").tolist() == ids_of(backend, text)
    assert 20_000 < cache.held_bytes <= 30_000


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), folder := tmp_path_factory.mktemp("model"))
    return ModelTokenizer(folder)


@pytest.fixture
def read(tokenizer, monkeypatch):
    """The texts that reach the tokenizer."""
    texts, ids_within = [], tokenizer.ids_within

    def noting(text, limit):
        texts.append(text)
        return ids_within(text, limit)

    monkeypatch.setattr(tokenizer, "ids_within", noting)
    return texts


def test_only_what_follows_a_known_prefix_is_tokenized(tokenizer, read):
    cache = TokenCache(tokenizer, min_block_chars=1)
    for blocks, expected in [
        ([SYSTEM, FIRST, SECOND], [SYSTEM, FIRST, SECOND]),
        ([SYSTEM, FIRST, SECOND, FIRST], [SECOND, FIRST]),
        (["Another.", FIRST, SECOND], ["Another.", FIRST, SECOND]),
    ]:
        read.clear()
        token_ids = cache.ids_within(text := "".join(blocks), 1000, b"")
        assert read == expected
        assert token_ids.tolist() == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", ["cache_salt", "model", "adapter_id", "image"])
def test_what_keeps_prefixes_apart_keeps_texts_apart(tokenizer, read, name):
    cache = TokenCache(tokenizer, min_block_chars=1)

    def is_found(value):
        read.clear()
        prompt, fields = SYSTEM + FIRST, {name: value}
        if fields.pop("image", None):
            prompt = MultimodalPrompt(prompt, [MediaItem(1, value.encode(), 1, b"", 999)], [0, 0])
        request = GenerateRequest([SYSTEM + FIRST], pb.Sampling(), **fields)
        validate(request, [prompt], tokenizer, LIMITS, cache)
        return SYSTEM not in read

    values = [None, "one", "other", "one", None]
    assert list(map(is_found, values)) == [False, False, False, True, True]


def test_a_full_cache_drops_a_conversations_end_first(tokenizer, read):
    cache = TokenCache(tokenizer, max_bytes=2000, min_block_chars=1)
    cache.ids_within(SYSTEM + FIRST * 20, 1000, b"")
    read.clear()
    cache.ids_within(SYSTEM + FIRST * 20, 1000, b"")
    assert read == [FIRST] * 18
    assert cache.held_bytes <= 2000


def test_a_text_over_the_limit_is_neither_kept_nor_read_to_its_end(tokenizer, read):
    cache = TokenCache(tokenizer, min_block_chars=1)
    assert len(cache.ids_within(SYSTEM + FIRST * 20, 10, b"")) > 10
    with pytest.raises(TooManyTokensError):
        cache.ids_within(FIRST * 100_000, 10, b"")
    assert len(read) < 40
    assert cache.held_bytes == 0
