"""Video behind a real launcher, with SmolVLM's trained weights."""

import numpy as np
import pytest
from transformers import AutoTokenizer
from transformers.image_utils import SizeDict

from clips import clip, video_part
from driving import Output
from matching import Reference
from pictures import Clip, user
from servers import launched
from watching import VideoProcessor, resize_by_torch


def moving_ball(count):
    rows, columns = np.mgrid[:120, :160]
    for at in range(count):
        is_ball = (rows - 60) ** 2 + (columns - 40 - 80 * at / count) ** 2 < 30**2
        yield np.where(is_ball[..., None], (220, 0, 0), 255).astype(np.uint8)


@pytest.mark.slow
def test_smolvlm_answers_about_a_clip_as_transformers_does(checkpoint):
    """From the file on, each side has its own decoding, sampling and resizing."""
    folder, file = checkpoint("smolvlm-256m"), clip(list(moving_ball(20)), 10)
    question = "What color is the ball?"
    # This folder has no settings for video, so transformers gets SmolVLM2's, our defaults.
    settings = {"fps": 1, "num_frames": 64, "size": SizeDict(longest_edge=512)}
    prompt, inputs = VideoProcessor(folder, resize_by_torch, **settings).of_parts(
        ["<|im_start|>User: ", Clip("video", file), f"{question}<end_of_utterance>\nAssistant:"]
    )
    body = {"messages": [user(video_part(file), question)], "max_tokens": 12, "temperature": 0}
    with launched(folder, "--dtype", "float32") as server:
        tokens = server.ok("/chat_tokenize", **body)["tokenize_response"]
        first, second = (server.ok("/v1/chat/completions", **body) for _ in range(2))
        cut = server.post("/v1/chat/completions", json={"messages": [user(video_part(file[:900]))]})
    assert [token["id"] for token in tokens] == prompt
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > len(prompt) - 32
    assert cut.is_client_error and "video 1: the file's MP4 index is missing" in cut.text

    answer = first["choices"][0]["message"]["content"]
    assert "red" in answer.lower()
    ids = AutoTokenizer.from_pretrained(folder).encode(answer, add_special_tokens=False)
    assert Reference(folder).logits(Output(prompt, ids, inputs=inputs)).argmax(-1).tolist() == ids
