"""The ends of a chat's messages are found in its tokens, under a published template."""

import pytest

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.message_ends import find_message_ends
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.validation import validate
from outrider_router.shard_client.limits import Limits
from published_templates import source_of

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
LOOP = [
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Nothing."},
]


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink"])
def test_they_mark_the_system_prompt_and_what_the_next_question_strips(tmp_path, name):
    backend = tiny_tokenizers.with_markers()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["assistant"])
    tiny_tokenizers.save(backend, tmp_path, chat_template=source_of(name), eos_token="<|im_end|>")
    tokenizer = ModelTokenizer(tmp_path)
    messages = [{"role": "system", "content": "Be brief, and do not write <think>."}]
    for question in ("First?", "Second?"):
        messages += [{"role": "user", "content": question}, *LOOP * 9]
    chat = Chat(ChatTemplate(tokenizer, tmp_path, None), messages, TOOLS)
    request = chat.render(GenerateRequest([], pb.Sampling())).request
    limits = Limits(1, 9000, 9999, 512, 9999, vocab_size=1000)
    (prompt,) = validate(request, request.prompts, tokenizer, limits).prompts

    def text_before(end):
        return backend.decode(prompt.prompt_ids[:end], skip_special_tokens=False)

    ends, before_reasoning = prompt.message_ends
    assert text_before(ends[0]).endswith("do not write <think>.<|im_end|>")
    assert text_before(before_reasoning).endswith("Second?<|im_end|>")
    assert text_before(ends[-1]).count("</tool_response><|im_end|>") == 18


def test_a_prompt_of_nothing_but_ends_lists_few():
    ends = find_message_ends([1, 2] * 5000, [2, 1], None).ends
    assert (ends[0], ends[-1], len(ends)) == (1, 10_000, 16)
