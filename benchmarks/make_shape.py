"""Writes a model folder with no weights, for `launcher --load-format dummy`."""

import json
from pathlib import Path
from typing import Any

import click
from huggingface_hub import hf_hub_download

_SHAPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("shapes/*.json"))}
_DRAFTERS = {path.stem: path for path in sorted(Path(__file__).parent.glob("shapes/drafters/*"))}
_EMBEDDER_POOLING = {"bert-base": "mean", "qwen3-embedding-0.6b": "lasttoken"}
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OWN_TOKENIZERS = {"bert-base": "google-bert/bert-base-uncased"}
_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
_W8A8 = {
    "weights": _INT8 | {"strategy": "channel"},
    "input_activations": _INT8 | {"strategy": "token", "dynamic": True},
}
# What Qwen's FP8 checkpoints keep in 16 bits, in each layer.
_KEPT_IN_FP8 = (
    *("linear_attn.in_proj_a", "linear_attn.in_proj_b"),
    *("mlp.gate", "mlp.shared_expert_gate"),
)
_IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@click.command(context_settings={"show_default": True})
@click.argument("shape", type=click.Choice([*_SHAPES, *_DRAFTERS]))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--tokenizer",
    help="A Hub id, or the path of a byte-level BPE's tokenizer.json. By default SmolLM2's, and "
    "for bert-base BERT's.",
)
@click.option("--w8a8", is_flag=True, help="As a checkpoint with INT8 weights and inputs.")
@click.option("--fp8", is_flag=True, help="As a checkpoint in FP8, with blocks of 128 by 128.")
@click.option("--images", is_flag=True, help="Let a Qwen3.5 shape take images, and not only text.")
def main(
    shape: str, folder: Path, tokenizer: str | None, w8a8: bool, fp8: bool, images: bool
) -> None:
    """Write SHAPE's config to FOLDER, with a real tokenizer padded so that every id has text.

    A drafter, for --draft-model, gets only its config.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if shape in _DRAFTERS:
        if w8a8 or fp8:
            raise click.UsageError("a drafter's shape cannot be quantized")
        (folder / "config.json").write_bytes(_DRAFTERS[shape].read_bytes())
        return
    tokenizer = tokenizer or _OWN_TOKENIZERS.get(shape, _TOKENIZER)
    source = (
        tokenizer if Path(tokenizer).is_file() else hf_hub_download(tokenizer, "tokenizer.json")
    )
    content = json.loads(Path(source).read_bytes())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in content["added_tokens"]}
    config = json.loads(_SHAPES[shape].read_bytes())
    size = config.get("text_config", config)["vocab_size"]
    vocabulary |= {f"\u0120w{index}": index for index in range(len(vocabulary), size)}

    if config.keys() >= _IMAGE_TOKENS.keys():
        _add_vision_files(config, content, folder, images=images)
    elif images:
        raise click.UsageError(f"{shape} has no vision tower that --images can turn on")
    if config["model_type"] == "whisper":
        _add_whisper_files(config, content, folder)
    if shape in _EMBEDDER_POOLING:
        config["vocab_size"] = max(size, len(vocabulary))
        _add_pooling_files(_EMBEDDER_POOLING[shape], config["hidden_size"], folder)
    if w8a8:
        groups = {"config_groups": {"group_0": _W8A8}}
        config["quantization_config"] = {"quant_method": "compressed-tensors"} | groups
    if fp8:
        config["quantization_config"] = _block_fp8(config)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')


def _block_fp8(config: dict[str, Any]) -> dict[str, Any]:
    prefix = "model.language_model" if "text_config" in config else "model"
    layers = range(config.get("text_config", config)["num_hidden_layers"])
    kept = [f"{prefix}.layers.{index}.{name}" for index in layers for name in _KEPT_IN_FP8]
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", *kept],
    }


def _add_pooling_files(mode: str, width: int, folder: Path) -> None:
    """As sentence-transformers saves them."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
        for i, (name, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    pooling = {"word_embedding_dimension": width, "pooling_mode": mode}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


def _add_vision_files(
    config: dict[str, Any], tokenizer: dict[str, Any], folder: Path, *, images: bool
) -> None:
    """With the published limits on an image's size. Without that file, only text is served."""
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    for setting, text in _IMAGE_TOKENS.items():
        vocabulary[text] = vocabulary.pop(f"\u0120w{config[setting]}")
        added.append(added[0] | {"id": config[setting], "content": text})
    path = folder / "preprocessor_config.json"
    if config["model_type"] == "qwen2_5_vl":
        path.write_text(json.dumps({"min_pixels": 3136, "max_pixels": 12_845_056}))
    elif images:
        limits = {"min_pixels": 65_536, "max_pixels": 16_777_216}
        path.write_text(json.dumps(limits | {"patch_size": config["vision_config"]["patch_size"]}))
    else:
        path.unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def _add_whisper_files(config: dict[str, Any], tokenizer: dict[str, Any], folder: Path) -> None:
    """Whisper's special tokens end the vocabulary, in their published order."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    tasks, times = ("translate", "transcribe"), [f"{step / 50:.2f}" for step in range(1501)]
    others = ("startoflm", "startofprev", "nospeech")
    names = ["endoftext", "startoftranscript", *LANGUAGES, *tasks, *others, "notimestamps", *times]
    ids = {name: index for index, name in enumerate(names, config["eos_token_id"])}
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    for token in added:  # of the source, which may have the same names
        token["content"] = text = f"<|source{token['id']}|>"
        vocabulary.pop(next(key for key, index in vocabulary.items() if index == token["id"]))
        vocabulary[text] = token["id"]
    for name, index in ids.items():
        vocabulary[f"<|{name}|>"] = vocabulary.pop(f"\u0120w{index}")
        added.append(
            added[0] | {"id": index, "content": f"<|{name}|>", "special": name not in times}
        )
    shared = ("begin_suppress_tokens", "decoder_start_token_id", "eos_token_id")
    generation = {name: config[name] for name in shared} | {
        "is_multilingual": True,
        "lang_to_id": {f"<|{name}|>": ids[name] for name in LANGUAGES},
        "task_to_id": {name: ids[name] for name in tasks},
        "no_timestamps_token_id": ids["notimestamps"],
        "prev_sot_token_id": ids["startofprev"],
        "max_initial_timestamp_index": 50,
        "suppress_tokens": [ids[name] for name in ("startoftranscript", *tasks, *others)],
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    features = {"feature_size": config["num_mel_bins"], "sampling_rate": 16_000, "chunk_length": 30}
    (folder / "preprocessor_config.json").write_text(json.dumps(features))


if __name__ == "__main__":
    main()
