"""A hyper-connection, in place of a block's input norm and residual add."""

import torch
from torch import Tensor

from outrider_kernels.hyper_connections import MixWeights, Streams, hyper_connection_ops_for
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Normed
from outrider_shard.quantization.unpacked import to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class HyperConnection(Module):
    """Mixes the normed streams into a block's input, and gates its output into each of them.

    Every rank has all of it, in the model's type even if the checkpoint quantizes it.
    """

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        streams: int,
        rank: int,
        eps: float,
        has_output: bool = True,
    ) -> None:
        check_positive(hc_count=streams, hc_lowrank=rank)
        width = streams * hidden_size
        self.norm = Parameter(build.name("hc_norm.weight"), width)
        self.down = Parameter(build.name("input_mix_weight_down.weight"), rank + streams, width)
        self.up = Parameter(build.name("input_mix_weight_up.weight"), width, rank)
        self.ops = hyper_connection_ops_for(
            build.device, build.fast_paths, invariant=build.invariant
        )
        self._build, self._streams, self._eps, self._has_output = build, streams, eps, has_output

    def load_weights(self, weights: Weights) -> None:
        (width, rank), count = self.up.shape, self._streams
        down = self._read(weights, "input_mix_weight_down", rank, width)
        if self._has_output:
            gates = self._read(weights, "block_inject_weight", count, width)
        else:
            gates = down.new_zeros(count, width)
        self.norm.fill(self.norm.read(weights).float().view(count, -1) + 1)
        self.down.fill(torch.cat([down, gates]))
        self.up.fill(self._read(weights, "input_mix_weight_up", width, rank))
        self._kernel_args = MixWeights(self.norm.data, self.down.data, self.up.data, self._eps)

    def _read(self, weights: Weights, name: str, outputs: int, inputs: int) -> Tensor:
        part = MatrixSlice(self._build.name(name), Split.whole(outputs), Split.whole(inputs))
        matrix = to_kernel_layout(self._build.quant_method.read_slice(weights, part, exact=True))
        plain = matrix if isinstance(matrix, Tensor) else matrix.dequantized()
        return plain.to(self._build.dtype).contiguous()

    def __call__(self, streams: Streams) -> tuple[Normed, Streams]:
        """The block's input, and streams whose `output` is the block's residual: zeros."""
        mixed, streams = self.ops.mix(streams, self._kernel_args)
        return Normed(mixed), streams
