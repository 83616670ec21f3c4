"""Pictures, video and audio on a GPU, as a user starts them."""

import pytest
import torch
from torch.nn.functional import pad

from audio_models import AudioReference, save_audio_model, sound
from clips import clip, scenes, video_part
from driving import Output
from matching import assert_half_precision_match
from other_vision_models import ask_over_http, save_other
from pictures import Clip, markdown, picture, user
from seeing import Processor
from servers import launched
from watching import VideoProcessor, with_video

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "name",
    ["gpu-qwen3-vl", "gpu-qwen3.5-vl", "gpu-gemma4-vl", "gpu-gemma4-small-vl", "gpu-mistral3"],
)
def test_pictures_match_in_graphs(checkpoint, device, name):
    folder, outputs = checkpoint(name), []
    wide, tall = picture(90, 57), picture(41, 100, 1)
    flags = ("--dtype", "bfloat16", "--max-batch-total-tokens", 8192, "--cuda-graphs", "1,8")
    with launched(folder, *flags) as client:
        for parts in ([wide, "North?"], [wide, "South?"], ["A", tall, wide, "?"], ["A boat"]):
            parameters = {"max_new_tokens": 20, "details": True}
            found = client.ok("/generate", inputs=markdown(*parts), parameters=parameters)
            tokens = found["details"]["tokens"]
            ids, logprobs = ([token[key] for token in tokens] for key in ("id", "logprob"))
            prompt, inputs = Processor(folder).of_parts(parts)
            outputs.append(Output(prompt, ids, logprobs, inputs=inputs))
        assert client.metrics()["outrider_cached_tokens_total"] > 0
        assert "warm-up missed" not in client.process.log
    assert_half_precision_match(folder, outputs, torch.bfloat16, device)


@pytest.mark.parametrize("name", ["qwen2-audio", "voxtral", "ultravox", "gemma4"])
def test_audio_towers_match(tmp_path, name):
    template = "{{ bos_token }}{{ messages[0].content }}"
    reference = AudioReference(folder := save_audio_model(name, tmp_path / name, template))
    parts = [sound(2 if name == "qwen2-audio" else 4.5), "or", sound(0.7, 1), "?"]
    body = {"messages": [user(*parts)], "max_tokens": 1, "temperature": 0, "logprobs": True}
    with launched(folder, "--dtype", "float32", "--max-batch-total-tokens", 8192) as client:
        answer = client.ok("/v1/chat/completions", **body)
    prompt, inputs = reference.of_parts(parts)
    expected = reference.logits(Output(prompt, [0], inputs=inputs)).log_softmax(-1).max()
    (token,) = answer["choices"][0]["logprobs"]["content"]
    assert token["logprob"] == pytest.approx(float(expected), abs=1e-2)


@pytest.mark.parametrize("name", ["internvl", "llava-onevision", "paligemma2"])
def test_a_tower_through_transformers_matches(tmp_path, device, name):
    folder = save_other(name, tmp_path)
    flags = ("--dtype", "bfloat16", "--max-batch-total-tokens", 8192, "--cuda-graphs", "1,8")
    with launched(folder, *flags) as client:
        outputs = ask_over_http(client, folder)
    assert_half_precision_match(folder, outputs, torch.bfloat16, device)


@pytest.mark.parametrize("name", ["gpu-qwen2.5-vl", "gpu-qwen3.5-vl"])
def test_a_video_matches(checkpoint, device, tmp_path, name):
    folder, outputs = with_video(checkpoint(name), tmp_path / name), []
    video = Clip("video", clip(scenes(37, 56, 40), 7))
    flags = ("--dtype", "bfloat16", "--max-batch-total-tokens", 8192, "--cuda-graphs", "1,8")
    with launched(folder, *flags) as client:
        for question in ("North?", "South?"):
            body = {"messages": [user(video_part(video.file), question)], "temperature": 0}
            body |= {"max_tokens": 20, "skip_special_tokens": False, "logprobs": True}
            found = client.ok("/v1/chat/completions", **body, return_token_ids=True)
            (choice,), prompt = found["choices"], found["prompt_token_ids"]
            logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
            written = choice["token_ids"][: len(logprobs)]  # an EOS has none
            ids, inputs = VideoProcessor(folder).of_parts([video])
            start = prompt.index(ids[1])
            assert prompt[start:][: len(ids) - 1] == ids[1:]
            inputs["mm_token_type_ids"] = pad(inputs["mm_token_type_ids"], (start - 1, 0))
            outputs.append(Output(prompt, written, logprobs, inputs=inputs))
        assert "warm-up missed" not in client.process.log
    assert_half_precision_match(folder, outputs, torch.bfloat16, device)
