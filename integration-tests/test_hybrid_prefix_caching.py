"""Chats with a hybrid model under Qwen3.5's published template resume where they should."""

import pytest
from transformers import AutoTokenizer

import tiny_tokenizers
from chat_apis import APIS
from checkpoints import copy_with
from driving import Output
from matching import NEAR_TIE, Reference
from published_templates import source_of
from servers import launched

pytestmark = pytest.mark.slow

PAGE = 16
FUNCTIONS = [{"name": "look", "description": "Looks. " * 9, "parameters": {"type": "object"}}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid") / "model"
    copy_with(checkpoint("tiny-qwen3.5"), folder, max_position_embeddings=4096)
    tokenizer = tiny_tokenizers.byte_level()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    template = source_of("qwen3_5_think")
    tiny_tokenizers.save(tokenizer, folder, chat_template=template, eos_token="<|im_end|>")
    return folder


@pytest.fixture(scope="module")
def hybrid(folder):
    with launched(folder, "--dtype", "float32") as client:
        yield client


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("api", APIS)
def test_the_second_request_reuses_the_tools_and_the_system_prompt(hybrid, folder, api):
    def ask(question):
        body = APIS[api].body([user(question)], FUNCTIONS, 16, False) | {"cache_salt": api}
        return APIS[api].send(hybrid, body)

    first, second = ask("0123456789" * 30), ask("x")
    rest = "\n<|im_start|>user\nx<|im_end|>\n<|im_start|>assistant\n<think>\n"
    rest = AutoTokenizer.from_pretrained(folder).encode(rest, add_special_tokens=False)
    system_pages = (second.prompt_tokens - len(rest)) // PAGE
    assert (first.cached_tokens, second.cached_tokens) == (0, system_pages * PAGE)
    assert system_pages % 8, "any prompt has a checkpoint there"


def test_a_tool_loop_and_the_turn_after_it_match_transformers(hybrid, folder):
    tokenizer, outputs = AutoTokenizer.from_pretrained(folder), []

    def ask(messages):
        """Returns how many of the tokens that it has in common with the last were recomputed."""
        fields = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
        fields |= {"messages": messages, "tools": TOOLS, "logprobs": True}
        reply = hybrid.ok("/v1/chat/completions", **fields)
        (choice,) = reply["choices"]
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        prompt, earlier = reply["prompt_token_ids"], outputs[-1].prompt if outputs else []
        outputs.append(Output(prompt, choice["token_ids"], logprobs))
        common = next((i for i, token in enumerate(earlier) if prompt[i] != token), len(earlier))
        return common - reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    ask(messages := [user("Where is the boat? " * 5)])
    for turn in range(3):
        thought = {"reasoning_content": f"Look, for time {turn}. " * 3, "tool_calls": [CALL]}
        messages.append({"role": "assistant", "content": ""} | thought)
        messages.append({"role": "tool", "tool_call_id": "1", "content": "Not here. " * 9})
        assert ask(messages) < 2 * PAGE  # its generation prompt has 14 tokens
    messages += [{"role": "assistant", "content": "It sank."}, user("Why?")]
    assert ask(messages) < 2 * PAGE
    assert tokenizer.decode(outputs[-1].prompt).count("<think>") == 1
    reference = Reference(folder)
    for output in outputs:  # a chat's logprobs leave out markers, so they are matched by value
        expected = reference.logprobs(output)
        assert (reference.logits(output).log_softmax(-1).amax(-1) - expected).max() < NEAR_TIE
        assert max((expected - logprob).abs().min() for logprob in output.logprobs) < 1e-3
