"""A chat, and how it renders to a `GenerateRequest` and the parser of its output."""

import json
from collections.abc import Mapping, Sequence, Set
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

from outrider_router.errors import InvalidRequestError, TemplateError
from outrider_router.inputs.chat.constraints import Constraints, OutputRules
from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.chat.conversation.adaptation import adapt_messages
from outrider_router.inputs.chat.conversation.tool_schemas import simplified
from outrider_router.inputs.chat.output_grammar import TurnFormat
from outrider_router.inputs.chat.reasoning_settings import KEEP_ALL_REASONING, wants_thinking
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.generate_request import GenerateRequest, TemplatedPrompt
from outrider_router.inputs.structured_output.grammar import Subgrammar
from outrider_router.outputs.chat_parser import ParserConfig
from outrider_router.outputs.formats.catalog import BARE_JSON

NO_TOOL = "no_tool"
_NO_TOOL = {
    "type": "function",
    "function": {"name": NO_TOOL, "description": "Answer in words; no function is needed."},
}
_TOOL_LISTING = "You may call these functions:"
_TOOL_PROMPT = (
    "Choose the one of these functions that best answers the request, and reply only with "
    'its call, as JSON: {"name": the function\'s name, "parameters": its arguments}.'
)


class RenderedChat(NamedTuple):
    """What `Chat.render` returns."""

    request: GenerateRequest
    prompt: TemplatedPrompt  # the request's
    fallback_grammar: str  # a looser one to use if the request's does not compile, or empty


