"""Slow work on one request leaves the event loop free, and has a limit."""

import asyncio
import threading

import pytest

import tiny_tokenizers
from fake_shard import ScriptedShard
from outrider_proto import generate_pb2 as pb
from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.client import ModelLocation
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.structured_output import checker
from outrider_router.inputs.structured_output.grammar import from_regex, serialize_grammar
from outrider_router.shard_client.discovery import find_shards
from outrider_runtime.config import OutriderConfig


def test_the_loop_turns_while_a_prompt_is_tokenized(tmp_path):
    entered, loop_turned = threading.Event(), threading.Event()

    def encode(text, limit):
        entered.set()
        assert loop_turned.wait(30)
        return [1] * 100

    async def main():
        config, model = OutriderConfig.of(max_input_tokens=50), ModelLocation(tmp_path, "fake")
        engine = await AsyncEngine.from_config(
            config, model, find_shards(config, [f"{tmp_path}/socket"])
        )
        engine.tokenizer.ids_within = encode
        request = GenerateRequest(["pebble"], pb.Sampling(), add_special_tokens=False)
        task = asyncio.create_task(engine.complete(request))
        await asyncio.to_thread(entered.wait)
        loop_turned.set()
        with pytest.raises(InvalidRequestError, match="100 tokens, and the limit is 50"):
            await task
        await engine.shutdown()

    tiny_tokenizers.save(tiny_tokenizers.byte_level(), tmp_path)
    shard = ScriptedShard(tmp_path / "socket")
    try:
        asyncio.run(main())
    finally:
        shard.stop()


def test_a_grammar_past_the_time_limit_is_refused_and_the_next_is_served(monkeypatch):
    tokenizer = tiny_tokenizers.byte_level()
    vocabulary = pb.GrammarVocabulary(
        tokenizer_json=tokenizer.to_str(), eos_token_ids=[tiny_tokenizers.EOS], vocab_size=509
    )
    prepared = []

    async def prepare(grammar):
        prepared.append(grammar)

    async def main():
        grammars = checker.GrammarChecker(vocabulary, prepare)
        with monkeypatch.context() as patch:
            patch.setattr(checker, "MAX_COMPILE_SECONDS", 0)
            with pytest.raises(InvalidRequestError, match="over 0 s to compile"):
                await grammars.check(serialize_grammar(from_regex("(a{1000}{1000}){1000}")))
        for _ in range(2):
            await grammars.check(serialize_grammar(from_regex("b")))
        await grammars.close()

    asyncio.run(main())
    assert prepared == [serialize_grammar(from_regex("b"))]
