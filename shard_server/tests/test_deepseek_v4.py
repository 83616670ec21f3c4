"""DeepSeek V4 beyond what every family is tested for: its caches, and its published checkpoints."""

import re
import shutil

import pytest
import torch
from transformers import AutoConfig, FineGrainedFP8Config

from checkpoints import change_tensors, copy_with, save_random
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.ops import reference
from outrider_kernels.quantized import round_to_fp4
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_shard.kv_cache.sizing import CacheSizer
from outrider_shard.layers.hyper_connections import constrained
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.sparse_attention import compressed
from outrider_shard.models.architectures.deepseek.v4 import DeepseekV4ForCausalLM
from outrider_shard.weights.readers import Checkpoint
from packers import quantize
from rank_workers import briefly, rank_workers
from tiny_deepseek_v4_configs import CSA, HCA

pytestmark = pytest.mark.slow

PROMPTS = random_prompts([3, 70])
NATIVE = {"model_tier": "native"}


@pytest.fixture
def folder(checkpoint):
    return checkpoint("tiny-deepseek-v4")


def as_published(source, folder):
    """transformers saves most tensors under their published names, but not these."""

    def rename(tensors):
        for key in list(tensors):
            name = key.removeprefix("model.").replace("embed_tokens", "embed")
            name = name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")
            tensors[name] = tensors.pop(key)
        tensors["mtp.0.attn.attn_sink"] = torch.zeros(1)

    return change_tensors(shutil.copytree(source, folder), rename)


def quantize_as_published(tensors, expert_dtype):
    """Scales are powers of two. Routers, compressors and the indexer's head weights stay plain."""
    for key in [key for key in tensors if re.search(r"(attn\.wkv|\.w[qo]_.|\.w\d)\.weight", key)]:
        if ".experts." in key and expert_dtype == "fp4":
            rounded = round_to_fp4(tensors[key], "mxfp4")
            codes, scales = rounded.codes.view(torch.int8), rounded.scales
        else:
            blocks = tensors[key].unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            powers = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil()
            codes = (blocks / powers.exp2()).to(torch.float8_e4m3fn).view_as(tensors[key])
            scales = (powers[:, 0, :, 0] + 127).byte()
        tensors[key] = codes
        tensors[key.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)


@pytest.fixture
def quantized(checkpoint, tmp_path):
    """The folder, and transformers' own reading of it."""

    def make(expert_dtype):
        settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
        settings |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        plain = as_published(checkpoint("even-deepseek-v4"), tmp_path / "plain")
        packed = copy_with(
            plain, tmp_path / "packed", quantization_config=settings, expert_dtype=expert_dtype
        )
        change_tensors(packed, lambda tensors: quantize_as_published(tensors, expert_dtype))
        return packed, Reference(packed, quantization_config=FineGrainedFP8Config(dequantize=True))

    return make


@pytest.mark.parametrize(
    "changes",
    [
        {"index_topk": 8},
        {"sliding_window": 22},
        {"hc_sinkhorn_iters": 2},
        {"swiglu_limit": 1.55},
    ],
)
def test_a_slightly_wrong_setting_does_not_match(serve, folder, tmp_path, changes):
    outputs = serve(copy_with(folder, tmp_path / "wrong", **changes)).generate(PROMPTS, 4)
    with pytest.raises(AssertionError):
        assert_greedy_match(Reference(folder), outputs)


def test_the_published_names_and_settings_match(serve, checkpoint, tmp_path, caplog):
    """With real head sizes, past two groups of 128 tokens."""
    source = checkpoint("gpu-deepseek-v4")
    dropped = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters")
    settings = dict.fromkeys((*dropped, "partial_rotary_factor"))
    settings |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "qk_rope_head_dim": 64}
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 1024}
    older = copy_with(source, tmp_path / "older", **settings, rope_scaling=yarn)
    published = as_published(older, tmp_path / "published")
    outputs = serve(published, **NATIVE).generate(random_prompts([254]), 4)
    assert "not used" not in caplog.text
    for one in (source, published):
        assert_greedy_match(Reference(one), outputs)


def test_weights_may_have_the_names_that_transformers_uses_inside(serve, folder, tmp_path):
    inside = save_random("tiny-deepseek-v4", tmp_path, save_original_format=False)
    assert_greedy_match(Reference(folder), serve(inside, **NATIVE).generate(PROMPTS, 4))


@pytest.mark.parametrize("expert_dtype", ["fp8", "fp4"])
def test_the_published_quantization_matches(serve, quantized, expert_dtype):
    packed, dequantized = quantized(expert_dtype)
    assert_greedy_match(dequantized, serve(packed, **NATIVE).generate(PROMPTS, 8))


