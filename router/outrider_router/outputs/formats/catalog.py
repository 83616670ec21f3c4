"""The formats that Outrider knows. To teach the parser and the grammars another, add it here."""

from dataclasses import replace

from outrider_router.outputs.formats.description import (
    Channels,
    MarkedStringArguments,
    PythonArguments,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
)

THINK = ReasoningFormat("deepseek_r1", "<think>", "</think>", only_first=True)
MISTRAL_THINK = ReasoningFormat("mistral", "[THINK]", "[/THINK]")
GEMMA_4_THOUGHT = ReasoningFormat("gemma4", "<|channel>thought\n", "<channel|>")
SEED_THINK = ReasoningFormat("seed_oss", "<seed:think>", "</seed:think>")
HARMONY_CHANNELS = ReasoningFormat(
    "openai_gptoss",
    start="<|channel|>analysis<|message|>",
    end="<|end|><|start|>assistant",
    answer_start="<|channel|>final<|message|>",
    channels=Channels(
        message_start="<|start|>assistant",
        header_starts=("<|start|>", "<|channel|>"),
        header_ends=("<|message|>",),
        message_ends=("<|end|>", "<|call|>", "<|return|>"),
        reasoning_header=r"<\|channel\|>\s*analysis",
        call_header=r"\bto=(?!(?:assistant|user|all)[\s<])(?:functions\.)?([^\s<]+)",
        preamble_start="<|channel|>commentary<|message|>",
    ),
)
MUSE_CHANNELS = ReasoningFormat(
    "muse",
    start=" to=self<|message|>",
    end="<|eom|><|start|>assistant",
    answer_start=" to=user<|message|>",
    channels=Channels(
        message_start="<|start|>assistant",
        header_starts=("<|start|>",),
        header_ends=("<|message|>",),
        message_ends=("<|eom|>", "<|eot|>"),
        reasoning_header=r"\bto=self[\s<]",
        call_header=r"\bto=(?!(?:self|user|commentary)[\s<])",
        preamble_start=" to=commentary<|message|>",
    ),
)
INKLING_CHANNELS = ReasoningFormat(
    "inkling",
    start="<|content_thinking|>",
    end="<|end_message|><|message_model|>",
    answer_start="<|content_text|>",
    answer_end="<|end_message|>",
    channels=Channels(
        message_start="<|message_model|>",
        header_starts=("<|message_model|>",),
        header_ends=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
        message_ends=("<|end_message|>", "<|content_model_end_sampling|>"),
        reasoning_header=r"<\|content_thinking\|>",
        call_header=r"<\|content_invoke_tool_json\|>",
    ),
)

_JSON_HEAD = '{"name": "NAME", "arguments": '

HERMES = ToolFormat(  # also Qwen's up to 3, and Granite 4's
    "hermes", f"<tool_call>\n{_JSON_HEAD}", "}\n</tool_call>", "\n", start_token="<tool_call>"
)
GRANITE_3 = ToolFormat("granite", _JSON_HEAD, "}", ", ", "<|tool_call|>[", "]", "<|tool_call|>")
PHI_4_MINI = ToolFormat("phi4_mini_json", _JSON_HEAD, "}", ", ", "functools[", "]", "functools[")
JAMBA = ToolFormat(
    "jamba", _JSON_HEAD, "}", ", ", "<tool_calls>[", "]</tool_calls>", "<tool_calls>"
)
NEMOTRON_JSON = ToolFormat(
    "nemotron_json", _JSON_HEAD, "}", ", ", "<TOOLCALL>[", "]</TOOLCALL>", "<TOOLCALL>"
)
MISTRAL = ToolFormat(
    "mistral_json",
    _JSON_HEAD,
    "}",
    separator=", ",
    start="[TOOL_CALLS][",
    end="]",
    start_token="[TOOL_CALLS]",
    nine_character_ids=True,
)
MISTRAL_WITH_ARGS = ToolFormat(
    "mistral",
    "[TOOL_CALLS]NAME[ARGS]",
    "",
    separator="",
    start_token="[TOOL_CALLS]",
    other_heads=("[TOOL_CALLS]NAME[CALL_ID]ANY[ARGS]", "[TOOL_CALLS]NAME"),
    nine_character_ids=True,
)
# Llama 3's. A model with no format of its own is held to it by a grammar.
BARE_JSON = ToolFormat(
    "llama3_json", '{"name": "NAME", "parameters": ', "}", None, wrapper=("<|python_tag|>", "")
)
LLAMA_4_JSON = replace(  # its chat template writes both markers before the calls
    BARE_JSON,
    name="llama4_json",
    separator="",
    wrapper=("<|python_start|><|python_end|>", "<|python_end|>"),
)

