"""The table of what models support: the docs show it, and start-up goes by it."""

import json
from pathlib import Path

import pytest

from outrider_runtime.config import LoRASource, OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.loader.preflight import why_one_shard
from outrider_shard.loader.preflight_process import check_model
from outrider_shard.loader.support import TIER_KINDS, Feature, as_markdown

ASKING = {
    Feature.STAGES: {"pipeline_parallel_size": 2},
    Feature.DETERMINISTIC: {"deterministic": True},
    Feature.QUANTIZATION: {"quantize": "fp8"},
    Feature.ADAPTERS: {"lora_adapters": (LoRASource("tuned", "folder"),)},
    Feature.FP8_CACHE: {"kv_cache_dtype": "fp8_e4m3fn"},
    Feature.SHARDS: {"tensor_parallel_size": 2},
}


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 2})
    )
    return tmp_path


def test_the_docs_have_the_table():
    assert f"\n{as_markdown()}\n\n" in (Path(__file__).parents[2] / "docs/models.md").read_text()


@pytest.mark.parametrize("tier", TIER_KINDS)
@pytest.mark.parametrize("feature", [one for one in Feature if one.flag], ids=lambda one: one.name)
def test_a_flag_is_refused_before_the_download_where_the_table_says(llama, feature, tier):
    config = OutriderConfig.of(model_tier=tier, **ASKING[feature])
    if feature.works_for(TIER_KINDS[tier]):
        check_model(llama, config)
    else:
        with pytest.raises(StartupError, match=f"cannot have {feature.label}.*{feature.flag}"):
            check_model(llama, config)


@pytest.mark.parametrize(
    ("settings", "tries_several"),
    [
        ({}, True),
        ({"model_tier": "transformers-paged"}, True),
        ({"model_tier": "transformers"}, False),
        ({"only_run": "shards"}, True),
        ({"only_run": "shards", "model_tier": "transformers-paged"}, False),
    ],
)
def test_the_default_number_of_shards(llama, settings, tries_several):
    assert (why_one_shard(llama, OutriderConfig.of(**settings)) is None) == tries_several
