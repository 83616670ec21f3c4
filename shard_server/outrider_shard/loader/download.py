"""Downloads a model, or checks its folder. The launcher calls this, so it imports no torch."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from outrider_runtime.errors import StartupError
from outrider_runtime.folders import check_not_lfs_pointer
from outrider_shard.models.drafters.kinds import head_kind
from outrider_shard.models.drafters.registry import MTP_FILES, mtp_head_class
from outrider_shard.models.pooling.sentence_transformers import read_modules
from outrider_shard.models.raw_config import no_config, read_raw_config
from outrider_shard.quantization.scheme import online_quantization_for, read_scheme
from outrider_shard.weights.files import choose_weights, weight_files
from outrider_shard.weights.hub import MissingConfigError, Repository
from outrider_shard.weights.progress import OnStatus
from outrider_shard.weights.small_files import PATTERNS, files_in, files_in_use, worth_a_warning

_SNAPSHOT = re.compile(r".*/models--(?P<repository>[\w.-]+)/snapshots/[0-9a-f]{40}")

log = logging.getLogger(__name__)


class ModelFiles(NamedTuple):
    """Where a model is on this host."""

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
    with_mtp_head: bool = False,
    before_download: Callable[[ModelFiles], None] = lambda _: None,
    on_status: OnStatus = lambda _: None,
) -> ModelFiles:
    """Code and pickles are fetched only if the model is `trusted`.

    `before_download` is called if weights are lacking, once all else is there. It may refuse.
    """
    local = Path(os.path.expanduser(model_id))
    if model_id and local.is_dir():
        read_raw_config(local)
        for path in (local / name for name in files_in_use(files_in(local))):
            check_not_lfs_pointer(path)
            if path.is_symlink() and not path.exists():  # libraries take it for an absent file
                raise StartupError(
                    f"{path} is a broken link to {path.readlink()}; download it again"
                )
        _check_snapshot_is_complete(local.resolve())
        _warn_of_adapter(local, model_id)
        return ModelFiles(local.resolve(), None)

    repository = Repository(model_id, revision, cache)
    folder = _fetch_small_files(repository, model_id, trusted)
    _warn_of_adapter(folder, model_id)
    modules = read_modules(folder)
    repository.download(folder, [f"{one.path}/config.json" for one in modules if one.has_config])
    files, config = ModelFiles(folder.absolute(), folder.name), read_raw_config(folder)
    if not head_kind(config):  # with Medusa's heads as the model, --quantize is for their base
        online_quantization_for(quantize, read_scheme(folder, config), is_random=False)  # to refuse
    if with_weights:
        holder = model_id if repository.file_sizes(folder) else f"the cache's {model_id}"
        chosen = choose_weights(
            holder, config, lambda name: bool(repository.has_file(folder, name)), trusted=trusted
        )
        if chosen.endswith(".json"):
            repository.download(folder, [chosen])
        names = weight_files(folder, chosen).names
        if not all((folder / name).exists() for name in names):
            before_download(files)
            repository.download(folder, names, on_status)
        for module in (one for one in modules if one.has_weights):
            _fetch_module_weights(repository, folder, module.path, trusted)
        if with_mtp_head and mtp_head_class(config):
            _fetch_mtp_files(repository, folder, on_status)
    repository.update_ref(folder)
    return files


def _fetch_module_weights(repository: Repository, folder: Path, path: str, trusted: bool) -> None:
    """Of a module of sentence-transformers."""

    def has(name: str) -> bool:
        return bool(repository.has_file(folder, f"{path}/{name}"))

    repository.download(folder, [f"{path}/{choose_weights(path, {}, has, trusted=trusted)}"])


def _fetch_mtp_files(repository: Repository, folder: Path, on_status: OnStatus) -> None:
    """Those that the index does not list. The model can do without them."""
    try:
        names = [name for name in MTP_FILES if repository.has_file(folder, name)]
        repository.download(folder, names, on_status)
    except StartupError as error:
        log.warning("the MTP head could not be fetched: %s", error.message)


def in_hub_cache(folder: Path) -> bool:
    return _SNAPSHOT.fullmatch(folder.as_posix()) is not None


def _check_snapshot_is_complete(folder: Path) -> None:
    """For a folder in a Hub cache, that cache may know of files that were never downloaded."""
    if not (found := _SNAPSHOT.fullmatch(folder.as_posix())):
        return
    hub_id = found["repository"].replace("--", "/")
    listing = Repository(hub_id, folder.name, folder.parents[2]).file_sizes(folder)
    for name in files_in_use(listing):
        if name in listing and not (folder / name).exists():
            raise StartupError(
                f"{folder} lacks {name}, which its revision has; give the Hub id {hub_id}, "
                "which completes it"
            )


def _warn_of_adapter(folder: Path, model_id: str) -> None:
    """Mostly it has been merged into the weights, and to apply it again would be wrong."""
    if (folder / "adapter_config.json").exists():
        log.warning(
            "%s also has a LoRA adapter, which is not applied; "
            "unless it is merged into the weights, give it in --lora-adapters",
            model_id,
        )


def _fetch_small_files(repository: Repository, model_id: str, trusted: bool) -> Path:
    """Another tool, or an interrupted start, may have left a snapshot that lacks some."""
    try:
        folder = repository.open_snapshot("config.json", PATTERNS + ["*.py"] * trusted)
    except MissingConfigError as error:
        raise no_config(model_id, error.has) from None
    known = {*repository.file_sizes(folder), *files_in(folder)}
    has = {name: repository.has_file(folder, name) for name in files_in_use(known)}
    repository.download(folder, [name for name in has if has[name]])
    if uncertain := worth_a_warning(folder, [name for name in has if has[name] is None]):
        log.warning(
            "the cache's %s lacks %s, and only the Hub can say whether the model has them; "
            "start once with the Hub in reach to complete it",
            model_id,
            ", ".join(uncertain),
        )
    return folder
