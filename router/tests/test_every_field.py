"""No field of OpenAI's or vLLM's requests is accepted and ignored, unless a table says so."""

import typing
from itertools import count

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from pydantic import AliasChoices
from typing_extensions import is_typeddict

from outrider_router.api.grammar_fields import NO_EFFECT_IN_JSON_SCHEMA, OutputFormat
from outrider_router.api.input_audio import InputAudio
from outrider_router.api.openai.base_body import StreamOptions
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.completions import CompletionBody
from outrider_router.api.openai.messages import (
    CalledFunction,
    ContentPart,
    CustomCall,
    ImageUrl,
    Message,
    ToolCall,
)
from outrider_router.api.openai.structured_outputs import StructuredOutputs
from outrider_router.api.openai.tools import CustomTool, Function, Grammar, InputFormat, Tool
from servers import parse_events

NO_EFFECT = frozenset(
    (
        # Bookkeeping.
        *("metadata", "safety_identifier", "store", "user"),
        # Hints about speed, billing and the size of chunks.
        *("prediction", "service_tier", "stream_interval", "guided_decoding_backend"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        "length_penalty",  # for beam search alone
        "routed_experts_prompt_start",  # for a report that is not made
        "spaces_between_special_tokens",  # a special token has only its own text
        *("mm_payload", "return_mm_kwargs", "return_token_offsets"),  # for vLLM's render routes
    )
)
NO_EFFECT_IN_PARTS = frozenset(("prompt_cache_breakpoint", "uuid"))
NO_EFFECT_IN_STREAM_OPTIONS = frozenset(("include_obfuscation",))

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"role": "user", "content": "Hello"}
BASES = {CHAT: {"messages": [HELLO]}, COMPLETIONS: {"prompt": "Salt and black pepper"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]

# Those of vLLM 0.36 that OpenAI lacks, and the ones that it has since dropped.
VLLM = """
    add_special_tokens allowed_token_ids bad_words cache_salt ec_transfer_params echo ignore_eos
    include_stop_str_in_output kv_transfer_params length_penalty logprob_token_ids min_p min_tokens
    mm_payload priority prompt_logprobs repetition_detection repetition_penalty request_id
    response_format return_mm_kwargs return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions routed_experts_prompt_start session_id
    skip_special_tokens spaces_between_special_tokens stop_token_ids stream_interval
    structured_outputs thinking_token_budget top_k truncate_prompt_tokens truncation_side
    use_beam_search vllm_xargs watermarking guided_choice guided_decoding_backend guided_grammar
    guided_json guided_regex guided_whitespace_pattern structural_tag
"""
VLLM_CHAT = """
    add_generation_prompt chat_template chat_template_kwargs continue_final_message documents
    include_reasoning media_io_kwargs mm_processor_kwargs return_prompt_text messages.reasoning
    messages.reasoning_content messages.task messages.tools messages.content.audio_embeds
    messages.content.audio_url messages.content.image_embeds messages.content.thinking
    messages.content.uuid messages.content.video_embeds messages.content.video_url
    tools.defer_loading tools.function.defer_loading
"""
VLLM_NESTED = """
    stream_options.continuous_usage_stats structured_outputs.choice structured_outputs.grammar
    structured_outputs.disable_additional_properties structured_outputs.disable_any_whitespace
    structured_outputs.json structured_outputs.json_object structured_outputs.regex
    structured_outputs.structural_tag structured_outputs.whitespace_pattern
"""


def read_by(body):
    names = set()
    for name, field in body.model_fields.items():
        alias = field.validation_alias or name
        names |= set(alias.choices) if isinstance(alias, AliasChoices) else {alias}
    return names


def fields_of(body, no_effect=()):
    """Those whose own fields need a look, and those that are settled whatever they hold."""
    return read_by(body), {*body.unsupported, *no_effect}


NESTED = {
    "messages": fields_of(Message),
    "messages.content": fields_of(ContentPart, NO_EFFECT_IN_PARTS),
    "messages.content.image_url": fields_of(ImageUrl),
    "messages.content.input_audio": fields_of(InputAudio),
    "messages.function_call": fields_of(CalledFunction),
    "messages.tool_calls": fields_of(ToolCall),
    "messages.tool_calls.function": fields_of(CalledFunction),
    "messages.tool_calls.custom": fields_of(CustomCall),
    "functions": fields_of(Function),
    "tools": fields_of(Tool),
    "tools.function": fields_of(Function),
    "tools.custom": fields_of(CustomTool),
    "tools.custom.format": fields_of(InputFormat),
    "tools.custom.format.grammar": fields_of(Grammar),
    "response_format": fields_of(OutputFormat),
    "stream_options": fields_of(StreamOptions, NO_EFFECT_IN_STREAM_OPTIONS),
    "structured_outputs": fields_of(StructuredOutputs),
    # These are matched by hand.
    "response_format.json_schema": ({"schema"}, NO_EFFECT_IN_JSON_SCHEMA),
    "function_call": ({"name"}, ()),
    "tool_choice": ({"type", "function", "custom", "allowed_tools"}, ()),
    "tool_choice.custom": ({"name"}, ()),
    "tool_choice.function": ({"name"}, ()),
    "tool_choice.allowed_tools": ({"mode", "tools"}, ()),
}


def paths_in(kind, path=()):
    if is_typeddict(kind):
        for name, inner in typing.get_type_hints(kind).items():
            yield ".".join((*path, name))
            yield from paths_in(inner, (*path, name))
    for inner in typing.get_args(kind):
        yield from paths_in(inner, path)


def is_accounted_for(path, body):
    steps = path.split(".")
    known = NESTED | {"": fields_of(body, NO_EFFECT)}
    for depth, step in enumerate(steps):
        read, settled = known.get(".".join(steps[:depth]), ((), ()))
        if step not in read:
            return step in settled
    return True


@pytest.mark.parametrize(
    ("body", "params", "more", "sample"),
    [
        (ChatBody, chat_create_params, VLLM_CHAT, "messages.content.image_url.detail"),
        (CompletionBody, completion_create_params, "prompt_embeds", "stream_options.include_usage"),
    ],
    ids=["chat", "completions"],
)
def test_each_field_of_the_sdk_and_of_vllm_is_read_refused_or_listed(body, params, more, sample):
    paths = {*paths_in(params.CompletionCreateParams)}
    assert sample in paths
    assert not is_accounted_for(f"{sample}_of_next_year", body)
    paths |= {*f"{VLLM} {VLLM_NESTED} {more}".split()}
    assert sorted(path for path in paths if not is_accounted_for(path, body)) == []
    assert not read_by(body) & {*body.unsupported, *NO_EFFECT}


# Each field's value, and the other fields that it needs to show its effect.
DRY = {"dry_multiplier": 1}
THINKS = {"says": "<think>a</think>b"}
ENDS_OPEN = {"messages": [HELLO, {"role": "assistant", "content": "Well"}]}
EFFECTS = {
    "add_special_tokens": (False, {}),
    "allowed_token_ids": ([7], {}),
    "bad_words": (["boat"], {}),
    "dry_allowed_length": (3, DRY),
    "dry_base": (2, DRY),
    "dry_multiplier": (1, {}),
    "dry_penalty_last_n": (9, DRY),
    "dry_sequence_breakers": (["a"], DRY),
    "frequency_penalty": (1, {}),
    "guided_choice": (["a"], {}),
    "guided_grammar": ('root ::= "a"', {}),
    "guided_json": ({"type": "integer"}, {}),
    "guided_regex": ("a+", {}),
    "guided_whitespace_pattern": (" ?", {"guided_json": {"type": "object"}}),
    "ignore_eos": (True, {"says": " north</s> south"}),
    "include_stop_str_in_output": (True, {"stop": "sou"}),
    "logit_bias": ({"7": 1}, {}),
    "logprob_token_ids": ([7], {}),
    "max_completion_tokens": (1, {"max_tokens": None, "says": " north south</s>"}),
    "max_tokens": (1, {}),
    "min_p": (0.1, {}),
    "min_tokens": (1, {}),
    "n": (2, {}),
    "presence_penalty": (1, {}),
    "repetition_detection": ({"max_pattern_size": 2, "min_count": 2}, {"max_tokens": 9}),
    "repetition_penalty": (1.5, {}),
    "response_format": ({"type": "json_object"}, {}),
    "return_token_ids": (True, {}),
    "return_tokens_as_token_ids": (True, {"logprob_token_ids": [7]}),
    "seed": (2, {}),
    "skip_special_tokens": (False, {"says": " north<unk>"}),
    "stop": ("sou", {}),
    "stop_token_ids": (list(range(200, 400)), {}),
    "stream": (True, {}),
    "stream_options": ({"include_usage": True}, {"stream": True}),
    "structured_outputs": ({"regex": "a+"}, {}),
    "temperature": (0.5, {}),
    "top_k": (3, {}),
    "top_p": (0.5, {}),
    "truncate_prompt_tokens": (3, {}),
    "truncation_side": ("right", {"truncate_prompt_tokens": 3}),
    "typical_p": (0.5, {}),
    "watermark": (True, {}),
    "watermarking": (True, {}),
}
OWN_EFFECTS = {
    COMPLETIONS: {
        "best_of": (2, {}),
        "echo": (True, {}),
        "logprobs": (1, {}),
        "prompt": ("A", {}),
    },
    CHAT: {
        "add_generation_prompt": (False, {}),
        "add_special_tokens": (True, {}),
        "chat_template_kwargs": ({"think": True}, {}),
        "continue_final_message": (False, ENDS_OPEN),
        "echo": (True, ENDS_OPEN),
        "function_call": ({"name": "f"}, {"functions": [{"name": "f"}]}),
        "functions": ([{"name": "f"}], {}),
        "include_reasoning": (False, THINKS),
        "logprobs": (True, {}),
        "messages": ([HELLO, HELLO], {}),
        "parallel_tool_calls": (False, {"tools": TOOLS, "tool_choice": "required"}),
        "return_prompt_text": (True, {}),
        "tool_choice": ("none", {"tools": TOOLS}),
        "tool_prompt": ("Call it.", {"tools": TOOLS}),
        "tools": (TOOLS, {}),
        "top_logprobs": (2, {"logprobs": True}),
    },
}
# These need a server of their own, other requests, or more of the shard.
SHOWN_ELSEWHERE = {
    *("adapter_id", "model", "priority", "cache_salt", "request_id", "prompt_logprobs"),
    *("chat_template", "documents", "reasoning_effort", "verbosity"),
    *("session_id", "thinking_token_budget"),
}
_salts = count()


def observe(router, path, says=" north south", **fields):
    """All that the shard and the client get."""
    body = {"max_tokens": len(router.force(says)), "seed": 1, "cache_salt": str(next(_salts))}
    response = router.post(path, json=BASES[path] | body | {"request_id": "a"} | fields)
    assert response.status_code == 200, response.text
    replies = list(parse_events([response.text])) if fields.get("stream") else [response.json()]
    row = router.shard.last_row
    timeless = [reply | {"created": 0} for reply in replies if reply != "[DONE]"]
    return list(row.token_ids), row.sampling, timeless


@pytest.mark.parametrize(("path", "body"), [(CHAT, ChatBody), (COMPLETIONS, CompletionBody)])
def test_each_field_that_is_read_has_an_effect(tool_router, path, body):
    effects = EFFECTS | OWN_EFFECTS[path]
    assert read_by(body) - SHOWN_ELSEWHERE == effects.keys()
    for name, (value, needs) in effects.items():
        without = observe(tool_router, path, **needs)
        assert observe(tool_router, path, **needs) == without, name
        assert observe(tool_router, path, **needs | {name: value}) != without, name


SENT_UNASKED = {
    "store": False,
    "metadata": {"run": "1"},
    "user": "ada",
    "service_tier": "auto",
    "prompt_cache_key": "a",
    "prediction": {"type": "content", "content": "A"},
    "length_penalty": 1.0,
    "spaces_between_special_tokens": True,
    "temperature": 1,
    "n": 1,
    "stop": [],
    "bad_words": [],
    "logit_bias": [],
    "echo": False,
    "skip_special_tokens": True,
    "repetition_detection": {},
    "response_format": {"type": "text"},
    "stream_options": {"include_obfuscation": False},
}
SENT_UNASKED_IN_CHAT = {
    "reasoning_effort": "high",
    "verbosity": "medium",
    "documents": [],
    "functions": [],
    "function_call": "none",
    "tools": [],
    "top_logprobs": 0,
    "messages": [HELLO | dict.fromkeys(["audio", "refusal", "function_call", "tool_calls"])],
}


@pytest.mark.parametrize(("path", "body"), [(CHAT, ChatBody), (COMPLETIONS, CompletionBody)])
def test_what_sdks_send_unasked_changes_nothing(tool_router, path, body):
    plain = observe(tool_router, path)
    neutral = {name: (*refusal.neutral, None)[0] for name, refusal in body.unsupported.items()}
    unasked = SENT_UNASKED | (SENT_UNASKED_IN_CHAT if path == CHAT else {})
    assert observe(tool_router, path, **unasked | neutral) == plain
    nulls = dict.fromkeys(read_by(body) - {*BASES[path], "max_tokens", "seed", "request_id"})
    assert observe(tool_router, path, **nulls | {"cache_salt": "nulls"}) == plain


def refusal(router, path, **fields):
    response = router.post(path, json=BASES[path] | {"max_tokens": 1} | fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_what_is_refused_is_named(tool_router):
    def part(name):
        return {"messages": [HELLO | {"content": [{"type": name, name: {"data": ""}}]}]}

    places = [
        (COMPLETIONS, CompletionBody, "", lambda name: {name: "x"}),
        (CHAT, ChatBody, "", lambda name: {name: "x"}),
        (CHAT, Message, "messages.0.", lambda name: {"messages": [HELLO | {name: "x"}]}),
        (CHAT, ContentPart, "messages.0.content.0.", part),
        (CHAT, Tool, "tools.0.", lambda name: {"tools": [{"type": name, name: True}]}),
        (CHAT, Function, "functions.0.", lambda name: {"functions": [{name: True}]}),
        (
            CHAT,
            StructuredOutputs,
            "structured_outputs.",
            lambda name: {"structured_outputs": {name: True}},
        ),
    ]
    for path, body, prefix, fields in places:
        assert body.unsupported
        for name in body.unsupported:
            error = refusal(tool_router, path, **fields(name))
            assert error["param"] == prefix + name
            assert f"{name}: is not supported" in error["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"web_search_options": {}}, "web_search_options"),
        ({"tool_choice": {"type": "custom", "custom": {"name": "f"}}}, "has no function f"),
        ({"chat_template": "{{ messages }}"}, "--trust-request-chat-template"),
        ({"documents": [{"text": "Cod swim."}]}, "documents: this model's chat template"),
        ({"verbosity": "low"}, "verbosity: this model's chat template"),
        ({"logit_bias": [1.5]}, "logit_bias"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [509]}, "allowed_token_ids has the token id 509"),
        ({"allowed_token_ids": [2**32]}, "allowed_token_ids"),
        ({"logprob_token_ids": [509]}, "logprob_token_ids has the token id 509"),
        ({"bad_words": [""]}, "bad_words"),
        ({"bad_words": ["x" * 256] * 9}, "bad_words has over 4096 tokens"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"repetition_detection": {"max_pattern_size": 2}}, "min_count"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice: cannot be combined"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar: is not valid GBNF"),
        ({"guided_grammar": "root ::= " + "(" * 5000}, "guided_grammar: is not valid GBNF"),
        ({"guided_grammar": 'a ::= "a"\n' * 257}, "256 rules"),
        ({"functions": [{"name": "f"}], "tools": TOOLS}, "functions: cannot be combined"),
        ({"function_call": {"name": "g"}, "functions": [{"name": "f"}]}, "function_call"),
        ({"messages": [HELLO | {"content": [{"type": "tool_reference"}]}]}, "content: part 0"),
    ],
)
def test_a_value_that_cannot_be_served_is_named(tool_router, fields, words):
    assert words in refusal(tool_router, CHAT, **fields)["message"]
