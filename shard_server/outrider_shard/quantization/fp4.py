"""How OpenAI, DeepSeek, ModelOpt and compressed-tensors store 4-bit floats, in one order."""

import torch
from torch import Tensor

from outrider_kernels.quantized import E2M1_VALUES, E8M0_BIAS, FP4_BLOCKS, Fp4Weight
from outrider_runtime.errors import StartupError
from outrider_shard.quantization.formats import StoredMatrix, in_items, refuse_unknown_tensors
from outrider_shard.quantization.scheme import QuantScheme
from outrider_shard.weights.expert_batches import StackedExperts
from outrider_shard.weights.readers import Checkpoint

_E8M0_TYPES = (torch.uint8, torch.float8_e8m0fnu)
_E8M0_NAN = 0xFF
_E4M3_NAN = 0x7F  # and every byte above it is negative


def read_fp4(stored: StoredMatrix) -> Fp4Weight | None:
    """None if the matrix is in another format. The result may be mapped from the file."""
    if "blocks" in stored or "scales" in stored:
        return _read_openai(stored)
    if stored.dtype_of("weight_packed") == torch.uint8:
        return _read_rows(stored, "weight_packed", "weight_global_scale", is_reciprocal=True)
    if stored.dtype_of("weight") == torch.uint8:
        return _read_rows(stored, "weight", "weight_scale_2", is_reciprocal=False)
    return None


def read_deepseek_fp4(stored: StoredMatrix) -> Fp4Weight | None:
    """MXFP4 within an FP8 checkpoint, as DeepSeek V4's experts are. None for another format."""
    if stored.dtype_of("weight") != torch.int8 or stored.shape_of("weight")[-1] == stored.inputs:
        return None
    block, part = FP4_BLOCKS["mxfp4"], "weight_scale_inv"
    _block_count(stored, "weight", block)
    codes, scales = stored.read_matrix("weight", 2), stored.read_matrix(part, block)
    if scales.dtype not in _E8M0_TYPES:
        raise stored.error(f"{stored.key(part)} is stored as {scales.dtype}, not as float8_e8m0fnu")
    return _checked(stored, part, Fp4Weight(codes.view(torch.uint8), scales.view(torch.uint8)))


def check_fp4_tensors(checkpoint: Checkpoint, scheme: QuantScheme) -> None:
    """Raises now what loading would raise much later. It reads headers and scales, but no codes."""
    mapped, names = checkpoint.on_host(), set[str]()
    for key in mapped.names():
        if (stored := _matrix_with_codes(mapped, key, scheme)) and read_fp4(stored) is not None:
            names.add(stored.name)
    unread = mapped.unread_tensors()
    refuse_unknown_tensors([key for key in unread if key.rpartition(".")[0] in names], scheme)


