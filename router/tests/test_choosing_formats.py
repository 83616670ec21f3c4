"""The tool and reasoning parsers come from a flag, the checkpoint, or the chat template."""

import json

import pytest
from click.testing import CliRunner

import launcher
import tiny_tokenizers
from outrider_router.inputs.chat.detection.chooser import Reason
from outrider_router.inputs.chat.detection.end_of_turn import END_OF_TURN
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.outputs.formats.catalog import TOOL_FORMATS
from outrider_runtime.errors import StartupError
from published_templates import source_of
from tiny_tokenizers import TEMPLATE, TOOL_TEMPLATES

HERMES = TOOL_TEMPLATES["hermes"]
GLM_RESPONSES = {
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "<ponder>", "close": "</ponder>"},
        "tool_calls": {
            "open_pattern": r"<tool_call>(?P<name>\w+)\s*",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<arg_key>(?P<key>\w+)</arg_key>\s*"
                r"<arg_value>(?P<value>.*?)</arg_value>"
            },
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "</s>"},
    },
}
CHAT = {
    "messages": [{"role": "user", "content": "Weigh it."}],
    "tools": [{"type": "function", "function": {"name": "weigh", "parameters": {}}}],
    "max_tokens": 200,
}


@pytest.fixture
def choose(tmp_path):
    def choose(source, tokens=(), response_template=None, **flags):
        backend = tiny_tokenizers.byte_level()
        backend.add_special_tokens(list(tokens))
        more = {"response_template": response_template} if response_template else {}
        tiny_tokenizers.save(backend, tmp_path, chat_template=source, **more)
        return ChatTemplate(ModelTokenizer(tmp_path), tmp_path, None, **flags).formats

    return choose


@pytest.mark.parametrize(
    ("source", "name", "reason"),
    [
        (HERMES + "{# <function= <arg_key> [TOOL_CALLS] #}", "hermes", Reason.ROUND_TRIP),
        (HERMES.replace(" | tojson }}}", " + '' }}}"), "hermes", Reason.ROUND_TRIP),  # text only
        (HERMES.replace(" | tojson }}}", " }}}"), "hermes", Reason.ROUND_TRIP),  # prints a dict
        (HERMES.replace("message.tool_calls", "(message.tool_calls or [])[:1]"), "hermes", None),
        (HERMES.replace("%}[assistant]", "%}  [assistant]\n"), "hermes", Reason.ROUND_TRIP),
        (HERMES.replace('"name"', '"tool"'), None, Reason.UNKNOWN_CALLS),
        (HERMES.replace("<tool_call>", "<use><tool_call>"), None, Reason.UNKNOWN_CALLS),
        (TOOL_TEMPLATES["granite 3"], "granite", Reason.TEMPLATE_MARKERS),
        ("{{ persona.name.upper() }}" + HERMES, "hermes", Reason.TEMPLATE_MARKERS),
        (TEMPLATE + "{# tools <tool_call></tool_call> #}", None, Reason.NO_TOOLS),
        (None, None, Reason.NO_TOOLS),
    ],
    ids=range(11),
)
def test_what_the_template_writes_decides_and_not_its_words(choose, source, name, reason):
    formats = choose(source)
    assert (formats.tools and formats.tools.name) == name
    assert formats.tools_reason is (reason or Reason.ROUND_TRIP)


def test_the_tokenizer_decides_where_the_template_shows_nothing(choose):
    tokens = ["<|tool_call_start|>", "<|tool_call_end|>", "[THINK]", "[/THINK]"]
    formats = choose(source_of("lfm2_v3").replace("think>", "other>"), tokens)
    assert (formats.tools.name, formats.reasoning.name) == ("lfm2", "mistral")
    assert formats.tools_reason is formats.reasoning_reason is Reason.TOKENIZER_MARKERS
    assert choose(TEMPLATE, tokens).tools is None


def test_a_tokenizer_alone_does_not_make_a_model_write_channels(choose):
    tokens = ["<|start|>", "<|channel|>", "<|message|>", "<|call|>", "<|return|>"]
    assert choose(HERMES, tokens).reasoning_reason is Reason.DEFAULT


@pytest.mark.parametrize(("template", "name"), [(None, "glm45"), ("glm5", "glm47")])
def test_a_response_template_wins_over_the_chat_template(choose, template, name):
    formats = choose(source_of(template) if template else HERMES, (), GLM_RESPONSES)
    assert (formats.tools.name, formats.reasoning.start) == (name, "<ponder>")
    assert formats.tools_reason is formats.reasoning_reason is Reason.RESPONSE_TEMPLATE


