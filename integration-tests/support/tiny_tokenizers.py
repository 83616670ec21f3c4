"""Small tokenizers of the two common kinds, made without the network."""

import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SPECIALS = ["<unk>", "<s>", "</s>", "<|end|>"]
BOS, EOS, END = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'judge' %}{{ raise_exception('no judges') }}{% endif %}"
    "[{{ message.role }}] {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
IMAGE_TOKENS = ["<image>", "<boi>", "<eoi>"]
# As SmolVLM's and LLaVA's, it writes nothing for content that is a string.
PARTS_TEMPLATE = TEMPLATE.replace(
    "{{ message.content }}",
    "{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' and message.role == 'user' else part.text }}{% endfor %}",
)
_WITH_TOOLS = (
    "{% for tool in tools or [] %}[tool] {{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}"
    "{% for call in message.tool_calls %}CALL{% endfor %}"
    "{{ ' (' ~ message.tool_call_id ~ ')' if message.tool_call_id }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '<think>\\n' if think }}{% endif %}"
)
_NAME, _ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
_JSON_CALL = '{"name": "' + _NAME + '", "arguments": ' + _ARGUMENTS + "}"
_CALLS = {
    "hermes": f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    "mistral": "{{ '[TOOL_CALLS][' if loop.first }}"
    + _JSON_CALL
    + "{{ ']' if loop.last else ', ' }}",
    "mistral with args": f"[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}",
    "llama 3": "{% if loop.first %}"
    + _JSON_CALL.replace('"arguments"', '"parameters"')
    + "{% endif %}{# <|start_header_id|>ipython #}",
    "granite 3": "{# <|start_of_role|> <|tool_call|> #}",  # it expects calls in the content
}
# Each writes calls as its family's real templates do.
TOOL_TEMPLATES = {family: _WITH_TOOLS.replace("CALL", call) for family, call in _CALLS.items()}
_CORPUS = ["Salt and black pepper", " north south east west", "A small boat"] * 4


def hermes_call(name, **arguments):
    """As a model with the hermes template writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return _adding_bos(tokenizer)


def with_markers():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<think>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "</think>"])
    return tokenizer


def with_image_tokens():
    tokenizer = byte_level()
    tokenizer.add_special_tokens([*IMAGE_TOKENS, "<fake_token_around_image>", "<global-img>"])
    tokenizer.add_special_tokens(["[IMG_BREAK]", "[IMG_END]"])
    return tokenizer


def sentencepiece():
    """Laid out as Llama 2's: U+2581 for a space, byte fallback, and the first space stripped."""
    words = sorted({f"▁{word}" for line in _CORPUS for word in line.split()})
    pieces = [(piece, 0.0) for piece in SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)]]
    pieces += [(piece, -1.0) for piece in ["▁", *string.ascii_letters, *words]]
    tokenizer = Tokenizer(models.Unigram(pieces, 0, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return _adding_bos(tokenizer)


def save(tokenizer, folder, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "TokenizersBackend",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))


def _adding_bos(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer
