"""Reads this rank's part of a MoE layer's router and experts, in the layouts of checkpoints."""

from outrider_shard.layers.module import BuildContext
from outrider_shard.quantization.unpacked import LoadedMatrix, slice_matrix
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class ExpertReader:
    """One layer's matrices, an expert at a time. `width` is this rank's part of an expert."""

    def __init__(
        self,
        build: BuildContext,
        weights: Weights,
        count: int,
        hidden_size: int,
        width: Split,
        names: tuple[str, str, str],
    ) -> None:
        # transformers 5 can also save all the experts in two tensors, and then always under "mlp".
        stacked_prefix = build.prefix.rpartition(".")[0] + ".mlp"
        self._is_stacked = f"{stacked_prefix}.experts.gate_up_proj" in weights
        self._prefix = stacked_prefix if self._is_stacked else build.prefix
        self._weights, self._method, self._names = weights, build.quant_method, names
        self._count, self._hidden, self._width = count, Split.whole(hidden_size), width

    def router(self) -> LoadedMatrix:
        part = MatrixSlice(f"{self._prefix}.gate", Split.whole(self._count), self._hidden)
        return self._method.read_slice(self._weights, part, exact=True)

    def gate_up(self, expert: int) -> list[LoadedMatrix]:
        width, hidden = self._width, self._hidden
        if self._is_stacked:
            both = self._stacked("gate_up_proj", expert, 2 * width.size, hidden.size)
            starts = (width.part.start, width.size + width.part.start)
            return [slice_matrix(both, slice(start, start + width.taken)) for start in starts]
        return [self._separate(name, expert, width, hidden) for name in self._names[:2]]

    def down(self, expert: int) -> list[LoadedMatrix]:
        width, hidden = self._width, self._hidden
        if self._is_stacked:
            whole = self._stacked("down_proj", expert, hidden.size, width.size)
            return [slice_matrix(whole, slice(None), slice(width.part.start, width.part.stop))]
        return [self._separate(self._names[2], expert, hidden, width)]

    def _stacked(self, name: str, expert: int, outputs: int, inputs: int) -> LoadedMatrix:
        name, shape = f"{self._prefix}.experts.{name}", (self._count, outputs, inputs)
        return self._method.quantize(self._weights.read(name, shape, range(expert, expert + 1))[0])

    def _separate(self, name: str, expert: int, outputs: Split, inputs: Split) -> LoadedMatrix:
        part = MatrixSlice(f"{self._prefix}.experts.{expert}.{name}", outputs, inputs)
        return self._method.read_slice(self._weights, part)
