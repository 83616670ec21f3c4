"""CLIP and SigLIP against transformers, for texts and for images."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.siglip.image_processing_pil_siglip import SiglipImageProcessorPil

import tiny_tokenizers
from checkpoints import randomize
from outrider_router.errors import MediaError, PromptTooLongError
from outrider_router.inputs.media.markers import mark_url
from outrider_router.inputs.pooling.request import ImageInput
from pictures import data_url, file_of, picture, user
from pooling_engines import assert_close, pooling
from servers import launched

pytestmark = pytest.mark.slow

POSITIONS = 24
INPUTS = ["A small boat", picture(90, 57), "north", picture(20, 45, 1), picture(64, 64, 2), "Salt!"]
# CLIP's are in the old form of the published files.
SETTINGS = {
    "clip": {"feature_extractor_type": "CLIPFeatureExtractor", "size": 32, "crop_size": 32},
    "siglip": {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}},
}


def save_embedder(family, folder, *, has_old_eos=False):
    from tokenizers.processors import TemplateProcessing

    tokenizer = tiny_tokenizers.byte_level()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    eos = tokenizer.token_to_id("<|endoftext|>")
    ends = [("<s>", tiny_tokenizers.BOS), ("<|endoftext|>", eos)]
    tokenizer.post_processor = TemplateProcessing("<s> $A <|endoftext|>", special_tokens=ends)
    tower = {"hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 3}
    tower |= {"num_hidden_layers": 2}
    text = {"vocab_size": eos + 1, "max_position_embeddings": POSITIONS, "bos_token_id": 1}
    text |= {"eos_token_id": 2 if has_old_eos else eos}
    vision = {"image_size": 32, "patch_size": 4}  # an image has more tokens than any text
    config = AutoConfig.for_model(family, text_config=tower | text, vision_config=tower | vision)
    randomize(model := AutoModel.from_config(config), config, torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    tiny_tokenizers.save(tokenizer, folder, chat_template=None, pad_token="<|end|>")
    (folder / "preprocessor_config.json").write_text(json.dumps(SETTINGS[family]))
    return folder


@torch.no_grad()
def expected(folder, inputs):
    """Each alone, as the models' cards do it."""
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    is_clip = isinstance(model, transformers.CLIPModel)
    images = (CLIPImageProcessorPil if is_clip else SiglipImageProcessorPil).from_pretrained(folder)
    padding = {} if is_clip else {"padding": "max_length", "max_length": POSITIONS}
    outputs = [
        model.get_text_features(tokenizer(one, return_tensors="pt", **padding).input_ids)
        if isinstance(one, str)
        else model.get_image_features(**images(one, return_tensors="pt"))
        for one in inputs
    ]
    return torch.nn.functional.normalize(torch.cat([one.pooler_output for one in outputs]))


def image_input(image):
    return ImageInput(mark_url(data_url(image)))


@pytest.mark.parametrize(
    ("family", "old_eos"), [("clip", False), ("clip", True), ("siglip", False)]
)
def test_texts_and_images_in_one_batch_match(tmp_path, family, old_eos):
    folder = save_embedder(family, tmp_path, has_old_eos=old_eos)
    with pooling(folder) as pool:
        found = pool([one if isinstance(one, str) else image_input(one) for one in INPUTS])
        assert_close(found.values, expected(folder, INPUTS))
        with pytest.raises(PromptTooLongError, match=f"the limit is {POSITIONS}"):
            pool(["boat " * 40])
        with pytest.raises(MediaError, match="image 2: "):
            pool([image_input(INPUTS[1]), image_input(file_of(INPUTS[1])[:200])])


def test_over_http_as_data_urls_and_as_messages(tmp_path):
    folder, url = save_embedder("clip", tmp_path), "http://a.example/b.png"
    with launched(folder, "--dtype", "float32", "--http-workers", 2) as server:

        def embed(**body):
            response = server.post("/v1/embeddings", json=body)
            assert response.status_code == 200, response.text
            return np.array([one["embedding"] for one in response.json()["data"]])

        inputs = [one if isinstance(one, str) else data_url(one) for one in INPUTS]
        assert_close(embed(input=[*inputs, url]), expected(folder, [*INPUTS, url]))
        for parts in (["A small boat"], [INPUTS[1], ""]):
            assert_close(embed(messages=[user(*parts)]), expected(folder, parts[:1]))
        both = server.post("/v1/embeddings", json={"messages": [user(*INPUTS[:2])]})
        assert both.status_code == 400
        assert "either a text or one image" in both.text
