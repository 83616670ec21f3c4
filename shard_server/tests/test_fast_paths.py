"""The whole model against transformers, on each fast path and on each fallback."""

import pytest
import torch

from drafting import DraftRecorder, script_drafts
from driving import ALWAYS_DRAFTS, FAST_DEVICE, draft_costs, random_prompts
from head_cases import HEADS
from matching import Reference, assert_greedy_match, assert_half_precision_match
from outrider_kernels.fast_paths import GPU_FAST_PATHS, FastPath, choose_fast_paths
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch import input_batch
from outrider_shard.forward.graph_capture import CudaGraphRecorder, Graph
from outrider_shard.forward.prefill_graphs import PrefillGraphs
from outrider_shard.layers import attention_backends as backends
from outrider_shard.layers import model_input
from outrider_shard.loader import drafts
from outrider_shard.loader import model_loader as loading
from outrider_shard.speculation import ngrams

pytest.importorskip("triton")
from outrider_kernels.attention.flashdecoding import FlashDecodingBackend, decode_tilings, segments
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.indexing import fused as indexing
from outrider_kernels.latent_attention.flashdecoding import LatentFlashDecodingBackend, expanded
from outrider_kernels.linear_attention import DeltaRuleSpec
from outrider_kernels.linear_attention.chunked import ChunkedDeltaRule
from outrider_kernels.linear_attention.decode import DecodeDeltaRule
from outrider_kernels.linear_attention.verify import VerifyDeltaRule
from outrider_kernels.ngrams.fused import replace_long_matches
from outrider_kernels.ops import cuda

LIMITS = {"page_count": 128, "max_prefill_tokens": 330, "costs": FAST_DEVICE}


@pytest.fixture(autouse=True)
def every_prefix_pays(monkeypatch):
    monkeypatch.setattr(decode_tilings, "_MIN_SAVED_BYTES", 0)


