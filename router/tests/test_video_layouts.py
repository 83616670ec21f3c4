"""Each family's frames, sizes and pixels against transformers' video processors."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

import tiny_tokenizers
from clips import clip, scenes
from outrider_proto import generate_pb2 as pb
from outrider_router.errors import VideoError
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.video.loading import load_for_video
from outrider_router.inputs.video.smolvlm import in_words
from outrider_router.scheduler.request import MediaItem
from outrider_runtime.config import MultimodalConfig, OutriderConfig
from vision_models import END, IMAGE, START
from watching import decoded, resize_by_torch, stand_ins, video_processor_class

# As the published models have them.
SETTINGS = {
    "qwen2_5_vl": {"min_pixels": 3136, "max_pixels": 12845056, "fps": 2},
    "qwen3_vl": {"size": {"shortest_edge": 4096, "longest_edge": 25165824}},
    "smolvlm": {
        "size": {"longest_edge": 2048},
        "max_image_size": {"longest_edge": 512},
        "video_sampling": {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 512}},
    },
}
TOWERS = {
    "qwen2_5_vl": {"token_pixels": 28, "tile_frames": 2},
    "qwen3_vl": {"token_pixels": 32, "tile_frames": 2},
    "smolvlm": {"tile_pixels": 512, "tile_tokens": 64},
}
UNLIMITED = {"max_video_tokens": 2**30, "image_cache_tokens": 2**30}


@pytest.fixture
def load(tmp_path):
    tiny_tokenizers.save(tiny_tokenizers.with_image_tokens(), tmp_path)

    def load(family, changes=None, **limits):
        settings = SETTINGS[family] | (changes or {})
        (tmp_path / "video_preprocessor_config.json").write_text(json.dumps(settings))
        tower = TOWERS[family] | {"video_token_id": IMAGE, "frame_token_ids": [START, END]}
        config = OutriderConfig(multimodal=MultimodalConfig(**limits))
        info = pb.VisionInfo(family=family, **tower)
        return load_for_video(info, tmp_path, ModelTokenizer(tmp_path), config)

    return load


def videos(count):
    rng = random.Random(0)
    for _ in range(count):
        frames, fps = int(2 ** rng.uniform(1, 15)), rng.choice((1, 12.5, 24, 30000 / 1001, 30, 60))
        height, width = rng.choice(((1080, 1920), (1280, 720), (2160, 3840), (20, 90), (333, 500)))
        yield SimpleNamespace(
            frame_count=frames, fps=fps, seconds=frames / fps, height=height, width=width
        )


@pytest.mark.slow
@pytest.mark.parametrize("is_capped", [False, True])
@pytest.mark.parametrize("family", SETTINGS)
def test_the_same_frames_are_taken_at_the_same_size(load, tmp_path, family, is_capped):
    layout = load(family, {"cap_pixels_per_frame": is_capped}, **UNLIMITED)
    theirs = video_processor_class(family).from_pretrained(tmp_path)
    for video in videos(300):
        sample = layout._sample(video, False)
        metadata = VideoMetadata(video.frame_count, video.fps, duration=video.seconds)
        expected = [at for at in theirs.sample_frames(metadata).tolist() if at < video.frame_count]
        assert sample.indices[: len(expected)] == expected
        assert len(sample.indices) == len(expected) + len(expected) % 2 * (family != "smolvlm")
        if family != "smolvlm":
            blank = torch.empty(1, len(expected), 3, video.height, video.width, device="meta")
            options = {"temporal_factor": 2, "cap_pixels_per_frame": is_capped}
            with stand_ins(lambda _, size, **__: size):
                size = theirs.resize(blank, theirs.size, 3, 2 * theirs.patch_size, **options)
            assert (sample.height, sample.width) == size


@pytest.mark.slow
@pytest.mark.parametrize("family", SETTINGS)
def test_pixels_are_within_rounding_of_those_that_torch_resizes(load, tmp_path, family):
    file, layout = clip(scenes(9, 150, 100), 4), load(family)
    media = layout.prepare(MediaItem(1, b"", 0, file, IMAGE))
    theirs = video_processor_class(family).from_pretrained(tmp_path)
    frames, _ = decoded(theirs, file)
    with stand_ins(resize_by_torch):
        options = {"do_sample_frames": False, "do_rescale": False, "do_normalize": False}
        found = theirs(frames, return_tensors="pt", **options)
    ours = torch.tensor(np.frombuffer(media.pixels, np.uint8)).view(*media.shape)
    if family != "smolvlm":
        ours = ours.unflatten(1, (3, 2)).transpose(1, 2).flatten(0, 1)
        ours = theirs.patchify(ours[None], theirs.patch_size, 2, 2)[0]
    errors = (ours.flatten().int() - found[theirs.model_input_names[0]].flatten()).abs()
    assert errors.max() <= 2  # each axis is rounded to 8 bits


@pytest.mark.parametrize("family", SETTINGS)
def test_a_video_is_reduced_to_the_limit_of_tokens(load, family):
    layout, counts = load(family, max_video_tokens=2000), []
    for video in videos(100):
        counts.append(layout._to_tokens(video, layout._sample(video, False)).token_count)
    assert 1900 < max(counts) <= layout.max_tokens <= 2000


def test_what_cannot_be_served(load, caplog):
    with pytest.raises(VideoError, match=r"at least 64 tokens.* 10 \(--max-video-tokens\)"):
        load("smolvlm", max_video_tokens=10).read(clip(scenes(2)), False)
    assert load("smolvlm", max_video_tokens=0) is None
    assert load("qwen3_vl", {"fps": -1}) is None
    assert "$.fps" in caplog.text


def test_numbers_are_written_as_num2words_does():
    written = "one, thirteen, twenty, sixty-four, one hundred, one hundred and twenty-eight"
    assert ", ".join(map(in_words, (1, 13, 20, 64, 100, 128))) == written
