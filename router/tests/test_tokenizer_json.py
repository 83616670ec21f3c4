"""Prompts get the ids of tokenizer.json, whatever else the folder says; a broken file is named."""

import json
import logging

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors

import tiny_tokenizers
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_runtime.errors import StartupError
from tiny_tokenizers import BOS, EOS, TEMPLATE

TEXT = "A small boat,\n\n1. north <|end|> 2024 Åland ⛵"
MESSAGES = [{"role": "user", "content": TEXT}]


def write(path, content):
    path.write_text(json.dumps(content))


def ids_in_file(folder, text=TEXT):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def ids_of(folder, text=TEXT, **options):
    return ModelTokenizer(folder, **options).encode(text, add_special_tokens=True)


@pytest.fixture
def warnings(caplog):
    logger = logging.getLogger("transformers")  # which does not propagate
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def test_smollm2_keeps_its_rule_for_digits(checkpoint):
    folder = checkpoint("smollm2")
    assert ids_of(folder, "\n\n1.") == ids_in_file(folder, "\n\n1.") == [1116, 33, 30]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize(
    "label", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer", "Unknown"]
)
def test_the_class_name_changes_neither_ids_nor_text_nor_grammars(tmp_path, warnings, kind, label):
    original = getattr(tiny_tokenizers, kind)()
    tiny_tokenizers.save(original, tmp_path, tokenizer_class=label, add_prefix_space=True)
    tokenizer = ModelTokenizer(tmp_path)
    token_ids = tokenizer.encode(TEXT, add_special_tokens=True)
    assert token_ids == original.encode(TEXT).ids
    assert b"".join(map(tokenizer.vocabulary.bytes_of, token_ids[1:])).decode().strip() == TEXT
    assert json.loads(tokenizer.to_json()) == json.loads(original.to_str())
    assert not warnings.text


def test_the_config_adds_tokens_but_does_not_change_how_the_files_match(tmp_path):
    original = tiny_tokenizers.byte_level()
    size = original.get_vocab_size()
    added = {
        "3": {"content": "<|end|>", "rstrip": True, "special": True},
        str(size): {"content": "<|image_pad|>", "special": True},
    }
    tiny_tokenizers.save(original, tmp_path, added_tokens_decoder=added, split_special_tokens=True)
    tokenizer = ModelTokenizer(tmp_path)
    token_ids = tokenizer.encode(f"{TEXT}<|image_pad|>", add_special_tokens=True)
    assert token_ids == [*original.encode(TEXT).ids, size]
    assert tokenizer.vocabulary.special[size] == "<|image_pad|>"
    assert Tokenizer.from_str(tokenizer.to_json()).token_to_id("<|image_pad|>") == size


def test_truncation_and_padding_in_the_file_are_not_applied(tmp_path):
    original = tiny_tokenizers.byte_level()
    expected = original.encode(TEXT).ids
    original.enable_truncation(4)
    original.enable_padding(length=200, pad_token="<unk>")
    tiny_tokenizers.save(original, tmp_path)
    assert ids_of(tmp_path) == expected


@pytest.mark.parametrize(
    ("label", "in_file", "settings", "before", "after"),
    [
        ("LlamaTokenizerFast", "$A", {"add_bos_token": True}, [BOS], []),  # as DeepSeek's
        ("LlamaTokenizer", "<s> $A", {"add_bos_token": False}, [], []),
        ("LlamaTokenizer", "<s> $A", {"add_eos_token": True}, [BOS], []),
        ("GemmaTokenizer", "<s> $A </s>", {"add_eos_token": False}, [BOS], []),
        ("LlamaTokenizer", "$A", {}, [], []),
        ("PreTrainedTokenizerFast", "<s> $A", {"add_bos_token": False}, [BOS], []),
        ("Qwen2Tokenizer", "$A", {"add_bos_token": True}, [], []),
        ("T5Tokenizer", "$A </s>", {}, [], [EOS]),
    ],
)
def test_add_bos_token_counts_for_the_classes_that_were_trained_with_it(
    tmp_path, label, in_file, settings, before, after
):
    original = tiny_tokenizers.byte_level()
    named = [("<s>", BOS), ("</s>", EOS)]
    original.post_processor = processors.TemplateProcessing(single=in_file, special_tokens=named)
    tiny_tokenizers.save(original, tmp_path, tokenizer_class=label, **settings)
    own = original.encode(TEXT, add_special_tokens=False).ids
    assert ids_of(tmp_path) == [*before, *own, *after]


def test_a_folder_may_leave_the_names_of_its_tokens_to_its_model_type(tmp_path):
    original = tiny_tokenizers.byte_level()
    original.add_special_tokens([AddedToken("<|endoftext|>")])
    original.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path / "config.json", {"model_type": "gpt2"})
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}")
    tokenizer = ModelTokenizer(tmp_path)
    assert tokenizer.eos_ids == {original.token_to_id("<|endoftext|>")}
    assert ChatTemplate(tokenizer, tmp_path, None).render(MESSAGES, [], {}) == "<|endoftext|>"


