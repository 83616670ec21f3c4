"""From a Hub id or a folder to a folder. The launcher calls this, so it imports no torch."""

from pathlib import Path
from typing import NamedTuple

from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.quantization.scheme import read_scheme, rounding_for
from outrider_shard.weights.files import PICKLE, SAFETENSORS, weight_files
from outrider_shard.weights.hub import Repository

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]


class ModelFiles(NamedTuple):
    folder: Path
    commit: str | None  # None for a local folder


def fetch_model(
    model_id: str,
    revision: str | None,
    *,
    with_weights: bool,
    cache: Path | None = None,
    trusted: bool = False,
    quantize: str | None = None,
) -> ModelFiles:
    """Code and pickles are fetched only if the model is `trusted`."""
    local = Path(model_id).expanduser()
    if model_id and local.is_dir():
        read_raw_config(local)
        return ModelFiles(local.resolve(), None)

    repository = Repository(model_id, revision, cache)
    folder = repository.begin("config.json", _SMALL_FILES + ["*.py"] * trusted)
    # Refuse before the long part.
    rounding_for(quantize, read_scheme(folder, read_raw_config(folder)), is_random=False)
    if with_weights:
        repository.add(folder, weight_files(folder, SAFETENSORS))
        if trusted and not SAFETENSORS.is_in(folder):
            repository.add(folder, weight_files(folder, PICKLE))
    if not with_weights or _has_weights(folder):  # otherwise the shard says what is missing
        repository.finish(folder)
    return ModelFiles(folder.absolute(), folder.name)


def _has_weights(folder: Path) -> bool:
    return any(
        all((folder / name).exists() for name in weight_files(folder, form))
        for form in (SAFETENSORS, PICKLE)
    )
