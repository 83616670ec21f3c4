"""What a published chat template writes for a turn parses back to that turn, with no flag."""

import json
import re
from functools import cache
from itertools import product, takewhile

import pytest

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.errors import TemplateError
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.outputs.chat_events import Reasoning, Text, ToolCall, message_parts
from outrider_router.outputs.detokenizer import Detokenizer, FinishReason
from outrider_router.outputs.formats.catalog import REASONING_FORMATS, TOOL_FORMATS
from published_templates import NAMES, source_of

THINK = "deepseek_r1"
# The first that a template's name matches gives its tool and reasoning formats.
FAMILIES = {
    r"deepseekv3_v3|llama3_1_v2|qwen2_5_vl": (None, THINK),
    r"deepseekv3_v[56]": ("deepseek_v31", THINK),
    r"deepseekv3": ("deepseek_v3", THINK),
    r"deepseekv4_1": ("deepseek_v41", THINK),
    r"gemma4|diffusion_gemma": ("gemma4", "gemma4"),
    r"glm4moe|laguna(_v2)?(_training)?$": ("glm45", THINK),
    r"glm|laguna": ("glm47", THINK),
    r"gptoss": ("openai", "openai_gptoss"),
    r"inkling": ("inkling", "inkling"),
    r"lfm2": ("lfm2", THINK),
    r"llama3_[12]": ("llama3_json", THINK),
    r"mistral_(large|medium)": ("mistral", "mistral"),
    r"muse": ("muse", "muse"),
    r"nemotron|qwen3_([5-9]|coder)": ("qwen3_xml", THINK),
    r"olmo3_instruct": ("olmo3", THINK),
    r"qwen2_5|qwen3": ("hermes", THINK),
    r"own_deepseek_v3_2": ("deepseek_v32", THINK),
    r"own_deepseek_v4": ("deepseek_v4", THINK),
    r"own_granite_3": ("granite", THINK),
    r"own_kimi": ("kimi_k2", THINK),
    r"own_llama_4_json": ("llama4_json", THINK),
    r"own_llama_4_pythonic": ("pythonic", THINK),
    r"own_minimax": ("minimax_m2", THINK),
    r"own_mistral": ("mistral_json", THINK),
    r"own_nemotron": ("nemotron_json", THINK),
    r"own_seed": ("seed_oss", "seed_oss"),
    r"": (None, THINK),
}
FORMATS = {n: next(f for key, f in FAMILIES.items() if re.match(key, n)) for n in NAMES}
WRITE_NO_CALLS = re.compile(r"lfm2(_v3)?(_training)?$|own_granite_3")
# Each family's EOS tokens, without those that Outrider has to add for its format.
EOS_TOKENS = [
    *("</s>", "<|im_end|>", "</assistant>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "<|endoftext|>",
]
FORMAT_END_TOKENS = {
    "gemma4": ["<|tool_response>", "<turn|>"],
    "glm45": ["<|observation|>", "<|user|>"],
    "glm47": ["<|observation|>", "<|user|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "llama3_json": ["<|eot_id|>", "<|eom_id|>"],
    "muse": ["<|eot|>"],
    "openai": ["<|call|>", "<|return|>"],
}
# These write a string's backslashes as they are, so that a reader cannot tell them from escapes.
NO_ESCAPES = {"lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"}
QUICK = {"deepseekv3", "gemma4_v7", "glm5", "gptoss", "lfm2", "qwen3_5_think", "smollm2"}

CODE = "    if a < b and c:\n        print('é', \"\\n\")\n\n"
ARGUMENTS = {
    "agent": "007",
    "code": CODE,
    "flag": "true",
    "count": 7,
    "force": False,
    "options": {"depth": {"max": 2.5, "tags": ["1", 2, None, True]}, "note": " a, b: {c} "},
    "paths": ["a b", "c"],
}
CALLS = [("edit_file", ARGUMENTS), ("list_files", {})]
KINDS = {str: "string", int: "integer", bool: "boolean", dict: "object", list: "array"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {
                "type": "object",
                "properties": {
                    key: {"type": KINDS[type(value)], "description": "What."}
                    for key, value in arguments.items()
                },
            },
        },
    }
    for name, arguments in CALLS
]
QUESTION = [{"role": "user", "content": "Fix the bug."}]
REASONING, ANSWER = "The sign is wrong.", "It is fixed."
THINKING_ON = {"enable_thinking": True, "thinking": True}
THINKING_OFF = {"enable_thinking": False, "thinking": False}
BASE = GenerateRequest([], pb.Sampling())


def templates(keep=lambda name: True):
    marks = {True: (), False: pytest.mark.slow}
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=marks[name in QUICK]) for name in NAMES if keep(name)]
    )


