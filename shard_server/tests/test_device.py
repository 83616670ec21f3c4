import pytest
import torch

from outrider_shard import memory
from outrider_shard.device import choose_dtype


@pytest.mark.parametrize(
    ("asked", "stored", "features", "expected"),
    [
        (None, "bfloat16", {"avx2": True, "avx512_bf16": False}, torch.float32),
        (None, "bfloat16", {"avx512_bf16": True}, torch.bfloat16),
        (None, "float32", {"avx512_bf16": True}, torch.float32),
        ("bfloat16", "float32", {}, torch.bfloat16),
    ],
)
def test_a_cpu_uses_bfloat16_only_natively_or_when_asked(
    monkeypatch, asked, stored, features, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert choose_dtype(asked, stored, torch.device("cpu")) == expected


def test_the_host_pool_stays_within_the_containers_limit(monkeypatch, tmp_path):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(memory, "_CGROUP_LIMITS", [limit])
    limit.write_text("max\n")
    unlimited = memory.host_spare_bytes(1)
    limit.write_text(f"{unlimited}\n")
    assert memory.host_spare_bytes(1) < unlimited / 2
