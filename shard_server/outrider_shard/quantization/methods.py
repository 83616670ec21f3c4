"""A `QuantMethod` for each format: how a linear layer's matrix is read from a checkpoint."""

from dataclasses import dataclass

from torch import Tensor

from outrider_kernels.quantized import FP4_BLOCKS, Fp4Weight
from outrider_shard.quantization import formats
from outrider_shard.quantization.formats import StoredMatrix
from outrider_shard.quantization.fp4 import check_fp4_tensors, read_deepseek_fp4, read_fp4
from outrider_shard.quantization.random_fp4 import random_fp4
from outrider_shard.quantization.rounding import round_to_fp8_blocks, round_to_nearest
from outrider_shard.quantization.scheme import QuantScheme
from outrider_shard.quantization.unpacked import LoadedMatrix, UnpackedMatrix, slice_matrix
from outrider_shard.weights.expert_batches import SeparateExperts, StackedExperts
from outrider_shard.weights.readers import Checkpoint, Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class QuantMethod:
    """No quantization, and the base of the others.

    All of them give the layouts that the kernels share, so none has a forward pass of its own.
    Those that round do so to a whole matrix, so that the number of shards changes no weight.
    """

    @property
    def input_block(self) -> int:
        """Tensor parallelism should cut a matrix's inputs at multiples of this."""
        return 1

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises for faults that can be found before the weights are read."""

    def read_slice(
        self, weights: Weights, part: MatrixSlice, *, exact: bool = False
    ) -> LoadedMatrix:
        """If `exact`, as for a head or a router, neither weights nor inputs lose bits here."""
        name, rows, columns = f"{part.name}.weight", part.outputs.part, part.inputs.part
        if part.transposed:
            matrix = weights.read(name, part.shape[::-1], columns, rows).mT
        else:
            matrix = weights.read(name, part.shape, rows, columns)
        return matrix[..., part.outputs.within_part, :]


@dataclass(frozen=True)
class OnlineQuantMethod(QuantMethod):
    """Quantizes a plain checkpoint as it loads, as --quantize says."""

    flag: str
    quantize_activations: bool

    @property
    def input_block(self) -> int:
        return _input_block(self.flag)

    def read_slice(
        self, weights: Weights, part: MatrixSlice, *, exact: bool = False
    ) -> LoadedMatrix:
        if exact:
            return super().read_slice(weights, part)
        return _cut_to(self._read_whole(weights, part), part, self.quantize_activations)

    def _read_whole(self, weights: Weights, part: MatrixSlice) -> LoadedMatrix:
        outputs, inputs = map(Split.whole, part.shape)
        whole = super().read_slice(weights, part._replace(outputs=outputs, inputs=inputs))
        assert isinstance(whole, Tensor)
        return self._round(whole)

    def _round(self, matrix: Tensor) -> LoadedMatrix:
        return round_to_nearest(matrix, self.flag)


@dataclass(frozen=True)
class RandomQuantMethod(OnlineQuantMethod):
    """Gives random weights the layout that a checkpoint of this `scheme` has."""

    scheme: QuantScheme

    def read_slice(
        self, weights: Weights, part: MatrixSlice, *, exact: bool = False
    ) -> LoadedMatrix:
        exact = exact or self.scheme.lists_as_unquantized(part.name)
        return super().read_slice(weights, part, exact=exact)

    def _read_whole(self, weights: Weights, part: MatrixSlice) -> LoadedMatrix:
        if self.flag in FP4_BLOCKS:
            return random_fp4(weights, part.name, part.shape, self.flag)
        return super()._read_whole(weights, part)

    def _round(self, matrix: Tensor) -> LoadedMatrix:
        block = self.scheme.fp8_block
        return round_to_fp8_blocks(matrix, block) if block else super()._round(matrix)


@dataclass(frozen=True)
class StoredQuantMethod(QuantMethod):
    """The base of the formats that checkpoints come in. Each overrides `unpack`."""

    scheme: QuantScheme

    @property
    def input_block(self) -> int:
        return _input_block(self.scheme.like)

    def check(self, checkpoint: Checkpoint) -> None:
        if self.scheme.like in FP4_BLOCKS:
            check_fp4_tensors(checkpoint, self.scheme)

    def unpack(self, stored: StoredMatrix) -> UnpackedMatrix | Fp4Weight | None:
        """None if this matrix was left unquantized."""
        raise NotImplementedError

    def read_slice(
        self, weights: Weights, part: MatrixSlice, *, exact: bool = False
    ) -> LoadedMatrix:
        assert isinstance(weights, Checkpoint | SeparateExperts | StackedExperts)
        stored = StoredMatrix(
            *(weights, part.name, part.shape, self.scheme),
            transposed=part.transposed,
            wanted=(part.outputs.part, part.inputs.part),
        )
        if (matrix := self.unpack(stored)) is None:
            return super().read_slice(weights, part)
        if isinstance(matrix, UnpackedMatrix):
            if not matrix.scales.isfinite().all():
                raise stored.error("it has a scale that is not finite")
            matrix = stored.cut_scales(matrix)
        outputs, inputs = part.outputs.within(stored.rows), part.inputs.within(stored.columns)
        part = part._replace(outputs=outputs, inputs=inputs)
        return _cut_to(matrix, part, self.scheme.quantize_activations and not exact)


class GPTQMethod(StoredQuantMethod):
    """4 or 8 bits, with or without act-order."""

    def unpack(self, stored: StoredMatrix) -> UnpackedMatrix | None:
        return formats.unpack_gptq(stored) if "qweight" in stored else None


class AWQMethod(StoredQuantMethod):
    """4 bits, in the GEMM layout."""

    def unpack(self, stored: StoredMatrix) -> UnpackedMatrix | None:
        return formats.unpack_awq(stored) if "qweight" in stored else None


class Fp8Method(StoredQuantMethod):
    """A byte for each weight, and a scale for the tensor, or for each row, group or block.

    DeepSeek V4 has its experts in MXFP4 instead, and NVIDIA's copy of it in NVFP4.
    """

    def unpack(self, stored: StoredMatrix) -> UnpackedMatrix | Fp4Weight | None:
        if self.scheme.like == "nvfp4" and (matrix := read_fp4(stored)) is not None:
            return matrix
        if (matrix := read_deepseek_fp4(stored)) is not None:
            return matrix
        return formats.unpack_bytes(stored) if stored.is_in_bytes else None


class Mxfp4Method(StoredQuantMethod):
    """OpenAI's blocks and scales."""

    def unpack(self, stored: StoredMatrix) -> Fp4Weight | None:
        return read_fp4(stored)


