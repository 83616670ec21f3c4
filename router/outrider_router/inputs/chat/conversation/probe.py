"""Learns what a chat template takes, by rendering made-up conversations with it."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from itertools import dropwhile
from typing import Any, NamedTuple

from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.chat.conversation.message_form import MessageForm
from outrider_router.inputs.chat.reasoning_settings import ReasoningControls
from outrider_router.inputs.media import markers

Render = Callable[..., str]  # as `ChatTemplate.render`


class MessageShape(NamedTuple):
    """What a message consists of, without its text."""

    role: str
    has_text: bool = True
    has_reasoning: bool = False
    call_count: int = 0
    answers: int = 0  # for a tool result, how many calls back its own is; 0 if it has none


Shape = tuple[MessageShape, ...]  # of a conversation

# The words that `TemplateProbe.takes` knows. Any other is a role, for a message with text.
_NAMED_SHAPES = {
    "call": MessageShape("assistant", False, call_count=1),
    "two_calls": MessageShape("assistant", False, call_count=2),
    "text+call": MessageShape("assistant", call_count=1),
    "reasoning+call": MessageShape("assistant", False, True, 1),
    "reasoning+text+call": MessageShape("assistant", True, True, 1),
    "reasoning+text": MessageShape("assistant", True, True),
    "result": MessageShape("tool", answers=1),
    "earlier_result": MessageShape("tool", answers=2),
    "empty_result": MessageShape("tool", False, answers=1),
    "empty_system": MessageShape("system", False),
    "empty_user": MessageShape("user", False),
    "empty_assistant": MessageShape("assistant", False),
}
_SYSTEM_ROLES = ("system", "developer")
_MARK = re.compile(r"probe\d+x")
_REASONING, _ROLE, _DESCRIPTION = "probe reasoning", "proberole", "probe description"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}}
_FUNCTION = {"name": "probe_function", "description": _DESCRIPTION, "parameters": _PARAMETERS}
_MAX_CACHED_SIZE = 1024  # of a shape, in characters of its roles


class TemplateProbe:
    """Tells what one chat template accepts. Its answers are cached, and it is thread-safe."""

    def __init__(self, render: Render, *, with_tools: bool) -> None:
        self._render = render
        self._tools = [{"type": "function", "function": _FUNCTION}] if with_tools else []
        self._cached_takes = lru_cache(1024)(self._takes)
        self.knows_role = lru_cache(64)(self._knows_role)

    def takes(self, words: str) -> bool:
        """As `takes_shape`, for a shape such as "user call result system", and in that order."""
        shape = _shape(words)
        return self.takes_shape(shape) and not self.reorders(shape)

    def reorders(self, shape: Shape) -> bool:
        """Whether the template would move one of its system messages to the front."""
        rest = dropwhile(lambda one: one.role in _SYSTEM_ROLES, shape)
        return any(one.role in _SYSTEM_ROLES for one in rest) and self._hoists_system

    @cached_property
    def _hoists_system(self) -> bool:
        text = self._output(_made_up(_shape("user system")), self.form)
        return -1 < text.find("probe1x") < text.find("probe0x")

    def takes_shape(self, shape: Shape) -> bool:
        """Whether the template writes every text and call of such a conversation."""
        is_small = sum(len(one.role) for one in shape) <= _MAX_CACHED_SIZE
        return self._cached_takes(shape) if is_small else self._takes(shape)

    def refusal(self, shape: Shape) -> str:
        """The template's own words, if it raises on such a conversation."""
        try:
            self._render(self.form.apply(_made_up(shape)), self._tools, {})
        except InvalidRequestError as error:
            return str(error)
        return ""

    def prompt(self, **variables: Any) -> str:
        """For one user message. Empty if the template raises."""
        return self._output(_made_up(_shape("user")), MessageForm(), variables)

    @cached_property
    def lists_tools(self) -> bool:
        return bool(self._tools) and _DESCRIPTION in self.prompt()

    def takes_tool(self, tool: dict[str, Any]) -> bool:
        """Whether the template can write this schema."""
        try:
            self._render(_made_up(_shape("user")), [tool], {})
        except InvalidRequestError:
            return False
        return True

    @cached_property
    def form(self) -> MessageForm:
        """How the template wants calls, results and reasoning."""
        form, exchange = self._call_form(), _made_up(_shape("user call result"))
        expected = self._output(exchange, form)
        if self._output(exchange, unnamed := form._replace(named_results=False)) == expected:
            form = unnamed
        call, result = exchange[1]["tool_calls"][0], exchange[2]
        call["id"] = result["tool_call_id"] = "call_with_a_long_id"
        form = form._replace(short_ids=bool(expected) and not self._output(exchange, form))
        call["function"]["arguments"] = '{"key": "probe01x'
        if self._writes_all(exchange, raw := form._replace(raw_arguments=True)):
            form = raw
        return self._with_reasoning_form(form)

    @cached_property
    def matches_results_by_position(self) -> bool:
        """Nothing in the prompt tells which call a result answers."""
        orders = ("user two_calls earlier_result result", "user two_calls result earlier_result")
        first, second = (self._output(_made_up(_shape(one)), self.form) for one in orders)
        return first == second

    @cached_property
    def takes_images_in_results(self) -> bool:
        messages = _made_up(_shape("user call result"))
        messages[-1]["content"] += markers.mark_url("probe")
        return self._writes_all(messages, self.form)

    def writes_role(self, role: str) -> bool:
        return self.takes(f"user assistant {role}") and self._writes_any_role

    @cached_property
    def _writes_any_role(self) -> bool:
        return _ROLE in self._output(_made_up(_shape(f"user assistant {_ROLE}")), self.form).lower()

    def _knows_role(self, role: str) -> bool:
        """Whether the template takes it, and not just as it takes any word."""
        for words in ("{} user", "user assistant {}"):
            own, other = (_made_up(_shape(words.format(name))) for name in (role, _ROLE))
            as_any = self._output(other, self.form).lower().replace(_ROLE, role.lower())
            if self._writes_all(own, self.form) and self._output(own, self.form).lower() != as_any:
                return True
        return False

    def _call_form(self) -> MessageForm:
        exchange = _made_up(_shape("user call result"))
        for text_arguments in (False, True):
            form = MessageForm(text_arguments, named_results=True)
            prints_a_dict = "{'key'" in self._output(exchange, form)
            if self._writes_all(exchange, form) and not prints_a_dict:
                return form
        return MessageForm()

    def _with_reasoning_form(self, form: MessageForm) -> MessageForm:
        def outputs(form: MessageForm, *conversations: str) -> Iterable[str]:
            return (self._output(_made_up(_shape(words)), form) for words in conversations)

        current = ("user reasoning+call result", "user reasoning+text")
        for one in (form, form._replace(reasoning="part")):
            texts = outputs(one, *current)
            if any(_REASONING in text and not re.search("[\"']thinking", text) for text in texts):
                return one
        # One that cuts the tags out of earlier turns, or opens one itself, knows them.
        inline = form._replace(reasoning="tags")
        earlier = _made_up(_shape("user assistant user"))
        earlier[1]["content"] = f"<think>{_REASONING}</think>{earlier[1]['content']}"
        cuts = self._writes_all(earlier, form) and _REASONING not in self._output(earlier, form)
        if cuts or self.prompt().rstrip().endswith("<think>"):
            beside_calls, beside_text = (
                _REASONING in text and text.count("</think>") == 1
                for text in outputs(inline, *current)
            )
            if beside_text:
                return inline
            if beside_calls:
                return form._replace(reasoning="tags_beside_calls")
        return form

    def _takes(self, shape: Shape) -> bool:
        return self._writes_all(_made_up(shape), self.form)

    def _writes_all(self, messages: list[Message], form: MessageForm) -> bool:
        text = self._output(messages, form)
        if self.lists_tools and _DESCRIPTION not in text:  # some write them only before a user
            return False
        return bool(text) and {*_MARK.findall(str(messages))} <= {*_MARK.findall(text)}

    def _output(
        self, messages: list[Message], form: MessageForm, variables: dict[str, Any] | None = None
    ) -> str:
        opens = messages[-1]["role"] != "assistant"
        try:
            return self._render(
                form.apply(messages), self._tools, variables or {}, add_generation_prompt=opens
            )
        except InvalidRequestError:
            return ""


class Probes:
    """A template's probes. It may treat requests with tools and those without differently."""

    def __init__(self, render: Render) -> None:
        self.with_tools = TemplateProbe(render, with_tools=True)
        self.without_tools = TemplateProbe(render, with_tools=False)
        self.reasoning = ReasoningControls(self.without_tools.prompt)


def _shape(words: str) -> Shape:
    return tuple(_NAMED_SHAPES.get(word) or MessageShape(word) for word in words.split())


def _made_up(shape: Shape) -> list[Message]:
    """Each text, and each call's argument, is a mark of its own."""
    messages: list[Message] = []
    call_count = 0
    for index, one in enumerate(shape):
        message: Message = {"role": one.role, "content": f"probe{index}x" * one.has_text}
        if one.has_reasoning:
            message["reasoning_content"] = _REASONING
        for _ in range(one.call_count):
            call_count += 1
            arguments = json.dumps({"key": f"probe0{call_count}x"})
            function = {"name": f"function{call_count}", "arguments": arguments}
            call = {"id": f"c{call_count:08}", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if one.role == "tool":
            number = call_count + 1 - one.answers if one.answers else 0
            message["tool_call_id"] = f"c{number:08}"
        messages.append(message)
    return messages
