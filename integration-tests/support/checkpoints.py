"""Real models from the Hub, and tiny seeded ones saved by transformers."""

import json
import re
import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig

import tiny_tokenizers
from matching import model_class
from outrider_shard.loader.download import fetch_model
from outrider_shard.quantization.rounding import round_to_nearest
from outrider_shard.quantization.unpacked import to_kernel_layout
from tiny_configs import CONFIGS
from tiny_encoder_decoders import WHISPER_GENERATION_CONFIG
from vision_models import IMAGE, VISION_MODELS, save_processor

HUB_IDS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smolvlm-256m": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "flan-t5": "google/flan-t5-small",
    "whisper": "openai/whisper-tiny",
    "gpt2": "openai-community/gpt2",
    "granite": "ibm-granite/granite-4.0-350m",
}
_GAINS = ("expert_scale", "std_scale")
VOCAB_SIZE = 509  # prime, so that no number of shards divides it


def folder_of(name, root):
    if name in HUB_IDS:
        return fetch_model(HUB_IDS[name], None, with_weights=True).folder
    if not (root / name).exists():
        save_random(name, root / name)
    return root / name


def save_random(name, folder, **save_options):
    settings = deepcopy(VISION_MODELS[name].config if name in VISION_MODELS else CONFIGS[name])
    ids = {"bos_token_id": tiny_tokenizers.BOS, "eos_token_id": tiny_tokenizers.EOS}
    settings.get("text_config", settings).update(ids, pad_token_id=0, vocab_size=VOCAB_SIZE)
    if settings["model_type"] not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {settings['model_type']}")
    config = AutoConfig.for_model(**settings)
    model = model_class(config).from_config(config)
    generator = torch.Generator().manual_seed(0)
    randomize(model, config, generator)
    if name in ("gpu-gpt-oss", "gpu-llama4", "gpu-nemotron-h"):
        _route_without_ties(model, generator)
    if name in VISION_MODELS:  # transformers would take a sampled image token for an image's
        model.get_output_embeddings().weight.data[IMAGE] = 0
    if config.model_type == "whisper":
        vars(model.generation_config).update(WHISPER_GENERATION_CONFIG)
    if settings.get("tie_word_embeddings") is False and config.model_type == "t5":
        head = torch.randn(model.lm_head.weight.shape, generator=generator) / 4
        model.lm_head.weight = torch.nn.Parameter(head.bfloat16().float())  # it was tied anyway
    model.save_pretrained(folder, **save_options)
    if name in VISION_MODELS:
        save_processor(name, folder)
    else:
        tiny_tokenizers.save(tiny_tokenizers.byte_level(), folder)
    return folder


def randomize(model, config, generator):
    """transformers' own initial weights are so small that a wrong page would hardly show."""
    stored_buffers = ("layer_scalar", "e_score_correction_bias", "expert_bias", "logits_bias")
    stored_buffers += ("std_bias", "std_scale")
    scalars = [(key, one) for key, one in model.named_buffers() if key.endswith(stored_buffers)]
    for key, weight in (*model.named_parameters(), *scalars):
        if "conv1d.weight" in key or key.endswith("conv.conv.weight"):
            mean, spread = 0.0, 0.5
        elif key.endswith("relative_attention_bias.weight"):
            mean, spread = 0.0, 1.0
        elif key.endswith("Attention.q.weight"):  # T5's, which has the scores' scale in it
            mean, spread = 0.0, 1.3 * (config.d_model * config.d_kv) ** -0.5
        elif key.endswith("A_log"):  # so that some heads remember a whole prompt
            mean, spread = -3.0, 1.5
        elif key.endswith("sinks"):  # so that they weigh as much as many keys
            mean, spread = 2.0, 1.5
        elif weight.ndim > 1 and not key.endswith("bias"):
            mean, spread = 0.0, 1.3 * config.get_text_config().hidden_size ** -0.5
        elif key.endswith("k_norm.weight") and "gemma4" in config.model_type:
            mean = 2 * len(weight) ** -0.5  # it takes the place of the scores' scale
            spread = 0.2 * mean
        else:
            mean, spread = float(key.endswith(("weight", "_scalar", ".scale", *_GAINS))), 0.2
        # Rounded, so that runs in float32 and in bfloat16 have the same weights.
        weight.data = (
            torch.normal(mean, spread, weight.shape, generator=generator).bfloat16().float()
        )
    for key, table in model.named_buffers():
        if key.endswith(("put_min", "put_max")) and "vision" in key:  # so that some are clipped
            bound = 1 + torch.rand((), generator=generator).bfloat16()
            table.copy_(-bound if key.endswith("min") else bound)
        if key.endswith("tid2eid"):  # each token's experts
            scores = torch.rand(len(table), config.num_local_experts, generator=generator)
            table.copy_(scores.argsort()[:, : table.shape[1]])


@torch.no_grad()
def _route_without_ties(model, generator):
    """Gives each token its own experts in each layer, far ahead of the others.

    Rounding decides a near tie, and with few experts for a token that moves a logprob by up to 1.5.
    So the embedding marks them in channels that no layer writes. Their weights stay random.
    """
    count, top_k = model.config.num_local_experts, model.config.num_experts_per_tok
    marks = torch.rand(VOCAB_SIZE, count, generator=generator).argsort() < top_k
    model.get_input_embeddings().weight[:, :count] = marks / 2
    is_transposed = model.config.model_type in ("gpt_oss", "llama4_text")
    for key, weight in model.state_dict().items():
        if key.endswith((".router.weight", ".gate.weight")):
            own = torch.eye(count)[torch.randperm(count, generator=generator)]
            # It adds nothing to a marked expert's score, and is exact in bfloat16.
            weight[:, :count] = 128 // top_k * (top_k * own - 1)
        elif key.endswith("correction_bias"):
            weight /= 1024
        elif key.endswith(("post_attention_layernorm.weight", ".norm.weight")) and "layers" in key:
            weight[:count] = 1
        elif ".experts.down_proj" in key:
            (weight.mT if is_transposed and weight.ndim == 3 else weight)[:, :count] = 0
        elif any(name in key for name in ("o_proj", "out_proj", "down_proj")):
            weight[:count] = 0


def change_tensors(folder, change):
    """`change` gets them all, by name."""
    (path,) = folder.glob("*.safetensors")
    change(tensors := load_file(path))
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(path)
    return folder


def copy_with(source, folder, **changes):
    """A copy whose config has these changes. None removes a key."""
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if changes.get(key, key) is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def rounded_copy(source, folder, flag, transposed=False):
    """With the weights that `--quantize flag` serves."""
    turn = torch.t if transposed else torch.clone

    def round_all(tensors):
        for key, weight in tensors.items():
            if weight.ndim == 2 and re.search(r"layers?\.|\.h\.", key) and "gate." not in key:
                weight.copy_(
                    turn(to_kernel_layout(round_to_nearest(turn(weight), flag)).dequantized())
                )

    return change_tensors(shutil.copytree(source, folder), round_all)
