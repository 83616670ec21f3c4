"""Which files of a model folder hold its weights."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from outrider_shard.errors import StartupError

_PARTS = 32


class Format(NamedTuple):
    single_file: str

    @property
    def index_file(self) -> str:
        return f"{self.single_file}.index.json"

    def is_in(self, folder: Path) -> bool:
        return (folder / self.single_file).exists() or (folder / self.index_file).exists()


SAFETENSORS = Format("model.safetensors")
PICKLE = Format("pytorch_model.bin")


def format_of(folder: Path, *, trusted: bool) -> Format:
    if SAFETENSORS.is_in(folder):
        return SAFETENSORS
    if trusted and PICKLE.is_in(folder):
        return PICKLE
    also = f" or {PICKLE.single_file}" if trusted else "; pickled weights need --trust-remote-code"
    raise StartupError(f"{folder} has no {SAFETENSORS.single_file}{also}")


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


def read_index(folder: Path, form: Format = SAFETENSORS) -> dict[str, str] | None:
    """The file of each tensor, or None if the checkpoint is a single file."""
    path = folder / form.index_file
    if not path.exists():
        return None
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict):
        raise StartupError(f"{path} has no weight_map")
    if not all(isinstance(file, str) for file in index.values()):
        raise StartupError(f"the weight_map of {path} has a value that is not a file's name")
    return index


def weight_files(folder: Path, form: Format) -> list[str]:
    index = read_index(folder, form)
    return sorted(set(index.values())) if index else [form.single_file]


def may_have_tensor(folder: Path, ending: str) -> bool:
    """True also while the weights are not there to look at."""
    try:
        names = read_index(folder) or safe_open(folder / SAFETENSORS.single_file, "numpy").keys()
    except (OSError, SafetensorError):
        return not PICKLE.is_in(folder)
    return any(name.endswith(ending) for name in names)


def fingerprint(folder: Path, config: object) -> str:
    """Tells checkpoints apart by small parts of their files: reading all would take minutes."""
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        with suppress(OSError), path.open("rb") as file:
            for part in range(_PARTS):
                file.seek(path.stat().st_size * part // _PARTS)
                digest.update(file.read(1024))
    return digest.hexdigest()
