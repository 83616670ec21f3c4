"""Fetching draft heads, and Medusa's heads as the model."""

import json

import pytest
from huggingface_hub import constants

from mock_hub import COMMIT, mock_hub
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.loader.fetching import fetch_draft, fetch_target

EAGLE3 = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "draft_vocab_size": 9}
SPECULATORS = {"speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"]}
DFLASH = {"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}
MEDUSA = {"medusa_num_heads": 2, "base_model_name_or_path": "org/base"}
OTHERS = {"training_state.pt": b"optimizer", "medusa_lm_head.pt": b"pickle", "dflash.py": b"code"}
HEADS_FILE = "medusa_lm_head.safetensors"


@pytest.fixture
def publish(monkeypatch, tmp_path):
    with mock_hub({}, monkeypatch) as hub:

        def publish(config, weights, **settings):
            hub.files = OTHERS | {"config.json": json.dumps(config).encode(), weights: b"weights"}
            return OutriderConfig.of(huggingface_hub_cache=tmp_path / "cache", **settings)

        publish.downloads = lambda: {name for name, _ in hub.downloads} & hub.files.keys()
        yield publish


@pytest.fixture
def medusa(publish, tmp_path):
    """The settings for a repository of heads, whose base model is a folder."""
    (base := tmp_path / "base").mkdir()
    quantization = {"quant_method": "awq", "bits": 4, "group_size": 128}
    (base / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": quantization})
    )
    config = MEDUSA | {"base_model_name_or_path": str(base)}
    return lambda **settings: publish(config, HEADS_FILE, model_id="org/model", **settings)


@pytest.mark.parametrize(
    ("config", "weights"),
    [(SPECULATORS, "model.safetensors"), (DFLASH, "model.safetensors"), (MEDUSA, HEADS_FILE)],
)
def test_only_a_heads_config_and_weights_come(publish, config, weights):
    assert fetch_draft(publish(config, weights, draft_model="org/model")).endswith(COMMIT)
    assert publish.downloads() == {"config.json", weights}


@pytest.mark.parametrize(
    ("config", "weights"), [(EAGLE3, "pytorch_model.bin"), (MEDUSA, "medusa_lm_head.pt")]
)
def test_a_pickled_head_needs_trust(publish, config, weights):
    settings = publish(config, weights, draft_model="org/model")
    with pytest.raises(StartupError, match=f"has {weights} .* need --trust-remote-code"):
        fetch_draft(settings)
    assert publish.downloads() == {"config.json"}
    fetch_draft(settings.replacing(trust_remote_code=True))
    assert weights in publish.downloads()


def test_medusa_as_the_model_serves_its_base_model_offline_too(medusa, tmp_path, monkeypatch):
    told = []
    settings = medusa(quantize="awq")  # which is for the base model
    config, files = fetch_target(settings, before_download=told.append)
    assert (config.model.model_id, files.folder) == (str(tmp_path / "base"), tmp_path / "base")
    assert (tmp_path / config.speculative.draft_model / HEADS_FILE).exists()
    assert not told  # the router must not take the heads' folder for the model's
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_target(settings) == (config, files)


def test_shards_on_other_hosts_get_the_heads_commit(medusa):
    config, _ = fetch_target(medusa(), for_shards=False)
    assert config.speculative.draft_model == f"org/model@{COMMIT}"


def test_medusa_as_the_model_drafts_alone_or_not_at_all(medusa):
    for settings in ({"speculate": 0}, {"speculative_method": "ngram"}):
        assert fetch_target(medusa(**settings))[0].speculative.draft_model is None
    with pytest.raises(StartupError, match="cannot also be a --draft-model"):
        fetch_target(medusa(draft_model="org/model"))


@pytest.mark.parametrize("config", [EAGLE3, SPECULATORS, DFLASH])
def test_another_head_is_no_model(publish, config):
    with pytest.raises(StartupError, match=r"is a draft head .* give it as --draft-model"):
        fetch_target(publish(config, "model.safetensors", model_id="org/model"))
    assert publish.downloads() == {"config.json"}
