"""What the config alone refuses, before any weight is downloaded."""

import json

import pytest

from mock_hub import mock_hub
from outrider_runtime.config import LoRASource, OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.loader.fetching import fetch_adapters, fetch_base, fetch_draft
from outrider_shard.loader.preflight_process import check_model

FP8 = {"quantization_config": {"quant_method": "fp8"}}
SPEECH = {"model_type": "moonshine", "architectures": ["MoonshineForConditionalGeneration"]}
OWN_CODE = {"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "own.Model"}}


@pytest.mark.parametrize(
    ("config", "settings", "shards", "cause"),
    [
        (SPEECH, {}, 2, "MoonshineForConditionalGeneration: its input is not text"),
        ({"model_type": "moonshine"}, {}, 1, "moonshine: it does not generate text from text"),
        ({"model_type": "bert"}, {"runner": "generate"}, 1, "bert: it does not generate text"),
        ({"model_type": "vit"}, {}, 1, "vit: it does not generate text from text"),
        ({"model_type": "novel"}, {}, 1, "does not know the model_type 'novel'"),
        (OWN_CODE, {}, 1, "needs --trust-remote-code"),
        ({"model_type": "pegasus"} | FP8, {}, 1, "decoder; so it cannot have quantized weights"),
        ({"model_type": "llama", "hidden_act": "relu"}, {"deterministic": True}, 1, "hidden_act"),
        ({"model_type": "olmo3"}, {"model_tier": "native"}, 1, "not a native family"),
        ({"model_type": "gpt_bigcode"}, {}, 2, "no tensor parallel plan.*--num-shard 1$"),
        ({"model_type": "olmo3"}, {}, 64, "split 64 ways; give --num-shard 32$"),
        ({"model_type": "gpt2"}, {}, 16, "split 16 ways; give --num-shard 12$"),
    ],
)
def test_refusals(tmp_path, config, settings, shards, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=cause):
        check_model(tmp_path, OutriderConfig.of(tensor_parallel_size=shards, **settings))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub({"model.safetensors": b"weights"}, monkeypatch) as hub:
        hub.config = OutriderConfig.of(model_id="org/model", huggingface_hub_cache=tmp_path)
        yield hub


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        pytest.param(SPEECH, "its input is not text", marks=pytest.mark.slow),
        pytest.param(
            {"model_type": "llama", "hidden_size": "wide"} | FP8,
            "config.json is not valid",
            marks=pytest.mark.slow,
        ),
        ({"architectures": ["BertForTokenClassification"]}, "its head is for another task"),
        ({"model_type": "llama", "is_causal": False}, "is_causal"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}, "'hqq' is not"),
    ],
)
def test_no_weights_come_for_a_model_that_is_refused(hub, config, cause):
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(StartupError, match=cause):
        fetch_base(hub.config)
    assert ("model.safetensors", 0) not in hub.downloads


def test_nor_for_a_draft_model_that_is_not_native(hub):
    hub.files["config.json"] = b'{"model_type": "olmo3"}'
    with pytest.raises(StartupError, match="--draft-model: olmo3 is not a native family"):
        fetch_draft(hub.config.replacing(draft_model="org/model"))
    assert ("model.safetensors", 0) not in hub.downloads


@pytest.mark.slow
@pytest.mark.parametrize("config", [{"model_type": "olmo3"}, {"model_type": "llama"} | FP8])
def test_they_come_for_one_that_passes(hub, config, caplog):
    hub.files["config.json"] = json.dumps(config).encode()
    assert (fetch_base(hub.config).folder / "model.safetensors").exists()
    assert "could not be checked" not in caplog.text


def test_an_adapter_beside_local_weights_must_be_asked_for_or_moved(hub, tmp_path):
    hub.files |= {"config.json": b'{"model_type": "llama"}', "adapter_config.json": b"{}"}
    (local := tmp_path / "local").mkdir()
    snapshot = fetch_base(hub.config).folder
    for folder in (local, snapshot):
        (folder / "adapter_model.safetensors").touch()
    for name, content in hub.files.items():
        (local / name).write_bytes(content)
    assert fetch_adapters(hub.config.replacing(model_id=str(snapshot))) == ()

    config = hub.config.replacing(model_id=str(local))
    adapters = (LoRASource("own", str(local.resolve())),)
    with pytest.raises(StartupError, match="both a model and a LoRA adapter"):
        fetch_adapters(config)
    assert fetch_adapters(config.replacing(lora_adapters=adapters)) == adapters
    (local / "adapter_config.json").unlink()
    assert fetch_adapters(config) == ()