QWEN_XML = ToolFormat(  # also Nemotron 3's
    "qwen3_xml",
    "<tool_call>\n<function=NAME>\n",
    "</function>\n</tool_call>",
    separator="\n",
    start_token="<tool_call>",
    arguments=TaggedArguments("<parameter=KEY>\n", "\n</parameter>", "\n"),
    other_heads=("<function=NAME>",),
)
SEED = replace(
    QWEN_XML,
    name="seed_oss",
    head="<seed:tool_call>\n<function=NAME>\n",
    tail="</function>\n</seed:tool_call>",
    start_token="<seed:tool_call>",
    arguments=TaggedArguments("<parameter=KEY>", "</parameter>", "\n"),
)
GLM_4_5 = ToolFormat(
    "glm45",
    "<tool_call>NAME\n",
    "</tool_call>",
    separator="\n",
    start_token="<tool_call>",
    arguments=TaggedArguments("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>", "\n"),
)
GLM_4_7 = replace(
    GLM_4_5,
    name="glm47",
    head="<tool_call>NAME",
    separator="",
    arguments=TaggedArguments("<arg_key>KEY</arg_key><arg_value>", "</arg_value>"),
)
MINIMAX = ToolFormat(
    "minimax_m2",
    '<invoke name="NAME">\n',
    "</invoke>",
    separator="\n",
    start="<minimax:tool_call>\n",
    end="\n</minimax:tool_call>",
    start_token="<minimax:tool_call>",
    arguments=TaggedArguments('<parameter name="KEY">', "</parameter>", "\n"),
)
GEMMA_4 = ToolFormat(
    "gemma4",
    "<|tool_call>call:NAME",
    "<tool_call|>",
    separator="",
    start_token="<|tool_call>",
    arguments=MarkedStringArguments('<|"|>'),
)
FUNCTION_GEMMA = ToolFormat(
    "functiongemma",
    "<start_function_call>call:NAME",
    "<end_function_call>",
    separator="",
    start_token="<start_function_call>",
    arguments=MarkedStringArguments("<escape>"),
)
KIMI = ToolFormat(
    "kimi_k2",
    "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    separator="",
    start="<|tool_calls_section_begin|>",
    end="<|tool_calls_section_end|>",
    start_token="<|tool_calls_section_begin|>",
    other_heads=("<|tool_call_begin|>NAME:INDEX<|tool_call_argument_begin|>",),
    id_in_history="functions.NAME:INDEX",
)


def _deepseek(words: str) -> str:
    """One of DeepSeek's tokens, which have full-width bars, and low blocks for spaces."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


DEEPSEEK_V3_1 = ToolFormat(
    "deepseek_v31",
    f"{_deepseek('tool call begin')}NAME{_deepseek('tool sep')}",
    _deepseek("tool call end"),
    separator="",
    start=_deepseek("tool calls begin"),
    end=_deepseek("tool calls end"),
    start_token=_deepseek("tool calls begin"),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V3_1,
    name="deepseek_v3",
    head=f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}NAME\n```json\n",
    tail=f"\n```{_deepseek('tool call end')}",
    separator="\n",
    other_heads=(f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}NAME",),
)


def _dsml(name: str, section: str, space: str = "") -> ToolFormat:
    dsml = f"\uff5cDSML\uff5c{space}"
    key = f'<{dsml}parameter name="KEY" string="IS_STRING">'
    return ToolFormat(
        name,
        f'<{dsml}invoke name="NAME">\n',
        f"</{dsml}invoke>",
        separator="\n",
        start=f"<{dsml}{section}>\n",
        end=f"\n</{dsml}{section}>",
        start_token=f"<{dsml}{section}>",
        arguments=TaggedArguments(key, f"</{dsml}parameter>", "\n"),
    )


DEEPSEEK_V3_2 = _dsml("deepseek_v32", "function_calls")
DEEPSEEK_V4 = _dsml("deepseek_v4", "tool_calls")
DEEPSEEK_V4_1 = _dsml("deepseek_v41", "calls", " ")

PYTHONIC = ToolFormat(  # Llama 3.2's and 4's
    "pythonic",
    "NAME(",
    "",
    separator=", ",
    start="[",
    end="]",
    arguments=PythonArguments(),
    wrapper=("<|python_start|>", "<|python_end|>"),
)
LFM_2 = ToolFormat(
    "lfm2",
    "NAME(",
    "",
    separator=", ",
    start="<|tool_call_start|>[",
    end="]<|tool_call_end|>",
    start_token="<|tool_call_start|>",
    arguments=PythonArguments("'", unescaped_quotes=True),
)
OLMO_3 = ToolFormat(
    "olmo3",
    "NAME(",
    "",
    separator="\n",
    start="<function_calls>",
    end="</function_calls>",
    start_token="<function_calls>",
    arguments=PythonArguments(),
)

HARMONY = ToolFormat(
    "openai",
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    "",
    separator=None,
    head_in_history=" to=functions.NAME<|channel|>commentary json<|message|>",
    reasoning=HARMONY_CHANNELS,
)
MUSE = ToolFormat(
    "muse",
    ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n',
    "</atem:invoke>\n</atem:function_calls>",
    separator=MUSE_CHANNELS.end,
    arguments=TaggedArguments('<atem:parameter name="KEY">', "</atem:parameter>", "\n"),
    other_heads=('<atem:invoke name="NAME">',),
    reasoning=MUSE_CHANNELS,
)
INKLING = ToolFormat(
    "inkling",
    'NAME<|content_invoke_tool_json|>{"name":"NAME","args":',
    "}<|end_message|>",
    separator="<|message_model|>",
    reasoning=INKLING_CHANNELS,
)

# By name, which is that of vLLM's parser where it has one for just this format.
REASONING_FORMATS = {
    one.name: one
    for one in (
        *(THINK, MISTRAL_THINK, GEMMA_4_THOUGHT, SEED_THINK),
        *(HARMONY_CHANNELS, MUSE_CHANNELS, INKLING_CHANNELS),
    )
}
TOOL_FORMATS = {
    one.name: one
    for one in (
        *(HERMES, GRANITE_3, PHI_4_MINI, JAMBA, NEMOTRON_JSON),
        *(MISTRAL, MISTRAL_WITH_ARGS, BARE_JSON, LLAMA_4_JSON),
        *(QWEN_XML, SEED, GLM_4_5, GLM_4_7, MINIMAX, GEMMA_4, FUNCTION_GEMMA, KIMI),
        *(DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V3_2, DEEPSEEK_V4, DEEPSEEK_V4_1),
        *(PYTHONIC, LFM_2, OLMO_3, HARMONY, MUSE, INKLING),
    )
}
