"""What reaches the shard of a request's images, and what is refused."""

import json
import struct
import zlib
from itertools import count

import pytest
from PIL import Image

from image_server import FILE, image_server
from pictures import data_url, file_of, image_part, markdown, picture, user
from tiny_tokenizers import TEMPLATE
from vision_models import END, IMAGE, START

SMALL = picture(32, 16)  # 8 tokens
WRITTEN = "<boi>" + "<image>" * 8 + "<eoi>"
NOISE = file_of(Image.effect_noise((64, 64), 60))
_seeds = count(100)


@pytest.fixture(scope="module")
def router(start_vision_router):
    limits = ("--max-images", 3, "--max-image-pixels", 1_000_000, "--image-cache-tokens", 160)
    with start_vision_router(*limits, "--allow-image-network", "127.0.0.1") as router:
        router.force(" north")
        yield router
        assert "Traceback" not in router.process.log


@pytest.fixture(scope="module")
def without_bos(start_vision_router, tmp_path_factory):
    """With the default limits, and a chat template that writes no BOS."""
    config = tmp_path_factory.mktemp("template") / "config.json"
    config.write_text(json.dumps({"chat_template": TEMPLATE.replace("{{ bos_token }}", "")}))
    with start_vision_router("--tokenizer-config-path", config) as router:
        router.force(" north")
        yield router


def fresh():
    return picture(32, 16, next(_seeds))


def chat(router, *messages, **more):
    body = {"messages": list(messages), "max_tokens": 1} | more
    return router.post("/v1/chat/completions", json=body)


def generate(router, *parts, **parameters):
    body = {"inputs": markdown(*parts), "parameters": {"max_new_tokens": 1} | parameters}
    return router.post("/generate", json=body)


def prompt_of(router, response):
    assert response.status_code == 200, response.text
    return router.tokenizer.decode(router.shard.last_row.token_ids, skip_special_tokens=False)


def claiming(width, height):
    """A small PNG whose header gives this size."""
    file = bytearray(file_of(SMALL))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def test_every_way_of_sending_one_puts_its_tokens_in_its_place(router):
    assert prompt_of(router, generate(router, "A", SMALL, "B")).endswith(f"A{WRITTEN}B")
    body = {"prompt": ["C", markdown("A", SMALL, "B")], "max_tokens": 1}
    assert f"A{WRITTEN}B" in prompt_of(router, router.post("/v1/completions", json=body))
    for message in (
        user("A", SMALL, "B"),
        user("A", {"type": "image_url", "image_url": data_url(SMALL)}, "B"),
        user(
            "A", {"type": "image_url", "image_url": {"url": data_url(SMALL), "detail": "low"}}, "B"
        ),
        {"role": "user", "content": markdown("A", SMALL, "B")},
    ):
        response = chat(router, message)
        assert f"[user] A{WRITTEN}B<|end|>" in prompt_of(router, response)
        assert response.json()["usage"]["prompt_tokens"] == len(router.shard.last_row.token_ids)


def test_images_keep_their_order_through_a_chat(router):
    answer = {"role": "assistant", "content": "Yes"}
    prompt_of(router, chat(router, user(SMALL, picture(16, 16)), answer, user(picture(16, 48))))
    spans = router.shard.last_row.media
    assert [(span.end - span.start, span.grids[0].columns) for span in spans] == [
        (8, 4),
        (4, 2),
        (12, 2),
    ]


def test_other_markdown_stays_text(router):
    quoted = {"role": "assistant", "content": markdown(b"x")}
    own = {"role": "user", "content": "![](logo.png) ![alt](data:,)"}
    prompt = prompt_of(router, chat(router, own, quoted, own))
    assert own["content"] in prompt
    assert quoted["content"] in prompt
    assert not router.shard.last_row.media


def test_a_typed_placeholder_is_no_image(router):
    prompt_of(router, chat(router, user("<boi><image><eoi>", SMALL, "<image>")))
    row = router.shard.last_row
    ((start, end),) = [(span.start, span.end) for span in row.media]
    assert row.token_ids[start - 4 : end + 2] == [
        START,
        IMAGE,
        END,
        START,
        *[IMAGE] * 8,
        END,
        IMAGE,
    ]


def test_nor_is_one_in_a_tools_description(router):
    tools = [{"type": "function", "function": {"name": "draw", "description": "An <image> tag"}}]
    router.force('{"function": {"_name": "draw"}}')
    response = chat(router, user(SMALL), tools=tools, tool_choice="required")
    router.force(" north")
    assert "An <image> tag" in prompt_of(router, response)


def test_a_chat_has_one_bos_whether_its_template_writes_it_or_not(router, without_bos):
    for server in (router, without_bos):
        messages = [user(SMALL, "A")]
        assert prompt_of(server, chat(server, *messages)).startswith("<s>[user]")
        tokens = server.ok("/chat_tokenize", messages=messages)["tokenize_response"]
        assert [token["id"] for token in tokens] == server.shard.last_row.token_ids


def test_low_detail_is_the_picture_at_512_pixels_and_shares_no_cache_with_it(without_bos):
    router = without_bos
    router.shard.images.clear()

    def sent(image, detail):
        part = {"type": "image_url", "image_url": {"url": data_url(image), "detail": detail}}
        messages = [{"role": "user", "content": [part]}]
        reply = router.ok(
            "/v1/chat/completions", messages=messages, max_tokens=1, return_prompt_text=True
        )
        assert reply["prompt_text"] == "[user] <boi>[image]<eoi><|end|>[assistant]"
        last = router.shard.images[-1]
        return reply["usage"]["prompt_tokens"], list(last.shape), last.pixels

    wide, small = picture(1024, 16), picture(32, 16)
    whole = sent(wide, "auto")
    assert sent(wide, "high") == whole
    assert len(router.shard.images) == 1
    low = sent(wide, "low")
    assert len(router.shard.images) == 2
    assert low == sent(wide.resize((512, 8)), "auto")
    assert sent(small, "low") == sent(small, "auto")


