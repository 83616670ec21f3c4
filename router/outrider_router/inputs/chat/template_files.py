"""Finds a model's chat templates, and checks their syntax at start-up."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from outrider_router.inputs.tokenizer_files import read_config
from outrider_runtime.errors import StartupError

_USED_NAMES = ("default", "tool_use")
# Voxtral is published without one: mistral-common writes its prompts.
_VOXTRAL = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]"
    "{% elif message.role == 'user' %}[INST]{{ message.content }}[/INST]"
    "{% elif message.role == 'assistant' %}{{ message.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('this model takes no ' ~ message.role ~ ' messages') }}"
    "{% endif %}{% endfor %}"
)


def find_sources(pretrained: Any, folder: Path, override: Path | None) -> dict[str, str]:
    """By name. `override` is a tokenizer config whose template replaces the model's."""
    path, found = _find(pretrained.chat_template, folder, override)
    sources = _by_name(found, path)
    for name in sources.keys() & _USED_NAMES:
        named_file = folder / f"additional_chat_templates/{name}.jinja"
        has_named_file = path.suffix == ".jinja" and named_file.exists()
        _check_syntax(pretrained, sources[name], named_file if has_named_file else path)
    return sources


def _find(from_tokenizer: Any, folder: Path, override: Path | None) -> tuple[Path, Any]:
    if override is not None:
        if not (found := read_config(override).get("chat_template")):
            raise StartupError(f"{override} has no chat_template")
        return override, found
    if found := read_config(path := folder / "chat_template.json").get("chat_template"):
        return path, found
    if from_tokenizer:
        path = folder / "chat_template.jinja"
        has_files = path.exists() or any(folder.glob("additional_chat_templates/*.jinja"))
        return path if has_files else folder / "tokenizer_config.json", from_tokenizer
    found = read_config(path := folder / "processor_config.json").get("chat_template")
    is_voxtral = read_config(folder / "config.json").get("model_type") == "voxtral"
    return path, found or (_VOXTRAL if is_voxtral else None)


def _by_name(found: Any, path: Path) -> dict[str, str]:
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(found, list):
            found = {entry["name"]: entry["template"] for entry in found}
        sources = {"default": found} if isinstance(found, str) else dict(found or {})
        if all(isinstance(source, str) for source in sources.values()):
            return sources
    raise StartupError(f"chat_template in {path} must be a string, or a list of named templates")


def _check_syntax(pretrained: Any, source: str, path: Path) -> None:
    messages = [{"role": "user", "content": "Hello"}]
    try:
        pretrained.apply_chat_template(messages, chat_template=source, tokenize=False)
    except TemplateSyntaxError as error:
        cause = " ".join(str(error.message).split())
        raise StartupError(
            f"the chat template in {path} has a syntax error in its line {error.lineno} ({cause}); "
            "correct it, or give another with --tokenizer-config-path"
        ) from None
    except Exception:  # it compiles, and is free to refuse these messages
        return
