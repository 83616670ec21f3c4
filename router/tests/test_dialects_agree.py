"""The three chat APIs give a template the same conversation, and none ignores another's field."""

import pytest
from pydantic import ValidationError

from anthropic_messages import BASE, HELLO, MESSAGES, assistant, text
from outrider_router.api.anthropic.body import MessagesBody
from outrider_router.api.anthropic.messages import for_template as from_anthropic
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.messages import for_template as from_openai
from outrider_router.api.openai_responses.chat_messages import to_messages
from outrider_router.api.openai_responses.request.body import ResponsesBody


def test_reasoning_is_under_the_one_key_that_is_fitted_to_the_template():
    """Under a second key it would stay beside text and a call, which gpt-oss's template refuses."""
    said = {"role": "assistant", "content": "Yes."}
    chat = ChatBody.model_validate({"messages": [said | {"reasoning": "Hm."}]})
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    body = MessagesBody.model_validate(BASE | {"messages": [said | {"content": blocks}]})
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
    items = ResponsesBody.model_validate({"input": [thought, said]}).input
    expected = [said | {"reasoning_content": "Hm."}]
    assert from_openai(chat.messages) == expected
    assert from_anthropic([], body.messages) == expected
    assert to_messages(None, [item.normalized() for item in items]) == expected


@pytest.mark.parametrize("body", [MessagesBody, ResponsesBody])
def test_a_chat_field_that_shapes_the_output_is_read_or_refused(body):
    no_effect = {"request_id", "session_id", "stream_options", "return_tokens_as_token_ids"}
    no_effect.add("truncation_side")  # without truncate_prompt_tokens
    known = body.model_fields.keys() | body.unsupported.keys() | no_effect
    assert sorted(ChatBody.model_fields.keys() - known) == []


@pytest.mark.parametrize(("body", "base"), [(MessagesBody, BASE), (ResponsesBody, {})])
def test_it_is_refused_by_name_unless_it_asks_for_nothing(body, base):
    body.model_validate(base | {"n": 1, "min_tokens": 0, "bad_words": [], "guided_json": None})
    with pytest.raises(ValidationError, match=r"guided_choice\n.*is not supported"):
        body.model_validate(base | {"guided_choice": ["a"]})


def test_a_prefill_is_refused_with_a_format_that_would_begin_again_after_it(tool_router):
    config = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    fields = {"messages": [HELLO, assistant(text('{"a":'))], "output_config": config}
    response = tool_router.post(MESSAGES, json=BASE | fields)
    assert response.status_code == 400
    assert "cannot be combined with a prefill" in response.text
