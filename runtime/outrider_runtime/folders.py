"""Reads a model folder's small files, with errors that name the file and the fix."""

import json
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from outrider_runtime.errors import StartupError

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")
_LFS_POINTER = b"version https://git-lfs"


def check_not_lfs_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StartupError(
                f"{path} is a Git LFS pointer, not the file itself; install git-lfs and run "
                "`git lfs pull` in that folder, or give the Hub id"
            )


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StartupError(
            f"cannot read {path}: {error.strerror}; make it readable, or download it again"
        ) from None
    check_not_lfs_pointer(path)
    if not content:
        raise StartupError(f"{path} is empty; download it again")
    return content


def read_text(path: Path) -> str:
    """UTF-8, with or without a byte order mark."""
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := read_bytes(path).decode("utf-8-sig")):
            return text
    raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8, or download it again")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(
            f"{path} is not valid JSON ({error}); correct it, or download it again"
        ) from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} is not a JSON object; correct it, or download it again")
    return content


@contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder itself if no text file has one. Otherwise a copy, since it may be read-only."""
    paths = [*folder.glob("*"), *folder.glob("*/*.jinja")]
    marked = [path for path in paths if _is_marked(path)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in filter(Path.is_file, paths):
            copy = Path(temporary, path.relative_to(folder))
            copy.parent.mkdir(exist_ok=True)
            if path in marked:
                copy.write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            else:
                copy.symlink_to(path.absolute())
        yield Path(temporary)


def image_processor_file(folder: Path) -> Path | None:
    """transformers 5 nests those settings in the processor's, and reads them there first."""
    with suppress(OSError):
        if b'"image_processor"' in (nested := folder / "processor_config.json").read_bytes():
            return nested
    return file if (file := folder / "preprocessor_config.json").exists() else None


def _is_marked(path: Path) -> bool:
    if path.suffix in _TEXT_SUFFIXES:
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(BOM_UTF8)) == BOM_UTF8
    return False
