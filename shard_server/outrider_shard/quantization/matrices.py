"""Reads a model's matrices, each as plain or as quantized as it is to be served."""

from dataclasses import dataclass

from torch import Tensor

from outrider_shard.quantization.formats import read_coded
from outrider_shard.quantization.rounding import rounded
from outrider_shard.quantization.scheme import Scheme
from outrider_shard.quantization.unpacked import Readable, cut
from outrider_shard.weights.readers import Checkpoint, Weights


@dataclass(frozen=True)
class Matrices:
    weights: Weights
    scheme: Scheme | None = None
    rounding: str | None = None

    def read(
        self,
        name: str,
        shape: tuple[int, int],
        rows: range,
        columns: range,
        *,
        transposed: bool = False,
        may_round: bool = True,
    ) -> Readable:
        """Part of [outputs, inputs]. A plain one may be stored `transposed`.

        Unless it `may_round`, neither its weights nor its inputs lose bits here.

        What is quantized is read whole, so that the number of shards changes no weight.
        """
        part = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        weights, scheme = self.weights, self.scheme
        coded = None
        if scheme and isinstance(weights, Checkpoint):
            coded = read_coded(weights, name, shape, scheme)
        if coded is None and self.rounding and may_round:
            whole = self._plain(name, shape, range(shape[0]), range(shape[1]), transposed)
            coded = rounded(whole, self.rounding)
        if coded is None:
            return self._plain(name, shape, rows, columns, transposed)
        quantize_activations = scheme.quantize_activations if scheme else self.rounding == "fp8"
        return cut(coded._replace(quantize_activations=quantize_activations and may_round), *part)

    def _plain(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, transposed: bool
    ) -> Tensor:
        if transposed:
            return self.weights.read(f"{name}.weight", shape[::-1], columns, rows).T
        return self.weights.read(f"{name}.weight", shape, rows, columns)