def test_the_tokenizing_routes_count_them(router):
    tokens = router.ok("/tokenize", inputs=markdown("A", SMALL))
    assert [token["id"] for token in tokens].count(IMAGE) == 8
    assert (
        f"A{WRITTEN}" in router.ok("/chat_tokenize", messages=[user("A", SMALL)])["templated_text"]
    )


def test_truncation_drops_whole_images_or_is_refused(router):
    parts = (SMALL, "A", fresh(), "B")
    assert prompt_of(router, generate(router, *parts, truncate=12)).endswith(f"{WRITTEN}B")
    assert len(router.shard.last_row.media) == 1
    assert "would cut through image 2" in generate(router, *parts, truncate=8).json()["error"]


def test_a_cached_image_is_not_sent_again(router):
    image, before, metrics = fresh(), len(router.shard.images), router.metrics()
    usages = [
        chat(router, user(*parts), n=2).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        for parts in ([image, "A" * 20], [image, "A" * 20, "B"], ["Now", image])
    ]
    assert usages[0] == usages[2] == 0 < usages[1]
    assert len(router.shard.images) == before + 1
    names = ("outrider_images_total", "outrider_sent_images_total")
    assert [router.metrics()[name] - metrics[name] for name in names] == [3, 1]


def test_a_url_is_fetched_once_and_known_by_its_content(router):
    with image_server() as server:
        part, before = image_part(f"{server.url}/picture"), len(router.shard.images)
        prompt_of(router, chat(router, user(part, "A", part, FILE)))
        assert (server.connections, len(router.shard.images)) == (1, before + 1)
        prompt_of(router, generate(router, f"![]({server.url}/picture/(1))"))
    with image_server("127.0.0.2") as server:
        refusal = chat(router, user(SMALL, image_part(f"{server.url}/picture")))
        assert "image 2: it cannot be fetched: its host has a loopback" in refusal.text
        assert server.connections == 0


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([b""], "image 1: it is broken, or none of PNG"),
        ([SMALL, b"<svg></svg>"], "image 2: it is broken"),
        ([file_of(SMALL, "PCX")], "none of PNG"),
        ([NOISE[:-900]], "image 1: it cannot be decoded: image file is truncated"),
        ([file_of(picture(200, 200), "JPEG")[:-900]], "truncated"),
        ([claiming(1001, 1000)], "over 1000000 pixels (--max-image-pixels)"),
        ([claiming(2**31 - 1, 2**31 - 1)], "over 1000000 pixels"),
        ([claiming(900, 900)], "cannot be decoded"),
        ([claiming(2000, 2)], "at most 200 times the other"),
        ([SMALL] * 4, "4 images, and the limit is 3 (--max-images)"),
        (
            [picture(80, 64, seed) for seed in range(3)],
            "240 tokens, and the limit is 160 (--image-cache-tokens)",
        ),
        (["data:image/png;base64,*?*"], "base64 is not valid"),
        (["data:image/png;base64"], "no comma"),
        (["file:///picture.png"], "must begin with http://, https:// or data:"),
        ([""], "must begin with"),
        (["http://"], "no valid http(s) URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(router, urls, cause):
    urls = [url if isinstance(url, str) else data_url(url) for url in urls]
    native = generate(router, "".join(f"![]({url})" for url in urls))
    assert (native.status_code, native.json()["error_type"]) == (422, "validation")
    assert cause in native.json()["error"]
    for stream in (False, True):
        response = chat(router, user(*map(image_part, urls)), stream=stream)
        assert response.status_code == 400
        assert cause in response.json()["error"]["message"]
    prompt_of(router, generate(router, fresh()))


def test_an_image_where_the_template_has_no_place_for_it_is_refused(router):
    response = chat(router, user(SMALL) | {"role": "system"}, user("A"))
    assert response.status_code == 400
    assert "may allow them only in a user's" in response.text


def test_a_text_model_refuses_parts_and_takes_markdown_as_text(sentencepiece_router):
    router = sentencepiece_router
    response = chat(router, user("A", SMALL))
    assert response.status_code == 400
    assert "this model takes no images" in response.text
    assert "![](data:" in prompt_of(router, generate(router, b"x"))
    assert router.get("/info").json()["max_images"] == 0


AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


@pytest.mark.parametrize(
    ("path", "part", "modality"),
    [
        ("chat/completions", AUDIO, "audio"),
        ("chat/completions", {"type": "audio_url", "audio_url": {"url": "data:,"}}, "audio"),
        ("chat/completions", {"type": "video_url", "video_url": "data:,"}, "video"),
        ("responses", AUDIO, "audio"),
        ("responses", {"type": "input_audio", "audio_url": "data:,"}, "audio"),
        ("responses", {"type": "input_video", "video_url": "data:,"}, "video"),
    ],
)
def test_a_modality_that_the_model_lacks_is_refused_by_name(router, path, part, modality):
    assert router.get("/info").json()["modalities"] == ["image"]
    key = "input" if path == "responses" else "messages"
    response = router.post(f"/v1/{path}", json={key: [{"role": "user", "content": [part]}]})
    assert response.status_code == 400
    assert response.json()["error"]["message"] == f"this model takes no {modality}"