@dataclass(frozen=True)
class Chat:
    """Messages and tools for a chat template, whichever dialect they came in."""

    template: ChatTemplate
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form
    required_tools: list[str] | None = None  # one of these must be called
    strict_tools: Set[str] = frozenset()  # their arguments must fit their schemas
    # Free-form tools. Each is in `tools` with one string argument, `input`, and may have a grammar.
    custom_tools: Mapping[str, Subgrammar | None] = field(default_factory=dict)
    parallel_calls: bool = True
    tool_prompt: str | None = None
    markdown_images: bool = True  # `![](URL)` in a user's text is an image, as in TGI
    system_in_place: bool = False  # even if the template would move late ones to the front
    output_format: Subgrammar | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None  # "none" turns thinking off, and any other turns it on
    enable_thinking: bool | None = None  # wins over the effort; a switch in `variables` over both
    thinking_budget: int | None = None  # the most tokens of reasoning
    keep_all_reasoning: bool = False  # earlier turns' too, if the template has a switch for that
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    required_variables: Sequence[str] = ()  # it is refused if the template ignores one of these

    @property
    def must_choose_tool(self) -> bool:
        """A model with no tool format cannot call freely, so it is first asked for a name alone."""
        return bool(self.tools) and not (self.template.formats.tools or self.required_tools)

    @property
    def template_variables(self) -> dict[str, Any]:
        """`variables`, and the request's reasoning settings under the names the template reads."""
        given = KEEP_ALL_REASONING | self.variables if self.keep_all_reasoning else self.variables
        return self.template.probes.reasoning.variables(
            given, self.reasoning_effort, self.enable_thinking, self.thinking_budget
        )

    def with_chosen_tool(self, output: str) -> Self:
        """The chat to render next, given the output of one that `must_choose_tool`."""
        name = output.removesuffix('"').rpartition('"')[2]
        if name in self._functions():
            return replace(self, required_tools=[name], required_variables=())
        return replace(self, tools=[], required_variables=())

    def render(self, base: GenerateRequest, *, grammars_enabled: bool = True) -> RenderedChat:
        """`base` has the sampling parameters and the limits, and is not changed. May take long."""
        text = self._apply_template()
        prompt, turn = TemplatedPrompt(text), self._turn_format(text)
        constraints = self._output_rules(turn).constraints(grammars_enabled=grammars_enabled)
        self._check_variables_are_read(text)
        parsing = self._parser_config(turn, constraints)
        end_of_turn_ids = () if base.ignore_eos else self.template.formats.end_of_turn_ids
        request = replace(
            base,
            prompts=[prompt],
            sampling=deepcopy(base.sampling),
            stop_token_ids=[*base.stop_token_ids, *end_of_turn_ids],
            thinking_budget=constraints.thinking_budget,
            reasoning_start=turn.reasoning.start.strip(),
            new_parser=parsing.parser_factory(),
            visible_ids={*base.visible_ids, *parsing.marker_ids.values()},
        )
        request.sampling.grammar = constraints.grammar
        request = _for_a_tool_name(request) if self.must_choose_tool else request
        return RenderedChat(request, prompt, constraints.fallback_grammar)

    def _turn_format(self, prompt: str) -> TurnFormat:
        formats, variables = self.template.formats, self.template_variables
        continued = self.messages[-1]["content"] if self.continue_final_message else ""
        is_wanted = wants_thinking(variables, self.reasoning_effort, self.enable_thinking)
        # A model with channels has no switch, and reasons whatever the request says.
        is_on = is_wanted is not False or formats.reasoning.channels is not None
        return TurnFormat(
            formats.tools or BARE_JSON,
            formats.reasoning,
            self.template.added_tokens,
            formats.reasoning.section_after(prompt, continued),
            thinks=is_on and (formats.is_reasoning_model or bool(variables.get("enable_thinking"))),
            parallel_calls=self.parallel_calls,
            end_of_turn_ids=formats.end_of_turn_ids,
        )

    def _parser_config(self, turn: TurnFormat, constraints: Constraints) -> ParserConfig:
        functions = self._functions()
        return ParserConfig(
            turn.reasoning,
            turn.tools if functions else None,
            {name: function.get("parameters") for name, function in functions.items()},
            turn.added_tokens,
            turn.section,
            self.parallel_calls,
            strict=constraints.strict,
            strict_is_enforced=constraints.strict_is_enforced,
            continues_message=self.continue_final_message,
        )

    def _functions(self) -> dict[str, dict[str, Any]]:
        return {tool["function"]["name"]: tool["function"] for tool in self.tools}

    def _apply_template(self) -> str:
        messages, tools = self._messages_and_tools()
        render = partial(
            self.template.render,
            messages,
            variables=self.template_variables,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        try:
            text = render(tools)
        except TemplateError:
            takes = self.template.probes.with_tools.takes_tool
            simpler = [tool if takes(tool) else simplified(tool) for tool in tools]
            if simpler == tools:
                raise
            text = render(simpler)
        reasoning = self.template.formats.reasoning
        if self._skips_reasoning and text.rstrip().endswith(reasoning.start.strip()):
            return f"{text}\n{reasoning.end}\n\n"  # this template always opens it
        return text

    @property
    def _skips_reasoning(self) -> bool:
        if self.must_choose_tool:
            return True  # it reasons once, after the choice
        effort = self.reasoning_effort or self.variables.get("reasoning_effort")
        is_asked = effort == "none" or self.enable_thinking is False
        return is_asked and not wants_thinking(self.variables, effort, self.enable_thinking)

    def _messages_and_tools(self) -> tuple[list[Message], list[dict[str, Any]]]:
        """For the template. Tools that it would not write are listed in a message."""
        template, tools, note = self.template, self.tools, self.tool_prompt
        messages = list(self.messages)
        if self.markdown_images:
            messages = template.content.with_markdown_images(messages)
        if tools and template.formats.tools is None:
            listing = json.dumps([*tools, *[_NO_TOOL] * self.must_choose_tool], ensure_ascii=False)
            tools, note = [], f"{listing}\n{note or _TOOL_PROMPT}"
        elif tools and not template.probes.with_tools.lists_tools:
            listing = f"{_TOOL_LISTING}\n{json.dumps(tools, ensure_ascii=False)}"
            messages = [{"role": "system", "content": listing}, *messages]
        if self.tools and note:
            others = (i for i, message in enumerate(messages) if message["role"] != "assistant")
            last = max(others, default=-1)
            messages[last] = messages[last] | {
                "content": f"{messages[last]['content']}\n---\n{note}"
            }
        probe = template.probes.with_tools if tools else template.probes.without_tools
        messages = adapt_messages(
            messages,
            probe,
            template.formats.tools,
            continues=self.continue_final_message,
            system_in_place=self.system_in_place,
        )
        return messages, tools

    def _check_variables_are_read(self, text: str) -> None:
        for name in self.required_variables:
            others = {key: value for key, value in self.variables.items() if key != name}
            if replace(self, variables=others)._apply_template() == text:
                raise InvalidRequestError(
                    f"{name}: this model's chat template does not read it; put it in a message"
                )

    def _output_rules(self, turn: TurnFormat) -> OutputRules:
        return OutputRules(
            turn,
            self._functions(),
            self.required_tools,
            self.strict_tools,
            self.custom_tools,
            self.output_format,
            self.thinking_budget,
            name_choices=[*self._functions(), NO_TOOL] if self.must_choose_tool else (),
        )


def _for_a_tool_name(request: GenerateRequest) -> GenerateRequest:
    """The grammar ends this after one name. What limits or reports the output is left out."""
    for name in ("min_tokens", "allowed_token_ids", "top_logprobs", "logprob_token_ids"):
        request.sampling.ClearField(name)
    return GenerateRequest(
        request.prompts,
        request.sampling,
        seed=request.seed,
        add_special_tokens=request.add_special_tokens,
        truncate=request.truncate,
        truncation_side=request.truncation_side,
        cache_salt=request.cache_salt,
        priority=request.priority,
        adapter_id=request.adapter_id,
        model=request.model,
    )