def test_nvidias_copy_has_nvfp4_experts_in_an_fp8_checkpoint(serve, checkpoint, tmp_path):
    source = as_published(checkpoint("even-deepseek-v4"), tmp_path / "source")
    quantize("nvfp4-modelopt", source, tmp_path / "packed", tmp_path / "plain", r"^(?!.*\.experts)")
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "moe_quant_algo": "NVFP4"}
    packed = copy_with(
        tmp_path / "packed", tmp_path / "nvidia", quantization_config=settings, expert_dtype="fp4"
    )
    outputs = serve(packed, **NATIVE).generate(PROMPTS, 8)
    assert_greedy_match(Reference(tmp_path / "plain"), outputs)


def test_the_published_quantization_matches_on_two_shards(quantized):
    packed, dequantized = quantized("fp4")
    with rank_workers(2) as ranks:
        for whole_experts in (False, True):
            (outputs, _), _ = ranks.run(packed, briefly, enable_expert_parallel=whole_experts)
            assert_greedy_match(dequantized, outputs)


def test_float32_parameters_are_not_rounded_to_the_models_type(serve, folder, tmp_path):
    def change(tensors):
        for key in [key for key in tensors if re.search(r"attn_sink|\.ape|hc_attn_", key)]:
            tensors[key] *= 1.001

    changed = change_tensors(shutil.copytree(folder, tmp_path / "changed"), change)
    exact, half = (serve(changed, dtype=one).model.decoder for one in ("float32", "bfloat16"))
    streams = torch.randn(5, 3, 96, device=exact.layers[1].attention.sinks.data.device).bfloat16()
    found = [
        (
            layer.attention.sinks.data,
            layer.attention.compressor.position_bias.data,
            *layer.attn_hc.collapse(streams.to(dtype))[1],
        )
        for layer, dtype in ((exact.layers[1], torch.float32), (half.layers[1], torch.bfloat16))
    ]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_long_row_needs_few_window_pages(serve, folder):
    driver = serve(folder, extra_page_count=6)
    outputs = driver.generate(random_prompts([300]), 40)
    outputs += driver.generate([outputs[0].prompt + outputs[0].token_ids], 5)
    assert (driver.resumptions, outputs[1].cached_tokens) == (0, 336)
    assert_greedy_match(Reference(folder), outputs)


def test_prompts_that_diverge_within_a_group_have_their_own_entries(serve, folder):
    """The shared pages end in the middle of a group of 32."""
    (start,), driver = random_prompts([48]), serve(folder)
    prompts = [start + own for own in random_prompts([40, 41], seed=1)]
    outputs = [driver.generate([prompt], 4)[0] for prompt in prompts * 2]
    assert [output.cached_tokens for output in outputs] == [0, 48, 80, 80]
    assert_greedy_match(Reference(folder), outputs)


def test_the_host_cache_keeps_entries_and_windows(serve, folder):
    driver = serve(folder, page_count=10, extra_page_count=8, host_page_counts=[64] * 4)
    outputs = [driver.generate([prompt], 4)[0] for prompt in random_prompts([100, 101]) * 2][2:]
    assert driver.loaded_pages and all(output.cached_tokens >= 80 for output in outputs)
    assert_greedy_match(Reference(folder), outputs)


def test_rejected_drafts_leave_no_entry_behind(serve, folder, tmp_path):
    draft = copy_with(folder, tmp_path / "draft", sliding_window=18)
    driver = serve(folder, draft_model=str(draft), costs=FAST_DEVICE, **ALWAYS_DRAFTS)
    outputs = driver.generate(PROMPTS, 40)
    assert 10 < sum(one.accepted for one in outputs) < sum(one.drafted for one in outputs) - 10
    assert_greedy_match(Reference(folder), outputs)


def test_new_weights_are_loaded_in_place(serve, folder, tmp_path):
    def change(tensors):
        for key in [key for key in tensors if re.search(r"hc_|ape|sink|wo_a|tid2eid", key)]:
            tensors[key] = tensors[key].flip(0)

    other, driver = change_tensors(shutil.copytree(folder, tmp_path / "new"), change), serve(folder)
    driver.model.decoder.load_weights(Checkpoint(other, driver.model.device, driver.model.dtype))
    assert_greedy_match(Reference(other), driver.generate(PROMPTS, 4))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_deterministic_gives_the_same_bits_in_any_batch_and_chunks(serve, folder, dtype):
    settings = {"deterministic": True, "dtype": dtype}
    alone = serve(folder, max_prefill_tokens=128, **settings).generate(PROMPTS[1:], 4)
    driver = serve(folder, max_prefill_tokens=7, **settings)
    crowded, cached = driver.generate(PROMPTS, 4)[1], driver.generate(PROMPTS[1:], 4)[0]
    assert cached.cached_tokens > 0
    assert alone[0].logprobs == crowded.logprobs == cached.logprobs
    if dtype == "float32":
        assert_greedy_match(Reference(folder), alone)


