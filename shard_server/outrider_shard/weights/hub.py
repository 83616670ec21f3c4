"""A repository on the Hub, and its copy in the cache."""

import logging
import os
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # it imports each function at its first use; a folder needs none
from huggingface_hub import errors

from outrider_runtime.errors import StartupError
from outrider_shard.weights.progress import DownloadProgress, OnStatus

_COMMIT = re.compile("[0-9a-f]{40}")
_PARALLEL_DOWNLOADS = 8

log = logging.getLogger(__name__)


class MissingConfigError(StartupError):
    """The repository lacks the expected config file. `has` helps to say what it is instead."""

    def __init__(self, message: str, has: Callable[[str], bool]) -> None:
        super().__init__(message)
        self.has = has


class Repository:
    """Downloads a revision's files. A `folder` is a snapshot; any failure is a `StartupError`."""

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        self._name, self._revision, self._cache = name, revision or "main", cache
        self._failure: BaseException | None = None  # after which the Hub is not asked again

    def open_snapshot(self, config_file: str, patterns: list[str]) -> Path:
        """Downloads the small files. If the Hub fails, gives the last completed snapshot.

        That one may lack files: see `has_file` and `download`.
        """
        with self._as_startup_error():
            try:
                folder = self._first_files(self._commit_of(config_file), [config_file, *patterns])
            except errors.RevisionNotFoundError:
                raise
            except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
                folder = self._cached_snapshot(error)
        self.download(folder, [config_file])
        return folder

    def file_sizes(self, folder: Path) -> dict[str, int]:
        """The size of each file of this commit. Empty if the cache has never had the list."""
        try:
            files = hf.get_cached_repo_tree(self._name, revision=folder.name, cache_dir=self._cache)
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            return {}
        return {file.path: file.size for file in files}

    def has_file(self, folder: Path, name: str) -> bool | None:
        """Whether the commit has this file, cached or not. None if nothing can tell."""
        if os.path.lexists(folder / name):
            return True
        if listing := self.file_sizes(folder):
            return name in listing
        cached = hf.try_to_load_from_cache(self._name, name, self._cache, folder.name)
        if cached is hf._CACHED_NO_EXIST:  # public, for all its name
            return False
        if self._failure is None:
            try:
                self._metadata(name, folder.name)
            except errors.RemoteEntryNotFoundError:
                return False
            except Exception as error:
                self._failure = error
            else:
                return True
        return None

    def download(self, folder: Path, names: list[str], on_status: OnStatus | None = None) -> None:
        """Downloads the files that the snapshot lacks. With `on_status` it logs its progress."""
        if not (missing := [name for name in names if not (folder / name).exists()]):
            return
        sizes = self.file_sizes(folder)
        for name in missing:
            with self._fetching(name):
                if sizes and name not in sizes:
                    raise StartupError(f"{self._name} has no {name} at {self._revision!r}")
                if self._failure is not None:
                    raise self._failure
        bars = None
        if on_status:
            done = sum((folder / name).stat().st_size for name in names if name not in missing)
            total = done + sum(sizes.get(name) or self._size(folder, name) for name in missing)
            bars = DownloadProgress(self._name, done, total, on_status).bar_class()
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as threads:
            list(threads.map(partial(self._download_file, folder, bars), missing))

    def update_ref(self, folder: Path) -> None:
        """Points the cache's branch or tag at this snapshot. Call it once that is complete.

        This is the one place that writes to the cache itself. huggingface_hub moves a ref before it
        downloads, so an interrupted update would leave no model to start offline. Nor can it be
        told the commit: asked again afterwards, it would follow a branch that has moved meanwhile.
        """
        refs = folder.parents[1].resolve() / "refs"
        ref = (refs / self._revision).resolve()
        if self._revision == folder.name or not ref.is_relative_to(refs):
            return
        with suppress(OSError):  # a read-only cache
            if not (ref.exists() and ref.read_text() == folder.name):
                ref.parent.mkdir(parents=True, exist_ok=True)
                temporary = ref.with_name(secrets.token_hex(8))  # other ranks read it meanwhile
                temporary.write_text(folder.name)
                temporary.replace(ref)

    def _commit_of(self, config_file: str) -> str:
        """By a file's metadata, as in transformers: a mirror's API may name one that it lacks."""
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        try:
            return self._metadata(config_file, self._revision).commit_hash or self._revision
        except errors.RemoteEntryNotFoundError:
            raise MissingConfigError(
                f"{self._name} has no {config_file}", self._hub_has_file
            ) from None
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:  # as the library says that only the cache can help
            raise errors.LocalEntryNotFoundError(str(error)) from error

    def _first_files(self, commit: str, patterns: list[str]) -> Path:
        """If the commit's files cannot be listed, gives any folder that it has, however empty."""
        try:
            return self._snapshot(commit, patterns)
        except errors.RevisionNotFoundError:
            raise
        except Exception:  # huggingface-hub 2 does this itself
            with suppress(errors.LocalEntryNotFoundError):
                if not self.file_sizes(folder := self._snapshot(commit, [], offline=True)):
                    return folder
            raise

    def _metadata(self, name: str, revision: str) -> "hf.HfFileMetadata":
        return hf.get_hf_file_metadata(hf.hf_hub_url(self._name, name, revision=revision))

    def _hub_has_file(self, name: str) -> bool:
        with suppress(Exception):
            return bool(self._metadata(name, self._revision))
        return False

    def _size(self, folder: Path, name: str) -> int:
        with self._fetching(name):
            return self._metadata(name, folder.name).size or 0

    def _cached_snapshot(self, error: Exception) -> Path:
        try:
            folder = self._snapshot(self._revision, [], offline=True)
        except errors.LocalEntryNotFoundError:
            raise error from error.__cause__
        self._failure = _cause(error)
        if not isinstance(self._failure, errors.OfflineModeIsEnabled):
            log.warning("using the cache's %s: %s", self._name, self._failure)
        return folder

    def _download_file(self, folder: Path, bars: Any, name: str) -> None:
        with self._fetching(name):
            hf.hf_hub_download(
                self._name,
                name,
                revision=folder.name,
                cache_dir=self._cache,
                tqdm_class=bars,
            )

    def _snapshot(self, revision: str, patterns: list[str], *, offline: bool = False) -> Path:
        folder = hf.snapshot_download(
            self._name,
            revision=revision,
            cache_dir=self._cache,
            local_files_only=offline,
            allow_patterns=patterns,
            # Templates alone may be in a folder.
            ignore_patterns=[f"*/{pattern}" for pattern in patterns if pattern != "*.jinja"],
        )
        return Path(folder)

    @contextmanager
    def _as_startup_error(self, failed: str | None = None) -> Iterator[None]:
        try:
            yield
        except StartupError:
            raise
        except Exception as error:  # the HTTP client's own errors come through, and vary by version
            raise StartupError(self._explain(_cause(error), failed)) from error

    def _fetching(self, file: str) -> AbstractContextManager[None]:
        return self._as_startup_error(
            f"the cache's {self._name} lacks {file}; start again when it can be downloaded. "
            "The attempt failed"
        )

    def _explain(self, error: BaseException, failed: str | None) -> str:
        name, revision = self._name, self._revision
        match error:
            case errors.HFValidationError():
                return f"{name!r} is neither a folder nor a valid Hub id"
            case errors.GatedRepoError():
                return f"{name} is gated: accept its terms on the Hub and set HF_TOKEN"
            case errors.RevisionNotFoundError():
                return f"{name} has no revision {revision!r}"
            case errors.RepositoryNotFoundError():
                hint = "if it is private, set HF_TOKEN"
                return f"{name!r} is neither a folder nor a model on the Hub ({hint})"
        usual = f"{name!r} is not a folder, and downloading its revision {revision!r} failed"
        return f"{failed or usual}: {error}"


def _cause(error: Exception) -> BaseException:
    """The library blames the connection for whatever makes it turn to the cache."""
    is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
    return error.__cause__ if is_wrapped and error.__cause__ else error
