"""Each `LoRASlots` against the equations. Triton's runs on a GPU, or else in its interpreter."""

import pytest
import torch
from torch.testing import assert_close

from instruction_sets import require
from outrider_kernels.fast_paths import INSTRUCTION_SETS, FastPath
from outrider_kernels.lora import NO_SLOT, LoRAShape, lora_slots_for
from outrider_kernels.ops import RMSNormWeights, reference

SHAPE = LoRAShape(slots=5, rank=70, outputs=75, inputs=1031)
RANKS = [70, 1, 16, None, 5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [*INSTRUCTION_SETS, "pytorch", "triton"])
def test_each_token_gets_its_own_adapter(kind, dtype, device, fast_paths, three_threads):
    torch.manual_seed(0)
    if kind != "triton":
        device = torch.device("cpu")
        slots = lora_slots_for(
            SHAPE, dtype, device, {require(kind)} if kind != "pytorch" else set()
        )
    elif dtype == torch.bfloat16 and device.type == "cpu":
        pytest.skip("the interpreter has no bfloat16")
    else:
        slots = pytest.importorskip("outrider_kernels.lora.fused").TritonLoRASlots(
            SHAPE, dtype, device, pdl=FastPath.DEPENDENT_LAUNCH in fast_paths
        )

    poisoned = slots.prepare(torch.full((70, 1031), torch.nan), torch.full((75, 70), torch.nan))
    deltas = torch.zeros(SHAPE.slots + 1, 75, 1031)
    for slot, rank in enumerate(RANKS):
        slots.fill(slot, poisoned)
        if rank:
            down, up = torch.randn(rank, 1031) / 32, torch.randn(75, rank) / (4 * rank) ** 0.5
            deltas[slot] = up.to(dtype).float() @ down.to(dtype).float()
        slots.fill(slot, rank and slots.prepare(down, up))

    chosen = torch.cat([torch.randint(NO_SLOT, 5, (29,)), torch.zeros(101, dtype=torch.int64)])
    x, onto = torch.randn(130, 1031).to(dtype), torch.randn(131, 75).to(dtype)
    norm = RMSNormWeights(torch.randn(1031).to(dtype), 1e-2)
    exact = onto.float().clone()
    exact[:130] += 0.6 * torch.einsum(
        "ti,toi->to", reference.rms_norm(x.float(), norm), deltas[chosen]
    )
    x[:29][chosen[:29] == NO_SLOT] = torch.nan  # as a graph's padding may be

    def added(start):
        grouped = slots.group(chosen[start:].to(device))
        out, own_norm = onto.to(device, copy=True), norm._replace(weight=norm.weight.to(device))
        slots.add(out[start:130], x[start:].to(device), own_norm, grouped, 0.6)
        return out.cpu()

    tolerance, whole = max(4 * torch.finfo(dtype).eps, 2e-5), added(0)
    assert_close(whole.float(), exact, rtol=tolerance, atol=tolerance)
    if kind in INSTRUCTION_SETS or device.type == "cuda":
        assert all(added(start)[start:].equal(whole[start:]) for start in (7, 129))
