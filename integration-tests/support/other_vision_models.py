"""Tiny vision models whose tower and processor are transformers' own."""

import json
from copy import deepcopy
from typing import NamedTuple
from unittest.mock import patch

import torch
import transformers
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForImageTextToText

import tiny_tokenizers
from checkpoints import VOCAB_SIZE, randomize
from driving import Output
from pictures import markdown, picture
from tiny_configs import CONFIGS
from vision_models import IMAGE

_LLAMA4_TOKENS = ["<|image|>", "<|image_start|>", "<|image_end|>"]


class OtherModel(NamedTuple):
    config: dict
    processor: dict  # as processor_config.json has it
    tokens: dict = {"image_token": "<image>"}  # noqa: RUF012
    placeholder: str = "<image>"


def _config(model_type, text, tower, **more):
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_attention_heads": 3}
    tower = sizes | {"num_hidden_layers": 3, "image_size": 16, "patch_size": 4} | tower
    parts = {"text_config": CONFIGS[text], "vision_config": tower}
    return {"model_type": model_type, "image_token_id": IMAGE} | parts | more


def _processor(name, image_name, images, side=16, **more):
    images |= {"image_processor_type": f"{image_name}ImageProcessor"}
    images = {"size": {"height": side, "width": side}} | images
    return {"processor_class": f"{name}Processor", "image_processor": images} | more


def _paligemma(text, **more):
    tower, width = _SIGLIP | {"image_size": 24}, CONFIGS[text]["hidden_size"]
    config = _config("paligemma", text, tower, projection_dim=width)
    config["text_config"] = CONFIGS[text] | more
    return OtherModel(config, _processor("PaliGemma", "Siglip", {"image_seq_length": 36}, 24))


_SIGLIP = {"model_type": "siglip_vision_model", "vision_use_head": False}
_PINPOINTS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32], [16, 48]]}
_LLAMA4_TOWER = {
    "intermediate_size": 192,
    "projector_input_dim": 40,
    "projector_output_dim": 40,
    "vision_output_dim": 40,
}

OTHER_MODELS = {
    "internvl": OtherModel(
        _config("internvl", "tiny-qwen2", {"image_size": [32, 32], "patch_size": [4, 4]}),
        _processor("InternVL", "GotOcr2", {"max_patches": 4}, 32, image_seq_length=16),
        {
            "context_image_token": "<image>",
            "start_image_token": "<boi>",
            "end_image_token": "<eoi>",
            "video_token": "<global-img>",
        },
    ),
    "llava-onevision": OtherModel(
        _config(
            *("llava_onevision", "tiny-qwen2", _SIGLIP),
            vision_aspect_ratio="anyres_max_2",  # so that the larger grids are shrunk
            **_PINPOINTS,
        ),
        _processor(
            *("LlavaOnevision", "LlavaOnevision", dict(_PINPOINTS)),
            num_image_tokens=16,
            vision_feature_select_strategy="full",
            vision_aspect_ratio="anyres_max_2",
        ),
    ),
    "vipllava": OtherModel(
        _config("vipllava", "tiny-llama", {"image_size": 24}, vision_feature_layers=[-2, 1]),
        _processor(
            *("Llava", "CLIP", {"size": {"shortest_edge": 24}, "crop_size": 24}),
            patch_size=4,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        ),
    ),
    "paligemma": _paligemma("tiny-gemma"),
    "paligemma2": _paligemma("tiny-gemma2", sliding_window=128),  # outputs go past it
    "llama4": OtherModel(
        _config("llama4", "tiny-llama4", _LLAMA4_TOWER | {"image_size": 32}),
        _processor("Llama4", "Llama4", {"max_patches": 4}, 32, patch_size=4),
        {},
        "<|image|>",
    ),
}


def save_other(name, folder):
    settings, processor, tokens, placeholder = deepcopy(OTHER_MODELS[name])
    ids = {"bos_token_id": tiny_tokenizers.BOS, "eos_token_id": tiny_tokenizers.EOS}
    settings["text_config"].update(ids, pad_token_id=0, vocab_size=VOCAB_SIZE)
    tokenizer = tiny_tokenizers.with_image_tokens()
    if name == "llama4":  # its processor writes this token, whatever its settings say
        tokenizer.add_special_tokens(["<|patch|>", *_LLAMA4_TOKENS])
        settings["image_token_id"] = tokenizer.token_to_id("<|patch|>")
    config = AutoConfig.for_model(**settings)
    model = AutoModelForImageTextToText.from_config(config)
    randomize(model, config, torch.Generator().manual_seed(0))
    # transformers would take a sampled image token for an image's.
    model.get_output_embeddings().weight.data[config.image_token_id] = 0
    model.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(processor))
    template = tiny_tokenizers.PARTS_TEMPLATE.replace("IMAGE", placeholder)
    tiny_tokenizers.save(tokenizer, folder, chat_template=template, extra_special_tokens=tokens)
    return folder


class OwnProcessor:
    """For an `Asker`: transformers' processor on the whole prompt, as a chat calls it."""

    def __init__(self, folder):
        settings = json.loads((folder / "processor_config.json").read_text())
        kind = getattr(transformers, settings.pop("processor_class"))
        images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        with patch.object(kind, "check_argument_for_proper_class"):
            self.own = kind(**settings | {"image_processor": images, "tokenizer": tokenizer})
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def of_parts(self, parts):
        text = "".join(part if isinstance(part, str) else self.own.image_token for part in parts)
        if not (images := [part for part in parts if not isinstance(part, str)]):
            return self._tokenizer.encode(text), {}
        inputs = dict(self.own(text=[text], images=[images], return_tensors="pt"))
        for unused in ("attention_mask", "labels", "aspect_ratios"):
            inputs.pop(unused, None)
        if "token_type_ids" in inputs:  # PaliGemma's: 1 is for the output, which is causal
            inputs["token_type_ids"] = pad(inputs["token_type_ids"], (0, 200), value=1)
        return inputs.pop("input_ids")[0].tolist(), inputs


def ask_over_http(client, folder):
    """The outputs for one picture and for two."""
    wide, tall, own, outputs = picture(90, 57), picture(41, 100, 1), OwnProcessor(folder), []
    for parts in ([wide, "North?"], [wide, "South?"], ["A", tall, wide, "?"]):
        parameters = {"max_new_tokens": 20, "details": True}
        found = client.ok("/generate", inputs=markdown(*parts), parameters=parameters)
        ids, logprobs = ([one[k] for one in found["details"]["tokens"]] for k in ("id", "logprob"))
        prompt, inputs = own.of_parts(parts)
        outputs.append(Output(prompt, ids, logprobs, inputs=inputs))
    return outputs