def test_the_triton_kernels_match_too(serve, folder, monkeypatch, fast_paths):
    """On a CPU, under the interpreter."""
    pytest.importorskip("triton")
    from outrider_kernels.hyper_connections.constrained.fused import FusedConstrainedConnections
    from outrider_kernels.sparse_attention.compressed.fused import FusedCompressedAttention

    connections = FusedConstrainedConnections()
    monkeypatch.setattr(constrained, "constrained_ops_for", lambda *_, **__: connections)
    monkeypatch.setattr(
        compressed,
        "compressed_attention_for",
        lambda spec, _: FusedCompressedAttention(spec, fast_paths),
    )
    outputs = serve(folder, max_prefill_tokens=18).generate(random_prompts([34]), 3)
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.gpu
def test_real_head_sizes_match_in_bfloat16_in_graphs(serve, checkpoint, device):
    """Past 2,048 tokens the indexer selects."""
    folder = checkpoint("gpu-deepseek-v4")
    limits = {"page_count": 400, "extra_page_count": 100, "max_total_tokens": 4096}
    driver = serve(folder, dtype="bfloat16", max_prefill_tokens=512, **limits)
    prompts = random_prompts([5, 120, 2700])
    outputs = driver.generate(prompts, 40) + driver.generate(prompts[2:], 40)
    assert driver.model.backend.supports_graphs and outputs[-1].cached_tokens == 2688
    assert_half_precision_match(folder, outputs, torch.bfloat16, device)


def test_dummy_weights_spread_the_hashed_tokens_over_the_experts(serve, folder):
    driver = serve(folder, load_format="dummy")
    assert len(driver.model.decoder.layers[0].mlp.token_table.data.unique()) == 6
    assert all(-7 < logprob < 0 for logprob in driver.generate(PROMPTS, 4)[1].logprobs)


def test_flashs_cache_takes_8_kb_a_token_and_its_windows_a_third_of_the_memory():
    config = AutoConfig.for_model("deepseek_v4", compress_ratios=[0, 0, *[4, 128] * 20, 4])
    build = BuildContext(reference, torch.bfloat16, torch.device("cpu"), max_positions=1 << 20)
    model = DeepseekV4ForCausalLM(config, build)
    sizes, group_ids = [0] * len(model.traits.cache_groups), model.traits.cache_group_ids
    for one in (one for layer in model.layers for one in layer.caching_layers):
        sizes[group_ids[one.cache_spec]] += one.cache.page_bytes
    assert [group.window_tokens for group in model.traits.cache_groups] == [0, 128, 8]
    assert [size // 16 for size in sizes] == [8000, 84_992, 107_520]

    limits = pb.WarmupRequest(max_rows=256, max_total_tokens=1 << 20)
    counts = CacheSizer(model.traits, sizes, limits).page_counts(30 << 30)
    assert counts[0] * sizes[0] == pytest.approx(20 << 30, rel=0.01)
    assert counts[1] > 256 * 11 and counts[2] > 256 * 4  # every row's windows


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scoring_func": "softmax"}, "sets scoring_func"),
        ({"mlp_bias": True}, "sets mlp_bias"),
        ({"compress_rates": {CSA: 32, HCA: 32}}, "sets compress_rates to 32"),
        ({"compress_rates": {CSA: 4, HCA: 24}}, "sets compress_rates to 24"),
        ({"o_groups": 4}, "sets o_groups"),
        ({"index_topk": 0}, "0 for index_topk"),
        ({"index_head_dim": 6}, "index_head_dim"),
    ],
)
def test_what_is_not_implemented_is_named(serve, folder, tmp_path, changes, cause):
    with pytest.raises(StartupError, match=cause):
        serve(copy_with(folder, tmp_path / "other", **changes), **NATIVE)


def test_fp4_experts_with_another_type_of_scale_are_refused(serve, quantized):
    def change(tensors):
        for key in [key for key in tensors if ".experts." in key and key.endswith(".scale")]:
            tensors[key] = tensors[key].float()

    with pytest.raises(StartupError, match=r"experts\.0\.w1\.scale is stored as torch\.float32"):
        serve(change_tensors(quantized("fp4")[0], change))