def writes_calls(name):
    return FORMATS[name][0] and not WRITE_NO_CALLS.match(name)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def for_family(tools, reasoning, single_tokens):
        tokens = [*EOS_TOKENS, *FORMAT_END_TOKENS.get(tools, ())]
        if single_tokens:
            tokens += REASONING_FORMATS[reasoning].markers
            tokens += TOOL_FORMATS[tools].markers if tools else ()
        backend, folder = tiny_tokenizers.byte_level(), tmp_path_factory.mktemp("tokenizer")
        backend.add_special_tokens(tokens)
        tiny_tokenizers.save(backend, folder)
        config = {"eos_token_id": list(map(backend.token_to_id, EOS_TOKENS))}
        (folder / "generation_config.json").write_text(json.dumps(config))
        tokenizer = ModelTokenizer(folder)
        return tokenizer, ChatTemplate(tokenizer, folder, None)

    @cache
    def load(name, single_tokens=True):
        tokenizer, template = for_family(*FORMATS[name], single_tokens)
        return Model(name, tokenizer, template.with_source(source_of(name)))

    return load


class Model:
    """A template and a tokenizer. What the model writes is taken from transformers alone."""

    def __init__(self, name, tokenizer, template):
        self.name, self.tokenizer, self.template = name, tokenizer, template

    def reference(self, messages, **options):
        return self.tokenizer.pretrained.apply_chat_template(
            messages,
            **{"tools": TOOLS} | options,
            chat_template=source_of(self.name),
            tokenize=False,
        )

    def calling(self, calls):
        """An assistant's message, in the form that this template takes."""
        as_text = self.name.startswith("deepseekv3") and not self.name.endswith("training")
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [
                {
                    "id": f"functions.{name}:{i}" if "kimi" in self.name else f"call0000{i}",
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(a) if as_text else a},
                }
                for i, (name, a) in enumerate(calls)
            ],
        }

    def first_step(self, *, as_sent=False):
        """A question, a call and its result: for the template, or as a client sends them."""
        turn = self.calling(CALLS[:1])
        (call,), ((name, arguments), _) = turn["tool_calls"], CALLS
        if as_sent:
            call["function"]["arguments"] = json.dumps(arguments)
        result = {"role": "tool", "content": "Saved.", "tool_call_id": call["id"], "name": name}
        return [*QUESTION, turn, result]

    def output(self, message, variables, history=QUESTION):
        """What the model writes after the prompt, for the turn to be `message`."""
        prompt = self.reference(history, add_generation_prompt=True, **variables)
        whole = self.reference([*history, message], **variables)
        prompt, whole = (text.rpartition(history[-1]["content"])[2] for text in (prompt, whole))
        pieces = zip(
            *(re.findall(r"(?s)<[^<>]*>|.", text) for text in (prompt, whole)), strict=False
        )
        shared = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pieces))
        # After a result, DiffusionGemma's history opens a new turn, and its prompt does not.
        output = whole.removeprefix(shared).removeprefix("<|turn>model\n")
        if prompt.removeprefix(shared).strip() == "<think>":  # and the history has no reasoning
            output = f"{REASONING}</think>{output.removeprefix('</think>')}"
        return output

    def tokens(self, request, output):
        """Those up to the end of the turn. A template may leave the last one to the next turn."""
        ids = self.tokenizer.encode(output, add_special_tokens=False)
        leaves_end = self.name.startswith("glm") and not self.name.endswith("training")
        detokenizer = Detokenizer(
            self.tokenizer.vocabulary,
            max_tokens=10_000,
            eos_ids={*self.tokenizer.eos_ids, *request.stop_token_ids},
            stops=(),
            keep_stop=False,
            visible_ids=request.visible_ids,
            parser=request.new_parser(),
        )
        tokens = []
        for token_id in ids + [self.template.added_tokens.get("<|observation|>")] * leaves_end:
            tokens.append(detokenizer.add(token_id, 0))
            if tokens[-1].finish:
                return tokens
        raise AssertionError(f"nothing ended the turn: {output!r}")


def plain(events):
    return [
        (part.name, json.dumps(json.loads(part.arguments), sort_keys=True))
        if isinstance(part, ToolCall)
        else type(part)(part.text.strip())
        for part in message_parts(events)
        if isinstance(part, ToolCall) or part.text.strip()
    ]


def expected(output, calls):
    """The parts that are in `output`, in its order."""
    found = [(output.find(p.text), p) for p in (Reasoning(REASONING), Text(ANSWER))]
    found += [(output.find(n), (n, json.dumps(a, sort_keys=True))) for n, a in calls]
    return [part for place, part in sorted(found, key=lambda pair: pair[0]) if place >= 0]


def in_two(request, tokens, split):
    """All text on each side of the split comes at once, but for markers that are single tokens."""
    parser, events = request.new_parser(), []
    for side in (tokens[:split], tokens[split:]):
        text = ""
        for token in side:
            text += token.text
            if token.id in request.visible_ids:
                events += parser.feed(token.id, text)
                text = ""
        events += parser.feed(None, text)
    return [*events, *parser.finish(is_cut=False)]


@templates()
def test_the_formats_are_chosen_with_no_flag(load, name):
    formats = load(name).template.formats
    assert (formats.tools and formats.tools.name, formats.reasoning.name) == FORMATS[name]


