"""With a published chat template: its own calls pass the grammar, and its model may think."""

import json
from functools import cache
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.chat.detection.end_of_turn import END_OF_TURN
from outrider_router.inputs.chat.detection.samples import CALLS, FUNCTIONS, TemplateSamples
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.structured_output.grammar import from_regex
from outrider_router.inputs.thinking_budget import ThinkingBudget
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.validation import validate
from published_templates import NAMES, source_of
from tiny_tokenizers import EOS

BASE = GenerateRequest([], pb.Sampling())
LIMITS = SimpleNamespace(vocab_size=512, max_total_tokens=64, max_input_tokens=32, encoder=None)
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS.values()]
END_TOKENS = [
    *("</s>", "<|im_end|>", "</assistant>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *(token for tokens in END_OF_TURN.values() for token in tokens),
]
MARKERS = ["<|channel|>", "<|message|>", "<|constrain|>", "<|python_start|>", "<|python_end|>"]


class Model:
    """One tokenizer for all templates. Most markers are spelled out in it."""

    def __init__(self, folder):
        backend = tiny_tokenizers.with_markers()
        backend.add_special_tokens([*END_TOKENS, *MARKERS])
        tiny_tokenizers.save(backend, folder)
        self.tokenizer = ModelTokenizer(folder)
        base = ChatTemplate(self.tokenizer, folder, None)
        self.template = cache(lambda name: base.with_source(source_of(name)))
        self._guided = LLTokenizer(self.tokenizer.to_json(), None, EOS)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def request(self, name, **fields):
        return Chat(self.template(name), HELLO, **fields).render(BASE).request

    def allows(self, name, text, **fields):
        grammar = self.request(name, **fields).sampling.grammar
        matcher = LLMatcher(self._guided, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in self.ids(text)
        ) and bool(matcher.compute_logit_bias()[EOS])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.slow
def test_the_calls_that_a_template_writes_are_allowed(model):
    checked, refused = 0, []
    # Mistral's old template also writes each call's id, which is the server's to make.
    for name in (name for name in NAMES if not name.endswith(("training", "mistral_v0_3"))):
        template = model.template(name)
        sample = TemplateSamples(template.render, END_TOKENS).with_calls
        if not (sample and template.formats.tools):
            continue
        checked += 1
        thinking = {"tools": TOOLS, "variables": {"enable_thinking": True, "thinking": True}}
        reasoning, output = template.formats.reasoning, sample.output.lstrip("\n")
        output = output.removeprefix(reasoning.answer_start + reasoning.end)  # an empty message
        output += reasoning.answer_end  # the sample lacks it, as what ends any turn
        is_open = model.request(name, **thinking).prompts[0].text.rstrip().endswith(reasoning.start)
        if is_open and reasoning.end not in output:  # the sample has no reasoning
            output = reasoning.end + output
        for choice in ({"required_tools": list(FUNCTIONS)}, {"strict_tools": set(FUNCTIONS)}):
            if not model.allows(name, output, **thinking, **choice):
                refused.append((name, *choice))
    assert refused == []
    assert checked > 80


@pytest.mark.parametrize(
    ("name", "fields", "thinking", "is_allowed"),
    [
        ("qwen3", {}, "<think>\nHm.\n</think>\n\n", True),
        ("qwen3", {}, "", True),
        ("qwen3", {"reasoning_effort": "none"}, "<think>\nHm.\n</think>\n\n", False),
        ("qwen3_5_think", {}, "Hm.\n</think>\n\n", True),
        ("qwen3_5_think", {}, "", False),
        ("qwen2_5", {"reasoning_effort": "high"}, "<think>Hm.</think>", False),
        ("gemma4", {"enable_thinking": True}, "<|channel>thought\nHm.<channel|>", True),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, "[THINK]Hm.[/THINK]", True),
    ],
)
def test_only_a_reasoning_model_may_think_before_a_format(
    model, name, fields, thinking, is_allowed
):
    answer = from_regex("yes")
    assert model.allows(name, f"{thinking}yes", output_format=answer, **fields) == is_allowed


def test_a_constrained_turn_may_end_with_its_formats_own_token(model):
    call = f"<|channel|>commentary to=functions.{CALLS[1][0]} <|constrain|>json<|message|>"
    call += json.dumps(CALLS[1][1])
    assert model.allows("gptoss", f"{call}<|call|>", tools=TOOLS, required_tools=[CALLS[1][0]])


@pytest.mark.parametrize(
    ("name", "fields", "start", "forced"),
    [
        ("qwen3", {}, "<think>", "</think>"),
        ("qwen3_5_think", {}, "", "</think>"),
        ("qwen3", {"enable_thinking": False}, None, None),
        (
            "gptoss",
            {},
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("gptoss", {"tools": TOOLS}, "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ],
)
def test_a_budget_has_the_tokens_of_the_models_markers(model, name, fields, start, forced):
    assert model.request(name, **fields).thinking_budget is None
    request = model.request(name, thinking_budget=5, **fields)
    budget = request.thinking_budget
    assert (budget is None) == (forced is None)
    if budget:
        (prompt,) = validate(request, [[7]], model.tokenizer, LIMITS).prompts
        sent = prompt.samplings[0].thinking_budget
        assert (sent.max_tokens, sent.forced_ids) == (5, model.ids(forced))
        assert [one.ids for one in sent.start.positions] == [[i] for i in model.ids(start)]
        assert [one.ids for one in sent.ends[0].positions] == [sent.forced_ids[:1]]


def test_a_spelled_end_of_reasoning_is_known_where_it_joins_other_text(model):
    (end,) = ThinkingBudget(5, "", "b</x>a").tokenized(model.tokenizer).ends
    joined = model.ids(" b</x>an")
    assert len(joined) == len(end.positions)
    assert joined != model.ids("b</x>a")
    assert all(token in one.ids for token, one in zip(joined, end.positions, strict=True))
