"""Model folders, as editors and the versions of transformers leave them."""

import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


@contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """The folder itself if no text file has one. Otherwise a stand-in: it may be read-only."""
    paths = [*folder.glob("*"), *folder.glob("*/*.jinja")]
    marked = [path for path in paths if _is_marked(path)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in filter(Path.is_file, paths):
            twin = Path(stand_in, path.relative_to(folder))
            twin.parent.mkdir(exist_ok=True)
            if path in marked:
                twin.write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            else:
                twin.symlink_to(path.absolute())
        yield Path(stand_in)


def image_processor_file(folder: Path) -> Path | None:
    """transformers 5 nests those settings in the processor's, and reads them there first."""
    with suppress(OSError):
        if b'"image_processor"' in (nested := folder / "processor_config.json").read_bytes():
            return nested
    return own if (own := folder / "preprocessor_config.json").exists() else None


def _is_marked(path: Path) -> bool:
    if path.suffix in _TEXT_SUFFIXES:
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(BOM_UTF8)) == BOM_UTF8
    return False
