"""With `deterministic`, a request has the same bits however it is run."""

import pytest
import torch

from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from instruction_sets import require
from matching import assert_half_precision_match
from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError

(PROMPT,) = random_prompts([333])
SAMPLINGS = [
    pb.Sampling(),
    pb.Sampling(temperature=0.9, seed=1),
    pb.Sampling(temperature=1.2, top_p=0.9, typical_p=0.95, presence_penalty=0.3, top_logprobs=3),
]


@pytest.fixture(autouse=True)
def kernels(device, three_threads):
    if device.type == "cpu":
        require(FastPath.AVX2)


def outcomes(serve, folder, **settings):
    """For each way to run the requests, all that they are told."""
    others = random_prompts(range(5, 200, 17), seed=1)

    def run(driver, neighbours=(), **options):
        for prompt in neighbours:
            driver.add(prompt, len(prompt) % 40 + 3, SAMPLINGS[len(prompt) % 3])
        outputs = [driver.add(PROMPT, 40, sampling, **options).sink for sampling in SAMPLINGS]
        driver.finish_all()
        tops = [top for output in outputs for extras in output.extras for top in extras.top][:40]
        return [(output.token_ids, output.logprobs) for output in outputs], tops

    def start(**options):
        return serve(folder, **{"dtype": "bfloat16", "page_count": 256} | settings | options)

    whole, tight = start(max_prefill_tokens=2048), start(page_count=27, max_prefill_tokens=31)
    found = {
        "alone": run(whole),
        "cached": run(whole),
        "in a crowd": run(whole, others, cache_scope=b"new"),
        "chunked": run(start(max_prefill_tokens=23, costs=FAST_DEVICE), others[:5]),
        "preempted": run(tight),
        "with drafts": run(start(speculate=4, **ALWAYS_DRAFTS), others[:1]),
    }
    assert tight.resumptions > 0
    return found


@pytest.mark.parametrize(
    ("name", "settings"),
    [(f"tiny-{name}", {}) for name in ("llama", "gpt2", "granite")]
    + [("tiny-gpt2", {"dtype": "float32"})]
    + [
        pytest.param(name, settings, marks=pytest.mark.slow)
        for name, settings in [
            ("even-gemma4", {}),
            ("even-gpt-oss", {"quantize": "mxfp4"}),
            ("tiny-llama4", {}),
            *((f"tiny-{name}", {}) for name in ("nemotron-h", "jamba", "falcon-h1", "lfm2-moe")),
            ("tiny-deepseek-v3", {}),
        ]
    ]
    + [
        pytest.param(name, settings, marks=pytest.mark.gpu)
        for name, settings in [
            *((f"gpu-{name}", {}) for name in ("llama", "qwen2", "qwen3", "wide")),
            ("gpu-qwen3", {"dtype": "float16"}),
            ("gpu-qwen3", {"disable_fast_paths": tuple(FastPath)}),
        ]
    ],
)
def test_every_way_gives_the_same_bits(serve, checkpoint, name, settings):
    found = outcomes(serve, checkpoint(name), deterministic=True, **settings)
    assert [way for way, outcome in found.items() if outcome != found["alone"]] == []


def test_without_it_they_differ(serve, checkpoint, device):
    """The CPU kernels have nothing to turn off, so there it takes PyTorch to show a difference."""
    settings = {"disable_fast_paths": tuple(FastPath), "dtype": "float32"}
    found = outcomes(serve, checkpoint("tiny-llama"), **settings if device.type == "cpu" else {})
    assert any(outcome != found["alone"] for outcome in found.values())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpu-llama", "gpu-wide"])
def test_it_still_matches_transformers(serve, checkpoint, device, name):
    driver = serve(checkpoint(name), dtype="bfloat16", deterministic=True, max_prefill_tokens=400)
    outputs = driver.generate([PROMPT, PROMPT[:70], PROMPT[5:9]], 30)
    assert_half_precision_match(checkpoint(name), outputs, torch.bfloat16, device)


def test_what_cannot_keep_the_promise_is_refused(serve, checkpoint, device):
    on_cpu = [({"disable_fast_paths": tuple(FastPath)}, "needs the CPU kernels")]
    on_gpu = [({"attention": name}, "not deterministic") for name in ("flashinfer", "paged")]
    # At a head size that flashinfer lacks, our kernels would serve in its place.
    name, cases = ("tiny-llama", on_cpu) if device.type == "cpu" else ("gpu-llama", on_gpu)
    for settings, cause in cases:
        with pytest.raises(StartupError, match=cause):
            serve(checkpoint(name), deterministic=True, dtype="bfloat16", **settings)
