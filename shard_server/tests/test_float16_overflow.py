"""Models that overflow float16 never run in it."""

import pytest
import torch

from checkpoints import change_tensors, copy_with
from driving import ALWAYS_DRAFTS, FAST_DEVICE, random_prompts
from matching import Reference, assert_half_precision_match
from outrider_kernels.fast_paths import FastPath
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.models.source import ModelSource

CONFIGS = [
    *({"model_type": name} for name in ("gemma2", "gemma3", "gemma3_text", "glm4", "t5", "mt5")),
    *({"model_type": name} for name in ("gemma4", "gemma4_text", "gemma4_unified")),
    {"model_type": "paligemma", "text_config": {"model_type": "gemma2"}},
    {"model_type": "encoder-decoder", "decoder": {"text_config": {"model_type": "gemma3_text"}}},
]
# A GPU's compute capability, or a CPU's kernels.
HARDWARE = [
    ((9, 0), None, torch.bfloat16),
    ((7, 5), None, torch.float32),
    (None, FastPath.AVX2, torch.bfloat16),
    (None, None, torch.float32),
]


def source_of(config, capability=None, kernels=None, **settings):
    device = torch.device("cuda" if capability else "cpu")
    fast_paths = frozenset({kernels} - {None})
    return ModelSource(
        None, config, OutriderConfig.of(**settings), ParallelState(), device, fast_paths, None
    )


@pytest.mark.parametrize(("capability", "kernels", "expected"), HARDWARE)
def test_a_wider_type_is_chosen(monkeypatch, capability, kernels, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    for config in CONFIGS:
        for key in ("dtype", "torch_dtype"):
            source = source_of(config | {key: "float16"}, capability, kernels)
            assert source.dtype(uses_our_gemms=True) == expected
            assert source.draft_dtype(torch.float16) == expected
    other = source_of({"model_type": "gemma", "dtype": "float16"}, capability, kernels)
    assert other.draft_dtype(torch.float16) == torch.float16
    assert (other.dtype(uses_our_gemms=True) == torch.float16) == bool(capability or kernels)


@pytest.mark.parametrize("config", CONFIGS)
def test_asking_for_float16_is_refused_with_the_reason(config):
    with pytest.raises(StartupError, match=r"--dtype float16: .* overflow float16"):
        source_of(config, dtype="float16").dtype(uses_our_gemms=True)


def test_a_gpu_without_bfloat16_does_not_advise_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(StartupError, match=r"has no bfloat16.*give float32"):
        source_of(CONFIGS[0], (7, 5), dtype="bfloat16").dtype(uses_our_gemms=True)


def test_a_gemma_with_large_activations_and_a_float16_config_matches(
    serve, checkpoint, tmp_path, device
):
    folder = copy_with(checkpoint("tiny-gemma3"), tmp_path / "model", dtype="float16")
    gains = "model.layers.0.post_feedforward_layernorm.weight"
    change_tensors(folder, lambda tensors: tensors[gains].fill_(2.0**15))
    outputs = serve(folder, dtype=None).generate(random_prompts([30, 45]), 20)
    assert not Reference(folder, torch.float16).logprobs(outputs[0]).isfinite().all()
    assert_half_precision_match(folder, outputs, torch.bfloat16, device)


def test_a_gemma_drafts_in_a_wider_type_for_a_model_in_float16(serve, checkpoint, device):
    target, draft = checkpoint("tiny-llama"), str(checkpoint("tiny-gemma2"))
    driver = serve(target, dtype="float16", draft_model=draft, costs=FAST_DEVICE, **ALWAYS_DRAFTS)
    assert driver.model.dtype == torch.float16 != driver.model.draft.dtype
    outputs = driver.generate(random_prompts([30, 45]), 20)
    assert all(output.drafted for output in outputs)
    assert_half_precision_match(target, outputs, torch.float16, device)
