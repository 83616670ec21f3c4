"""Whether an adapter was trained on another family of models, whose shapes may be the same."""

import os
import re
from pathlib import Path
from typing import Any

from outrider_runtime.errors import StartupError
from outrider_shard.lora.config import AdapterConfig
from outrider_shard.lora.sources import CONFIG_FILE
from outrider_shard.weights.files import read_json

# A word in the name of a model or a class, and how its model_type may begin. Phi and SmolLM are
# left out, since models of those names are also published as Llamas.
_FAMILY_WORDS = {
    r"(?<!o)llama(?!.?factory)": ("llama",),
    r"m(is|ix|inis)tral": ("mistral", "mixtral"),
    r"qwen(?![23](?!\d?b))": ("qwen",),  # qwen32b gives a size, and no version
    r"qwen2(?!\d?b)": ("qwen2",),
    r"qwen3(?!\d?b)": ("qwen3",),
    r"gemma(?!-?[234](?![\db]))": ("gemma",),
    r"gemma-?2(?![\db])": ("gemma2",),
    r"gemma-?3(?![\db])": ("gemma3",),
    r"gemma-?4(?![\db])": ("gemma4",),
    r"granite": ("granite", "llama"),  # its first code models are Llamas
    r"gpt-?2(?![\db]|\.\d)": ("gpt2",),
}


def check_family(config: AdapterConfig, model_config: dict[str, Any], *, reads_base: bool) -> None:
    """If it `reads_base`, a base that is a folder here is known by its config.json.

    Otherwise only names tell, and one that names no family passes.
    """
    served, base = _model_types(model_config), str(config.raw.get("base_model_name_or_path") or "")
    if reads_base and base and os.path.isfile(path := Path(base) / "config.json"):
        fits = not served.isdisjoint(_model_types(read_json(path)))
    else:
        # Not the owner or the folders above. A commit in the Hub's cache has its name higher up.
        name = re.sub(r"/snapshots/\w+$", "", base.rstrip("/")).rpartition("/")[2]
        fits = _may_be(name.rpartition("--")[2], served)
        if fits and isinstance(mapping := config.raw.get("auto_mapping"), dict):
            fits = _may_be(base := str(mapping.get("base_model_class")), served)
    if not fits:
        raise StartupError(
            f"it was trained on {base}, which is of another family than this model "
            f"({', '.join(sorted(served))}); if not, correct the base model in {CONFIG_FILE}"
        )


def _model_types(config: dict[str, Any]) -> set[str]:
    """Of the model, and of its text model."""
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    types = (str(part["model_type"]) for part in parts if "model_type" in part)
    return {name.removesuffix("_text").replace("ministral", "mistral") for name in types}


def _may_be(name: str, model_types: set[str]) -> bool:
    named = [prefixes for word, prefixes in _FAMILY_WORDS.items() if re.search(word, name.lower())]
    return not named or any(
        served.startswith(prefixes) for served in model_types for prefixes in named
    )
