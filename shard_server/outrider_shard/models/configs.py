"""A model's config.json. The launcher checks it too, so this imports no torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outrider_proto.process.folders import without_byte_order_marks
from outrider_shard.errors import StartupError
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
    if raw.get("quantization_config"):
        raise StartupError("config.json has a quantization_config; only plain weights load")
    return raw


def read_config(folder: Path, *, with_own_code: bool = False) -> Any:
    """transformers fills in the family's defaults, and translates older spellings."""
    from transformers import AutoConfig

    with blaming_the_config(), without_byte_order_marks(folder) as clean:
        return AutoConfig.from_pretrained(clean, trust_remote_code=with_own_code)


@contextmanager
def blaming_the_config() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise StartupError(f"config.json is not valid: {error}") from error