def _read_openai(stored: StoredMatrix) -> Fp4Weight:
    """Never transposed, though the same experts in bfloat16 are."""
    block = FP4_BLOCKS["mxfp4"]
    shape = (stored.outputs, _block_count(stored, "blocks", block))
    cut = (stored.rows, in_items(stored.columns, block))
    codes = stored.read("blocks", (*shape, block // 2), dtype=torch.uint8, cut=cut).flatten(-2)
    scales = stored.read("scales", shape, dtype=torch.uint8, cut=cut)
    return _checked(stored, "scales", Fp4Weight(codes, scales))


def _read_rows(
    stored: StoredMatrix, codes_part: str, global_part: str, *, is_reciprocal: bool
) -> Fp4Weight:
    """The type of the block scales tells the two formats apart."""
    for part in ("weight_zero_point", "weight_g_idx"):
        if part in stored:
            raise stored.error(f"4-bit floats with {stored.key(part)} are not supported")
    dtype = stored.dtype_of("weight_scale")
    if dtype not in (None, torch.float8_e4m3fn, *_E8M0_TYPES):
        raise stored.error(
            f"{stored.key('weight_scale')} is stored as {dtype}, but NVFP4 has float8_e4m3fn "
            "scales and MXFP4 has uint8"
        )
    is_nvfp4 = dtype == torch.float8_e4m3fn or global_part in stored
    block = FP4_BLOCKS["nvfp4" if is_nvfp4 else "mxfp4"]
    _block_count(stored, codes_part, block)
    codes = stored.read_matrix(codes_part, 2)
    scales = stored.read_matrix("weight_scale", block, torch.float8_e4m3fn if is_nvfp4 else None)
    by_row = None
    if is_nvfp4:
        scale = stored.read(global_part, (), (1,), (1, 1)).reshape(*stored.batch, 1)
        as_stored = scale.float()
        scale = 1 / as_stored if is_reciprocal else as_stored
        if not (as_stored.isfinite() & scale.isfinite() & (scale >= 0)).all():
            raise stored.error(f"{stored.key(global_part)} is negative or gives no finite scale")
        by_row = scale.expand(*stored.batch, len(stored.rows))
    return _checked(stored, "weight_scale", Fp4Weight(codes, scales.view(torch.uint8), by_row))


def _block_count(stored: StoredMatrix, part: str, block: int) -> int:
    if stored.inputs % block:
        cause = f"the {stored.inputs} inputs of {stored.key(part)} are not whole blocks of {block}"
        raise stored.error(cause)
    return stored.inputs // block


def _checked(stored: StoredMatrix, part: str, matrix: Fp4Weight) -> Fp4Weight:
    """The kernels take for granted that every weight is finite in the model's type."""
    top: Tensor = matrix.scales.amax((-2, -1))  # valid scales are in the order of their bytes
    if (byte := int(top.max())) >= (_E8M0_NAN if matrix.global_scales is None else _E4M3_NAN):
        raise stored.error(f"{stored.key(part)} has a scale that is NaN or negative ({byte:#x})")
    if matrix.global_scales is None:
        scale = 2.0 ** (byte - E8M0_BIAS)
    else:
        scale = float((top.view(torch.float8_e4m3fn).float() * matrix.global_scales[..., 0]).max())
    if (largest := scale * max(E2M1_VALUES)) > torch.finfo(stored.dtype).max:
        fix = "; use --dtype bfloat16 or float32" * (largest <= torch.finfo(torch.bfloat16).max)
        cause = f"{stored.key(part)} gives weights up to {largest:.3g}"
        raise stored.error(f"{cause}, which overflow {stored.dtype}{fix}")
    return matrix


def _matrix_with_codes(mapped: Checkpoint, key: str, scheme: QuantScheme) -> StoredMatrix | None:
    """The matrix whose 4-bit codes this tensor may be, with the shape that they imply."""
    is_openai = key.endswith("_proj_blocks")
    if not (is_openai or key.endswith((".weight", ".weight_packed", "_proj"))):
        return None
    codes = mapped.peek(key)
    is_stack = is_openai or key.endswith("_proj")
    if not (is_openai or codes.dtype == torch.uint8):
        return None
    if codes.ndim != 2 + is_stack + is_openai or not codes.numel():
        raise StartupError(f"{key} has shape {list(codes.shape)}, an unknown 4-bit layout")
    if not is_stack:
        shape = (len(codes), 2 * codes.shape[1])
        return StoredMatrix(mapped, key.rpartition(".")[0], shape, scheme)
    experts = StackedExperts(mapped, range(len(codes)), len(codes))
    if is_openai:
        shape = (codes.shape[1], codes.shape[2] * FP4_BLOCKS["mxfp4"])
        return StoredMatrix(experts, key.removesuffix("_blocks"), shape, scheme)
    scales = experts.key(f"{key}.weight_scale")
    transposed = scales in mapped and mapped.peek(scales).shape[1:2] != codes.shape[1:2]
    outputs, width = (codes.mT if transposed else codes).shape[1:]
    return StoredMatrix(experts, key, (outputs, 2 * width), scheme, transposed=transposed)
