"""A model's files other than its weights: which are downloaded, and which change its answers."""

from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

PATTERNS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]

_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_SETTINGS = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", *_TEMPLATES),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"),
)
_VOCABULARIES = (  # tokenizer.json takes their place
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("vocab.json", "merges.txt", "vocab.txt"),
)


def files_in_use(known: Collection[str]) -> list[str]:
    """The files that we read if the model has them. `known` are files that it does have."""
    names = [*_SETTINGS, *(n for n in known if fnmatch(n, "additional_chat_templates/*.jinja"))]
    if "tokenizer.json" not in known:
        names += _VOCABULARIES
        names += [n for n in known if "/" not in n and n.endswith((".model", ".tiktoken"))]
    return list(dict.fromkeys(names))


def files_in(folder: Path) -> list[str]:
    """The names in a folder, and its additional chat templates. Broken links count."""
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    return [path.relative_to(folder).as_posix() for path in paths]


def worth_a_warning(folder: Path, unknown: Collection[str]) -> list[str]:
    """Of absent files that the model may or may not have, those that most models do have."""
    usual = ["generation_config.json", "tokenizer_config.json"]
    has_template = any((folder / name).exists() for name in _TEMPLATES)
    with suppress(OSError):
        has_template |= b'"chat_template"' in (folder / "tokenizer_config.json").read_bytes()
    return [name for name in usual + [_TEMPLATES[0]] * (not has_template) if name in unknown]
