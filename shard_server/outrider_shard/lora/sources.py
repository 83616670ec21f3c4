"""Where an adapter's files are. The launcher fetches them too, so this imports no torch."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from outrider_runtime.config import LoRASource
from outrider_runtime.errors import StartupError
from outrider_shard.weights.hub import Repository

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
HUB = "hub"
_HUB_SOURCE = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w-]*([./]\w[\w-]*)*)?")


@contextmanager
def naming(adapter: LoRASource) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"the adapter {adapter.name!r}: {error.message}") from error


def parse_adapters(text: str | tuple[LoRASource, ...]) -> tuple[LoRASource, ...]:
    """TGI's syntax: each item is NAME[=FOLDER_OR_ID][@REVISION]."""
    if isinstance(text, tuple):
        return text
    found: dict[str, LoRASource] = {}
    for item in filter(None, (item.strip() for item in text.split(","))):
        name, is_named, source = item.partition("=")
        name, source = (name, source) if is_named else (_split_revision(item)[0], item)
        if not (name and source):
            raise ValueError(f"{item!r} is not NAME[=FOLDER_OR_ID][@REVISION]")
        if name in found:
            raise ValueError(f"two adapters are named {name!r}")
        found[name] = LoRASource(name, source)
    return tuple(found.values())


def parse_places(text: str | tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(text, tuple):
        return text
    places = [item.strip() for item in text.split(",") if item.strip()]
    for place in places:
        if place != HUB and not os.path.isdir(place):
            raise ValueError(f"{place!r} is neither a folder nor the word {HUB}")
    return tuple(place if place == HUB else os.path.realpath(place) for place in places)


def fetch_adapter(source: str, cache: Path | None = None) -> Path:
    """For the operator, who may name any folder."""
    place, revision = _split_revision(source)
    if os.path.isdir(local := os.path.expanduser(place)):
        return Path(local).resolve()
    return _download(Repository(place, revision, cache))


def fetch_from(places: Sequence[str], source: str) -> tuple[Path, str]:
    """For a client, who learns nothing of other folders. Also gives a source that cannot move."""
    folders = [Path(place) for place in places if place != HUB]
    for root in folders if "\0" not in source else ():
        folder = Path(os.path.realpath(root / source))
        if folder.is_relative_to(root) and os.path.isdir(folder):
            return folder, str(folder)
    if HUB not in places or not _HUB_SOURCE.fullmatch(source):
        allowed = ["a folder within those of --runtime-adapters"] * (bool(folders) or not places)
        allowed += ["a Hub id"] * (HUB in places)
        raise StartupError(f"{source!r} is not {' or '.join(allowed)}")
    hub_id, _, revision = source.partition("@")
    folder = _download(Repository(hub_id, revision, None))
    return folder, f"{hub_id}@{folder.name}"


def _download(repository: Repository) -> Path:
    folder = repository.open_snapshot(CONFIG_FILE, [WEIGHTS_FILE])
    repository.update_ref(folder)
    return folder.absolute()


def _split_revision(source: str) -> tuple[str, str | None]:
    if "@" not in source or os.path.isdir(os.path.expanduser(source)):
        return source, None
    place, _, revision = source.rpartition("@")
    return place, revision or None
