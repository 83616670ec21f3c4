"""Tokenizers and chat templates, in each form that a model folder may hold them."""

import base64
import codecs
import json

import pytest
import sentencepiece

import tiny_tokenizers
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_runtime.errors import StartupError
from tiny_tokenizers import TEMPLATE

TEXT = "A small boat, north of Åland ⛵"
MESSAGES = [{"role": "user", "content": TEXT}]
PROMPT = f"<s>[user] {TEXT}<|end|>[assistant]"


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def mark_every_file(folder):
    for path in folder.rglob("*.*"):
        if path.suffix != ".model":
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


@pytest.fixture(params=[lambda folder: None, mark_every_file], ids=["plain", "marked"])
def load(request):
    def load(folder):
        request.param(folder)
        return ModelTokenizer(folder)

    return load


NAMED = [{"name": "rag", "template": "no"}, {"name": "default", "template": TEMPLATE}]


@pytest.mark.parametrize(
    ("in_config", "files"),
    [
        (TEMPLATE, {}),
        (NAMED, {}),
        (None, {"chat_template.jinja": TEMPLATE}),
        ("outdated", {"chat_template.jinja": TEMPLATE}),
        (None, {"chat_template.json": {"chat_template": TEMPLATE}}),
        (None, {"processor_config.json": {"chat_template": TEMPLATE}}),
    ],
)
def test_a_template_is_found_in_each_place(tmp_path, load, in_config, files):
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), tmp_path, chat_template=in_config)
    for name, content in files.items():
        write(tmp_path / name, content)
    template = ChatTemplate(load(tmp_path), tmp_path, None)
    assert template.render(MESSAGES, [], {}, add_generation_prompt=True) == PROMPT


def test_a_template_for_tools_may_be_in_a_folder(tmp_path, load):
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), tmp_path, chat_template=None)
    write(tmp_path / "chat_template.jinja", TEMPLATE)
    write(tmp_path / "additional_chat_templates/tool_use.jinja", "{{ tools[0].name }}")
    template = ChatTemplate(load(tmp_path), tmp_path, None)
    assert template.render(MESSAGES, [{"name": "oar"}], {}) == "oar"
    assert template.render(MESSAGES, [], {}, add_generation_prompt=True) == PROMPT


def decoded(tokenizer, token_ids):
    return b"".join(map(tokenizer.vocabulary.bytes_of, token_ids)).decode()


def test_a_vocabulary_and_merges_are_enough(tmp_path, load):
    original = tiny_tokenizers.byte_level()
    original.model.save(str(tmp_path))
    config = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": 77, "eos_token": "</s>"}
    write(tmp_path / "tokenizer_config.json", config)
    tokenizer = load(tmp_path)
    token_ids = tokenizer.encode(TEXT, add_special_tokens=False)
    assert token_ids == original.encode(TEXT, add_special_tokens=False).ids
    assert (decoded(tokenizer, token_ids), tokenizer.max_length) == (TEXT, 77)


def test_a_sentencepiece_model_is_enough(tmp_path, load):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["A small boat", "north of the black rocks, south of the bay"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    write(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    tokenizer = load(tmp_path)
    token_ids = tokenizer.encode(TEXT, add_special_tokens=False)
    assert token_ids == original.encode(TEXT)
    assert decoded(tokenizer, token_ids) == f" {TEXT}"
    assert tokenizer.vocabulary.has_every_byte


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "LlamaTokenizer", "TokenizersBackend"])
def test_a_folder_with_no_vocabulary_is_refused(tmp_path, kind):
    write(tmp_path / "tokenizer_config.json", {"tokenizer_class": kind})
    with pytest.raises(StartupError, match=f"tokenizer.*{tmp_path}|{tmp_path} has no tokenizer"):
        ModelTokenizer(tmp_path)


def test_a_tokenizer_that_is_only_python_code_is_refused(tmp_path):
    write(tmp_path / "tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"})
    with pytest.raises(StartupError, match="ByT5Tokenizer, which exists only as Python code"):
        ModelTokenizer(tmp_path)


KIMI_TOKENS = [bytes([byte]) for byte in range(256)]
KIMI_TOKENS += [
    b"aB",
    b"ab",
    b"bc",
    b"abc",
    b" a",
    b"t'",
    b"34",
    b"a\xe4",
    b"\xe4\xb8",
    "中".encode(),
]
KIMI_END, KIMI_THINK = len(KIMI_TOKENS) + 1, len(KIMI_TOKENS) + 5


def save_kimi_tokenizer(folder, tokens=KIMI_TOKENS):
    """As Moonshot publishes it, but for the code."""
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    write(folder / "tiktoken.model", "".join(lines))
    added = {
        KIMI_END: {"content": "[EOS]", "special": True},
        KIMI_THINK: {"content": "<think>", "special": False},
    }
    config = {
        "added_tokens_decoder": added,
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "eos_token": "[EOS]",
    }
    write(folder / "tokenizer_config.json", config)
    write(folder / "chat_template.jinja", "{{ messages[0].content }}{{ eos_token }}")


def test_kimis_tokenizer_gives_tiktokens_ids_without_its_code(tmp_path, load):
    save_kimi_tokenizer(tmp_path)
    tokenizer = load(tmp_path)
    # From tiktoken 0.14 with Kimi's pattern. GPT-4's would join "aB" and "a中", and cut "t'".
    text = "aB abc it's 1234 a中<think>[EOS]"
    expected = [97, 66, 32, 259, 32, 105, 261, 115, 32, 49, 50, 51, 52, 260, 265]
    assert tokenizer.encode(text, add_special_tokens=True) == [*expected, KIMI_THINK, KIMI_END]
    assert decoded(tokenizer, tokenizer.encode(TEXT, add_special_tokens=False)) == TEXT
    assert tokenizer.eos_ids == {KIMI_END}
    assert not tokenizer.pretrained.added_tokens_decoder[KIMI_THINK].special
    template = ChatTemplate(tokenizer, tmp_path, None)
    assert template.render(MESSAGES, [], {}) == f"{TEXT}[EOS]"


def test_a_broken_tiktoken_file_is_named(tmp_path):
    save_kimi_tokenizer(tmp_path, KIMI_TOKENS[:5])
    with pytest.raises(StartupError, match=r"does not follow the 5 of tiktoken\.model"):
        ModelTokenizer(tmp_path)
    write(tmp_path / "tiktoken.model", "YQ== 0\nY")
    with pytest.raises(StartupError, match=r"tiktoken\.model is not a tiktoken file"):
        ModelTokenizer(tmp_path)
