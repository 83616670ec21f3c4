"""MXFP4 and NVFP4 for --load-format dummy: random bytes, since rounding 120B floats is slow."""

import math
import zlib

import torch

from outrider_kernels.quantized import FP4_BLOCKS, Fp4Format, Fp4Weight
from outrider_shard.quantization.unpacked import LoadedMatrix, slice_matrix
from outrider_shard.weights.expert_batches import ExpertBatch
from outrider_shard.weights.readers import Weights

# Random codes have a spread of 2.9. With these scales the weights' is near `RandomWeights`' 0.02.
_SCALE_BYTES = {"mxfp4": (119, 121), "nvfp4": (0x70, 0x7F)}
_GLOBAL_SCALE = 2.5e-5


def random_fp4(
    weights: Weights, name: str, shape: tuple[int, int], fp4_format: Fp4Format
) -> LoadedMatrix:
    """The whole matrix of this name, or one for each expert if `weights` is a batch of them."""
    experts = [weights.experts] if isinstance(weights, ExpertBatch) else []
    device, block = weights.device, FP4_BLOCKS[fp4_format]
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{name}{experts}".encode()))
    rows, blocks = (*map(len, experts), shape[0]), math.ceil(shape[1] / block)
    words = torch.empty(*rows, blocks * block // 16, dtype=torch.int64, device=device)
    scales = torch.empty(*rows, blocks, dtype=torch.uint8, device=device)
    whole = Fp4Weight(
        words.random_(-(2**63), None, generator=generator).view(torch.uint8),
        scales.random_(*_SCALE_BYTES[fp4_format], generator=generator),
        torch.full(rows, _GLOBAL_SCALE, device=device) if fp4_format == "nvfp4" else None,
    )
    return slice_matrix(whole, slice(None), slice(shape[1]))
