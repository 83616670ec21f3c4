"""Adapts a chat's messages to the model's template. This package's other modules serve it."""

from collections.abc import Iterator
from itertools import accumulate, groupby

from outrider_router.errors import TemplateError
from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.chat.conversation import tool_results
from outrider_router.inputs.chat.conversation.message_form import parse_arguments
from outrider_router.inputs.chat.conversation.probe import MessageShape, Shape, TemplateProbe
from outrider_router.inputs.chat.conversation.reshaping import reshape, result_as_text
from outrider_router.outputs.formats.catalog import BARE_JSON
from outrider_router.outputs.formats.description import ToolFormat
from outrider_router.outputs.formats.writer import write_calls

_ROLES = ("system", "user", "assistant", "tool")
_ALIASES = (
    {role: role for role in _ROLES}
    | {"developer": "system", "human": "user"}
    | dict.fromkeys(("ai", "bot", "chatbot", "gpt", "model"), "assistant")
    | dict.fromkeys(("function", "ipython", "observation"), "tool")
)
# All that the cautious attempts ask of a template.
_SIMPLE_SHAPES = {"system user", "user assistant call result assistant user"}
_PLACEHOLDER = "\0"  # for the text that the model is about to write


def adapt_messages(
    messages: list[Message],
    probe: TemplateProbe,
    tool_format: ToolFormat | None,
    *,
    continues: bool = False,
    system_in_place: bool = False,
) -> list[Message]:
    """Copies, changed as little as needed for the template to write every text and call."""
    messages = tool_results.with_call_ids([_with_role(m, probe) for m in messages])
    if is_open := continues and not messages[-1]["content"]:
        messages[-1]["content"] = _PLACEHOLDER
    if any(message["role"] == "tool" for message in messages):
        if probe.matches_results_by_position:
            messages = tool_results.results_in_call_order(messages)
        if any(map(tool_results.has_images, messages)) and not probe.takes_images_in_results:
            messages = tool_results.images_after_results(messages)
    # A template that fails on one user message needs the request's variables, or is broken.
    if probe.takes("user"):
        shape = _shape(messages)
        if not probe.takes_shape(shape) or (system_in_place and probe.reorders(shape)):
            messages = _first_that_fits(messages, probe, tool_format)
    if is_open:
        messages[-1]["content"] = messages[-1]["content"].removesuffix(_PLACEHOLDER)
    form = probe.form
    if tool_format is not None:
        short_ids = form.short_ids or tool_format.nine_character_ids
        form = form._replace(short_ids=short_ids, id_pattern=tool_format.id_in_history)
    return form.apply(messages)


def _with_role(message: Message, probe: TemplateProbe) -> Message:
    role = message["role"]
    usual = _ALIASES.get(role.lower(), role)
    if role == usual:
        return message
    # OpenAI's own two are never shown to a model whose template merely writes any role.
    stays = role != "function" and (
        probe.knows_role(role) or (role != "developer" and probe.writes_role(role))
    )
    return message if stays else message | {"role": usual}


def _first_that_fits(
    messages: list[Message], probe: TemplateProbe, tool_format: ToolFormat | None
) -> list[Message]:
    for attempt in _attempts(messages, probe, tool_format):
        if probe.takes_shape(_shape(attempt)):
            return attempt
    cause = probe.refusal(_shape(attempt))
    for index, message in enumerate(messages):
        if (role := message["role"]).lower() not in _ALIASES:
            raise TemplateError(
                f"messages.{index}.role: this model's chat template has no place for the role "
                f"{role[:64]!r} here; use system, user, assistant or tool{cause and f' ({cause})'}"
            )
    roles = ", ".join(sorted({message["role"] for message in attempt}))
    raise TemplateError(
        cause or f"this model's chat template leaves out some of these messages (roles: {roles})"
    )


def _attempts(
    messages: list[Message], probe: TemplateProbe, tool_format: ToolFormat | None
) -> Iterator[list[Message]]:
    """The conversation, more and more changed."""

    def cautious(words: str) -> bool:
        return words in _SIMPLE_SHAPES and probe.takes(words)

    messages = [m | {"role": _ALIASES.get(m["role"].lower(), m["role"])} for m in messages]
    messages = tool_results.results_after_calls(tool_results.with_call_ids(messages))
    if probe.takes("user call result"):
        yield reshape(messages, probe.takes)
        yield reshape(messages, cautious)
    messages = [_calls_in_content(message, tool_format or BARE_JSON) for message in messages]
    if tool_format is None:
        messages = _results_as_text(messages)
    yield reshape(messages, probe.takes)
    yield reshape(messages, cautious)


def _shape(messages: list[Message]) -> Shape:
    """A step that an agent repeats is there at most twice in a row, so long chats share shapes."""
    answered = tool_results.answered_calls(messages)
    calls_before = [0, *accumulate(len(m.get("tool_calls", ())) for m in messages)]
    steps: list[list[MessageShape]] = [[]]
    for index, message in enumerate(messages):
        back = 0
        if place := answered.get(index):
            back = calls_before[index] - calls_before[place[0]] - place[1]
        if message["role"] == "assistant":
            steps.append([])
        has_text, has_reasoning = bool(message["content"]), bool(message.get("reasoning_content"))
        call_count = calls_before[index + 1] - calls_before[index]
        steps[-1].append(MessageShape(message["role"], has_text, has_reasoning, call_count, back))
    return tuple(one for _, run in groupby(steps) for step in list(run)[:2] for one in step)


def _calls_in_content(message: Message, tool_format: ToolFormat) -> Message:
    """For a template that does not write calls, as Granite 3's."""
    message = dict(message)
    calls = []
    for call in message.pop("tool_calls", ()):
        given = call["function"]["arguments"]
        parsed = parse_arguments(given)
        calls.append((call["function"]["name"], given if parsed is None else parsed))
    if calls:
        rendered = write_calls(tool_format, calls)
        message["content"] = f"{message['content']}\n{rendered}".lstrip("\n")
    return message


def _results_as_text(messages: list[Message]) -> list[Message]:
    """For a model that knows nothing of tools, even if its template writes any role."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            text = "\n".join(result_as_text(result)["content"] for result in run)
            plain.append({"role": "user", "content": text})
        else:
            plain += run
    return plain
