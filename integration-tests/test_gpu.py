"""The whole server on a GPU, as a user starts it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from checkpoints import rounded_copy
from driving import Output, random_prompts
from lora import KINDS, save_adapter
from matching import assert_half_precision_match
from outrider_router.inputs.tokenizer import ModelTokenizer
from packers import PACKERS, gptq_by_hand, quantize, quantize_stacks
from pictures import markdown, picture
from seeing import Processor
from servers import launched
from tiny_configs import REAL_HEADS

pytestmark = pytest.mark.gpu

IS_FAST = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
NARROW = f"{23 if IS_FAST else 12} for prompts"  # the graphs of a narrow, native model


@pytest.mark.parametrize(
    ("flags", "logged"),
    [
        ((), "graphs: 35 to decode, 12 for prompts"),
        (("--attention", "flashdecoding"), "attention: flashdecoding"),
        (("--disable-fast-paths", "all"), "graphs: 35 to decode, 0 for prompts"),
        (("--cuda-graphs", 0), "graphs: 0 to decode"),
        (("--max-batch-size", 1, "--cuda-graphs", 0), "off: prompt-graphs"),
        (("--dtype", "float16"), "in torch.float16"),
        (("--num-shard", 2, "--collectives", "gloo"), "shard 1: loading llama on cuda"),
        (
            ("--pipeline-parallel-size", 2, "--collectives", "gloo"),
            "shard 1: loading llama on cuda",
        ),
        (
            ("--num-replicas", 2, "--collectives", "gloo"),
            "replica 1: shard 0: loading llama on cuda",
        ),
        (("--speculate", 4), "speculation: up to 4"),
        (("--deterministic", "--speculate", 3), "deterministic: no result depends"),
        (("--model-tier", "transformers-paged"), "graphs: 35 to decode, 12 for prompts"),
    ],
    ids=lambda value: " ".join(map(str, value)) if isinstance(value, tuple) else "",
)
def test_it_matches_with_cache_hits_and_no_request_waits_for_a_compile(checkpoint, flags, logged):
    check(checkpoint("gpu-llama"), flags, logged)


@pytest.mark.parametrize("name", ["tiny-gemma2", "tiny-qwen3-moe", "tiny-qwen3.5"])
def test_so_do_windows_experts_and_states(checkpoint, name):
    check(checkpoint(name), ("--cuda-graphs", "1,8,32"), "graphs: 3 to decode, 12 for prompts")


@pytest.mark.parametrize(
    "flags",
    [
        ("fp8",),
        ("fp8", "--deterministic"),
        ("eetq",),
        ("bitsandbytes-nf4", "--speculate", 3),
        ("nvfp4",),
        ("mxfp4", "--deterministic"),
    ],
    ids=str,
)
def test_so_do_quantized_weights(checkpoint, tmp_path, flags):
    folder, rounds = checkpoint("gpu-llama"), torch.float8_e4m3fn if "fp8" in flags else None
    plain = rounded_copy(folder, tmp_path / "plain", flags[0])
    check(folder, ("--quantize", *flags), "quantization: ", plain, rounds)


def test_so_does_a_gptq_checkpoint(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(PACKERS, "gptq", gptq_by_hand)
    packed, plain = tmp_path / "packed", tmp_path / "plain"
    quantize("gptq", checkpoint("gpu-llama"), packed, plain, skipped="lm_head")
    check(packed, ("--cuda-graphs", "1,8,32"), "quantization: ", plain)


def test_so_does_an_adapter(checkpoint, tmp_path):
    folder, merged = checkpoint("gpu-llama"), tmp_path / "merged"
    flags = (
        "--lora-adapters",
        f"a={save_adapter(folder, tmp_path / 'a', 0, merged, **KINDS['all'])}",
    )
    check(folder, flags, "adapters: 1", merged, adapter_id="a")


@pytest.mark.parametrize("name", ["gpu-qwen2.5-vl", "gemma3"])
def test_so_do_images(checkpoint, name):
    folder, outputs = checkpoint(name), []
    wide, tall = picture(90, 57), picture(41, 100, 1)
    with launched(folder, "--max-batch-total-tokens", 8192, "--cuda-graphs", "1,8") as client:
        assert f"graphs: 2 to decode, {NARROW}" in client.process.log
        for parts in ([wide, "North?"], [wide, "South?"], ["A", tall, wide, "?"], ["A boat"]):
            parameters = {"max_new_tokens": 20, "details": True}
            found = client.ok("/generate", inputs=markdown(*parts), parameters=parameters)
            ids, logprobs = (
                [t[key] for t in found["details"]["tokens"]] for key in ("id", "logprob")
            )
            prompt, inputs = Processor(folder).of_parts(parts)
            outputs.append(Output(prompt, ids, logprobs, inputs=inputs))
        assert "WARNING" not in client.process.log
    assert_half_precision_match(folder, outputs, torch.bfloat16, "cuda")


@pytest.mark.parametrize("flags", [(), ("--deterministic",)], ids=["default", "deterministic"])
@pytest.mark.parametrize("name", REAL_HEADS)
def test_real_head_sizes_match_over_a_long_prompt(checkpoint, name, flags):
    check_long_prompt(checkpoint(name), checkpoint(name), flags)


@pytest.mark.parametrize("flags", [(), ("--deterministic",)], ids=["default", "deterministic"])
def test_real_head_sizes_match_with_gpt_oss_in_mxfp4(checkpoint, tmp_path, flags):
    folders = tmp_path / "packed", tmp_path / "plain"
    quantize_stacks("mxfp4-openai", checkpoint("gpu-gpt-oss"), *folders)
    check_long_prompt(*folders, flags)


def test_real_head_sizes_match_with_transformers_moe_on_our_layers(checkpoint):
    check_long_prompt(checkpoint("gpu-olmoe"), checkpoint("gpu-olmoe"), ())


def test_real_head_sizes_match_with_transformers_model_quantized(checkpoint, tmp_path):
    plain = rounded_copy(checkpoint("gpu-olmo3"), tmp_path / "plain", "eetq")
    flags = ("--quantize", "eetq", "--dtype", "bfloat16", "--cuda-graphs", "1,4")
    check(checkpoint("gpu-olmo3"), flags, "graphs: 2 to decode", plain)


def check_long_prompt(folder, plain, flags):
    """Alone, then from the cache, and then computed anew in other chunks beside other prompts."""
    long, *others = random_prompts([8000, 5, 333, 1100])

    def complete(prompt, **options):
        options |= {"max_tokens": 100, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        answer = client.ok("/v1/completions", prompt=prompt, return_token_ids=True, **options)
        (choice,), details = answer["choices"], answer["usage"]["prompt_tokens_details"]
        logprobs, cached = choice["logprobs"]["token_logprobs"], details["cached_tokens"]
        return Output(prompt, choice["token_ids"], logprobs, cached_tokens=cached)

    limits = ("--max-batch-prefill-tokens", 1024, "--max-batch-total-tokens", 32768)
    settings = ("--dtype", "bfloat16", "--cuda-graphs", "1,4")
    with launched(folder, *limits, *settings, *flags) as client:
        assert "graphs: 2 to decode" in client.process.log
        alone, cached = complete(long), complete(long)
        with ThreadPoolExecutor() as pool:
            neighbours = pool.map(complete, others)
            crowded = complete(long, cache_salt="anew")
        warnings = [line for line in client.process.log.splitlines() if "WARNING" in line]
        assert [line for line in warnings if "served without images" not in line] == []
    assert cached.cached_tokens > 7800 and crowded.cached_tokens == 0
    if flags:
        assert alone.token_ids == cached.token_ids == crowded.token_ids
        assert alone.logprobs == cached.logprobs == crowded.logprobs
    outputs = [alone, cached, crowded, *neighbours]
    assert_half_precision_match(plain, outputs, torch.bfloat16, "cuda")


def check(folder, flags, logged, plain=None, rounds_inputs_to=None, adapter_id=None):
    tokenizer = ModelTokenizer(folder)
    texts = ["Salt and black pepper, then north! " * 30 + "boat? " * i for i in range(20)]

    def generate(text):
        parameters = {"max_new_tokens": 80, "details": True, "adapter_id": adapter_id}
        tokens = client.ok("/generate", inputs=text, parameters=parameters)["details"]["tokens"]
        prompt = tokenizer.encode(text, add_special_tokens=True)
        return Output(prompt, [t["id"] for t in tokens], [t["logprob"] for t in tokens])

    limits = ("--max-batch-prefill-tokens", 512, "--max-batch-total-tokens", 8192)
    with launched(folder, *limits, *flags) as client:
        assert logged in client.process.log
        dtype = getattr(torch, client.get("/info").json()["dtype"])
        assert dtype == (torch.float16 if "float16" in flags else torch.bfloat16)
        outputs = [generate(texts[0])]
        usage = client.ok("/v1/completions", prompt=texts[1], max_tokens=1, adapter_id=adapter_id)[
            "usage"
        ]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 128
        outputs += ThreadPoolExecutor(len(texts)).map(generate, texts)
        sampled = {"n": 70, "top_p": 0.9, "logprobs": 2, "echo": True, "max_tokens": 5}
        client.ok("/v1/completions", prompt=texts[2], **sampled)
        for words in (2, 4, 9, 40):
            client.ok("/v1/completions", prompt="a" * words * 2, **sampled | {"n": 1})
        assert "WARNING" not in client.process.log
    assert_half_precision_match(plain or folder, outputs, dtype, "cuda", rounds_inputs_to)
