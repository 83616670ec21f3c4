"""Which drafter a model gets, and that a head that nobody asked for never stops start-up."""

import logging
from operator import attrgetter

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from checkpoints import change_tensors, copy_with
from mock_hub import mock_hub
from mtp_heads import RandomAssistant, RandomMTP
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader import heads
from outrider_shard.loader.fetching import fetch_base
from outrider_shard.loader.model_loader import load_model
from rank_workers import rank_workers

GLM = "tiny-glm4-moe"  # its config promises a head, as transformers saves it
EH_PROJ = "model.layers.2.eh_proj.weight"


@pytest.fixture(scope="module")
def with_head(checkpoint, tmp_path_factory):
    return RandomMTP(GLM).add_to(checkpoint(GLM), tmp_path_factory.mktemp("mtp") / "model")


@pytest.fixture
def drafter(device, caplog):
    """Its kind, and the most drafts in a pass."""
    caplog.set_level(logging.INFO)

    def load(folder, stages=1, **settings):
        config = OutriderConfig.of(dtype="float32", **settings)
        model = load_model(folder, config, ParallelState(pp_size=stages), device)
        return model.drafter_name, model.draft_tokens

    return load


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("mtp", 3)),
        ({"speculate": 0}, ("", 0)),
        ({"speculate": 7}, ("mtp", 7)),
        ({"speculative_method": "mtp"}, ("mtp", 3)),
        ({"speculative_method": "ngram"}, ("ngram", 4)),
    ],
)
def test_a_checkpoints_own_head_is_on_by_default(drafter, with_head, settings, expected):
    assert drafter(with_head, **settings) == expected


def test_a_draft_model_goes_before_the_head(drafter, with_head, checkpoint):
    settings = {"draft_model": str(checkpoint("tiny-llama"))}
    assert drafter(with_head, **settings) == ("draft-model", 4)
    with pytest.raises(StartupError, match="either --speculative-method or --draft-model"):
        drafter(with_head, speculative_method="mtp", **settings)


def test_a_model_without_a_head_drafts_only_if_asked(drafter, checkpoint, caplog):
    assert drafter(checkpoint("tiny-llama")) == drafter(checkpoint("tiny-qwen3-next")) == ("", 0)
    assert "MTP" not in caplog.text and "speculation" not in caplog.text
    with pytest.raises(StartupError, match=r"--speculative-method mtp: .*it has none"):
        drafter(checkpoint("tiny-llama"), speculative_method="mtp")


def test_a_promised_head_that_the_files_lack_is_logged(drafter, checkpoint, caplog):
    assert drafter(checkpoint(GLM)) == ("", 0)
    assert "promises is not served: the weight files have no model.layers.2.enorm" in caplog.text
    assert drafter(checkpoint(GLM), speculate=2) == ("ngram", 2)


def test_random_weights_have_a_head_if_the_config_promises_one(drafter, checkpoint, tmp_path):
    silent = checkpoint("tiny-qwen3.5")
    promising = copy_with(silent, tmp_path / "model", mtp_num_hidden_layers=1)
    assert drafter(promising, load_format="dummy") == ("mtp", 3)
    assert drafter(silent, load_format="dummy") == ("", 0)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors: tensors.pop(EH_PROJ), "eh_proj.weight is missing"),
        (lambda tensors: tensors.update({EH_PROJ: torch.zeros(3, 3)}), "has shape"),
        (lambda tensors: tensors.update({EH_PROJ: tensors[EH_PROJ].char()}), "stored as"),
    ],
    ids=["incomplete", "another width", "an unknown quantization"],
)
def test_a_head_that_cannot_be_read_is_left_out(drafter, with_head, tmp_path, caplog, spoil, cause):
    folder = change_tensors(copy_with(with_head, tmp_path / "model"), spoil)
    assert drafter(folder) == ("", 0)
    assert "served without an MTP head" in caplog.text and cause in caplog.text
    with pytest.raises(StartupError, match=f"--speculative-method mtp: .*{cause}"):
        drafter(folder, speculative_method="mtp")


def test_a_head_that_does_not_fit_is_left_out(drafter, with_head, monkeypatch, caplog):
    def run_out(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr("outrider_shard.models.drafters.mtp.MTPHead.load_weights", run_out)
    assert drafter(with_head, speculate=2) == ("ngram", 2)
    assert "served without an MTP head: out of memory" in caplog.text


def test_on_a_gpu_a_head_must_leave_room_for_steps_and_the_longest_row():
    gib = 1 << 30
    heads.check_room(60 * gib, gib, 0)  # Qwen3.5-9B on an H100
    for left, longest_row in [(4 * gib, 0), (60 * gib, 58 * gib)]:
        with pytest.raises(StartupError, match="--speculative-method mtp loads it regardless"):
            heads.check_room(left, gib, longest_row)


def test_stages_have_no_heads(drafter, with_head, checkpoint, tmp_path, caplog):
    assert drafter(with_head, stages=2) == ("", 0)
    assert "cannot be used with --pipeline-parallel-size" in caplog.text
    assert drafter(with_head, stages=2, speculate=2) == ("ngram", 2)
    for folder in (with_head, checkpoint("tiny-qwen3.5")):
        with pytest.raises(StartupError, match=r"--speculative-method mtp: .*(pipeline|stages)"):
            drafter(folder, stages=2, speculative_method="mtp")
    assistant = str(RandomAssistant("tiny-gemma4").save(tmp_path))
    with pytest.raises(StartupError, match=r"--draft-model: .*--pipeline-parallel-size"):
        drafter(checkpoint("tiny-gemma4"), stages=2, draft_model=assistant)


@pytest.mark.slow
def test_another_tier_has_no_head(drafter, with_head, caplog):
    assert drafter(with_head, model_tier="transformers-paged") == ("", 0)
    assert "needs a native model" in caplog.text


@pytest.mark.slow
def test_no_shard_keeps_a_head_that_one_cannot_load(with_head, tmp_path):
    last_expert = "model.layers.2.mlp.experts.5.up_proj.weight"
    folder = change_tensors(copy_with(with_head, tmp_path / "model"), lambda t: t.pop(last_expert))
    with rank_workers(2) as ranks:
        for model, expected in [(with_head, 3), (folder, 0)]:
            counts = ranks.run(model, attrgetter("model.draft_tokens"), enable_expert_parallel=True)
            assert counts == [expected] * 2


def test_a_head_in_a_file_that_no_index_lists_is_fetched_and_read(
    drafter, checkpoint, tmp_path, monkeypatch, caplog
):
    folder = copy_with(checkpoint(GLM), tmp_path / "model")
    save_file(RandomMTP(GLM).tensors(), folder / "mtp.safetensors")

    def fetch(**settings):
        cache = tmp_path / "cache"
        config = OutriderConfig.of(model_id="org/model", huggingface_hub_cache=cache, **settings)
        return fetch_base(config).folder

    with mock_hub({path.name: path.read_bytes() for path in folder.iterdir()}, monkeypatch):
        assert not (fetch(speculate=0) / "mtp.safetensors").exists()
        with monkeypatch.context() as offline:
            offline.setattr(constants, "HF_HUB_OFFLINE", True)
            assert drafter(fetch()) == ("", 0)
            assert "the MTP head could not be fetched" in caplog.text
        assert drafter(fetch()) == ("mtp", 3)
