"""A repository on the Hub, and its copy in the cache."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, snapshot_download

from outrider_shard.errors import StartupError

_COMMIT = re.compile("[0-9a-f]{40}")

log = logging.getLogger(__name__)


class Repository:
    """Its folders are named for their commits. Every failure is a `StartupError`."""

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        self._name, self._revision, self._cache = name, revision or "main", cache
        self._token = os.environ.get("HF_API_TOKEN") or None

    def begin(self, config_file: str, patterns: list[str]) -> Path:
        """Fetches the first files. If the Hub fails, gives the commit that was last finished."""
        patterns = [config_file, *patterns]
        with self._explained():
            try:
                return self._snapshot(self._commit_of(config_file), patterns)
            except errors.LocalEntryNotFoundError as error:
                with suppress(errors.LocalEntryNotFoundError):
                    folder = self._snapshot(self._revision, patterns, offline=True)
                    if not isinstance(error.__cause__, errors.OfflineModeIsEnabled):
                        log.warning("using the cache's %s: %s", self._name, _cause(error))
                    return folder
                raise

    def add(self, folder: Path, patterns: list[str]) -> None:
        with self._explained():
            self._snapshot(folder.name, patterns)

    def finish(self, folder: Path) -> None:
        """Only now does the cache's revision move, so a broken update leaves the old one whole."""
        refs = folder.parents[1].resolve() / "refs"
        ref = (refs / self._revision).resolve()
        if self._revision == folder.name or not ref.is_relative_to(refs):
            return
        with suppress(OSError):  # a read-only cache
            if not (ref.exists() and ref.read_text() == folder.name):
                ref.parent.mkdir(parents=True, exist_ok=True)
                draft = ref.with_name(secrets.token_hex(8))  # other ranks read it meanwhile
                draft.write_text(folder.name)
                draft.replace(ref)

    def _commit_of(self, config_file: str) -> str:
        """As for transformers: a mirror's API may name another, whose files it does not list."""
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        url = hf_hub_url(self._name, config_file, revision=self._revision)
        try:
            return get_hf_file_metadata(url, token=self._token).commit_hash or self._revision
        except errors.RemoteEntryNotFoundError:
            raise StartupError(f"{self._name} has no {config_file}") from None
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:  # as the library says that only the cache can help
            raise errors.LocalEntryNotFoundError(str(error)) from error

    def _snapshot(self, revision: str, patterns: list[str], *, offline: bool = False) -> Path:
        """When the listing fails, this returns any folder that the commit has, however empty."""
        folder = snapshot_download(
            self._name,
            revision=revision,
            cache_dir=self._cache,
            token=self._token,
            local_files_only=offline,
            allow_patterns=patterns,
            # Templates alone may be in a folder.
            ignore_patterns=[f"*/{pattern}" for pattern in patterns if pattern != "*.jinja"],
        )
        return Path(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StartupError:
            raise
        except Exception as error:  # the HTTP client's own errors come through, and vary by version
            raise StartupError(self._explain(_cause(error))) from error

    def _explain(self, error: BaseException) -> str:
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
        return (
            f"{name!r} is not a folder, and downloading its revision {revision!r} failed: {error}"
        )


def _cause(error: Exception) -> BaseException:
    """The library blames the connection for whatever makes it turn to the cache."""
    is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
    return error.__cause__ if is_wrapped and error.__cause__ else error
