"""Which files of a model folder hold its weights, and why a file cannot be read."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from outrider_runtime import folders
from outrider_runtime.errors import StartupError

# In the order in which transformers looks for them.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MEDUSA_NAMES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_NAMED_SUFFIXES = (".safetensors", ".safetensors.index.json")
_FINGERPRINT_SAMPLES = 32


class WeightFiles(NamedTuple):
    """A checkpoint's files, by their names within its folder."""

    names: list[str]
    weight_map: dict[str, str]  # each tensor's file; empty for a single file
    are_pickled: bool


def has_only_medusa_heads(config: Mapping[str, Any]) -> bool:
    """Without a base model's name, the heads lie unused beside a whole model's weights."""
    return "medusa_num_heads" in config and "base_model_name_or_path" in config


def choose_weights(
    model: object, config: Mapping[str, Any], has: Callable[[str], bool], *, trusted: bool
) -> str:
    """The file or the index that transformers would start from. Errors name the `model`."""
    if (named := config.get("transformers_weights")) is not None:
        if not (_stays_inside(named) and named.endswith(_NAMED_SUFFIXES)):
            raise StartupError(
                f"config.json has {named!r} for transformers_weights; it must name a safetensors "
                "file or index within the model's folder"
            )
        if not has(named):
            raise StartupError(f"{model} has no {named}, which its config.json names")
        return str(named)
    names: tuple[str, ...] = _USUAL_NAMES
    if has_only_medusa_heads(config):
        names = _MEDUSA_NAMES
    if (found := next(filter(has, names), None)) is None:
        raise StartupError(
            f"{model} has no {names[0]} and no {names[1]}; give a model that "
            "transformers has saved: GGUF, ONNX and consolidated.* files are not read"
        )
    if _is_pickled(found) and not trusted:
        raise StartupError(
            f"{model} has {found} and no {names[0]}; pickled weights need --trust-remote-code"
        )
    return found


def weight_files(folder: Path, chosen: str) -> WeightFiles:
    """The files behind what `choose_weights` gave. Only an index has to be downloaded yet."""
    if not chosen.endswith(".index.json"):
        return WeightFiles([chosen], {}, _is_pickled(chosen))
    index = read_json(path := folder / chosen).get("weight_map")
    if not (isinstance(index, dict) and index):
        raise StartupError(f"{path} has no weight_map; download it again")
    if not all(map(_stays_inside, index.values())):
        raise StartupError(
            f"the weight_map of {path} has a value that is not a file's name within its folder"
        )
    return WeightFiles(sorted(set(index.values())), index, _is_pickled(chosen))


def find_weights(
    folder: Path, config: Mapping[str, Any] | None = None, *, trusted: bool
) -> WeightFiles:
    """`config` is the folder's own, unless it is given."""
    if config is None:
        config = read_json(path) if (path := folder / "config.json").exists() else {}

    def has(name: str) -> bool:  # a broken link is an error, and no reason to take other weights
        return (folder / name).is_file() or (folder / name).is_symlink()

    return weight_files(folder, choose_weights(folder, config, has, trusted=trusted))


def may_have_tensor(folder: Path, ending: str) -> bool:
    """True also while the weights are not there to look at."""
    try:
        files = find_weights(folder, trusted=True)
        if files.are_pickled:
            return False
        names = files.weight_map or safe_open(folder / files.names[0], "numpy").keys()
    except (OSError, SafetensorError, StartupError):
        return True
    return any(name.endswith(ending) for name in names)


def fingerprint(folder: Path, config: Mapping[str, Any], settings: object) -> str:
    """Tells checkpoints apart by small parts of their files: reading all would take minutes."""
    digest = hashlib.sha256(json.dumps([config, settings], sort_keys=True).encode())
    with suppress(OSError, StartupError):  # random weights have no files
        for name in find_weights(folder, config, trusted=True).names:
            with (path := folder / name).open("rb") as file:
                for part in range(_FINGERPRINT_SAMPLES):
                    file.seek(path.stat().st_size * part // _FINGERPRINT_SAMPLES)
                    digest.update(file.read(1024))
    return digest.hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    if not os.path.lexists(path):
        raise StartupError(f"{path.parent} has no {path.name}")
    return folders.read_json(path)


def unreadable_weights(path: Path, error: Exception) -> StartupError:
    """Why a library could not open this file of tensors."""
    try:
        folders.check_not_lfs_pointer(path)
        size, needed = path.stat().st_size, _stated_size(path)
    except StartupError as pointer:
        return pointer
    except OSError as cause:
        return StartupError(f"cannot read {path}: {cause.strerror}")
    if size < needed:
        return StartupError(
            f"cannot read {path}: it is truncated, with {size:,} of at least {needed:,} bytes; "
            "delete it and download it again"
        )
    return StartupError(
        f"cannot read {path}: it is damaged or truncated ({error}); delete it and download it again"
    )


def _stated_size(path: Path) -> int:
    """What the header of a safetensors file promises, as far as it is there. 0 for other files."""
    with path.open("rb") as file:
        start = file.read(9)
        if len(start) < 9 or start[8:] != b"{":
            return 9 * (len(start) < 9)
        length = int.from_bytes(start[:8], "little")
        with suppress(ValueError, LookupError, TypeError):
            header = json.loads(b"{" + file.read(min(length, 100 << 20) - 1))
            header.pop("__metadata__", None)
            return 8 + length + int(max(one["data_offsets"][1] for one in header.values()))
        return 8 + length


def _is_pickled(name: str) -> bool:
    return name in (*_USUAL_NAMES[2:], _MEDUSA_NAMES[1])


def _stays_inside(name: object) -> bool:
    """By its spelling: the files of a Hub snapshot are links to another folder."""
    if not (isinstance(name, str) and name) or "\0" in name:
        return False
    return not Path(name).is_absolute() and ".." not in Path(name).parts
