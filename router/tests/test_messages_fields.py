"""No field of the request types in Anthropic's SDK is accepted and ignored, unless listed here."""

import typing

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_count_tokens_params as beta_count_params
from anthropic.types.beta import message_create_params as beta_create_params
from pydantic import ValidationError
from typing_extensions import is_typeddict

from anthropic_messages import BASE
from outrider_router.api.anthropic.body import MessagesBody, PromptBody
from outrider_router.api.bodies import Body

NO_EFFECT = {
    # The SDK sends these as headers.
    *("betas", "user_profile_id", "workspace_id"),
    # Bookkeeping, billing and speed.
    *("metadata", "billing_policy", "diagnostics", "inference_geo", "service_tier", "speed"),
    *("fallbacks", "fallback_credit_token"),  # for refusals, which this server does not make
    "cache_control",  # every prompt is cached
    "output_config.task_budget",  # advice that only Claude was trained to read
    "thinking.block_binding",  # signatures are not checked
    "text.citations",  # notes on an earlier answer
    "tool_use.caller",
    "redacted_thinking.data",
    "source.media_type",  # of a text
}


def members(annotation, is_member):
    """The classes in it, through unions, lists and wrappers."""
    if is_member(annotation):
        return [annotation]
    return [one for part in typing.get_args(annotation) for one in members(part, is_member)]


def is_body(annotation):
    return isinstance(annotation, type) and issubclass(annotation, Body)


def tags(annotation):
    return set(members(annotation, lambda value: isinstance(value, str)))


def unread(theirs, ours, parent):
    """The fields of a TypedDict, at any depth, that our model neither reads nor refuses."""
    hints = typing.get_type_hints(theirs)
    fields = {field.alias or name: field for name, field in ours.model_fields.items()}
    owners = {parent, *tags(hints.get("type"))}
    for name in hints.keys() - ours.unsupported.keys():
        if name in fields:
            yield from unread_within(hints[name], fields[name].annotation, name)
        elif not NO_EFFECT & {name, *(f"{owner}.{name}" for owner in owners)}:
            yield f"{theirs.__name__}.{name}"


def unread_within(their_annotation, our_annotation, parent):
    """A `type` or a `role` that none of our models has is refused, with all its fields."""
    for theirs in members(their_annotation, is_typeddict):
        hints = typing.get_type_hints(theirs)
        for ours in members(our_annotation, is_body):
            key = next((key for key in ("role", "type") if key in ours.model_fields), None)
            if key is None or tags(hints.get(key)) & tags(ours.model_fields[key].annotation):
                yield from unread(theirs, ours, parent)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (message_create_params.MessageCreateParamsStreaming, MessagesBody),
        (beta_create_params.MessageCreateParamsStreaming, MessagesBody),
        (message_count_tokens_params.MessageCountTokensParams, PromptBody),
        (beta_count_params.MessageCountTokensParams, PromptBody),
    ],
)
def test_each_is_read_refused_or_harmless(theirs, ours):
    assert not set(unread(theirs, ours, ""))


def test_a_new_field_deep_in_a_request_is_found(monkeypatch):
    monkeypatch.setitem(globals(), "NO_EFFECT", NO_EFFECT - {"cache_control"})
    found = set(unread(beta_create_params.MessageCreateParamsStreaming, MessagesBody, ""))
    assert {"BetaToolParam.cache_control", "BetaToolReferenceBlockParam.cache_control"} <= found


@pytest.mark.parametrize("name", MessagesBody.unsupported)
def test_a_refused_field_is_named(name):
    with pytest.raises(ValidationError, match=f"{name}\n.*is not supported"):
        MessagesBody.model_validate(BASE | {name: "on"})
