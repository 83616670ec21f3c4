"""Converts Kimi's tokenizer, which is published as a tiktoken file and Python code."""

import base64
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from outrider_runtime.errors import StartupError
from outrider_runtime.folders import read_text

_RESERVED_IDS = 256  # after the file's tokens
# The pattern is only in that code. transformers' conversion takes GPT-4's, which gives other ids.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = (
    rf"\p{{Han}}+|{_BEFORE}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_BEFORE}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLINGS = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


def is_kimi_tokenizer(settings: dict[str, Any]) -> bool:
    """By the content of tokenizer_config.json."""
    return "tokenization_kimi.TikTokenTokenizer" in str(settings.get("auto_map"))


@contextmanager
def with_tokenizer_json(folder: Path, settings: dict[str, Any]) -> Iterator[Path]:
    """Links to the folder's files, beside a tokenizer.json. The folder may be read-only."""
    tokenizer = _convert(_read_ranks(folder / "tiktoken.model"), settings)
    with tempfile.TemporaryDirectory() as temporary:
        tokenizer.save(str(Path(temporary, "tokenizer.json")), pretty=False)
        for path in folder.iterdir():
            Path(temporary, path.name).symlink_to(path.absolute())
        yield Path(temporary)


def _read_ranks(path: Path) -> dict[str, int]:
    """A line has a token in base64 and its rank, which is also its id."""
    try:
        lines = (line.split() for line in read_text(path).splitlines() if line)
        ranks = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLINGS): int(at)
            for token, at in lines
        }
        if sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError("its ranks have gaps")
    except ValueError as error:
        raise StartupError(f"{path} is not a tiktoken file ({error}); download it again") from None
    return ranks


def _convert(ranks: dict[str, int], settings: dict[str, Any]) -> Tokenizer:
    # tiktoken joins any two neighbours that make a token, the one of the lowest rank first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    named = {int(at): one for at, one in (settings.get("added_tokens_decoder") or {}).items()}
    ids = range(len(ranks), len(ranks) + _RESERVED_IDS)
    if outside := named.keys() - ids:
        raise StartupError(
            f"tokenizer_config.json adds the token {min(outside)}, which does not follow the "
            f"{len(ranks)} of tiktoken.model; download both again"
        )
    added = (named.get(at, {"content": f"<|reserved_token_{at}|>", "special": True}) for at in ids)
    tokenizer.add_tokens(
        [AddedToken(one["content"], normalized=False, special=one["special"]) for one in added]
    )
    return tokenizer
