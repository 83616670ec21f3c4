"""What a model of each tool-call format writes, spelt out without the server's descriptions."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import call_spelling as spelling
from call_spelling import to_json
from published_templates import source_of

REASONING, PREAMBLE, ANSWER = "Two files, then.", "I will write them.", "Both are there: 2 < 3 ✓"
# A string that looks like a number, white space at both ends, and nested values.
CALLS = [
    ("write_file", {"path": "007", "text": '  if a < b:\n\tsay("é")\n', "mode": 420}),
    ("set_labels", {"labels": {"names": ["x", "y z"], "size": 1.5}, "replace": True}),
]
BREAK_AFTER = "if a"  # where a cut or malformed call stops


def _function(name, **properties):
    for schema in properties.values():
        schema["description"] = "A value."
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": "A tool.", "parameters": parameters}


FUNCTIONS = [
    _function(
        "write_file", path={"type": "string"}, text={"type": "string"}, mode={"type": "integer"}
    ),
    _function("set_labels", labels={"type": "object"}, replace={"type": "boolean"}),
]


@dataclass(frozen=True)
class Format:
    """`calling` and `answering` are whole turns, in which `$CALLS` stands for the calls."""

    template: str
    call: Callable[[str, dict], str]
    calling: str
    answering: str
    end_tokens: tuple[str, ...]
    special_tokens: str = ""  # these two are separated by spaces
    plain_tokens: str = ""
    between_calls: str = ""
    call_count: int = 2

    @property
    def calls(self):
        return CALLS[: self.call_count]

    def scripts(self):
        calls = self.between_calls.join(self.call(*call) for call in self.calls)
        calling = self.calling.replace("$CALLS", calls)
        unfinished = calling[: calling.index(BREAK_AFTER) + len(BREAK_AFTER)]
        return {
            "calling": calling,
            "answering": self.answering,
            "malformed": unfinished + self.end_tokens[0],
        }


_CHATML = "<|im_start|> <|im_end|>"
_THINK = "<think> </think>"
_NEXT, _MORE = "<|eom|><|start|>assistant", "<|end_message|><|message_model|>"
_ANALYSIS = f"<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant"

FORMATS = {
    "hermes": Format(
        source_of("qwen3"),
        spelling.hermes,
        f"<think>\n{REASONING}\n</think>\n\n{PREAMBLE}\n$CALLS<|im_end|>",
        f"<think>\n{REASONING}\n</think>\n\n{ANSWER}<|im_end|>",
        ("<|im_end|>",),
        _CHATML,
        f"{_THINK} <tool_call> </tool_call>",
        between_calls="\n",
    ),
    "qwen-xml": Format(
        source_of("qwen3_5_think"),
        spelling.qwen_xml,
        f"{REASONING}\n</think>\n\n{PREAMBLE}\n\n$CALLS<|im_end|>",
        f"{REASONING}\n</think>\n\n{ANSWER}<|im_end|>",
        ("<|im_end|>",),
        _CHATML,
        f"{_THINK} <tool_call> </tool_call>",
        between_calls="\n",
    ),
    "nemotron": Format(
        source_of("nemotron_3_nano"),
        spelling.qwen_xml,
        f"{REASONING}\n</think>\n{PREAMBLE}\n$CALLS\n<|im_end|>",
        f"{REASONING}\n</think>\n{ANSWER}<|im_end|>",
        ("<|im_end|>",),
        _CHATML,
        f"{_THINK} <tool_call> </tool_call>",
        between_calls="\n",
    ),
    "glm": Format(
        source_of("glm5"),
        spelling.glm,
        f"{REASONING}</think>{PREAMBLE}$CALLS<|observation|>",
        f"{REASONING}</think>{ANSWER}<|user|>",
        ("<|endoftext|>", "<|user|>", "<|observation|>"),
        "[gMASK] <sop> <|system|> <|assistant|>",
        f"{_THINK} <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "gemma4": Format(
        source_of("gemma4"),
        lambda name, arguments: (
            f"<|tool_call>call:{name}{spelling.gemma_value(arguments)}<tool_call|>"
        ),
        f"<|channel>thought\n{REASONING}\n<channel|>{PREAMBLE}$CALLS<|tool_response>",
        f"<|channel>thought\n{REASONING}\n<channel|>{ANSWER}<turn|>",
        ("<turn|>", "<|tool_response>"),
        '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|>',
    ),
    "harmony": Format(
        source_of("gptoss"),
        lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json"
            f"<|message|>{to_json(arguments)}"
        ),
        f"{_ANALYSIS}<|channel|>commentary<|message|>{PREAMBLE}<|end|>"
        "<|start|>assistant$CALLS<|call|>",
        f"{_ANALYSIS}<|channel|>final<|message|>{ANSWER}<|return|>",
        ("<|return|>", "<|call|>"),
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        call_count=1,
    ),
    "deepseek": Format(
        source_of("deepseekv3_v2"),
        lambda name, arguments: (
            f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n"
            f"```json\n{to_json(arguments)}\n```<｜tool▁call▁end｜>"
        ),
        f"{PREAMBLE}<｜tool▁calls▁begin｜>$CALLS<｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        f"{ANSWER}<｜end▁of▁sentence｜>",
        ("<｜end▁of▁sentence｜>",),
        plain_tokens="<｜User｜> <｜Assistant｜> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> "
        "<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>",
        between_calls="\n",
    ),
    "dsml": Format(
        source_of("deepseekv4_1_flash"),
        spelling.dsml,
        f"{REASONING}</think>{PREAMBLE}\n\n<｜DSML｜ calls>\n$CALLS</｜DSML｜ calls>"
        "<｜end▁of▁sentence｜>",
        f"{REASONING}</think>{ANSWER}<｜end▁of▁sentence｜>",
        ("<｜end▁of▁sentence｜>",),
        plain_tokens=f"{_THINK} <｜User｜> <｜Assistant｜> ｜DSML｜",
    ),
    "lfm2": Format(
        source_of("lfm2_2_5_v4"),
        spelling.pythonic,
        f"<think>{REASONING}</think>{PREAMBLE}<|tool_call_start|>[$CALLS]<|tool_call_end|><|im_end|>",
        f"<think>{REASONING}</think>{ANSWER}<|im_end|>",
        ("<|im_end|>",),
        f"{_CHATML} <|tool_call_start|> <|tool_call_end|>",
        _THINK,
        between_calls=", ",
    ),
    "llama3": Format(
        source_of("llama3_1"),
        lambda name, arguments: to_json({"name": name, "parameters": arguments}),
        "$CALLS<|eot_id|>",
        f"{ANSWER}<|eot_id|>",
        ("<|eot_id|>", "<|eom_id|>"),
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        call_count=1,
    ),
    "mistral": Format(
        source_of("mistral_medium_3_5"),
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{to_json(arguments)}",
        f"[THINK]{REASONING}[/THINK]{PREAMBLE}$CALLS</s>",
        f"[THINK]{REASONING}[/THINK]{ANSWER}</s>",
        ("</s>",),
        "[INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS]",
    ),
    "glm45": Format(
        source_of("glm4moe"),
        partial(spelling.glm, gap="\n"),
        f"\n<think>{REASONING}</think>\n{PREAMBLE}\n$CALLS<|observation|>",
        f"\n<think>{REASONING}</think>\n{ANSWER}<|user|>",
        ("<|endoftext|>", "<|user|>", "<|observation|>"),
        "[gMASK] <sop> <|system|> <|assistant|>",
        f"{_THINK} <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        between_calls="\n",
    ),
    "olmo3": Format(
        source_of("olmo3_instruct"),
        spelling.pythonic,
        f"{PREAMBLE}<function_calls>$CALLS</function_calls><|im_end|>",
        f"{ANSWER}<|im_end|>",
        ("<|endoftext|>", "<|im_end|>"),
        _CHATML,
        "<function_calls> </function_calls>",
        between_calls="\n",
    ),
    "muse": Format(
        source_of("muse_spark"),
        lambda name, arguments: (
            f" to={name}<|message|><atem:function_calls>\n"
            f"{spelling.invoke(name, arguments, 'atem:')}\n</atem:function_calls>"
        ),
        f" to=self<|message|>{REASONING}{_NEXT} to=commentary<|message|>{PREAMBLE}{_NEXT}"
        "$CALLS<|eot|>",
        f" to=self<|message|>{REASONING}{_NEXT} to=user<|message|>{ANSWER}<|eot|>",
        ("<|eot|>",),
        "<|start|> <|message|> <|eom|>",
        between_calls=_NEXT,
    ),
    "inkling": Format(
        source_of("inkling"),
        lambda name, arguments: (
            f"{name}<|content_invoke_tool_json|>{to_json({'name': name, 'args': arguments})}"
        ),
        f"<|content_thinking|>{REASONING}{_MORE}<|content_text|>{PREAMBLE}{_MORE}"
        "$CALLS<|end_message|><|content_model_end_sampling|>",
        f"<|content_thinking|>{REASONING}{_MORE}<|content_text|>{ANSWER}"
        "<|end_message|><|content_model_end_sampling|>",
        ("<|content_model_end_sampling|>",),
        "<|end_message|> <|message_model|> <|content_thinking|> <|content_text|> "
        "<|content_invoke_tool_json|>",
        between_calls=_MORE,
    ),
}
FORMATS["deepseek-v31"] = replace(
    FORMATS["deepseek"],
    template=source_of("deepseekv3_v6"),
    call=lambda name, arguments: (
        f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{to_json(arguments)}<｜tool▁call▁end｜>"
    ),
    # No text first: it would be reasoning for a client that turns thinking on.
    calling=FORMATS["deepseek"].calling.removeprefix(PREAMBLE),
    between_calls="",
)


def _own(template, call, section, markers="", between_calls="", lead=PREAMBLE, thought=""):
    """A format of which trl has no template."""
    turns = f"{thought}{lead}{section}</s>", f"{thought}{ANSWER}</s>"
    return Format(source_of(f"own_{template}"), call, *turns, ("</s>",), "", markers, between_calls)


FORMATS |= {
    "kimi": _own(
        "kimi_k2",
        lambda name, arguments: (
            f"<|tool_call_begin|>functions.{name}:{CALLS.index((name, arguments))}"
            f"<|tool_call_argument_begin|>{to_json(arguments)}<|tool_call_end|>"
        ),
        "<|tool_calls_section_begin|>$CALLS<|tool_calls_section_end|>",
        f"{_THINK} <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        thought=f"{REASONING}</think>",
    ),
    "minimax": _own(
        "minimax_m2",
        spelling.invoke,
        "\n<minimax:tool_call>\n$CALLS\n</minimax:tool_call>",
        f"{_THINK} <minimax:tool_call> </minimax:tool_call>",
        "\n",
        thought=f"{REASONING}\n</think>\n\n",
    ),
    "pythonic": _own("llama_4_pythonic", spelling.pythonic, "[$CALLS]", "", ", ", lead=""),
    "granite3": _own("granite_3", spelling.named, "<|tool_call|>[$CALLS]", "<|tool_call|>", ", "),
    "mistral-json": _own(
        "mistral_v0_3", spelling.named, "[TOOL_CALLS] [$CALLS]", "[TOOL_CALLS]", ", "
    ),
}
