"""Loads a model's tokenizer from its folder.

tokenizer.json is the truth. transformers 5 would rebuild its normalizer, pre-tokenizer and decoder
from the name of a class, and differently from one release to the next. So its classes load only
the folders that lack that file.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers

from outrider_router.inputs.kimi_tokenizer import is_kimi_tokenizer, with_tokenizer_json
from outrider_runtime.errors import StartupError
from outrider_runtime.folders import read_bytes, read_json, read_text, without_byte_order_marks

_SETTINGS = ("special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_VOCABULARIES = {
    "vocab.json": read_json,
    "tekken.json": read_json,
    "merges.txt": read_text,
    "vocab.txt": read_text,
    "*.model": read_bytes,
}

# In transformers 4 these obeyed add_bos_token and add_eos_token, whatever tokenizer.json said.
# DeepSeek's models, for one, get the BOS that they were trained with in no other way.
_CLASSES_WITH_BOS_SETTING = {
    f"{family}Tokenizer" for family in ("CodeLlama", "Cohere", "Gemma", "GPTNeoX", "Llama")
}

_MISTRAL_TYPES = {"ministral", "mistral", "mistral3", "pixtral", "voxtral"}
# Tekken's own pattern. Many of Mistral's tokenizer.json files were converted with another.
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_OTHER_FAMILIES_TOKENS = {"<|begin_of_text|>": 128000, "<|endoftext|>": 151643}  # Llama 3, Qwen


class LoadedTokenizer(NamedTuple):
    """`backend` encodes and decodes; `pretrained` has the chat template and the named tokens."""

    pretrained: Any
    backend: Tokenizer
    leading_ids: list[int]  # the special tokens around a plain prompt
    trailing_ids: list[int]


class _Added(msgspec.Struct):
    content: str
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool


class _TokenizerJson(msgspec.Struct):
    model: msgspec.Raw
    added_tokens: list[_Added] = []


def load_tokenizer(folder: Path, *, trust_remote_code: bool) -> LoadedTokenizer:
    """Raises `StartupError` with one line that names the file at fault."""
    settings, config = (read_config(folder / n) for n in ("tokenizer_config.json", "config.json"))
    has_json = os.path.lexists(folder / "tokenizer.json")
    _check_files(folder, has_json=has_json)
    is_kimi = is_kimi_tokenizer(settings)
    if is_kimi and not has_json:
        with _loading(folder, trust_remote_code), with_tokenizer_json(folder, settings) as linked:
            return load_tokenizer(linked, trust_remote_code=trust_remote_code)
    in_file = _added_in(folder / "tokenizer.json") if has_json else []
    code = None if is_kimi else settings.get("auto_map")
    has_code = bool(code.get("AutoTokenizer") if isinstance(code, dict) else code)
    with without_byte_order_marks(folder) as clean, _loading(folder, trust_remote_code):
        # Only after __main__ has hidden torch from it.
        from transformers import AutoTokenizer, TokenizersBackend

        options: dict[str, Any] = {"fix_mistral_regex": False, "local_files_only": not has_code}
        pretrained: Any = None
        if has_code or not has_json:
            pretrained = AutoTokenizer.from_pretrained(
                clean, trust_remote_code=trust_remote_code, **options
            )
        is_remote_code = has_code and not type(pretrained).__module__.startswith("transformers.")
        if has_json and not (is_remote_code and hasattr(pretrained, "backend_tokenizer")):
            pretrained = TokenizersBackend.from_pretrained(clean, **options)
            _name_default_tokens(pretrained, _class_name(settings, config))
        if not hasattr(pretrained, "backend_tokenizer"):
            raise StartupError(
                f"the tokenizer in {folder} is a {type(pretrained).__name__}, which exists "
                "only as Python code; convert it to a tokenizer.json"
            )
        backend = pretrained.backend_tokenizer
        leading, trailing = _ids_around_text(backend, folder)
        if has_json and is_remote_code:  # its class may have rebuilt the backend too
            added, backend = backend, Tokenizer.from_file(str(clean / "tokenizer.json"))
            backend.add_tokens([t for _, t in sorted(added.get_added_tokens_decoder().items())])
        pretrained.model_max_length = int(pretrained.model_max_length)
    _restore(backend, in_file)
    if _needs_tekken_pattern(backend, settings, config):
        backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), "isolated")
    if _class_name(settings, config) in _CLASSES_WITH_BOS_SETTING:
        if (adds_bos := settings.get("add_bos_token")) is not None:
            leading = [pretrained.bos_token_id] if adds_bos and pretrained.bos_token else []
        if settings.get("add_eos_token") is False:  # true is left from training, and ends a prompt
            trailing = []
    return LoadedTokenizer(pretrained, backend, leading, trailing)


def read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return read_json(path) if os.path.lexists(path) else {}


@contextmanager
def _loading(folder: Path, is_trusted: bool) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # a broken file raises almost any type
        cause = " ".join(str(error).split())
        if not is_trusted and "trust_remote_code" in cause:
            cause = "it has code of its own, which needs --trust-remote-code"
        else:
            names = ("tokenizer_config.json", *_SETTINGS)
            _check_tokenizer_json(folder / "tokenizer.json")
            if present := [name for name in names if (folder / name).exists()]:
                cause += f"; correct {' or '.join(present)}, or download the files again"
        raise StartupError(f"cannot load the tokenizer in {folder}: {cause}") from error


def _check_files(folder: Path, *, has_json: bool) -> None:
    """transformers' errors do not say which file they are about."""
    readers = dict.fromkeys(_SETTINGS, read_json) | dict.fromkeys(_TEMPLATES, read_text)
    for pattern, read in (readers if has_json else readers | _VOCABULARIES).items():
        for path in folder.glob(pattern):
            read(path)


