"""A native model's config is read without transformers' modelling code, and loses nothing."""

import json
import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, PreTrainedConfig

from outrider_runtime.errors import StartupError
from outrider_shard.models.configs import prefetch_config, read_config
from outrider_shard.models.raw_config import read_raw_config
from tiny_configs import CONFIGS


def assert_same_attributes(ours, expected):
    if expected.is_heterogeneous:
        for layers in zip(ours.per_layer_config, expected.per_layer_config, strict=True):
            assert_same_attributes(*layers)
        return
    for name in {*expected.to_dict(), *expected.attribute_map} - {"transformers_version", "dtype"}:
        value = getattr(expected, name, None)
        if isinstance(value, PreTrainedConfig):
            assert_same_attributes(getattr(ours, name), value)
        else:
            assert json.dumps(getattr(ours, name, None)) == json.dumps(value), name


@pytest.mark.parametrize("name", CONFIGS)
def test_it_has_the_attributes_of_transformers_config(tmp_path, name):
    config = deepcopy(CONFIGS[name])
    config.get("text_config", config).setdefault("eos_token_id", 2)  # Qwen4 needs one
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_attributes(read_config(tmp_path), AutoConfig.from_pretrained(tmp_path))


def test_a_prefetched_config_imports_no_modelling_code(tmp_path):
    config = {"model_type": "llava", "text_config": {"model_type": "llama", "hidden_size": 64}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    program = """
import sys, pathlib
from outrider_shard.models.configs import prefetch_config, read_config
prefetch_config(folder := pathlib.Path(sys.argv[1]))
import outrider_shard.loader.model_loader
assert read_config(folder).get_text_config().head_dim == 2
slow = {"transformers.activations", "transformers.generation.utils", "torch._dynamo"}
assert not slow & sys.modules.keys(), slow & sys.modules.keys()
"""
    shard = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert (shard.returncode, shard.stderr) == (0, b"")


def test_a_config_is_prefetched_again_only_if_it_has_changed(tmp_path, monkeypatch):
    runs = []

    def run(command, **_):
        runs.append(command)
        return subprocess.CompletedProcess(command, 0, (tmp_path / "config.json").read_bytes())

    monkeypatch.setattr(subprocess, "run", run)
    for theta in (1, 1, 2):
        (tmp_path / "config.json").write_text(json.dumps({"theta": theta}))
        prefetch_config(tmp_path)
        assert read_config(tmp_path) == {"theta": theta}
    assert len(runs) == 2


def test_a_prefetched_config_that_is_not_valid_is_refused_with_the_cause(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_size": "wide"}')
    prefetch_config(tmp_path)
    with pytest.raises(StartupError, match=r"config\.json is not valid: .*hidden_size"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("raised", "reported", "message"),
    [
        (torch.AcceleratorError, torch.AcceleratorError, "^the cause$"),
        (torch.OutOfMemoryError, StartupError, "^the weights do not fit"),
        (RuntimeError, StartupError, r"^config\.json is not valid: the cause"),
    ],
)
def test_a_device_error_is_not_blamed_on_the_config(
    serve, checkpoint, monkeypatch, raised, reported, message
):
    def fail(*_):
        raise raised("the cause")

    monkeypatch.setattr("outrider_shard.layers.rotary._by_position", fail)
    with pytest.raises(reported, match=message):
        serve(checkpoint("tiny-llama"))


@pytest.mark.parametrize(
    ("model_type", "setting", "published", "other"),
    [
        ("deepseek_v2", "norm_topk_prob", False, True),
        ("kimi_k2", "scoring_func", "sigmoid", "softmax"),
        ("glm_moe_dsa", "indexer_rope_interleave", True, False),
        ("kimi_linear", "mla_use_nope", True, False),
    ],
)
def test_a_setting_that_every_tier_would_ignore_is_refused(
    tmp_path, model_type, setting, published, other
):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": model_type, setting: published})
    )
    assert read_raw_config(tmp_path)[setting] == published
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, setting: other}))
    with pytest.raises(StartupError, match=f"sets {setting} to {other!r}"):
        read_raw_config(tmp_path)