class ModelOptMethod(StoredQuantMethod):
    """NVFP4, MXFP4 or FP8."""

    def unpack(self, stored: StoredMatrix) -> UnpackedMatrix | Fp4Weight | None:
        if (matrix := read_fp4(stored)) is not None:
            return matrix
        return formats.unpack_bytes(stored) if stored.is_in_bytes else None


class CompressedTensorsMethod(StoredQuantMethod):
    """NVFP4 or MXFP4, integers packed into words, or INT8 or FP8."""

    def unpack(self, stored: StoredMatrix) -> UnpackedMatrix | Fp4Weight | None:
        if (matrix := read_fp4(stored)) is not None:
            return matrix
        if "weight_packed" in stored:
            return formats.unpack_words(stored)
        return formats.unpack_bytes(stored) if stored.is_in_bytes else None


class BitsAndBytesMethod(StoredQuantMethod):
    """NF4, FP4 or LLM.int8()."""

    def unpack(self, stored: StoredMatrix) -> UnpackedMatrix | None:
        if "weight.absmax" in stored:
            return formats.unpack_bitsandbytes_4bit(stored)
        return formats.unpack_bitsandbytes_8bit(stored) if "SCB" in stored else None


# By `QuantScheme.name`.
_STORED_METHODS: dict[str, type[StoredQuantMethod]] = {
    "awq": AWQMethod,
    "bitsandbytes": BitsAndBytesMethod,
    "compressed-tensors": CompressedTensorsMethod,
    "fp8": Fp8Method,
    "gptq": GPTQMethod,
    "modelopt": ModelOptMethod,
    "mxfp4": Mxfp4Method,
}


def quant_method_for(scheme: QuantScheme | None, online: str | None) -> QuantMethod:
    """`online` is from `online_quantization_for`. Only random weights have both."""
    if online and scheme:
        return RandomQuantMethod(online, scheme.quantize_activations, scheme)
    if online:
        return OnlineQuantMethod(online, online == "fp8")
    return _STORED_METHODS[scheme.name](scheme) if scheme else QuantMethod()


def _input_block(flag: str) -> int:
    return max(FP4_BLOCKS.values()) if flag in FP4_BLOCKS else 1


def _cut_to(whole: LoadedMatrix, part: MatrixSlice, quantize_activations: bool) -> LoadedMatrix:
    columns = slice(part.inputs.part.start, part.inputs.part.stop)
    if isinstance(whole, UnpackedMatrix):
        whole = whole._replace(quantize_activations=quantize_activations)
    return slice_matrix(whole, part.outputs.within_whole, columns)