def test_a_tokenizers_own_code_does_not_rebuild_the_pipeline(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    (tmp_path / "m").mkdir()
    code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), tmp_path, **code)
    (tmp_path / "own.py").write_text(
        "from transformers import LlamaTokenizer\nclass Own(LlamaTokenizer):\n"
        "    def __init__(self, **options):\n        super().__init__(**options)\n"
    )
    assert ids_of(tmp_path, trust_remote_code=True) == ids_in_file(tmp_path)


OLD_MISTRAL = {"model_type": "mistral3", "transformers_version": "4.50.0.dev0"}
RESAVED = OLD_MISTRAL | {"transformers_version": "5.1.0"}


@pytest.mark.parametrize(
    ("config", "marks", "is_fixed"),
    [
        (OLD_MISTRAL, {}, True),
        (RESAVED, {3: "[INST]"}, True),
        (RESAVED, {}, False),
        (OLD_MISTRAL, {128000: "<|begin_of_text|>"}, False),
        (OLD_MISTRAL | {"model_type": "llama"}, {}, False),
    ],
)
@pytest.mark.slow
def test_mistrals_pattern_is_fixed_as_transformers_fixes_it(
    tmp_path, warnings, config, marks, is_fixed
):
    from transformers import TokenizersBackend

    words = ["<unk>", "<s>", "</s>", "_", "a", "'The", "'T", "he", "'", *map(str, range(128000))]
    vocabulary = {marks.get(index, word): index for index, word in enumerate(words)}
    original = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    wrong = pre_tokenizers.Split(Regex(r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\S"), "isolated")
    original.pre_tokenizer = pre_tokenizers.Sequence(
        [wrong, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tiny_tokenizers.save(original, tmp_path)
    write(tmp_path / "config.json", config)
    tokenizer = ModelTokenizer(tmp_path)
    assert tokenizer.encode("'The'", add_special_tokens=True) == ([5, 8] if is_fixed else [6, 7, 8])
    assert not warnings.text
    if is_fixed and not marks:
        fixed = TokenizersBackend.from_pretrained(tmp_path, fix_mistral_regex=True)
        theirs = json.loads(fixed.backend_tokenizer.to_str())["pre_tokenizer"]
        assert json.loads(tokenizer.to_json())["pre_tokenizer"] == theirs


LINES = TEMPLATE.replace("{% for", "\n{% for").replace("<|end|>", "<|end|>\n")
FILES = {
    "tokenizer.json": None,
    "tokenizer_config.json": None,
    "special_tokens_map.json": json.dumps({"eos_token": "<|end|>"}, indent=1),
    "added_tokens.json": json.dumps({"<|end|>": 3}, indent=1),
    "generation_config.json": json.dumps({"eos_token_id": [7]}, indent=1),
    "chat_template.json": json.dumps({"chat_template": LINES}, indent=1),
    "chat_template.jinja": LINES,
}


def folder_with(folder, name):
    tiny_tokenizers.save(tiny_tokenizers.byte_level(), folder)
    if FILES[name]:
        (folder / name).write_text(FILES[name])
    return folder / name


def start(folder):
    tokenizer = ModelTokenizer(folder)
    prompt = ChatTemplate(tokenizer, folder, None).render(MESSAGES, [], {})
    return tokenizer.encode(prompt, add_special_tokens=False), tokenizer.eos_ids


def one_line_about(folder):
    with pytest.raises(StartupError) as raised:
        start(folder)
    (line,) = str(raised.value).splitlines()
    return line


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("spoil", "fix"),
    [
        (lambda text: text[: len(text) // 2].encode(), "download it again|correct it"),
        (lambda text: b"", "download it again"),
        (lambda text: text.encode("utf-16"), "save it as UTF-8"),
        (lambda text: text.encode("utf-16-le"), "save it as UTF-8"),
        (lambda text: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ],
    ids=["truncated", "empty", "utf-16", "unmarked utf-16", "pointer"],
)
def test_a_broken_file_is_named_with_the_fix(tmp_path, name, spoil, fix):
    path = folder_with(tmp_path, name)
    path.write_bytes(spoil(path.read_text()))
    line = one_line_about(tmp_path)
    assert str(path) in line
    assert any(words in line for words in fix.split("|"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", {"model": {"type": "BPE"}}),
        ("tokenizer.json", []),
        ("tokenizer_config.json", []),
        ("tokenizer_config.json", {"eos_token": 5}),
        ("tokenizer_config.json", {"model_max_length": "long"}),
        ("tokenizer_config.json", {"auto_map": 5}),
        ("tokenizer_config.json", {"chat_template": "{% for %}"}),
        ("chat_template.json", {"chat_template": "{{ 1 | no_such_filter }}"}),
        ("chat_template.json", {"chat_template": [5]}),
        ("generation_config.json", {"eos_token_id": "</s>"}),
    ],
)
def test_a_file_with_the_wrong_content_is_named(tmp_path, name, content):
    write(folder_with(tmp_path, name), content)
    assert name in one_line_about(tmp_path)


@pytest.mark.parametrize("name", FILES)
def test_a_file_saved_on_windows_reads_the_same(tmp_path, name):
    path = folder_with(tmp_path, name)
    expected = start(tmp_path)
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert start(tmp_path) == expected
