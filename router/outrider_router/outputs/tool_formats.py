"""How model families write tool calls. To teach the tool parser another, add it here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `start`, then `head` + arguments + `tail` for each with `separator`, then `end`."""

    head: str  # NAME stands for the function's
    tail: str
    separator: str | None  # None if a turn has only one call
    start: str = ""
    end: str = ""
    start_token: str | None = None  # announces calls; without one, a call must start the output
    end_token: str | None = None
    other_markers: tuple[str, ...] = ()
    nine_character_ids: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        """Those that a tokenizer may have as single tokens."""
        return tuple(m for m in (self.start_token, self.end_token, *self.other_markers) if m)

    @property
    def name_in_json(self) -> bool:
        return "{" in self.head


_JSON_HEAD = '{"name": "NAME", "arguments": '

HERMES = ToolFormat(  # also Qwen's and Granite 4's
    f"<tool_call>\n{_JSON_HEAD}",
    "}\n</tool_call>",
    separator="\n",
    start_token="<tool_call>",
    end_token="</tool_call>",
)
GRANITE_3 = ToolFormat(_JSON_HEAD, "}", ", ", "<|tool_call|>[", "]", start_token="<|tool_call|>")
MISTRAL = ToolFormat(
    _JSON_HEAD, "}", ", ", "[TOOL_CALLS][", "]", start_token="[TOOL_CALLS]", nine_character_ids=True
)
MISTRAL_WITH_ARGS = ToolFormat(
    "[TOOL_CALLS]NAME[ARGS]",
    "",
    separator="",
    start_token="[TOOL_CALLS]",
    other_markers=("[ARGS]", "[CALL_ID]"),
    nine_character_ids=True,
)
# Llama 3's. A model with no format of its own is held to it by a grammar.
BARE_JSON = ToolFormat('{"name": "NAME", "parameters": ', "}", separator=None)


def detect_format(template: str) -> ToolFormat | None:
    """From a chat template's source."""
    if "tools" not in template or "<function=" in template or "<arg_key>" in template:
        return None  # the last two write arguments as XML, within Hermes's tags
    if "[TOOL_CALLS]" in template:
        return MISTRAL_WITH_ARGS if "[ARGS]" in template else MISTRAL
    if "<|tool_call|>" in template and "<|start_of_role|>" in template:
        return GRANITE_3
    if "<tool_call>" in template:
        return HERMES
    if "<|start_header_id|>" in template and "ipython" in template:
        return BARE_JSON
    return None