def test_a_response_template_that_cannot_be_read_leaves_it_to_the_chat_template(choose):
    formats = choose(HERMES, (), {"fields": {"tool_calls": {"content": "kv-lines"}}})
    assert (formats.tools.name, formats.tools_reason) == ("hermes", Reason.ROUND_TRIP)


def test_the_flags_win_over_both(choose):
    flags = {"tool_call_parser": "qwen3_coder", "reasoning_parser": "qwen3"}
    formats = choose(HERMES, (), GLM_RESPONSES, **flags)
    assert (formats.tools.name, formats.reasoning.start) == ("qwen3_xml", "<think>")
    assert formats.tools_reason is formats.reasoning_reason is Reason.FLAG
    assert choose(TEMPLATE, tool_call_parser="openai").reasoning.name == "openai_gptoss"
    assert choose(HERMES, (), GLM_RESPONSES, tool_call_parser="hf").tools.name == "glm45"


def test_a_flag_that_names_two_formats_takes_the_templates(choose):
    for family, name in (("mistral", "mistral_json"), ("mistral with args", "mistral")):
        assert choose(TOOL_TEMPLATES[family], tool_call_parser="mistral").tools.name == name


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tool_call_parser": "hermit"}, "--tool-call-parser hermit is unknown.* hermes, "),
        ({"reasoning_parser": "r2"}, "--reasoning-parser r2 is unknown.* deepseek_r1, "),
        ({"tool_call_parser": "openai", "reasoning_parser": "qwen3"}, "needs .* openai_gptoss"),
        ({"tool_call_parser": "hf"}, "has no response_template"),
        ({"reasoning_parser": "hf"}, "has no response_template"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_refused(choose, flags, cause):
    with pytest.raises(StartupError, match=cause):
        choose(HERMES, **flags)


def test_end_of_turn_tokens_are_listed_for_formats_that_exist():
    assert END_OF_TURN.keys() <= TOOL_FORMATS.keys()


def test_the_launcher_refuses_an_unknown_name_before_it_looks_for_the_model():
    flags = ["--model-id", "./nowhere", "--tool-call-parser", "hermit"]
    result = CliRunner().invoke(launcher.main, flags)
    assert result.exit_code == 2
    assert "give one of: deepseek_v3, " in result.output


def with_observation():
    backend = tiny_tokenizers.with_markers()
    backend.add_special_tokens(["<|observation|>"])
    return backend


@pytest.mark.slow
def test_a_server_says_its_choice_and_chooses_anew_for_a_requests_template(
    start_router, monkeypatch
):
    monkeypatch.setattr(tiny_tokenizers, "with_observation", with_observation, raising=False)
    flags = ("--http-workers", 2, "--trust-request-chat-template")
    flags += ("--enable-auto-tool-choice", "--reasoning-parser", "seed_oss")
    with start_router("with_observation", *flags, template=HERMES) as router:
        info = router.get("/info").json()
        assert (info["tool_call_parser"], info["reasoning_parser"]) == ("hermes", "seed_oss")
        assert info["tool_call_parser_reason"] == Reason.ROUND_TRIP.value
        assert info["reasoning_parser_reason"] == Reason.FLAG.value
        assert router.process.log.count("tool call parser: hermes (it parses what") == 1

        call = "<tool_call>weigh\n<arg_key>of</arg_key><arg_value>cat</arg_value></tool_call>"
        router.force(f"<seed:think>Hm.</seed:think>{call}<|observation|>12 kg</s>")
        own = CHAT | {"chat_template": source_of("glm4moe")}
        (choice,) = router.ok("/v1/chat/completions", **own)["choices"]
        message = choice["message"]
        assert (choice["finish_reason"], message["reasoning_content"]) == ("tool_calls", "Hm.")
        assert not message.get("content")  # GLM's <|observation|> ended the turn
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"of": "cat"}

        (choice,) = router.ok("/v1/chat/completions", **CHAT)["choices"]
        assert choice["message"]["content"] == f"{call}12 kg"
        (choice,) = router.ok("/v1/chat/completions", **own, ignore_eos=True)["choices"]
        assert choice["finish_reason"] == "length"