@templates(writes_calls)
def test_an_agents_prompt_is_that_of_transformers(load, name):
    model = load(name)
    prompt = Chat(model.template, model.first_step(as_sent=True), TOOLS).render(BASE).prompt.text
    reference = model.reference(model.first_step(), add_generation_prompt=True)
    if name.startswith("deepseekv3"):  # its template leaves the tools out, so Outrider lists them
        start = reference.index("<\uff5cUser\uff5c>")
        assert CALLS[1][0] in prompt.removesuffix(reference[start:])
        prompt, reference = prompt[start - len(reference) :], reference[start:]
    assert prompt == reference


SPLIT_ALREADY = set()


@pytest.mark.parametrize("single_tokens", [True, False], ids=["single tokens", "spelled out"])
@templates(writes_calls)
def test_calls_survive_whole_and_at_every_split(load, name, single_tokens):
    model, tool_format = load(name, single_tokens), FORMATS[name][0]
    calls = CALLS[: 1 if tool_format in ("llama3_json", "openai") else 2]
    if name in NO_ESCAPES:
        calls[0] = (calls[0][0], ARGUMENTS | {"code": CODE.replace("\\", "")})
    message = model.calling(calls) | {"reasoning_content": REASONING, "thinking": REASONING}
    if tool_format not in ("openai", "pythonic", "llama4_json"):  # which take no text with calls
        message["content"] = ANSWER
    output = model.output(message, THINKING_ON)
    request = Chat(model.template, QUESTION, TOOLS, variables=THINKING_ON).render(BASE).request
    tokens, parts = model.tokens(request, output), expected(output, calls)
    assert sum(isinstance(part, tuple) for part in parts) == len(calls)
    assert plain(event for token in tokens for event in token.events) == parts, output
    if (key := (FORMATS[name], single_tokens, output)) not in SPLIT_ALREADY:
        SPLIT_ALREADY.add(key)
        whole = message_parts(in_two(request, tokens, 0))
        assert plain(in_two(request, tokens, 0)) == parts
        for split in range(1, len(tokens)):
            again = message_parts(in_two(request, tokens, split))
            assert list(map(without_id, again)) == list(map(without_id, whole)), split


@templates(WRITE_NO_CALLS.match)
def test_calls_that_a_template_leaves_out_are_written_so_that_they_parse_back(load, name):
    model = load(name)
    prompt = Chat(model.template, model.first_step(as_sent=True), TOOLS).render(BASE).prompt.text
    turn = prompt.partition(QUESTION[0]["content"])[2]
    request = Chat(model.template, QUESTION, TOOLS).render(BASE).request
    tokens = model.tokens(request, turn[turn.index("<|tool_call") :])
    assert plain(event for token in tokens for event in token.events) == expected(turn, CALLS[:1])
    assert tokens[-1].finish is FinishReason.TOOL_CALLS


def without_id(part):
    return (part.name, json.loads(part.arguments)) if isinstance(part, ToolCall) else part


def reasons(name):
    may_reason = FORMATS[name][0] or "r1_distill" in name or "think" in name
    return may_reason and not name.endswith("_training")  # which saves time


@templates(reasons)
def test_the_output_starts_where_the_prompt_leaves_off(load, name):
    """Inside reasoning, after it, or before a channel's header; after a user, and after a tool."""
    model, tools = load(name), TOOLS if FORMATS[name][0] else []
    histories = [(QUESTION, QUESTION), (model.first_step(), model.first_step(as_sent=True))]
    settings = [{}, THINKING_ON, THINKING_OFF]
    for (history, sent), variables in product(histories[: 1 + bool(writes_calls(name))], settings):
        message = {"role": "assistant", "content": ANSWER}
        prompt = model.reference(history, add_generation_prompt=True, **variables)
        if not prompt.rstrip().endswith(("</think>", "<channel|>")):
            message |= {"reasoning_content": REASONING, "thinking": REASONING}
        output = model.output(message, variables, history)
        request = Chat(model.template, sent, tools, variables=variables).render(BASE).request
        events = [event for token in model.tokens(request, output) for event in token.events]
        assert plain(events) == expected(output, []), (prompt[-50:], output)
        assert Text(ANSWER) in plain(events)


def continued(model, message, output):
    messages = [*QUESTION, {"role": "assistant", **message}]
    chat = Chat(model.template, messages, add_generation_prompt=False, continue_final_message=True)
    rendered = chat.render(BASE)
    assert rendered.prompt.text.endswith(message["content"])
    tokens = model.tokens(rendered.request, f"{output}</s>")
    return message_parts(event for token in tokens for event in token.events)


@templates(reasons)
def test_a_continued_message_goes_on_in_its_section(load, name):
    model, reasoning = load(name), REASONING_FORMATS[FORMATS[name][1]]
    for more in ({}, {"reasoning_content": REASONING}):
        assert continued(model, {"content": "Done:", **more}, " yes") == [Text(" yes")]
    thinking = {"content": f"{reasoning.start}So"}
    if reasoning.name == "gemma4":  # its template cuts reasoning out of the content
        with pytest.raises(TemplateError, match="does not appear"):
            continued(model, thinking, "")
    elif not reasoning.channels:
        parts = continued(model, thinking, f" no{reasoning.end}Yes")
        assert parts == [Reasoning(" no"), Text("Yes")]
