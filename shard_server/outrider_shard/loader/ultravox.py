"""Joins a published Ultravox with the language model that it names. It imports no torch.

Such a repository has only the audio tower. The joined folder holds links, and a config of both.
"""

import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path
from safetensors import SafetensorError, safe_open

from outrider_runtime.errors import StartupError
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.weights.files import find_weights
from outrider_shard.weights.small_files import files_in, files_in_use

_VERSION = 1  # of the joined folder's form
_INDEX = "model.safetensors.index.json"


def text_model_of(raw_config: dict[str, Any]) -> str | None:
    """The id of the language model whose weights the repository lacks."""
    named = raw_config.get("text_model_id") if raw_config.get("model_type") == "ultravox" else None
    return str(named) if named else None


def join_folders(own: Path, text: Path, *, with_weights: bool) -> Path:
    """Its name follows from its content, so that processes can make it at the same time."""
    text_config = read_raw_config(text)
    config = read_raw_config(own) | {"text_config": text_config, "text_model_id": None}
    config.pop("auto_map", None)
    if quantization := text_config.get("quantization_config"):
        config["quantization_config"] = quantization
    links = {
        name: folder / name
        for folder in (text, own)
        for name in files_in_use(files_in(folder))
        if (folder / name).exists() and (folder == own or name == "generation_config.json")
    }
    written: dict[str, object] = {"config.json": config}
    if with_weights:
        stored = {
            f"{part}-{path.name}": path
            for part, folder in (("text", text), ("audio", own))
            for path in _weight_files(folder)
        }
        links |= stored
        written[_INDEX] = {"weight_map": {k: n for n, path in stored.items() for k in _keys(path)}}
    content = json.dumps([_VERSION, links, written], default=str, sort_keys=True)
    root = cached_assets_path("outrider", "ultravox")
    joined = root / hashlib.sha256(content.encode()).hexdigest()[:32]
    with tempfile.TemporaryDirectory(dir=root) as parent:
        (made := Path(parent) / "joined").mkdir()
        for name in links.keys() - written.keys():
            (made / name).parent.mkdir(exist_ok=True)
            (made / name).symlink_to(links[name])
        for name, values in written.items():
            (made / name).write_text(json.dumps(values))
        with suppress(OSError):  # it is there already
            made.rename(joined)
    return joined


def _weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in find_weights(folder, None, trusted=False).names]


def _keys(path: Path) -> list[str]:
    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
