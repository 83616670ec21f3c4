"""How each library stores a quantized matrix."""

import json
import math
import re

import torch
from torch import Tensor

from outrider_kernels.quantized import split_nibbles
from outrider_runtime.errors import StartupError
from outrider_shard.quantization.scheme import QuantScheme
from outrider_shard.quantization.unpacked import UnpackedMatrix, group_indices
from outrider_shard.weights.expert_batches import SeparateExperts, StackedExperts
from outrider_shard.weights.readers import Checkpoint

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word
_WINDOW_STEP = 32  # whole words, and whole blocks of 4-bit floats
_BIASES = (".bias", "_proj_bias")
# Of activations and the cache, or of a matrix that is stored plain after all.
_IGNORED_TENSOR = re.compile(
    r"((gate_up|down)_proj_)?"
    r"(input|output|activation|act|weight|[kvq]|kv|prob)_(scale|zero_point|shape|g_idx)"
    r"|input_scale_ub|input_global_scale|[kv]_bias"
)


class StoredMatrix:
    """The tensors in which a checkpoint stores one matrix of [outputs, inputs].

    For a batch of experts, what it reads has the extra leading dimension of `batch`.
    Of the codes it reads only the `rows` and `columns`, which just cover the `wanted` ones.
    """

    def __init__(
        self,
        checkpoint: Checkpoint | SeparateExperts | StackedExperts,
        name: str,
        shape: tuple[int, int],
        scheme: QuantScheme,
        *,
        transposed: bool = False,
        wanted: tuple[range, range] | None = None,
    ) -> None:
        """`transposed` is said of the plain weight. Only stacked experts stay so once quantized."""
        self.batch = () if isinstance(checkpoint, Checkpoint) else (len(checkpoint.experts),)
        self.outputs, self.inputs = shape
        self.rows, self.columns = map(_window, wanted or map(range, shape), shape)
        self.scheme = scheme
        self.name = name
        self.dtype = checkpoint.dtype  # the model's
        self.transposed = transposed and isinstance(checkpoint, StackedExperts)
        self._checkpoint = checkpoint

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._checkpoint

    @property
    def is_in_bytes(self) -> bool:
        return (dtype := self.dtype_of("weight")) is not None and dtype.itemsize == 1

    def dtype_of(self, part: str) -> torch.dtype | None:
        return self._checkpoint.dtype_of(f"{self.name}.{part}")

    def key(self, part: str) -> str:
        """The tensor's whole name, for an error."""
        return self._checkpoint.key(f"{self.name}.{part}")

    def shape_of(self, part: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """Without the batch. It must be one of any `shapes`."""
        shape = self._checkpoint.shape_of(f"{self.name}.{part}")
        if shapes and shape not in shapes:
            raise self.error(f"{self.key(part)} has shape {list(shape)}, not {list(shapes[0])}")
        return shape

    def read(
        self,
        part: str,
        *shapes: tuple[int, ...],
        dtype: torch.dtype | None = None,
        cut: tuple[range, ...] = (),
    ) -> Tensor:
        self.shape_of(part, *shapes)
        tensor = self._checkpoint.read_as_stored(f"{self.name}.{part}", *cut)
        if dtype and tensor.dtype != dtype:
            raise self.error(f"{self.key(part)} is stored as {tensor.dtype}, not as {dtype}")
        return tensor

    def read_matrix(self, part: str, per_item: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        """The rows and columns of one with an item for `per_item` inputs, however it is turned."""
        shape = (self.outputs, math.ceil(self.inputs / per_item))
        cut = (self.rows, in_items(self.columns, per_item))
        if self.transposed:
            return self.read(part, shape[::-1], dtype=dtype, cut=cut[::-1]).mT
        return self.read(part, shape, dtype=dtype, cut=cut)

    def cut_scales(self, matrix: UnpackedMatrix) -> UnpackedMatrix:
        """From one whose scales, zeros and groups are still those of the whole."""
        rows, columns = (slice(one.start, one.stop) for one in (self.rows, self.columns))
        zeros = None if matrix.zeros is None else matrix.zeros[..., rows, :]
        scales, groups = matrix.scales[..., rows, :], matrix.groups[columns]
        return matrix._replace(scales=scales, zeros=zeros, groups=groups)

    def first_size(self, part: str) -> int:
        return self.shape_of(part)[0]

    def error(self, cause: str) -> StartupError:
        return StartupError(f"the {self.scheme.name} weight {self.name} cannot be read: {cause}")

    def scale_indices(self, size: int, scale_count: int) -> Tensor:
        """The scale of each of `size` rows, or columns."""
        for span in (size, 1, *self.scheme.spans):
            if span > 0 and math.ceil(size / span) == scale_count:
                return group_indices(span, size)
        raise self.error(f"{scale_count} scales for {size} weights do not fit its group size")

    def groups(self, part: str, count: int) -> Tensor:
        """Under act-order, `part` lists them."""
        if part not in self or (listed := self.read(part, (self.inputs,)).cpu().long()).max() < 0:
            return self.scale_indices(self.inputs, count)
        if listed.min() < 0 or listed.max() >= count:
            raise self.error(f"its {part} names groups that have no scale")
        if (listed != (first := listed.view(-1, self.inputs)[0])).any():
            raise self.error(f"its {part} differs from one expert to another")
        return first


def _window(wanted: range, size: int) -> range:
    steps = in_items(wanted, _WINDOW_STEP)
    start = min(steps.start, (size - 1) // _WINDOW_STEP) * _WINDOW_STEP
    return range(start, min(max(steps.stop * _WINDOW_STEP, start + _WINDOW_STEP), size))


def in_items(span: range, per_item: int) -> range:
    """The items that hold the `span` of weights, when each holds so many."""
    return range(span.start // per_item, math.ceil(span.stop / per_item))


def unused_tensors(checkpoint: Checkpoint, scheme: QuantScheme | None) -> list[str]:
    """Those worth a warning. One that may be part of a quantized matrix stops start-up."""
    unused = checkpoint.unread_tensors()
    if scheme is None:
        return unused
    refuse_unknown_tensors(unused, scheme)
    biases = [key for key in unused if key.endswith(_BIASES)]
    return [key for key in biases if checkpoint.mapped(key).any()]  # GPTQ's may be zeros


def refuse_unknown_tensors(unread: list[str], scheme: QuantScheme) -> None:
    for key in sorted(unread):
        if not (key.endswith(_BIASES) or _IGNORED_TENSOR.fullmatch(key.rpartition(".")[2])):
            raise StartupError(f"{scheme.name} with a tensor such as {key} is not supported")


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned numbers of each row."""
    as_bytes = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return (split_nibbles(as_bytes) if bits == 4 else as_bytes)[..., :count]


def _from_unsigned(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, groups: Tensor
) -> UnpackedMatrix:
    centred = codes if bits == 4 else (codes ^ 0x80).view(torch.int8)
    zeros = None if zeros is None else zeros.float() - 2 ** (bits - 1)
    return UnpackedMatrix(centred, scales.float(), groups, zeros)


def _words_for(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def unpack_gptq(stored: StoredMatrix) -> UnpackedMatrix:
    outputs, inputs = stored.outputs, stored.inputs
    shapes = [(_words_for(inputs, bits), outputs) for bits in (4, 8)]
    bits = 4 if stored.shape_of("qweight", *shapes) == shapes[0] else 8
    cut, count = (in_items(stored.columns, 32 // bits), stored.rows), stored.first_size("scales")
    words = stored.read("qweight", dtype=torch.int32, cut=cut)
    scales = stored.read("scales", (count, outputs))
    zeros = stored.read("qzeros", (count, _words_for(outputs, bits)), dtype=torch.int32)
    if stored.scheme.stores_zeros_less_one:  # a zero of 0 has borrowed from its neighbour
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    codes, zeros = _unpacked(words.mT, bits, len(stored.columns)), _unpacked(zeros, bits, outputs)
    return _from_unsigned(codes, bits, scales.mT, zeros.mT, stored.groups("g_idx", count))


def unpack_awq(stored: StoredMatrix) -> UnpackedMatrix:
    def transposed(part: str, height: int, rows: range, columns: range) -> Tensor:
        shape, cut = (height, _words_for(outputs, 4)), (columns, in_items(rows, 8))
        words = stored.read(part, shape, dtype=torch.int32, cut=cut).mT.contiguous()
        nibbles = [(words >> 4 * index).to(torch.uint8) & 15 for index in _AWQ_ORDER]
        return torch.stack(nibbles, -2).flatten(-3, -2)[..., : len(rows), :]

    outputs, count = stored.outputs, stored.first_size("scales")
    codes = transposed("qweight", stored.inputs, stored.rows, stored.columns)
    zeros = transposed("qzeros", count, range(outputs), range(count))
    scales = stored.read("scales", (count, outputs))
    return _from_unsigned(codes, 4, scales.mT, zeros, stored.scale_indices(stored.inputs, count))


def unpack_words(stored: StoredMatrix) -> UnpackedMatrix:
    """compressed-tensors' pack-quantized."""
    outputs, inputs = stored.outputs, stored.inputs
    shapes = [(outputs, _words_for(inputs, bits)) for bits in (4, 8)]
    bits = 4 if stored.shape_of("weight_packed", *shapes) == shapes[0] else 8
    cut = (stored.rows, in_items(stored.columns, 32 // bits))
    words = stored.read("weight_packed", dtype=torch.int32, cut=cut)
    scales = _by_row(stored, "weight_scale")
    zeros, count = None, scales.shape[-1]
    if "weight_zero_point" in stored:
        if stored.read("weight_zero_point").dtype == torch.int32:
            packed = stored.read("weight_zero_point", (_words_for(outputs, bits), count))
            zeros = _unpacked(packed.mT, bits, outputs).mT
        else:
            zeros = _by_row(stored, "weight_zero_point") + 2 ** (bits - 1)
    groups = stored.groups("weight_g_idx", count)
    return _from_unsigned(_unpacked(words, bits, len(stored.columns)), bits, scales, zeros, groups)


def unpack_bytes(stored: StoredMatrix) -> UnpackedMatrix:
    """INT8 and FP8, as all libraries but bitsandbytes store them."""
    codes = stored.read_matrix("weight")
    if codes.dtype not in (torch.int8, torch.float8_e4m3fn):
        raise stored.error(f"it is stored as {codes.dtype}")
    # Despite its name, the weights are multiplied by it too.
    scales = _by_row(stored, "weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale")
    zeros = _by_row(stored, "weight_zero_point") if "weight_zero_point" in stored else None
    return UnpackedMatrix(codes, scales, stored.groups("weight_g_idx", scales.shape[-1]), zeros)


def _by_row(stored: StoredMatrix, part: str) -> Tensor:
    """[outputs, groups], from one value for the tensor, or for each row, group or block."""
    values = stored.read(part)
    if not (values.is_floating_point() or part.endswith("zero_point")):
        raise stored.error(f"its {part} is stored as {values.dtype}")
    if stored.transposed and part == "weight_scale_inv" and len(stored.shape_of(part)) == 2:
        values = values.mT  # Qwen3-VL's blocks, which are turned with the weights
    elif stored.transposed:  # ModelOpt's, for the tensor or for each output
        values = stored.read(part, (), (1, 1), (stored.outputs,), (stored.outputs, 1))
    rows = values.shape[len(stored.batch)] if values.ndim > len(stored.batch) else 1
    values = values.float().reshape(*stored.batch, rows, -1)
    return values[..., stored.scale_indices(stored.outputs, rows), :]


def unpack_bitsandbytes_8bit(stored: StoredMatrix) -> UnpackedMatrix:
    if "weight_format" in stored and stored.read("weight_format").any():
        raise stored.error("it is in a tiled order of old GPUs; save it again with a newer library")
    codes = stored.read_matrix("weight", dtype=torch.int8)
    scales = stored.read("SCB", (stored.outputs,)).float()[..., None] / 127
    return UnpackedMatrix(codes, scales, group_indices(stored.inputs, stored.inputs))


def unpack_bitsandbytes_4bit(stored: StoredMatrix) -> UnpackedMatrix:
    if stored.batch:
        raise stored.error("each expert has a quant_state of its own")
    shape, prefix = [stored.outputs, stored.inputs], "weight.quant_state.bitsandbytes__"
    raw_state = stored.read(f"{prefix}nf4" if f"{prefix}nf4" in stored else f"{prefix}fp4")
    try:
        state = json.loads(bytes(raw_state.tolist()))
        count, size = math.prod(shape), state["blocksize"]
        if state["shape"] != shape:
            raise stored.error(f"it has shape {state['shape']}, but config.json implies {shape}")
        peaks = stored.read("weight.absmax", (math.ceil(count / size),))
        if "weight.nested_absmax" in stored:  # they are quantized in their turn
            outer = group_indices(state["nested_blocksize"], len(peaks))
            peaks = stored.read("weight.nested_quant_map", (256,)).float()[peaks.int()]
            peaks *= stored.read("weight.nested_absmax", (int(outer[-1]) + 1,))[outer]
            peaks += state["nested_offset"]
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise stored.error(f"its quant_state is not valid: {error!r}") from error
    # The codes are one long column, of which a rank reads its rows.
    stored_shape, dtype = stored.shape_of("weight"), stored.dtype_of("weight")
    assert dtype is not None
    if (stored_bytes := math.prod(stored_shape) * dtype.itemsize) != math.ceil(count / 2):
        raise stored.error(f"it has {stored_bytes} bytes for {count} weights")
    rows, per_item = stored.rows, 2 * stored_bytes // stored_shape[0]
    items = in_items(range(rows.start * stored.inputs, rows.stop * stored.inputs), per_item)
    pairs = stored.read("weight", cut=(items,)).flatten().view(torch.uint8)
    codes = split_nibbles(pairs << 4 | pairs >> 4)[rows.start * stored.inputs % per_item :]
    codes = codes[: len(rows) * stored.inputs].view(len(rows), -1)
    table = stored.read("weight.quant_map", (16,)).float()
    matrix = in_flat_blocks(codes, peaks.float(), size, table, stored.outputs)
    return matrix._replace(codes=codes[:, stored.columns.start : stored.columns.stop])


def in_flat_blocks(
    codes: Tensor, scales: Tensor, size: int, table: Tensor, outputs: int | None = None
) -> UnpackedMatrix:
    """bitsandbytes' blocks run on from one row into the next. The scales are for `outputs` rows."""
    outputs, inputs = outputs or len(codes), codes.shape[1]
    group = math.gcd(size, inputs)
    by_row = scales.repeat_interleave(size // group)[: outputs * inputs // group].view(outputs, -1)
    return UnpackedMatrix(codes, by_row, group_indices(group, inputs), table=table)
