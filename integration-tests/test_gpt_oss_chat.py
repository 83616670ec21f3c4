"""A Harmony chat with a tiny gpt-oss that has the published model's config and template."""

import json
from itertools import pairwise

import pytest
import torch

import tiny_tokenizers
from checkpoints import change_tensors, copy_with
from packers import quantize_stacks
from published_templates import source_of
from servers import launched

pytestmark = pytest.mark.slow

MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
ANSWER = ["<|channel|>", "final", "<|message|>", "Ahoy!", "<|return|>"]
CALL = ["<|channel|>", "commentary to=functions.sail", "<|message|>", '{"to": "N"}', "<|call|>"]
PARAMETERS = {"type": "object", "properties": {"to": {"type": "string"}}}
TOOL = {"name": "sail", "description": "Sails.", "parameters": PARAMETERS}


def model_that_writes(script, source, root):
    """Its layers add little to a token's embedding, which the head maps to the script's next."""
    tokenizer = tiny_tokenizers.byte_level()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens([piece for piece in ("assistant", *script) if piece not in MARKERS])
    ids = [tokenizer.token_to_id(piece) for piece in ("assistant", *script)]

    def write_script(tensors):
        embeddings = tensors["model.embed_tokens.weight"]
        for token, following in pairwise(ids):
            tensors["lm_head.weight"][following] = 8 * embeddings[token]
        embeddings *= 1000
        tensors |= {key: one.to(torch.bfloat16) for key, one in tensors.items()}

    # The published config has no dtype, and of the two EOS tokens only this one.
    eos = tokenizer.token_to_id("<|return|>")
    plain = copy_with(source, root / "plain", dtype=None, eos_token_id=eos)
    (plain / "generation_config.json").unlink()
    tiny_tokenizers.save(
        tokenizer, plain, eos_token="<|return|>", chat_template=source_of("gptoss")
    )
    quantize_stacks("mxfp4-openai", change_tensors(plain, write_script), root / "model", root / "_")
    return root / "model"


@pytest.mark.parametrize("script", [ANSWER, CALL], ids=["answer", "call"])
def test_a_turn_is_parsed_and_ends_at_its_eos_token(checkpoint, tmp_path, script):
    folder = model_that_writes(script, checkpoint("tiny-gpt-oss"), tmp_path)
    request = {"messages": [{"role": "user", "content": "North?"}], "temperature": 0}
    with launched(folder, "--max-batch-total-tokens", 2048) as client:
        info = client.get("/info").json()
        tools = [{"type": "function", "function": TOOL}]
        answer = client.ok("/v1/chat/completions", **request, tools=tools, max_tokens=20)
    assert (info["tier"], info["dtype"]) == ("native", "bfloat16")
    assert answer["usage"]["completion_tokens"] == len(script)
    (choice,) = answer["choices"]
    if script is ANSWER:
        assert (choice["message"]["content"], choice["finish_reason"]) == ("Ahoy!", "stop")
    else:
        (call,) = (call["function"] for call in choice["message"]["tool_calls"])
        assert (call["name"], json.loads(call["arguments"])) == ("sail", {"to": "N"})
        assert choice["finish_reason"] == "tool_calls"
