"""The hook that reports Triton's compilations."""

import pytest
import torch

from outrider_kernels.ops import RMSNormWeights


@pytest.mark.gpu
def test_only_a_kernels_first_use_is_reported(device):
    from outrider_kernels.compiles import on_first_use
    from outrider_kernels.norm_rope import fused

    told, x = [], torch.ones(1, 1237, device=device)
    on_first_use(told.append)
    for _ in range(2):
        fused.rms_norm(x, RMSNormWeights(x[0], 1e-6))
    on_first_use(None)
    assert told == ["_rms_norm"]


@pytest.mark.gpu
def test_a_kernel_from_the_cache_is_no_miss(device, tmp_path, monkeypatch):
    from outrider_kernels.compiles import cache_misses
    from outrider_kernels.norm_rope import fused

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x = torch.ones(1, 1237, device=device)
    for expected in (["_rms_norm"], []):
        fused._rms_norm.device_caches.clear()
        with cache_misses() as names:
            fused.rms_norm(x, RMSNormWeights(x[0], 1e-6))
        assert names == expected
