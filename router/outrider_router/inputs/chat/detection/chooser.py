"""Chooses the tool and reasoning formats: by a flag, the `response_template`, or a round trip."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import NamedTuple, TypeVar

from outrider_router.inputs.chat.detection.end_of_turn import END_OF_TURN
from outrider_router.inputs.chat.detection.parser_names import (
    REASONING_PARSERS,
    RESPONSE_TEMPLATE,
    TOOL_PARSERS,
    check_parser_names,
)
from outrider_router.inputs.chat.detection.round_trip import proven_calls, proven_reasoning
from outrider_router.inputs.chat.detection.samples import TemplateSamples
from outrider_router.outputs.formats.catalog import REASONING_FORMATS, THINK, TOOL_FORMATS
from outrider_router.outputs.formats.description import ReasoningFormat, ToolFormat
from outrider_runtime.errors import StartupError

_Format = TypeVar("_Format", ToolFormat, ReasoningFormat)
_Prove = Callable[[Iterable[ToolFormat]], ToolFormat | None]


class Reason(Enum):
    """Why a format was chosen, as the log and /info say it."""

    FLAG = "set by the flag"
    RESPONSE_TEMPLATE = "from the checkpoint's response_template"
    ROUND_TRIP = "it parses what the chat template writes"
    TEMPLATE_MARKERS = "the chat template has its markers"
    TOKENIZER_MARKERS = "the tokenizer has its markers"
    DEFAULT = "the default"
    NO_TOOLS = "the chat template has no tools"
    UNKNOWN_CALLS = "the chat template's calls are in no known format"


class Formats(NamedTuple):
    """How a model writes its turn. With no `tools`, its calls are forced by a grammar."""

    tools: ToolFormat | None
    tools_reason: Reason
    reasoning: ReasoningFormat
    reasoning_reason: Reason
    end_of_turn_ids: frozenset[int]

    @property
    def is_reasoning_model(self) -> bool:
        """Many models that never reason have the markers in their tokenizer."""
        is_guess = self.reasoning_reason in (Reason.TOKENIZER_MARKERS, Reason.DEFAULT)
        return not is_guess or self.reasoning.channels is not None

    def __str__(self) -> str:
        return (
            f"tool call parser: {self.tools.name if self.tools else 'none'} "
            f"({self.tools_reason.value}); "
            f"reasoning parser: {self.reasoning.name} ({self.reasoning_reason.value})"
        )


@dataclass(frozen=True)
class FormatChooser:
    """Chooses for each chat template of one model: its own, and any that a request brings."""

    added_tokens: Mapping[str, int]
    eos_ids: Container[int]
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    # What the checkpoint's `response_template` describes.
    declared: tuple[ToolFormat | None, ReasoningFormat | None] = (None, None)

    def __post_init__(self) -> None:
        check_parser_names(self.tool_call_parser, self.reasoning_parser)
        tools, reasoning = self.declared
        if self.tool_call_parser == RESPONSE_TEMPLATE and tools is None:
            raise StartupError(_NOT_DECLARED.format("--tool-call-parser", "tool calls"))
        if self.reasoning_parser == RESPONSE_TEMPLATE and reasoning is None:
            raise StartupError(_NOT_DECLARED.format("--reasoning-parser", "reasoning"))

    def choose(self, render: Callable[..., str], source: str) -> Formats:
        """`render` is `ChatTemplate.render`, and `source` the template's text."""
        ends = [token for token, index in self.added_tokens.items() if index in self.eos_ids]
        samples = TemplateSamples(render, [*ends, *(t for ts in END_OF_TURN.values() for t in ts)])
        written = self._written_reasoning(samples, source)
        reasoning, reasoning_reason = self._given_reasoning() or written
        prove = partial(proven_calls, samples.with_calls, {reasoning, written[0]})
        tools, tools_reason = self._given_tools(prove, source) or self._written_tools(
            prove, samples, source
        )
        if tools and tools.reasoning and tools.reasoning != reasoning:
            reasoning, reasoning_reason = tools.reasoning, tools_reason
        tokens = END_OF_TURN.get(tools.name, ()) if tools else ()
        end_ids = frozenset(self.added_tokens[t] for t in tokens if t in self.added_tokens)
        return Formats(tools, tools_reason, reasoning, reasoning_reason, end_ids)

    def _given_reasoning(self) -> tuple[ReasoningFormat, Reason] | None:
        if named := REASONING_PARSERS.get(self.reasoning_parser or ""):
            return named, Reason.FLAG
        declared = self.declared[1]
        return (declared, Reason.RESPONSE_TEMPLATE) if declared else None

    def _written_reasoning(
        self, samples: TemplateSamples, source: str
    ) -> tuple[ReasoningFormat, Reason]:
        known = list(REASONING_FORMATS.values())
        if proven := proven_reasoning(samples.with_reasoning, known):
            return proven, Reason.ROUND_TRIP
        # Channels frame every answer, so a template that does not name their markers has none.
        likely = [one for one in known if not one.channels or _with_most_markers([one], source)]
        return self._by_markers(likely, source) or (THINK, Reason.DEFAULT)

    def _given_tools(self, prove: _Prove, source: str) -> tuple[ToolFormat, Reason] | None:
        if named := TOOL_PARSERS.get(self.tool_call_parser or ""):
            return prove(named) or (self._by_markers(named, source) or named)[0], Reason.FLAG
        if not ((declared := self.declared[0]) and self._suits_reasoning_flag(declared)):
            return None
        # Its regexes leave white space open. Where the chat template agrees, that settles it.
        spelled = prove([declared]) and prove([declared, *self._known_tools()])
        return spelled or declared, Reason.RESPONSE_TEMPLATE

    def _written_tools(
        self, prove: _Prove, samples: TemplateSamples, source: str
    ) -> tuple[ToolFormat | None, Reason]:
        if samples.with_calls:
            proven = prove(self._known_tools())
            return proven, Reason.ROUND_TRIP if proven else Reason.UNKNOWN_CALLS
        # A template that refuses even the question may need a variable that requests bring.
        if not (samples.lists_tools if samples.prompt else "tools" in source):
            return None, Reason.NO_TOOLS
        # It offers tools, but shows no call: it expects earlier ones in a message's text.
        announced = [one for one in self._known_tools() if one.start_token]
        return self._by_markers(announced, source) or (None, Reason.UNKNOWN_CALLS)

    def _known_tools(self) -> list[ToolFormat]:
        return list(filter(self._suits_reasoning_flag, TOOL_FORMATS.values()))

    def _suits_reasoning_flag(self, tool_format: ToolFormat) -> bool:
        """Calls that are sent in channels can be read only with those channels."""
        named = REASONING_PARSERS.get(self.reasoning_parser or "")
        return named is None or tool_format.reasoning in (None, named)

    def _by_markers(self, formats: Sequence[_Format], source: str) -> tuple[_Format, Reason] | None:
        for place, reason in (
            (source, Reason.TEMPLATE_MARKERS),
            (self.added_tokens, Reason.TOKENIZER_MARKERS),
        ):
            if found := _with_most_markers(formats, place):
                return found, reason
        return None


_NOT_DECLARED = (
    "{} hf: the model's tokenizer_config.json has no response_template that Outrider can read "
    "{} with; leave the flag out"
)


def _with_most_markers(formats: Iterable[_Format], place: Container[str]) -> _Format | None:
    """Of those that have all of their markers there."""
    best, most = None, 0
    for one in formats:
        markers = _written_markers(one)
        if len(markers) > most and all(marker in place for marker in markers):
            best, most = one, len(markers)
    return best


def _written_markers(one: ToolFormat | ReasoningFormat) -> tuple[str, ...]:
    """Without those of the heads that are only read."""
    return replace(one, other_heads=()).markers if isinstance(one, ToolFormat) else one.markers