def run_groups(driver, prefix_tokens, sizes, output_tokens):
    """Groups on a prefix each, and a row alone. They end one by one, so every size runs."""
    prefixes = random_prompts([prefix_tokens + 20 * i for i in range(len(sizes))])
    starts = [prefix for prefix, size in zip(prefixes, sizes, strict=True) for _ in range(size)]
    endings = random_prompts(range(1, len(starts) + 2), seed=1)
    requests = [
        driver.add(start + ending, output_tokens + 3 * i)
        for i, (start, ending) in enumerate(zip([*starts, []], endings, strict=True))
    ]
    driver.finish_all()
    decodes = [step.decode for step in driver.steps]
    assert max(len(one.shared_prefixes) for one in decodes) == len(sizes)
    assert any(one.extra_passes and one.shared_prefixes for one in decodes)
    assert any(step.prefill.rows and step.decode.rows for step in driver.steps)
    assert any(len(one.rows) == 1 for one in decodes)
    return [request.sink for request in requests]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "disabled"),
    [(f"gpu-{name}", "bfloat16", ()) for name in ("llama", "qwen2", "qwen3", "wide")]
    + [(f"tiny-{name}", "bfloat16", ()) for name in ("gpt2", "granite")]
    + [("gpu-qwen3", "bfloat16", (path,)) for path in sorted(GPU_FAST_PATHS)]
    + [("gpu-qwen3", "bfloat16", tuple(sorted(GPU_FAST_PATHS)))]
    + [("gpu-qwen3", "float16", disabled) for disabled in ((), tuple(sorted(GPU_FAST_PATHS)))],
    ids=lambda value: "+".join(value) if isinstance(value, tuple) else None,
)
def test_it_matches_on_a_gpu(serve, checkpoint, device, name, dtype, disabled):
    driver = serve(checkpoint(name), dtype=dtype, disable_fast_paths=disabled, **LIMITS)
    outputs = run_groups(driver, 310, sizes=(3, 6), output_tokens=20)
    outputs += driver.generate(random_prompts([5, 11], seed=2), 8)  # in a prompt graph
    assert_half_precision_match(checkpoint(name), outputs, getattr(torch, dtype), device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpu-qwen3", "gpu-wide"])
def test_kernels_that_start_early_change_no_bit(serve, checkpoint, name):
    """A race could hide within the rounding that the other tests allow."""

    def logprobs(*disabled):
        driver = serve(checkpoint(name), dtype="bfloat16", disable_fast_paths=disabled, **LIMITS)
        return [output.logprobs for output in run_groups(driver, 310, (3, 6), output_tokens=100)]

    assert logprobs() == logprobs(FastPath.DEPENDENT_LAUNCH)


@pytest.fixture
def on_any_device(monkeypatch, device, fast_paths):
    """Without a GPU: the interpreter runs the kernels, and a graph is a call with one output."""
    if device.type == "cuda":
        return

    def capture(self, function):
        output = function()
        return Graph(lambda: output.copy_(function()), output)

    def backend(attention_spec, forced, fast_paths):
        return FlashDecodingBackend(attention_spec, fast_paths), ""

    def latent_backend(attention_spec, forced, fast_paths):
        return LatentFlashDecodingBackend(attention_spec, fast_paths), ""

    def delta_rule(heads, page_tokens, device, fast_paths, graph_size=None, *, decode=False, **_):
        if decode:
            return DecodeDeltaRule(heads, page_tokens, device, graph_size)
        return ChunkedDeltaRule(heads, page_tokens, device, graph_size)

    def verifier(heads, shape, workspace, **_):
        return VerifyDeltaRule(heads, shape, workspace)

    monkeypatch.setattr(CudaGraphRecorder, "capture", capture)
    monkeypatch.setattr(backends, "library_for", lambda _: True)  # or a CPU would capture none
    monkeypatch.setattr(loading, "_fast_paths", lambda *_: fast_paths - {FastPath.DRAFT_LM_HEAD})
    for one in (loading, drafts):
        monkeypatch.setattr(one, "ops_for", lambda _, paths, **kinds: cuda.CudaOps(paths, **kinds))
    for one in (input_batch, model_input):
        monkeypatch.setattr(one, "indexing_ops_for", lambda _: indexing)
    monkeypatch.setattr(ngrams, "replace_long_matches_for", lambda *_: replace_long_matches)
    monkeypatch.setattr(backends, "choose_backend", backend)
    monkeypatch.setattr(backends, "choose_latent_backend", latent_backend)
    monkeypatch.setitem(backends.KERNEL_FACTORIES, DeltaRuleSpec, delta_rule)
    monkeypatch.setitem(backends.VERIFIER_FACTORIES, DeltaRuleSpec, verifier)
    # The interpreter's time goes by the number of programs.
    monkeypatch.setattr(cuda, "tiling_for", lambda rows, *_: Tiling(256, 128, 4, 1, rows <= 2))


@pytest.mark.slow
def test_all_the_fast_paths_together_match_in_float32(serve, checkpoint, on_any_device):
    settings = {"max_prefill_tokens": 130, "costs": FAST_DEVICE, "graph_rows": [3]}
    driver = serve(checkpoint("tiny-qwen3"), **settings)
    outputs = run_groups(driver, 129, sizes=(2,), output_tokens=5)
    assert_greedy_match(Reference(checkpoint("tiny-qwen3")), outputs)


@pytest.mark.slow
def test_the_deterministic_kernels_match_in_graphs(serve, checkpoint, on_any_device, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_KEYS", 64)
    settings = {"max_prefill_tokens": 130, "costs": FAST_DEVICE, "graph_rows": [3]}
    driver = serve(checkpoint("tiny-qwen3"), deterministic=True, **settings)
    outputs = run_groups(driver, 129, sizes=(2,), output_tokens=5)
    assert_greedy_match(Reference(checkpoint("tiny-qwen3")), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny-gemma2", "tiny-mixtral", "tiny-qwen3.5"])
def test_windows_experts_and_states_match_in_graphs(serve, checkpoint, on_any_device, name):
    driver = serve(checkpoint(name), max_prefill_tokens=25, graph_rows=[2])
    outputs = driver.generate(random_prompts([3, 33]), 3)
    outputs += driver.generate([outputs[1].prompt[:20]], 1)
    assert outputs[-1].cached_tokens == 16
    assert_greedy_match(Reference(checkpoint(name)), outputs)


@pytest.mark.slow
def test_chunks_that_overflow_the_expanded_buffer_leave_the_graph(
    serve, checkpoint, on_any_device, monkeypatch
):
    in_graphs, forward = [], PrefillGraphs.forward
    monkeypatch.setattr(expanded, "_buffer_tiles", lambda _: 1)
    monkeypatch.setattr(
        PrefillGraphs, "forward", lambda *call: in_graphs.append(call[1]) or forward(*call)
    )
    driver = serve(folder := checkpoint("tiny-deepseek-v3"))
    first, *others = random_prompts([3, 2, 4])
    outputs = driver.generate([first], 1) + driver.generate(others, 1)
    assert [batch.token_count for batch in in_graphs] == [3]
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.slow
def test_a_state_takes_drafts_alone_and_in_a_prompt_graph(serve, checkpoint, request):
    def run(driver):
        first, second = random_prompts([13, 3])
        outputs = [driver.add(first, 8).sink]
        for _ in range(2):
            driver.schedule(), driver.update()
        outputs.append(driver.add(second, 1).sink)
        driver.finish_all(depth=1)
        return outputs

    folder = checkpoint("tiny-qwen3.5")
    known = run(serve(folder))
    request.getfixturevalue("on_any_device")
    driver = serve(
        folder, speculate=1, draft_costs=ALWAYS_DRAFTS["draft_costs"][:2], graph_rows=[1]
    )
    outputs = run(script_drafts(driver, known))
    assert any(step.prefill.rows and step.decode.draft_tokens for step in driver.steps)
    assert 0 < outputs[0].accepted < outputs[0].drafted
    assert_greedy_match(Reference(folder), outputs)


@pytest.mark.parametrize(
    ("kind", "name", "temperature"),
    [
        pytest.param("dflash", "tiny-gemma2", 0.7, marks=pytest.mark.slow),
        pytest.param("mtp", "tiny-deepseek-v3", 3, marks=pytest.mark.slow),
        pytest.param("mtp", "tiny-qwen3.5", 3, marks=pytest.mark.gpu),
        pytest.param("eagle3", "tiny-llama", 3, marks=pytest.mark.gpu),
    ],
)
def test_heads_draft_alike_in_graphs(
    serve, checkpoint, tmp_path, monkeypatch, request, kind, name, temperature
):
    """Also beside a prompt's chunks, and while the host's lengths lag."""
    folder, settings = HEADS[kind, name](name, checkpoint(name), tmp_path / "head")
    settings |= {"graph_rows": [2], "speculate": 2, "draft_costs": draft_costs({0: 5e-3, 2: 1e-3})}
    in_graphs, forward = [], PrefillGraphs.forward

    def run(disabled):
        driver = serve(folder, max_prefill_tokens=20, disable_fast_paths=disabled, **settings)
        recorder, outputs = DraftRecorder(driver), []
        for prompt, new_tokens in zip(random_prompts([13, 22]), (10, 2), strict=True):
            sampling = pb.Sampling(temperature=temperature, seed=1)
            outputs.append(driver.add(prompt, new_tokens, sampling).sink)
            driver.top_up(2)
        driver.finish_all()
        assert 0 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs)
        return [output.token_ids for output in outputs], recorder.by_text(outputs)

    expected = run(tuple(FastPath))
    request.getfixturevalue("on_any_device")
    monkeypatch.setattr(
        PrefillGraphs, "forward", lambda *call: in_graphs.append(call[1]) or forward(*call)
    )
    assert run((FastPath.DRAFT_LM_HEAD,)) == expected
    assert any(batch.draft_tokens for batch in in_graphs)


@pytest.mark.parametrize(
    ("capability", "shards", "disabled", "off"),
    [
        ((9, 0), 1, (), set()),
        ((9, 0), 2, (), {"dependent-launch"}),
        ((10, 0), 1, (), {"fa3", "small-batches", "rounded-inputs"}),
        ((8, 6), 1, (), {"fa3", "small-batches", "rounded-inputs", "dependent-launch"}),
        ((7, 5), 1, (), GPU_FAST_PATHS),
        ((9, 0), 1, ("triton-decode",), {"triton-decode", "shared-prefix", "prompt-graphs"}),
    ],
)
def test_fast_paths_follow_the_card_and_the_shards(capability, shards, disabled, off):
    assert GPU_FAST_PATHS - choose_fast_paths(capability, shards, disabled) == off
