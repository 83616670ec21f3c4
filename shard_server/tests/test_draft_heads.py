"""What holds for every kind of draft head. Each kind's own test compares it with a reference."""

import psutil
import pytest

from drafting import DraftRecorder, outputs_and_drafts, run_in_waves, without_ngram_takeover
from driving import draft_costs, random_prompts
from head_cases import HEADS
from instruction_sets import require
from lora import save_adapter
from outrider_kernels.fast_paths import FastPath
from outrider_kernels.ngrams.reference import LONG_MATCH
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import LoRASource
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.speculation.head_cache import HeadCache
from pictures import picture
from rank_workers import rank_workers
from seeing import Asker
from trained_heads import DFlash, Eagle3

ON_DENSE = [("mtp", "tiny-glm4-moe"), ("assistant", "tiny-gemma4-small"), ("dflash", "tiny-gemma2")]
WARM = pb.Sampling(temperature=2, seed=1)
COUNT = 4
DRAFTS = {"speculate": COUNT, "draft_costs": draft_costs({0: 5e-3, COUNT: 1e-3})}
NO_DRAFTS = {"speculate": 0, "draft_model": None, "draft_costs": ()}
CRAMPED = {"page_count": 11, "max_prefill_tokens": 24, "host_page_counts": 64}


QUICK = [("mtp", "tiny-qwen3.5")]


every_head = pytest.mark.parametrize(
    "head",
    [key if key in QUICK else pytest.param(key, marks=pytest.mark.slow) for key in HEADS],
    indirect=True,
    ids="-".join,
)


@pytest.fixture
def head(request, checkpoint, tmp_path):
    name = request.param[1]
    return HEADS[request.param](name, checkpoint(name), tmp_path / "head")


def assert_every_way_was_taken(driver, outputs):
    assert driver.resumptions and driver.loaded_pages
    assert any(output.cached_tokens for output in outputs)
    assert any(step.prefill.rows and step.decode.draft_tokens for step in driver.steps)
    assert 10 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs) - 10


@every_head
def test_the_outputs_are_the_same_to_the_bit(serve, head, device):
    if device.type == "cpu":
        require(FastPath.AVX2)
    folder, settings = head
    settings |= {"deterministic": True, "dtype": "bfloat16"}
    driver = serve(folder, **settings | DRAFTS | CRAMPED)
    outputs, expected = run_in_waves(driver), run_in_waves(serve(folder, **settings | NO_DRAFTS))
    assert [o.token_ids for o in outputs] == [o.token_ids for o in expected]
    assert [o.logprobs for o in outputs] == [o.logprobs for o in expected]
    assert_every_way_was_taken(driver, outputs)


@every_head
def test_the_drafts_do_not_depend_on_how_a_row_was_computed(serve, head, monkeypatch):
    """So the head's KV and features are whole. The outputs would not show that."""
    without_ngram_takeover(monkeypatch)
    folder, settings = head[0], head[1] | DRAFTS

    def proposals(driver, **options):
        recorder = DraftRecorder(driver)
        outputs = run_in_waves(driver, **options)
        return outputs, recorder.by_text(outputs)

    driver = serve(folder, **settings | CRAMPED)
    outputs, drafts = proposals(driver)
    _, expected = proposals(serve(folder, **settings, max_prefill_tokens=512), alone=True)
    assert_every_way_was_taken(driver, outputs)
    # A row that stopped at a page's end has not written the head's KV at that last position.
    rows = [new for step in driver.steps for new in step.new_rows]
    cut = [tuple(new.token_ids) for new in rows if len(new.token_ids) == new.cached_tokens + 1]
    common = [t for t in drafts if t in expected and all(t[: len(one)] != one for one in cut)]
    assert len(common) > 40
    assert [drafts[text] for text in common] == [expected[text] for text in common]


@pytest.fixture(scope="module")
def two_ranks():
    with rank_workers(2) as ranks:
        yield ranks


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS, indirect=True, ids="-".join)
def test_two_shards_give_the_tokens_and_drafts_of_one(serve, head, two_ranks):
    folder, settings = head
    ranks = two_ranks.run(folder, outputs_and_drafts, **settings, speculate=COUNT)
    (first, drafts), (second, _) = ranks
    expected, of_one = outputs_and_drafts(serve(folder, **settings | DRAFTS))
    assert [o.token_ids for o in first] == [o.token_ids for o in expected]
    assert [o.token_ids for o in second] == [o.token_ids for o in expected]
    assert 0 < sum(o.accepted for o in first) < sum(o.drafted for o in first)
    alike = [text for text in drafts if len(drafts[text]) == len(of_one.get(text, ()))]
    assert len(alike) > 10
    assert [drafts[text] for text in alike] == [of_one[text] for text in alike]


