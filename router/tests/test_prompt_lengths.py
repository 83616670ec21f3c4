"""Truncation, special tokens, and texts that are far longer than the context."""

import asyncio
import threading
from itertools import accumulate

import pytest
from tokenizers import normalizers, processors

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError, OverloadedError
from outrider_router.inputs.generate_request import GenerateRequest, TemplatedPrompt
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.prompt_tokens import encode_prompt
from outrider_router.inputs.thread_pool import TieredThreadPool, body_bytes
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.scheduler.request import MediaItem
from outrider_router.shard_client.limits import Limits
from tiny_tokenizers import BOS, EOS

LIMIT = 50
LIMITS = Limits(400, LIMIT, 51, 8, 64, 10)
SENTENCE = "A small boat, north 🦉 of 中文 "


def loaded(original, folder):
    tiny_tokenizers.save(original, folder)
    return ModelTokenizer(folder)


def encode(prompt, tokenizer, **fields):
    request = GenerateRequest([prompt], pb.Sampling(), **fields)
    return list(encode_prompt(prompt, request, tokenizer, LIMITS))


@pytest.mark.parametrize("repeats", [3, 2600])
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_kind_of_prompt_is_truncated_as_tokenizers_truncates(tmp_path, side, repeats):
    original, text = tiny_tokenizers.byte_level(), SENTENCE * repeats
    named = [("<s>", BOS), ("</s>", EOS)]
    original.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=named)
    tokenizer, own = loaded(original, tmp_path), original.encode(text).ids[1:-1]
    for count in (7, 1000):
        original.enable_truncation(min(count, LIMIT), direction=side)
        framed, bare = (original.encode(text, add_special_tokens=a).ids for a in (True, False))
        for prompt, add, expected in [
            (text, None, framed),
            (text, False, bare),
            (TemplatedPrompt(text), None, bare),
            (TemplatedPrompt(text), True, framed),
            (own, True, bare),
        ]:
            fields = {"truncate": count, "truncation_side": side, "add_special_tokens": add}
            assert encode(prompt, tokenizer, **fields) == expected


@pytest.mark.parametrize(
    ("side", "kept", "expected"),
    [("left", slice(4, None), (2, 1, 3)), ("right", slice(4), (1, 1, 3))],
)
def test_truncation_may_drop_an_image_but_not_cut_one(side, kept, expected):
    images = [MediaItem(number, b"", 2, b"", 9) for number in (1, 2)]
    prompt, token_ids = MultimodalPrompt("", images, [1, 0, 1]), [9, 9, 9, 5, 5, 9, 9, 9]
    (span,) = prompt.spans(token_ids[kept], side)
    assert (span.item.number, span.start, span.end) == expected
    with pytest.raises(InvalidRequestError, match=f"cut through image {expected[0]}"):
        prompt.spans([9, 9], side)


@pytest.mark.parametrize("unit", [SENTENCE, "a", " ", "中"])
def test_a_text_that_cannot_fit_is_refused_unread(tmp_path, unit):
    original = tiny_tokenizers.byte_level()
    original.add_tokens(["=" * 300])
    # The tokenizer would fail on this end.
    text = unit * (100_000 // len(unit)) + "b" * 1000 + "\ud800"
    with pytest.raises(InvalidRequestError, match="too many for the limit of 50 tokens"):
        encode(text, loaded(original, tmp_path))


def test_a_long_text_that_fits_is_not_refused(tmp_path):
    original, text = tiny_tokenizers.byte_level(), "Salt" + "\0" * 100_000 + " and"
    original.normalizer = normalizers.Replace("\0", "")
    assert encode(text, loaded(original, tmp_path)) == original.encode("Salt and").ids


def test_a_long_text_is_listed_as_one_call_would_list_it(either_router):
    text = SENTENCE * 700 + "a" * 10_000

    def listed(text, **options):
        whole = either_router.tokenizer.encode(text, **options)
        at = list(accumulate((len(character.encode()) for character in text), initial=0))
        return [
            {"id": token_id, "text": text[start:stop], "start": at[start], "stop": at[stop]}
            for token_id, (start, stop) in zip(whole.ids, whole.offsets, strict=True)
        ]

    assert either_router.ok("/tokenize", inputs=text) == listed(text)
    chat = either_router.ok("/chat_tokenize", messages=[{"role": "user", "content": text}])
    assert chat["templated_text"] == f"<s>[user] {text}<|end|>[assistant]"
    assert chat["tokenize_response"] == listed(chat["templated_text"], add_special_tokens=False)


def test_the_longest_text_starts_to_arrive_and_holds_up_no_other(router):
    with router.stream("POST", "/tokenize", json={"inputs": "🦉" * 2_000_000}) as response:
        assert (response.status_code, next(response.iter_bytes(9))) == (200, b'[{"id":1,')
        assert len(router.ok("/tokenize", inputs="Salt")) == 2
    refused = router.post("/tokenize", json={"inputs": "a" * 2_000_001})
    assert "over 2000000 characters" in refused.json()["error"]


def test_small_work_passes_large_work_and_a_surplus_is_refused():
    async def with_body(size, work):
        body_bytes.set(size)
        return await threads.run(work)

    async def main():
        large = [asyncio.create_task(with_body(16 << 20, release.wait)) for _ in range(8)]
        large += [asyncio.create_task(threads.run(release.wait, 100_000)) for _ in range(8)]
        await asyncio.sleep(0)
        try:
            for size in (100, 20_000):
                assert await asyncio.wait_for(threads.run(lambda: "passed", size), 30) == "passed"
            with pytest.raises(OverloadedError):
                await asyncio.wait_for(threads.run(int, 2_000_000), 30)
        finally:
            release.set()
        await asyncio.gather(*large)
        assert await threads.run(int, 2_000_000) == 0

    threads, release = TieredThreadPool(1), threading.Event()
    asyncio.run(main())
