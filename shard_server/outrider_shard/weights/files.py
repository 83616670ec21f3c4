"""Which files of a model folder hold its weights."""

import json
from pathlib import Path
from typing import Any

from outrider_shard.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def read_index(folder: Path) -> dict[str, str] | None:
    """The file of each tensor, or None if the checkpoint is a single file."""
    if not (folder / INDEX_FILE).exists():
        return None
    index = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(index, dict):
        raise StartupError(f"{folder / INDEX_FILE} has no weight_map")
    return index