def assert_same_tokens(run):
    outputs, expected = run(DRAFTS), run(NO_DRAFTS)
    assert [o.token_ids for o in outputs] == [o.token_ids for o in expected]
    assert 0 < sum(o.accepted for o in outputs) < sum(o.drafted for o in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("head", ON_DENSE, indirect=True, ids="-".join)
def test_the_model_may_have_an_adapter_and_an_fp8_cache(serve, head, tmp_path):
    folder, settings = head
    adapter = save_adapter(folder, tmp_path / "adapter", 0, target_modules=["q_proj", "o_proj"])
    settings |= {"lora_adapters": (LoRASource("one", str(adapter)),)}
    settings |= {"kv_cache_dtype": "fp8_e4m3fn", "dtype": "bfloat16", "deterministic": True}

    def run(drafts):
        driver = serve(folder, **settings | drafts)
        (listed,), prompt = driver.model.decoder.adapters.listed, random_prompts([45])[0]
        outputs = [driver.add(prompt, 25, WARM, adapter=one).sink for one in ("", listed.digest)]
        driver.finish_all()
        assert outputs[0].logprobs != outputs[1].logprobs
        return outputs

    assert_same_tokens(run)


@pytest.mark.slow
@pytest.mark.parametrize(("head_class", "name"), [(Eagle3, "qwen2.5-vl"), (DFlash, "gemma3")])
def test_the_prompts_may_have_images(serve, checkpoint, tmp_path, head_class, name):
    folder, wide, tall = checkpoint(name), picture(90, 57), picture(41, 100, 1)
    head_class(folder).save(tmp_path / "head")

    def run(drafts):
        driver = serve(folder, **{"draft_model": str(tmp_path / "head")} | drafts)
        asker = Asker(driver, folder, driver.model.vision.info)
        prompts = ["A boat"], ["A", wide, "Which boat goes north?"], [tall, wide, "?"]
        outputs = [asker.add(parts, 20, sampling=WARM).sink for parts in prompts]
        driver.finish_all()
        return outputs

    assert_same_tokens(run)


def test_drafts_are_filtered_as_the_request_asks(serve, checkpoint, tmp_path):
    """A draft that top-p leaves out would always be rejected."""
    folder = checkpoint("tiny-llama")
    Eagle3(folder).save(tmp_path / "head")
    driver = serve(folder, draft_model=str(tmp_path / "head"), **DRAFTS)
    recorder = DraftRecorder(driver)
    only_the_best = pb.Sampling(temperature=8, top_p=1e-6)
    (greedy,) = driver.generate(random_prompts([9]), 30)
    expected = recorder.of(greedy)
    driver.generate([greedy.prompt], 30, only_the_best)
    assert len(expected) > 5
    assert recorder.of(greedy) == 2 * expected


def test_a_long_ngram_match_takes_over_from_the_head(serve, checkpoint, tmp_path):
    name = "tiny-glm4-moe"
    folder, settings = HEADS["mtp", name](name, checkpoint(name), tmp_path / "head")
    driver = serve(folder, **settings | DRAFTS)
    recorder = DraftRecorder(driver)
    prompts = random_prompts([30, 30])
    # Each is made to go on with one more token of its start, after 11 of them or after only 4.
    outputs = []
    for start, copied in zip(prompts, (LONG_MATCH + 2, 3), strict=True):
        sampling = pb.Sampling(allowed_token_ids=[start[copied]])
        outputs.append(driver.add(start + start[:copied], 8, sampling).sink)
        driver.finish_all()
    long, short = (recorder.of(output)[0] for output in outputs)
    assert long.drafts == prompts[0][LONG_MATCH + 3 :][:COUNT]
    assert short.text == prompts[1] + prompts[1][:4]
    assert short.drafts != prompts[1][4:][:COUNT]


@pytest.mark.parametrize("head", QUICK, indirect=True)
def test_its_kv_starts_as_zeros_and_takes_no_host_memory_until_it_is_used(serve, head, device):
    model, process, pages = serve(head[0], grammars=False).model, psutil.Process(), 10_000
    input_batch = BufferSizes([pages, 1], max_rows=1, max_total_tokens=64).new_input_batch(device)
    before = process.memory_info().rss
    ((block,),) = HeadCache(model, input_batch, pages).pool.blocks
    assert process.memory_info().rss - before < block.nbytes / 4
    assert not block[:, ::100].any()
