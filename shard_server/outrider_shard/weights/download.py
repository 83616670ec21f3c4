"""From a Hub id or a folder to a folder. The launcher calls this, so it imports no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import errors, hf_hub_download, snapshot_download

from outrider_shard.errors import StartupError
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.quantization.scheme import read_scheme, rounding_for
from outrider_shard.weights.files import PICKLE, SAFETENSORS, weight_files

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

    folder = download(model_id, revision, "config.json", _SMALL_FILES + ["*.py"] * trusted, cache)
    # Refuse before the long part.
    rounding_for(quantize, read_scheme(folder, read_raw_config(folder)), is_random=False)
    if with_weights:
        _complete(model_id, folder.name, weight_files(folder, SAFETENSORS), cache)
        if trusted and not SAFETENSORS.is_in(folder):
            _complete(model_id, folder.name, weight_files(folder, PICKLE), cache)
    return ModelFiles(folder.absolute(), folder.name)


def download(
    model_id: str, revision: str | None, config_file: str, patterns: list[str], cache: Path | None
) -> Path:
    """The commit is the one that `config_file` comes from, as it is for transformers: a mirror's
    API may name another, whose files it does not list."""
    with _explained(model_id, revision):
        try:
            config = hf_hub_download(
                model_id, config_file, revision=revision, cache_dir=cache, token=_token()
            )
        except errors.RemoteEntryNotFoundError:
            raise StartupError(f"{model_id} has no {config_file}") from None
    return _complete(model_id, Path(config).parent.name, patterns, cache)


def _complete(model_id: str, commit: str, patterns: list[str], cache: Path | None) -> Path:
    with _explained(model_id, commit):
        return Path(
            snapshot_download(
                model_id,
                revision=commit,
                cache_dir=cache,
                token=_token(),
                allow_patterns=patterns,
                # Templates alone may be in a folder.
                ignore_patterns=[f"*/{pattern}" for pattern in patterns if pattern != "*.jinja"],
            )
        )


def _token() -> str | None:
    return os.environ.get("HF_API_TOKEN") or None


@contextmanager
def _explained(model_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except errors.HFValidationError:
        raise StartupError(f"{model_id!r} is neither a folder nor a valid Hub id") from None
    except errors.GatedRepoError:
        raise StartupError(
            f"{model_id} is gated: accept its terms on the Hub and set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{model_id} has no revision {revision!r}") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(
            f"{model_id!r} is neither a folder nor a model on the Hub (if it is private, "
            "set HF_TOKEN)"
        ) from None
    except Exception as error:  # the HTTP client's own errors come through, and vary by version
        raise StartupError(
            f"{model_id!r} is not a folder, and downloading its revision {revision or 'main'!r} "
            f"failed: {error}"
        ) from error
