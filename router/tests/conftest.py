"""A real router process, in front of a shard whose output the test chooses."""

import json
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

import tiny_tokenizers
from fake_shard import ScriptedShard
from servers import Client, Process
from vision_models import QWEN_INFO, save_processor


class Router(Client):
    def __init__(self, process, shards, tokenizer, folder):
        super().__init__(process)
        self.shard, self.shards = shards[0], shards
        self.tokenizer = tokenizer
        self.folder = folder

    def force(self, text):
        """Make every output the tokens that follow a word with `text`, and return them."""
        lead = self.tokenizer.encode("boat").ids
        for shard in self.shards:
            shard.script = self.tokenizer.encode(f"boat{text}").ids[len(lead) :]
        return self.shard.script

    def four_ways(self, prompt="Salt and", **fields):
        """Each dialect's text and finish reason, having checked its stream against them."""
        count = fields.pop("max_tokens", len(self.shard.script))
        native = {
            "inputs": prompt,
            "parameters": {"max_new_tokens": count, "details": True} | fields,
        }
        whole = self.ok("/generate", **native)
        events = list(self.events("/generate_stream", **native))
        native_result = whole["generated_text"], whole["details"]["finish_reason"]
        tokens = [event["token"] for event in events]
        assert tokens == whole["details"]["tokens"]
        assert (
            events[-1]["generated_text"],
            events[-1]["details"]["finish_reason"],
        ) == native_result
        assert "".join(t["text"] for t in tokens if not t["special"]) == whole["generated_text"]

        openai = {"prompt": prompt, "max_tokens": count} | fields
        (choice,) = self.ok("/v1/completions", **openai)["choices"]
        *chunks, done = self.events("/v1/completions", stream=True, **openai)
        assert done == "[DONE]"
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
        assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
        return native_result, (choice["text"], choice["finish_reason"])


@contextmanager
def running_router(
    kind,
    *flags,
    template=tiny_tokenizers.TEMPLATE,
    env=None,
    replicas=1,
    generation_config=(),
    **shard_options,
):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tokenizer = getattr(tiny_tokenizers, kind)()
        tiny_tokenizers.save(tokenizer, folder, chat_template=template)
        if "vision" in shard_options:
            save_processor("qwen2-vl", folder)
        eos_ids = [tiny_tokenizers.END, tokenizer.token_to_id("Z")]  # not the tokenizer's own
        generation_config = dict(generation_config, eos_token_id=eos_ids)
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
        sockets = [folder / f"socket{number or ''}" for number in range(replicas)]
        shards = [ScriptedShard(socket, **shard_options) for socket in sockets]
        for shard in shards:
            stack.callback(shard.stop)
        arguments = (folder, "--port", 0, "--model-name", "fake", "--num-replicas", replicas)
        arguments += tuple(f"--socket={socket}" for socket in sockets)
        env = {"HTTP_WORKERS": "0"} | (env or {})  # on a host of any size
        process = stack.enter_context(Process("outrider_router", *arguments, *flags, env=env))
        yield stack.enter_context(Router(process, shards, tokenizer, folder))


@pytest.fixture(scope="session")
def router():
    with running_router("byte_level", "--max-concurrent-requests", 2) as router:
        yield router


@pytest.fixture(scope="session")
def sentencepiece_router():
    with running_router("sentencepiece") as router:
        yield router


@pytest.fixture(params=["router", "sentencepiece_router"])
def either_router(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def own_router():
    """For a test that ends it."""
    flags = ("--graceful-termination-timeout", 1, "--recovery-timeout", 1)
    with running_router("byte_level", *flags) as router:
        yield router


@pytest.fixture(scope="session")
def tool_router():
    with running_router(
        "with_markers", template=tiny_tokenizers.TOOL_TEMPLATES["hermes"]
    ) as router:
        yield router


@pytest.fixture(scope="session")
def start_vision_router():
    return partial(running_router, "with_image_tokens", vision=QWEN_INFO)


@pytest.fixture(scope="session")
def start_router():
    return running_router
