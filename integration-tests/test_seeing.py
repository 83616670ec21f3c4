"""Vision models behind a real launcher."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image

from driving import Output
from matching import Reference, assert_greedy_match
from outrider_proto import generate_pb2 as pb
from photos import photos
from pictures import data_url, image_part, markdown, picture, user
from seeing import Asker, Processor
from servers import launched, wait_until
from shard_group import shard_group

WIDE, TALL = picture(90, 57), picture(41, 100, 1)


def answer(server, *parts, **more):
    body = {"messages": [user(*parts)], "max_tokens": 4, "temperature": 0, "logprobs": True}
    (choice,) = server.ok("/v1/chat/completions", **body | more)["choices"]
    return [(token["bytes"], token["logprob"]) for token in choice["logprobs"]["content"]]


def is_same(ours, theirs):
    return ours == [(token, pytest.approx(logprob, abs=1e-5)) for token, logprob in theirs]


def test_it_matches_transformers_on_tgis_route_and_scores_the_prompt(vision_server, checkpoint):
    folder, parts = checkpoint("qwen2.5-vl"), ["Is", WIDE, "like", TALL, "?"]
    prompt, inputs = Processor(folder).of_parts(parts)
    for scores in (False, True, False):
        parameters = {"max_new_tokens": 8, "details": True, "decoder_input_details": scores}
        found = vision_server.ok("/generate", inputs=markdown(*parts), parameters=parameters)
        assert [token["id"] for token in found["details"]["prefill"]] == prompt * scores
        ids, logprobs = zip(
            *((t["id"], t["logprob"]) for t in found["details"]["tokens"]), strict=True
        )
        output = Output(prompt, list(ids), list(logprobs), inputs=inputs)
        assert_greedy_match(Reference(folder), [output])


def test_openais_client_finds_the_picture_cached_in_a_second_question(vision_server):
    with openai.OpenAI(base_url=str(vision_server.base_url.join("/v1")), api_key="-") as client:
        first, second = (
            client.chat.completions.create(
                model="tgi", messages=[user(picture(80, 64, 2), question)], max_tokens=2
            ).usage
            for question in ("Which boat goes north?", "Which goes south?")
        )
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens >= 80


@pytest.mark.parametrize(("url", "clean"), photos().values(), ids=photos())
def test_a_photo_as_people_have_it_gets_the_answer_of_a_clean_copy(vision_server, url, clean):
    expected = answer(vision_server, clean, "?")
    assert is_same(answer(vision_server, image_part(url), "?"), expected)
    assert not is_same(answer(vision_server, clean.rotate(180), "?"), expected)


def test_a_typed_placeholder_crashes_no_step(vision_server):
    for parts in (["<image>"], ["<boi><image><eoi>" * 3], ["<boi>", WIDE, "<image>" * 99]):
        assert len(answer(vision_server, *parts, ignore_eos=True)) == 4
    assert "ERROR" not in vision_server.process.log


@pytest.mark.slow
def test_memory_levels_off_over_rounds_of_distinct_requests(checkpoint):
    """A round's files are 25 MB, and so are their pixels."""

    def ask(index):
        noise = np.random.default_rng(index).integers(0, 256, (290, 290, 3), np.uint8)
        parts = [str(index), *[Image.fromarray(noise)] * (index % 3 == 0)]
        server.ok("/generate", inputs=markdown(*parts), parameters={"max_new_tokens": 1})

    flags = ("--dtype", "float32", "--image-cache-tokens", 800, "--max-batch-total-tokens", 4096)
    with launched(checkpoint("qwen2.5-vl"), *flags) as server, ThreadPoolExecutor(4) as pool:
        sizes = []
        for first in range(0, 1500, 300):
            list(pool.map(ask, range(first, first + 300)))
            sizes.append([child.memory_info().rss for child in server.process.children()])
    assert max(np.subtract(sizes[-1], sizes[1])) < 20e6, sizes


@pytest.mark.slow
def test_smolvlm_matches_transformers_in_every_way(checkpoint):
    """A picture has five tiles of 64 tokens, so the chunks end inside them."""
    folder, question = checkpoint("smolvlm-256m"), " Which colours does it have, and where?"
    wide, tall = picture(640, 150), picture(100, 420, 1)
    with shard_group(folder, 1) as group, group.driver(128, max_prefill_tokens=100) as driver:
        asker = Asker(driver, folder, group.stubs[0].Info(pb.InfoRequest()).vision)
        outputs = asker.ask(["User:", wide, question], ["User: What is the capital of France?"])
        outputs += asker.ask(["User:", wide, " Describe it."], ["User:", wide, tall, question])
    assert any(step.encodes and step.decode.rows for step in driver.steps)
    assert min(output.cached_tokens for output in outputs[2:]) >= 5 * 64
    assert driver.sent_images == 2
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.slow
def test_smolvlm_chats_as_its_processor_would_have_it(checkpoint):
    folder, red = checkpoint("smolvlm-256m"), Image.new("RGB", (400, 100), "red")
    question = "What colour is this? Answer with one word."
    processor = Processor(folder)
    prompt, _ = processor(
        f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:", [red]
    )
    with launched(folder) as server:
        tokens = server.ok("/chat_tokenize", messages=[user(red, question)])["tokenize_response"]
        assert [token["id"] for token in tokens] == prompt
        found = server.ok("/v1/chat/completions", messages=[user(red, question)], temperature=0)
    assert "red" in found["choices"][0]["message"]["content"].lower()


def test_requests_with_images_outlive_the_shard(vision_server):
    """One is in the middle of its output, and the other's image has not reached the shard."""
    server, long = vision_server, {"max_tokens": 1500, "ignore_eos": True}
    running, waiting = [WIDE, "and", TALL], [image_part(data_url(picture(64, 64, 5)))]
    expected = answer(server, *running, **long)
    (shard,) = server.process.components("shard")
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(answer, server, *running, **long)
        wait_until(lambda: server.metrics()["tgi_batch_current_size"])
        shard.send_signal(signal.SIGSTOP)
        second = pool.submit(answer, server, *waiting)
        wait_until(lambda: server.metrics()["tgi_queue_size"])
        assert not first.done()
        shard.kill()
    assert [token for token, _ in first.result()[:200]] == [token for token, _ in expected[:200]]
    assert len(first.result()) == len(expected)
    assert is_same(second.result(), answer(server, *waiting, cache_salt="cold"))
