"""Encoder-decoders under the real scheduler: batched, in graphs, preempted and after a failure."""

import numpy as np
import pytest
from test_fast_paths import on_any_device  # noqa: F401

from checkpoints import rounded_copy
from driving import FAST_DEVICE, random_prompts
from encoder_decoders import add_text, clip_input
from matching import Reference, assert_greedy_match
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_shard.kv_cache.sizing import CacheSizer
from outrider_shard.layers.cache_spec import AttentionCacheSpec, CrossCacheSpec
from outrider_shard.models.model import ModelTraits

LENGTHS = [1, 70, 16, 17, 5, 33]


def add_all(driver, new_tokens, lengths=LENGTHS, *, one_by_one=False):
    """Texts; or clips, with decoder prompts of these lengths. Outputs differ in length."""
    info, sinks = driver.model.traits.encoder, []
    for index, token_ids in enumerate(random_prompts(lengths)):
        if info.audio_samples:
            noise = np.random.default_rng(index).normal(0, 3000, info.audio_samples // (1 + index))
            clip = clip_input(noise, info.audio_tokens)
            sinks.append(driver.add(token_ids, new_tokens + index, encoder_input=clip).sink)
        else:
            sinks.append(add_text(driver, token_ids, new_tokens + index).sink)
        if one_by_one:
            driver.finish_all()
    return sinks


def run_all(driver, *arguments, **options):
    sinks = add_all(driver, *arguments, **options)
    driver.finish_all()
    return sinks


def assert_same(outputs, expected, tolerance=1e-4):
    for output, other in zip(outputs, expected, strict=True):
        assert output.token_ids == other.token_ids != []
        assert output.logprobs == pytest.approx(other.logprobs, abs=tolerance, rel=0)


def encoder_runs(driver):
    return [len(step.encoder_runs) for step in driver.steps]


@pytest.mark.parametrize(
    "name",
    ["tiny-whisper", *(pytest.param(n, marks=pytest.mark.slow) for n in ("tiny-t5", "tiny-bart"))],
)
def test_the_tokens_are_the_same_alone_batched_and_preempted(serve, checkpoint, name):
    settings = {"max_total_tokens": 128, "grammars": False, "costs": FAST_DEVICE}
    alone = run_all(serve(checkpoint(name), graph_rows=(), **settings), 36, one_by_one=True)

    driver = serve(checkpoint(name), max_prefill_tokens=200, **settings)
    assert_same(run_all(driver, 36), alone)
    assert max(encoder_runs(driver)) > 1
    assert_same(run_all(driver, 36), alone)
    assert sum(encoder_runs(driver)) == len(LENGTHS)

    driver = serve(checkpoint(name), page_count=7, extra_page_count=12, **settings)
    assert_same(run_all(driver, 36), alone)
    assert driver.resumptions


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny-t5", "tiny-whisper"])
def test_with_deterministic_no_bit_depends_on_the_batch(serve, checkpoint, name):
    settings = {"max_total_tokens": 128, "grammars": False, "deterministic": True}
    alone = run_all(serve(checkpoint(name), **settings), 20, one_by_one=True)
    driver = serve(checkpoint(name), page_count=7, max_prefill_tokens=200, **settings)
    assert_same(run_all(driver, 20), alone, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["fp8", "eetq"])
def test_quantize_serves_the_rounded_weights(serve, checkpoint, tmp_path, flag):
    driver = serve(checkpoint("tiny-bart"), max_total_tokens=128, grammars=False, quantize=flag)
    plain = rounded_copy(checkpoint("tiny-bart"), tmp_path / "plain", flag)
    assert_greedy_match(Reference(plain), run_all(driver, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [{"kv_cache_dtype": "fp8_e4m3fn"}, {"runtime_adapters": "adapters"}], ids=str
)
def test_what_it_lacks_is_refused_by_name(serve, checkpoint, setting):
    with pytest.raises(StartupError, match="is an encoder-decoder; so it cannot have"):
        serve(checkpoint("tiny-bart"), **setting)


@pytest.mark.slow
def test_after_the_shard_is_lost_the_probe_runs_and_every_input_is_encoded_again(serve, checkpoint):
    driver = serve(checkpoint("tiny-bart"), max_total_tokens=128, grammars=False)
    outputs = add_all(driver, 12)
    for _ in range(8):
        driver.top_up(2)
        driver.update()
    driver.scheduler.on_shards_lost("killed")
    driver.in_flight.clear()
    driver.steps.clear()
    for cache in driver.runner.caches:
        cache.fill_(float("nan"))
    driver.runner.reset()
    driver.scheduler.resume(driver.new_kv_cache(64), driver.scheduler.epoch)
    driver.finish_all()
    assert driver.steps[0].new_rows[0].encoder_tokens == 0
    assert sum(encoder_runs(driver)) == len(LENGTHS)
    assert [len(output.token_ids) for output in outputs] == list(range(12, 18))
    assert_greedy_match(Reference(checkpoint("tiny-bart")), outputs)


@pytest.mark.slow
def test_the_gpus_kernels_and_graphs_give_the_same_tokens(serve, checkpoint, request):
    name = "tiny-whisper"
    settings = {"max_total_tokens": 128, "grammars": False}
    expected = run_all(serve(checkpoint(name), graph_rows=(), **settings), 3, [3, 20])
    request.getfixturevalue("on_any_device")
    driver = serve(checkpoint(name), max_prefill_tokens=10, graph_rows=[1, 3], **settings)
    assert_same(run_all(driver, 3, [3, 20]), expected)
    assert any(step.encoder_runs and step.decode.rows for step in driver.steps)


@pytest.mark.parametrize(
    ("budget", "max_cache_tokens", "clips", "row_pages"),
    [
        (64 << 30, 0, 214, 6098),
        (400 << 20, 0, 1, 66),
        (64 << 30, 512, 1, 32),
        (1 << 40, 0, 320, 8960),
    ],
)
def test_the_pool_of_whisper_large(budget, max_cache_tokens, clips, row_pages):
    specs = [AttentionCacheSpec(20, 20, 64, 1), CrossCacheSpec(20, 64, 1, 1500)]
    traits = ModelTraits(1, 448, specs, encoder=pb.EncoderInfo(audio_tokens=1500))
    limits = pb.WarmupRequest(max_rows=256, max_total_tokens=448, max_cache_tokens=max_cache_tokens)
    page_bytes = 32 * 2 * 16 * 1280 * 2
    full, cross = CacheSizer(traits, [page_bytes] * 2, limits).page_counts(budget)
    assert (cross // 94, full) == (clips, row_pages)
    assert (full + cross) * page_bytes <= budget