def _check_tokenizer_json(path: Path) -> None:
    try:
        if path.exists():
            Tokenizer.from_str(read_text(path))
    except Exception as error:  # tokenizers has no type of its own
        raise StartupError(_not_a_tokenizer(path, error)) from None


def _not_a_tokenizer(path: Path, error: Exception) -> str:
    return f"{path} is not a valid tokenizer ({error}); download it again"


def _added_in(path: Path) -> list[_Added]:
    try:
        return msgspec.json.decode(read_text(path), type=_TokenizerJson).added_tokens
    except msgspec.DecodeError as error:
        raise StartupError(_not_a_tokenizer(path, error)) from None


def _class_name(settings: dict[str, Any], config: dict[str, Any]) -> str:
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = name or TOKENIZER_MAPPING_NAMES.get(str(config.get("model_type")))
    return str(name).removesuffix("Fast")


def _name_default_tokens(pretrained: Any, class_name: str) -> None:
    """Older folders, such as GPT-2's, leave it to their class to say which token is the EOS."""
    names = [f"{role}_token" for role in ("bos", "eos", "unk", "pad")]
    if unnamed := [name for name in names if name not in pretrained.init_kwargs]:
        from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

        if tokenizer_class := tokenizer_class_from_name(class_name):
            defaults = inspect.signature(tokenizer_class.__init__).parameters
            for name in defaults.keys() & unnamed:
                if str(defaults[name].default) in pretrained.get_added_vocab():
                    setattr(pretrained, name, defaults[name].default)


def _ids_around_text(backend: Tokenizer, folder: Path) -> tuple[list[int], list[int]]:
    backend.no_truncation()
    backend.no_padding()
    probe = backend.encode("a")
    in_text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    if not in_text:  # given no files, transformers makes a tokenizer that has only special tokens
        raise StartupError(f"{folder} has no tokenizer.json, nor other tokenizer files")
    return probe.ids[: in_text[0]], probe.ids[in_text[-1] + 1 :]


def _restore(backend: Tokenizer, in_file: list[_Added]) -> None:
    """tokenizer_config.json may add tokens or mark them special, but not change how they match."""
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = False
    loaded = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    changed = []
    for token in in_file:
        fields, now = msgspec.structs.asdict(token), loaded.get(token.content)
        fields["special"] = token.special or bool(now and now.special)
        if any(getattr(now, name, None) != value for name, value in fields.items()):
            changed.append(AddedToken(**fields))
    if changed:
        backend.add_tokens(changed)


def _needs_tekken_pattern(
    backend: Tokenizer, settings: dict[str, Any], config: dict[str, Any]
) -> bool:
    """As transformers decides it, but by the vocabulary where the config would mislead."""
    stages = backend.pre_tokenizer
    if not isinstance(stages, pre_tokenizers.Sequence):
        return False
    if not isinstance(stages[0], pre_tokenizers.Split):
        return False
    if (configured := settings.get("fix_mistral_regex")) is not None:
        return bool(configured)
    if str(config.get("model_type")) not in _MISTRAL_TYPES or backend.get_vocab_size() <= 100_000:
        return False
    if backend.token_to_id("[INST]") == 3:  # Tekken, whichever version saved the model
        return True
    is_other = any(backend.token_to_id(token) == i for token, i in _OTHER_FAMILIES_TOKENS.items())
    return not is_other and str(config.get("transformers_version") or "4.").startswith("4.")
