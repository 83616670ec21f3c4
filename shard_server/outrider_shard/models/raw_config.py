"""A model's config.json as it is written. The launcher reads it too, so this imports no torch."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from outrider_runtime.errors import StartupError
from outrider_shard.models.drafters.kinds import head_kind
from outrider_shard.models.registry import GENERATING_CLASS, is_encoder
from outrider_shard.models.unimplemented_settings import check_implemented
from outrider_shard.quantization.scheme import read_scheme
from outrider_shard.weights.files import read_json


def read_raw_config(folder: Path) -> dict[str, Any]:
    """Refuses what no tier can serve, which it can do before the weights are downloaded."""
    if not os.path.lexists(folder / "config.json"):
        raise no_config(folder, lambda name: (folder / name).exists())
    raw = read_json(folder / "config.json")
    kinds = {"architectures": list, "text_config": dict, "auto_map": dict, "model_type": str}
    for key, kind in kinds.items():
        if not isinstance(raw.get(key) or kind(), kind):
            raise StartupError(f"config.json is not valid: it has {raw[key]!r} for {key}")
    if head_kind(raw):
        return raw
    if not (is_encoder(raw) or (raw.get("text_config") or raw).get("is_causal", True)):
        raise StartupError("config.json sets is_causal to false, so the model cannot generate")
    check_implemented(raw)
    read_scheme(folder, raw)
    return raw


def generates(raw: dict[str, Any]) -> bool:
    """Whether the class in config.json is one that generates text."""
    if not (names := raw.get("architectures")):
        return not is_encoder(raw)
    # A model's own code may offer a language model beside the class that was saved.
    is_classifier = str(names[0]).endswith("ForSequenceClassification")
    found = GENERATING_CLASS.search(str([*names, *(raw.get("auto_map") or ())]))
    return found is not None and not is_classifier


def unsupported(architecture: object, reason: str) -> StartupError:
    return StartupError(
        f"unsupported architecture {architecture}: {reason}; "
        "give a model that generates text, transcribes speech, or embeds or classifies text"
    )


def no_config(model: object, has: Callable[[str], bool]) -> StartupError:
    """`has` says whether the folder or repository has a file."""
    if has("adapter_config.json"):
        fix = "it is an adapter: give its base model as the model, and this in --lora-adapters"
    else:
        fix = "give a model that transformers has saved: GGUF and consolidated.* files are not read"
    return StartupError(f"{model} has no config.json; {fix}")
