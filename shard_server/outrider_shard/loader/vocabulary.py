"""Checks that a draft model has the target model's vocabulary."""

from pathlib import Path

from outrider_runtime.errors import StartupError
from outrider_shard.weights.files import read_json


def check_same_vocabulary(draft: Path, target: Path, *, required: bool = True) -> None:
    """Tokens that were added later do not count: related models often differ in a few.

    Unless it is `required`, the drafter may come without a tokenizer, as most draft heads do.
    """
    if not (required or any((draft / name).exists() for name in ("tokenizer.json", "vocab.json"))):
        return
    vocabularies = [_read(folder) for folder in (draft, target)]
    if vocabularies[0] != vocabularies[1]:
        sizes = " and ".join(f"{len(vocabulary):,}" for vocabulary in vocabularies)
        differing = len(vocabularies[0].items() - vocabularies[1].items())
        raise StartupError(
            f"it has another vocabulary than the model: they have {sizes} tokens, "
            f"and {differing:,} of its own have another id there or none"
        )


def _read(folder: Path) -> dict[str, int]:
    if (folder / "vocab.json").exists() and not (folder / "tokenizer.json").exists():
        return read_json(folder / "vocab.json")
    match read_json(folder / "tokenizer.json"):
        case {"model": {"vocab": dict(ids)}}:
            return ids
        case {"model": {"vocab": list(scored)}}:  # Unigram
            return {token: index for index, (token, _) in enumerate(scored)}
    raise StartupError(f"{folder / 'tokenizer.json'} has no vocabulary")
