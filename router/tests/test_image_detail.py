"""`image_url.detail`, as the shard and the client see it."""

from pictures import data_url, picture


def test_low_detail_is_the_picture_at_512_pixels_and_shares_no_cache_with_it(start_vision_router):
    def sent(image, detail):
        part = {"type": "image_url", "image_url": {"url": data_url(image), "detail": detail}}
        messages = [{"role": "user", "content": [part]}]
        reply = router.ok(
            "/v1/chat/completions", messages=messages, max_tokens=1, return_prompt_text=True
        )
        assert reply["prompt_text"] == "<s>[user] <boi>[image]<eoi><|end|>[assistant]"
        last = router.shard.images[-1]
        return reply["usage"]["prompt_tokens"], list(last.shape), last.pixels

    wide, small = picture(1024, 16), picture(32, 16)
    with start_vision_router() as router:
        router.force(" north")
        whole = sent(wide, "auto")
        assert sent(wide, "high") == whole
        assert len(router.shard.images) == 1
        low = sent(wide, "low")
        assert len(router.shard.images) == 2
        assert low == sent(wide.resize((512, 8)), "auto")
        assert sent(small, "low") == sent(small, "auto")
