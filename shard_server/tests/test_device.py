import pytest
import torch

from outrider_kernels.fast_paths import FastPath
from outrider_runtime.errors import StartupError
from outrider_shard.device import memory
from outrider_shard.device.selection import choose_dtype


@pytest.mark.parametrize(
    ("asked", "stored", "features", "expected"),
    [
        (None, "bfloat16", {"avx2": True, "avx512_bf16": False}, torch.float32),
        (None, "bfloat16", {"avx512_bf16": True}, torch.bfloat16),
        (None, "float32", {"avx512_bf16": True}, torch.float32),
        ("bfloat16", "float32", {}, torch.bfloat16),
    ],
)
def test_pytorch_on_a_cpu_uses_bfloat16_only_natively_or_when_asked(
    monkeypatch, asked, stored, features, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert choose_dtype(asked, stored, torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("instructions", "stored", "expected"),
    [
        (FastPath.AVX2, "float32", torch.float32),
        (FastPath.AVX2, "bfloat16", torch.bfloat16),
        (FastPath.AVX2, "float16", torch.float16),
        (FastPath.AVX512_BF16, "float16", torch.bfloat16),
    ],
)
def test_the_cpu_kernels_keep_float32_or_get_their_fastest_type(instructions, stored, expected):
    assert choose_dtype(None, stored, torch.device("cpu"), frozenset({instructions})) == expected


def test_a_gpu_without_bfloat16_gets_float16(monkeypatch):
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert choose_dtype(None, "bfloat16", gpu) == torch.bfloat16
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert choose_dtype(None, "bfloat16", gpu) == torch.float16
    with pytest.raises(StartupError, match="has no bfloat16"):
        choose_dtype("bfloat16", "bfloat16", gpu)


def test_the_host_pool_stays_within_the_containers_limit(monkeypatch, tmp_path):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", [limit])
    limit.write_text("max\n")
    unlimited = memory.host_spare_bytes(1)
    limit.write_text(f"{unlimited}\n")
    assert memory.host_spare_bytes(1) < unlimited / 2
