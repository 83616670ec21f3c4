"""A restarted shard reuses its predecessor's warm-up, but only where that still holds."""

from dataclasses import replace

import pytest
import torch

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner import warmup
from outrider_shard.runner.warmup_cache import WarmupCache
from outrider_shard.sampling import grammar

CONFIG = OutriderConfig.of(dtype="float32", speculate=2, cuda_graphs=(1,))
LIMITS = pb.WarmupRequest(max_rows=2, max_total_tokens=64)
RESPONSE = pb.WarmupResponse(costs=pb.StepCosts(pass_seconds=1))


@pytest.fixture(scope="module")
def model(checkpoint):
    return load_model(checkpoint("tiny-llama"), CONFIG, ParallelState(), torch.device("cpu"))


def test_a_second_warm_up_times_nothing_and_answers_the_same(model, tmp_path, monkeypatch):
    _, first = warmup.warm_up(model, CONFIG, LIMITS, WarmupCache(tmp_path / "cache"))
    assert first.draft_costs[-1].seconds[0] > 0
    monkeypatch.delattr(warmup, "_time_steps")
    assert warmup.warm_up(model, CONFIG, LIMITS, WarmupCache(tmp_path / "cache"))[1] == first


def test_timings_hold_only_for_the_same_model_and_limits(model, tmp_path):
    (cache := WarmupCache(tmp_path)).save(model, LIMITS, RESPONSE)
    assert cache.timings(model, LIMITS) == RESPONSE
    assert cache.timings(model, pb.WarmupRequest(max_rows=3, max_total_tokens=64)) is None
    assert cache.timings(replace(model, fingerprint="other"), LIMITS) is None


def test_a_rank_times_its_steps_again_if_another_has_to(model, tmp_path, monkeypatch):
    (cache := WarmupCache(tmp_path)).save(model, LIMITS, RESPONSE)
    monkeypatch.setattr(ParallelState, "all_reduce_min", lambda _, value: min(value, 0))
    assert cache.timings(model, LIMITS) is None


def test_a_folder_that_cannot_be_written_fails_no_warm_up(model, tmp_path, caplog):
    (cache := WarmupCache(tmp_path / "missing" / "cache")).save(model, LIMITS, RESPONSE)
    assert "a restart will repeat the whole warm-up" in caplog.text
    assert cache.timings(model, LIMITS) is None


@pytest.mark.parametrize(("eos_id", "builds"), [(1, [1]), (2, [1, 2])])
def test_prepared_grammars_serve_only_their_vocabulary(
    model, tmp_path, monkeypatch, eos_id, builds
):
    built = []

    def build(vocabulary):
        built.extend(vocabulary.eos_token_ids)
        return vocabulary

    monkeypatch.setattr(grammar, "_tables_for", build)
    earlier, asked = (pb.GrammarVocabulary(eos_token_ids=[one]) for one in (1, eos_id))
    WarmupCache(tmp_path).save(model, pb.WarmupRequest(grammar_vocabulary=earlier), RESPONSE)
    (cache := WarmupCache(tmp_path)).prepare_grammars()
    assert built == [1]
    grammars = cache.grammars(asked)
    assert built == [1]  # a warm-up does not wait for one
    assert grammars.load_vocabulary() == asked
    assert built == builds
