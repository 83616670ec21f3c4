"""A model's config.json as it is written. The launcher reads it too, so this imports no torch."""

import re
from pathlib import Path
from typing import Any

from outrider_shard.errors import StartupError
from outrider_shard.quantization.scheme import read_scheme
from outrider_shard.weights.files import read_json

_GENERATES = re.compile("CausalLM|LMHead|LMModel|Generation|MTModel|Decoder|MultimodalLM")


def read_raw_config(folder: Path) -> dict[str, Any]:
    """Refuses what no tier can serve, which it can do before the weights are downloaded."""
    raw = read_json(folder / "config.json")
    kinds = {"architectures": list, "text_config": dict, "auto_map": dict}
    for key, kind in kinds.items():
        if not isinstance(raw.get(key) or kind(), kind):
            raise StartupError(f"config.json is not valid: it has {raw[key]!r} for {key}")
    names = [*(raw.get("architectures") or ()), *(raw.get("auto_map") or ())]
    if raw.get("architectures") and not _GENERATES.search(str(names)):
        raise StartupError(f"unsupported architecture {names[0]}: it does not generate text")
    read_scheme(folder, raw)
    return raw
